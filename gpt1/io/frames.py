"""Tables that are not text: Parquet, Arrow and Excel files, and tables in memory. Each library is an optional extra."""

import importlib
import json
import logging
import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, repeat
from pathlib import Path
from typing import Any

from gpt1.io.columns import HEADER_WITHIN, Columns, Row, header_rows, is_blank, record_rows
from gpt1.messages import gist

log = logging.getLogger(__name__)

FORMATS = {".parquet": "Parquet", ".arrow": "Arrow", ".feather": "Arrow", ".xlsx": "Excel", ".xlsm": "Excel"}
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_ROWS_AT_ONCE = 1000
_EXCEL_ESCAPE = re.compile("_x000D_\n?")  # how a cell's carriage return is stored


def binary_format(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEETS and path.is_file():
        with path.open("rb") as file:
            start = file.read(4)
        if start not in (_ZIP, _OLD_OFFICE):  # some programs export delimited text under these names
            return None
        if start == _OLD_OFFICE or suffix not in FORMATS:
            raise ValueError(f"{path} is locked, or in a spreadsheet format that is not read; save it as .xlsx or .csv")
    return FORMATS.get(suffix)


def binary_rows(path: Path, columns: Columns) -> Iterator[Row]:
    return _excel_rows(path, columns) if binary_format(path) == "Excel" else _arrow_rows(path, columns)


def class_names(table: Any) -> dict[str, list[str]]:
    """By column, the names behind the ids of each `ClassLabel`: in a `Dataset`, or in an Arrow table that one wrote."""
    if isinstance(features := getattr(table, "features", None), Mapping):
        names = {column: getattr(feature, "names", None) for column, feature in features.items()}
    else:
        metadata = getattr(getattr(table, "schema", None), "metadata", None) or {}
        features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
        names = {column: feature.get("names") for column, feature in features.items() if isinstance(feature, dict)}
    return {column: list(map(str, found)) for column, found in names.items() if isinstance(found, list)}


def records(table: Any) -> Iterator[Any]:
    """The rows of a pandas or Polars frame or an Arrow table, as dicts. Anything else, a `Dataset` too, is iterated."""
    if isinstance(table, Mapping):
        raise TypeError(f"expected rows, such as a list of dicts, not one mapping with the keys {list(table)[:5]}")
    if hasattr(table, "itertuples"):
        names = _distinct(table.columns)
        return (dict(zip(names, row, strict=True)) for row in table.itertuples(index=False, name=None))
    if hasattr(table, "iter_rows"):
        return table.iter_rows(named=True)
    if hasattr(table, "to_pylist"):
        _distinct(getattr(table, "column_names", ()))
        return iter(table.to_pylist())
    return iter(table)


def _distinct(names: Iterable[Any]) -> list[Any]:
    """As a dict, a row would keep only the last of two columns with one name."""
    counts = Counter(names)
    if repeated := [name for name in counts if counts[name] > 1]:
        raise ValueError(f"{counts[repeated[0]]} columns are named {repeated[0]!r}; rename or drop all but one")
    return list(counts)


def is_missing(cell: Any) -> bool:
    """None, NaN, or one of pandas' own marks for an empty cell."""
    pandas = sys.modules.get("pandas")  # a cell can only hold its marks if it has been imported
    if cell is None or (pandas and (cell is pandas.NA or cell is pandas.NaT)):
        return True
    return isinstance(cell, float) and math.isnan(cell)


def _arrow_rows(path: Path, columns: Columns) -> Iterator[Row]:
    numbers = count()
    for batch in _arrow_batches(path):
        numbered = ((f"{path}, row {next(numbers)}", record) for record in records(batch))
        yield from record_rows(numbered, columns, class_names(batch))


def _arrow_batches(path: Path) -> Iterator[Any]:
    arrow = _library("pyarrow", "parquet", path)
    with path.open("rb") as file, _reading(path):
        if binary_format(path) == "Parquet":
            yield from _library("pyarrow.parquet", "parquet", path).ParquetFile(file).iter_batches(_ROWS_AT_ONCE)
        elif file.peek(6).startswith(b"ARROW1"):
            reader = arrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:  # as `datasets` saves them
            yield from arrow.ipc.open_stream(file)


def _excel_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """From the sheet whose header has most of the wanted names."""
    sheets, candidates = _excel_sheets(path, unsaved="" if columns.errors_are_text else "#N/A"), []
    for title, rows in sheets.items():
        filled = [(n, list(map(str, row))) for n, row in enumerate(rows[:HEADER_WITHIN], 1) if not is_blank(row)]
        candidates += [(columns.header_score(names, n == filled[0][0]), title, n, names) for n, names in filled]
    if not candidates:
        raise ValueError(f"{path} is empty")
    score, title, start, names = max(candidates, key=lambda candidate: candidate[0])
    if not score and columns.default_header:
        start, names = start - 1, list(columns.default_header)
    rows = sheets[title]
    if len({candidate[1] for candidate in candidates}) > 1:
        log.warning("%s has several sheets; reading %r", path, title)
    if titles := sum(not is_blank(row) for row in rows[: max(start - 1, 0)]):
        log.warning("%s: skipped %d row(s) above the header, which is on row %d", path, titles, start)
    while is_blank(rows[-1]):  # formatting reaches further than the data
        rows.pop()
    while not names[-1].strip():
        names.pop()
    numbered = ((f"{path}, row {n}", row[: len(names)] or [""]) for n, row in enumerate(rows[start:], start + 1))
    return header_rows((f"{path}, row {max(start, 1)}", names), numbered, columns)


def _excel_sheets(path: Path, unsaved: str) -> dict[str, list[list[Any]]]:
    """The library gives either a formula or the value that was saved for it, so the file is read both ways."""
    openpyxl, sheets = _library("openpyxl", "excel", path), {}
    with path.open("rb") as file, _reading(path):
        values, formulas = (openpyxl.load_workbook(file, True, data_only=saved).worksheets for saved in (True, False))
        for saved, written in zip(values, formulas, strict=True):
            saved.reset_dimensions()  # some programs record a wrong size
            written.reset_dimensions()
            sheets[saved.title] = [
                list(map(_excel_cell, *rows, repeat(unsaved))) for rows in zip(saved, written, strict=True)
            ]
    return sheets


def _excel_cell(saved: Any, written: Any, unsaved: str) -> Any:
    if saved.value is None:
        return unsaved if (saved.data_type, written.data_type) == ("n", "f") else ""  # a formula never computed
    return _EXCEL_ESCAPE.sub("\n", saved.value) if isinstance(saved.value, str) else saved.value


def _library(name: str, extra: str, path: Path) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"reading {path} needs the {extra} extra: pip install 'gpt1[{extra}]'") from None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # neither library has one class for a damaged file
        raise ValueError(f"{path} is damaged, or is not in {binary_format(path)} format: {gist(error)}") from error
