"""Three kernels: the gradients' sums of squares, one program that decides the update, and the update.

A launch serves many tensors. Their pointers are its arguments, so nothing is copied to the device at each step, and a
CUDA graph can hold the launch. Each program owns one chunk of one tensor, which a table on the device names.
"""

from typing import Any

import triton
import triton.language as tl

from gpt1_kernels.runtime.launch import kernel

# The columns of that table.
SLOT, FIRST_TILE, SIZE, PLACE, DECAYS, COLUMNS = map(tl.constexpr, range(6))
TILE = tl.constexpr(4096)
# What `adamw_decide_kernel` writes. The first three are the step's report.
RATE, NORM, SKIPPED, DIVISOR, DECISIONS = map(tl.constexpr, range(5))


def _only_candidate(_: Any) -> dict[str, Any]:
    """Nothing is tuned, for every replica of a model must round alike."""
    return {"other": [{"num_warps": 8}]}


@triton.jit
def _pick(pointers: tl.tuple, slot: tl.tensor) -> tl.tensor:
    """A tuple takes only a constant index. These selects are the same in every thread, and happen once a chunk."""
    pointer = pointers[0]
    for i in tl.static_range(1, len(pointers)):
        pointer = tl.where(slot == i, pointers[i], pointer)
    return pointer


