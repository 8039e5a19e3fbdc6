"""A whole training step as one CUDA graph, which takes Python out of it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from gpt1.messages import gist


class GraphedStep:
    """Call `step` as usual: the first `warmup` calls run it, which compiles and tunes, and later ones replay a capture.

    Every call is one real step. Arguments and results are tensors, or lists, tuples and dicts of them. A call whose
    shapes, dtypes or plain values differ from the captured one's runs uncaptured. So does every call, after one
    warning, where there is no CUDA device or capture fails.

    A replay repeats the GPU's work and none of Python's. So `step` must keep its changing state on the device, as
    `gpt1.AdamW` does, read nothing back, and begin by setting the gradients to None.
    """

    def __init__(self, step: Callable[..., Any], *, warmup: int = 3) -> None:
        self._step = step
        self._warmup = warmup
        self._failed = False
        self._stream: torch.cuda.Stream | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        signature = structure, [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in leaves]
        if self._graph is None and not self._failed:
            if not torch.cuda.is_available() or not all(tensor.is_cuda for tensor in tensors):
                self._give_up("it is not on a CUDA device")
            else:
                with self._side_stream(tensors[0].device if tensors else None):
                    if self._warmup > 0:
                        self._warmup -= 1
                        return self._step(*args, **kwargs)
                    self._signature = signature
                    self._capture(*tree_map_only(Tensor, Tensor.clone, (args, kwargs)))
        if self._graph is None or signature != self._signature:
            return self._step(*args, **kwargs)
        for static, tensor in zip(self._inputs, tensors, strict=True):
            static.copy_(tensor)
        self._graph.replay()
        return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), self._outputs)

    @contextmanager
    def _side_stream(self, device: torch.device | None) -> Iterator[None]:
        """Capture needs a stream other than the default, and autograd must already have run on the same one."""
        self._stream = self._stream or torch.cuda.Stream(device)
        current = torch.cuda.current_stream(device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    def _capture(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)]
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        random_state = generator.clone_state()
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"), _no_host_reads():
                self._outputs = self._step(*args, **kwargs)
        except RuntimeError as error:
            generator.graphsafe_set_state(random_state)  # a broken capture leaves the generator in capture mode
            self._give_up(gist(error))
        else:
            self._graph = graph

    def _give_up(self, reason: str) -> None:
        self._failed = True
        warnings.warn(f"the step runs without a CUDA graph: {reason}", stacklevel=3)


@contextmanager
def _no_host_reads() -> Iterator[None]:
    """Make a host read raise before it reaches the driver, where it would leave the capture unable to end."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
