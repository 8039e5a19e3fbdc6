"""Launches a Triton kernel with little host time: once seen, a call is one dictionary lookup from the driver."""

import functools
import operator
import subprocess
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from gpt1_kernels.runtime import devices, tuning
from gpt1_kernels.runtime.backend import interpreting, is_capturing
from gpt1_kernels.runtime.choices import Config, plans, remember_plan
from gpt1_kernels.runtime.planning import this_thread
from gpt1_kernels.runtime.private import direct_launcher, is_fake

Plan = Callable[[Sequence[Any]], None]  # repeats a launch, with new arguments of the same signature

KERNELS: dict[str, "Kernel"] = {}  # by name
TUNE_FROM = 1 << 23  # elements; a smaller launch would time latency, and its winner would be kept for all sizes
_OPTIONS = {"enable_fp_fusion": True}  # multiply-adds; Triton 3.9 warns that the default will change
_SCALARS = {int, float, bool, str, type(None)}


class Kernel:
    """A jitted function, called by keyword with every argument but its tuned constants, and with no grid.

    Its first argument is a tensor, and decides the device. Its tuned constants come last. `grid`, `candidates` and
    `in_place` get the arguments as attributes of one object. They may read scalars and dtypes but no shapes, for
    their answers are kept.

    grid            the launch grid; it gets the tuned constants too
    candidates      tuned constants and launch options, best guess first, for each GPU family and for "other"
    key             as in `triton.autotune`: the scalars that, with the tensors' dtypes, call for tuning again
    in_place        the names of the arguments that are both read and written
    writes          those that are only written, on which candidates must agree; a `*partial` is summed by rows first
    compute_bound   it runs on the tensor cores, so its traffic is counted apart
    """

    def __init__(
        self,
        function: Any,
        *,
        grid: Callable[[Any], tuple[int, ...]],
        candidates: Callable[[Any], Mapping[str, Sequence[Config]]],
        key: Sequence[str] = (),
        in_place: Callable[[Any], Sequence[str]] = lambda _: (),
        writes: Sequence[str] = (),
        compute_bound: bool = False,
    ) -> None:
        self.function, self.grid, self.candidates = function, grid, candidates
        self.key, self.in_place, self.writes, self.compute_bound = key, in_place, writes, compute_bound
        self.name = function.fn.__name__
        self._in_order: Callable[[dict[str, Any]], tuple[Any, ...]] | None = None
        KERNELS[self.name] = self

    @property
    def source(self) -> str:
        """Changes whenever the code does."""
        return "" if interpreting() else self.function.cache_key

    def __call__(self, **arguments: Any) -> None:
        if self._in_order is None:
            self._in_order = operator.itemgetter(*self.function.arg_names[: len(arguments)])
        args = self._in_order(arguments)
        if this_thread.recording is None:
            self._launch(args)
        else:
            this_thread.recording.launch(self._launch, args)

    def _launch(self, args: tuple[Any, ...]) -> Plan | None:
        """Returns the way to repeat it, if there is one."""
        first = args[0]
        if is_fake(first):
            return None
        device = first.get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):  # Triton launches on the current GPU, whichever one holds the tensors
                self._launch(args)
            return None
        signature = (self, device, _signature(args))
        if plan := plans.get(signature):
            plan(args)
            return plan
        try:
            plan = self._first_launch(args, first)
        except subprocess.CalledProcessError as error:  # Triton 3.6 builds a launcher in C for each kernel
            raise devices.cannot_start(error) from error
        remember_plan(signature, plan)
        return plan

    def _first_launch(self, args: tuple[Any, ...], first: Tensor) -> Plan | None:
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
        return direct_launcher(compiled, grid, [config[name] for name in self.function.arg_names[len(args) :]])

    def _grid(self, named: dict[str, Any], config: Config) -> tuple[int, ...]:
        return (*self.grid(SimpleNamespace(**named, **config)), 1, 1)[:3]

    def _choose(self, named: dict[str, Any], first: Tensor, hardware: devices.Hardware) -> Config:
        table = self.candidates(SimpleNamespace(**named))
        candidates = table.get(hardware.family) or table["other"]
        if len(candidates) == 1 or interpreting():
            return candidates[0]
        traits = [
            f"{name}={value.dtype if isinstance(value, Tensor) else value}".replace("torch.", "")
            for name, value in named.items()
            if isinstance(value, Tensor) or name in self.key
        ]
        variant = " ".join([hardware.name, self.name, *traits])
        if first.numel() < TUNE_FROM:
            return tuning.default(variant, self.source, candidates)
        in_place = self.in_place(SimpleNamespace(**named))

        def launch(scratch: dict[str, Tensor], config: Config) -> None:
            self.function[self._grid(named, config)](*(named | scratch).values(), **config, **_OPTIONS)

        def prepare() -> tuning.Launch:
            return functools.partial(launch, {name: named[name].clone() for name in in_place})

        def outputs(config: Config, random: bool) -> list[Tensor]:
            """Zeros show a store that is left out. Candidates share out partial sums differently."""
            inputs = _randomised(named, first.device) if random else named
            scratch = {name: _zeros_laid_out_as(named[name]) for name in self.writes if named[name] is not None}
            scratch |= {name: inputs[name].clone() for name in in_place}
            launch(inputs | scratch, config)
            return [x.sum(0) if name.endswith("partial") else x for name, x in scratch.items()]

        return tuning.choose(variant, self.source, candidates, None if is_capturing(first) else prepare, outputs)


def kernel(**settings: Any) -> Callable[[Any], Kernel]:
    """`Kernel` as a decorator, to go above `triton.jit`."""
    return lambda function: Kernel(function, **settings)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    """The kernels take no strides."""
    return None if tensor is None else tensor.contiguous()


def _zeros_laid_out_as(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride()).zero_()


def _randomised(arguments: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """With the same draws from [-1, 1) at every call, in place of each floating-point tensor, and laid out as it is."""
    generator, arguments = torch.Generator(device).manual_seed(0), arguments.copy()
    for name, x in arguments.items():
        if isinstance(x, Tensor) and x.is_floating_point():
            storage = x.new_empty(x.untyped_storage().nbytes() // x.itemsize).uniform_(-1, 1, generator=generator)
            arguments[name] = storage.as_strided(x.shape, x.stride(), x.storage_offset())
    return arguments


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
