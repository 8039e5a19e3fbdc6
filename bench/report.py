"""A run's rows as tables, a plot and JSON. `python -m bench.report OUT FOLDER...` joins the reports of several runs.

A row is a dict with a `group`, a `name`, and either `seconds` or a `status` that says why it has none. A group is
one table, and its first row is what the others are compared with.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.plot import plot
from gpt1.io import atomic

Row = dict[str, Any]
_FORMAT_VERSION = 1
_KERNELS_SHOWN = 25
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "seconds": ("wall ms", lambda seconds: _number(seconds * 1e3)),
    "spread": ("±", "{:.0%}".format),
    "kernel_seconds": ("kernel ms", lambda seconds: _number(seconds * 1e3)),
    "tokens_per_sec": ("tokens/sec", lambda rate: _number(rate)),
    "mfu": ("MFU", "{:.1%}".format),
    "peak_memory_bytes": ("peak MB", lambda size: _number(size / 1e6)),
    "ratio": ("wall ÷ first", "{:.2f}×".format),
    "kernel_ratio": ("kernel ÷ first", "{:.2f}×".format),
}
_NOT_NOTES = {*_COLUMNS, "group", "name", "status", "tokens", "flops", "kernels"}


@dataclass
class Report:
    machine: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    tuning: dict[str, Any] = field(default_factory=dict)  # what `gpt1_kernels.restore_tuning` takes
    notices: list[str] = field(default_factory=list)  # the library's: fallbacks and failed trials
    version: int = _FORMAT_VERSION

    def note(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)

    def add(self, row: Row) -> None:
        """Append the row, and fill in what follows from its `seconds` and from the `tokens` and `flops` of a call."""
        self.rows.append(row)
        if "seconds" not in row:
            return
        if "tokens" in row:
            row["tokens_per_sec"] = row["tokens"] / row["seconds"]
        if "flops" in row:
            row["mfu"] = row["flops"] / row["seconds"] / self.machine["peak_flops"]
        first = self.groups()[row["group"]][0]
        for ratio, time in {"ratio": "seconds", "kernel_ratio": "kernel_seconds"}.items():
            row[ratio] = row[time] / first[time] if row.get(time) and first.get(time) else None

    def groups(self) -> dict[str, list[Row]]:
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row["group"], []).append(row)
        return groups

    def tables(self) -> str:
        """Markdown that also reads well in a terminal."""
        machine = self.machine
        lines = [
            f"- Hardware: {machine['hardware']}",
            "- Software: " + ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
            f"- Backend: {machine['backend']}"
            + (". These are PyTorch's ops: no Triton kernel was timed" if machine["backend"] == "torch" else "")
            + (f". GPT1_DISABLE={machine['disabled']}" if machine["disabled"] else ""),
            f"- MFU is of {_number(machine['peak_flops'] / 1e9)} GFLOP/s: {machine['peak_flops_source']}",
            *("- Notice: " + " ".join(notice.removeprefix("gpt1: ").split())[:400] for notice in self.notices),
        ]
        for group, rows in self.groups().items():
            lines += ["", f"## {group}", "", *_group_table(rows)]
        return "\n".join(lines) + "\n"

    def profiles(self) -> str:
        lines = ["# Time by kernel, in one call"]
        for row in self.rows:
            if row.get("kernel_seconds"):
                shown, rest = row["kernels"][:_KERNELS_SHOWN], row["kernels"][_KERNELS_SHOWN:]
                if rest:
                    totals = {key: sum(kernel[key] for kernel in rest) for key in ("launches", "seconds")}
                    shown.append({"name": f"{len(rest)} others", **totals})
                cells = [[f"`{k['name'][:90]}`", f"{k['launches']:g}", _number(k["seconds"] * 1e3)] for k in shown]
                table = _markdown([["kernel", "launches", "ms"], *cells], text_columns=[0])
                lines += ["", f"## {row['group']}: {row['name']}", "", *table]
        return "\n".join(lines) + "\n"

    def save_json(self, folder: Path) -> None:
        with atomic.write_file(folder / "report.json") as path:
            path.write_text(json.dumps(vars(self), indent=1, default=str), encoding="utf-8")

    def save(self, folder: Path) -> None:
        self.save_json(folder)
        (folder / "report.md").write_text("# Benchmarks\n\n" + self.tables(), encoding="utf-8")
        (folder / "kernels.md").write_text(self.profiles(), encoding="utf-8")
        plot(self.groups(), self.machine, folder / "report.png")


def join(folders: Sequence[Path]) -> Report:
    """The rows of runs on one machine, in order. A run that left no report is passed over."""
    files = [path for folder in folders if (path := folder / "report.json").exists()]
    if not files:
        raise FileNotFoundError("no report.json in " + ", ".join(map(str, folders)))
    runs = [_load(path) for path in files]
    report = Report(runs[0].machine)
    for path, run in zip(files, runs, strict=True):
        for key in ("hardware", "backend", "disabled", "versions"):
            if run.machine[key] != report.machine[key]:
                raise ValueError(f"{path} has {key} {run.machine[key]!r}, but {files[0]} has {report.machine[key]!r}")
        report.tuning |= run.tuning
        for notice in run.notices:
            report.note(notice)
        for row in run.rows:
            report.add(row)
    return report


def _load(path: Path) -> Report:
    try:
        report = Report(**json.loads(path.read_bytes()))
        if report.version == _FORMAT_VERSION:
            report.tables()  # reads every field
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} is not a benchmark report: {error!r}") from None
    if report.version != _FORMAT_VERSION:
        raise ValueError(f"{path} has format version {report.version!r}; this code reads {_FORMAT_VERSION}")
    return report


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _group_table(rows: list[Row]) -> list[str]:
    keys = [key for key in _COLUMNS if any(row.get(key) is not None for row in rows)]
    table = [["", *(_COLUMNS[key][0] for key in keys), "notes"]]
    for row in rows:
        figures = ["" if row.get(key) is None else _COLUMNS[key][1](row[key]) for key in keys]
        extras = {key: f"{x:.4g}" if isinstance(x, float) else x for key, x in row.items() if key not in _NOT_NOTES}
        notes = row.get("status") or ", ".join(f"{key}: {value}" for key, value in extras.items())
        table.append([row["name"], *figures, notes])
    if not any(cells[-1] for cells in table[1:]):
        return _markdown([cells[:-1] for cells in table], text_columns=[0])
    return _markdown(table, text_columns=[0, len(keys) + 1])


def _markdown(table: list[list[str]], text_columns: Sequence[int]) -> list[str]:
    """The first row is the header. Text is set left, and figures right."""
    columns = []
    for index, column in enumerate(zip(*table, strict=True)):
        header, *cells = [cell.replace("|", "\\|") for cell in column]
        width = max(3, len(header), *map(len, cells))
        pad, rule = (str.ljust, "-" * width) if index in text_columns else (str.rjust, "-" * (width - 1) + ":")
        columns.append([pad(cell, width) for cell in (header, rule, *cells)])
    return ["| " + " | ".join(cells) + " |" for cells in zip(*columns, strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.report", description="Join the reports of several runs.")
    parser.add_argument("out", type=Path, help="The folder to write.")
    parser.add_argument("runs", type=Path, nargs="+", help="Folders that were given to --report.")
    arguments = parser.parse_args()
    try:
        join(arguments.runs).save(arguments.out)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
