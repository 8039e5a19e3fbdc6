"""Causal flash attention, backward: one kernel for dQ and one for dK and dV, so that neither needs an atomic.

With P the softmax, M the keep mask and r the keep probability, the output is (P M / r) V. Then

    dV = (P M)' dO / r        dS = P (M dO V' - delta) / r, where delta = r rowsum(dO O)
    dQ = dS K / sqrt(Dh)      dK = dS' Q / sqrt(Dh)

The constant factors are applied once, after the loops.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.attention import configs
from gpt1_kernels.attention.tiles import (
    Shape,
    first_tile,
    grid,
    hide,
    keep_mask,
    load_reach,
    load_tile,
    locate,
    padded,
    store_tile,
)
from gpt1_kernels.dropout.kernel import boost
from gpt1_kernels.runtime.constants import LOG2_E
from gpt1_kernels.runtime.launch import kernel


@triton.jit
def _store_sum(partial: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    dim = tl.arange(0, values.shape[1])
    tl.store(partial + dim, tl.sum(values, 0), dim < SIZE)


@triton.jit
def _store_stats(row_stats: tl.tensor, log_sum: tl.tensor, delta: tl.tensor) -> None:
    """32 queries' log sums, then their deltas, and so on: one load fetches both, for a whole tile or a half."""
    query = tl.arange(0, log_sum.shape[0])
    place = row_stats + query // 32 * 64 + query % 32
    tl.store(place, log_sum)
    tl.store(place + 32, delta)


