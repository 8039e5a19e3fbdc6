"""Flash attention, backward: one kernel for dQ and one for dK and dV, so that neither needs an atomic.

With P the softmax, M the keep mask and r the keep probability, the output is (P M / r) V. Then

    dV = (P M)' dO / r        dS = P (M dO V' - delta) / r, where delta = r rowsum(dO O)
    dQ = sm_scale dS K        dK = sm_scale dS' Q

The constant factors are applied once, after the loops.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.common.constants import LOG2_E
from gpt1_kernels.common.dropout_bits import dropout_scale
from gpt1_kernels.ops.attention import configs
from gpt1_kernels.ops.attention.forward import Output
from gpt1_kernels.ops.attention.tiles import (
    TUNING_KEY,
    apply_mask,
    first_tile,
    grid,
    input_heads,
    keep_mask,
    last_tile,
    load_reach,
    load_tile,
    locate,
    packed_heads,
    padded,
    problem,
    store_tile,
)
from gpt1_kernels.runtime.launch import kernel
from gpt1_kernels.runtime.records import launcher

_GRADS = ("grad_qkv", "bias_partial")


@triton.jit
def _store_sum(partial: tl.tensor, values: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    dim = tl.arange(0, values.shape[1])
    tl.store(partial + dim, tl.sum(values, 0), dim < HEAD_DIM)


@triton.jit
def _store_stats(row_stats: tl.tensor, lse: tl.tensor, delta: tl.tensor) -> None:
    """32 queries' lse, then their deltas, and so on: one load fetches both, for a whole tile or a half."""
    query = tl.arange(0, lse.shape[0])
    place = row_stats + query // 32 * 64 + query % 32
    tl.store(place, lse)
    tl.store(place + 32, delta)


