"""Predictions as a file, a row for each input row and in the same order."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from gpt1.tasks.task import Example, Prediction, Task

FORMATS = ("csv", "tsv", "jsonl", "glue")
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+\-@]")


def write_predictions(
    file: TextIO, format: str, task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]
) -> None:
    rows = _rows(task, examples, predictions)
    if format == "jsonl":
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        return
    writer = csv.writer(file, delimiter="," if format == "csv" else "\t", lineterminator="\n")
    for number, row in enumerate(rows):
        if format == "glue":
            row = {"index": row["id"], "prediction": row["prediction"]}
        if not number:
            writer.writerow(map(_inert, row))
        writer.writerow(map(_inert, row.values()))


def _rows(task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Iterator[dict[str, Any]]:
    own = ("id", "prediction", "choice", "confidence")
    names = [f"input_{name}" if name in own else name for name in task.text]
    for number, (example, (label, confidence, _)) in enumerate(zip(examples, predictions, strict=True)):
        row: dict[str, Any] = {"id": example.id or str(number), **dict(zip(names, example.texts, strict=True))}
        row["prediction"] = label if isinstance(label, str) else float(f"{label:.7g}")
        if example.choices:
            row["choice"] = example.choices[task.labels.index(str(label))]
        if confidence is not None:
            row["confidence"] = round(confidence, 4)
        yield row


def _inert(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula. An apostrophe in front keeps it text."""
    if not isinstance(cell, str):
        return cell
    cell = re.sub("\r\n?", "\n", cell)  # before Python 3.13, a lone "\r" goes unquoted and would start a new row
    return f"'{cell}" if _FORMULA.match(cell) else cell
