"""What follows each sublayer: its bias, dropout, the residual and a LayerNorm, in one kernel.

Post-norm and pre-norm blocks differ only in what goes on as the next residual: the norm's output, or the sum before it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.ops.layer_norm import kernel as layer_norm


class AddNorm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    dropout: Dropout  # on the branch
    eps: float
    pre_norm: bool


class Residual(NamedTuple):
    """The residual itself; or with `weight` and `bias`, the x_hat of the norm that made it, which is more exact."""

    rows: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None


class Saved(NamedTuple):
    x_hat: Tensor
    rstd: Tensor


class AddNormGrads(NamedTuple):
    """A post-norm residual is the sublayer's own input, so its gradient is `add_to`. A pre-norm one's is `sum`."""

    branch: Tensor
    add_to: Tensor | None
    sum: Tensor | None
    partial: Tensor | None  # partial sums for the sublayer's bias, the norm's weight and its bias, side by side


def forward(
    layer: AddNorm, branch: Tensor, *, branch_bias: Tensor | None, residual: Residual, out_dtype: torch.dtype
) -> tuple[Tensor, Residual, Saved]:
    out, total, x_hat, rstd = layer_norm.forward(
        x=branch,
        x_bias=branch_bias,
        residual=residual.rows,
        residual_weight=residual.weight,
        residual_bias=residual.bias,
        weight=layer.weight,
        bias=layer.bias,
        dropout=layer.dropout,
        eps=layer.eps,
        out_dtype=out_dtype,
        sum_dtype=residual.rows.dtype if layer.pre_norm else None,
    )
    assert x_hat is not None and rstd is not None
    return out, Residual(x_hat, layer.weight, layer.bias) if total is None else Residual(total), Saved(x_hat, rstd)


def backward(
    layer: AddNorm,
    grad: Tensor,
    *,
    grad_sum: Tensor | None,
    saved: Saved,
    branch_dtype: torch.dtype,
    residual_dtype: torch.dtype,
    sum_vectors: bool,
) -> AddNormGrads:
    """Without dropout, `branch` and `add_to` are one buffer: a sublayer reads the first, then adds to the second."""
    branch, residual, partial = layer_norm.backward(
        grad=grad,
        grad_sum=grad_sum,
        x_hat=saved.x_hat,
        rstd=saved.rstd,
        weight=layer.weight,
        dropout=layer.dropout,
        x_dtype=branch_dtype,
        residual_dtype=residual_dtype,
        sum_vectors=sum_vectors,
    )
    add_to, grad_sum = (None, residual) if layer.pre_norm else (residual, None)
    return AddNormGrads(branch, add_to, grad_sum, partial)
