"""A model's scores on labelled examples, and the table that sets them beside the paper's."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.box import SIMPLE_HEAD
from rich.table import Column, Table

from gpt1.gpt import GPT
from gpt1.tasks.catalog import TASKS, find_task_folders
from gpt1.tasks.predicting.metrics import class_scores, regression_scores
from gpt1.tasks.predicting.metrics import per_class as class_figures
from gpt1.tasks.predicting.predictor import Predictor
from gpt1.tasks.predicting.zero_shot import ZeroShot
from gpt1.tasks.reading.examples import Data, has_splits, read
from gpt1.tasks.reading.splits import scored_splits
from gpt1.tasks.task import Example, Prediction, Task
from gpt1.tokenizer import Tokenizer
from gpt1.training.language_modelling import Probe
from gpt1.training.plot import ZERO_SHOT

_WIDEST_MATRIX = 8  # classes; more do not fit a terminal

Scores = dict[str, dict[str, Any]]  # by split, or split/group


def evaluate(
    predictor: Predictor | ZeroShot,
    data: Data,
    split: str | None = None,
    *,
    encoding: str | None = None,
    per_class: bool = False,
) -> Scores:
    """Score some examples, a file, or a folder: its `split`, or the dev and test splits that were not trained on.

    With `per_class`, each split of a task with classes also has "classes": their precision, recall and confusions.
    """
    task = predictor.task
    scores: Scores = {}
    for name, examples in _splits_to_score(predictor, data, split, encoding).items():
        predictions = predictor.predict(examples)
        scores |= score(task, name, examples, predictions)
        if per_class and not task.regression and not task.choices:
            scores[name]["classes"] = class_figures(task.labels, examples, predictions)
    return scores


def _splits_to_score(
    predictor: Predictor | ZeroShot, data: Data, split: str | None, encoding: str | None
) -> dict[str, list[Example]]:
    task, is_path = predictor.task, isinstance(data, str | os.PathLike)
    if not has_splits(task, data):
        return {Path(str(data)).stem if is_path else "examples": read(task, data, split, encoding=encoding)}
    if split is not None:
        return {split: read(task, data, split, encoding=encoding)}
    trained_on = predictor.origin.get("trained_on") if isinstance(predictor, Predictor) else None
    if splits := scored_splits(task, data, [name for name in (*task.dev, "test") if name != trained_on], encoding):
        return splits
    where = data if is_path else "the data"
    raise FileNotFoundError(f"{where} has no dev or test split to score; give a file, or name one with --split")


def score(task: Task, split: str, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
    """The split's figures, and each group's where it has several."""
    pairs = list(zip(examples, predictions, strict=True))
    scores = {split: _figures(task, pairs, split)}
    if len(groups := sorted({example.group for example in examples})) > 1:
        for group in groups:
            scores[f"{split}/{group}"] = _figures(task, [pair for pair in pairs if pair[0].group == group], group)
    return scores


def _figures(task: Task, pairs: list[tuple[Example, Prediction]], name: str) -> dict[str, float]:
    truth, predicted = [example.label for example, _ in pairs], [prediction.label for _, prediction in pairs]
    figures: dict[str, float] = {"examples": len(pairs), "cut": sum(prediction.cut for _, prediction in pairs)}
    if task.regression:
        figures |= regression_scores(np.array(truth), np.array(predicted))
    else:
        place: dict[object, int] = {label: index for index, label in enumerate(task.labels)}
        found = class_scores([place[label] for label in truth], [place[label] for label in predicted], len(place))
        figures |= {metric: found[metric] for metric in task.metrics}
        figures["majority"] = max(Counter(truth).values()) / len(truth)
    if paper := task.paper.get(name, task.paper.get("")):
        figures["paper"] = round(paper / 100, 3)
    return figures


def score_table(task: Task, scores: Mapping[str, Mapping[str, float]]) -> Table:
    names = dict.fromkeys([task.metric, "paper", *task.metrics, "majority"])
    shown = [name for name in names if any(name in figures for figures in scores.values())]
    notes = {
        "paper": f"paper: its {task.metric} on the test set, fine-tuned",
        "majority": "majority: the commonest label's share",
    }
    table = Table(
        task.name,
        *(Column(name, justify="right") for name in ("examples", "cut", *shown)),
        box=SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        caption="\n".join(note for name, note in notes.items() if name in shown),
        caption_justify="left",
    )
    for split, figures in scores.items():
        percents = [f"{100 * figures[name]:.1f}" if name in figures else "" for name in shown]
        table.add_row(split, f"{figures['examples']:,}", f"{figures['cut']:,}", *percents)
    return table


def class_table(split: str, classes: dict[str, dict[str, Any]]) -> Table:
    """With many classes, each one's commonest mistake stands in for its row of the matrix."""
    shares, whole = ("precision", "recall", "f1"), len(classes) <= _WIDEST_MATRIX
    confusions = [f"as {label}" for label in classes] if whole else ["most often mistaken for"]
    table = Table(
        Column(split, overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in ("examples", *shares)),
        *(Column(name, justify="right", overflow="fold") for name in confusions),
        box=SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        caption="as X: how many of the row's examples were predicted as X" if whole else None,
        caption_justify="left",
    )
    for label, figures in classes.items():
        counts = [f"{count:,}" for count in figures["predicted"].values()]
        mistakes = +Counter(figures["predicted"] | {label: 0})
        worst = "".join(f"{other} ({count:,})" for other, count in mistakes.most_common(1))
        percents = (f"{100 * figures[name]:.1f}" for name in shares)
        table.add_row(label, f"{figures['examples']:,}", *percents, *(counts if whole else [worst]))
    return table


def zero_shot_probe(data: Path, encoding: str | None = None, precision: str = "auto") -> Probe:
    """For `pretrain`: scores the dev set of each task in `data` that has a heuristic. The files are read now."""
    folders = find_task_folders(data)
    tasks = [TASKS[name] for name in folders if TASKS[name].zero_shot or TASKS[name].choices]
    if not tasks:
        raise ValueError(f"{data} has no task with a zero-shot heuristic: cola, sst2, race or storycloze")
    devs = [(task, read(task, folders[task.name], "dev", encoding=encoding)) for task in tasks]

    def probe(model: GPT, tokenizer: Tokenizer) -> dict[str, float]:
        figures = {}
        for task, examples in devs:
            predictions = ZeroShot(task, model, tokenizer, precision=precision).predict(examples)
            scores = score(task, "dev", examples, predictions)["dev"]
            figures[f"{ZERO_SHOT}{task.name}_{task.metric}"] = scores[task.metric]
        return figures

    return probe
