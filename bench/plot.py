"""A report as one picture: a panel of bars for each table."""

import importlib.util
import textwrap
import warnings
from pathlib import Path
from typing import Any


def plot(groups: dict[str, list[dict[str, Any]]], machine: dict[str, Any], path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        warnings.warn("matplotlib is not installed, so there is no plot", stacklevel=2)
        return
    from matplotlib.figure import Figure

    panels = list(groups.items())
    heights = [2.5 + max(len(rows) for _, rows in panels[start : start + 2]) for start in range(0, len(panels), 2)]
    figure = Figure(figsize=(13, 0.8 + 0.3 * sum(heights)), layout="constrained")
    figure.suptitle(
        f"{machine['hardware']}; backend: {machine['backend']}\n"
        "Bars are wall time a call, in ms; a black tick is the kernels' own time",
        fontsize=10,
    )
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    for index, (title, rows) in enumerate(panels):
        axes = figure.add_subplot(grid[index])
        times = [1e3 * row.get("seconds", 0) for row in rows]
        bars = axes.barh(range(len(rows)), times, color=["tab:orange"] + ["lightsteelblue"] * (len(rows) - 1))
        axes.bar_label(bars, [_label(row) for row in rows], padding=4, fontsize=8)
        kernel_times = [1e3 * (row.get("kernel_seconds") or float("nan")) for row in rows]
        axes.plot(kernel_times, range(len(rows)), "k|")
        axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
        axes.set(xlim=(0, 1.2 * max(times) or 1), ylim=(len(rows) - 0.5, -0.5))
        axes.set_title(textwrap.fill(title, 70), fontsize=9, loc="left")
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _label(row: dict[str, Any]) -> str:
    return f"{row['ratio']:.2f}×" if row.get("ratio") else textwrap.shorten(row.get("status", ""), 60)
