"""The token file: a corpus encoded once, then mapped into memory. It is a line of JSON, then the ids."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock

from gpt1 import atomic
from gpt1.tokenizer import Tokenizer

if TYPE_CHECKING:
    from gpt1.training.corpus import Corpus

log = logging.getLogger(__name__)

_NAME = "tokens.bin"
_FORMAT = 1
_HEADER = 256  # bytes
_BATCH = 1 << 20  # characters that the cores share at a time


@dataclass(frozen=True, eq=False)
class TokenFile:
    ids: np.ndarray  # read-only and memory-mapped; uint16 where the vocabulary allows
    fingerprint: str  # of the ids alone, so the same text saved in another way has the same one


def token_file(corpus: "Corpus", tokenizer: Tokenizer, folder: str | os.PathLike[str]) -> TokenFile:
    """The corpus's ids, from `folder`/tokens.bin, which is written first unless it is of this text and tokenizer."""
    path = Path(folder, _NAME)
    source = hashlib.sha256((corpus.fingerprint + tokenizer.fingerprint).encode()).hexdigest()
    if tokens := _open(path, source):
        return tokens
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".tokens.lock")):  # of several processes, one writes and the rest wait
        return _open(path, source) or _write(path, source, corpus, tokenizer)


def _open(path: Path, source: str) -> TokenFile | None:
    """None if the file is missing, stale, cut short or of another format: it can always be made again."""
    try:
        with open(path, "rb") as file:
            header = json.loads(file.read(_HEADER))
            if (header["format"], header["source"]) != (_FORMAT, source):
                return None
            return TokenFile(np.memmap(file, header["dtype"], "r", _HEADER, (header["count"],)), header["fingerprint"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _write(path: Path, source: str, corpus: "Corpus", tokenizer: Tokenizer) -> TokenFile:
    dtype = "<u2" if len(tokenizer) <= 1 << 16 else "<u4"
    digest, count, unknown = hashlib.sha256(), 0, 0
    unknown_id = -1 if tokenizer.unknown_id is None else tokenizer.unknown_id
    with atomic.write_file(path) as scratch, open(scratch, "wb") as file:
        file.seek(_HEADER)
        for ids in _encode(corpus.texts("Tokenizing"), tokenizer):
            data = np.array(ids, dtype).tobytes()
            file.write(data)
            digest.update(data)
            count += len(ids)
            unknown += ids.count(unknown_id)
        header = {
            "format": _FORMAT,
            "dtype": dtype,
            "count": count,
            "source": source,
            "fingerprint": digest.hexdigest(),
        }
        file.seek(0)
        file.write(json.dumps(header).ljust(_HEADER - 1).encode() + b"\n")
    if unknown > count / 100:
        log.warning(f"{unknown / count:.0%} of the tokens are unknown: the vocabulary lacks the text's characters")
    return TokenFile(np.memmap(path, dtype, "r", _HEADER, (count,)), digest.hexdigest())


def _encode(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    # Encoding drops the white space at a text's ends, so a line break between two pieces is put back.
    around = len(tokenizer.encode("a"))
    line_break = tokenizer.encode("a\na")[around:-around]
    for batch in _batches(pieces):
        for piece, ids in zip(batch, tokenizer.encode_batch(piece.rstrip() for piece in batch), strict=True):
            yield ids + line_break if piece.endswith("\n") else ids


def _batches(pieces: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    yield batch
