"""The keywords of `generate` and `stream`, under transformers' names where it has them, and their checks."""

import difflib
import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal

from torch import Tensor

_DEFAULT_NEW_TOKENS = 20
_LARGEST_ID = 2**63 - 1
# Each integer's least and greatest value.
_INTEGERS = {
    "max_new_tokens": (0, math.inf),
    "max_length": (1, math.inf),
    "top_k": (0, math.inf),
    "seed": (0, 2**64 - 1),
    "no_repeat_ngram_size": (0, math.inf),
    "num_return_sequences": (1, math.inf),
    "num_beams": (1, math.inf),
    "pad_token_id": (-_LARGEST_ID, _LARGEST_ID),
    "window_stride": (1, math.inf),
}
# Each number's test, which NaN fails, and the test in words.
_NUMBERS = {
    "temperature": (lambda x: 0 <= x < math.inf, "finite and at least 0"),
    "top_p": (lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda x: 1e-6 <= x <= 1e6, "from 1e-6 to 1e6; 1 is no penalty"),
    "length_penalty": (lambda x: -32 <= x <= 32, "from -32 to 32"),
}


@dataclass
class Settings:
    max_new_tokens: int | None = None
    max_length: int | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    num_return_sequences: int = 1
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    eos_token_id: Any = None  # an id or several; a list once checked
    pad_token_id: int | None = None
    stop_strings: Any = None  # a string or several; a list once checked
    tokenizer: Any = None
    sliding_window: bool = False
    window_stride: int | None = None
    cuda_graph: bool = True

    @classmethod
    def read(cls, caller: str, keywords: Mapping[str, Any]) -> "Settings":
        known = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in known:
                hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1))
                raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}{hint}")
        settings = cls(**keywords)
        for unused in settings.unused():
            warnings.warn(unused, stacklevel=3)
        return settings

    def __post_init__(self) -> None:
        for name, (least, greatest) in _INTEGERS.items():
            if (value := self._typed(name, Integral, "an integer")) is not None:
                if not least <= value <= greatest:
                    limit = f"at least {least}" if greatest == math.inf else f"from {least} to {greatest}"
                    raise ValueError(f"{name} is {value}; it must be {limit}")
                setattr(self, name, int(value))
        for name, (is_valid, limit) in _NUMBERS.items():
            if (value := self._typed(name, Real, "a number")) is not None and not is_valid(value):
                raise ValueError(f"{name} is {value}; it must be {limit}")
        if self.early_stopping != "never":
            self._typed("early_stopping", bool, 'True, False or "never"')
        self._typed("sliding_window", bool, "True or False")
        self.eos_token_id = [int(id_) for id_ in self._listed("eos_token_id", Integral, "an integer")]
        self.stop_strings = self._listed("stop_strings", str, "a string")
        self._check_together()

    @property
    def samples(self) -> bool:
        return bool(self.do_sample) and self.temperature > 0

    def new_tokens(self, prompt_width: int) -> int:
        """`max_length` counts a prompt's padding, as in transformers: it is the width of the result."""
        if self.max_length is None:
            return _DEFAULT_NEW_TOKENS if self.max_new_tokens is None else self.max_new_tokens
        if self.max_length < prompt_width:
            raise ValueError(f"max_length is {self.max_length}, and input_ids is already {prompt_width} tokens wide")
        return self.max_length - prompt_width

    def unused(self) -> list[str]:
        """A sentence for each group of settings that were given, and that nothing will read."""
        groups = [
            (self.do_sample, "sampling (do_sample=True)", ("temperature", "top_k", "top_p", "min_p", "seed")),
            (self.num_beams > 1, "beam search (num_beams above 1)", ("length_penalty", "early_stopping")),
            (self.sliding_window, "a sliding window (sliding_window=True)", ("window_stride",)),
        ]
        sentences = []
        for is_on, switch, names in groups:
            # A 0 asks for what happens anyway: the likeliest token, or no limit.
            given = [name for name in names if getattr(self, name) != getattr(Settings, name)]
            given = [name for name in given if getattr(self, name) or name in ("seed", "length_penalty")]
            if given and not is_on:
                sentences.append(f"{', '.join(given)} {'is' if len(given) == 1 else 'are'} unused without {switch}")
        return sentences

    def _typed(self, name: str, kind: type, in_words: str) -> Any:
        """None stands only where it is the default."""
        value = getattr(self, name)
        if not isinstance(value, kind) and not (value is None and getattr(Settings, name) is None):
            raise TypeError(f"{name} is {value!r}; it must be {in_words}")
        return value

    def _listed(self, name: str, kind: type, in_words: str) -> list[Any]:
        value = getattr(self, name)
        value = value.tolist() if isinstance(value, Tensor) else value
        is_several = isinstance(value, Iterable) and not isinstance(value, str)
        items = list(value) if is_several else [] if value is None else [value]
        if not all(isinstance(item, kind) for item in items):
            raise TypeError(f"{name} is {value!r}; it must be {in_words}, or a list of them")
        return items

    def _check_together(self) -> None:
        if self.max_new_tokens is not None and self.max_length is not None:
            raise ValueError("pass max_new_tokens or max_length, not both")
        if self.num_beams > 1 and self.do_sample:
            raise ValueError("beam search does not sample; pass num_beams or do_sample, not both")
        if not self.do_sample and self.num_return_sequences > self.num_beams:
            raise ValueError(
                f"num_return_sequences is {self.num_return_sequences}; that needs do_sample=True, or as many num_beams"
            )
        if any(abs(id_) > _LARGEST_ID for id_ in self.eos_token_id):
            raise ValueError(f"eos_token_id is {self.eos_token_id}; an id must fit in 64 bits")
        if "" in self.stop_strings:
            raise ValueError("stop_strings holds an empty string, which every text contains")
        if self.stop_strings and not hasattr(self.tokenizer, "decode"):
            raise ValueError("stop_strings needs `tokenizer`, to turn the tokens into text")
