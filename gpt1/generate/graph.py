"""A decode step as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpt1.capture import Recorder
from gpt1_kernels.support import device_lock, notice


class Graphed:
    """A step from ids to logits. Its first call runs it, which compiles its kernels, and captures it for later calls.

    A step that cannot be captured goes on without a graph. `prepare` gets the first ids, before the step does.
    """

    _ids: Tensor  # what the graph reads
    _logits: Tensor  # and writes

    def __init__(self, step: Callable[[Tensor], Tensor], prepare: Callable[[Tensor], None] | None = None) -> None:
        self._step, self._prepare = step, prepare
        self._recorder: Recorder | None = None  # its own: a dying graph frees the cuBLAS workspace of its stream
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, ids: Tensor) -> Tensor:
        if self._graph is not None:
            self._ids.copy_(ids)
            self._graph.replay()
            return self._logits
        if self._recorder is not None:
            return self._step(ids)
        # A tensor made under `inference_mode` could not be written by a later call outside it.
        with device_lock, torch.inference_mode(False), torch.no_grad():
            self._ids = ids.clone(memory_format=torch.contiguous_format)
            if self._prepare is not None:
                self._prepare(self._ids)
            self._recorder = Recorder(ids.device)
            with self._recorder.on_stream():
                logits = self._step(self._ids)
            try:
                self._graph, self._logits = self._recorder.capture(lambda: self._step(self._ids))
            except RuntimeError as error:
                notice(f"decoding runs without a CUDA graph, as its step cannot be captured: {error}")
        return logits
