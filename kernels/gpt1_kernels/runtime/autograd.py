"""What the ops' `torch.autograd.Function`s share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpt1_kernels.runtime.private import in_func_transform

_USE_THE_REFERENCE = "use gpt1.GPT(fused=False), or the ops in gpt1_kernels.reference"


def refuse_func_transforms() -> None:
    """PyTorch's own error would ask the user to edit our autograd function."""
    if in_func_transform():
        raise RuntimeError(f"the fused ops do not run under torch.func; {_USE_THE_REFERENCE}")


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse `create_graph=True`, which is what turns grad mode on in a backward pass.

    `once_differentiable` objects only if the incoming gradient has a graph, and a loss's has none. It would return
    gradients with no graph, and a penalty on them would silently add nothing.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Tensor | None) -> Any:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise RuntimeError(f"the fused ops have no second derivative; for create_graph=True, {_USE_THE_REFERENCE}")
        return backward(ctx, *grads)

    return checked


def unaliased(*args: Any) -> Sequence[Any]:
    """For `apply`. Dynamo refuses a tensor that comes twice, as in `attention(x, x, x)`, so a repeat becomes a view."""
    if not torch.compiler.is_compiling():
        return args
    return [
        arg.view_as(arg) if isinstance(arg, Tensor) and any(arg is earlier for earlier in args[:index]) else arg
        for index, arg in enumerate(args)
    ]


def needs_grad(*tensors: Tensor | None) -> bool:
    """Asked before `apply`: inside it grad mode is off, and `needs_input_grad` takes no notice of `no_grad`."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def skip_absent_grads(ctx: Any) -> None:
    """Have autograd pass None, not a tensor of zeros, for an output that got no gradient. Dynamo cannot trace this."""
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)
