"""LayerNorm(residual + dropout(x + x_bias)), one pass each way, with whole rows in registers.

Forward keeps x_hat, the normalised row, and not its input: x_hat is bounded by sqrt(width), so it fits fp16, with three
more bits than bf16. Backward needs nothing else, and a post-norm block rebuilds its residual from it with those bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.common.dropout_bits import drop, row_bits
from gpt1_kernels.common.rows import columns, load_rows, load_vector, piece_width, store_piece
from gpt1_kernels.common.sums import finish_sums
from gpt1_kernels.runtime import devices
from gpt1_kernels.runtime.launch import contiguous, kernel
from gpt1_kernels.runtime.records import launcher

_KEY = ("KEEP_THRESHOLD", "WIDTH", "PIECE")
_MOST_STAGED = 90 * 1024  # bytes; an RTX card gives a program 99 KB of shared memory


def _candidates(a: Any, *inputs: Tensor | None) -> dict[str, Any]:
    """A thread takes 8 columns of each piece. Up to 1,024 columns a row is then one warp's, and needs no barrier.

    All but one of the stages hold a tile of each of the `inputs` in shared memory.
    """

    def config(warps: int, stages: int) -> dict[str, int]:
        return {"ROWS": max(warps * 256 // a.PIECE, 1), "STAGES": stages, "num_warps": max(warps, a.PIECE // 256)}

    if a.WIDTH > 1024:  # staging such rows would fill the shared memory
        return {"interpreter": [{"ROWS": 16, "STAGES": 1}], "other": [config(4, 1)]}
    tile = config(4, 1)["ROWS"] * triton.cdiv(a.WIDTH, a.PIECE) * a.PIECE
    stage_bytes = tile * sum(x.dtype.itemsize for x in inputs if x is not None)
    return {
        "interpreter": [{"ROWS": 128, "STAGES": 1}],
        "amd": [config(8, 1) | {"num_warps": 4}],
        "other": [config(4, stages) for stages in (3, 4, 1) if (stages - 1) * stage_bytes <= _MOST_STAGED],
    }


@kernel(
    grid=lambda a: (a.programs,),
    candidates=lambda a: _candidates(a, a.x, a.residual),
    key=_KEY,
    writes=("out", "sum_out", "x_hat", "rstd"),
)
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
    sum_out: tl.tensor,
    x_hat: tl.tensor,
    rstd: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    rows: tl.tensor,
    programs: tl.tensor,
    eps: tl.tensor,
    KEEP_THRESHOLD: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program loads the parameters once, then takes every `programs`-th tile of ROWS rows."""
    gain = load_vector(weight, WIDTH, PIECE)
    if bias is not None:
        shift = load_vector(bias, WIDTH, PIECE)
    if x_bias is not None:
        x_shift = load_vector(x_bias, WIDTH, PIECE)
    if residual_weight is not None:
        last_gain = load_vector(residual_weight, WIDTH, PIECE)
    if residual_bias is not None:
        last_shift = load_vector(residual_bias, WIDTH, PIECE)
    if seed is not None:
        philox_key = tl.load(seed)

    for start in tl.range(tl.program_id(0) * ROWS, rows, programs * ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)
        live = row < rows
        branch = load_rows(x, row, live, WIDTH, PIECE)
        if residual is not None:
            stream = load_rows(residual, row, live, WIDTH, PIECE)
        if seed is not None:
            keep_bits = row_bits(philox_key, site, row, KEEP_THRESHOLD, PIECE)

        totals: tl.tuple = ()
        sums = tl.zeros((ROWS, PIECE), tl.float32)
        for i in tl.static_range(len(gain)):
            total = branch[i] if x_bias is None else branch[i] + x_shift[i]
            if seed is not None:
                total = drop(total, keep_bits, i, KEEP_THRESHOLD)
            if residual is not None:
                skip = stream[i] if residual_weight is None else stream[i] * last_gain[i]
                total += skip if residual_bias is None else skip + last_shift[i]
            if sum_out is not None:
                store_piece(sum_out, row, live, i, total, WIDTH)
            totals += (total,)
            sums += total
        mean = tl.sum(sums, 1)[:, None] * (1 / WIDTH)

        centred: tl.tuple = ()
        squares = tl.zeros((ROWS, PIECE), tl.float32)
        for i in tl.static_range(len(gain)):
            piece = tl.where(columns(i, PIECE) < WIDTH, totals[i] - mean, 0.0)
            centred += (piece,)
            squares += piece * piece
        row_rstd = tl.rsqrt(tl.sum(squares, 1) * (1 / WIDTH) + eps)

        for i in tl.static_range(len(gain)):
            row_hat = centred[i] * row_rstd[:, None]
            store_piece(out, row, live, i, row_hat * gain[i] if bias is None else row_hat * gain[i] + shift[i], WIDTH)
            if x_hat is not None:
                store_piece(x_hat, row, live, i, row_hat, WIDTH)
        if x_hat is not None:
            tl.store(rstd + row, row_rstd, live)


