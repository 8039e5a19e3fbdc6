"""Dropout on a CPU. PyTorch's spends a whole random number on each value, and is a tenth of a training step."""

import torch
from torch import Tensor

from gpt1_kernels.common.dropout import KEEP_ALL, keep_threshold
from gpt1_kernels.runtime.private import in_func_transform, is_fake


def is_eager_cpu(x: Tensor) -> bool:
    """Whether values can be read for free, and nothing traces or transforms the ops on them."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return x.is_cpu and not (is_traced or in_func_transform() or is_fake(x))


def applies(x: Tensor, p: float) -> bool:
    """A compiler and `vmap` have rules of their own for `F.dropout`, so under them it stays."""
    return 0 < keep_threshold(p) < KEEP_ALL and is_eager_cpu(x)


def keep_mask(shape: torch.Size, p: float) -> Tensor:
    """One 64-bit draw decides four values. The rate is rounded to 16 bits, as in the kernels."""
    count = shape.numel()
    words = torch.empty(-(-count // 4), dtype=torch.int64, device="cpu").random_(-(2**63), None)
    return words.view(torch.int16)[:count].view(shape) < keep_threshold(p) - KEEP_ALL // 2


def dropout_scale(p: float) -> float:
    return KEEP_ALL / keep_threshold(p)


def dropout_mask(x: Tensor, p: float) -> Tensor | None:
    """For a reference's `dropout_mask`. None leaves the draw to PyTorch."""
    if not applies(x, p):
        return None
    return keep_mask(x.shape, p).to(torch.promote_types(x.dtype, torch.float32)).mul_(dropout_scale(p))
