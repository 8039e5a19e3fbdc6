"""Labels as people type them, turned into one name for each class or choice, or into numbers."""

import dataclasses
import functools
import logging
import math
import re
from collections import Counter
from collections.abc import Container, Sequence
from string import ascii_uppercase

from gpt1.io.columns import NoLabelsError, plain
from gpt1.messages import name_some
from gpt1.tasks.task import Example, Task

log = logging.getLogger(__name__)

_HIDDEN = "-1"  # on the Hugging Face hub, the label of a test row, or of one on which the annotators did not agree
_HUB_LABELS = {  # by task: the names behind the ids 0, 1, ..., for a copy that has lost its `ClassLabel`
    **dict.fromkeys(("qnli", "rte"), ("entailment", "not_entailment")),
    **dict.fromkeys(("mnli", "snli"), ("entailment", "neutral", "contradiction")),
}
_MISSING = re.compile(r"[-?]|n/?a|<na>|\\n|nan|null|#n/a|#[a-z/0]+[!?]")  # the last are a spreadsheet's errors
_WHOLE = re.compile(r"\+?(-?\d+)(?:\.0+|,0{1,2})?(?:e\+?0+)?")  # 1,000 is more likely a thousand than a one
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_SIGNS = str.maketrans("−－＋．", "--+.")  # as typeset, or typed in full width
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # or three decimals
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,'’\s])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")


def settle_labels(task: Task, examples: Sequence[Example]) -> tuple[Task, list[Example]]:
    """The task with its label names, from these examples if it has none, and the examples under those names."""
    task, examples = _by_class_name(task, _labelled(task, examples))
    cells = ["" if example.label is None else str(example.label).strip() for example in examples]
    hub_labels = {
        str(number): name for number, name in enumerate(_HUB_LABELS.get(task.name, ())) if name in task.labels
    }
    if all(label_key(cell) in hub_labels for cell in cells):
        log.warning("reading the label ids as on the hub: %s", ", ".join(map(" is ".join, hub_labels.items())))
        cells = [hub_labels[label_key(cell)] for cell in cells]
    for example, cell in zip(examples, cells, strict=True):
        if not cell:
            raise ValueError(f"{example.source}: {task.label!r} is empty")
        if not task.labels and _MISSING.fullmatch(plain(cell)):
            hint = "" if task.regression else "; if it is a class, name all the classes with --labels"
            raise ValueError(f"{example.source}: {task.label!r} is {cell!r}, which looks like a missing value{hint}")
    values: Sequence[str | float]
    if task.regression:
        values = _scores(task, examples, cells)
    else:
        if not task.labels:
            find = _choice_names if task.choices else _class_names
            task = dataclasses.replace(task, labels=find(task, examples, cells))
        values = _names(task, examples, cells)
    return task, [example._replace(label=values[index], class_names=()) for index, example in enumerate(examples)]


@functools.lru_cache(1024)
def label_key(label: str) -> str:
    """`Yes` is `yes `, and `1.0` is `1`."""
    whole = _WHOLE.fullmatch(label := plain(label).replace("−", "-"))
    return whole[1] if whole else label


def _labelled(task: Task, examples: Sequence[Example]) -> list[Example]:
    """Without the rows that are marked as having no label. In a column of plain numbers, -1 may be a class."""
    keys, first = [label_key(str(example.label)) for example in examples], examples[0]
    if set(keys) == {_HIDDEN} and (first.class_names or _HIDDEN not in map(label_key, task.labels)):
        raise NoLabelsError(f"{first.source}: every label is -1, which marks a hidden one")
    kept: list[Example] = []
    skipped: list[Example] = []
    for example, key in zip(examples, keys, strict=True):
        is_marked = key == task.no_label or (key == _HIDDEN and (task.no_label or example.class_names))
        (skipped if is_marked else kept).append(example)
    if not kept:
        raise NoLabelsError(f"{first.source}: every label is {first.label!r}")
    if skipped:
        log.warning("skipped %d row(s) labelled %r, the first at %s", len(skipped), skipped[0].label, skipped[0].source)
    return kept


def _by_class_name(task: Task, examples: list[Example]) -> tuple[Task, list[Example]]:
    """Each id under a `ClassLabel` becomes its name, since another file may number the classes in another order.

    Where the task's own labels are ids, as GLUE's 0 and 1 are, the name then leads to the task's id for it.
    """
    if not (names := next((tuple(example.class_names) for example in examples if example.class_names), ())):
        return task, examples
    keys = set(map(label_key, names))
    labels_are_ids = set(task.labels) <= set(map(str, range(-1, len(names))))
    names_are_labels = all(map(_NUMBER.fullmatch, keys)) if task.regression else keys <= set(task.labels)
    if not task.labels and not task.regression:
        task = dataclasses.replace(task, labels=names)
    elif labels_are_ids and not names_are_labels and keys.isdisjoint(map(label_key, task.class_names or ())):
        log.warning("%s: the task has no classes named %s, so their ids are read", examples[0].source, name_some(names))
        task = dataclasses.replace(task, class_names=names)
    own_ids = {label_key(name): str(number) for number, name in enumerate(task.class_names or ())}

    def named(example: Example) -> Example:
        key, count = label_key(str(example.label)), len(example.class_names)
        if not key.isdecimal() or int(key) >= count:
            raise ValueError(f"{example.source}: {task.label!r} is {key!r}; its ClassLabel has ids 0 to {count - 1}")
        name = example.class_names[int(key)]
        return example._replace(label=own_ids.get(label_key(name), name))

    return task, [named(example) if example.class_names else example for example in examples]


