"""Dropout in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def dropout(x: Tensor, p: float, mask: Tensor | None = None) -> Tensor:
    """`mask` replaces the random draw: it holds each element's factor, 0 or 1 ÷ the keep probability."""
    return F.dropout(x, p) if mask is None else (x * mask).to(x.dtype)
