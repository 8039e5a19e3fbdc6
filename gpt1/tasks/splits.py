"""Which examples train, which pick the best epoch, and which are scored once at the end."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpt1.tasks.labels import settle_labels
from gpt1.tasks.reading import find_files, read, read_raw, split_files
from gpt1.tasks.table import NoLabelsError
from gpt1.tasks.task import Example, Task

log = logging.getLogger(__name__)

Data = str | os.PathLike[str] | Sequence[Example]
HELD_OUT = 0.2  # of Story Cloze's 1,871 stories, the 374 that the 2018 release holds out
MOST_HELD_OUT = 5000


class Splits(NamedTuple):
    task: Task  # with its label names settled
    trained_on: str
    train: list[Example]
    dev: dict[str, list[Example]]
    test: dict[str, list[Example]]


def read_splits(task: Task, data: Data, dev: Data | None = None) -> Splits:
    """Without a training split the dev split trains, and without a dev split a part of the training set stands in."""
    folder, trained_on = as_folder(data), "train"
    if folder and not split_files(task, folder, "train") and split_files(task, folder, "dev"):
        trained_on = "dev"
        log.warning("%s has no training split, so its dev split is trained on", folder)
    if isinstance(data, str | os.PathLike):
        examples = read_raw(task, find_files(task, Path(data), trained_on))
    else:
        examples = task.examples(data)
    if len(examples) < 2:
        raise ValueError(f"there are {len(examples)} example(s) to train on; at least 2 are needed")
    task, train = settle_labels(task, examples)

    devs = scored_splits(task, folder, [name for name in task.dev if name != trained_on]) if folder else {}
    if dev is not None:
        devs = {"dev": labelled_examples(task, dev, task.dev[0])}
    if not devs:
        count = min(max(round(HELD_OUT * len(train)), 1), MOST_HELD_OUT)
        held = set(np.random.RandomState(0).permutation(len(train))[:count].tolist())  # the same for every --seed
        log.warning("held out %d of the %d training examples, to pick the best epoch", count, len(train))
        devs = {"held_out": [example for index, example in enumerate(train) if index in held]}
        train = [example for index, example in enumerate(train) if index not in held]
    return Splits(task, trained_on, train, devs, scored_splits(task, folder, ["test"]) if folder else {})


def as_folder(data: Data) -> Path | None:
    return Path(data) if isinstance(data, str | os.PathLike) and os.path.isdir(data) else None


def scored_splits(task: Task, folder: Path, names: Sequence[str]) -> dict[str, list[Example]]:
    """Those of the named splits that the folder has, with labels."""
    splits = {}
    for name in names:
        if split_files(task, folder, name) and not (name == "test" and task.glue):
            try:
                splits[name] = read(task, folder, name)
            except NoLabelsError as error:
                if name != "test":
                    raise
                log.warning("%s, so the test split is not scored", error)
    return splits


def labelled_examples(task: Task, data: Data, split: str | None) -> list[Example]:
    if isinstance(data, str | os.PathLike):
        return read(task, data, split)
    if not len(data):
        raise ValueError("there are no examples to score")
    return settle_labels(task, task.examples(data))[1]
