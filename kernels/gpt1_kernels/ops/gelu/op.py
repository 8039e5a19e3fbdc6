"""Bias + GELU: checks, backend choice and autograd."""

from typing import Any

import torch
from torch import Tensor

from gpt1_kernels.ops.gelu import reference
from gpt1_kernels.runtime.autograd import first_order, refuse_func_transforms, unaliased
from gpt1_kernels.runtime.backend import unsupported_dtype, use_triton
from gpt1_kernels.runtime.checks import check_choice, check_device, check_floats, check_shape


def bias_gelu(x: Tensor, bias: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """GELU(x + bias) in the dtype of `x`, [..., D]. `approximate="none"` is the exact x Phi(x)."""
    check_choice("approximate", approximate, ("tanh", "none"))
    check_floats(x=x, bias=bias)
    check_shape("bias", bias, x.shape[-1:])
    check_device(x.device, bias=bias)
    unsupported = unsupported_dtype(x.dtype, x.dtype if bias is None else bias.dtype)
    if not use_triton("bias_gelu", x.device, unsupported) or not x.numel() or not x.ndim:
        return reference.bias_gelu(x, bias, approximate=approximate)
    refuse_func_transforms()
    return _BiasGelu.apply(*unaliased(x, bias), approximate == "none")


class _BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
        from gpt1_kernels.ops.gelu.kernel import bias_gelu_forward

        ctx.save_for_backward(x, bias)
        ctx.exact = exact
        return bias_gelu_forward(x=x, bias=bias, exact=exact)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from gpt1_kernels.ops.gelu.kernel import bias_gelu_backward

        x, bias = ctx.saved_tensors
        _, needs_bias, _ = ctx.needs_input_grad
        grads = bias_gelu_backward(grad=grad, x=x, bias=bias, exact=ctx.exact, sum_bias=needs_bias)
        return grads.x, grads.bias, None
