"""What the attention passes share: how a head is cut into tiles, and which scores in a tile count.

Q, K and V are read where they lie: packed as [B, T, 3, H, Dh], or as three [B, T, H, Dh] with any strides but the last.
A tile of scores is square, BLOCK_N queries by BLOCK_N keys, so that only the last tile that a query sees is on the
diagonal or past the row's end. dK and dV take a tile's queries BLOCK_M at a time.
The grid is one axis, with one head's tiles next to each other, so that they find its keys and values in the L2 cache.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.ops.attention.spans import SPAN_ALIGNMENT
from gpt1_kernels.runtime.backend import full_precision

_SPAN_ALIGNMENT = tl.constexpr(SPAN_ALIGNMENT)

# The two masks share a choice, as they share their inner loops.
TUNING_KEY = ("KEEP_THRESHOLD", "HEADS", "HEAD_DIM", "BLOCK_N", "RAGGED", "PRECISION")


def problem(
    qkv: Tensor, k: Tensor | None, v: Tensor | None, sm_scale: float, causal: bool, max_document_length: int
) -> tuple[dict[str, Any], int]:
    """The arguments that all three kernels share, and the number of tiles along a head's tokens."""
    strides = token_strides = None
    if k is None or v is None:
        qkv = qkv.contiguous()
    else:
        qkv, k, v = apart = [x if x.stride(3) == 1 else x.contiguous() for x in (qkv, k, v)]
        strides = tuple(x.stride(axis) for x in apart for axis in (0, 2))  # these may vary with the length
        token_strides = tuple(x.stride(1) for x in apart)
    batch, length, *_, heads, head_dim = qkv.shape
    is_fp32 = qkv.dtype == torch.float32
    block = 32 if is_fp32 else 64
    tiles = (length + block - 1) // block
    band: Any = None if causal else tiles  # see `keep_mask`
    if max_document_length:
        band = torch.sym_min(tiles, (max_document_length + block - 2) // block + 1)
    arguments = {
        "qkv": qkv,
        "k": k,
        "v": v,
        "strides": strides,
        "band": band,
        "batch": batch,
        "length": length,
        "HEADS": heads,
        "HEAD_DIM": head_dim,
        "BLOCK_N": block,
        "RAGGED": length % block != 0,  # the last tile is not full
        "PRECISION": "tf32" if is_fp32 and not full_precision(qkv.dtype) else "ieee",
        "SM_SCALE": sm_scale,
        "CAUSAL": causal,
        "TOKEN_STRIDES": token_strides,
    }
    return arguments, tiles


def grid(a: Any) -> tuple[int]:
    return (a.batch * a.HEADS * triton.cdiv(a.length, a.BLOCK_N),)


@triton.jit
def keep_mask(
    masks: tl.tuple, place: tl.tuple, step: tl.tensor, j: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Which scores dropout keeps, as [query, key], for the `step`-th BLOCK_M queries and key tile j.

    The bits are drawn once for all three passes. Without a `band`, a head has them for each tile on or under the
    diagonal. With one, each tile of queries has `band` tiles of bits, and key tile j uses number j % band. One query's
    keys span at most that many tiles, so no two scores that count share a bit.

    Tensor cores leave query 16w + 8a + r and key 8n + 2t + e in register 4n + 2a + e of thread 32w + 4r + t. The same
    two numbers are the score's bit and word, so a thread loads one word and tests its bits in order.
    """
    _spans, keep_bits, band = masks
    _batch, head, tiles, _tile, _length = place
    step = tl.cast(step, tl.int32)
    i, part = step // (BLOCK_N // BLOCK_M), step % (BLOCK_N // BLOCK_M)
    if band is None:
        start = keep_bits + (head * (tiles * (tiles + 1)) + (i * (i + 1) + 2 * j)) * BLOCK_N
    else:
        start = keep_bits + ((head * tiles + i) * band + tl.cast(j, tl.int32) % band) * (2 * BLOCK_N)
    start += part * (2 * BLOCK_M)
    words = tl.reshape(tl.load(start + tl.arange(0, 2 * BLOCK_M)), (BLOCK_M // 16, 1, 8, 1, 4, 1))
    words = tl.reshape(tl.broadcast_to(words, (BLOCK_M // 16, 2, 8, BLOCK_N // 8, 4, 2)), (BLOCK_M, BLOCK_N))
    query, key = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_N)[None, :]
    return words & (1 << (key >> 3) * 4 + (query >> 3 & 1) * 2 + (key & 1)) != 0


@triton.jit
def locate(length: tl.tensor, HEADS: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """This program's batch row, head, their joint index, its place among the head's tiles, and their number."""
    tiles = tl.cdiv(length, BLOCK_N)
    head = tl.program_id(0) // tiles
    return (head // HEADS).to(tl.int64), head % HEADS, head.to(tl.int64), tl.program_id(0) % tiles, tiles


@triton.constexpr_function
def padded(head_dim: int) -> int:
    return max(16, 1 << (head_dim - 1).bit_length())


@triton.jit
def packed_heads(
    qkv: tl.tensor, b: tl.tensor, h: tl.tensor, length: tl.tensor, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tuple:
    """One head's Q, K and V in [B, T, 3, H, Dh], each as (its first token, the stride between tokens)."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    start = qkv + (b * length * (3 * WIDTH) + h * HEAD_DIM)
    return (start, 3 * WIDTH), (start + WIDTH, 3 * WIDTH), (start + 2 * WIDTH, 3 * WIDTH)


@triton.jit
def input_heads(
    inputs: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TOKEN_STRIDES: tl.constexpr,
) -> tl.tuple:
    """The same from (qkv, k, v, strides). The strides between tokens are constants, or the loops' addresses spill."""
    qkv, _k, _v, strides = inputs
    if strides is None:
        heads = packed_heads(qkv, b, h, length, HEADS, HEAD_DIM)
    else:
        heads = ()
        for i in tl.static_range(3):
            heads += ((inputs[i] + b * strides[2 * i] + h.to(tl.int64) * strides[2 * i + 1], TOKEN_STRIDES[i]),)
    return heads


@triton.jit
def _tile(
    tokens: tl.tuple,
    index: tl.tensor,
    length: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    base, stride = tokens
    stride = tl.cast(stride, tl.int64)
    row, dim = tl.arange(0, BLOCK)[:, None], tl.arange(0, padded(HEAD_DIM))[None, :]
    inside = dim < HEAD_DIM
    if RAGGED:
        inside &= row < length - index * BLOCK
    return base + tl.cast(index, tl.int64) * (BLOCK * stride) + row.to(tl.int64) * stride + dim, inside


@triton.jit
def load_tile(
    tokens: tl.tuple,
    index: tl.tensor,
    length: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """The `index`-th BLOCK of one head's `tokens`, a (pointer, stride). Zero past the length or the head size."""
    pointers, inside = _tile(tokens, index, length, HEAD_DIM, BLOCK, RAGGED)
    return tl.load(pointers, inside, other=0.0) if RAGGED or padded(HEAD_DIM) > HEAD_DIM else tl.load(pointers)


@triton.jit
def store_tile(
    tokens: tl.tuple,
    index: tl.tensor,
    values: tl.tensor,
    length: tl.tensor,
    HEAD_DIM: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    pointers, inside = _tile(tokens, index, length, HEAD_DIM, values.shape[0], RAGGED)
    tl.store(pointers, values, inside)


@triton.jit
def load_reach(spans: tl.tensor, batch: tl.tensor, length: tl.tensor, token: tl.tensor) -> tl.tensor:
    return tl.load(spans + (2 * batch + 1) * _span_stride(length) + token)


@triton.jit
def _span_stride(length: tl.tensor) -> tl.tensor:
    return tl.cdiv(length, _SPAN_ALIGNMENT) * _SPAN_ALIGNMENT


@triton.jit
def first_tile(spans: tl.tensor, place: tl.tuple, BLOCK_N: tl.constexpr) -> tl.tensor:
    """The first tile that shares a document with this program's. Earlier ones are skipped."""
    batch, _head, _tiles, i, length = place
    return 0 * i if spans is None else tl.load(spans + 2 * batch * _span_stride(length) + i * BLOCK_N) // BLOCK_N


@triton.jit
def last_tile(spans: tl.tensor, place: tl.tuple, BLOCK_N: tl.constexpr, CAUSAL: tl.constexpr) -> tl.tensor:
    """The last tile of keys that this program's queries can see."""
    batch, _head, tiles, i, length = place
    if CAUSAL:
        last = i
    elif spans is None:
        last = tiles - 1
    else:
        last = (tl.abs(load_reach(spans, batch, length, tl.minimum((i + 1) * BLOCK_N, length) - 1)) - 1) // BLOCK_N
    return last


@triton.jit
def apply_mask(
    scores: tl.tensor,
    spans: tl.tensor,
    place: tl.tuple,
    first_query: tl.tensor,
    first_key: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    RAGGED: tl.constexpr,
    CAUSAL: tl.constexpr,
    DIAGONAL: tl.constexpr,
) -> tl.tensor:
    """A query sees a key if |reach[query]| = reach[key], or under a causal mask if key <= query < reach[key].

    Only a DIAGONAL tile needs the causal test, and without a causal mask DIAGONAL means nothing. `query` and `key`
    count from `first_query` and `first_key`, one down the scores' rows and one along them.
    """
    batch, _head, _tiles, _i, length = place
    if CAUSAL:
        if query.shape[0] == 1:
            # Along a row, bits 1 and 2 of the index come from the thread. Without them it is a literal, not a register.
            first_query, query = first_query + (query & 6), query & ~6
        if DIAGONAL:
            scores = tl.where(key + (first_key - first_query) <= query, scores, -float("inf"))
    if spans is not None:
        reach = load_reach(spans, batch, length, first_key + key)
        if CAUSAL:
            visible = query < reach - first_query
        else:
            visible = tl.abs(load_reach(spans, batch, length, first_query + query)) == reach
        scores = tl.where(visible, scores, -float("inf"))
    elif RAGGED and not CAUSAL:  # keys past the row's end
        scores = tl.where(key < length - first_key, scores, -float("inf"))
    return scores
