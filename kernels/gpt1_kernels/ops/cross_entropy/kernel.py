"""Turns a chunk of logits into its losses and, in place, its gradient."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.common.constants import LOG2_E
from gpt1_kernels.runtime.launch import kernel


@triton.jit
def _load_piece(
    row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, STRIDE: tl.constexpr, PIECE: tl.constexpr
) -> tl.tensor:
    """Loads are masked by the padded width, which keeps them 16 bytes wide. The padding then becomes -inf."""
    column = start + tl.arange(0, PIECE)
    logits = tl.load(row + column, column < STRIDE, other=0.0).to(tl.float32)
    return tl.where(column < VOCAB, logits, -float("inf"))


@triton.jit
def _plain_sum(logits: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(start + tl.arange(0, logits.shape[0]) < VOCAB, logits, 0.0))


@triton.jit
def _store_piece(row: tl.tensor, start: tl.tensor, values: tl.tensor, STRIDE: tl.constexpr) -> None:
    """What lands in the padding does not matter: it meets zero rows of the head."""
    column = start + tl.arange(0, values.shape[0])
    tl.store(row + column, values, column < STRIDE)


def _candidates(a: Any) -> dict[str, Any]:
    def config(piece: int, held: int, lanes: int = 32) -> dict[str, int]:
        piece = min(triton.next_power_of_2(a.STRIDE), piece)
        return {
            "PIECE": piece,
            "HELD": min(held, triton.cdiv(a.STRIDE, piece)),
            "num_warps": max(piece // 8 // lanes, 1),
        }

    worth_timing = a.STRIDE > 4096 and a.rows >= 1024  # fewer rows would leave SMs idle
    held = 5 if a.STRIDE <= 5 * 8192 else 4  # the loops over a longer row need registers too
    return {
        "amd": [config(8192, 5, lanes=64)],
        "interpreter": [config(8192, 5)],
        "other": [config(8192, held)] + [config(4096, 1)] * worth_timing,
    }


@kernel(
    grid=lambda a: (a.rows,),
    candidates=_candidates,
    key=("VOCAB", "STRIDE", "SMOOTHING"),
    in_place=lambda a: () if a.weights is None else ("logits",),
    writes=("losses",),
)
@triton.jit(do_not_specialize=["rows"])
def cross_entropy_kernel(
    logits: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    rows: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    SMOOTHING: tl.constexpr,
    PIECE: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    """A program owns one row. A negative label is ignored; without `weights` no gradient is written.

    The first HELD pieces stay in registers between the softmax's sum and the gradient, so they are read once. That is
    all of GPT-1's vocabulary. Pieces past those are read twice.
    """
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * STRIDE
    label = tl.load(labels + index)
    counted = (label >= 0) & (label < VOCAB)
    label_logit = tl.load(row + label, counted, other=0.0).to(tl.float32)

    held: tl.tuple = ()
    peaks = tl.full((PIECE,), -3e38, tl.float32)  # finite, as a bias of -inf may rule out every held column
    plain_sum = tl.zeros((), tl.float32)
    for i in tl.static_range(HELD):
        held += (_load_piece(row, i * PIECE, VOCAB, STRIDE, PIECE),)
        peaks = tl.maximum(peaks, held[i])
        if SMOOTHING > 0:
            plain_sum += _plain_sum(held[i], i * PIECE, VOCAB)
    held_max = tl.max(peaks)
    exps: tl.tuple = ()
    sums = tl.zeros((PIECE,), tl.float32)
    for i in tl.static_range(HELD):
        exps += (tl.exp2((held[i] - held_max) * LOG2_E),)
        sums += exps[i]

    row_max, row_sum = held_max, tl.sum(sums)
    for start in range(HELD * PIECE, VOCAB, PIECE):
        piece = _load_piece(row, start, VOCAB, STRIDE, PIECE)
        new_max = tl.maximum(row_max, tl.max(piece))
        row_sum = row_sum * tl.exp2((row_max - new_max) * LOG2_E) + tl.sum(tl.exp2((piece - new_max) * LOG2_E))
        row_max = new_max
        if SMOOTHING > 0:
            plain_sum += _plain_sum(piece, start, VOCAB)
    expected = (1 - SMOOTHING) * label_logit + SMOOTHING / VOCAB * plain_sum
    tl.store(losses + index, tl.where(counted, row_max - expected + tl.log(row_sum), 0.0))

    if weights is not None:
        # The gradient is weight (softmax - smoothing / vocabulary), less weight (1 - smoothing) at the label.
        weight = tl.where(counted, tl.load(weights + index), 0.0)
        per_exp, spread = weight / row_sum, weight * (SMOOTHING / VOCAB)
        per_held = per_exp * tl.exp2((held_max - row_max) * LOG2_E)
        tl.debug_barrier()  # every thread has read the label's logit before one of them overwrites it
        for i in tl.static_range(HELD):
            _store_piece(row, i * PIECE, exps[i] * per_held - spread, STRIDE)
        for start in range(HELD * PIECE, VOCAB, PIECE):
            again = tl.exp2((_load_piece(row, start, VOCAB, STRIDE, PIECE) - row_max) * LOG2_E)
            _store_piece(row, start, again * per_exp - spread, STRIDE)
        tl.debug_barrier()  # the label's own value lands last
        at_label = tl.exp2((label_logit - row_max) * LOG2_E) * per_exp - spread
        tl.store(row + label, at_label - weight * (1 - SMOOTHING), counted)


def score_rows(
    logits: Tensor, labels: Tensor, weights: Tensor | None, losses: Tensor, vocab: int, smoothing: float
) -> None:
    rows, stride = logits.shape
    cross_entropy_kernel(
        logits=logits,
        labels=labels,
        weights=weights,
        losses=losses,
        rows=rows,
        VOCAB=vocab,
        STRIDE=stride,
        SMOOTHING=smoothing,
    )