@triton.jit
def _load(pointer: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return (tl.load(pointer) if inside is None else tl.load(pointer, inside, other=0.0)).to(tl.float32)


@triton.jit
def _squares(grad: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = _load(grad, inside)
    return values * values


@kernel(grid=lambda a: (a.chunks,), candidates=_only_candidate)
@triton.jit(do_not_specialize=["chunks"], do_not_specialize_on_alignment=["partials"])
def adamw_norm_kernel(partials: tl.tensor, table: tl.tensor, grads: tl.tuple, chunks: tl.tensor) -> None:
    """A program sums the squares of its chunk. Whole tiles have no mask, which keeps their loads 16 bytes wide."""
    row = table + tl.program_id(0) * COLUMNS
    size, offset = tl.load(row + SIZE), tl.arange(0, TILE)
    grad = _pick(grads, tl.load(row + SLOT)) + tl.load(row + FIRST_TILE).to(tl.int64) * TILE
    total = tl.zeros((TILE,), tl.float32)
    for tile in range(size // TILE):
        total += _squares(grad + tile * TILE + offset, None)
    if size % TILE:
        total += _squares(grad + size // TILE * TILE + offset, offset < size % TILE)
    tl.store(partials + tl.program_id(0), tl.sum(total))


@kernel(
    grid=lambda _: (1,),
    candidates=_only_candidate,
    in_place=lambda _: ("applied", "steps", "loss_scale", "streak"),
)
@triton.jit(do_not_specialize=["chunks", "slots", "last_rate", "growth_interval"])
def adamw_decide_kernel(
    decisions: tl.tensor,
    partials: tl.tensor,
    places: tl.tensor,
    rates: tl.tensor,
    applied: tl.tensor,
    steps: tl.tensor,
    loss_scale: tl.tensor,
    streak: tl.tensor,
    chunks: tl.tensor,
    slots: tl.tensor,
    last_rate: tl.tensor,
    growth_interval: tl.tensor,
    clip: tl.tensor,
    SCALE_LOSS: tl.constexpr,
) -> None:
    """The one program finishes the norm, in a fixed order, and moves the counters unless that is not finite."""
    offset, total = tl.arange(0, 1024), tl.zeros((1024,), tl.float32)
    for start in range(0, chunks, 1024):
        total += tl.load(partials + start + offset, start + offset < chunks, other=0.0)
    scale, count, run = tl.load(loss_scale), tl.load(applied), tl.load(streak)
    norm = tl.sqrt_rn(tl.sum(total)) / scale
    finite = norm < float("inf")
    tl.store(decisions + RATE, tl.load(rates + tl.minimum(count, last_rate)))
    tl.store(decisions + NORM, norm)
    tl.store(decisions + SKIPPED, tl.where(finite, 0.0, 1.0))
    tl.store(decisions + DIVISOR, scale * tl.maximum(norm / clip, 1.0))

    tl.debug_barrier()  # every thread has read the counters before one of them writes
    tl.store(applied, count + finite.to(tl.int64))
    if SCALE_LOSS:
        run = tl.where(finite, run + 1, 0)
        tl.store(streak, run)
        tl.store(loss_scale, scale * tl.where(finite, tl.where(run % growth_interval == 0, 2.0, 1.0), 0.5))
    for start in range(0, tl.where(finite, slots, 0), 1024):
        moves = start + offset < slots
        step = steps + tl.load(places + start + offset, moves, other=0)
        tl.store(step, tl.load(step, moves, other=0.0) + 1, moves)


@triton.jit
def _update_tile(tensors: tl.tuple, offset: tl.tensor, inside: tl.tensor, factors: tl.tuple) -> None:
    param, grad, exp_avg, exp_avg_sq = tensors
    unscale, rest_1, rest_2, decay, step_size, rsqrt_correction_2, eps = factors
    weight, g = _load(param + offset, inside), _load(grad + offset, inside) * unscale
    mean, square = _load(exp_avg + offset, inside), _load(exp_avg_sq + offset, inside)
    mean += rest_1 * (g - mean)
    square += rest_2 * (g * g - square)
    weight -= decay * weight + step_size * mean / (tl.sqrt_rn(square) * rsqrt_correction_2 + eps)
    tl.store(param + offset, weight, inside)
    tl.store(exp_avg + offset, mean, inside)
    tl.store(exp_avg_sq + offset, square, inside)


@triton.jit
def _bias_correction(rest: tl.tensor, step: tl.tensor) -> tl.tensor:
    """1 − βˢᵗᵉᵖ, given 1 − β. In fp32 the first steps would lose half their digits to the subtraction."""
    return 1 - tl.exp(step.to(tl.float64) * tl.log(1 - tl.cast(rest, tl.float64)))


@kernel(
    grid=lambda a: (a.chunks,), candidates=_only_candidate, in_place=lambda _: ("weights", "exp_avgs", "exp_avg_sqs")
)
@triton.jit(do_not_specialize=["chunks", "last_rate"])
def adamw_update_kernel(
    table: tl.tensor,
    weights: tl.tuple,
    grads: tl.tuple,
    exp_avgs: tl.tuple,
    exp_avg_sqs: tl.tuple,
    decisions: tl.tensor,
    rates: tl.tensor,
    applied: tl.tensor,
    steps: tl.tensor,
    chunks: tl.tensor,
    last_rate: tl.tensor,
    rest_1: tl.tensor,
    rest_2: tl.tensor,
    eps: tl.tensor,
    weight_decay: tl.tensor,
) -> None:
    """A program clips and applies its chunk.

    `rest_1` and `rest_2` are 1 − β, which fp32 holds to more digits than it could be recovered from β.
    """
    if tl.load(decisions + SKIPPED) != 0:
        return
    row = table + tl.program_id(0) * COLUMNS
    slot, size = tl.load(row + SLOT), tl.load(row + SIZE)
    tensors = _pick(weights, slot), _pick(grads, slot), _pick(exp_avgs, slot), _pick(exp_avg_sqs, slot)

    # The counters have already moved.
    step = tl.load(steps + tl.load(row + PLACE))
    rate = tl.load(rates + tl.minimum(tl.load(applied) - 1, last_rate))
    factors = (
        1 / tl.load(decisions + DIVISOR),
        rest_1,
        rest_2,
        tl.where(tl.load(row + DECAYS) != 0, rate * weight_decay, 0.0),
        (rate / _bias_correction(rest_1, step)).to(tl.float32),
        (1 / tl.sqrt(_bias_correction(rest_2, step))).to(tl.float32),
        eps,
    )
    first, offset = tl.load(row + FIRST_TILE).to(tl.int64) * TILE, tl.arange(0, TILE)
    for tile in range(size // TILE):
        _update_tile(tensors, first + tile * TILE + offset, None, factors)
    if size % TILE:
        _update_tile(tensors, first + size // TILE * TILE + offset, offset < size % TILE, factors)
