"""Token + position embedding + dropout, and its gradient with no atomics.

Backward sorts the lookups by the table row that they read, so each row's are one run, summed in a fixed order. A common
token's run is thousands long: one kernel first sums each aligned segment that lies within a run, and a second adds
those sums to the entries left over at the two ends.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.common.dropout_bits import drop, dropout_scale, row_bits
from gpt1_kernels.common.row_dropout import apply_keep_mask
from gpt1_kernels.common.rows import load_rows, piece_width, row_candidates, store_piece
from gpt1_kernels.runtime.launch import contiguous, kernel
from gpt1_kernels.runtime.records import launcher

SEGMENT = tl.constexpr(32)


@triton.jit
def _look_up(
    table: tl.tensor,
    limit: tl.tensor,
    ids: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tuple:
    """A bad id is reported by an assertion that may fire after this launch. Here it must not become an address."""
    index = tl.load(ids + row, live, other=-1)
    return load_rows(table, index, (index >= 0) & (index < limit), WIDTH, PIECE)


@kernel(grid=lambda a: (triton.cdiv(a.rows, a.ROWS),), candidates=row_candidates)
@triton.jit(do_not_specialize=["rows", "period", "vocab", "places"])
def embedding_forward_kernel(
    out: tl.tensor,
    out_copy: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    ids: tl.tensor,
    position_ids: tl.tensor,
    type_ids: tl.tensor,
    seed: tl.tensor,
    rows: tl.tensor,
    period: tl.tensor,
    vocab: tl.tensor,
    places: tl.tensor,
    KEEP_THRESHOLD: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program gathers and writes ROWS whole rows, and the same to `out_copy`, which has another dtype."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    token = _look_up(tokens, vocab, ids, row, live, WIDTH, PIECE)
    position = _look_up(positions, places, position_ids, row % period, live, WIDTH, PIECE)
    if type_ids is not None:
        token_type = _look_up(tokens, vocab, type_ids, row, live, WIDTH, PIECE)
    if seed is not None:
        keep_bits = row_bits(tl.load(seed), 0 * rows, row, KEEP_THRESHOLD, PIECE)
    for i in tl.static_range(len(token)):
        total = token[i] + position[i]
        if type_ids is not None:
            total += token_type[i]
        if seed is not None:
            total = drop(total, keep_bits, i, KEEP_THRESHOLD)
        store_piece(out, row, live, i, total, WIDTH)
        if out_copy is not None:
            store_piece(out_copy, row, live, i, total, WIDTH)


@triton.jit
def _sum_runs(
    source: tl.tensor, order: tl.tensor, start: tl.tensor, end: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """For each lane, the sum of the rows order[start:end] of `source`; without `order`, of the rows start:end."""
    total = tl.zeros((start.shape[0], column.shape[1]), tl.float32)
    for step in tl.range(tl.max(end - start), num_stages=3):
        live = start + step < end
        row = start + step if order is None else tl.load(order + start + step, live, other=0)
        inside = live[:, None] & (column < WIDTH)
        total += tl.load(source + row.to(tl.int64)[:, None] * WIDTH + column, inside, other=0.0).to(tl.float32)
    return total


def _sum_candidates(a: Any) -> dict[str, Any]:
    columns = triton.next_power_of_2(a.WIDTH)
    return {
        "interpreter": [{"RUNS": 512, "COLUMNS": min(columns, 1024)}],
        "other": [{"RUNS": 4, "COLUMNS": min(columns, 256)}],
    }


def _sum_grid(a: Any) -> tuple[int, int]:
    return triton.cdiv(a.count, a.RUNS), triton.cdiv(a.WIDTH, a.COLUMNS)


@kernel(grid=_sum_grid, candidates=_sum_candidates)
@triton.jit(do_not_specialize=["count"])
def embedding_segments_kernel(
    grad: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    segment_sums: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program sums RUNS segments over COLUMNS columns, skipping those that hold more than one key."""
    segment = tl.program_id(0) * RUNS + tl.arange(0, RUNS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, live = segment * SEGMENT, segment < count
    whole = tl.load(keys + start, live, other=0) == tl.load(keys + start + SEGMENT - 1, live, other=1)
    total = _sum_runs(grad, order, start, tl.where(whole, start + SEGMENT, start), column, WIDTH)
    tl.store(segment_sums + segment.to(tl.int64)[:, None] * WIDTH + column, total, whole[:, None] & (column < WIDTH))


@kernel(grid=_sum_grid, candidates=_sum_candidates)
@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["bounds"])
def embedding_table_kernel(
    grad: tl.tensor,
    order: tl.tensor,
    segment_sums: tl.tensor,
    bounds: tl.tensor,
    grad_table: tl.tensor,
    count: tl.tensor,
    KEEP_THRESHOLD: tl.constexpr,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program writes RUNS rows of a table's gradient over COLUMNS columns. Rows that nothing read get zeros."""
    row = tl.program_id(0) * RUNS + tl.arange(0, RUNS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < count
    start, end = tl.load(bounds + row, live, other=0), tl.load(bounds + row + 1, live, other=0)
    head_end = tl.minimum(tl.cdiv(start, SEGMENT) * SEGMENT, end)
    tail_start = tl.maximum(end // SEGMENT * SEGMENT, head_end)
    total = _sum_runs(grad, order, start, head_end, column, WIDTH)
    total += _sum_runs(segment_sums, None, head_end // SEGMENT, tail_start // SEGMENT, column, WIDTH)
    total += _sum_runs(grad, order, tail_start, end, column, WIDTH)
    total *= dropout_scale(KEEP_THRESHOLD)
    tl.store(grad_table + row.to(tl.int64)[:, None] * WIDTH + column, total, live[:, None] & (column < WIDTH))


class Output(NamedTuple):
    out: Tensor
    copy: Tensor | None


class Grads(NamedTuple):
    tokens: Tensor | None
    positions: Tensor | None


@launcher
def embedding_forward(
    *,
    tokens: Tensor,
    positions: Tensor,
    ids: Tensor,
    position_ids: Tensor,
    type_ids: Tensor | None,
    dropout: Dropout,
    copy_dtype: torch.dtype | None,
) -> Output:
    """The result, and a copy in `copy_dtype` if that is given. `position_ids` may be one row for all."""
    width = tokens.shape[1]
    out = tokens.new_empty(*ids.shape, width, dtype=torch.promote_types(tokens.dtype, positions.dtype))
    copy = None if copy_dtype is None else torch.empty_like(out, dtype=copy_dtype)
    embedding_forward_kernel(
        out=out,
        out_copy=copy,
        tokens=tokens.contiguous(),
        positions=positions.contiguous(),
        ids=ids.contiguous(),
        position_ids=position_ids.contiguous(),
        type_ids=contiguous(type_ids),
        seed=dropout.seed,
        rows=ids.numel(),
        period=position_ids.numel(),
        vocab=tokens.shape[0],
        places=positions.shape[0],
        KEEP_THRESHOLD=dropout.keep_threshold,
        WIDTH=width,
        PIECE=piece_width(width),
    )
    return Output(out, copy)


@launcher
def embedding_backward(
    *,
    grad: Tensor,
    ids: Tensor,
    position_ids: Tensor,
    type_ids: Tensor | None,
    dropout: Dropout,
    vocab: int,
    places: int,
    dtype: torch.dtype,
    needs_tokens: bool,
    needs_positions: bool,
) -> Grads:
    """The gradients of the two tables, which have `vocab` and `places` rows."""
    grad, rows, width = grad.contiguous(), ids.numel(), grad.shape[-1]
    threshold = dropout.keep_threshold
    if dropout.seed is not None:
        # Masked once, so that the sums have only loads in their loops. The scale waits for them, so nothing is rounded.
        grad = apply_keep_mask(grad, dropout)

    # One sort serves both tables: positions are numbered after the tokens. With 16-bit keys it takes half the passes.
    key_dtype = torch.int16 if vocab + places < 2**16 else torch.int32
    lowest = torch.iinfo(key_dtype).min
    lookups = [(ids, 0), (position_ids.expand_as(ids), vocab)] + ([] if type_ids is None else [(type_ids, 0)])
    keys = ids.new_empty(len(lookups), *ids.shape, dtype=key_dtype)
    for i, (its_ids, first_key) in enumerate(lookups):
        torch.add(its_ids, lowest + first_key, out=keys[i])
    keys, order = keys.flatten().sort(stable=True)
    order %= rows
    every_key = torch.arange(lowest, lowest + vocab + places + 1, dtype=key_dtype, device=keys.device)
    bounds = torch.searchsorted(keys, every_key, out_int32=True)
    segments = keys.shape[0] // SEGMENT.value
    segment_sums = grad.new_empty(segments + 1, width, dtype=torch.float32)  # never empty, so never a null pointer
    shared = {"grad": grad, "order": order, "segment_sums": segment_sums, "WIDTH": width}
    embedding_segments_kernel(keys=keys, count=segments, **shared)

    def table_grad(first_key: int, count: int) -> Tensor:
        table = grad.new_empty(count, width, dtype=dtype)
        embedding_table_kernel(
            bounds=bounds[first_key:], grad_table=table, count=count, KEEP_THRESHOLD=threshold, **shared
        )
        return table

    return Grads(table_grad(0, vocab) if needs_tokens else None, table_grad(vocab, places) if needs_positions else None)
