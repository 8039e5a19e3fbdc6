"""What decoding on the kernels keeps between calls, so that a second prompt pays for no capture.

The graphs read a copy of the weights, which each call fills again. So they never see stale weights and hold nothing of
the model's. They are kept beside the model, not on it, so they are never pickled or copied, and they go when it does.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import nn

from gpt1.generate.graph import Graphed
from gpt1_kernels.decode import DecodeWeights, KernelDecoder, ModelParams, choose_variant
from gpt1_kernels.support import compute_dtype

_MOST_GRAPHS = 8
_CACHE_TOKENS = 32_768  # over all of a model's kept caches, unless the latest alone is larger: 1.2 GB for GPT-1 in bf16
_ROOMY_ROWS = 32  # up to here a cache has room for every position, and so serves any prompt


class GraphedDecoder:
    def __init__(self, decoder: KernelDecoder) -> None:
        self.cache, self.prefill = decoder.cache, decoder.prefill
        self.step = Graphed(decoder.step, prepare=partial(choose_variant, decoder, graphed=Graphed))


class _Buffers:
    def __init__(self, weights: DecodeWeights) -> None:
        self.weights = weights
        self.decoders: dict[int, KernelDecoder | GraphedDecoder] = {}  # by their rows, the least recently used first

    def decoder(self, rows: int, capacity: int, graphed: bool) -> KernelDecoder | GraphedDecoder:
        positions = len(self.weights.params.positions)
        decoder = self.decoders.pop(rows, None)
        if decoder is None or decoder.cache.capacity < capacity:
            del decoder
            capacity = min(positions, positions if rows <= _ROOMY_ROWS else 1 << (capacity - 1).bit_length())
            while self.decoders and not self._has_room(rows * capacity):
                del self.decoders[next(iter(self.decoders))]
            decoder = KernelDecoder(self.weights, rows=rows, capacity=capacity)
            decoder = GraphedDecoder(decoder) if graphed else decoder
        self.decoders[rows] = decoder
        return decoder

    def _has_room(self, tokens: int) -> bool:
        held = sum(rows * decoder.cache.capacity for rows, decoder in self.decoders.items())
        return len(self.decoders) < _MOST_GRAPHS and held + tokens <= _CACHE_TOKENS


_KEPT: "weakref.WeakKeyDictionary[nn.Module, _Buffers]" = weakref.WeakKeyDictionary()


@contextmanager
def kernel_decoder(
    model: nn.Module, params: ModelParams, *, rows: int, capacity: int, cuda_graph: bool
) -> Iterator[KernelDecoder | GraphedDecoder]:
    """A call takes the model's buffers for as long as it runs, so another thread or open stream makes its own."""
    dtype, device = compute_dtype(params.head), params.head.device
    graphed = cuda_graph and device.type == "cuda"
    buffers = _KEPT.pop(model, None) if cuda_graph else None
    if buffers is None or not buffers.weights.fits(params, dtype):
        del buffers
        buffers = _Buffers(DecodeWeights(params, dtype))
    buffers.weights.load(params)
    try:
        with suppress(GeneratorExit):  # a stream that is closed early has not failed
            yield buffers.decoder(rows, capacity, graphed)
    finally:
        if graphed:  # the next call may queue its work on another CUDA stream
            torch.cuda.current_stream(device).synchronize()
    if cuda_graph:  # only now: an error or an interrupt may have cut a trial or a capture short
        _KEPT[model] = buffers


def release_decode_buffers(model: nn.Module) -> None:
    """Free the graphs, caches and copy of the weights that generation on a GPU keeps for the next call."""
    _KEPT.pop(model, None)
