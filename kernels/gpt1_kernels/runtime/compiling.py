"""The switch between a direct call in eager mode and a custom op under `torch.compile`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor


def launcher(function: Callable[..., Sequence[Tensor | None]]) -> Callable[..., Any]:
    """Mark a function that launches kernels. It runs with autocast off, and returns new tensors or None.

    Dynamo cannot trace it, so it is also the op `torch.ops.gpt1.<name>`. That wrapper costs several launches' worth
    of host time, so eager calls go round it. The function is its own fake: on fake tensors launches are skipped.
    """

    def direct(*args: Any) -> Sequence[Tensor | None]:
        with torch._C._DisableAutocast():
            return function(*args)

    def as_op(*args: Any) -> list[Tensor]:
        # An op cannot return None, so an empty bool tensor stands for it.
        return [args[0].new_empty(0, dtype=torch.bool) if out is None else out for out in direct(*args)]

    as_op.__signature__ = inspect.signature(function).replace(return_annotation=list[Tensor])  # type: ignore[attr-defined]
    op = torch.library.custom_op(f"gpt1::{function.__name__}", as_op, mutates_args=())
    op.register_fake(as_op)

    @functools.wraps(function)
    def call(*args: Any) -> Sequence[Tensor | None]:
        if torch.compiler.is_compiling():
            return [None if out.dtype == torch.bool else out for out in op(*args)]
        return direct(*args)

    return call


def is_fake(tensor: Tensor) -> bool:
    return type(tensor) is FakeTensor or tensor.is_meta


def skip_absent_grads(ctx: Any) -> None:
    """Have autograd pass None, not a tensor of zeros, for an output that got no gradient. Dynamo cannot trace this."""
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)
