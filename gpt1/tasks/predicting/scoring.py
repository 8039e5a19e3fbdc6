"""A model's scores on labelled examples, and the table that sets them beside the paper's."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.box import SIMPLE_HEAD
from rich.console import Console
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

    Returns each split's figures by name: the metrics as fractions, and "majority_score", the task's metric for always
    giving the commonest label. "seen" counts the examples that were trained on, and "unseen" has the figures without
    them. With `per_class`, a task with classes also has "classes": their precision, recall and confusions.
    """
    task = predictor.task
    scores: Scores = {}
    for name, examples in _splits_to_score(predictor, data, split, encoding).items():
        if isinstance(predictor, ZeroShot):
            predictions, threshold = predictor.predict_split(examples)
            scores |= score(task, name, examples, predictions)
            if threshold is not None:
                scores[name]["threshold"] = threshold
        else:
            predictions = predictor.predict(examples)
            scores |= score(task, name, examples, predictions, predictor.was_trained_on(examples))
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


def score(
    task: Task,
    split: str,
    examples: Sequence[Example],
    predictions: Sequence[Prediction],
    seen: Sequence[bool] | None = None,
) -> Scores:
    """The split's figures, and each group's where it has several. `seen` says which examples were trained on."""
    pairs = list(zip(examples, predictions, strict=True))
    scores = {split: _figures(task, pairs, split)}
    if seen is not None:
        scores[split]["seen"] = sum(seen)
        if 0 < sum(seen) < len(seen):
            unseen = [pair for pair, is_seen in zip(pairs, seen, strict=True) if not is_seen]
            scores[split]["unseen"] = _figures(task, unseen, split)
    if len(groups := sorted({example.group for example in examples})) > 1:
        for group in groups:
            scores[f"{split}/{group}"] = _figures(task, [pair for pair in pairs if pair[0].group == group], group)
    return scores


def _figures(task: Task, pairs: list[tuple[Example, Prediction]], name: str) -> dict[str, Any]:
    truth, predicted = [example.label for example, _ in pairs], [prediction.label for _, prediction in pairs]
    figures: dict[str, Any] = {"examples": len(pairs), "cut": sum(prediction.cut for _, prediction in pairs)}
    if task.regression:
        figures |= regression_scores(np.array(truth), np.array(predicted))
    else:
        place: dict[object, int] = {label: index for index, label in enumerate(task.labels)}
        classes = [place[label] for label in truth]
        found = class_scores(classes, [place[label] for label in predicted], len(place))
        majority = class_scores(classes, [np.bincount(classes).argmax()] * len(classes), len(place))
        figures |= {metric: found[metric] for metric in task.metrics}
        figures |= {"majority": majority["accuracy"], "majority_score": majority[task.metric]}
    if len(set(predicted)) == 1 < len(set(truth)):
        figures["only_prediction"] = predicted[0]
    if paper := task.paper.get(name, task.paper.get("")):
        figures["paper"] = round(paper / 100, 3)
    return figures


def print_scores(console: Console, task: Task, scores: Scores) -> None:
    """The table of metrics, whatever should qualify them, and the figures of each class where there are any."""
    rows: Scores = {}
    for split, figures in scores.items():
        rows |= {split: figures} | ({f"{split}, unseen": figures["unseen"]} if "unseen" in figures else {})
    names = dict.fromkeys([task.metric, "majority_score", "paper", *task.metrics])
    shown = [name for name in names if any(name in figures for figures in rows.values())]
    legend = {
        "majority_score": f"majority: the {task.metric} of always giving the commonest label",
        "paper": f"paper: its {task.metric} on the test set, fine-tuned",
    }
    headings = ["examples", "cut", *(name.removesuffix("_score") for name in shown)]
    table = score_table([task.name], headings, "\n".join(legend[name] for name in shown if name in legend))
    for split, figures in rows.items():
        table.add_row(split, f"{figures['examples']:,}", f"{figures['cut']:,}", *map(percent, map(figures.get, shown)))
    console.print(table)
    for split, figures in scores.items():
        if seen := figures.get("seen"):
            meaning = (
                "the unseen row leaves them out" if "unseen" in figures else "its score shows only what is recalled"
            )
            console.print(f"{split}: {seen:,} of the {figures['examples']:,} examples were trained on; {meaning}.")
        if "only_prediction" in figures:
            console.print(f"{split}: the model predicts {figures['only_prediction']!r} for every example.")
        if "threshold" in figures:
            console.print(f"{split}: the threshold is {figures['threshold']:.4f}.")
        if "classes" in figures:
            console.print(class_table(split, figures["classes"]))


def score_table(names: Sequence[str], numbers: Sequence[str], caption: str) -> Table:
    """An empty table with columns of `names`, then of `numbers`."""
    return Table(
        *(Column(name, overflow="fold") for name in names),
        *(Column(name, justify="right", no_wrap=" " not in name, overflow="fold") for name in numbers),
        box=SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        caption=caption,
        caption_justify="left",
    )


def percent(score: float | None) -> str:
    return "" if score is None else f"{100 * score:.1f}"


def class_table(split: str, classes: dict[str, dict[str, Any]]) -> Table:
    """With many classes, each one's commonest mistake stands in for its row of the matrix."""
    shares, whole = ("precision", "recall", "f1"), len(classes) <= _WIDEST_MATRIX
    confusions = [f"as {label}" for label in classes] if whole else ["most often mistaken for"]
    caption = "as X: how many of the row's examples were predicted as X" if whole else ""
    table = score_table([split], ["examples", *shares, *confusions], caption)
    for label, figures in classes.items():
        counts = [f"{count:,}" for count in figures["predicted"].values()]
        mistakes = +Counter(figures["predicted"] | {label: 0})
        worst = "".join(f"{other} ({count:,})" for other, count in mistakes.most_common(1))
        percents = (percent(figures[name]) for name in shares)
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
            predictions = ZeroShot(task, model, tokenizer, precision=precision).predict_split(examples)[0]
            scores = score(task, "dev", examples, predictions)["dev"]
            figures[f"{ZERO_SHOT}{task.name}_{task.metric}"] = scores[task.metric]
        return figures

    return probe
