"""`gpt1 predict`."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TextIO

from typer import Option

from gpt1 import tasks
from gpt1.cli.evaluate import Data, Device, Encoding, Model, Precision, TaskName, Threshold
from gpt1.io import atomic
from gpt1.messages import printable
from gpt1.tasks.predicting.output import FORMATS, prediction_row, write_rows
from gpt1.tasks.reading.examples import has_splits, read_files
from gpt1.tasks.reading.files import find_files

_ERRORS = "backslashreplace"  # JSON can hold half of a character, which UTF-8 cannot
_SUFFIXES = {".csv": "csv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".glue": "glue"}
# A file of one of these names would have to be in a format that is not written.
_NOT_WRITTEN = "xlsx xlsm xls ods parquet arrow feather pkl npy db sqlite xml html yaml yml gz bz2 xz zst zip"


def predict(
    model: Model,
    data: Data,
    out: Annotated[Path | None, Option(help="The file to write; by default, standard output.")] = None,
    format: Annotated[str | None, Option(help=f"{', '.join(FORMATS)}; by default --out's suffix, or tsv.")] = None,
    split: Annotated[str, Option(help="Where DATA is a folder.")] = "test",
    task: TaskName = None,
    threshold: Threshold = None,
    device: Device = "auto",
    precision: Precision = "auto",
    encoding: Encoding = None,
    lines: Annotated[bool, Option("--lines", help="Each line of DATA is an input, and there is no header.")] = False,
) -> None:
    """Write a prediction for each row of DATA, in its order. DATA needs no labels."""
    suffix = out.suffix.lower() if out else ""
    format = format or _SUFFIXES.get(suffix, "tsv")
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(FORMATS)}")
    if suffix[1:] in _NOT_WRITTEN.split() or (out and out.is_dir()):
        raise ValueError(f"cannot write {out}; name a .csv, .tsv, .json or .jsonl file")
    predictor = tasks.load(model, task, threshold=threshold, device=device, precision=precision)
    part = split if has_splits(predictor.task, data) else None
    if out and out.exists() and any(map(out.samefile, find_files(predictor.task, data, part))):
        raise ValueError(f"{out} is the input; choose another --out")
    examples, others = zip(*read_files(predictor.task, data, part, False, encoding, lines), strict=True)
    with _output(out, format) as file:
        if isinstance(predictor, tasks.Predictor):
            predictions, probabilities = zip(*predictor.predict_with_probabilities(examples), strict=True)
        else:
            predictions, probabilities = tuple(predictor.predict(examples)), ({},) * len(examples)
        parts = zip(examples, predictions, probabilities, others, strict=True)
        write_rows(file, format, [prediction_row(predictor.task, number, *part) for number, part in enumerate(parts)])
    cut = sum(prediction.cut for prediction in predictions)
    print(f"{len(predictions):,} predictions; {cut:,} inputs were cut to fit the context.", file=sys.stderr)


@contextmanager
def _output(out: Path | None, format: str) -> Iterator[TextIO]:
    if out:
        encoding = "utf-8-sig" if format == "csv" else "utf-8"  # Excel needs the byte order mark to read UTF-8
        with atomic.write_file(out) as path, path.open("w", encoding=encoding, errors=_ERRORS, newline="") as file:
            yield file
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=_ERRORS)
    if sys.stdout.isatty():  # a file or a pipe gets the texts unchanged
        yield (text := io.StringIO())
        sys.stdout.write(printable(text.getvalue()))
    else:
        yield sys.stdout
