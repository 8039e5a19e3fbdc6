"""Causal flash attention, forward: an online softmax over tiles of keys, so no score reaches memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.attention import configs
from gpt1_kernels.attention.tiles import (
    Shape,
    draw_keep_bits,
    first_tile,
    grid,
    hide,
    keep_mask,
    load_tile,
    locate,
    padded,
    store_tile,
)
from gpt1_kernels.dropout.kernel import boost
from gpt1_kernels.dropout.seed import Dropout
from gpt1_kernels.runtime.constants import LOG2_E
from gpt1_kernels.runtime.launch import kernel


@triton.jit
def _attend(
    state: tl.tuple,
    q: tl.tensor,
    keys: tl.tensor,
    bits: tl.tensor,
    spans: tl.tensor,
    place: tl.tuple,
    j: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    RAGGED: tl.constexpr,
    PRECISION: tl.constexpr,
    DIAGONAL: tl.constexpr,
) -> tl.tuple:
    """Fold key tile j into the running (weighted values, row maximum, row sum). The maximum is in base 2."""
    mixed, row_max, row_sum = state
    batch, head, tiles, i, length = place
    BLOCK: tl.constexpr = q.shape[0]
    SCALE: tl.constexpr = LOG2_E * SIZE**-0.5
    query, key = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]

    k = load_tile(keys, j, length, 3 * WIDTH, SIZE, BLOCK, RAGGED)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    scores = hide(scores, spans, batch, length, i * BLOCK, j * BLOCK, query, key, DIAGONAL)
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    # Four threads share a row. Each keeps a sum of its own keys (see `keep_mask`), so they meet once, after the loop.
    own_sum = tl.sum(tl.sum(tl.reshape(weights, (BLOCK, BLOCK // 8, 4, 2)), 3), 1)
    row_sum = row_sum * tl.reshape(decay, (BLOCK, 1)) + own_sum
    if bits is not None:
        # With a literal zero the compiler selects after rounding, and has to unpack each pair of weights to do so.
        weights = tl.where(keep_mask(bits, head, tiles, i, j, BLOCK, BLOCK), weights, 0.0 * decay[:, None])
    v = load_tile(keys + WIDTH, j, length, 3 * WIDTH, SIZE, BLOCK, RAGGED)
    return tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision=PRECISION), new_max, row_sum


@kernel(grid=grid, candidates=configs.forward)
@triton.jit(do_not_specialize=["batch", "length"])
def attention_forward_kernel(
    qkv: tl.tensor,
    spans: tl.tensor,
    bits: tl.tensor,
    out: tl.tensor,
    log_sum: tl.tensor,
    KEEP: tl.constexpr,
    batch: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns BLOCK queries of one head. It writes their output, and log2 of their softmax denominators."""
    WIDTH: tl.constexpr = HEADS * SIZE
    b, h, head, order, tiles = locate(length, HEADS, BLOCK)
    i = tiles - 1 - order  # the longest rows start first
    place = (b, head, tiles, i, length)
    queries = qkv + b * length * (3 * WIDTH) + h * SIZE
    q = load_tile(queries, i, length, 3 * WIDTH, SIZE, BLOCK, RAGGED)

    # The maximum starts finite, so that a row which sees no key never computes inf - inf.
    state = (
        tl.zeros((BLOCK, padded(SIZE)), tl.float32),
        tl.full((BLOCK,), -1e30, tl.float32),
        tl.zeros((BLOCK, 4), tl.float32),
    )
    state = _attend(state, q, queries + WIDTH, bits, spans, place, i, WIDTH, SIZE, RAGGED, PRECISION, True)
    for j in range(first_tile(spans, b, length, i, BLOCK), i):
        state = _attend(state, q, queries + WIDTH, bits, spans, place, j, WIDTH, SIZE, False, PRECISION, False)

    mixed, row_max, row_sum = state
    row_sum = tl.sum(row_sum, 1)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    mixed *= (boost(KEEP) / row_sum)[:, None]
    store_tile(out + b * length * WIDTH + h * SIZE, i, mixed, length, WIDTH, SIZE, RAGGED)
    tl.store(log_sum + (head * tiles + i) * BLOCK + tl.arange(0, BLOCK), row_max + tl.log2(row_sum))


def forward(qkv: Tensor, spans: Tensor | None, dropout: Dropout) -> tuple[Tensor, Tensor, Any]:
    """The output, [B, T, H, Dh], and what backward needs: the log sums and the keep bits. `qkv` is contiguous."""
    shape = Shape.of(qkv)
    bits = None if dropout.seed is None else draw_keep_bits(dropout.seed, dropout.site, shape, dropout.keep)
    out = qkv.new_empty(shape.batch, shape.length, shape.heads, shape.head_size)
    log_sum = qkv.new_empty(shape.batch, shape.heads, shape.tiles * shape.block, dtype=torch.float32)
    attention_forward_kernel(qkv, spans, bits, out, log_sum, dropout.keep, *shape)
    return out, log_sum, bits
