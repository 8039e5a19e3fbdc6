"""Rows by column name, from a table in any of its forms. What is skipped is reported; what is unclear is refused."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from gpt1.io.columns import HEADER_WITHIN, Columns, Row, record_rows
from gpt1.io.delimited import delimited_rows
from gpt1.io.frames import binary_format, binary_rows
from gpt1.io.textfile import SURE_OF_A_TABLE, open_text

NAMED_JSON = re.compile(r".*\.(jsonl|ndjson|json)(\.gz)?", re.IGNORECASE)
_ASIDE = r"(?://|#|```).*"  # a comment, or a Markdown fence
_OPENS_JSON = re.compile(rf'\s*({_ASIDE}\n\s*)*(\[\s*)?\{{\s*"')
_BETWEEN_RECORDS = re.compile(rf"(?:[\s,\[\]\ufeff]+|{_ASIDE})*")  # joined files keep their byte order marks


def read_rows(path: Path, columns: Columns, encoding: str | None = None) -> Iterator[Row]:
    """A cell of delimited text is a string. The other formats also have numbers, bools, lists and None."""
    if binary_format(path):
        return binary_rows(path, columns)
    lines = read_lines(path, encoding)
    if NAMED_JSON.fullmatch(path.name) or _OPENS_JSON.match("".join(line[:100] for line in lines[:HEADER_WITHIN])):
        return record_rows(json_records(path, iter(lines)), columns)
    return delimited_rows(path, lines, columns)


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    with open_text(path, encoding, SURE_OF_A_TABLE) as file:
        lines = list(file)
    if not any(map(str.strip, lines)):
        raise ValueError(f"{path} is empty")
    return lines


def json_records(path: Path, lines: Iterator[str], bare: str | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Objects one to a line, or spread over lines, or in one array. A string or null alone is the field `bare`."""
    decoder = json.JSONDecoder(parse_float=Decimal, strict=False)  # a Decimal keeps `1.50` as it was written
    line = 1
    for text in lines:
        end = 0
        while (gap := _BETWEEN_RECORDS.match(text, end)) and (start := gap.end()) < len(text):
            line += text.count("\n", end, start)
            try:
                record, end = decoder.raw_decode(text, start)
            except (ValueError, ArithmeticError, RecursionError) as error:
                place = getattr(error, "pos", start)
                # The record may go on. Doubling its lines keeps the time linear.
                if not text[place:].strip() and (more := "".join(islice(lines, text.count("\n", start)))):
                    text, end = text[start:] + more, 0
                    continue
                fault = f"{getattr(error, 'msg', error)}, near {text[max(place - 20, 0) : place + 10].strip()!r}"
                raise ValueError(f"{path}, line {line}: not valid JSON ({fault})") from None
            if bare and isinstance(record, str | None):
                record = {bare: record}
            if not isinstance(record, dict):
                raise ValueError(f"{path}, line {line}: expected a JSON object, found {text[start:end][:40]}")
            yield f"{path}, line {line}", record
            line += text.count("\n", start, end)
        line += text.count("\n", end)
