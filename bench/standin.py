"""A Triton driver for a GPU that is not there. Launches are really compiled, checked against its limits, and logged."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpt1_kernels.runtime import backend, choices, devices, tuning


class Card(NamedTuple):
    backend: str
    arch: int | str
    sm_count: int
    shared_bytes: int  # the most that one program may use


CARDS = {
    "t4": Card("cuda", 75, 40, 64 * 1024),
    "a100": Card("cuda", 80, 108, 163 * 1024),
    "rtx3090": Card("cuda", 86, 82, 99 * 1024),
    "rtx4090": Card("cuda", 89, 128, 99 * 1024),
    "h100": Card("cuda", 90, 132, 227 * 1024),
    "b200": Card("cuda", 100, 148, 227 * 1024),
    "rtx5090": Card("cuda", 120, 170, 99 * 1024),
    "mi300x": Card("hip", "gfx942", 304, 64 * 1024),
}


class Launch(NamedTuple):
    metadata: Any  # Triton's: name, hash, shared, num_warps and so on
    binary: bytes
    grid: tuple[int, int, int]
    arguments: dict[str, Any]


class StandIn:
    """Triton asks a driver and its `utils` for these things. This object is both."""

    def __init__(self, name: str, try_all: bool) -> None:
        self.card, self.index, self.try_all = CARDS[name], list(CARDS).index(name), try_all
        self.utils = self
        self.queries = 0
        self.on_launch: Callable[[Launch], None] | None = None

    def get_current_device(self) -> int:
        return self.index  # Triton keeps compiled kernels by device, so each card needs its own

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget(self.card.backend, self.card.arch, 32 if self.card.backend == "cuda" else 64)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int) -> dict[str, int]:
        self.queries += 1
        return {"multiprocessor_count": self.card.sm_count, "max_shared_mem": self.card.shared_bytes}

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        return self, binary, 0, 0, 1024  # a module, and a "function" that comes back at each launch

    def unload_module(self, module: Any) -> None:
        pass

    def let_go(self) -> None:
        """A compiled kernel would later ask whichever driver is active to unload its module."""
        for kernel in gc.get_objects():
            if type(kernel) is triton.compiler.CompiledKernel and getattr(kernel, "module", None) is self:
                kernel.module = kernel._run = None

    def get_benchmarker(self) -> Callable[..., list[float]]:
        def same_time(launch: Callable[[], Any], quantiles: tuple[float, ...], **_: Any) -> list[float]:
            if self.try_all:
                try:
                    launch()
                except triton.runtime.OutOfResources as error:  # the tuner would pass over it in silence
                    raise RuntimeError(f"a candidate does not fit: {error}") from error
            return [1.0 for _ in quantiles]

        return same_time

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        names = source.fn.arg_names

        def launch(x: int, y: int, z: int, stream: int, binary: bytes, *rest: Any) -> None:
            if self.on_launch is None:
                return
            if x >= 2**31 or y >= 2**16 or z >= 2**16:
                raise RuntimeError(f"{metadata.name} has the grid {(x, y, z)}, which no GPU launches")
            # Two kinds of metadata and two hooks come before the kernel's own arguments.
            arguments = dict(zip(names, rest[4:], strict=True))
            self.on_launch(Launch(metadata, binary, (x, y, z), arguments))

        return launch


@contextlib.contextmanager
def stand_in(name: str, *, try_all: bool = False) -> Iterator[StandIn]:
    """Inside, the ops take the GPU's path on CPU tensors, and their kernels compute nothing.

    Tuning candidates tie, so the first is kept. With `try_all` the rest are launched too, whatever was chosen before.
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError("kernels cannot be compiled under TRITON_INTERPRET; unset it")
    driver = StandIn(name, try_all)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, GPT1_BACKEND="triton"))
        stack.enter_context(mock.patch.dict(choices.chosen, clear=True))
        stack.enter_context(mock.patch.dict(choices.plans, clear=True))
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(tuning, "_majority", lambda _, candidates, __: candidates))  # no results
        if driver.card.backend == "cuda":
            stack.enter_context(mock.patch.object(backend, "_capability", lambda _: divmod(driver.card.arch, 10)))
        stack.callback(driver.let_go)
        stack.callback(devices.hardware.cache_clear)
        devices.hardware.cache_clear()
        if try_all:
            forgetful = mock.Mock(**{"get_file.return_value": None})
            stack.enter_context(mock.patch.object(tuning, "get_cache_manager", lambda _: forgetful))
        yield driver
