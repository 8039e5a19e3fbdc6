"""`Packing` for the fused blocks: one launch finds every token's place, and one more moves them, in either direction.

PyTorch's ops take some thirty launches for the same, just after the host sync has left the GPU with nothing queued.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.block.packing import Packing
from gpt1_kernels.common.dropout import KEEP_ALL, Dropout
from gpt1_kernels.ops.attention.spans import make_spans
from gpt1_kernels.ops.embedding.kernel import Output, embedding_forward
from gpt1_kernels.runtime.autograd import first_order, skip_absent_grads
from gpt1_kernels.runtime.launch import kernel


@triton.jit
def _before(kept_so_far: tl.tensor, position: tl.tensor, live: tl.tensor, spare: tl.tensor) -> tl.tuple:
    """Of the positions before this one: how many are kept, and how many computed, which `spare` of the others are."""
    kept = tl.load(kept_so_far + position - 1, live & (position > 0), other=0)
    return kept, kept + tl.minimum(position - kept, spare)


@kernel(grid=lambda a: (triton.cdiv(a.positions, a.BLOCK),), candidates=lambda _: {"other": [{"BLOCK": 256}]})
@triton.jit(do_not_specialize=["positions", "length", "span_stride", "size"])
def find_places_kernel(
    kept_so_far: tl.tensor,
    key_mask: tl.tensor,
    padded_spans: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    span_stride: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes BLOCK of the padded positions. The running count of kept ones gives each its place in the row.

    Nothing points past `size`, since the assertion against a broken `max_tokens` may fire after this launch.
    """
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = position < positions
    spare = tl.maximum(size - tl.load(kept_so_far + positions - 1), 0)
    kept, place = _before(kept_so_far, position, live, spare)
    next_kept, next_place = _before(kept_so_far, position + 1, live, spare)
    is_computed = live & (next_place > place) & (place < size)
    is_kept = is_computed & (next_kept > kept)
    tl.store(rows + place, tl.where(is_kept, position, -1), is_computed)
    tl.store(places + position, tl.where(is_kept, place, -1), live)

    batch = position // length
    start, end = batch * length, (batch + 1) * length  # of its document
    if padded_spans is not None:
        span = padded_spans + 2 * batch * span_stride + position % length
        start, end = start + tl.load(span, live, other=0), start + tl.load(span + span_stride, live, other=0)
    reach = tl.minimum(_before(kept_so_far, end, live, spare)[1], size)
    is_key = tl.load(key_mask + position, live, other=0) != 0
    tl.store(spans + place, _before(kept_so_far, start, live, spare)[1], is_computed)
    tl.store(spans + size + place, tl.where(is_key, reach, -reach), is_computed)


@dataclass(kw_only=True)
class Gathered(Packing):
    """Its indices are -1 where `_take` should give zeros."""

    rows: Tensor  # -1 at the padding that only fills the row up
    places: Tensor  # [B, T]: where each kept position lies in the row
    packed_spans: Tensor

    def input_with_copy(self, x: Tensor, copy_dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
        return _Move.apply(x, self.rows[None], self.places, copy_dtype)

    def output(self, x: Tensor) -> Tensor:
        return _Move.apply(x, self.places, self.rows[None], None)[0]

    def spans(self) -> Tensor:
        return self.packed_spans


def select(whole: Packing, kept_so_far: Tensor, size: int) -> Gathered:
    """The positions that `packing.select` picks. `size` is a whole number of attention's tiles."""
    key_mask, kept = whole.key_mask, whole.kept
    assert key_mask is not None and kept is not None
    padded_spans = make_spans(None, whole.document_ids)
    rows, places = kept_so_far.new_empty(size), kept_so_far.new_empty(kept.shape)
    spans = kept.new_empty(1, 2, size, dtype=torch.int32)
    find_places_kernel(
        kept_so_far=kept_so_far,
        key_mask=key_mask.bool().contiguous(),
        padded_spans=padded_spans,
        rows=rows,
        places=places,
        spans=spans,
        positions=kept.numel(),
        length=kept.shape[1],
        span_stride=0 if padded_spans is None else padded_spans.shape[2],
        size=size,
    )
    return Gathered(key_mask, whole.document_ids, kept, rows=rows, places=places, packed_spans=spans)


class _Move(torch.autograd.Function):
    """No token is taken twice, so the gradient is a gather too, by the `inverse` index, and needs no atomic."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, copy_dtype: torch.dtype | None) -> Any:
        ctx.save_for_backward(inverse)
        ctx.dtype = x.dtype
        skip_absent_grads(ctx)
        return tuple(_take(x, index, x.dtype, copy_dtype))

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, grad_copy: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad_copy is not None:
            grad = grad_copy if grad is None else grad + grad_copy
        (inverse,) = ctx.saved_tensors
        return None if grad is None else _take(grad, inverse, ctx.dtype).out, None, None, None


def _take(x: Tensor, index: Tensor, dtype: torch.dtype, copy_dtype: torch.dtype | None = None) -> Output:
    """The embedding's look-up, with the tokens of `x` as its one table. It gives zeros for an id outside that."""
    unused: dict[str, Any] = dict.fromkeys(("positions", "token_types", "position_ids", "type_ids"))
    table, keep_all = x.flatten(0, 1), Dropout(None, 0, KEEP_ALL)
    return embedding_forward(tokens=table, ids=index, dropout=keep_all, dtype=dtype, copy_dtype=copy_dtype, **unused)