@triton.jit
def _store_sums(sums: tl.tensor, pieces: tl.tuple, WIDTH: tl.constexpr) -> None:
    for i in tl.static_range(len(pieces)):
        column = columns(i, pieces[i].shape[1])
        tl.store(sums + column, tl.sum(pieces[i], 0)[None, :], column < WIDTH)


@kernel(
    grid=lambda a: (a.programs,),
    candidates=lambda a: _candidates(a, a.grad, a.grad_sum, a.x_hat),
    key=_KEY,
    writes=("grad_x", "grad_residual", "partial"),
)
@triton.jit(do_not_specialize=["site", "rows", "programs"])
def layer_norm_backward_kernel(
    grad: tl.tensor,
    grad_sum: tl.tensor,
    x_hat: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    grad_x: tl.tensor,
    grad_residual: tl.tensor,
    partial: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    rows: tl.tensor,
    programs: tl.tensor,
    KEEP_THRESHOLD: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Tiled as forward. The three parameter gradients are summed in registers, and leave as one row a program.

    With g = grad * weight, the sum's gradient is rstd (g - mean(g) - x_hat mean(g x_hat)), plus `grad_sum` if the sum
    was an output too.
    """
    gain = load_vector(weight, WIDTH, PIECE)
    if seed is not None:
        philox_key = tl.load(seed)
    zeros: tl.tuple = ()
    for _ in tl.static_range(len(gain)):
        zeros += (tl.zeros((ROWS, PIECE), tl.float32),)
    x_bias_sums, weight_sums, bias_sums = zeros, zeros, zeros

    for start in tl.range(tl.program_id(0) * ROWS, rows, programs * ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)
        live = row < rows
        grad_out, row_hat = load_rows(grad, row, live, WIDTH, PIECE), load_rows(x_hat, row, live, WIDTH, PIECE)
        if grad_sum is not None:
            from_sum = load_rows(grad_sum, row, live, WIDTH, PIECE)
        row_rstd = tl.load(rstd + row, live, other=0.0)[:, None]
        if seed is not None:
            keep_bits = row_bits(philox_key, site, row, KEEP_THRESHOLD, PIECE)

        plain, weighted = zeros[0], zeros[0]
        for i in tl.static_range(len(gain)):
            plain += grad_out[i] * gain[i]
            weighted += grad_out[i] * row_hat[i] * gain[i]
        mean = tl.sum(plain, 1)[:, None] * (1 / WIDTH)
        projection = tl.sum(weighted, 1)[:, None] * (1 / WIDTH)

        new_x_bias: tl.tuple = ()
        new_weight: tl.tuple = ()
        new_bias: tl.tuple = ()
        for i in tl.static_range(len(gain)):
            result = (grad_out[i] * gain[i] - mean - row_hat[i] * projection) * row_rstd
            if grad_sum is not None:
                result += from_sum[i]
            store_piece(grad_residual, row, live, i, result, WIDTH)
            if seed is not None:
                result = drop(result, keep_bits, i, KEEP_THRESHOLD)
            if grad_x is not None:
                store_piece(grad_x, row, live, i, result, WIDTH)
            new_x_bias += (x_bias_sums[i] + result,)
            new_weight += (weight_sums[i] + grad_out[i] * row_hat[i],)
            new_bias += (bias_sums[i] + grad_out[i],)
        x_bias_sums, weight_sums, bias_sums = new_x_bias, new_weight, new_bias

    if partial is not None:
        mine = partial + tl.program_id(0) * (3 * WIDTH)
        _store_sums(mine, x_bias_sums, WIDTH)
        _store_sums(mine + WIDTH, weight_sums, WIDTH)
        _store_sums(mine + 2 * WIDTH, bias_sums, WIDTH)


def _programs(x: Tensor, rows: int, each: int) -> int:
    """`each` is how many programs the registers of one SM hold."""
    return devices.resident_programs(x, (rows + 15) // 16, each)


class Output(NamedTuple):
    out: Tensor
    sum: Tensor | None  # what was normalised
    x_hat: Tensor | None
    rstd: Tensor | None


class NormPartialGrads(NamedTuple):
    x: Tensor  # the same tensor as `residual`, where they are equal
    residual: Tensor
    partial: Tensor | None  # partial sums of the gradients of x_bias, weight and bias, side by side


def forward(
    *,
    x: Tensor,
    x_bias: Tensor | None,
    residual: Tensor | None,
    residual_weight: Tensor | None = None,
    residual_bias: Tensor | None = None,
    weight: Tensor,
    bias: Tensor | None,
    dropout: Dropout,
    eps: float,
    out_dtype: torch.dtype,
    sum_dtype: torch.dtype | None = None,
    save: bool = True,
) -> Output:
    """The sum is written if `sum_dtype` is given, and x_hat and rstd if `save`.

    With `residual_weight`, `residual` is the x_hat of the LayerNorm that has that gain, and `residual_bias` if any.
    """
    x, width = x.contiguous(), x.shape[-1]
    rows = x.numel() // width
    output = Output(
        out=torch.empty_like(x, dtype=out_dtype),
        sum=None if sum_dtype is None else torch.empty_like(x, dtype=sum_dtype),
        x_hat=torch.empty_like(x, dtype=torch.float32 if x.dtype == torch.float32 else torch.float16) if save else None,
        rstd=x.new_empty(rows, dtype=torch.float32) if save else None,
    )
    layer_norm_forward_kernel(
        x=x,
        x_bias=contiguous(x_bias),
        residual=contiguous(residual),
        residual_weight=contiguous(residual_weight),
        residual_bias=contiguous(residual_bias),
        weight=weight.contiguous(),
        bias=contiguous(bias),
        out=output.out,
        sum_out=output.sum,
        x_hat=output.x_hat,
        rstd=output.rstd,
        seed=dropout.seed,
        site=dropout.site,
        rows=rows,
        programs=_programs(x, rows, each=3),
        eps=eps,
        KEEP_THRESHOLD=dropout.keep_threshold,
        WIDTH=width,
        PIECE=piece_width(width),
    )
    return output


def backward(
    *,
    grad: Tensor,
    grad_sum: Tensor | None = None,
    x_hat: Tensor,
    rstd: Tensor,
    weight: Tensor,
    dropout: Dropout,
    x_dtype: torch.dtype,
    residual_dtype: torch.dtype,
    sum_vectors: bool,
) -> NormPartialGrads:
    grad, width = grad.contiguous(), grad.shape[-1]
    rows = grad.numel() // width
    programs = _programs(grad, rows, each=2)
    grad_residual = torch.empty_like(grad, dtype=residual_dtype)
    grad_x = None if dropout.seed is None and x_dtype == residual_dtype else torch.empty_like(grad, dtype=x_dtype)
    partial = rstd.new_empty(programs, 3 * width) if sum_vectors else None
    layer_norm_backward_kernel(
        grad=grad,
        grad_sum=contiguous(grad_sum),
        x_hat=x_hat,
        rstd=rstd,
        weight=weight.contiguous(),
        grad_x=grad_x,
        grad_residual=grad_residual,
        partial=partial,
        seed=dropout.seed,
        site=dropout.site,
        rows=rows,
        programs=programs,
        KEEP_THRESHOLD=dropout.keep_threshold,
        WIDTH=width,
        PIECE=piece_width(width),
    )
    return NormPartialGrads(grad_residual if grad_x is None else grad_x, grad_residual, partial)


layer_norm_forward = launcher(forward, "layer_norm_forward")


class NormGrads(NamedTuple):
    x: Tensor | None  # None where it equals the residual's: a custom op's results may not share memory
    residual: Tensor
    vectors: Tensor | None  # those of x_bias, weight and bias, end to end


@launcher
def layer_norm_backward(
    *,
    grad: Tensor,
    grad_sum: Tensor | None,
    x_hat: Tensor,
    rstd: Tensor,
    weight: Tensor,
    dropout: Dropout,
    x_dtype: torch.dtype,
    sum_vectors: bool,
) -> NormGrads:
    """`backward` for the op on its own, which finishes its sums at once."""
    saved: dict[str, Any] = {"x_hat": x_hat, "rstd": rstd, "weight": weight, "dropout": dropout}
    grad_x, grad_residual, partial = backward(
        grad=grad, grad_sum=grad_sum, **saved, x_dtype=x_dtype, residual_dtype=grad.dtype, sum_vectors=sum_vectors
    )
    return NormGrads(None if grad_x is grad_residual else grad_x, grad_residual, finish_sums((partial,), weight.dtype))
