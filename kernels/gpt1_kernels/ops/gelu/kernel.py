"""Bias + GELU. Both passes are bound by memory, so each touches an element once."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.common.constants import LOG2_E
from gpt1_kernels.common.sums import finish_sums
from gpt1_kernels.runtime import devices
from gpt1_kernels.runtime.launch import contiguous, kernel
from gpt1_kernels.runtime.records import launcher

LINEAR = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _gate(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """gelu(x) / x: Phi(x), or its tanh form (1 + tanh(z)) / 2, which is sigmoid(2z)."""
    if EXACT:
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        gate = 1 / (1 + tl.exp2(x * (x * x * (-LOG2_E * CUBIC) - LOG2_E * LINEAR)))
    return gate


@triton.jit
def tanh_slope(x: tl.tensor, gate: tl.tensor) -> tl.tensor:
    return gate + x * ((gate - gate * gate) * (x * x * (3 * CUBIC) + LINEAR))


@triton.jit
def _slope(x: tl.tensor, gate: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """gelu'(x) = gate + x gate'."""
    return gate + x * (0.3989422804014327 * tl.exp2(x * x * (-0.5 * LOG2_E))) if EXACT else tanh_slope(x, gate)


@triton.jit
def _load_input(x: tl.tensor, shift: tl.tensor, offset: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x + offset, inside, other=0.0).to(tl.float32) + shift


@triton.jit
def _load_bias(bias: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Loaded in the tile's shape, so that it arrives in the tile's layout. A thread's repeats are merged."""
    column = tl.broadcast_to(column, (ROWS, column.shape[1]))
    return 0.0 if bias is None else tl.load(bias + column, column < WIDTH, other=0.0).to(tl.float32)


def _columns(width: int) -> int:
    return min(triton.next_power_of_2(width), 512)


def _forward_candidates(a: Any) -> dict[str, Any]:
    columns = _columns(a.WIDTH)
    return {
        "interpreter": [{"ROWS": 128, "COLUMNS": columns}],
        "other": [{"ROWS": size // columns, "COLUMNS": columns, "num_warps": 4} for size in (4096, 2048)],
    }


@kernel(
    grid=lambda a: (triton.cdiv(a.rows, a.ROWS) * triton.cdiv(a.WIDTH, a.COLUMNS),),
    candidates=_forward_candidates,
    key=("WIDTH", "EXACT"),
    writes=("out",),
)
@triton.jit(do_not_specialize=["rows"])
def gelu_forward_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program does one tile. A thread's rows share their columns, so it loads the bias once for them all."""
    strips: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // strips * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    offset, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
    values = _load_input(x, _load_bias(bias, column, ROWS, WIDTH), offset, inside)
    tl.store(out + offset, values * _gate(values, EXACT), inside)


def _backward_candidates(a: Any) -> dict[str, Any]:
    columns = _columns(a.WIDTH)
    return {
        "interpreter": [{"ROWS": 128, "COLUMNS": columns, "STAGES": 1}],
        "other": [
            {"ROWS": size // columns, "COLUMNS": columns, "STAGES": stages, "num_warps": 4}
            for size, stages in ((2048, 3), (2048, 1), (1024, 4))
        ],
    }


@kernel(
    grid=lambda a: (triton.cdiv(a.WIDTH, a.COLUMNS), a.groups),
    candidates=_backward_candidates,
    key=("WIDTH", "EXACT"),
    writes=("grad_x", "bias_partial", "out"),
)
@triton.jit(do_not_specialize=["rows", "groups"])
def gelu_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    grad_x: tl.tensor,
    bias_partial: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    WIDTH: tl.constexpr,
    EXACT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program walks down a strip of columns, taking every `groups`-th tile, and sums it for the bias.

    With `out` it writes forward's result again, from the gate that the slope needs anyway.
    """
    group = tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    shift = _load_bias(bias, column, ROWS, WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(group * ROWS, rows, groups * ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)[:, None]
        offset, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
        upstream = tl.load(grad + offset, inside, other=0.0).to(tl.float32)
        values = _load_input(x, shift, offset, inside)
        gate = _gate(values, EXACT)
        result = upstream * _slope(values, gate, EXACT)
        tl.store(grad_x + offset, result, inside)
        if out is not None:
            tl.store(out + offset, values * gate, inside)
        total += result
    if bias_partial is not None:
        tl.store(bias_partial + group * WIDTH + column, tl.sum(total, 0)[None, :], column < WIDTH)


class GeluGrads(NamedTuple):
    x: Tensor
    bias: Tensor | None


def forward(*, x: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
    x, bias = x.contiguous(), contiguous(bias)
    out, width = torch.empty_like(x), x.shape[-1]
    gelu_forward_kernel(x=x, bias=bias, out=out, rows=x.numel() // width, WIDTH=width, EXACT=exact)
    return out


def backward(
    *, grad: Tensor, x: Tensor, bias: Tensor | None, exact: bool, sum_bias: bool, out: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The gradient of `x`, and partial sums of the bias's. `out`, if given, gets what `forward` gave."""
    grad, x, bias = grad.contiguous(), x.contiguous(), contiguous(bias)
    grad_x, width = torch.empty_like(x), x.shape[-1]
    rows = x.numel() // width
    groups = devices.resident_programs(x, (rows + 63) // 64, each=4, strips=(width + 511) // 512)
    partial = x.new_empty(groups, width, dtype=torch.float32) if sum_bias else None
    gelu_backward_kernel(
        grad=grad,
        x=x,
        bias=bias,
        grad_x=grad_x,
        bias_partial=partial,
        out=out,
        rows=rows,
        groups=groups,
        WIDTH=width,
        EXACT=exact,
    )
    return grad_x, partial


bias_gelu_forward = launcher(forward, "bias_gelu_forward")


@launcher
def bias_gelu_backward(*, grad: Tensor, x: Tensor, bias: Tensor | None, exact: bool, sum_bias: bool) -> GeluGrads:
    grad_x, partial = backward(grad=grad, x=x, bias=bias, exact=exact, sum_bias=sum_bias)
    return GeluGrads(grad_x, finish_sums((partial,), x.dtype if bias is None else bias.dtype))
