"""Plans: a function's allocations, matmuls and launches, recorded once for a shape and repeated as straight-line code.

The sublayers are written to be read, as many small functions that pass named records. Running them takes the host
longer than a GPU needs for a small batch, and every call with the same shapes decides the same things again. So the
second such call is recorded, and later ones run what it did, which reads like Inductor's output:

    def plan(tensors, constants):
        t1 = allocate((4096, 3072), (3072, 1), torch.bfloat16)
        t2 = mm(tensors[0], tensors[9])
        launch((t2, tensors[10], t1, 4096, 3072, False))
        del t2
        ...

Unlike a CUDA graph, a plan holds no memory and no address, so it serves every layer and needs no care from its caller.
`GPT1_DISABLE=plans` runs every call as it is written.
"""

import dataclasses
import itertools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpt1_kernels.runtime.backend import is_enabled
from gpt1_kernels.runtime.choices import plans, remember_plan
from gpt1_kernels.runtime.private import (
    below_autograd,
    current_gpu,
    gpu_allocator,
    in_dispatch_mode,
    no_autocast,
    tensor_guard,
)
from gpt1_kernels.runtime.records import Layout

Flat = Callable[[Sequence[Tensor | None], Sequence[Any]], Any]  # a function of (tensors, constants)

_ALLOCATIONS = (Tensor.new_empty, torch.empty_like)
_CONVERSIONS = (Tensor.contiguous, Tensor.to)  # which do nothing if they return their argument
_MAX_ENTRIES = 16  # for one signature


class _Thread(threading.local):
    recording: "_Recording | None" = None


this_thread = _Thread()


def planned(layout: Layout) -> Callable[[Callable[[Any], Any]], Flat]:
    """Makes a function of one record into one of that record's (tensors, constants), which runs from a plan.

    It may return lists and tuples of tensors and constants. What it does must follow from the constants and from the
    tensors' shapes, strides and dtypes, as a function under `torch.compile` must. `Varying` integers are left out of
    that: it may only hand them on, to arguments that a kernel does not specialise on.
    """

    def decorate(function: Callable[[Any], Any]) -> Flat:
        def as_written(tensors: Sequence[Tensor | None], constants: Sequence[Any]) -> Any:
            return function(layout.join(tensors, constants))

        def run(tensors: Sequence[Any], constants: Sequence[Any]) -> Any:
            if not _may_plan(tensors[0]):
                return as_written(tensors, constants)
            with no_autocast(), below_autograd():
                entry = _look_up(function, tensors, layout.fixed(constants))
                if entry.plan is not None:
                    return entry.plan(tensors, constants)
                if entry.has_run:
                    result, entry.plan = _Recording(tensors, constants, layout.varying).run(as_written)
                else:  # a first call may compile and tune, which no plan should repeat
                    result, entry.has_run = as_written(tensors, constants), True
                return result

        return run

    return decorate


def _may_plan(tensor: Tensor) -> bool:
    """A plan allocates and launches on the current GPU, and knows nothing of what a subclass of Tensor would do."""
    if torch.compiler.is_compiling() or in_dispatch_mode() or not is_enabled("plans"):
        return False
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.get_device() == current_gpu() if tensor.is_cuda else tensor.is_cpu


