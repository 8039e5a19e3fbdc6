"""Attention for one new token a row, over the filled part of a key/value cache.

One row's twelve heads would occupy twelve SMs, so a head's keys are split among several programs. Each gives the
attention over its own keys and their log-sum-exp, and the kernel that reads the result merges them in a fixed order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.common.constants import LOG2_E
from gpt1_kernels.common.rows import columns
from gpt1_kernels.ops.attention.tiles import padded
from gpt1_kernels.ops.decode.overlap import await_inputs, launch_options
from gpt1_kernels.runtime import devices
from gpt1_kernels.runtime.launch import kernel

TILE_KEYS = 64
_TILE_BYTES = 16_384  # two stages of keys and of values wait in shared memory, of which an RTX card has 99 KB
MAX_SPLITS = 8  # every program of the matmul that follows reads them all
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a split with no keys never computes inf - inf


def _candidates(a: Any) -> dict[str, Any]:
    block = min(TILE_KEYS, _TILE_BYTES // (triton.next_power_of_2(a.HEAD_DIM) * a.keys.dtype.itemsize))
    return {"other": [{"BLOCK_N": block, "num_warps": 4 if a.HEAD_DIM <= 64 else 8, **launch_options(a.OVERLAP)}]}


@kernel(grid=lambda a: (a.rows * a.HEADS, a.SPLITS), candidates=_candidates)
@triton.jit(do_not_specialize=["rows", "capacity"])
def decode_attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SM_SCALE: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A program takes every SPLITS-th tile of one head's cached keys. Split 0 also takes the new key, and appends it.

    The new key is used from registers, so no program reads the slot that is being written.
    """
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    head, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, h = head // HEADS, head % HEADS
    dim = tl.arange(0, padded(HEAD_DIM))[None, :]
    in_head = dim < HEAD_DIM
    await_inputs(OVERLAP)

    cached = tl.minimum(tl.load(lengths + row), capacity) - 1
    new = row * ROW_STRIDE + h * HEAD_DIM + dim
    query = tl.load(q + new, in_head, other=0.0).to(tl.float32) * (LOG2_E * SM_SCALE)
    new_k, new_v = tl.load(k + new, in_head, other=0.0), tl.load(v + new, in_head, other=0.0)
    first = head * capacity * HEAD_DIM + dim

    # Each of a tile's BLOCK_N places keeps an online softmax of its own, so the warps meet once, after the loop.
    acc = tl.zeros((BLOCK_N, padded(HEAD_DIM)), tl.float32)
    place_max = tl.full((BLOCK_N, 1), NO_SCORE, tl.float32)
    place_sum = tl.zeros((BLOCK_N, 1), tl.float32)
    # In stages, a tile's loads all leave at once; otherwise ptxas waits for each before it issues the next.
    for start in tl.range(split * BLOCK_N, cached, SPLITS * BLOCK_N, num_stages=3):
        slot = start + tl.arange(0, BLOCK_N)[:, None]
        filled = slot < cached
        tile_k = tl.load(keys + first + slot * HEAD_DIM, filled & in_head, other=0.0).to(tl.float32)
        tile_v = tl.load(values + first + slot * HEAD_DIM, filled & in_head, other=0.0).to(tl.float32)
        scores = tl.where(filled, tl.sum(query * tile_k, 1, keep_dims=True), -float("inf"))
        new_max = tl.maximum(place_max, scores)
        weights, decay = tl.exp2(scores - new_max), tl.exp2(place_max - new_max)
        acc, place_sum, place_max = acc * decay + weights * tile_v, place_sum * decay + weights, new_max

    new_score = tl.where(split == 0, tl.sum(query * new_k.to(tl.float32)), NO_SCORE)
    row_max = tl.maximum(tl.max(place_max), new_score)
    new_weight, decay = tl.where(split == 0, tl.exp2(new_score - row_max), 0.0), tl.exp2(place_max - row_max)
    row_sum = tl.sum(place_sum * decay) + new_weight
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    result = (tl.sum(acc * decay, 0, keep_dims=True) + new_weight * new_v.to(tl.float32)) / row_sum

    tl.store(out + (row * SPLITS + split) * WIDTH + h * HEAD_DIM + dim, result, in_head)
    if lse is not None:
        tl.store(lse + (row * SPLITS + split) * HEADS + h, row_max + tl.log2(row_sum))
    appends = in_head & (split == 0) & (cached >= 0)
    tl.store(keys + first + cached * HEAD_DIM, new_k, appends)
    tl.store(values + first + cached * HEAD_DIM, new_v, appends)


@triton.jit
def load_merged(
    out: tl.tensor,
    lse: tl.tensor,
    row: tl.tensor,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tuple:
    """For each of `row`, [N, 1], its splits' outputs weighted by the softmax of their lse: pieces of [N, PIECE]."""
    pieces: tl.tuple = ()
    for i in tl.static_range((WIDTH + PIECE - 1) // PIECE):
        column = columns(i, PIECE)
        inside = column < WIDTH
        split_lse: tl.tuple = ()
        top = tl.full((row.shape[0], PIECE), NO_SCORE, tl.float32)
        for split in tl.static_range(SPLITS):
            split_lse += (
                tl.load(lse + (row * SPLITS + split) * HEADS + column // (WIDTH // HEADS), inside, other=0.0),
            )
            top = tl.maximum(top, split_lse[split])
        acc, total = tl.zeros_like(top), tl.zeros_like(top)
        for split in tl.static_range(SPLITS):
            weight = tl.exp2(split_lse[split] - top)
            acc += weight * tl.load(out + (row * SPLITS + split) * WIDTH + column, inside, other=0.0)
            total += weight
        pieces += (acc / total,)
    return pieces


class Attended(NamedTuple):
    """With one split there is nothing to merge: `lse` is None, and `out` is in the cache's dtype."""

    out: Tensor  # [rows, splits, D], in fp32
    lse: Tensor | None  # [rows, splits, H], in base 2


def split_count(keys: Tensor) -> int:
    """Enough splits for two programs on each SM, if the cache has that many tiles."""
    rows, heads, capacity, _ = keys.shape
    wanted = min(triton.cdiv(capacity, TILE_KEYS), MAX_SPLITS)
    return devices.resident_programs(keys, wanted, each=2, strips=rows * heads)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    *,
    splits: int,
    overlap: bool = False,
) -> Attended:
    """`q`, `k` and `v` hold a dense row of D for each of the cache's, a like stride apart. `lengths` counts them."""
    rows, heads, capacity, head_dim = keys.shape
    out = q.new_empty(rows, splits, heads * head_dim, dtype=keys.dtype if splits == 1 else torch.float32)
    lse = None if splits == 1 else out.new_empty(rows, splits, heads)
    decode_attention_kernel(
        q=q,
        k=k,
        v=v,
        keys=keys,
        values=values,
        lengths=lengths,
        out=out,
        lse=lse,
        rows=rows,
        capacity=capacity,
        ROW_STRIDE=q.stride(0),
        HEADS=heads,
        HEAD_DIM=head_dim,
        SM_SCALE=head_dim**-0.5,
        SPLITS=splits,
        OVERLAP=overlap,
    )
    return Attended(out, lse)
