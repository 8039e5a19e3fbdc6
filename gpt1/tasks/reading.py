"""A task's examples, from a file or from a split of a folder."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpt1.tasks.catalog import find_task
from gpt1.tasks.labels import settle_labels
from gpt1.tasks.table import Columns, read_rows
from gpt1.tasks.task import Example, Task

log = logging.getLogger(__name__)

_SUFFIXES = [kind + packed for kind in (".tsv", ".csv", ".jsonl", ".json", ".txt") for packed in ("", ".gz")]
_ALIASES = {"dev": ("dev", "validation", "valid", "val")}
_ID_COLUMNS = ("index", "id", "idx", "InputStoryid", "pairID")


def read(
    task: Task | str, path: str | os.PathLike[str], split: str | None = None, *, labelled: bool = True
) -> list[Example]:
    """Every example in a file, or in one split of a folder (by default `train`), in the file's order.

    With `labelled=False` the label column is not looked at, and need not be there.
    """
    task = find_task(task)
    examples = read_raw(task, find_files(task, Path(path), split), labelled)
    return settle_labels(task, examples)[1] if labelled else examples


def find_files(task: Task, path: Path, split: str | None) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    name = split or "train"
    files = split_files(task, path, name)
    if not files and task.nested and split is None:  # a folder inside one split
        files = _in_order([*path.glob("*.txt"), *path.glob("*/*.txt")])
    if not files:
        sought = " or ".join([f"{name}.tsv, .csv, .jsonl", *task.files.get(name, ())])
        found = ", ".join(entry.name for entry in _in_order(list(path.iterdir()))[:10]) or "nothing"
        raise FileNotFoundError(f"{path} has no {name} split: looked for {sought}, and found {found}")
    return files


def split_files(task: Task, folder: Path, split: str) -> list[Path]:
    """The files of a split, or none."""
    names = {stem + suffix for stem in _ALIASES.get(split, (split,)) for suffix in _SUFFIXES}
    files = sorted(file for file in folder.iterdir() if file.name.lower() in names)
    if len(files) > 1:
        raise ValueError(f"{folder} has {' and '.join(file.name for file in files)}; give the file that is meant")
    for pattern in task.files.get(split, ()):
        files = files or _in_order([file for file in folder.glob(pattern) if "tokenized" not in file.parent.name])
    return files


def _in_order(files: list[Path]) -> list[Path]:
    """2.txt comes before 10.txt. The `._` files that macOS leaves in archives are not data."""
    visible = [file for file in files if not file.name.startswith(".")]
    return sorted(visible, key=lambda file: (file.parent, len(file.name), file.name))


def read_raw(task: Task, files: list[Path], labelled: bool = True) -> list[Example]:
    """The examples, with their labels as the files spell them."""
    examples = task.examples(example for file in files for example in _examples(task, file, labelled))
    if unagreed := [example for example in examples if labelled and example.label == task.no_label]:
        log.warning("skipped %d row(s) labelled %r, the first at %s", len(unagreed), task.no_label, unagreed[0].source)
        examples = [example for example in examples if example.label != task.no_label]
    if not examples:
        raise ValueError(f"{files[0]} has no examples")
    for place, column in enumerate(task.text):
        if not any(example.texts[place] for example in examples):
            raise ValueError(f"{examples[0].source}: {column!r} is empty in every row")
    if empty := [example for example in examples if not all(example.texts + example.choices)]:
        log.warning("kept %d row(s) with an empty text, the first at %s", len(empty), empty[0].source)
    return examples


def _examples(task: Task, file: Path, labelled: bool) -> Iterator[Example]:
    label_column = task.label if labelled else None
    columns = Columns((*task.text, *task.choices), (task.label, *_ID_COLUMNS), label_column, task.header, task.ragged)
    group = file.parent.name if task.nested else ""
    for line, record in read_rows(file, columns):
        source = f"{file}, line {line}"
        own_id = next((str(record[name]).strip() for name in _ID_COLUMNS if name in record), "")
        for row in _unnest(record, task.nested, source) if task.nested else [record]:
            choices = [_text(item, name, source) for name in task.choices for item in _listed(row[name])]
            while len(choices) > 2 and not choices[-1]:  # a question with fewer choices than there are columns
                choices.pop()
            texts = tuple(_text(row[name], name, source) for name in task.text)
            label = _text(row[task.label], task.label, source) if labelled else None
            yield Example(texts, label, tuple(choices), own_id, group, source)


def _unnest(record: dict[str, Any], keys: tuple[str, ...], source: str) -> list[dict[str, Any]]:
    lists = {key: _listed(record[key]) for key in keys if key in record}
    if len(set(map(len, lists.values()))) > 1:
        raise ValueError(f"{source}: there are {', '.join(f'{len(items)} {key}' for key, items in lists.items())}")
    return [record | dict(zip(lists, items, strict=True)) for items in zip(*lists.values(), strict=True)]


def _listed(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _text(cell: Any, column: str, source: str) -> str:
    if isinstance(cell, list | dict):
        raise ValueError(f"{source}: {column!r} holds a {type(cell).__name__}; it must be text")
    if isinstance(cell, bool):
        return str(cell).lower()
    return (cell or "").strip()