class _Entry:
    """The plan for tensors like these. `fits` runs at every call, so its loops are all in C."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self.has_run = False
        self.plan: Flat | None = None
        ids = [id(tensor) for tensor in (None, *tensors)]
        first_places = [ids.index(identity) for identity in ids]  # 0 for None
        self._first_of_each = operator.itemgetter(*first_places)
        self._is_distinct = [place == first for place, first in enumerate(first_places)][1:]
        distinct: list[Any] = list(itertools.compress(tensors, self._is_distinct))
        self._guard, self._alignment = tensor_guard(distinct), _alignment(distinct)

    def fits(self, tensors: Sequence[Any]) -> bool:
        places = None, *tensors
        if not all(map(operator.is_, places, self._first_of_each(places))):  # the same ones are None, or are repeats
            return False
        distinct = list(itertools.compress(tensors, self._is_distinct))
        return self._guard(*distinct) and _alignment(distinct) == self._alignment


def _alignment(tensors: list[Tensor]) -> list[int] | None:
    """Triton specialises on a pointer being a multiple of 16. Nearly always they all are, which gives None."""
    addresses = list(map(Tensor.data_ptr, tensors))
    return None if math.gcd(16, *addresses) == 16 else [address % 16 for address in addresses]


def _look_up(function: Any, tensors: Sequence[Any], constants: Any) -> _Entry:
    first = tensors[0]
    precision = torch.backends.cuda.matmul.fp32_precision if first.dtype == torch.float32 else None
    signature = function, first.shape, constants, precision
    entries = plans.get(signature, ())
    for entry in entries:
        if entry.fits(tensors):
            return entry
    entry = _Entry(tensors)
    remember_plan(signature, (entry, *entries[: _MAX_ENTRIES - 1]))
    return entry


class _Variable(int):
    """A `Varying` integer during a recording, which remembers its place among the constants."""

    index: int


class _Recording(TorchFunctionMode):
    """Writes a line of Python for each call that makes or changes a tensor."""

    def __init__(self, tensors: Sequence[Tensor | None], constants: Sequence[Any], varying: Sequence[int]) -> None:
        super().__init__()
        self.tensors, self.constants = tensors, list(constants)
        for index in varying:
            if constants[index] is not None:
                self.constants[index] = variable = _Variable(constants[index])
                variable.index = index
        self.names = {id(tensor): f"tensors[{i}]" for i, tensor in enumerate(self.tensors)}
        self.scope: dict[str, Any] = {}
        self.lines: list[str] = []
        self.last_use: dict[str, int] = {}  # of each tensor that the plan makes, as a line's index
        self.is_launching = False

    def run(self, function: Flat) -> tuple[Any, Flat]:
        """The function's result, and its plan."""
        this_thread.recording = self
        try:
            with self:
                result = function(self.tensors, self.constants)
        finally:
            this_thread.recording = None
        returned = f"return {self._expression(result)}"
        for name, index in self.last_use.items():
            if index < len(self.lines):
                self.lines[index] += f"; del {name}"
        exec("\n    ".join(["def plan(tensors, constants):", *self.lines, returned]), self.scope)
        return _plain(result), self.scope["plan"]

    def launch(self, launch: Callable[[tuple[Any, ...]], Callable[..., None] | None], args: tuple[Any, ...]) -> None:
        """`launch` launches a kernel, and returns the way to repeat that, if it knows one."""
        self.is_launching = True  # the interpreter calls PyTorch too
        repeat = launch(_plain(args)) or launch
        self.is_launching = False
        self.lines.append(self._call(repeat, [args], {}))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        made = [] if result is None else list(result) if type(result) in (tuple, list) else [result]
        is_a_question = not all(isinstance(item, Tensor) for item in made)  # as `shape` is; the signature answers it
        if self.is_launching or is_a_question or (func in _CONVERSIONS and result is args[0]):
            return result
        if func in _ALLOCATIONS and result.is_cuda:
            call = self._call(gpu_allocator(), [tuple(result.shape), result.stride(), result.dtype], {})
        else:
            call = self._call(func, args, kwargs)
        targets = ", ".join(map(self._name, made))
        targets = targets if isinstance(result, Tensor) else f"[{targets}]"
        self.lines.append(f"{targets} = {call}" if made else call)
        return result

    def _name(self, tensor: Tensor) -> str:
        name = self.names[id(tensor)] = f"t{len(self.last_use)}"
        self.last_use[name] = len(self.lines)
        return name

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        keywords = (f"{name}={self._expression(value)}" for name, value in kwargs.items())
        return f"{self._expression(function)}({', '.join([*map(self._expression, args), *keywords])})"

    def _expression(self, value: Any) -> str:
        if isinstance(value, Tensor):
            name = self.names[id(value)]
            if name in self.last_use:
                self.last_use[name] = len(self.lines)
            return name
        if type(value) is _Variable:
            return f"constants[{value.index}]"
        if type(value) in (tuple, list):
            items = "".join(f"{self._expression(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if value is None or type(value) in (int, bool, str):
            return repr(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):  # a tensor descriptor
            return self._call(type(value), [], vars(value))
        self.scope[name := f"c{len(self.scope)}"] = value
        return name


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return int(value) if type(value) is _Variable else value
