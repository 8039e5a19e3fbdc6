"""LayerNorm(residual + dropout(x + x_bias)), one pass each way, with whole rows in registers.

Forward keeps the normalised row, not its input: it is bounded by sqrt(width), so it fits fp16, with three more bits
than bf16. Backward needs nothing else, and the next layer can rebuild its residual from it with those bits intact.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.dropout.kernel import drop, row_bits
from gpt1_kernels.dropout.seed import Dropout
from gpt1_kernels.runtime import devices
from gpt1_kernels.runtime.compiling import launcher
from gpt1_kernels.runtime.launch import kernel
from gpt1_kernels.runtime.rows import columns, load_rows, load_vector, piece_width, store_piece
from gpt1_kernels.runtime.sums import finish_sums


def _candidates(a: Any) -> dict[str, Any]:
    """A thread takes 8 columns of each piece. Up to 1,024 columns a row is then one warp's, and needs no barrier."""

    def config(warps: int, stages: int) -> dict[str, int]:
        return {"ROWS": max(warps * 256 // a.PIECE, 1), "STAGES": stages, "num_warps": max(warps, a.PIECE // 256)}

    if a.WIDTH > 1024:  # staging such rows would fill the shared memory
        return {"interpreter": [{"ROWS": 16, "STAGES": 1}], "other": [config(4, 1)]}
    return {
        "interpreter": [{"ROWS": 128, "STAGES": 1}],
        "amd": [config(8, 1) | {"num_warps": 4}],
        "other": [config(4, 3), config(4, 4), config(4, 1)],
    }


@kernel(grid=lambda a: (a.programs,), candidates=_candidates)
@triton.jit(do_not_specialize=["site", "rows", "programs"])
def layer_norm_forward_kernel(
    x: tl.tensor,
    x_bias: tl.tensor,
    residual: tl.tensor,
    residual_weight: tl.tensor,
    residual_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    normalised: tl.tensor,
    inverse_std: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    rows: tl.tensor,
    programs: tl.tensor,
    eps: tl.tensor,
    KEEP: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program loads the parameters once, then takes every `programs`-th tile of ROWS rows."""
    gain, shift = load_vector(weight, WIDTH, PIECE), load_vector(bias, WIDTH, PIECE)
    if x_bias is not None:
        x_shift = load_vector(x_bias, WIDTH, PIECE)
    if residual_weight is not None:
        last_gain, last_shift = load_vector(residual_weight, WIDTH, PIECE), load_vector(residual_bias, WIDTH, PIECE)
    if seed is not None:
        key = tl.load(seed)

    for start in tl.range(tl.program_id(0) * ROWS, rows, programs * ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)
        live = row < rows
        branch, stream = load_rows(x, row, live, WIDTH, PIECE), load_rows(residual, row, live, WIDTH, PIECE)
        if seed is not None:
            bits = row_bits(key, site, row, KEEP, PIECE)

        totals: tl.tuple = ()
        sums = tl.zeros((ROWS, PIECE), tl.float32)
        for i in tl.static_range(len(gain)):
            total = branch[i] if x_bias is None else branch[i] + x_shift[i]
            if seed is not None:
                total = drop(total, bits, i, KEEP)
            total += stream[i] if residual_weight is None else stream[i] * last_gain[i] + last_shift[i]
            totals += (total,)
            sums += total
        mean = tl.sum(sums, 1)[:, None] * (1 / WIDTH)

        centred: tl.tuple = ()
        squares = tl.zeros((ROWS, PIECE), tl.float32)
        for i in tl.static_range(len(gain)):
            piece = tl.where(columns(i, PIECE) < WIDTH, totals[i] - mean, 0.0)
            centred += (piece,)
            squares += piece * piece
        scale = tl.rsqrt(tl.sum(squares, 1) * (1 / WIDTH) + eps)

        for i in tl.static_range(len(gain)):
            unit = centred[i] * scale[:, None]
            store_piece(out, row, live, i, unit * gain[i] + shift[i], WIDTH)
            if normalised is not None:
                store_piece(normalised, row, live, i, unit, WIDTH)
        if normalised is not None:
            tl.store(inverse_std + row, scale, live)


@triton.jit
def _store_sums(sums: tl.tensor, pieces: tl.tuple, WIDTH: tl.constexpr) -> None:
    for i in tl.static_range(len(pieces)):
        column = columns(i, pieces[i].shape[1])
        tl.store(sums + column, tl.sum(pieces[i], 0)[None, :], column < WIDTH)


@kernel(grid=lambda a: (a.programs,), candidates=_candidates)
@triton.jit(do_not_specialize=["site", "rows", "programs"])
def layer_norm_backward_kernel(
    grad: tl.tensor,
    normalised: tl.tensor,
    inverse_std: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    grad_residual: tl.tensor,
    partial: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    rows: tl.tensor,
    programs: tl.tensor,
    KEEP: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Tiled as forward. The three parameter gradients are summed in registers, and leave as one row a program.

    With n the normalised row and g = grad * weight, the sum's gradient is (g - mean(g) - n mean(g n)) / std.
    """
    gain = load_vector(weight, WIDTH, PIECE)
    if seed is not None:
        key = tl.load(seed)
    zeros: tl.tuple = ()
    for _ in tl.static_range(len(gain)):
        zeros += (tl.zeros((ROWS, PIECE), tl.float32),)
    x_bias_sums, weight_sums, bias_sums = zeros, zeros, zeros

    for start in tl.range(tl.program_id(0) * ROWS, rows, programs * ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)
        live = row < rows
        upstream, unit = load_rows(grad, row, live, WIDTH, PIECE), load_rows(normalised, row, live, WIDTH, PIECE)
        scale = tl.load(inverse_std + row, live, other=0.0)[:, None]
        if seed is not None:
            bits = row_bits(key, site, row, KEEP, PIECE)

        plain, weighted = zeros[0], zeros[0]
        for i in tl.static_range(len(gain)):
            plain += upstream[i] * gain[i]
            weighted += upstream[i] * unit[i] * gain[i]
        mean = tl.sum(plain, 1)[:, None] * (1 / WIDTH)
        projection = tl.sum(weighted, 1)[:, None] * (1 / WIDTH)

        new_x_bias: tl.tuple = ()
        new_weight: tl.tuple = ()
        new_bias: tl.tuple = ()
        for i in tl.static_range(len(gain)):
            result = (upstream[i] * gain[i] - mean - unit[i] * projection) * scale
            store_piece(grad_residual, row, live, i, result, WIDTH)
            if seed is not None:
                result = drop(result, bits, i, KEEP)
            if grad_x is not None:
                store_piece(grad_x, row, live, i, result, WIDTH)
            new_x_bias += (x_bias_sums[i] + result,)
            new_weight += (weight_sums[i] + upstream[i] * unit[i],)
            new_bias += (bias_sums[i] + upstream[i],)
        x_bias_sums, weight_sums, bias_sums = new_x_bias, new_weight, new_bias

    if partial is not None:
        mine = partial + tl.program_id(0) * (3 * WIDTH)
        _store_sums(mine, x_bias_sums, WIDTH)
        _store_sums(mine + WIDTH, weight_sums, WIDTH)
        _store_sums(mine + 2 * WIDTH, bias_sums, WIDTH)


def _programs(x: Tensor, rows: int, each: int) -> int:
    """`each` is how many programs the registers of one multiprocessor hold."""
    return devices.resident_programs(x, (rows + 15) // 16, each)


def forward(
    x: Tensor,
    x_bias: Tensor | None,
    residual: tuple[Tensor, Tensor | None, Tensor | None],
    weight: Tensor,
    bias: Tensor,
    dropout: Dropout,
    eps: float,
    dtype: torch.dtype,
    save: bool = True,
) -> tuple[Tensor, Any, Any]:
    """The output in `dtype`; with `save`, the normalised rows and 1 / std too. All tensors are contiguous.

    `residual` is (the residual, None, None), or the normalised rows, weight and bias of the LayerNorm that made it.
    """
    width = x.shape[-1]
    rows = x.numel() // width
    out, normalised, inverse_std = torch.empty_like(x, dtype=dtype), None, None
    if save:
        normalised = torch.empty_like(x, dtype=torch.float32 if x.dtype == torch.float32 else torch.float16)
        inverse_std = x.new_empty(rows, dtype=torch.float32)
    layer_norm_forward_kernel(
        *(x, x_bias, *residual, weight, bias, out, normalised, inverse_std, dropout.seed, dropout.site),
        *(rows, _programs(x, rows, each=3), eps, dropout.keep, width, piece_width(width)),
    )
    return out, normalised, inverse_std


def backward(
    grad: Tensor,
    normalised: Tensor,
    inverse_std: Tensor,
    weight: Tensor,
    dropout: Dropout,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype,
    sums: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of x and the residual, which are one tensor where they are equal.

    With `sums`, also partial sums of the gradients of x_bias, weight and bias, side by side.
    """
    width = grad.shape[-1]
    rows = grad.numel() // width
    programs = _programs(grad, rows, each=2)
    grad_residual = torch.empty_like(grad, dtype=residual_dtype)
    grad_x = None if dropout.seed is None and x_dtype == residual_dtype else torch.empty_like(grad, dtype=x_dtype)
    partial = inverse_std.new_empty(programs, 3 * width) if sums else None
    layer_norm_backward_kernel(
        *(grad, normalised, inverse_std, weight, grad_x, grad_residual, partial, dropout.seed, dropout.site),
        *(rows, programs, dropout.keep, width, piece_width(width)),
    )
    return grad_residual if grad_x is None else grad_x, grad_residual, partial


@launcher
def layer_norm_forward(
    x: Tensor,
    residual: Tensor,
    x_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    seed: Tensor | None,
    keep: int,
    eps: float,
    save: bool,
) -> tuple[Tensor | None, ...]:
    x, residual, weight, bias = x.contiguous(), residual.contiguous(), weight.contiguous(), bias.contiguous()
    x_bias = None if x_bias is None else x_bias.contiguous()
    return forward(x, x_bias, (residual, None, None), weight, bias, Dropout(seed, 0, keep), eps, residual.dtype, save)


@launcher
def layer_norm_backward(
    grad: Tensor,
    normalised: Tensor,
    inverse_std: Tensor,
    weight: Tensor,
    seed: Tensor | None,
    keep: int,
    x_dtype: torch.dtype,
    sums: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of x (None where it equals the next), the residual, and x_bias, weight and bias end to end."""
    grad_x, grad_residual, partial = backward(
        *(grad.contiguous(), normalised, inverse_std, weight.contiguous()),
        *(Dropout(seed, 0, keep), x_dtype, grad.dtype, sums),
    )
    return None if grad_x is grad_residual else grad_x, grad_residual, finish_sums((partial,), weight.dtype)
