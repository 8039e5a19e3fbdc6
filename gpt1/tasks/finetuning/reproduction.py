"""The paper's fine-tuning results and two of its analyses, from a folder of tasks to one table."""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from rich.table import Table

from gpt1.gpt import GPT
from gpt1.io import atomic
from gpt1.messages import PlainConsole
from gpt1.tasks.catalog import TASKS, find_task, find_task_folders
from gpt1.tasks.finetuning.run import finetune
from gpt1.tasks.finetuning.settings import Settings
from gpt1.tasks.predicting.scoring import percent, score_table
from gpt1.training.plot import chart
from gpt1.training.recipe import check_range
from gpt1.training.run import begins_with

RELEASED = "openai-community/openai-gpt"
SUMMARY, SUMMARY_FORMAT = "summary.json", 1
PLOTS = ("transfer_layers.png", "auxiliary_loss.png")

Summary = dict[str, Any]  # a row of summary.json: one split's scores, as fractions, over the seeds


class _Variant(NamedTuple):
    """How a run departs from the paper's."""

    transfer_layers: int | None = None  # None for all
    auxiliary_loss: bool = True

    def folder(self, seed: int) -> str:
        layers = "" if self.transfer_layers is None else f"layers-{self.transfer_layers}-"
        return f"{layers}{'' if self.auxiliary_loss else 'no-lm-'}seed-{seed}"


def reproduce(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] = RELEASED,
    tasks: Sequence[str] = (),
    seeds: Sequence[int] = (0,),
    transfer_layers: Sequence[int] = (),
    ablate_lm: bool = False,
    **options: Any,
) -> list[Summary]:
    """Fine-tune on each task that has a folder in `data`, or on `tasks`, once a seed, and return the table's rows.

    Each count in `transfer_layers` adds runs that keep only so many pretrained blocks, and `ablate_lm` adds runs
    without the auxiliary next-token loss. Other keywords go to `finetune`. Calling this again continues the work.
    """
    out, folders = Path(out), _chosen_folders(Path(data), tasks)
    variants = [_Variant(), *map(_Variant, dict.fromkeys(transfer_layers))] + [_Variant(None, False)] * ablate_lm
    _check(out, seeds)
    layers = GPT.from_pretrained(model).config.n_layer if transfer_layers else 0
    for count in transfer_layers:
        check_range("transfer_layers", count, 0, layers)
    console = PlainConsole()
    runs = list(product(dict.fromkeys(seeds), variants, folders))  # every task has one score before any has two
    results: dict[tuple[str, _Variant], dict[int, dict[str, Any]]] = {key: {} for key in product(folders, variants)}
    for number, (seed, variant, name) in enumerate(runs, 1):
        folder = out / name / variant.folder(seed)
        console.print(f"Run {number} of {len(runs)}: {folder}", soft_wrap=True)
        settings = options | {"seed": seed, "transfer_layers": variant.transfer_layers}
        if not variant.auxiliary_loss:
            settings["lm_weight"] = 0
        results[name, variant][seed] = finetune(name, folders[name], folder, model=model, rescore=False, **settings)
        rows = [row for key, by_seed in results.items() if by_seed for row in _summaries(*key, by_seed)]
        with atomic.write_file(out / SUMMARY) as path:
            path.write_bytes(json.dumps({"format": SUMMARY_FORMAT, "rows": rows}, indent=2).encode() + b"\n")
    plot_analyses(rows, layers, out)
    console.print(summary_table(rows))
    return rows


def _chosen_folders(data: Path, tasks: Sequence[str]) -> dict[str, Path]:
    found = find_task_folders(data)
    names = [find_task(task).name for task in ([tasks] if isinstance(tasks, str) else tasks)]
    if missing := [name for name in names if name not in found]:
        raise FileNotFoundError(f"{data} has no folder for {', '.join(missing)}, only for {', '.join(found)}")
    return {name: found[name] for name in names} or found


def _check(out: Path, seeds: Sequence[int]) -> None:
    """A mistake should stop the first run, not a later one."""
    if not seeds:
        raise ValueError("there are no seeds; at least one is needed")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError("reproduce runs in one process; to use several GPUs, give each some --tasks and its own --out")
    for seed in seeds:
        Settings(seed=seed)
    ours = (out / SUMMARY).exists() and begins_with(out / SUMMARY, b'{\n  "format": ')
    if not ours and (found := [name for name in (SUMMARY, *PLOTS) if (out / name).exists()]):
        raise ValueError(f"{out} already holds {found[0]}, which this would overwrite; choose another --out")


def _summaries(name: str, variant: _Variant, by_seed: dict[int, dict[str, Any]]) -> Iterator[Summary]:
    """A row for the test split where it has labels, and otherwise for each dev split; and for their groups."""
    first = next(iter(by_seed.values()))
    for split, figures in first["scores"].items():
        if split.startswith("test") == (first["split"] == "test"):
            scores = [results["scores"][split][TASKS[name].metric] for results in by_seed.values()]
            yield {
                "task": name,
                "split": split,
                "examples": figures["examples"],
                "metric": TASKS[name].metric,
                **variant._asdict(),
                "seeds": list(by_seed),
                "scores": scores,
                "median": median(scores),
                "paper": figures.get("paper"),
            }


def summary_table(rows: list[Summary]) -> Table:
    caption = "paper: its full model's score on the test set, whose labels GLUE keeps secret"
    table = score_table(["task", "split", "metric"], ["examples", "runs", "median", "range", "paper"], caption)
    for row in rows:
        layers, scores = row["transfer_layers"], row["scores"]
        change = "" if layers is None else f", {layers} layers"
        change += "" if row["auxiliary_loss"] else ", no LM loss"
        table.add_row(
            row["task"] + change,
            row["split"],
            row["metric"],
            f"{row['examples']:,}",
            str(len(scores)),
            percent(row["median"]),
            f"{percent(min(scores))} to {percent(max(scores))}" if len(scores) > 1 else "",
            "" if change else percent(row["paper"]),
        )
    return table


def plot_analyses(rows: list[Summary], layers: int, folder: Path) -> None:
    """Draw the medians of whichever analyses were run, on a model of so many `layers`."""
    by_split: dict[str, list[Summary]] = {}
    for row in rows:
        if "/" not in row["split"]:
            by_split.setdefault(f"{row['task']} {row['split']} ({row['metric']})", []).append(row)

    if any(row["transfer_layers"] is not None for row in rows):
        with chart(folder / PLOTS[0], "pretrained layers transferred", "score (%)") as axes:
            axes.locator_params("x", integer=True)
            for label, some in by_split.items():
                points = [(row["transfer_layers"], 100 * row["median"]) for row in some if row["auxiliary_loss"]]
                curve = {layers if count is None else count: score for count, score in points}
                axes.plot(*zip(*sorted(curve.items()), strict=True), "o-", label=label)

    if not all(row["auxiliary_loss"] for row in rows):
        with chart(folder / PLOTS[1], "score (%)", "") as axes:
            places = np.arange(len(by_split))
            whole = [row for some in by_split.values() for row in some if row["transfer_layers"] is None]
            for shift, used, label in (-0.2, True, "with the auxiliary loss"), (0.2, False, "without"):
                scores = [100 * row["median"] for row in whole if row["auxiliary_loss"] == used]
                axes.barh(places + shift, scores, 0.4, label=label)
            axes.set_yticks(places, list(by_split))
            axes.invert_yaxis()
