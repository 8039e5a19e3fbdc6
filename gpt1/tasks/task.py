"""What a task is: a kind of input, the columns that hold it, and how it is scored."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpt1.io.columns import Columns, Row, plain, record_rows
from gpt1.io.frames import class_names, is_missing, records

KINDS = ("classification", "entailment", "similarity", "multiple-choice")
MAX_CHOICES = 1000
_ID_COLUMNS = ("index", "id", "idx", "InputStoryid", "pairID")
_NLI_COLUMNS = {"sentence1": "premise", "sentence2": "hypothesis", "gold_label": "label"}
HUB_COLUMNS = {  # by task: the publisher's name for a column, and the Hugging Face hub's
    "mrpc": {"#1 String": "sentence1", "#2 String": "sentence2", "Quality": "label"},
    "stsb": {"score": "label"},
    "qqp": {"is_duplicate": "label"},
    "mnli": _NLI_COLUMNS,
    "snli": _NLI_COLUMNS,
}


class Example(NamedTuple):
    """One input, with its label if it has one.

    Attributes:
        texts: One text, a pair, or the parts of a question's context.
        label: A class or a choice by its name in the data, or a score.
        choices: A question's possible answers.
        id: The row's own, where the file has one.
        group: A part of the split that is also scored alone.
        source: The file and line, for messages.
        class_names: Where `label` is an id under a `datasets.ClassLabel`, the names of the ids.
    """

    texts: tuple[str, ...]
    label: str | float | None = None
    choices: tuple[str, ...] = ()
    id: str = ""
    group: str = ""
    source: str = ""
    class_names: Sequence[str] = ()


Input = Example | str | Sequence[str] | Mapping[str, Any]  # a mapping is a row, by column name


class Prediction(NamedTuple):
    """The `label` or score; its probability, `confidence`, if it has one; and whether the input was `cut` to fit."""

    label: str | float
    confidence: float | None
    cut: bool


@dataclass(frozen=True)
class Task:
    """A kind of input, and the columns that hold it. Your own data needs `kind`, `text` and perhaps `label`.

    Attributes:
        kind: "classification", "entailment", "similarity" or "multiple-choice".
        text: The text column, the two of a pair, or the parts of a question's context.
        label: The label column.
        choices: A column for each choice, or one JSON key that holds a list.
        labels: The names of the classes, or of the choices in order. By default they come from the data.
        regression: Whether the labels are scores.
        metric: Picks the best epoch. By default it is accuracy, or pearson for regression.
        header: The columns of a file that has no header line.
    """

    kind: str
    text: tuple[str, ...]
    label: str = "label"
    choices: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    regression: bool = False
    metric: str = ""
    header: tuple[str, ...] = ()

    # The rest describe the paper's tasks.
    name: str = "custom"
    files: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # split -> globs, tried before SPLIT.tsv etc.
    dev: tuple[str, ...] = ("dev",)  # the splits that pick the best epoch
    nested: tuple[str, ...] = ()  # JSON keys whose lists hold an item for each example; subfolders are then groups
    ragged: bool = False  # rows differ in length, and the header's last column is each row's last cell
    no_label: str | None = None  # marks a row on which the annotators did not agree
    bounds: tuple[float, float] | None = None  # of a score
    glue: bool = False  # the test labels are secret
    zero_shot: str = ""  # the heuristic's name, where the kind alone does not give one
    paper: Mapping[str, float] = field(default_factory=dict)  # test scores; "" for the whole, else by split or group
    # Where `labels` are ids, their `ClassLabel` names. None reads cells as stored (ids, #N/A), as older runs did.
    class_names: Sequence[str] | None = ()

    def __post_init__(self) -> None:
        for name in ("text", "choices", "labels", "header"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(map(str, value)))
        if self.kind not in KINDS:
            raise ValueError(f"the kind is {self.kind!r}; it must be one of {', '.join(KINDS)}")
        needed = {"classification": 1, "multiple-choice": len(self.text) or 1}.get(self.kind, 2)
        if len(self.text) != needed:
            raise ValueError(f"{self.kind} needs {needed} text column(s); got {', '.join(self.text) or 'none'}")
        if bool(self.choices) != (self.kind == "multiple-choice"):
            raise ValueError("multiple-choice needs columns of choices, and no other kind takes them")
        if self.regression and (self.choices or self.labels):
            raise ValueError("regression predicts a number, so it takes neither choices nor label names")
        if len({plain(label) for label in self.labels}) < len(self.labels) or len(self.labels) == 1:
            raise ValueError(f"the labels are {', '.join(self.labels)}; there must be two or more, all different")
        columns = [*self.text, *self.choices, self.label]
        if len({plain(column) for column in columns}) < len(columns):
            raise ValueError(f"the columns are {', '.join(columns)}; each can be used once")
        object.__setattr__(self, "metric", self.metric or self.metrics[0])
        if self.metric not in self.metrics:
            raise ValueError(f"the metric is {self.metric!r}; this task has {', '.join(self.metrics)}")

    @property
    def metrics(self) -> tuple[str, ...]:
        if self.regression:
            return "pearson", "spearman"
        return ("accuracy",) if self.choices else ("accuracy", "f1", "matthews")

    def columns(self, labelled: bool) -> Columns:
        required, optional = (*self.text, *self.choices), (self.label, *_ID_COLUMNS)
        label = self.label if labelled else None
        aliases, as_stored = HUB_COLUMNS.get(self.name, {}), self.class_names is None
        return Columns(required, optional, label, self.header, self.ragged, aliases, errors_are_text=as_stored)

    def examples(self, items: Iterable[Input], *, labelled: bool = False) -> list[Example]:
        """Examples of this task's shape, from examples, texts, pairs of texts, or a table's rows.

        A row's label column is read if `labelled`.
        """
        examples, names = [], class_names(items)
        for number, item in enumerate([items] if isinstance(items, str | Example) else records(items)):
            source = f"example {number}"
            if isinstance(item, Mapping):
                (row,) = record_rows([(source, item)], self.columns(labelled), names)
                examples += [example for example, _ in self.parse(row, labelled)]
            else:
                example, given = (item, item.texts) if isinstance(item, Example) else (Example(()), item)
                source = example.source or source
                texts = tuple(_text(text, "a text", source, strip=False) for text in _listed(given))
                examples.append(self._checked(example._replace(texts=texts, source=source)))
        return examples

    def parse(self, row: Row, labelled: bool, group: str = "") -> list[tuple[Example, dict[str, Any]]]:
        """A row's example, or a nested row's several, each beside the row's other columns."""
        source, parsed = row.source, []
        id_column = next((name for name in _ID_COLUMNS if name in row.cells and name not in self.text), None)
        own_id = str(row.cells[id_column]).strip() if id_column and not is_missing(row.cells[id_column]) else ""
        names = row.class_names.get(self.label, ()) if labelled and self.class_names is not None else ()
        used = {*self.text, *self.choices, id_column}
        for cells in _unnest(row.cells, self.nested, source) if self.nested else [row.cells]:
            choices = [_text(item, repr(name), source) for name in self.choices for item in _listed(cells[name])]
            while len(choices) > 2 and not choices[-1]:  # a question with fewer choices than there are columns
                choices.pop()
            texts = tuple(_text(cells[name], repr(name), source) for name in self.text)
            label = _text(cells[self.label], repr(self.label), source) if labelled else None
            unused = {name: cell for name, cell in cells.items() if name not in used}
            example = Example(texts, label, tuple(choices), own_id, group, source, names)
            parsed.append((self._checked(example), unused | row.others))
        return parsed

    def _checked(self, example: Example) -> Example:
        least, most = (2, len(self.labels) or MAX_CHOICES) if self.choices else (0, 0)
        if len(example.texts) != len(self.text):
            raise ValueError(f"{example.source} has {len(example.texts)} text(s); this task takes {len(self.text)}")
        if not least <= (count := len(example.choices)) <= most:
            raise ValueError(f"{example.source} has {count} choice(s); this task takes {least} to {most}")
        return example if isinstance(example.choices, tuple) else example._replace(choices=tuple(example.choices))


def _unnest(cells: dict[str, Any], keys: Sequence[str], source: str) -> list[dict[str, Any]]:
    lists = {key: _listed(cells[key]) for key in keys if key in cells}
    if len(set(map(len, lists.values()))) > 1:
        raise ValueError(f"{source}: there are {', '.join(f'{len(items)} {key}' for key, items in lists.items())}")
    return [cells | dict(zip(lists, items, strict=True)) for items in zip(*lists.values(), strict=True)]


def _listed(cell: Any) -> list[Any]:
    return list(cell) if isinstance(cell, Iterable) and not isinstance(cell, str | bytes | Mapping) else [cell]


def _text(cell: Any, column: str, source: str, strip: bool = True) -> str:
    if isinstance(cell, str):
        return cell.strip() if strip else cell
    if hasattr(cell, "tolist"):  # NumPy's and PyTorch's scalars and arrays
        cell = cell.tolist()
    if isinstance(cell, Iterable):
        raise ValueError(f"{source}: {column} holds a {type(cell).__name__}; it must be text")
    return "" if is_missing(cell) else str(cell).lower() if isinstance(cell, bool) else str(cell)
