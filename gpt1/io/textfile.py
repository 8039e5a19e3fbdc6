"""The one place where bytes become text. Where a file is not UTF-8, chardet says what it is."""

import codecs
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain, filterfalse
from pathlib import Path
from typing import IO, TextIO, cast

_SAMPLE = 1 << 20  # bytes
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_TAR_MARKS = (b"ustar\0", b"ustar  \0")
# What chardet may answer. On a few words it is too often wrong about other scripts, and the other Latin code pages.
_WESTERN = ["cp1252", "iso8859-1"]  # the second also fits the five bytes that the first leaves out
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ONLY_SUGGESTED = ["cp949", "cp932", "gb18030", "big5hkscs", "cp1251", "cp1253", "cp1255", "cp1256", "cp874"]
# Other scripts take bytes beyond ASCII in runs. Lone accents, curly quotes, dashes and no-break spaces are no sign.
_OTHER_SCRIPT = re.compile(rb"[^\x00-\x7f\x85\x91-\x97\xa0]{2}")


@contextmanager
def open_text(path: str | os.PathLike[str], encoding: str | None = None) -> Iterator[TextIO]:
    """Stream a file, gzipped or not, as text with "\\n" line ends. A byte order mark overrides `encoding`."""
    path = Path(path)
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is {'a folder' if path.is_dir() else 'a pipe or a device'}, not a file")
    try:
        "a".encode(encoding or "ascii")
    except LookupError:
        raise ValueError(f"{encoding!r} is not the name of a text encoding") from None
    try:
        with open(path, "rb") as raw:
            file = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            head, errors = file.read(_SAMPLE), "strict"
            if head.startswith((b"%PDF-", b"{\\rtf", b"PK\x03\x04")) or head.startswith(_TAR_MARKS, 257):
                raise ValueError(f"{path} is a PDF, RTF, zip or tar file, not plain text")
            if not encoding or head.startswith(_BYTE_ORDER_MARKS):
                encoding = _detect(head, file, path)
                errors = f"gpt1.{hash(path)}"  # a handler for each file, so that its notice can name it
                codecs.register_error(errors, partial(_read_stray_byte, path))
            file.seek(0)
            with io.TextIOWrapper(file, encoding, errors) as text:
                yield text
    except UnicodeError as error:
        raise ValueError(f"{path} is not valid {encoding} ({error}); name its encoding with --encoding") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None


def _detect(head: bytes, rest: IO[bytes], path: Path) -> str:
    if head.startswith(_BYTE_ORDER_MARKS):
        return _ask_chardet(head, path)
    if head.count(0) > len(head) / 100 + 1:  # UTF-16, or no text at all
        guess = _ask_chardet(head, path)
    else:
        guess = _utf8_or_code_page(chain([head], iter(partial(rest.read, _SAMPLE), b"")), path)
    if guess != "utf-8":
        name = guess.upper().replace("CP", "Windows-")
        _report(f"{path}: reading it as {name}. If that is wrong, name its encoding with --encoding")
    return guess


def _utf8_or_code_page(blocks: Iterator[bytes], path: Path) -> str:
    """Reads on until UTF-8 is certain. Shown a whole block, chardet would overlook a few words of another script."""
    valid, stray, sample = 0, 0, b""
    for block in filterfalse(bytes.isascii, blocks):
        text, size = codecs.utf_8_decode(block, "ignore")  # `size` leaves out a character that the block cuts
        valid += len(text) - len(text.encode("ascii", "ignore"))
        stray += size - len(text.encode())
        if valid >= 4 * stray:  # no other encoding is so nearly UTF-8 by chance
            return "utf-8"
        if not sample and _OTHER_SCRIPT.search(block):
            lines = block[:size].splitlines(keepends=True)
            not_utf8 = b"".join(line for line in lines if line.decode(errors="ignore").encode() != line)
            sample = not_utf8 if _OTHER_SCRIPT.search(not_utf8) else b""
    code_page = _ask_chardet(sample, path) if stray else "utf-8"
    return "utf-8" if valid >= stray else code_page


def _ask_chardet(sample: bytes, path: Path) -> str:
    import chardet

    allowed = _WESTERN + _UNICODE + _ONLY_SUGGESTED
    found = chardet.detect(sample, include_encodings=allowed, compat_names=False, empty_input_encoding="cp1252")
    if (encoding := found["encoding"]) is None:
        raise ValueError(f"{path} is a binary file ({found['mime_type']}), not text")
    if encoding in _ONLY_SUGGESTED:
        raise ValueError(f"{path} is not UTF-8, and may be {encoding}; name its encoding with --encoding")
    return "cp1252" if encoding in _WESTERN else encoding


def _read_stray_byte(path: Path, error: UnicodeError) -> tuple[str, int]:
    """A line pasted from an older file is in Windows-1252, whose five unassigned bytes are read as in Latin-1."""
    if not isinstance(error, UnicodeDecodeError) or error.encoding.startswith(("utf-16", "utf-32")):
        raise error
    _report(f"{path} has bytes that do not fit its encoding; reading those as Windows-1252")
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


@cache  # a corpus is read more than once
def _report(guess: str) -> None:
    logging.getLogger(__name__).warning(guess)
