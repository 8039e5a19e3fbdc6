"""The host's side of dropout: the rate as the kernels take it, and the seed."""

from typing import NamedTuple

import torch
from torch import Tensor

KEEP_ALL = 1 << 16


class Dropout(NamedTuple):
    seed: Tensor | None  # None keeps everything
    site: int  # tells apart the masks of one seed
    keep: int


def keep_rate(p: float) -> int:
    """The keep probability in 65,536ths. Kept values are scaled by this rounded figure, so the mean is exact."""
    return round((1 - p) * KEEP_ALL)


def draw_seed(device: torch.device, *keeps: int) -> Tensor | None:
    """One draw from PyTorch's generator, left on the device, so that a CUDA graph draws anew on each replay."""
    return torch.randint(2**63 - 1, (1,), device=device) if min(keeps) < KEEP_ALL else None
