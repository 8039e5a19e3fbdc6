"""Bias + GELU in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def bias_gelu(x: Tensor, bias: Tensor | None = None, *, approximate: str = "tanh") -> Tensor:
    """`gpt1_kernels.bias_gelu`."""
    return F.gelu(x if bias is None else x + bias.to(x.dtype), approximate=approximate)