@triton.jit
def _load_stats(row_stats: tl.tensor, QUERIES: tl.constexpr) -> tl.tuple:
    """The log sums and the deltas, each as [1, QUERIES]."""
    stats = tl.reshape(tl.load(row_stats + tl.arange(0, 2 * QUERIES)), (QUERIES // 32, 2, 32))
    return tl.split(tl.reshape(tl.permute(stats, 0, 2, 1), (1, QUERIES, 2)))


@triton.jit
def _query_step(
    grad_q: tl.tensor,
    mine: tl.tuple,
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
) -> tl.tensor:
    q, upstream, log_sum, delta = mine
    batch, head, tiles, i, length = place
    BLOCK: tl.constexpr = q.shape[0]
    query, key = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]

    k = load_tile(keys, j, length, 3 * WIDTH, SIZE, BLOCK, RAGGED)
    v = load_tile(keys + WIDTH, j, length, 3 * WIDTH, SIZE, BLOCK, RAGGED)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    grad_weights = tl.dot(upstream, tl.trans(v), input_precision=PRECISION)
    scores = hide(scores, spans, batch, length, i * BLOCK, j * BLOCK, query, key, DIAGONAL)
    weights = tl.exp2(scores * (LOG2_E * SIZE**-0.5) - log_sum[:, None])
    if_dropped = weights * -delta[:, None]
    grad_scores = tl.fma(weights, grad_weights, if_dropped)
    if bits is not None:
        # In this form the choice compiles to a predicate on the multiply-add, and takes no instruction of its own.
        grad_scores = tl.where(keep_mask(bits, head, tiles, i, j, BLOCK, BLOCK), grad_scores, if_dropped)
    return tl.dot(grad_scores.to(k.dtype), k, grad_q, input_precision=PRECISION)


@kernel(grid=grid, candidates=configs.queries)
@triton.jit(do_not_specialize=["batch", "length"])
def attention_query_grad_kernel(
    qkv: tl.tensor,
    spans: tl.tensor,
    bits: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    log_sums: tl.tensor,
    row_stats: tl.tensor,
    grad_qkv: tl.tensor,
    bias_partial: tl.tensor,
    KEEP: tl.constexpr,
    batch: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program owns BLOCK queries and walks their keys, as forward does. It leaves `row_stats` for the next kernel."""
    WIDTH: tl.constexpr = HEADS * SIZE
    b, h, head, order, tiles = locate(length, HEADS, BLOCK)
    i = tiles - 1 - order
    place = (b, head, tiles, i, length)
    packed, plain = b * length * (3 * WIDTH) + h * SIZE, b * length * WIDTH + h * SIZE
    rows = (head * tiles + i) * BLOCK + tl.arange(0, BLOCK)

    q = load_tile(qkv + packed, i, length, 3 * WIDTH, SIZE, BLOCK, RAGGED)
    upstream = load_tile(grad + plain, i, length, WIDTH, SIZE, BLOCK, RAGGED)
    output = load_tile(out + plain, i, length, WIDTH, SIZE, BLOCK, RAGGED)
    delta = tl.sum(upstream.to(tl.float32) * output.to(tl.float32), 1) * (KEEP / 65536)
    log_sum = tl.load(log_sums + rows)
    _store_stats(row_stats + (head * tiles + i) * (2 * BLOCK), log_sum, delta)
    mine = (q, upstream, log_sum, delta)

    keys = qkv + packed + WIDTH
    grad_q = tl.zeros((BLOCK, padded(SIZE)), tl.float32)
    grad_q = _query_step(grad_q, mine, keys, bits, spans, place, i, WIDTH, SIZE, RAGGED, PRECISION, True)
    for j in range(first_tile(spans, b, length, i, BLOCK), i):
        grad_q = _query_step(grad_q, mine, keys, bits, spans, place, j, WIDTH, SIZE, False, PRECISION, False)

    grad_q *= boost(KEEP) * SIZE**-0.5
    store_tile(grad_qkv + packed, i, grad_q, length, 3 * WIDTH, SIZE, RAGGED)
    if bias_partial is not None:
        _store_sum(bias_partial + (b * tiles + i) * (3 * WIDTH) + h * SIZE, grad_q, SIZE)


@triton.jit
def _key_step(
    grads: tl.tuple,
    operands: tl.tuple,
    bits: tl.tensor,
    spans: tl.tensor,
    place: tl.tuple,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    RAGGED: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    DIAGONAL: tl.constexpr,
) -> tl.tuple:
    """Scores are [key, query] here, so that they feed the next products straight from registers."""
    grad_k, grad_v = grads
    k, v, queries, upstreams, row_stats = operands
    batch, head, tiles, j, length = place
    BLOCK: tl.constexpr = k.shape[0]
    query, key = tl.arange(0, QUERIES)[None, :], tl.arange(0, BLOCK)[:, None]

    q = load_tile(queries, step, length, 3 * WIDTH, SIZE, QUERIES, RAGGED)
    upstream = load_tile(upstreams, step, length, WIDTH, SIZE, QUERIES, RAGGED)
    scores = tl.dot(k, tl.trans(q), input_precision=PRECISION)
    grad_weights = tl.dot(v, tl.trans(upstream), input_precision=PRECISION)
    scores = hide(scores, spans, batch, length, step * QUERIES, j * BLOCK, query, key, DIAGONAL)
    log_sum, delta = _load_stats(row_stats + step * (2 * QUERIES), QUERIES)
    weights = tl.exp2(scores * (LOG2_E * SIZE**-0.5) - log_sum)
    if bits is None:
        kept, grad_scores = weights, weights * (grad_weights - delta)
    else:
        kept = tl.where(tl.trans(keep_mask(bits, head, tiles, step, j, QUERIES, BLOCK)), weights, 0.0)
        grad_scores = kept * grad_weights - weights * delta
    grad_v = tl.dot(kept.to(v.dtype), upstream, grad_v, input_precision=PRECISION)
    return tl.dot(grad_scores.to(q.dtype), q, grad_k, input_precision=PRECISION), grad_v


@kernel(grid=grid, candidates=configs.keys)
@triton.jit(do_not_specialize=["batch", "length"])
def attention_key_grad_kernel(
    qkv: tl.tensor,
    spans: tl.tensor,
    bits: tl.tensor,
    grad: tl.tensor,
    row_stats: tl.tensor,
    grad_qkv: tl.tensor,
    bias_partial: tl.tensor,
    KEEP: tl.constexpr,
    batch: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """A program owns BLOCK keys and their values, and walks the queries that see them, QUERIES at a time."""
    WIDTH: tl.constexpr = HEADS * SIZE
    b, h, head, j, tiles = locate(length, HEADS, BLOCK)
    place = (b, head, tiles, j, length)
    packed, plain = b * length * (3 * WIDTH) + h * SIZE, b * length * WIDTH + h * SIZE
    k = load_tile(qkv + packed + WIDTH, j, length, 3 * WIDTH, SIZE, BLOCK, RAGGED)
    v = load_tile(qkv + packed + 2 * WIDTH, j, length, 3 * WIDTH, SIZE, BLOCK, RAGGED)
    operands = (k, v, qkv + packed, grad + plain, row_stats + head * tiles * (2 * BLOCK))
    end = length
    if spans is not None:
        end = tl.max(load_reach(spans, b, length, j * BLOCK + tl.arange(0, BLOCK)))

    STEPS: tl.constexpr = BLOCK // QUERIES  # to a tile
    zeros = tl.zeros((BLOCK, padded(SIZE)), tl.float32)
    grads = zeros, zeros
    for part in range(STEPS):  # unrolled, the two halves of the diagonal tile would be interleaved, and spill
        step = j * STEPS + part
        grads = _key_step(grads, operands, bits, spans, place, step, WIDTH, SIZE, RAGGED, PRECISION, QUERIES, True)
    for step in range((j + 1) * STEPS, tl.cdiv(end, QUERIES)):
        grads = _key_step(grads, operands, bits, spans, place, step, WIDTH, SIZE, RAGGED, PRECISION, QUERIES, False)

    grad_k, grad_v = grads[0] * (boost(KEEP) * SIZE**-0.5), grads[1] * boost(KEEP)
    store_tile(grad_qkv + packed + WIDTH, j, grad_k, length, 3 * WIDTH, SIZE, RAGGED)
    store_tile(grad_qkv + packed + 2 * WIDTH, j, grad_v, length, 3 * WIDTH, SIZE, RAGGED)
    if bias_partial is not None:
        partial = bias_partial + (b * tiles + j) * (3 * WIDTH) + h * SIZE
        # A bias on the keys moves all of a query's scores alike, so its gradient is exactly zero.
        _store_sum(partial + WIDTH, tl.zeros((1, padded(SIZE)), tl.float32), SIZE)
        _store_sum(partial + 2 * WIDTH, grad_v, SIZE)


def backward(
    grad: Tensor,
    qkv: Tensor,
    spans: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    bits: Tensor | None,
    keep: int,
    sum_bias: bool,
) -> tuple[Tensor, Tensor | None]:
    """The packed gradient, and its partial sums over tokens, for the projection's bias. All tensors are contiguous."""
    shape = Shape.of(qkv)
    grad_qkv, row_stats, partial = torch.empty_like(qkv), log_sums.new_empty(2 * log_sums.numel()), None
    if sum_bias:
        partial = log_sums.new_empty(shape.batch * shape.tiles, 3 * shape.heads * shape.head_size)
    attention_query_grad_kernel(qkv, spans, bits, out, grad, log_sums, row_stats, grad_qkv, partial, keep, *shape)
    attention_key_grad_kernel(qkv, spans, bits, grad, row_stats, grad_qkv, partial, keep, *shape)
    return grad_qkv, partial
