"""A whole training step as a CUDA graph, which takes Python out of it."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt1.capture import Recorder
from gpt1.messages import gist
from gpt1_kernels.optim import NotWarmedUp
from gpt1_kernels.support import is_out_of_memory, tree_flatten, tree_map_only

_MAX_COUNTED = 4096  # signatures that are waiting for their second call
_MEMORY_MARGIN = 1.5  # over the estimate of an uncaptured call's memory, for tuning and fragmentation
_checks: list[list[Callable[[], bool]]] = []  # of the step that is being captured, if any


def is_capturing_a_step() -> bool:
    """Whether a `GraphedStep` is capturing the caller, and not just another thread."""
    return bool(_checks) and torch.cuda.is_current_stream_capturing()


def before_each_replay(is_valid: Callable[[], bool]) -> None:
    """For the step being captured. If `is_valid` ever answers no, the `GraphedStep` warms up and captures again."""
    _checks[-1].append(is_valid)


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any
    checks: list[Callable[[], bool]]
    pool_bytes: int  # what this capture added to the shared pool


class GraphedStep:
    """Wraps a training step, and replays it as a CUDA graph once it has warmed up. Every call is one real step.

    Arguments and results are tensors, or lists, tuples and dicts of them. A call's signature is their shapes, dtypes
    and plain values. Each signature that comes a second time gets a graph, and all share one pool of memory. Off a
    GPU, or if capture fails, every call runs uncaptured, after one warning.

    A replay repeats the GPU's work and none of Python's. So `step` must keep its changing state on the device, as
    `gpt1.AdamW` does, read nothing back, and begin by setting the gradients to None. Whatever reads the gradients,
    such as the optimizer, belongs inside it: each graph has gradients of its own.

    Args:
        step: The function to run.
        warmup: The calls before the first capture, which compile and tune. There is always at least one.
        max_graphs: Further signatures run uncaptured.
        agree: For processes that run the step together. It is told before every step whether this process's capture
            has just failed, and answers whether any one's has. Then they all go on without graphs.
    """

    def __init__(
        self, step: Callable[..., Any], *, warmup: int = 3, max_graphs: int = 16, agree: Callable[[bool], bool] = bool
    ) -> None:
        self._step, self._agree = step, agree
        self._warmup, self._max_graphs = warmup, max_graphs
        self._failed = False
        self._recorder: Recorder | None = None
        self._seen: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Captured] = {}

    @property
    def captured(self) -> bool:
        """Whether there is a graph to replay."""
        return bool(self._graphs)

    def reset(self) -> None:
        """Free the graphs and their memory. Later calls warm up and are captured again.

        Call it after any change that only Python sees, such as a new dropout rate. Freezing or unfreezing the
        parameters of a `gpt1.AdamW`, adding a group to it and loading its state are noticed without.
        """
        self._graphs.clear()
        self._seen.clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._failed:
            return self._step(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        signature = structure, *map(_trait, leaves)
        if signature in self._graphs and not all(is_valid() for is_valid in self._graphs[signature].checks):
            self.reset()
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
        if self._graphs and not self._has_room(self._recorder.index, tensors):
            self._graphs.clear()
        with self._recorder.on_stream():
            return self._step(*args, **kwargs)

    def _is_due(self, signature: Hashable) -> bool:
        if len(self._seen) >= _MAX_COUNTED:
            self._seen.clear()
        self._seen[signature] += 1
        self._warmup -= 1
        return self._warmup < 0 and self._seen[signature] > 1 and len(self._graphs) < self._max_graphs

    def _has_room(self, device: int, tensors: list[Tensor]) -> bool:
        """Whether an uncaptured call fits beside the pool, which it cannot use. It could not be repeated if it failed.

        It is taken to need what the pool holds, times the square of its inputs' growth, as attention's scores would.
        """
        pool = sum(captured.pool_bytes for captured in self._graphs.values())
        growth = _largest(tensors) / max(_largest(captured.inputs) for captured in self._graphs.values())
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        room = min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device) - pool
        return room > _MEMORY_MARGIN * pool * max(growth, 1) ** 2

    def _capture(
        self, recorder: Recorder, signature: Hashable, args: Any, kwargs: dict[str, Any], retry: bool = True
    ) -> str | None:
        """Returns why the step cannot be captured, if so."""
        static = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # outside the pool, so safe from replays
        failures = Recorder.failures
        checks: list[Callable[[], bool]] = [lambda: Recorder.failures == failures]

        def work() -> tuple[Any, int]:
            reserved = torch.cuda.memory_reserved(recorder.index)
            _checks.append(checks)
            try:  # detached, or the outputs would keep the step's autograd graph alive
                outputs = tree_map_only(Tensor, Tensor.detach, self._step(*static[0], **static[1]))
            finally:
                _checks.pop()
            return outputs, torch.cuda.memory_reserved(recorder.index) - reserved

        try:
            graph, (outputs, pool_bytes) = recorder.capture(work)
        except NotWarmedUp:
            self.reset()
            return None
        except RuntimeError as error:
            if not (retry and is_out_of_memory(error)):
                return gist(error)
        else:
            inputs = [leaf for leaf in tree_flatten(static)[0] if isinstance(leaf, Tensor)]
            self._graphs[signature] = _Captured(graph, inputs, outputs, checks, pool_bytes)
            for check in checks:  # they also prepare a replay
                check()
            return None
        self._graphs.clear()  # a larger step cannot reuse the blocks of smaller ones, but they can reuse its own
        return self._capture(recorder, signature, args, kwargs, retry=False)


def _replay(captured: _Captured, tensors: list[Tensor]) -> Any:
    for static, tensor in zip(captured.inputs, tensors, strict=True):
        static.copy_(tensor)
    captured.graph.replay()
    return tree_map_only(Tensor, Tensor.clone, captured.outputs)  # another graph may overwrite them


def _largest(tensors: list[Tensor]) -> int:
    return max([1, *(tensor.numel() for tensor in tensors)])


def _trait(leaf: Any) -> Hashable:
    """What a graph depends on in one argument."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    return leaf if isinstance(leaf, Hashable) else repr(leaf)
