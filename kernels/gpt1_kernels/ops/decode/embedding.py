"""The start of a decode step: each row's new token is embedded and counted."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.runtime.launch import kernel


@kernel(
    grid=lambda a: (a.rows,),
    candidates=lambda a: {"other": [{"num_warps": max(4, a.BLOCK // 512)}]},
    in_place=lambda _: ("lengths",),
)
@triton.jit(do_not_specialize=["rows"])
def decode_embedding_kernel(
    ids: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    VOCAB: tl.constexpr,
    POSITIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program embeds one row's new token, whose position is the row's length, and counts it."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token, position = tl.load(ids + row).to(tl.int64), tl.load(lengths + row)
    inside = column < WIDTH
    # An id or a position outside its table never becomes an address. It gives NaN, which reaches the logits.
    valid = inside & (token >= 0) & (token < VOCAB) & (position >= 0) & (position < POSITIONS)
    x = tl.load(tokens + token * WIDTH + column, valid, other=0.0).to(tl.float32)
    x += tl.load(positions + position.to(tl.int64) * WIDTH + column, valid, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, tl.where(valid, x, float("nan")), inside)
    tl.debug_barrier()  # every thread has read the length before one overwrites it
    tl.store(lengths + row, position + 1)


def embed(*, ids: Tensor, tokens: Tensor, positions: Tensor, lengths: Tensor) -> Tensor:
    """[rows] -> [rows, D], in fp32. Adds 1 to `lengths`."""
    rows, (vocab, width) = len(ids), tokens.shape
    out = tokens.new_empty(rows, width, dtype=torch.float32)
    sizes = {"VOCAB": vocab, "POSITIONS": len(positions), "WIDTH": width, "BLOCK": triton.next_power_of_2(width)}
    decode_embedding_kernel(ids=ids, tokens=tokens, positions=positions, lengths=lengths, out=out, rows=rows, **sizes)
    return out
