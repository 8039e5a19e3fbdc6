"""Flash attention, forward: an online softmax over tiles of keys, so no score reaches memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.common.constants import LOG2_E
from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.common.dropout_bits import draw_words, dropout_scale
from gpt1_kernels.ops.attention import configs
from gpt1_kernels.ops.attention.tiles import (
    TUNING_KEY,
    apply_mask,
    first_tile,
    grid,
    input_heads,
    keep_mask,
    last_tile,
    load_tile,
    locate,
    padded,
    problem,
    store_tile,
)
from gpt1_kernels.runtime.launch import kernel
from gpt1_kernels.runtime.records import launcher


@triton.jit
def _attend(
    state: tl.tuple,
    operands: tl.tuple,
    masks: tl.tuple,
    place: tl.tuple,
    j: tl.tensor,
    HEAD_DIM: tl.constexpr,
    RAGGED: tl.constexpr,
    PRECISION: tl.constexpr,
    SM_SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    DIAGONAL: tl.constexpr,
) -> tl.tuple:
    """Fold key tile j into the running (weighted values, row maximum, row sum). The maximum is in base 2."""
    acc, row_max, row_sum = state
    q, keys, values = operands
    spans, keep_bits, _band = masks
    _batch, _head, _tiles, i, length = place
    BLOCK_N: tl.constexpr = q.shape[0]
    QK_SCALE: tl.constexpr = LOG2_E * SM_SCALE
    query, key = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_N)[None, :]

    k = load_tile(keys, j, length, HEAD_DIM, BLOCK_N, RAGGED)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    scores = apply_mask(scores, spans, place, i * BLOCK_N, j * BLOCK_N, query, key, RAGGED, CAUSAL, DIAGONAL)
    new_max = tl.maximum(row_max, tl.max(scores, 1) * QK_SCALE)
    weights = tl.exp2(scores * QK_SCALE - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    # Four threads share a row. Each keeps a sum of its own keys (see `keep_mask`), so they meet once, after the loop.
    own_sum = tl.sum(tl.sum(tl.reshape(weights, (BLOCK_N, BLOCK_N // 8, 4, 2)), 3), 1)
    row_sum = row_sum * tl.reshape(decay, (BLOCK_N, 1)) + own_sum
    if keep_bits is not None:
        # With a literal zero the compiler selects after rounding, and has to unpack each pair of weights to do so.
        weights = tl.where(keep_mask(masks, place, i, j, BLOCK_N, BLOCK_N), weights, 0.0 * decay[:, None])
    v = load_tile(values, j, length, HEAD_DIM, BLOCK_N, RAGGED)
    return tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision=PRECISION), new_max, row_sum


@kernel(grid=grid, candidates=configs.forward, key=TUNING_KEY, writes=("out", "lse"), compute_bound=True)
@triton.jit(do_not_specialize=["band", "batch", "length"])
def attention_forward_kernel(
    qkv: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    strides: tl.tuple,
    spans: tl.tensor,
    keep_bits: tl.tensor,
    band: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    KEEP_THRESHOLD: tl.constexpr,
    batch: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    RAGGED: tl.constexpr,
    PRECISION: tl.constexpr,
    SM_SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    TOKEN_STRIDES: tl.constexpr,
) -> None:
    """A program owns BLOCK_N queries of one head. It writes their output, and log2 of their softmax denominators."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    b, h, head, order, tiles = locate(length, HEADS, BLOCK_N)
    i = tiles - 1 - order  # the longest rows start first
    masks, place = (spans, keep_bits, band), (b, head, tiles, i, length)
    queries, keys, values = input_heads((qkv, k, v, strides), b, h, length, HEADS, HEAD_DIM, TOKEN_STRIDES)
    operands = load_tile(queries, i, length, HEAD_DIM, BLOCK_N, RAGGED), keys, values

    # The maximum starts finite, so that a row which sees no key never computes inf - inf.
    state = (
        tl.zeros((BLOCK_N, padded(HEAD_DIM)), tl.float32),
        tl.full((BLOCK_N,), -1e30, tl.float32),
        tl.zeros((BLOCK_N, 4), tl.float32),
    )
    last = last_tile(spans, place, BLOCK_N, CAUSAL)
    state = _attend(state, operands, masks, place, last, HEAD_DIM, RAGGED, PRECISION, SM_SCALE, CAUSAL, DIAGONAL=True)
    for j in range(first_tile(spans, place, BLOCK_N), last):
        state = _attend(state, operands, masks, place, j, HEAD_DIM, False, PRECISION, SM_SCALE, CAUSAL, DIAGONAL=False)

    acc, row_max, row_sum = state
    row_sum = tl.sum(row_sum, 1)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    acc *= (dropout_scale(KEEP_THRESHOLD) / row_sum)[:, None]
    store_tile((out + b * length * WIDTH + h * HEAD_DIM, WIDTH), i, acc, length, HEAD_DIM, RAGGED)
    tl.store(lse + (head * tiles + i) * BLOCK_N + tl.arange(0, BLOCK_N), row_max + tl.log2(row_sum))


class Output(NamedTuple):
    """Backward needs all three."""

    out: Tensor  # [B, T, H, Dh]
    lse: Tensor  # each query's log-sum-exp, in base 2
    keep_bits: Tensor | None


def forward(
    *,
    qkv: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    spans: Tensor | None,
    dropout: Dropout,
    sm_scale: float,
    causal: bool = True,
    max_document_length: int = 0,
) -> Output:
    """`qkv` is all three, packed; or with `k` and `v`, the queries.

    `max_document_length`, unless 0, sizes dropout's bits. In a longer document they would repeat.
    """
    shared, tiles = problem(qkv, k, v, sm_scale, causal, max_document_length)
    band, block = shared["band"], shared["BLOCK_N"]
    batch, length, *_, heads, head_dim = qkv.shape
    keep_bits = None
    if dropout.seed is not None:
        drawn = tiles * (tiles + 1) // 2 if band is None else tiles * band
        keep_bits = draw_words(dropout, rows=batch * heads * drawn, width=2 * block)  # a row is a tile
    out = qkv.new_empty(batch, length, heads, head_dim)
    lse = qkv.new_empty(batch, heads, tiles * block, dtype=torch.float32)
    attention_forward_kernel(
        spans=spans, keep_bits=keep_bits, out=out, lse=lse, KEEP_THRESHOLD=dropout.keep_threshold, **shared
    )
    return Output(out, lse, keep_bits)


attention_forward = launcher(forward, "attention_forward")
