"""A LoRA adapter beside a projection: y += scale · dropout(x) aᵀ bᵀ. Without an adapter, each function does nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.common.dropout import KEEP_ALL, Dropout
from gpt1_kernels.common.matmul import mm_into
from gpt1_kernels.common.row_dropout import apply_keep_mask


class Adapter(NamedTuple):
    """`a`, [rank, in], and `b`, [out, rank], are in the compute dtype."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: Dropout
    grad_dtype: torch.dtype
    start: int  # its first column of the output: an adapter of K or V alone has a third of the packed one

    def alpha(self) -> float:
        """Dropout's own scale rides here, so that masking rounds nothing."""
        return self.scale * KEEP_ALL / max(self.dropout.keep_threshold, 1)

    def columns(self, out: Tensor) -> Tensor:
        return out if out.shape[1] == self.b.shape[0] else out.narrow(1, self.start, self.b.shape[0])


class Saved(NamedTuple):
    masked: Tensor | None  # the input with its dropped values zeroed; None without dropout
    low_rank: Tensor


class AdapterGrads(NamedTuple):
    a: Tensor
    b: Tensor


def forward(adapter: Adapter | None, x: Tensor, *, add_to: Tensor) -> Saved | None:
    if adapter is None:
        return None
    masked = None if adapter.dropout.seed is None else apply_keep_mask(x, adapter.dropout)
    low_rank = torch.mm(x if masked is None else masked, adapter.a.t())
    adapter.columns(add_to).addmm_(low_rank, adapter.b.t(), alpha=adapter.alpha())
    return Saved(masked, low_rank)


def reads_input(adapter: Adapter | None) -> bool:
    """Whether `backward` needs it. With dropout it has a masked copy."""
    return adapter is not None and adapter.dropout.seed is None


def backward(
    adapter: Adapter | None, grad: Tensor, x: Tensor | None, saved: Saved | None, *, add_to: Tensor | None
) -> AdapterGrads | None:
    """The input's gradient is added to `add_to`, if that is given."""
    if adapter is None or saved is None:
        return None
    inputs = x if saved.masked is None else saved.masked
    assert inputs is not None
    a, b, grad, alpha = adapter.a, adapter.b, adapter.columns(grad), adapter.alpha()
    grad_low_rank = torch.mm(grad, b)
    grads = AdapterGrads(torch.empty_like(a, dtype=adapter.grad_dtype), torch.empty_like(b, dtype=adapter.grad_dtype))
    mm_into(grads.a, grad_low_rank.t(), inputs, alpha=alpha)
    mm_into(grads.b, grad.t(), saved.low_rank, alpha=alpha)
    if add_to is not None and adapter.dropout.seed is None:
        add_to.addmm_(grad_low_rank, a, alpha=alpha)
    elif add_to is not None:
        apply_keep_mask(torch.mm(grad_low_rank, a), adapter.dropout, scale=alpha, add_to=add_to)
    return grads
