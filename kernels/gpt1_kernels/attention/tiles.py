"""What the attention passes share: how a head is cut into tiles, and which scores in a tile count.

Q, K and V are read where the projection left them, [B, T, 3, H, Dh]. A tile of scores is BLOCK queries by BLOCK keys.
The grid is one axis, with one head's tiles next to each other, so that they find its keys and values in the L2 cache.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.attention.spans import SPAN_ALIGNMENT
from gpt1_kernels.dropout.kernel import draw_words
from gpt1_kernels.runtime.backend import full_precision

_SPAN_ALIGNMENT = tl.constexpr(SPAN_ALIGNMENT)


class Shape(NamedTuple):
    """The last arguments of every attention kernel."""

    batch: int
    length: int
    heads: int
    head_size: int
    block: int
    ragged: bool  # the last tile is not full
    precision: str

    @classmethod
    def of(cls, qkv: Tensor) -> "Shape":
        batch, length, _, heads, head_size = qkv.shape
        block = 32 if qkv.dtype == torch.float32 else 64
        precision = "tf32" if qkv.dtype == torch.float32 and not full_precision(qkv.dtype) else "ieee"
        return cls(batch, length, heads, head_size, block, length % block != 0, precision)

    @property
    def tiles(self) -> int:
        return (self.length + self.block - 1) // self.block


def grid(a: Any) -> tuple[int]:
    return (a.batch * a.HEADS * triton.cdiv(a.length, a.BLOCK),)


def draw_keep_bits(seed: Tensor, site: int, shape: Shape, keep: int) -> Tensor:
    """One bit a score, made once for all three passes, and only for tiles on or under the diagonal.

    A row of the result is one tile, in the order that `keep_mask` gives.
    """
    tiles = shape.batch * shape.heads * (shape.tiles * (shape.tiles + 1) // 2)
    return draw_words(seed, site, tiles, 2 * shape.block, keep)


@triton.jit
def keep_mask(
    bits: tl.tensor,
    head: tl.tensor,
    tiles: tl.tensor,
    step: tl.tensor,
    j: tl.tensor,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Which scores dropout keeps, as [query, key], for the `step`-th QUERIES queries and key tile j.

    Tensor cores leave query 16w + 8a + r and key 8n + 2t + e in register 4n + 2a + e of thread 32w + 4r + t. The same
    two numbers are the score's bit and word, so a thread loads one word and tests its bits in order.
    """
    step = tl.cast(step, tl.int32)
    i, part = step // (BLOCK // QUERIES), step % (BLOCK // QUERIES)
    start = bits + (head * (tiles * (tiles + 1)) + (i * (i + 1) + 2 * j)) * BLOCK + part * (2 * QUERIES)
    words = tl.reshape(tl.load(start + tl.arange(0, 2 * QUERIES)), (QUERIES // 16, 1, 8, 1, 4, 1))
    words = tl.reshape(tl.broadcast_to(words, (QUERIES // 16, 2, 8, BLOCK // 8, 4, 2)), (QUERIES, BLOCK))
    query, key = tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    return words & (1 << (key >> 3) * 4 + (query >> 3 & 1) * 2 + (key & 1)) != 0


@triton.jit
def locate(length: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's batch row, head, their joint index, its place among the head's tiles, and their number."""
    tiles = tl.cdiv(length, BLOCK)
    head = tl.program_id(0) // tiles
    return (head // HEADS).to(tl.int64), head % HEADS, head.to(tl.int64), tl.program_id(0) % tiles, tiles


@triton.constexpr_function
def padded(head_size: int) -> int:
    return max(16, 1 << (head_size - 1).bit_length())


@triton.jit
def _tile(
    base: tl.tensor,
    index: tl.tensor,
    length: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    row, dim = tl.arange(0, BLOCK)[:, None], tl.arange(0, padded(SIZE))[None, :]
    inside = dim < SIZE
    if RAGGED:
        inside &= row < length - index * BLOCK
    return base + tl.cast(index, tl.int64) * (BLOCK * STRIDE) + row.to(tl.int64) * STRIDE + dim, inside


@triton.jit
def load_tile(
    base: tl.tensor,
    index: tl.tensor,
    length: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """The `index`-th BLOCK tokens of one head, whose tokens lie STRIDE apart. Zero past the length or the head size."""
    pointers, inside = _tile(base, index, length, STRIDE, SIZE, BLOCK, RAGGED)
    return tl.load(pointers, inside, other=0.0) if RAGGED or padded(SIZE) > SIZE else tl.load(pointers)


@triton.jit
def store_tile(
    base: tl.tensor,
    index: tl.tensor,
    values: tl.tensor,
    length: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    pointers, inside = _tile(base, index, length, STRIDE, SIZE, values.shape[0], RAGGED)
    tl.store(pointers, values, inside)


@triton.jit
def first_tile(spans: tl.tensor, batch: tl.tensor, length: tl.tensor, i: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The first tile of keys that query tile i can see. Earlier ones hold other documents, and are skipped."""
    first = 0 * i
    if spans is not None:
        first = tl.load(spans + 2 * batch * _span_stride(length) + i * BLOCK) // BLOCK
    return first


@triton.jit
def load_reach(spans: tl.tensor, batch: tl.tensor, length: tl.tensor, key: tl.tensor) -> tl.tensor:
    """For each key, the end of the queries that see it."""
    return tl.load(spans + (2 * batch + 1) * _span_stride(length) + key)


@triton.jit
def _span_stride(length: tl.tensor) -> tl.tensor:
    return tl.cdiv(length, _SPAN_ALIGNMENT) * _SPAN_ALIGNMENT


@triton.jit
def hide(
    scores: tl.tensor,
    spans: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    DIAGONAL: tl.constexpr,
) -> tl.tensor:
    """A query sees a key if key <= query < reach[key]. Only diagonal tiles need the first test.

    `query` and `key` count from `first_query` and `first_key`, one down the scores' rows and one along them.
    """
    if query.shape[0] == 1:
        # Along a row, bits 1 and 2 of the index come from the thread. Without them it is a literal, not a register.
        first_query, query = first_query + (query & 6), query & ~6
    if DIAGONAL:
        scores = tl.where(key + (first_key - first_query) <= query, scores, -float("inf"))
    if spans is not None:
        reach = load_reach(spans, batch, length, first_key + key)
        scores = tl.where(query < reach - first_query, scores, -float("inf"))
    return scores
