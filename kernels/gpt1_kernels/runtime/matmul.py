"""A product of 16-bit matrices that keeps its fp32 accumulator."""

import torch
from torch import Tensor

from gpt1_kernels.runtime.backend import notice
from gpt1_kernels.runtime.compiling import is_fake

_lacking: set[tuple[str, torch.dtype]] = set()  # where PyTorch has no `out_dtype`: the CPU, for one


def wide_mm(a: Tensor, b: Tensor, out: Tensor, *, add: bool = False) -> Tensor:
    """`out = a @ b`, or `out += a @ b`, where `out` may be fp32 though `a` and `b` are not."""
    if is_fake(out):
        return out
    if a.dtype != out.dtype and (out.device.type, a.dtype) not in _lacking:
        try:
            if add:
                return torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
            return torch.mm(a, b, out_dtype=out.dtype, out=out)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            _lacking.add((out.device.type, a.dtype))
            if out.is_cuda:
                notice(f"gpt1: weight gradients take slower fp32 matmuls, as out_dtype failed: {error}")
    a, b = a.to(out.dtype), b.to(out.dtype)
    return out.addmm_(a, b) if add else torch.mm(a, b, out=out)
