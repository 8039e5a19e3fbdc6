"""The one place where bytes become text."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

import chardet

from gpt1.messages import warn_once

# The confidence from which chardet counts as sure. On mostly English text it measures the English and not the code
# page: a novel scores 0.45 to 0.7, and so does a table whose labels are Japanese. So a table needs far more.
SURE_OF_PROSE, SURE_OF_A_TABLE = 0.4, 0.9
_MAX_BYTES = 1 << 23  # that chardet sees: more than any novel
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


@contextmanager
def open_text(
    path: str | os.PathLike[str], encoding: str | None = None, sure: float = SURE_OF_PROSE
) -> Iterator[TextIO]:
    """Stream a file, gzipped or not, as text with "\\n" line ends. A byte order mark overrides `encoding`.

    With neither, the file must be UTF-8, unless chardet is `sure` that it is something else.
    """
    path, advice = Path(path), "name its encoding with --encoding, or save it as UTF-8"
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is {'a folder' if path.is_dir() else 'a pipe or a device'}, not a file")
    try:
        "a".encode(encoding or "ascii")
    except LookupError:
        raise ValueError(f"{encoding!r} is not the name of a text encoding") from None
    try:
        with open(path, "rb") as raw:
            file = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            head = file.read(_MAX_BYTES + 1)  # the last byte tells chardet that the file goes on
            if not encoding or head.startswith(_BYTE_ORDER_MARKS):
                found = chardet.detect(
                    head, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=_MAX_BYTES, compat_names=False
                )
                if (guess := found["encoding"]) is None or head.startswith(b"{\\rtf"):
                    raise ValueError(f"{path} is not plain text, but {'RTF' if guess else found['mime_type']}")
                encoding = guess if found["confidence"] >= sure and guess != "ascii" else "utf-8"
                if guess not in (encoding, "ascii"):
                    advice = f"it may be {guess}, but that is not sure: {advice}"
                if not encoding.startswith("utf"):
                    warn_once(f"{path}: reading it as {encoding}. If that is wrong, {advice}")
            del head
            file.seek(0)
            with io.TextIOWrapper(file, encoding) as text:
                yield text
    except UnicodeError as error:
        raise ValueError(f"{path} is not valid {encoding} ({getattr(error, 'reason', error)}); {advice}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None
