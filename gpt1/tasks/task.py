"""What a task is: a kind of input, the columns that hold it, and how it is scored."""

import functools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

KINDS = ("classification", "entailment", "similarity", "multiple-choice")
MAX_CHOICES = 1000


class Example(NamedTuple):
    texts: tuple[str, ...]  # one text, a pair, or the parts of a question's context
    label: str | float | None = None  # a class or a choice by its name in the data, or a score
    choices: tuple[str, ...] = ()
    id: str = ""  # the row's own, where the file has one
    group: str = ""  # a part of the split that is also scored alone
    source: str = ""  # the file and line, for messages


class Prediction(NamedTuple):
    label: str | float
    confidence: float | None  # the label's probability, where there is one
    cut: bool  # whether the input was too long for the context


@dataclass(frozen=True)
class Task:
    """Your own data needs the first three fields. The later ones describe the paper's tasks."""

    kind: str
    text: tuple[str, ...]
    label: str = "label"
    choices: tuple[str, ...] = ()  # a column for each choice, or one JSON key that holds a list
    labels: tuple[str, ...] = ()  # the names of the classes, or of the choices in order; by default from the data
    regression: bool = False
    metric: str = ""  # picks the best epoch; by default accuracy, or pearson for regression
    header: tuple[str, ...] = ()  # the columns of a file that has no header line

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

    def examples(self, items: Iterable[Example | str | Sequence[str]]) -> list[Example]:
        """Examples of this task's shape, from examples, texts or pairs of texts."""
        least, most = (2, len(self.labels) or MAX_CHOICES) if self.choices else (0, 0)
        examples = []
        for number, item in enumerate([items] if isinstance(items, str) else items):
            example, given = (item, item.texts) if isinstance(item, Example) else (Example(()), item)
            texts, choices = (given,) if isinstance(given, str) else tuple(given), tuple(example.choices)
            source = example.source or f"example {number}"
            if len(texts) != len(self.text):
                raise ValueError(f"{source} has {len(texts)} text(s); this task takes {len(self.text)}")
            if not least <= len(choices) <= most:
                raise ValueError(f"{source} has {len(choices)} choice(s); this task takes {least} to {most}")
            examples.append(Example(texts, example.label, choices, example.id, example.group, source))
        return examples


@functools.lru_cache(1024)  # a column of labels repeats a few names
def plain(name: str) -> str:
    """A name without the differences of case, spacing and Unicode form that typing and pasting bring."""
    visible = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())
