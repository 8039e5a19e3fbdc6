"""Bias + dropout + residual + LayerNorm: checks, backend choice and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gpt1_kernels.dropout.seed import draw_seed, keep_rate
from gpt1_kernels.layer_norm import reference
from gpt1_kernels.runtime.backend import needs_grad, unsupported_dtype, unsupported_width, use_triton
from gpt1_kernels.runtime.checks import check_device, check_floats, check_fraction, check_shape


def residual_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    x_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    eps: float = 1e-5,
) -> Tensor:
    """LayerNorm(residual + dropout(x + x_bias)) over the last axis, in the dtype of `residual`."""
    if not x.ndim:
        raise ValueError("x has shape []; it must be [..., width]")
    vectors = {"weight": weight, "bias": bias, "x_bias": x_bias}
    check_floats(x=x, residual=residual, **vectors)
    check_device(x.device, residual=residual, **vectors)
    check_shape("residual", residual, x.shape)
    for name, vector in vectors.items():
        check_shape(name, vector, x.shape[-1:])
    check_fraction("dropout_p", dropout_p)

    tensors = [tensor for tensor in (x, residual, weight, bias, x_bias) if tensor is not None]
    unsupported = unsupported_dtype(*[tensor.dtype for tensor in tensors]) or unsupported_width(x.shape[-1])
    if not use_triton("layer_norm", x.device, unsupported) or not x.numel():
        return reference.residual_layer_norm(x, residual, weight, bias, x_bias=x_bias, dropout_p=dropout_p, eps=eps)
    keep = keep_rate(dropout_p)
    seed = draw_seed(x.device, keep)
    return _LayerNorm.apply(x, residual, x_bias, weight, bias, seed, keep, float(eps), needs_grad(*tensors))


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        from gpt1_kernels.layer_norm.kernel import layer_norm_forward

        x, _, _, weight, _, seed, ctx.keep, _, _ = args
        out, normalised, inverse_std = layer_norm_forward(*args)
        ctx.save_for_backward(normalised, inverse_std, weight, seed)
        ctx.x_dtype = x.dtype
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from gpt1_kernels.layer_norm.kernel import layer_norm_backward

        needed = ctx.needs_input_grad[2:5]
        grad_x, grad_residual, sums = layer_norm_backward(grad, *ctx.saved_tensors, ctx.keep, ctx.x_dtype, any(needed))
        vectors = [sums.view(3, -1)[i] if need else None for i, need in enumerate(needed)]
        return grad_residual if grad_x is None else grad_x, grad_residual, *vectors, None, None, None, None
