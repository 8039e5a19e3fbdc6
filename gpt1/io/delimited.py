"""CSV and TSV. The header holds names that we know, so it shows the separator, where sniffers can only guess."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpt1.io.columns import HEADER_WITHIN, Columns, NoColumnError, Row, header_rows, is_blank

log = logging.getLogger(__name__)

_SEPARATORS = "\t,;|"
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


def delimited_rows(path: Path, lines: list[str], columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # the default refuses a text of 131,073 characters
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if filled and lines[filled[0]].startswith("```") and lines[filled[-1]].strip() == "```":  # a Markdown fence
        lines[filled[0]], lines[filled[-1] :] = "\n", []
    start, separator, header = _find_header(path, lines, columns)
    where = f"{path}, line {max(start, 1)}"
    places = columns.find(header, where)
    if titles := sum(bool(line.strip(_SEPARATORS + " \n")) for line in lines[: max(start - 1, 0)]):
        log.warning("%s: skipped %d line(s) above the header, which is on line %d", path, titles, start)
    if len(header) == 1 and (blank := sum(line.isspace() for line in "".join(lines[start:]).rstrip().splitlines(True))):
        log.warning('%s: skipped %d blank line(s); a row with an empty text is written as ""', path, blank)
    rows = list(_split(path, lines, start, separator, columns.ragged, len(header)))

    # A spreadsheet may add empty columns, but to every row alike. In one row alone they betray a stray separator.
    named = max(i + 1 for i, name in enumerate(header) if name.strip())
    widths = Counter(len(cells) for _, cells in rows if len(cells) >= named and is_blank(cells[named:]))
    width = max(widths, key=widths.__getitem__, default=named)
    texts_end = max(places[column] for column in columns.required) + 1
    ragged = columns.ragged and texts_end < named and named - 1 in places.values()
    for source, cells in rows:
        if ragged and len(cells) > texts_end and cells[-1]:
            cells[:] = [*cells[:-1], *[""] * named][: named - 1] + cells[-1:]
        elif (len(cells) != width or not is_blank(cells[named:])) and not is_blank(cells):
            hint = f"; a text that holds {separator!r} needs quotes around it" if len(cells) > named else ""
            error = ValueError if start else NoColumnError  # without a header, it may be no table at all
            raise error(f"{source}: the row has {len(cells)} cell(s) for {named} named columns{hint}")
    return header_rows((where, header[:named]), ((source, cells[:named]) for source, cells in rows), columns)


def _find_header(path: Path, lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first data line's index, the separator and the names, from the line that holds most of the wanted names."""
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines[:HEADER_WITHIN], 1)
        for separator in _SEPARATORS
        if line.strip()
    ]
    if not candidates:
        raise NoColumnError(f"{path} has no header in its first {HEADER_WITHIN} lines")
    scores = [columns.header_score(names, is_first=number == candidates[0][0]) for number, _, names in candidates]
    if max(scores):
        return candidates[scores.index(max(scores))]
    if columns.default_header:
        size = len(columns.default_header)
        enough = Counter(sep for n, sep, _ in candidates if lines[n - 1].count(sep) + 1 >= size)
        exact = Counter(sep for n, sep, names in candidates if size in (len(names), lines[n - 1].count(sep) + 1))
        return 0, max(_SEPARATORS, key=lambda sep: (enough[sep], exact[sep])), list(columns.default_header)
    if lone := [number for number, _, names in candidates if columns.header_score(names, is_first=True)]:
        raise NoColumnError(f"{path}, line {lone[0]} may be a text or the header; for a header, delete the lines above")
    return max(candidates[: len(_SEPARATORS)], key=lambda found: len(found[2]))  # for the message on what is missing


def _quotes_are_syntax(lines: list[str], ragged: bool) -> bool:
    """Whether a tab-separated file quotes its cells as CSV does (QQP, spreadsheets) or holds quotes as text (MRPC).

    Read as CSV, a stray quote swallows the rows up to the next one. So where every line is a whole row, the cells
    decide; only otherwise can a quoted cell hold a tab or a line break.
    """
    tabs = {line.count("\t") for line in lines if line.strip()}
    if ragged or (len(tabs) == 1 and tabs != {0}):
        cells = [cell.strip() for line in lines if '"' in line for cell in line.split("\t") if '"' in cell]
        opened = [cell for cell in cells if cell[0] == '"']
        return all(map(_QUOTED.fullmatch, opened)) and (opened == cells or any('""' in cell[1:-1] for cell in opened))
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def _split(
    path: Path, lines: list[str], start: int, separator: str, ragged: bool, width: int
) -> Iterator[tuple[str, list[str]]]:
    """Each row's source and cells. A blank line is no row, but `""` and `,,` are: pandas writes missing texts so."""
    verbatim = separator == "\t" and not _quotes_are_syntax(lines[start:], ragged)
    quoting: Any = csv.QUOTE_NONE if verbatim else csv.QUOTE_MINIMAL
    reader = csv.reader(lines[start:], delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)
    line, spanning = start + 1, []
    try:
        for cells in reader:
            if len(cells) > 1 or lines[line - 1].strip():
                yield f"{path}, line {line}", cells
            if start + reader.line_num > line:
                spanning.append(line)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f'{path}, line {line}: a quoted cell does not end properly ({error}); write a quote inside it as ""'
        ) from None
    if spanning and width == 1 and ".csv" not in map(str.lower, path.suffixes):  # no second cell shows where rows end
        raise ValueError(
            f"{path}, line {spanning[0]}: a quote opens here and closes on a later line. If those lines are one "
            "text, name the file .csv; if each is a text, remove the quote"
        )
    if spanning:
        log.warning(
            "%s: %d row(s) have a line break inside quotes, the first on line %d", path, len(spanning), spanning[0]
        )
