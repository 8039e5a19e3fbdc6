"""Which files of a folder hold a split."""

import re
from pathlib import Path

from gpt1.io.frames import FORMATS
from gpt1.tasks.task import Task

_TEXT_SUFFIXES = [kind + packed for kind in (".tsv", ".csv", ".jsonl", ".json", ".txt") for packed in ("", ".gz")]
_DEV_NAMES = ("dev", "validation", "valid", "val")
_SHARDS = ("{}-*-of-*.parquet", "data/{}-*-of-*.parquet", "{}/*.parquet", "{}/data-*-of-*.arrow")  # the hub's layouts


def find_files(task: Task, path: Path, split: str | None) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    name = split or "train"
    files = split_files(task, path, name)
    if not files and split is None:
        files = inside_one_split(task, path)
    if not files:
        sought = " or ".join([f"{name}.tsv, .csv, .jsonl, .parquet, .xlsx", *task.files.get(name, ())])
        found = ", ".join(entry.name for entry in _in_order(list(path.iterdir()))[:10]) or "nothing"
        raise FileNotFoundError(f"{path} has no {name} split: looked for {sought}, and found {found}")
    return files


def split_files(task: Task, folder: Path, split: str) -> list[Path]:
    """The files of a split, or none. Text goes before a copy in another format."""
    stems = split_names(split)
    for suffixes in _TEXT_SUFFIXES, FORMATS:
        names = {stem + suffix for stem in stems for suffix in suffixes}
        files = sorted(file for file in folder.iterdir() if file.name.lower() in names)
        if len(files) > 1:
            raise ValueError(f"{folder} has {' and '.join(file.name for file in files)}; give the file that is meant")
        if files:
            return files
    for pattern in (*task.files.get(split, ()), *(shards.format(stem) for stem in stems for shards in _SHARDS)):
        if files := _in_order([file for file in folder.glob(pattern) if "tokenized" not in file.parent.name]):
            return files
    return []


def split_names(split: str) -> list[str]:
    """`dev_matched` is also `validation_matched`."""
    return list(dict.fromkeys(re.sub("^dev(?=_|$)", name, split) for name in _DEV_NAMES))


def inside_one_split(task: Task, folder: Path) -> list[Path]:
    """The files of a folder that is a split itself, or a part of one: RACE's, or a saved `datasets.Dataset`."""
    patterns = ("*.txt", "*/*.txt") if task.nested else ("data-*-of-*.arrow",)
    return _in_order([file for pattern in patterns for file in folder.glob(pattern)])


def _in_order(files: list[Path]) -> list[Path]:
    """2.txt comes before 10.txt. The `._` files that macOS leaves in archives are not data."""
    visible = [file for file in files if not file.name.startswith(".")]
    return sorted(visible, key=lambda file: (file.parent, len(file.name), file.name))
