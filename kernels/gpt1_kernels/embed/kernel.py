"""Token + position embedding + dropout, and its gradient with no atomics.

Backward sorts the lookups by the table row that they read, so each row's are one run, summed in a fixed order. A common
token's run is thousands long: one kernel first sums each aligned segment that lies within a run, and a second adds
those sums to the entries left over at the two ends.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.dropout.kernel import boost, drop, is_kept, row_bits
from gpt1_kernels.runtime.compiling import launcher
from gpt1_kernels.runtime.launch import kernel
from gpt1_kernels.runtime.rows import load_rows, piece_width, store_piece

SEGMENT = tl.constexpr(32)


def _row_candidates(a: Any) -> dict[str, Any]:
    return {
        "interpreter": [{"ROWS": 128}],
        "other": [{"ROWS": max(1024 // a.PIECE, 1), "num_warps": max(4, a.PIECE // 256)}],
    }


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


@kernel(grid=lambda a: (triton.cdiv(a.rows, a.ROWS),), candidates=_row_candidates)
@triton.jit(do_not_specialize=["rows", "vocab", "places"])
def embedding_forward_kernel(
    out: tl.tensor,
    rounded: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    ids: tl.tensor,
    position_ids: tl.tensor,
    type_ids: tl.tensor,
    seed: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    places: tl.tensor,
    KEEP: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program gathers and writes ROWS whole rows."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    token = _look_up(tokens, vocab, ids, row, live, WIDTH, PIECE)
    position = _look_up(positions, places, position_ids, row, live, WIDTH, PIECE)
    if type_ids is not None:
        token_type = _look_up(tokens, vocab, type_ids, row, live, WIDTH, PIECE)
    if seed is not None:
        bits = row_bits(tl.load(seed), 0 * rows, row, KEEP, PIECE)
    for i in tl.static_range(len(token)):
        total = token[i] + position[i]
        if type_ids is not None:
            total += token_type[i]
        if seed is not None:
            total = drop(total, bits, i, KEEP)
        store_piece(out, row, live, i, total, WIDTH)
        if rounded is not None:
            store_piece(rounded, row, live, i, total, WIDTH)


@kernel(grid=lambda a: (triton.cdiv(a.rows, a.ROWS),), candidates=_row_candidates)
@triton.jit(do_not_specialize=["rows"])
def embedding_dropout_kernel(
    grad: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor,
    rows: tl.tensor,
    KEEP: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Forward's mask, applied to the gradient once, so that the sums below have only loads in their loops.

    The boost waits until the sums are made, so nothing is rounded here.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    upstream = load_rows(grad, row, row < rows, WIDTH, PIECE)
    bits = row_bits(tl.load(seed), 0 * rows, row, KEEP, PIECE)
    for i in tl.static_range(len(upstream)):
        store_piece(out, row, row < rows, i, tl.where(is_kept(bits, i), upstream[i], 0.0), WIDTH)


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
    KEEP: tl.constexpr,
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
    total *= boost(KEEP)
    tl.store(grad_table + row.to(tl.int64)[:, None] * WIDTH + column, total, live[:, None] & (column < WIDTH))


@launcher
def embedding_forward(
    tokens: Tensor,
    positions: Tensor,
    ids: Tensor,
    position_ids: Tensor,
    type_ids: Tensor | None,
    seed: Tensor | None,
    keep: int,
    rounded_dtype: torch.dtype | None,
) -> tuple[Tensor | None, ...]:
    """The result, and a copy in `rounded_dtype` if that is given. The three kinds of id have one shape."""
    width = tokens.shape[1]
    out = tokens.new_empty(*ids.shape, width, dtype=torch.promote_types(tokens.dtype, positions.dtype))
    rounded = None if rounded_dtype is None else torch.empty_like(out, dtype=rounded_dtype)
    lookups = [None if index is None else index.contiguous() for index in (ids, position_ids, type_ids)]
    embedding_forward_kernel(
        *(out, rounded, tokens.contiguous(), positions.contiguous(), *lookups, seed),
        *(ids.numel(), tokens.shape[0], positions.shape[0], keep, width, piece_width(width)),
    )
    return out, rounded


@launcher
def embedding_backward(
    grad: Tensor,
    ids: Tensor,
    position_ids: Tensor,
    type_ids: Tensor | None,
    seed: Tensor | None,
    keep: int,
    sizes: list[int],
    dtype: torch.dtype,
    needed: list[bool],
) -> tuple[Tensor | None, ...]:
    """The gradients of the two tables, which have `sizes` rows."""
    grad, rows, width = grad.contiguous(), ids.numel(), grad.shape[-1]
    if seed is not None:
        upstream, grad = grad, torch.empty_like(grad)
        embedding_dropout_kernel(upstream, grad, seed, rows, keep, width, piece_width(width))

    # One sort serves both tables: positions are numbered after the tokens.
    lookups = [ids, position_ids + sizes[0]] + ([] if type_ids is None else [type_ids])
    keys, order = torch.stack(lookups).flatten().int().sort(stable=True)
    order %= rows
    bounds = torch.searchsorted(
        keys, torch.arange(sum(sizes) + 1, dtype=keys.dtype, device=keys.device), out_int32=True
    )
    segments = keys.shape[0] // SEGMENT.value
    segment_sums = grad.new_empty(segments + 1, width, dtype=torch.float32)  # never empty, so never a null pointer
    embedding_segments_kernel(grad, keys, order, segment_sums, segments, width)

    tables = [
        grad.new_empty(size, width, dtype=dtype) if need else None for size, need in zip(sizes, needed, strict=True)
    ]
    for table, first in zip(tables, (0, sizes[0]), strict=True):
        if table is not None:
            embedding_table_kernel(grad, order, segment_sums, bounds[first:], table, table.shape[0], keep, width)
    return tuple(tables)
