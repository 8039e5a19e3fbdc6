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
@triton.jit(do_not_specialize=["rows", "period", "vocab", "places", "types"])
def embedding_forward_kernel(
    out: tl.tensor,
    out_copy: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    token_types: tl.tensor,
    ids: tl.tensor,
    position_ids: tl.tensor,
    type_ids: tl.tensor,
    seed: tl.tensor,
    rows: tl.tensor,
    period: tl.tensor,
    vocab: tl.tensor,
    places: tl.tensor,
    types: tl.tensor,
    KEEP_THRESHOLD: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program gathers and writes ROWS whole rows, and the same to `out_copy`, which has another dtype."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    token = _look_up(tokens, vocab, ids, row, live, WIDTH, PIECE)
    if positions is not None:
        position = _look_up(positions, places, position_ids, row % period, live, WIDTH, PIECE)
    if type_ids is not None:
        token_type = _look_up(tokens if token_types is None else token_types, types, type_ids, row, live, WIDTH, PIECE)
    if seed is not None:
        keep_bits = row_bits(tl.load(seed), 0 * rows, row, KEEP_THRESHOLD, PIECE)
    for i in tl.static_range(len(token)):
        total = token[i] if positions is None else token[i] + position[i]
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
@triton.jit(do_not_specialize=["count", "padding_idx"], do_not_specialize_on_alignment=["bounds"])
def embedding_table_kernel(
    grad: tl.tensor,
    order: tl.tensor,
    segment_sums: tl.tensor,
    bounds: tl.tensor,
    grad_table: tl.tensor,
    count: tl.tensor,
    padding_idx: tl.tensor,
    KEEP_THRESHOLD: tl.constexpr,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program writes RUNS rows of a table's gradient over COLUMNS columns. Unread rows and padding get zeros."""
    row = tl.program_id(0) * RUNS + tl.arange(0, RUNS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < count
    learns = live & (row != padding_idx)
    start, end = tl.load(bounds + row, learns, other=0), tl.load(bounds + row + 1, learns, other=0)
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


class Table(NamedTuple):
    """What backward needs to know of a table."""

    rows: int  # 0 if there is none
    padding_idx: int  # the row that gets no gradient, or -1
    needs_grad: bool


class EmbeddingGrads(NamedTuple):
    tokens: Tensor | None
    positions: Tensor | None
    token_types: Tensor | None


@launcher
def embedding_forward(
    *,
    tokens: Tensor,
    positions: Tensor | None,
    token_types: Tensor | None,
    ids: Tensor,
    position_ids: Tensor | None,
    type_ids: Tensor | None,
    dropout: Dropout,
    dtype: torch.dtype,
    copy_dtype: torch.dtype | None,
) -> Output:
    """The result, and a copy in `copy_dtype` if that is given. `position_ids` may be one row for all."""
    vocab, width = tokens.shape
    out = tokens.new_empty(*ids.shape, width, dtype=dtype)
    copy = None if copy_dtype is None else torch.empty_like(out, dtype=copy_dtype)
    embedding_forward_kernel(
        out=out,
        out_copy=copy,
        tokens=tokens.contiguous(),
        positions=contiguous(positions),
        token_types=contiguous(token_types),
        ids=ids.contiguous(),
        position_ids=contiguous(position_ids),
        type_ids=contiguous(type_ids),
        seed=dropout.seed,
        rows=ids.numel(),
        period=None if position_ids is None else position_ids.numel(),
        vocab=vocab,
        places=None if positions is None else positions.shape[0],
        types=vocab if token_types is None else token_types.shape[0],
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
    position_ids: Tensor | None,
    type_ids: Tensor | None,
    dropout: Dropout,
    tokens: Table,
    positions: Table,
    token_types: Table,
    dtype: torch.dtype,
) -> EmbeddingGrads:
    """The tables' gradients. If `token_types` has no rows, `type_ids` index `tokens`."""
    grad, rows, width = grad.contiguous(), ids.numel(), grad.shape[-1]
    threshold = dropout.keep_threshold
    if dropout.seed is not None:
        # Masked once, so that the sums have only loads in their loops. The scale waits for them, so nothing is rounded.
        grad = apply_keep_mask(grad, dropout)

    # One sort serves all tables, whose rows are numbered end to end. With 16-bit keys it takes half the passes.
    first_position, first_type = tokens.rows, tokens.rows + positions.rows
    key_count = first_type + token_types.rows
    key_dtype = torch.int16 if key_count < 2**16 else torch.int32
    lowest = torch.iinfo(key_dtype).min
    every_lookup = (ids, 0), (position_ids, first_position), (type_ids, first_type if token_types.rows else 0)
    lookups = [(its_ids.expand_as(ids), first_key) for its_ids, first_key in every_lookup if its_ids is not None]
    keys = ids.new_empty(len(lookups), *ids.shape, dtype=key_dtype)
    for i, (its_ids, first_key) in enumerate(lookups):
        torch.add(its_ids, lowest + first_key, out=keys[i])
    keys, order = keys.flatten().sort(stable=True)
    order %= rows
    every_key = torch.arange(lowest, lowest + key_count + 1, dtype=key_dtype, device=keys.device)
    bounds = torch.searchsorted(keys, every_key, out_int32=True)
    segments = keys.shape[0] // SEGMENT.value
    segment_sums = grad.new_empty(segments + 1, width, dtype=torch.float32)  # never empty, so never a null pointer
    shared = {"grad": grad, "order": order, "segment_sums": segment_sums, "WIDTH": width}
    embedding_segments_kernel(keys=keys, count=segments, **shared)

    def table_grad(table: Table, first_key: int) -> Tensor | None:
        if not table.needs_grad:
            return None
        out = grad.new_empty(table.rows, width, dtype=dtype)
        rows = {"bounds": bounds[first_key:], "count": table.rows, "padding_idx": table.padding_idx}
        embedding_table_kernel(grad_table=out, KEEP_THRESHOLD=threshold, **rows, **shared)
        return out

    return EmbeddingGrads(
        table_grad(tokens, 0), table_grad(positions, first_position), table_grad(token_types, first_type)
    )
