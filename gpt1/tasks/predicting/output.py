"""Predictions as a file, a row for each input row and in the same order."""

import csv
import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, TextIO

from gpt1.io.frames import is_missing
from gpt1.tasks.task import Example, Prediction, Task

FORMATS = ("csv", "tsv", "json", "jsonl", "glue")
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+\-@]")


def write_rows(file: TextIO, format: str, rows: list[dict[str, Any]]) -> None:
    if format == "jsonl":
        file.writelines(_json(row) + "\n" for row in rows)
    elif format == "json":
        file.write("[\n" + ",\n".join(map(_json, rows)) + "\n]\n")
    else:
        if format == "glue":
            rows = [{"index": row["id"], "prediction": row["prediction"]} for row in rows]
        names = dict.fromkeys(name for row in rows for name in row)  # JSON records need not all have the same keys
        writer = csv.writer(file, delimiter="," if format == "csv" else "\t", lineterminator="\n")
        writer.writerow(map(_inert, names))
        writer.writerows([_inert(row.get(name)) for name in names] for row in rows)


def prediction_row(
    task: Task,
    number: int,
    example: Example,
    prediction: Prediction,
    probabilities: Mapping[str, float],
    others: Mapping[str, Any],
) -> dict[str, Any]:
    """`probabilities` holds the example's by label, and `others` its row's columns that the task does not read."""
    label, confidence, _ = prediction
    answer: dict[str, Any] = {"prediction": label if isinstance(label, str) else float(f"{label:.7g}")}
    if example.choices:
        answer["choice"] = example.choices[task.labels.index(str(label))]
    if confidence is not None:
        answer["confidence"] = round(confidence, 4)
    answer |= {f"p_{name}": round(probability, 4) for name, probability in probabilities.items()}

    row: dict[str, Any] = {"id": example.id or str(number)}

    def add_inputs(cells: Mapping[str, Any]) -> None:
        for name, cell in cells.items():
            while name in row or name in answer:
                name = f"input_{name}"
            row[name] = cell

    add_inputs(dict(zip(task.text, example.texts, strict=True)))
    row |= answer
    add_inputs(others)
    return row


def _json(value: Any) -> str:
    return json.dumps(_jsonable(value), ensure_ascii=False, default=str)


def _jsonable(value: Any) -> Any:
    """JSON has null, but no NaN."""
    if isinstance(value, dict):
        return {name: _jsonable(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_jsonable, value))
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value


def _inert(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula. An apostrophe in front keeps it text."""
    if isinstance(cell, list | dict):
        return _json(cell)
    if not isinstance(cell, str):
        return "" if is_missing(cell) else cell
    cell = re.sub("\r\n?", "\n", cell)  # before Python 3.13, a lone "\r" goes unquoted and would start a new row
    return f"'{cell}" if _FORMULA.match(cell) else cell
