"""LayerNorm on its own, as the custom ops that `torch.compile` sees."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.common.sums import finish_sums
from gpt1_kernels.ops.layer_norm.kernel import Output, backward, forward
from gpt1_kernels.runtime.launch import contiguous
from gpt1_kernels.runtime.records import launcher


class NormGrads(NamedTuple):
    x: Tensor | None  # None where it equals the residual's: a custom op's results may not share memory
    residual: Tensor
    vectors: Tensor | None  # those of x_bias, weight and bias, end to end


@launcher
def layer_norm_forward(
    *,
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout: Dropout,
    eps: float,
    return_sum: bool,
    save: bool,
) -> Output:
    dtype = x.dtype if residual is None else residual.dtype
    return forward(
        x=x.contiguous(),
        x_bias=contiguous(x_bias),
        residual=contiguous(residual),
        weight=weight.contiguous(),
        bias=contiguous(bias),
        dropout=dropout,
        eps=eps,
        out_dtype=dtype,
        sum_dtype=dtype if return_sum else None,
        save=save,
    )


@launcher
def layer_norm_backward(
    *,
    grad: Tensor,
    grad_sum: Tensor | None,
    x_hat: Tensor,
    rstd: Tensor,
    weight: Tensor,
    dropout: Dropout,
    x_dtype: torch.dtype,
    sum_vectors: bool,
) -> NormGrads:
    grad_x, grad_residual, partial = backward(
        grad=grad.contiguous(),
        grad_sum=contiguous(grad_sum),
        x_hat=x_hat,
        rstd=rstd,
        weight=weight.contiguous(),
        dropout=dropout,
        x_dtype=x_dtype,
        residual_dtype=grad.dtype,
        sum_vectors=sum_vectors,
    )
    return NormGrads(None if grad_x is grad_residual else grad_x, grad_residual, finish_sums((partial,), weight.dtype))
