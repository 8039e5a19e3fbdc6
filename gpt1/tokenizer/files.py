"""A vocabulary from its files: tokenizer.json, transformers' pair, or the 2018 release's."""

import logging
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import models

from gpt1.io.hub import ModelFiles
from gpt1.io.tensor_files import read_json
from gpt1.io.textfile import open_text
from gpt1.tokenizer.readable import UNKNOWN, WORD_END

log = logging.getLogger(__name__)

_VOCABULARY_FILES = {"vocab.json": "merges.txt", "encoder_bpe_40000.json": "vocab_40000.bpe"}


def byte_pairs(vocab: dict[str, int], merges: list[tuple[str, str]]) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token=UNKNOWN, end_of_word_suffix=WORD_END))


def read_backend(files: ModelFiles, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    vocab = files.require("tokenizer.json", *_VOCABULARY_FILES)
    try:
        if vocab.name == "tokenizer.json":
            with open_text(vocab, "utf-8") as file:
                return tokenizers.Tokenizer.from_str(file.read())
        backend = _read_pair(vocab, files.require(_VOCABULARY_FILES[vocab.name]))
        added = optional_json(files, "added_tokens.json")
        for token in sorted(added, key=added.__getitem__):
            special = settings.get("added_tokens_decoder", {}).get(str(added[token]), {}).get("special", True)
            backend.add_tokens([tokenizers.AddedToken(token, special=special, normalized=not special)])
        return backend
    except (OSError, ValueError):
        raise
    except Exception as error:  # the library raises no narrower class
        raise ValueError(f"{vocab} does not hold a usable tokenizer: {error}") from None


def _read_pair(vocab_path: Path, merges_path: Path) -> tokenizers.Tokenizer:
    vocab = read_json(vocab_path, dict)
    if UNKNOWN not in vocab or not any(token.endswith(WORD_END) for token in vocab):
        raise ValueError(
            f"{vocab_path} is not a GPT-1 vocabulary, which has {UNKNOWN} and tokens that end in {WORD_END}"
        )
    if unnumbered := [token for token, i in vocab.items() if type(i) is not int or not 0 <= i < 1 << 32]:
        raise ValueError(f"{vocab_path}: {unnumbered[0]!r} has {vocab[unnumbered[0]]!r} in place of an id")
    with open_text(merges_path, "utf-8") as file:
        lines = [line.split() for line in file if line.strip() and not line.startswith("#version")]
    if bad := [line for line in lines if len(line) != 2 or not all(part in vocab for part in [*line, "".join(line)])]:
        raise ValueError(f"{merges_path}: {' '.join(bad[0])!r} is not a merge of two tokens in {vocab_path.name}")
    made = {left + right for left, right in lines}
    if lost := [token for token in vocab if token not in made and token.endswith(WORD_END) and len(token) > 5]:
        log.warning(f"{merges_path} may be cut short: no merge makes {lost[0]!r} or {len(lost) - 1:,} other tokens")
    return byte_pairs(vocab, [(left, right) for left, right in lines])


def optional_json(files: ModelFiles, name: str) -> dict[str, Any]:
    return read_json(path, dict) if (path := files.find(name)) else {}
