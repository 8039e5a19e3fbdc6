"""Named records on the inside, flat lists of tensors at the border with autograd and `torch.compile`.

A record is a NamedTuple whose fields are tensors, plain constants, or other records. Its annotations say which.
"""

import functools
import operator
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from gpt1_kernels.runtime.private import below_autograd, no_autocast

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
Varying = Annotated[int, "may differ between the calls that share a plan"]
_SCHEMA_TYPES: dict[Any, str] = {
    int: "SymInt?",
    Varying: "SymInt?",
    float: "float?",
    bool: "bool?",
    str: "str?",
    torch.dtype: "ScalarType?",
    torch.dtype | None: "ScalarType?",
}


class Layout:
    """How one type of record is split into (tensors, constants), and joined again.

    Both are written out as one expression each, as `dataclasses` writes its methods: walking the fields at every call
    would add a tenth to a step's host time. For `Dropout(seed, site, keep_threshold)` they are

        split = lambda record: ([record[0]], [record[1], record[2]])
        join = lambda tensors, constants: Dropout(tensors[0], constants[0], constants[1])

    An inner record that may be None keeps its places either way. It needs a tensor that is never None, to tell by.
    """

    def __init__(self, record: Any) -> None:
        self._tensors: list[str] = []  # for each, the expression that reads it from a record
        self._constants: list[str] = []
        self._scope: dict[str, Any] = {}
        self.constant_types: list[str] = []
        self.varying: list[int] = []  # the places of the `Varying` constants
        joined = self._visit(record, path="record", absent=[])
        self.tensor_count = len(self._tensors)
        self.split = eval(f"lambda record: ([{', '.join(self._tensors)}], [{', '.join(self._constants)}])", self._scope)
        self.join = eval(f"lambda tensors, constants=(): {joined}", self._scope)
        fixed = [index for index in range(len(self._constants)) if index not in self.varying]
        self.fixed = operator.itemgetter(*fixed) if fixed else lambda _: ()  # picks the other constants

    def _visit(self, annotation: Any, path: str, absent: list[str]) -> str:
        """Note the leaves under `path`, and return the expression that rebuilds it. `absent` says when it is None."""
        read = f"None if {' or '.join(absent)} else {path}" if absent else path
        if annotation in (Tensor, Tensor | None):
            self._tensors.append(read)
            return f"tensors[{len(self._tensors) - 1}]"
        if annotation in _SCHEMA_TYPES:
            self.varying += [len(self._constants)] if annotation == Varying else []
            self._constants.append(read)
            self.constant_types.append(_SCHEMA_TYPES[annotation])
            return f"constants[{len(self._constants) - 1}]"
        record, *may_be_none = typing.get_args(annotation) or [annotation]
        absent = [*absent, f"{path} is None"] if may_be_none else absent
        hints = list(typing.get_type_hints(record, include_extras=True).values())
        fields = [self._visit(hint, f"{path}[{i}]", absent) for i, hint in enumerate(hints)]
        self._scope[name := f"{record.__name__}_{len(self._scope)}"] = record
        rebuilt = f"{name}({', '.join(fields)})"
        return f"(None if {fields[hints.index(Tensor)]} is None else {rebuilt})" if may_be_none else rebuilt


def launcher(function: Callable[_Arguments, _Result], op_name: str | None = None) -> Callable[_Arguments, _Result]:
    """Mark a function that launches kernels. It takes keywords, and returns a new tensor or a record of them.

    It runs below autocast and autograd. Dynamo cannot trace it, so it is also a custom op in `torch.ops.gpt1`,
    under `op_name` or its own name. That wrapper costs several launches' worth of host time, so eager calls go round
    it. The function is its own fake implementation: on fake tensors, launches are skipped.
    """
    hints = typing.get_type_hints(function)
    returned = hints.pop("return")
    names = tuple(hints)
    inputs = Layout(NamedTuple("Arguments", list(hints.items())))
    outputs = None if returned is Tensor else Layout(returned)

    def flat(tensors: Sequence[Tensor | None], *constants: Any) -> Any:
        with no_autocast():
            result = function(**inputs.join(tensors, constants)._asdict())  # type: ignore[call-arg]
        return result if outputs is None else tuple(outputs.split(result)[0])

    takes = ["Tensor?[] tensors", *(f"{kind} constant_{i}" for i, kind in enumerate(inputs.constant_types))]
    gives = ["Tensor"] if outputs is None else ["Tensor?"] * outputs.tensor_count
    schema = f"({', '.join(takes)}) -> ({', '.join(gives)})"
    op = torch.library.custom_op(f"gpt1::{op_name or function.__name__}", flat, mutates_args=(), schema=schema)
    op.register_fake(flat)

    @functools.wraps(function)
    def call(**arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            tensors, constants = inputs.split([arguments[name] for name in names])
            result = op(tensors, *constants)
            return result if outputs is None else outputs.join(result)
        with no_autocast(), below_autograd():
            return function(**arguments)  # type: ignore[call-arg]

    return call  # type: ignore[return-value]
