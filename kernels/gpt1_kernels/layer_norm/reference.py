"""Bias + dropout + residual + LayerNorm in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.dropout.reference import dropout


def residual_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    x_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    eps: float = 1e-5,
    dropout_mask: Tensor | None = None,
) -> Tensor:
    total = residual + dropout(x if x_bias is None else x + x_bias.to(x.dtype), dropout_p, dropout_mask)
    return F.layer_norm(total, weight.shape, weight.to(total.dtype), bias.to(total.dtype), eps).to(residual.dtype)
