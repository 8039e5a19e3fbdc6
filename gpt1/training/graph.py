"""A whole training step as a CUDA graph, which takes Python out of it."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt1.capture import Recorder, collecting_preparations
from gpt1.messages import gist
from gpt1_kernels.support import tree_flatten, tree_map_only

_MAX_COUNTED = 4096  # signatures that are waiting for their second call


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any
    preparations: list[Callable[[], None]]


class GraphedStep:
    """Call `step` as usual: the first `warmup` calls run it, which compiles and tunes, and later ones replay a capture.

    Every call is one real step. Arguments and results are tensors, or lists, tuples and dicts of them. A signature is
    their shapes, dtypes and plain values. Each one that comes a second time gets a graph, up to `max_graphs`, and all
    share one pool of memory. Other calls run uncaptured. So does every call, after one warning, where there is no CUDA
    device or capture fails.

    A replay repeats the GPU's work and none of Python's. So `step` must keep its changing state on the device, as
    `gpt1.AdamW` does, read nothing back, and begin by setting the gradients to None. Whatever reads the gradients,
    such as the optimizer, belongs inside it: each graph has gradients of its own.

    Where several processes run the step together, each passes `agree`. It is asked before every step whether this
    process's capture has just failed, and answers whether any one's has. Then they all go on without graphs.
    """

    def __init__(
        self, step: Callable[..., Any], *, warmup: int = 3, max_graphs: int = 16, agree: Callable[[bool], bool] = bool
    ) -> None:
        self._step, self._agree = step, agree
        self._warmup, self._max_graphs = warmup, max_graphs
        self._plain_calls_before_capture = min(warmup, 1)  # of each signature: they may compile new kernels
        self._failed = False
        self._recorder: Recorder | None = None
        self._seen: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Captured] = {}

    @property
    def captured(self) -> bool:
        return bool(self._graphs)

    def reset(self) -> None:
        """Free the graphs and their memory, as before an evaluation that needs it. Later calls capture them again."""
        self._graphs.clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._failed:
            return self._step(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        signature = structure, *map(_trait, leaves)
        failure = None
        if signature not in self._graphs:
            if not torch.cuda.is_available() or not all(tensor.is_cuda for tensor in tensors):
                failure = "it is not on a CUDA device"
            else:
                self._recorder = self._recorder or Recorder(tensors[0].device if tensors else torch.device("cuda"))
                if self._is_due(signature):
                    failure = self._capture(self._recorder, signature, args, kwargs)
        if self._agree(failure is not None):
            self._failed = True
            self.reset()
            reason = failure or "another process could not capture it"
            warnings.warn(f"the step runs without a CUDA graph: {reason}", stacklevel=2)
            return self._step(*args, **kwargs)
        if signature in self._graphs:
            return _replay(self._graphs[signature], tensors)
        assert self._recorder is not None
        with self._recorder.on_stream():
            return self._step(*args, **kwargs)

    def _is_due(self, signature: Hashable) -> bool:
        if len(self._seen) >= _MAX_COUNTED:
            self._seen.clear()
        self._seen[signature] += 1
        self._warmup -= 1
        is_warm = self._warmup < 0 and self._seen[signature] > self._plain_calls_before_capture
        return is_warm and len(self._graphs) < self._max_graphs

    def _capture(self, recorder: Recorder, signature: Hashable, args: Any, kwargs: dict[str, Any]) -> str | None:
        """Returns why it failed, if it did."""
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # outside the pool, so safe from replays
        inputs = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)]
        try:
            with collecting_preparations() as preparations:
                graph, outputs = recorder.capture(lambda: self._step(*args, **kwargs))
        except RuntimeError as error:
            return gist(error)
        outputs = tree_map_only(Tensor, Tensor.detach, outputs)  # or they would keep the step's autograd graph alive
        self._graphs[signature] = _Captured(graph, inputs, outputs, preparations)
        return None


def _replay(captured: _Captured, tensors: list[Tensor]) -> Any:
    for static, tensor in zip(captured.inputs, tensors, strict=True):
        static.copy_(tensor)
    for prepare in captured.preparations:
        prepare()
    captured.graph.replay()
    return tree_map_only(Tensor, Tensor.clone, captured.outputs)  # another graph may overwrite them


def _trait(leaf: Any) -> Hashable:
    """What a graph depends on in one argument."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    return leaf if isinstance(leaf, Hashable) else repr(leaf)
