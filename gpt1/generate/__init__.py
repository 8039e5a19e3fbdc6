"""Continuing text, and scoring continuations.

loop.py       `generate` and `stream`; settings.py has their keywords, and beams.py beam search
rows.py       the rows so far, and the window of them that the model sees
sampling.py   from logits to the next token; ending.py says when a row is done
decoders.py   the choice among three ways to run a step: the kernels, a CPU, and the model's modules
scoring.py    `score`
"""

import inspect
import traceback
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn

from gpt1.generate.kernels import release_decode_buffers
from gpt1.generate.loop import generate, stream
from gpt1.generate.modules import KVCache
from gpt1.generate.scoring import score

__all__ = ["Generation", "KVCache", "generate", "release_decode_buffers", "score", "stream"]


class _UnlessPromptTuned:
    """A method that refuses to be reached through PEFT's wrapper of a tuned prompt.

    The wrapper keeps its virtual tokens to itself, hands on the methods that it lacks, and leaves no mark on the
    model. So only the call stack can tell.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, model: Any, owner: type | None = None) -> Callable[..., Any]:
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if (
                frame.f_code.co_name in ("__getattr__", "generate")
                and frame.f_globals.get("__name__") == "peft.peft_model"
            ):
                wrapper = frame.f_locals["self"]
                is_tuned = wrapper.active_peft_config.is_prompt_learning and wrapper.has_active_enabled_adapter
                if is_tuned and model in wrapper.modules():
                    return self._refuse
        return self._function if model is None else MethodType(self._function, model)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._function.__name__
        raise ValueError(f"{name} would leave out PEFT's virtual tokens; give PEFT model.to_transformers() instead")


class Generation:
    """The methods by which `gpt1.GPT` continues text and scores it."""

    generate = _UnlessPromptTuned(generate)
    stream = _UnlessPromptTuned(stream)
    score = _UnlessPromptTuned(score)
    release_decode_buffers = release_decode_buffers
