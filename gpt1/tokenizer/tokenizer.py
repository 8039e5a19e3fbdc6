"""The tokenizer: a vocabulary, and the rules that make its words."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from gpt1.io import atomic
from gpt1.io.hub import ModelFiles
from gpt1.tokenizer import words
from gpt1.tokenizer.files import byte_pairs, optional_json, read_backend
from gpt1.tokenizer.readable import UNKNOWN, WORD_END, prose
from gpt1.tokenizer.train import learn

log = logging.getLogger(__name__)

_FORMAT = 1
_SURROGATE = re.compile("[\ud800-\udfff]")  # half a character, as JSON and command lines can hold


class Tokenizer:
    """Text to GPT-1's token ids, and back. Make one with `from_pretrained` or `train`."""

    def __init__(self, backend: tokenizers.Tokenizer):
        self._backend = backend
        self._is_gpt1 = _is_gpt1(backend)
        self.transformers_ids = _has_transformers_rules(backend)
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = not self.transformers_ids  # True reads their spellings as plain text

    @classmethod
    def from_pretrained(
        cls, folder_or_hub_name: str | os.PathLike[str], *, transformers_ids: bool | None = None, **hub: Any
    ) -> "Tokenizer":
        """Read tokenizer.json, transformers' vocab.json and merges.txt, or the 2018 release's two files.

        The ids are those that the released weights were trained on, unless `transformers_ids` asks for those of
        transformers' `OpenAIGPTTokenizer`. A folder from `save_pretrained` remembers the choice. The keywords
        in `hub` are as in transformers: `revision`, `cache_dir`, `token`, `local_files_only` and `subfolder`.
        """
        files = ModelFiles(folder_or_hub_name, **hub)
        settings = optional_json(files, "tokenizer_config.json")
        if (version := settings.get("gpt1_format", _FORMAT)) > _FORMAT:
            raise ValueError(f"the tokenizer in {folder_or_hub_name} has format {version}; upgrade gpt1 to read it")
        backend = read_backend(files, settings)
        is_chosen = transformers_ids is not None or "gpt1_transformers_ids" in settings
        if transformers_ids is None:
            transformers_ids = settings.get("gpt1_transformers_ids", False)
        if _is_gpt1(backend) and (transformers_ids or not backend.pre_tokenizer or _has_transformers_rules(backend)):
            _set_rules(backend, transformers_ids)  # any other rules were saved with the vocabulary, and stay
            if not is_chosen and "tokenizer_class" in settings:  # the released weights' own files name no class
                log.warning(
                    f"transformers saved the tokenizer in {folder_or_hub_name}, and its ids differ from those used "
                    "here, which are the 2018 release's. If the model was trained on transformers' ids, load the "
                    "tokenizer with transformers_ids=True and save it in the model's folder"
                )
        return cls(backend)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """Learn `vocab_size` tokens, or fewer if every word is whole by then. The same text gives the same ids."""
        backend = byte_pairs(*learn([texts] if isinstance(texts, str) else texts, vocab_size))
        _set_rules(backend, transformers_ids=False)
        return cls(backend)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write files that transformers' `AutoTokenizer` loads too. Other files in the folder stay."""
        settings = {
            "gpt1_format": _FORMAT,
            "gpt1_transformers_ids": self.transformers_ids,
            "tokenizer_class": "PreTrainedTokenizerFast",  # OpenAIGPTTokenizer would put its own rules in their place
            "unk_token": getattr(self._backend.model, "unk_token", None),
            "split_special_tokens": False,  # trainers end a row by appending the end token's spelling to its text
            "model_input_names": ["input_ids", "attention_mask"],  # GPT-1 would add token 0 for token_type_ids of 0
        }
        with atomic.write_folder(os.path.expanduser(folder)) as scratch:
            (scratch / "tokenizer.json").write_text(self._backend.to_str(), "utf-8")
            (scratch / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), "utf-8")

    def encode(self, text: str) -> list[int]:
        """The text's ids, with no start or end token: GPT-1 has none."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        """Encode the texts on all cores."""
        if isinstance(texts, str):
            raise TypeError("encode_batch takes several texts; encode takes one")
        batch = self._backend.encode_batch_fast([self._repair(text) for text in texts], add_special_tokens=False)
        return [encoding.ids for encoding in batch]

    def decode(self, ids: Iterable[int]) -> str:
        """Readable text. Letter case is lost in encoding; an id with no token reads as <unk>.

        A batch of one row, as `generate` returns for one prompt, is taken as that row.
        """
        shape = getattr(ids, "shape", ())
        if len(shape) > 1:
            rows = self.decode_batch(ids)  # type: ignore[arg-type]
            if len(rows) != 1:
                raise ValueError(f"ids has shape {list(shape)}; decode takes one row, and decode_batch takes several")
            return rows[0]
        return "".join(self.stream(ids))

    def decode_batch(self, rows: Iterable[Iterable[int]]) -> list[str]:
        """A text for each row of ids."""
        return [self.decode(row.tolist() if hasattr(row, "tolist") else row) for row in rows]

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The text of `decode`, a word at a time, taking ids only as it needs them."""
        if self._is_gpt1:
            return prose(self._tokens.get(int(i), UNKNOWN + WORD_END) for i in ids)
        decoder = decoders.DecodeStream(skip_special_tokens=False)
        return filter(None, (decoder.step(self._backend, int(i)) for i in ids))

    @cached_property
    def unknown_id(self) -> int | None:
        """The id of a character that the vocabulary lacks."""
        return self._backend.token_to_id(getattr(self._backend.model, "unk_token", None) or UNKNOWN)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and the rules, which saving and loading keep."""
        saved = json.loads(self._backend.to_str())
        model = saved["model"]
        rules = [
            model["vocab"],
            model.get("merges"),
            saved["normalizer"],
            saved["pre_tokenizer"],
            saved["added_tokens"],
        ]
        return hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()

    def __len__(self) -> int:
        return max(self._tokens) + 1

    def __reduce__(self) -> tuple[type, tuple[tokenizers.Tokenizer]]:
        return type(self), (self._backend,)  # the backend forgets `encode_special_tokens` when pickled

    @cached_property
    def _tokens(self) -> dict[int, str]:
        """By id. Added tokens and the unknown are whole words."""
        whole = {UNKNOWN, *(token.content for token in self._backend.get_added_tokens_decoder().values())}
        return {i: token + WORD_END * (token in whole) for token, i in self._backend.get_vocab().items()}

    def _repair(self, text: str) -> str:
        if not isinstance(text, str):
            raise TypeError(f"a text must be a str, not {type(text).__name__}")
        return words.repair(text) if self._is_gpt1 and not self.transformers_ids else _SURROGATE.sub("\ufffd", text)


def _is_gpt1(backend: tokenizers.Tokenizer) -> bool:
    """Whether this is GPT-1's kind of vocabulary. Any other tokenizer.json is used as it stands."""
    return getattr(backend.model, "end_of_word_suffix", None) == WORD_END and not isinstance(
        backend.decoder, decoders.ByteLevel
    )


def _has_transformers_rules(backend: tokenizers.Tokenizer) -> bool:
    return _is_gpt1(backend) and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)


def _set_rules(backend: tokenizers.Tokenizer, transformers_ids: bool) -> None:
    backend.decoder = decoders.BPEDecoder(suffix=WORD_END)
    if transformers_ids:
        backend.normalizer = normalizers.BertNormalizer(lowercase=True)
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.add_special_tokens([UNKNOWN])
    else:
        backend.normalizer, backend.pre_tokenizer = words.normalizer(), words.pre_tokenizer()
