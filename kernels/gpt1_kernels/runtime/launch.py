"""Launches a Triton kernel with little host time: once seen, a call is one dictionary lookup from the driver."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from gpt1_kernels.runtime import devices, tuning
from gpt1_kernels.runtime.backend import interpreting
from gpt1_kernels.runtime.choices import Config, plans
from gpt1_kernels.runtime.compiling import is_fake

Grid = Callable[[Any], tuple[int, ...]]
Candidates = Callable[[Any], Mapping[str, Sequence[Config]]]
Repeat = Callable[[tuple[Any, ...]], None]

TUNE_FROM = 1 << 23  # elements; a smaller launch would time latency, and its winner would be kept for all sizes
_MAX_PLANS = 8192
_OPTIONS = {"enable_fp_fusion": True}  # multiply-adds; Triton 3.9 warns that the default will change
_SCALARS = {int, float, bool, str, type(None)}


class Kernel:
    """A jitted function, called with every argument but its tuned constants, which come last, and with no grid.

    `grid` and `candidates` get the arguments as attributes of one object; `grid` gets the tuned constants too. They
    may read scalars and dtypes but no shapes, for their answers are kept. `candidates` gives a list, best guess
    first, for each GPU family that has its own, and for "other". `in_place` names the arguments that are both read
    and written. The first argument is a tensor, and decides the device.
    """

    def __init__(self, function: Any, grid: Grid, candidates: Candidates, in_place: Sequence[str]) -> None:
        self.function, self.grid, self.candidates, self.in_place = function, grid, candidates, in_place
        self.name = function.fn.__name__

    @property
    def source(self) -> str:
        """Changes whenever the code does."""
        return "" if interpreting() else self.function.cache_key

    def __call__(self, *args: Any) -> None:
        first = args[0]
        if is_fake(first):
            return
        device = first.get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):  # Triton launches on the current GPU, whichever one holds the tensors
                self(*args)
            return
        key = (self, device, _signature(args))
        if repeat := plans.get(key):
            repeat(args)
            return
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        plans[key] = self._first_launch(args, first)

    def _first_launch(self, args: tuple[Any, ...], first: Tensor) -> Repeat | None:
        """Launch through Triton's own dispatch, which compiles. Returns the way to repeat it, if there is one."""
        hardware = devices.hardware(first.device)
        named = dict(zip(self.function.arg_names, args, strict=False))
        config = self._choose(named, first, hardware)
        grid = self._grid(named, config)
        if 0 in grid:
            return None
        compiled = self.function[grid](*args, **config, **_OPTIONS)
        if interpreting() or hardware.family == "amd":  # AMD's compiler also specialises on the size of a tensor
            return None
        return _repeat(compiled, grid, [config[name] for name in self.function.arg_names[len(args) :]])

    def _grid(self, named: dict[str, Any], config: Config) -> tuple[int, ...]:
        return (*self.grid(SimpleNamespace(**named, **config)), 1, 1)[:3]

    def _choose(self, named: dict[str, Any], first: Tensor, hardware: devices.Hardware) -> Config:
        table = self.candidates(SimpleNamespace(**named))
        candidates = table.get(hardware.family) or table["other"]
        if len(candidates) == 1 or interpreting() or first.numel() < TUNE_FROM:
            return candidates[0]

        def prepare() -> tuning.Launch:
            scratch = [value.clone() if name in self.in_place else value for name, value in named.items()]
            return lambda config: self.function[self._grid(named, config)](*scratch, **config, **_OPTIONS)

        # Dtypes and constants make a variant. Lengths do not, so a new length is never tuned again.
        traits = [
            f"{name}={value.dtype if isinstance(value, Tensor) else value}".replace("torch.", "")
            for name, value in named.items()
            if isinstance(value, Tensor) or name.isupper()
        ]
        variant = " ".join([hardware.name, self.name, *traits])
        return tuning.choose(variant, self.source, candidates, None if tuning.is_capturing(first) else prepare)


def kernel(*, grid: Grid, candidates: Candidates, in_place: Sequence[str] = ()) -> Callable[[Any], Kernel]:
    return lambda function: Kernel(function, grid, candidates, in_place)


def _repeat(compiled: Any, grid: tuple[int, ...], constants: list[int]) -> Repeat:
    """Straight to the driver's launcher, as Inductor goes. Triton's own wrapper runs only if a profiler hooks it."""
    driver, settings = triton.runtime.driver.active, triton.knobs.runtime
    current_stream, device = driver.get_current_stream, driver.get_current_device()
    run, unhooked = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)

    def repeat(args: tuple[Any, ...]) -> None:
        if getattr(settings.launch_enter_hook, "calls", settings.launch_enter_hook):
            compiled[grid](*args, *constants)
        else:
            run(*grid, current_stream(device), *unhooked, *args, *constants)

    return repeat


def _signature(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """All that Triton specialises on, and more: a tensor's dtype and alignment, and a scalar's exact value."""
    return tuple(
        [
            arg
            if (kind := type(arg)) in _SCALARS
            else _COMPOUND[kind](arg)
            if kind in _COMPOUND
            else (arg.dtype, arg.data_ptr() & 15)
            for arg in args
        ]
    )


_COMPOUND: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    tuple: _signature,
    TensorDescriptor: lambda arg: (arg.base.dtype, *arg.block_shape),
}
