"""Bias + dropout + residual + LayerNorm: checks, backend choice and autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.common import cpu_dropout
from gpt1_kernels.common.dropout import Dropout, draw_seed, keep_threshold
from gpt1_kernels.ops.layer_norm import reference
from gpt1_kernels.runtime.autograd import first_order, needs_grad, refuse_func_transforms, unaliased
from gpt1_kernels.runtime.backend import unsupported_dtype, unsupported_width, use_triton
from gpt1_kernels.runtime.checks import check_device, check_floats, check_fraction, check_shape


def residual_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    x_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    eps: float = 1e-5,
    return_sum: bool = False,
) -> Any:
    """`LayerNorm(residual + dropout(x + x_bias))` over the last axis, in the dtype of `residual`, or else of `x`.

    `residual` and both biases may be None. With `return_sum` it gives (that, the sum before the norm), as a pre-norm
    block needs.
    """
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
        dropout: dict[str, Any] = {"dropout_p": dropout_p, "dropout_mask": cpu_dropout.dropout_mask(x, dropout_p)}
        return reference.residual_layer_norm(
            x, residual, weight, bias, x_bias=x_bias, eps=eps, return_sum=return_sum, **dropout
        )
    refuse_func_transforms()
    options = _Options(keep_threshold(dropout_p), float(eps), return_sum, save=needs_grad(*tensors))
    seed = draw_seed(x.device, options.keep_threshold)
    return _LayerNorm.apply(*unaliased(x, residual, x_bias, weight, bias), seed, options)


class _Options(NamedTuple):
    keep_threshold: int
    eps: float
    return_sum: bool
    save: bool


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        x_bias: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        seed: Tensor | None,
        options: _Options,
    ) -> Any:
        from gpt1_kernels.ops.layer_norm.kernel import layer_norm_forward

        dtype = x.dtype if residual is None else residual.dtype
        output = layer_norm_forward(
            x=x,
            x_bias=x_bias,
            residual=residual,
            residual_weight=None,
            residual_bias=None,
            weight=weight,
            bias=bias,
            dropout=Dropout(seed, 0, options.keep_threshold),
            eps=options.eps,
            out_dtype=dtype,
            sum_dtype=dtype if options.return_sum else None,
            save=options.save,
        )
        ctx.save_for_backward(output.x_hat, output.rstd, weight, seed)
        ctx.keep_threshold, ctx.x_dtype = options.keep_threshold, x.dtype
        return (output.out, output.sum) if options.return_sum else output.out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor, grad_sum: Tensor | None = None) -> tuple[Tensor | None, ...]:
        from gpt1_kernels.ops.layer_norm.kernel import layer_norm_backward

        x_hat, rstd, weight, seed = ctx.saved_tensors
        _, needs_residual, *needs_vectors, _, _ = ctx.needs_input_grad
        grads = layer_norm_backward(
            grad=grad,
            grad_sum=grad_sum,
            x_hat=x_hat,
            rstd=rstd,
            weight=weight,
            dropout=Dropout(seed, 0, ctx.keep_threshold),
            x_dtype=ctx.x_dtype,
            sum_vectors=any(needs_vectors),
        )
        sums = (None,) * 3 if grads.vectors is None else grads.vectors.view(3, -1).unbind()
        vectors = [total if needed else None for total, needed in zip(sums, needs_vectors, strict=True)]
        grad_x = grads.residual if grads.x is None else grads.x
        return grad_x, grads.residual if needs_residual else None, *vectors, None, None
