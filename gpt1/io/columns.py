"""The columns that a reader is asked for, and how they are found among those that a table has."""

import functools
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

HEADER_WITHIN = 50  # lines or rows
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|ERROR!|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!)")


class NoColumnError(ValueError):
    """The table lacks a column that is needed."""


class NoLabelsError(NoColumnError):
    """The table is sound, but has no labels."""


class Row(NamedTuple):
    source: str  # the file and the line or row, for messages
    cells: dict[str, Any]  # the columns that were asked for, under the names that they were asked for by
    others: dict[str, Any]  # the rest, under their own names
    class_names: Mapping[str, Sequence[str]] = {}  # for each of `cells` that is a `ClassLabel`, the names of its ids


class Columns(NamedTuple):
    required: Sequence[str]
    optional: Sequence[str] = ()
    label: str | None = None  # an optional column that this reading cannot do without
    default_header: Sequence[str] = ()  # for a file without one
    ragged: bool = False  # rows differ in length, and the header's last column is each row's last cell
    aliases: Mapping[str, str] = {}  # a column's second name
    errors_are_text: bool = False  # #N/A and its kin; a stored run that read them so must get the same examples

    def find(self, names: Sequence[str], where: str) -> dict[str, int]:
        """The place of each wanted column that is among `names`. An exact spelling goes before a loose one."""
        places = {}
        for column in (*self.required, *self.optional):
            found = [i for i, name in enumerate(names) if name == column] or self._places(column, names)
            if len(found) > 1:
                raise ValueError(f"{where}: {len(found)} columns are named {column!r}")
            if found:
                places[column] = found[0]
            elif column in self.required or column == self.label:
                error = NoLabelsError if column == self.label else NoColumnError
                shown = ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "")
                raise error(f"{where}: no column is named {column!r}; there are {shown}")
        return places

    def header_score(self, names: Sequence[str], is_first: bool) -> tuple[int, ...]:
        """How many required and optional columns a row names; empty if it is no header.

        One word could be a text, so it is a header only on the first row of a file that must have one.
        """
        required, optional = (sum(bool(self._places(column, names)) for column in wanted) for wanted in self[:2])
        has_enough = required >= (len(self.required) if self.default_header else 1)
        return (required, optional) if has_enough and (is_first or sum(map(bool, map(str.strip, names))) > 1) else ()

    def _places(self, column: str, names: Sequence[str]) -> list[int]:
        keys = list(map(_key, names))
        key = _key(column if _key(column) in keys else self.aliases.get(column, column))
        return [i for i, other in enumerate(keys) if other == key]


def record_rows(
    records: Iterable[tuple[str, Mapping[Any, Any]]], columns: Columns, class_names: Mapping[str, Sequence[str]] = {}
) -> Iterator[Row]:
    """Rows from (source, record) pairs, where each record names its own cells."""
    names: list[str] | None = None
    for source, record in records:
        if (own := list(map(str, record))) != names:
            names, places = own, columns.find(own, source)
            classes = {column: class_names[own[place]] for column, place in places.items() if own[place] in class_names}
        yield Row(source, *_cells(own, places, list(record.values())), classes)


def header_rows(
    header: tuple[str, list[str]], rows: Iterable[tuple[str, Sequence[Any]]], columns: Columns
) -> Iterator[Row]:
    """Rows from (source, cells) pairs under a header. Those without labels each get a prediction, even if empty."""
    where, names = header
    places, failed = columns.find(names, where), []
    for source, cells in rows:
        if len(names) > 1 and [str(cells[0]).lstrip("\ufeff"), *cells[1:]] == names:
            log.warning("%s: skipped a repeat of the header", source)
        elif columns.label is None or not is_blank(cells):
            row = Row(source, *_cells(names, places, [*cells, *[""] * (len(names) - len(cells))]))
            for column in columns.required:
                if _SPREADSHEET_ERROR.fullmatch(str(row.cells[column]).strip()) and not columns.errors_are_text:
                    row.cells[column] = ""
                    failed.append(source)
            yield row
    if failed:
        log.warning(
            "read %d failed or unsaved formula(s), such as #N/A, as empty; the first at %s", len(failed), failed[0]
        )


def is_blank(cells: Sequence[Any]) -> bool:
    return not "".join(map(str, cells)).strip()


def _cells(names: list[str], places: dict[str, int], cells: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    others: dict[str, Any] = {}
    for place, name in enumerate(names):
        if place not in places.values() and (name.strip() or cells[place] != ""):  # not a margin around the table
            others[name if name.strip() and name not in others else f"column_{place + 1}"] = cells[place]
    return {column: cells[place] for column, place in places.items()}, others


@functools.lru_cache(1024)  # a column of labels repeats a few names
def plain(name: str) -> str:
    """A name without the differences of case, spacing and Unicode form that typing and pasting bring."""
    visible = "".join(letter for letter in name if unicodedata.category(letter) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


@functools.lru_cache(1024)
def _key(name: str) -> str:
    return re.sub("[ _-]", "", plain(name[:200]))
