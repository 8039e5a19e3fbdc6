"""Bias + dropout + residual + LayerNorm in plain PyTorch."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.common.dropout import dropout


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
    dropout_mask: Tensor | None = None,
) -> Any:
    """`gpt1_kernels.residual_layer_norm`. `dropout_mask` replaces the random draw."""
    dtype = x.dtype if residual is None else residual.dtype
    total = dropout(x if x_bias is None else x + x_bias.to(x.dtype), dropout_p, dropout_mask)
    if residual is not None:
        total = residual + total
    bias = None if bias is None else bias.to(total.dtype)
    out = F.layer_norm(total, weight.shape, weight.to(total.dtype), bias, eps).to(dtype)
    return (out, total.to(dtype)) if return_sum else out
