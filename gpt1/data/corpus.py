"""A body of text, read as a stream of small pieces."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import Progress

from gpt1.data.files import Source, find_files
from gpt1.data.pieces import cut, cut_text, unwrap_paragraphs
from gpt1.io.columns import Columns, NoColumnError, Row, record_rows
from gpt1.io.delimited import delimited_rows
from gpt1.io.frames import binary_format, binary_rows, is_missing, records
from gpt1.io.table import NAMED_JSON, json_records
from gpt1.io.textfile import open_text
from gpt1.messages import name_some, warn_once

_DELIMITED = re.compile(r".*\.(csv|tsv|xlsx?)(\.gz)?", re.IGNORECASE)  # some exports named .xls are text


class Corpus:
    """Files, folders and globs, or a table in memory. A text file is a document, and so is a record or a row.

    `field` holds a record's text. `unwrap` joins the lines of hard-wrapped paragraphs. `encoding` replaces the guess.
    `exclude` is a folder that is being written to: it is read only through a source that lies inside it.
    """

    def __init__(
        self,
        paths: Source | Iterable[Source] | Iterable[Mapping[str, Any]],
        *,
        field: str = "text",
        unwrap: bool = True,
        encoding: str | None = None,
        exclude: Source | None = None,
    ):
        self.field, self.unwrap, self.encoding = field, unwrap, encoding
        self._columns, self._text = Columns([field]), ""
        self._table: Any = ()
        sources: Any = [paths] if isinstance(paths, str | os.PathLike) else paths
        if isinstance(sources, Iterator):  # a corpus is read more than once
            sources = list(sources)
        if isinstance(next(records(sources), None), Mapping):
            self._table, sources = sources, []
        found = [path for source in sources for path in find_files(source, exclude)]
        self.files = list({path.resolve(): path for path in found}.values())  # a file named twice counts once

    @classmethod
    def from_text(cls, text: str, *, unwrap: bool = True) -> "Corpus":
        """A corpus of one document."""
        corpus = cls([], unwrap=unwrap)
        corpus._text = text
        return corpus

    def texts(self, label: str = "Reading") -> Iterator[str]:
        """The text in order, in small pieces, under a progress bar.

        A piece ends in "\\n" where a line or a document ends. Any other is part of a long line, which the next goes on.
        """
        empty = True
        for piece in self._pieces(label):
            if piece.strip():
                empty = False
                yield unwrap_paragraphs(piece) if self.unwrap else piece
        if empty:
            raise ValueError(f"there is no text in {name_some(self.files) or 'the corpus'}")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' bytes and how they are read; not of their folders or dates."""
        return self.fingerprint_with(self.encoding)

    def fingerprint_with(self, encoding: str | None) -> str:
        """The fingerprint that these files have under another `encoding`."""
        digest = hashlib.sha256(json.dumps([self.field, self.unwrap, encoding, self._text]).encode())
        for text in self._table_texts():
            digest.update(json.dumps(text).encode())
        for path in self.files:
            digest.update(f"{path.stat().st_size} {bool(NAMED_JSON.fullmatch(path.name))}".encode())
            with open(path, "rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    def _pieces(self, label: str) -> Iterator[str]:
        for text in chain([self._text], self._table_texts()):
            yield from cut_text(text)
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            sizes = [path.stat().st_size for path in self.files]
            bar, done = progress.add_task(label, total=sum(sizes)), 0
            for path, size in zip(self.files, sizes, strict=True):
                if binary_format(path):
                    yield from self._row_pieces(binary_rows(path, self._columns))
                else:
                    with open_text(path, self.encoding) as file:
                        for piece in self._read(path, file):
                            yield piece
                            progress.update(bar, completed=done + os.lseek(file.fileno(), 0, os.SEEK_CUR))
                done += size
                progress.update(bar, completed=done)

    def _table_texts(self) -> Iterator[str]:
        numbered = ((f"row {number}", record) for number, record in enumerate(records(self._table)))
        return map(self._row_text, record_rows(numbered, self._columns))

    def _row_pieces(self, rows: Iterable[Row]) -> Iterator[str]:
        return (piece for row in rows for piece in cut_text(self._row_text(row)))

    def _row_text(self, row: Row) -> str:
        cell = row.cells[self.field]
        if isinstance(cell, Iterable) and not isinstance(cell, str):
            raise ValueError(f"{row.source}: {self.field!r} holds a {type(cell).__name__}; it must be text")
        return "" if is_missing(cell) else str(cell)

    def _read(self, path: Path, file: TextIO) -> Iterator[str]:
        is_json = NAMED_JSON.fullmatch(path.name) or self._is_record(file.readline(1 << 20))
        file.seek(0)
        if is_json:
            return self._row_pieces(record_rows(json_records(path, file, bare=self.field), self._columns))
        if _DELIMITED.fullmatch(path.name):
            try:
                return self._row_pieces(delimited_rows(path, list(file), self._columns))
            except NoColumnError:
                warn_once(f"{path} has no column {self.field!r}, so all of it is read as text; --field names a column")
                file.seek(0)
        return cut(file.read)

    def _is_record(self, line: str) -> bool:
        try:
            return line.startswith("{") and self.field in json.loads(line)
        except ValueError:
            return False
