"""Finishes the column sums that other kernels leave as one fp32 row a program."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.runtime.launch import kernel


def _candidates(_: Any) -> dict[str, Any]:
    return {"interpreter": [{"ROWS": 16, "COLUMNS": 1024}], "other": [{"ROWS": 64, "COLUMNS": 32}]}


@kernel(grid=lambda a: (triton.cdiv(max(a.widths), a.COLUMNS), len(a.widths)), candidates=_candidates)
@triton.jit
def finish_sums_kernel(
    partials: tl.tuple, totals: tl.tuple, sizes: tl.tuple, widths: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A program adds up COLUMNS columns of one buffer, in a fixed order. One launch serves a whole block's buffers."""
    first = tl.program_id(0) * COLUMNS
    column = first + tl.arange(0, COLUMNS)
    for i in tl.static_range(len(widths)):
        if (tl.program_id(1) == i) & (first < widths[i]):
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            offset = tl.arange(0, ROWS)[:, None] * widths[i] + column[None, :]
            for start in range(0, sizes[i], ROWS * widths[i]):
                inside = (offset < sizes[i] - start) & (column < widths[i])[None, :]
                total += tl.load(partials[i] + start + offset, inside, other=0.0)
            tl.store(totals[i] + column, tl.sum(total, 0), column < widths[i])


def finish_sums(partials: Sequence[Tensor | None], like: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The sum over the rows of each buffer, in the dtype of its `like`. None stays None."""
    totals = [
        None if partial is None or other is None else torch.empty_like(other, memory_format=torch.contiguous_format)
        for partial, other in zip(partials, like, strict=True)
    ]
    work = [
        # Sizes, not row counts: Triton specialises on the integers in a tuple, and row counts vary with the length.
        (partial, total, partial.numel(), total.numel())
        for partial, total in zip(partials, totals, strict=True)
        if partial is not None and total is not None
    ]
    if work:
        finish_sums_kernel(*zip(*work, strict=True))
    return totals
