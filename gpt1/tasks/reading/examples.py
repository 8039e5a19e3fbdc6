"""A task's examples, from a file, a table in memory, or one split of a folder or of a mapping."""

import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gpt1.io.columns import NoColumnError, Row
from gpt1.io.table import read_lines, read_rows
from gpt1.tasks.catalog import find_task
from gpt1.tasks.reading.files import find_files, inside_one_split, split_files, split_names
from gpt1.tasks.reading.labels import settle_labels
from gpt1.tasks.task import Example, Input, Task

log = logging.getLogger(__name__)

_TOTAL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)

Data = str | os.PathLike[str] | Iterable[Input] | Mapping[str, Iterable[Input]]  # the last has a table for each split


def read(
    task: Task | str, path: Data, split: str | None = None, *, labelled: bool = True, encoding: str | None = None
) -> list[Example]:
    """Every example in a file or a table, or in one split of a folder (by default `train`), in their own order.

    With `labelled=False` the label column is not looked at, and need not be there.
    """
    task = find_task(task)
    examples = read_raw(task, path, split, labelled, encoding)
    return settle_labels(task, examples)[1] if labelled else examples


def has_splits(task: Task, data: Data) -> bool:
    if not isinstance(data, str | os.PathLike):
        return isinstance(data, Mapping)
    named = any(has_split(task, data, split) for split in ("train", *task.dev, "test"))
    return named or (os.path.isdir(data) and not inside_one_split(task, Path(data)))


def has_split(task: Task, data: Data, split: str) -> bool:
    if isinstance(data, str | os.PathLike):
        return os.path.isdir(data) and bool(split_files(task, Path(data), split))
    return isinstance(data, Mapping) and any(name in data for name in split_names(split))


def read_raw(task: Task, data: Data, split: str | None, labelled: bool, encoding: str | None) -> list[Example]:
    """The examples, with their labels as the data spells them."""
    if isinstance(data, str | os.PathLike):
        return [example for example, _ in read_files(task, Path(data), split, labelled, encoding)]
    if isinstance(data, Mapping):
        if not has_split(task, data, split := split or "train"):
            raise ValueError(f"the data has no {split} split, only {', '.join(map(repr, data))}")
        data = next(data[name] for name in split_names(split) if name in data)
    if not (examples := task.examples(data, labelled=labelled)):
        raise ValueError("there are no examples")
    return examples


def read_files(
    task: Task, path: Path, split: str | None, labelled: bool, encoding: str | None, lines: bool = False
) -> list[tuple[Example, dict[str, Any]]]:
    """Each example beside its row's other columns. With `lines`, each line is an input, and there is no header."""
    files, parsed = find_files(task, path, split), []
    for file in files:
        group = file.parent.name if task.nested else ""
        rows = _line_rows(task, file, encoding) if lines else _table_rows(task, file, labelled, encoding)
        for row in _without_totals(list(rows), task.label) if labelled else rows:
            parsed += task.parse(row, labelled, group)
    examples = [example for example, _ in parsed]
    if not examples:
        raise ValueError(f"{files[0]} has no examples")
    for place, column in enumerate(task.text):
        if not any(example.texts[place] for example in examples):
            raise ValueError(f"{examples[0].source}: {column!r} is empty in every row")
    if empty := [example for example in examples if not all(example.texts + example.choices)]:
        log.warning("kept %d row(s) with an empty text, the first at %s", len(empty), empty[0].source)
    return parsed


def _table_rows(task: Task, file: Path, labelled: bool, encoding: str | None) -> Iterator[Row]:
    try:
        return read_rows(file, task.columns(labelled), encoding)
    except NoColumnError as error:
        if labelled or task.kind != "classification":
            raise
        if ".txt" not in map(str.lower, file.suffixes):
            raise NoColumnError(f"{error}; if each line is an input, pass --lines") from None
    log.warning("%s has no header that names %r, so each line is an input", file, task.text[0])
    return _line_rows(task, file, encoding)


def _without_totals(rows: list[Row], label: str) -> list[Row]:
    """A spreadsheet's last row may be headed "Total", with the labels' sum or nothing. It is no example."""
    if not rows or not any(_TOTAL.fullmatch(str(cell)) for cell in (rows[-1].cells | rows[-1].others).values()):
        return rows
    *labels, last = (str(row.cells.get(label, "")).strip().replace(",", ".") for row in rows)
    try:
        is_total = not last or (last not in labels and math.isclose(float(last), sum(map(float, labels)), rel_tol=1e-3))
    except ValueError:
        return rows
    if is_total:
        log.warning("%s: skipped a row of totals", rows[-1].source)
    return rows[:-1] if is_total else rows


def _line_rows(task: Task, file: Path, encoding: str | None) -> Iterator[Row]:
    """A blank line is a row too, so that the predictions line up with the file. Those at its end are not."""
    if task.kind != "classification":
        raise ValueError(f"--lines is for a task that reads one text; this one is {task.kind}")
    for number, line in enumerate("".join(read_lines(file, encoding)).rstrip().split("\n"), 1):
        yield Row(f"{file}, line {number}", {task.text[0]: line}, {})