def _known_key(cell: str, known: Container[str]) -> str:
    """`good.` is `good`, unless it is known under its own spelling."""
    key = label_key(cell)
    return label_key(key[:-1]) if key.endswith(".") and key not in known else key


def _names(task: Task, examples: Sequence[Example], cells: list[str]) -> list[str]:
    places = {label_key(name): place for place, name in enumerate(task.labels)}
    found = {cell: places.get(_known_key(cell, places)) for cell in set(cells)}
    names = []
    for example, cell in zip(examples, cells, strict=True):
        allowed = task.labels[: len(example.choices) or None]
        if (place := found[cell]) is None or place >= len(allowed):
            raise ValueError(
                f"{example.source}: {task.label!r} is {cell[:80]!r}; it must be one of {', '.join(allowed)}"
            )
        names.append(allowed[place])
    return names


def _class_names(task: Task, examples: Sequence[Example], cells: list[str]) -> tuple[str, ...]:
    """Each class under its commonest spelling, in an order that depends on neither spelling nor row order."""
    names: dict[str, str] = {}
    for cell, _ in Counter(cells).most_common():
        names.setdefault(label_key(cell), cell)
    names = {key: cell for key, cell in names.items() if not (key.endswith(".") and label_key(key[:-1]) in names)}
    if len(names) < 2:
        raise ValueError(f"{examples[0].source}: every row's {task.label!r} is {cells[0]!r}; two classes are needed")
    fractions = sum(bool(_NUMBER.fullmatch(key)) and not _WHOLE.fullmatch(key) for key in names)
    if fractions > 2 or len(names) > max(20, len(cells) // 2):
        raise ValueError(
            f"{examples[0].source}: {task.label!r} has {len(names)} values in {len(cells)} rows, such as "
            f"{cells[0][:40]!r}; pass --regression if they are scores, or name them with --labels if they are classes"
        )
    keys = [_known_key(cell, names) for cell in cells]
    if len(cells) >= 20 and (lone := [key for key, count in Counter(keys).items() if count == 1]):
        first = examples[keys.index(lone[0])]
        log.warning("%s: no other row has the label %r; it is kept as a class of its own", first.source, first.label)
    return tuple(names[key] for key in sorted(names, key=lambda key: (int(key) if _WHOLE.fullmatch(key) else 0, key)))


def _choice_names(task: Task, examples: Sequence[Example], cells: list[str]) -> tuple[str, ...]:
    """Answers are letters, the choices' columns, or numbers that show whether they count from 0 or from 1."""
    count = max(len(example.choices) for example in examples)
    keys = Counter(map(label_key, cells))
    letters = ascii_uppercase[:count].lower() if cells[0].islower() else ascii_uppercase[:count]
    numbers = tuple(map(str, range(count + 1)))
    schemes = [task.choices, tuple(letters), numbers[:-1], numbers[1:]]
    fits = {names: sum(keys[label_key(name)] for name in names) for names in schemes if len(names) == count}
    if fits[numbers[:-1]] == fits[numbers[1:]] == len(cells):
        raise ValueError(
            f"{examples[0].source}: no answer is 0 or {count}, so they may count from 0 or from 1; "
            "name the choices in order with --labels"
        )
    return max(fits, key=fits.__getitem__)  # an answer outside the best fit is reported with its line


def _scores(task: Task, examples: Sequence[Example], cells: list[str]) -> list[float]:
    """The column shows its decimal mark: `3,5` and `1.234,5` show a comma, and `1,234` alone shows nothing."""
    numbers = [cell.translate(_SIGNS) for cell in cells]
    shown = {_decimal_mark(number) for number in numbers if task.bounds or not _THOUSANDS.fullmatch(number)}
    points = "." in shown or ("," not in shown and any("." in number for number in numbers))
    # A mark is dropped only if some number can be read no other way: `1,234` beside `2.5` may be a slip of the hand.
    surely_grouped = (_GROUPED.fullmatch(number) for number in numbers if not _THOUSANDS.fullmatch(number))
    grouping = {found["mark"] for found in surely_grouped if found}
    mark = "," if "," in shown and not points else "."
    low, high = task.bounds or (-math.inf, math.inf)
    scores = []
    for example, cell, number in zip(examples, cells, numbers, strict=True):
        problem = f"{example.source}: {task.label!r} is {cell[:80]!r}"
        if (grouped := _GROUPED.fullmatch(number)) and grouped["mark"] in grouping - {mark}:
            number = number.replace(grouped["mark"], "")
        if not _NUMBER.fullmatch(number) and not _GROUPED.fullmatch(number):
            raise ValueError(f"{problem}; it must be a plain number, such as 1234.5")
        if ("," if mark == "." else ".") in number or not _NUMBER.fullmatch(number):
            which = "comma" if "," in number else "point"
            raise ValueError(f"{problem}, whose {which} may mark decimals or thousands; write 1.234 or 1234 throughout")
        if not math.isfinite(score := float(number.replace(",", "."))):
            raise ValueError(f"{problem}; it must be a plain number, such as 1234.5")
        if not low <= score <= high:
            raise ValueError(f"{problem}; it must be from {low} to {high}")
        scores.append(score)
    return scores


def _decimal_mark(number: str) -> str:
    """Its own, or else the one that its thousands mark leaves; or "" where it shows none."""
    marks = re.findall("[.,]", number)
    if len(marks) > 1 and len(set(marks)) == 1:
        return "," if marks[0] == "." else "."
    return marks[-1] if marks else ""
