"""Which examples train, which pick the best epoch, and which are scored once at the end."""

import logging
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gpt1.io.columns import NoLabelsError
from gpt1.tasks.reading.examples import Data, has_split, has_splits, read, read_raw
from gpt1.tasks.reading.labels import settle_labels
from gpt1.tasks.task import Example, Task

log = logging.getLogger(__name__)

HELD_OUT = 0.2  # of Story Cloze's 1,871 stories, the 374 that the 2018 release holds out
MOST_HELD_OUT = 5000
_ENOUGH_TO_SCORE = 20  # groups of linked pairs
_FEWEST_PASSAGES = 10  # fewer contexts than this are fixed prompts, all of which must be trained on


class Splits(NamedTuple):
    task: Task  # with its label names settled
    trained_on: str
    train: list[Example]
    dev: dict[str, list[Example]]
    test: dict[str, list[Example]]


def read_splits(
    task: Task, data: Data, dev: Data | None = None, encoding: str | None = None, *, by_text: bool = True
) -> Splits:
    """Without a training split the dev split trains, and without a dev split a part of the training set stands in.

    That part is drawn `by_text`, so that a repeated text lies on one side, or else row by row.
    """
    trained_on = "train"
    if not has_split(task, data, "train") and has_split(task, data, "dev"):
        trained_on = "dev"
        log.warning("there is no training split, so the dev split is trained on")
    examples = read_raw(task, data, trained_on if has_splits(task, data) else None, True, encoding)
    task, train = settle_labels(task, examples)
    if len(train) < 2:
        raise ValueError(f"there are {len(train)} example(s) to train on; at least 2 are needed")

    if dev is None:
        devs = scored_splits(task, data, [name for name in task.dev if name != trained_on], encoding)
    else:
        devs = {"dev": read(task, dev, task.dev[0] if has_splits(task, dev) else None, encoding=encoding)}
    if not devs:
        held = _hold_out_by_text(task, train) if by_text else _hold_out(range(len(train)))
        log.warning("held out %d of the %d training examples, to pick the best epoch", len(held), len(train))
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


def _hold_out_by_text(task: Task, examples: list[Example]) -> set[int]:
    """Pairs that share even one text stay together, since that text alone often gives the label away.

    So do questions about one passage, which is the longest column of their context. Where a few texts link nearly all
    the examples, as fixed hypotheses do, only equal examples can.
    """
    keys = [_text_key(task, example) for example in examples]
    if task.choices and task.name != "storycloze":  # its columns are single sentences, and a few recur by chance
        columns = ([key[place] for key in keys] for place in range(len(task.text)))
        passages = max(columns, key=lambda column: sum(map(len, column)))
        if len(set(passages)) >= _FEWEST_PASSAGES:
            return _hold_out([passage or key for passage, key in zip(passages, keys, strict=True)])
    if task.kind in ("entailment", "similarity") and len(set(linked := _linked(keys))) > 1:
        held = _hold_out(linked)
        if len({linked[row] for row in held}) >= _ENOUGH_TO_SCORE:
            return held
    return _hold_out(keys)


def _linked(pairs: list[tuple[str, ...]]) -> list[str]:
    """For each pair, one text that stands for all the pairs that shared texts connect it with (union-find)."""
    parents: dict[str, str] = {}

    def root(text: str) -> str:
        while (parent := parents.setdefault(text, text)) != text:
            parents[text], text = parents[parent], parent
        return text

    for first, second in pairs:
        parents[root(second)] = root(first)
    return [root(first) for first, _ in pairs]


def _hold_out(keys: Sequence[Hashable]) -> set[int]:
    """The rows to hold out, which are the same for every --seed. Those with equal keys stay together."""
    by_key: dict[Hashable, list[int]] = {}
    for row, key in enumerate(keys):
        by_key.setdefault(key, []).append(row)
    if len(groups := list(by_key.values())) < 2:
        raise ValueError(f"all {len(keys)} examples have the same text, so none can be held out")
    room = min(max(round(HELD_OUT * len(keys)), 1), MOST_HELD_OUT)
    held: set[int] = set()
    for number in np.random.RandomState(0).permutation(len(groups)):
        if len(held) + len(groups[number]) <= room:
            held.update(groups[number])
    smallest = min(groups, key=len)
    return held or set(smallest)


def _text_key(task: Task, example: Example) -> tuple[str, ...]:
    """Without what a model ignores: case, spacing, and the order of a symmetric pair or of the choices."""
    texts, choices = (["".join(text.casefold().split()) for text in part] for part in (example.texts, example.choices))
    return *(sorted(texts) if task.kind == "similarity" else texts), *sorted(choices)