@triton.jit
def _load_stats(row_stats: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """The lse and the deltas, each as [1, BLOCK_M]."""
    stats = tl.reshape(tl.load(row_stats + tl.arange(0, 2 * BLOCK_M)), (BLOCK_M // 32, 2, 32))
    return tl.split(tl.reshape(tl.permute(stats, 0, 2, 1), (1, BLOCK_M, 2)))


@triton.jit
def _query_step(
    grad_q: tl.tensor,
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
) -> tl.tensor:
    q, grad_out, lse, delta, keys, values = operands
    spans, keep_bits, _band = masks
    _batch, _head, _tiles, i, length = place
    BLOCK_N: tl.constexpr = q.shape[0]
    query, key = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_N)[None, :]

    k = load_tile(keys, j, length, HEAD_DIM, BLOCK_N, RAGGED)
    v = load_tile(values, j, length, HEAD_DIM, BLOCK_N, RAGGED)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    grad_weights = tl.dot(grad_out, tl.trans(v), input_precision=PRECISION)
    scores = apply_mask(scores, spans, place, i * BLOCK_N, j * BLOCK_N, query, key, RAGGED, CAUSAL, DIAGONAL)
    weights = tl.exp2(scores * (LOG2_E * SM_SCALE) - lse[:, None])
    if_dropped = weights * -delta[:, None]
    grad_scores = tl.fma(weights, grad_weights, if_dropped)
    if keep_bits is not None:
        # In this form the choice compiles to a predicate on the multiply-add, and takes no instruction of its own.
        grad_scores = tl.where(keep_mask(masks, place, i, j, BLOCK_N, BLOCK_N), grad_scores, if_dropped)
    return tl.dot(grad_scores.to(k.dtype), k, grad_q, input_precision=PRECISION)


@kernel(grid=grid, candidates=configs.queries, key=TUNING_KEY, writes=("row_stats", *_GRADS), compute_bound=True)
@triton.jit(do_not_specialize=["band", "batch", "length"])
def attention_query_grad_kernel(
    qkv: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    strides: tl.tuple,
    spans: tl.tensor,
    keep_bits: tl.tensor,
    band: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    row_stats: tl.tensor,
    grad_qkv: tl.tensor,
    bias_partial: tl.tensor,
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
    """A program owns BLOCK_N queries and walks their keys, as forward does. It leaves `row_stats` for dK and dV."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    b, h, head, order, tiles = locate(length, HEADS, BLOCK_N)
    i = tiles - 1 - order
    masks, place = (spans, keep_bits, band), (b, head, tiles, i, length)
    queries, keys, values = input_heads((qkv, k, v, strides), b, h, length, HEADS, HEAD_DIM, TOKEN_STRIDES)
    start = b * length * WIDTH + h * HEAD_DIM  # in the output and its gradient
    rows = (head * tiles + i) * BLOCK_N + tl.arange(0, BLOCK_N)

    q = load_tile(queries, i, length, HEAD_DIM, BLOCK_N, RAGGED)
    grad_out = load_tile((grad + start, WIDTH), i, length, HEAD_DIM, BLOCK_N, RAGGED)
    output = load_tile((out + start, WIDTH), i, length, HEAD_DIM, BLOCK_N, RAGGED)
    delta = tl.sum(grad_out.to(tl.float32) * output.to(tl.float32), 1) * (KEEP_THRESHOLD / 65536)
    lse = tl.load(lse + rows)
    _store_stats(row_stats + (head * tiles + i) * (2 * BLOCK_N), lse, delta)
    operands = q, grad_out, lse, delta, keys, values

    acc = tl.zeros((BLOCK_N, padded(HEAD_DIM)), tl.float32)
    last = last_tile(spans, place, BLOCK_N, CAUSAL)
    acc = _query_step(acc, operands, masks, place, last, HEAD_DIM, RAGGED, PRECISION, SM_SCALE, CAUSAL, DIAGONAL=True)
    for j in range(first_tile(spans, place, BLOCK_N), last):
        acc = _query_step(acc, operands, masks, place, j, HEAD_DIM, False, PRECISION, SM_SCALE, CAUSAL, DIAGONAL=False)

    grad_q = acc * (dropout_scale(KEEP_THRESHOLD) * SM_SCALE)
    store_tile(packed_heads(grad_qkv, b, h, length, HEADS, HEAD_DIM)[0], i, grad_q, length, HEAD_DIM, RAGGED)
    if bias_partial is not None:
        _store_sum(bias_partial + (b * tiles + i) * (3 * WIDTH) + h * HEAD_DIM, grad_q, HEAD_DIM)


@triton.jit
def _key_step(
    acc: tl.tuple,
    operands: tl.tuple,
    masks: tl.tuple,
    place: tl.tuple,
    step: tl.tensor,
    HEAD_DIM: tl.constexpr,
    RAGGED: tl.constexpr,
    PRECISION: tl.constexpr,
    SM_SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    DIAGONAL: tl.constexpr,
) -> tl.tuple:
    """Scores are [key, query] here, so that they feed the next products straight from registers."""
    grad_k, grad_v = acc
    k, v, queries, grad_outs, row_stats = operands
    spans, keep_bits, _band = masks
    _batch, _head, _tiles, j, length = place
    BLOCK_N: tl.constexpr = k.shape[0]
    query, key = tl.arange(0, BLOCK_M)[None, :], tl.arange(0, BLOCK_N)[:, None]

    q = load_tile(queries, step, length, HEAD_DIM, BLOCK_M, RAGGED)
    grad_out = load_tile(grad_outs, step, length, HEAD_DIM, BLOCK_M, RAGGED)
    scores = tl.dot(k, tl.trans(q), input_precision=PRECISION)
    grad_weights = tl.dot(v, tl.trans(grad_out), input_precision=PRECISION)
    scores = apply_mask(scores, spans, place, step * BLOCK_M, j * BLOCK_N, query, key, RAGGED, CAUSAL, DIAGONAL)
    lse, delta = _load_stats(row_stats + step * (2 * BLOCK_M), BLOCK_M)
    weights = tl.exp2(scores * (LOG2_E * SM_SCALE) - lse)
    if keep_bits is None:
        kept, grad_scores = weights, weights * (grad_weights - delta)
    else:
        kept = tl.where(tl.trans(keep_mask(masks, place, step, j, BLOCK_M, BLOCK_N)), weights, 0.0)
        grad_scores = kept * grad_weights - weights * delta
    grad_v = tl.dot(kept.to(v.dtype), grad_out, grad_v, input_precision=PRECISION)
    return tl.dot(grad_scores.to(q.dtype), q, grad_k, input_precision=PRECISION), grad_v


@kernel(grid=grid, candidates=configs.keys, key=TUNING_KEY, writes=_GRADS, compute_bound=True)
@triton.jit(do_not_specialize=["band", "batch", "length"])
def attention_key_grad_kernel(
    qkv: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    strides: tl.tuple,
    spans: tl.tensor,
    keep_bits: tl.tensor,
    band: tl.tensor,
    grad: tl.tensor,
    row_stats: tl.tensor,
    grad_qkv: tl.tensor,
    bias_partial: tl.tensor,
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
    BLOCK_M: tl.constexpr,
) -> None:
    """A program owns BLOCK_N keys and their values, and walks the queries that see them, BLOCK_M at a time."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    b, h, head, j, tiles = locate(length, HEADS, BLOCK_N)
    masks, place = (spans, keep_bits, band), (b, head, tiles, j, length)
    queries, keys, values = input_heads((qkv, k, v, strides), b, h, length, HEADS, HEAD_DIM, TOKEN_STRIDES)
    operands = (
        load_tile(keys, j, length, HEAD_DIM, BLOCK_N, RAGGED),
        load_tile(values, j, length, HEAD_DIM, BLOCK_N, RAGGED),
        queries,
        (grad + (b * length * WIDTH + h * HEAD_DIM), WIDTH),
        row_stats + head * tiles * (2 * BLOCK_N),
    )
    end = length
    if spans is not None:
        end = tl.max(load_reach(spans, b, length, j * BLOCK_N + tl.arange(0, BLOCK_N)))

    STEPS: tl.constexpr = BLOCK_N // BLOCK_M  # to a tile
    zeros = tl.zeros((BLOCK_N, padded(HEAD_DIM)), tl.float32)
    acc = zeros, zeros
    # The first tile is always taken: if the sums might stay at their zeros, ptxas would serialise Hopper's products.
    first = j if CAUSAL else first_tile(spans, place, BLOCK_N)
    for part in range(STEPS):  # unrolled, the tile's two halves would be interleaved, and spill
        step = first * STEPS + part
        acc = _key_step(acc, operands, masks, place, step, HEAD_DIM, RAGGED, PRECISION, SM_SCALE, CAUSAL, BLOCK_M, True)
    for step in range((first + 1) * STEPS, tl.cdiv(end, BLOCK_M)):
        acc = _key_step(
            acc, operands, masks, place, step, HEAD_DIM, RAGGED, PRECISION, SM_SCALE, CAUSAL, BLOCK_M, False
        )

    grad_k, grad_v = acc[0] * (dropout_scale(KEEP_THRESHOLD) * SM_SCALE), acc[1] * dropout_scale(KEEP_THRESHOLD)
    _grad_queries, grad_keys, grad_values = packed_heads(grad_qkv, b, h, length, HEADS, HEAD_DIM)
    store_tile(grad_keys, j, grad_k, length, HEAD_DIM, RAGGED)
    store_tile(grad_values, j, grad_v, length, HEAD_DIM, RAGGED)
    if bias_partial is not None:
        partial = bias_partial + (b * tiles + j) * (3 * WIDTH) + h * HEAD_DIM
        # A bias on the keys moves all of a query's scores alike, so its gradient is exactly zero.
        _store_sum(partial + WIDTH, tl.zeros((1, padded(HEAD_DIM)), tl.float32), HEAD_DIM)
        _store_sum(partial + 2 * WIDTH, grad_v, HEAD_DIM)


class QKVGrads(NamedTuple):
    qkv: Tensor  # packed, even if the inputs were not
    bias_partial: Tensor | None  # partial sums of it over tokens, for the bias of the projection that made `qkv`


def backward(
    *,
    grad: Tensor,
    qkv: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    output: Output,
    spans: Tensor | None,
    keep_threshold: int,
    sm_scale: float,
    sum_bias: bool,
    causal: bool = True,
    max_document_length: int = 0,
) -> QKVGrads:
    """Takes what `forward` took and gave."""
    shared, tiles = problem(qkv, k, v, sm_scale, causal, max_document_length)
    out, lse, keep_bits = output
    batch, length, heads, head_dim = out.shape
    grad_qkv = out.new_empty(batch, length, 3, heads, head_dim)
    bias_partial = lse.new_empty(batch * tiles, 3 * heads * head_dim) if sum_bias else None
    shared.update(spans=spans, keep_bits=keep_bits, grad=grad.contiguous(), KEEP_THRESHOLD=keep_threshold)
    shared.update(row_stats=lse.new_empty(2 * lse.numel()), grad_qkv=grad_qkv, bias_partial=bias_partial)
    attention_query_grad_kernel(out=out, lse=lse, **shared)
    attention_key_grad_kernel(**shared)
    return QKVGrads(grad_qkv, bias_partial)


attention_backward = launcher(backward, "attention_backward")
