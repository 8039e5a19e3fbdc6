"""Decoding by calling the model, so that hooks, adapters and edited modules all take part."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from gpt1.generate.graph import Graphed
from gpt1.hf.habits import TransformersHabits
from gpt1.model import LanguageModel
from gpt1.model.inputs import Inputs
from gpt1.model.plain import is_hooked, obstacle
from gpt1_kernels.decode import Cache

_FEWEST_STEPS_TO_CAPTURE = 8  # a capture costs a few plain steps

_evaluators: Counter[nn.Module] = Counter()  # how many calls hold each module out of training mode
_evaluators_lock = threading.Lock()


class KVCache(Cache):
    """The keys and values of up to `capacity` tokens a row, padding included. Pass it to the model as `cache=`.

    Each call continues the last. Positions count real tokens only, so padding moves nothing. A CUDA graph can replay
    a call.
    """

    def admit(self, inputs: Inputs) -> Inputs:
        """Give the new tokens their slots, and their positions unless they have some."""
        if inputs.document_ids is not None:
            raise ValueError("a cache holds one document a row; it cannot take document_ids")
        if (rows := inputs.shape[:-1].numel()) != self.rows:
            raise ValueError(f"the input has {rows} rows; the cache has {self.rows}")
        positions = self.advance(inputs.shape[-1], inputs.key_mask)
        return inputs._replace(position_ids=positions) if inputs.position_ids is None else inputs


class ModuleDecoder:
    """Its graph reads the model's own parameters, so it lasts for one call only."""

    def __init__(
        self, model: LanguageModel, device: torch.device, *, rows: int, capacity: int, steps: int, cuda_graph: bool
    ) -> None:
        self.cache = KVCache(rows, capacity, device)
        self._forward = partial(_last_logits, model, self.cache)
        self._step: Callable[[Tensor], Tensor] = self._forward
        # Hooks, such as fully_shard's, run on the host, where a replay would skip them.
        wanted = cuda_graph and device.type == "cuda" and steps >= _FEWEST_STEPS_TO_CAPTURE
        if wanted and not any(map(is_hooked, model.modules())):
            self._step = Graphed(self._forward)

    def prefill(self, ids: Tensor, real: Tensor | None = None) -> Tensor:
        self.cache.clear()
        return self._forward(ids, real)

    def step(self, ids: Tensor) -> Tensor:
        return self._step(ids[:, None])


def _last_logits(model: LanguageModel, cache: KVCache, ids: Tensor, mask: Tensor | None = None) -> Tensor:
    with torch.no_grad(), evaluating(model):
        return model(ids, mask, cache=cache, logits_to_keep=1).logits[:, 0]


def why_call(model: LanguageModel) -> str | None:
    """Why the model's logits may be more than its head's weight times its backbone's output, or None."""
    if is_hooked(model) or type(model).forward not in (LanguageModel.forward, TransformersHabits.forward):
        return "the model has a hook, or a forward of its own"
    if type(model.lm_head) is not nn.Linear or model.lm_head.bias is not None:
        return "lm_head is not a torch.nn.Linear without a bias"
    return obstacle(transformer=model.transformer, lm_head=model.lm_head)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout off, and on again once no other thread needs it off."""
    with _evaluators_lock:
        held = [module for module in model.modules() if module.training or module in _evaluators]
        _evaluators.update(held)
        for module in held:
            module.training = False
    try:
        yield
    finally:
        with _evaluators_lock:
            _evaluators.subtract(held)
            for module in held:
                if not _evaluators[module]:
                    del _evaluators[module]
                    module.training = True
