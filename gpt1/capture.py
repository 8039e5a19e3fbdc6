"""CUDA graph capture, for training steps and for decoding alike."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gpt1_kernels.support import abandon_capture, device_lock, enter_capture, static_shapes

_IDLE_STREAMS: dict[int, list[torch.cuda.Stream]] = {}
_LIVE_GRAPHS: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


class Recorder:
    """A side stream and a memory pool, for graphs that never run at the same time."""

    # A failed capture gives PyTorch's generator a new state. Earlier graphs draw from the old, which no seed reaches.
    failures = 0

    def __init__(self, device: torch.device) -> None:
        self.index = torch.cuda.current_device() if device.index is None else device.index
        # A dying graph frees its stream's cuBLAS workspace. PyTorch deals streams from a pool of 32, so a new one for
        # each recorder would come round to a stream that another's graphs still rely on. Idle ones are used again.
        idle = _IDLE_STREAMS.setdefault(self.index, [])
        self.stream = idle.pop() if idle else torch.cuda.Stream(self.index)
        weakref.finalize(self, idle.append, self.stream)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """Run work as a capture will, so that this warms it up: `torch.compile` compiles again for any difference."""
        current, caches_casts = torch.cuda.current_stream(self.index), torch.is_autocast_cache_enabled()
        self.stream.wait_stream(current)
        torch.set_autocast_cache_enabled(False)  # autocast frees its cached weights, which a replay would still read
        try:
            with torch.cuda.stream(self.stream), static_shapes():
                yield
        finally:
            torch.set_autocast_cache_enabled(caches_casts)
            current.wait_stream(self.stream)

    def capture(self, work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        """Record `work`, which has already run `on_stream`, without running it. Each replay refills its results.

        A RuntimeError means that it cannot be captured. The device and its generator are then still usable, but this
        recorder's earlier graphs are not.
        """
        generator, graph = torch.cuda.default_generators[self.index], torch.cuda.CUDAGraph()
        pool = next((sibling.pool() for sibling in self._graphs), None) or torch.cuda.graph_pool_handle()
        with device_lock:
            random_state = generator.clone_state()
            spared = list(_LIVE_GRAPHS)  # if the garbage collector destroyed one now, that would break the capture
            try:
                with self.on_stream(), ExitStack() as capturing:
                    with torch.inference_mode(False):  # the generator makes tensors here that later captures write
                        # Thread-local, so that NCCL's watchdog and other threads may go on with their own calls.
                        capturing.enter_context(torch.cuda.graph(graph, pool, self.stream, "thread_local"))
                        enter_capture(generator)
                    result = work()
            except RuntimeError as error:
                generator.graphsafe_set_state(random_state)  # a broken capture leaves the generator in capture mode
                Recorder.failures += 1
                abandon_capture(self.index, pool)
                graph.reset()
                if "previous error during capture" in str(error) and isinstance(error.__context__, RuntimeError):
                    raise error.__context__ from None
                raise
            finally:
                spared.clear()
            _LIVE_GRAPHS.add(graph)
        self._graphs.add(graph)
        return graph, result
