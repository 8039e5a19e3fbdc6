"""Which examples train, which pick the best epoch, and which are scored once at the end."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpt1.io.columns import NoLabelsError
from gpt1.tasks.reading.examples import Data, has_split, has_splits, read, read_raw
from gpt1.tasks.reading.labels import settle_labels
from gpt1.tasks.task import Example, Task

log = logging.getLogger(__name__)

HELD_OUT = 0.2  # of Story Cloze's 1,871 stories, the 374 that the 2018 release holds out
MOST_HELD_OUT = 5000


class Splits(NamedTuple):
    task: Task  # with its label names settled
    trained_on: str
    train: list[Example]
    dev: dict[str, list[Example]]
    test: dict[str, list[Example]]


def read_splits(task: Task, data: Data, dev: Data | None = None, encoding: str | None = None) -> Splits:
    """Without a training split the dev split trains, and without a dev split a part of the training set stands in."""
    trained_on = "train"
    if not has_split(task, data, "train") and has_split(task, data, "dev"):
        trained_on = "dev"
        log.warning("there is no training split, so the dev split is trained on")
    examples = read_raw(task, data, trained_on if has_splits(task, data) else None, True, encoding)
    if len(examples) < 2:
        raise ValueError(f"there are {len(examples)} example(s) to train on; at least 2 are needed")
    task, train = settle_labels(task, examples)

    if dev is None:
        devs = scored_splits(task, data, [name for name in task.dev if name != trained_on], encoding)
    else:
        devs = {"dev": read(task, dev, task.dev[0] if has_splits(task, dev) else None, encoding=encoding)}
    _note_overlap(train, devs)
    if not devs:
        count = min(max(round(HELD_OUT * len(train)), 1), MOST_HELD_OUT)
        held = set(np.random.RandomState(0).permutation(len(train))[:count].tolist())  # the same for every --seed
        log.warning("held out %d of the %d training examples, to pick the best epoch", count, len(train))
        devs = {"held_out": [example for index, example in enumerate(train) if index in held]}
        train = [example for index, example in enumerate(train) if index not in held]
    return Splits(task, trained_on, train, devs, scored_splits(task, data, ["test"], encoding))


def scored_splits(task: Task, data: Data, names: Sequence[str], encoding: str | None) -> dict[str, list[Example]]:
    """Those of the named splits that the data has, with labels."""
    splits = {}
    for name in names:
        if has_split(task, data, name) and not (name == "test" and task.glue):
            try:
                splits[name] = read(task, data, name, encoding=encoding)
            except NoLabelsError as error:
                if name != "test":
                    raise
                log.warning("%s, so the test split is not scored", error)
    return splits


def _note_overlap(train: list[Example], devs: dict[str, list[Example]]) -> None:
    """By content, so that a copy of the training file counts too. Public sets share a few rows by chance."""
    seen = {(example.texts, example.choices) for example in train}
    for name, examples in devs.items():
        if (shared := sum((example.texts, example.choices) in seen for example in examples)) > len(examples) / 10:
            log.warning(
                "%d of the %d %s examples are also trained on, so their score will be too high",
                *(shared, len(examples), name),
            )
