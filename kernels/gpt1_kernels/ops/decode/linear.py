"""A matmul for a few rows, with the work on either side of it in the same launch.

With so few rows the time goes on reading the weight, so the products stay off the tensor cores and are exact in fp32.
The weight is [out, in]: a program then reads whole rows of it, needs no other program's sums, and the narrowest matrix
still fills the GPU. The input row is small, so each program merges or normalises it for itself, which saves a launch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt1_kernels.common.rows import columns, load_rows, piece_width, store_piece
from gpt1_kernels.ops.decode.attention import Attended, load_merged
from gpt1_kernels.ops.decode.overlap import await_inputs, launch_options
from gpt1_kernels.ops.gelu.kernel import _gate as gelu_gate
from gpt1_kernels.runtime.launch import kernel


def _candidates(a: Any) -> dict[str, Any]:
    """GPT-1's five shapes take from 96 to 5,060 programs a row."""
    is_bare = a.lse is None and a.norm_weight is None
    block = min(8, (4096 if is_bare else 2048) // a.PIECE)  # a thread holds 64 weights at most, or 32 beside other work
    config = {"BLOCK_N": block, "num_warps": 4 if a.PIECE <= 256 else 8}
    # Left to itself ptxas saves registers by making loads wait for one another. Given a limit, it spends up to that.
    nvidia = config | {"maxnreg": 168 if a.lse is None else 255} | launch_options(a.OVERLAP)
    return {"interpreter": [{"BLOCK_N": 128}], "amd": [config], "other": [nvidia]}


@triton.jit
def _layer_norm(
    x: tl.tuple, weight: tl.tuple, bias: tl.tuple, WIDTH: tl.constexpr, PIECE: tl.constexpr, EPS: tl.constexpr
) -> tl.tuple:
    total, squares = tl.zeros_like(x[0]), tl.zeros_like(x[0])
    for i in tl.static_range(len(x)):
        total += x[i]
    mean = tl.sum(total, 1, keep_dims=True) / WIDTH
    for i in tl.static_range(len(x)):
        centred = tl.where(columns(i, PIECE) < WIDTH, x[i] - mean, 0.0)
        squares += centred * centred
    rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + EPS)
    out: tl.tuple = ()
    for i in tl.static_range(len(x)):
        out += ((x[i] - mean) * rstd * weight[i] + bias[i],)
    return out


@kernel(grid=lambda a: (a.rows * triton.cdiv(a.OUTPUTS, a.BLOCK_N),), candidates=_candidates)
@triton.jit(do_not_specialize=["rows"])
def decode_linear_kernel(
    x: tl.tensor,
    lse: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    normed: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PIECE: tl.constexpr,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    EPS: tl.constexpr,
    GELU: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A program gives BLOCK_N outputs of one row. Neighbours share their weights, so L2 serves all rows but one."""
    row, block = (tl.program_id(0) % rows).to(tl.int64), tl.program_id(0) // rows
    output = block * BLOCK_N + tl.arange(0, BLOCK_N)
    live = output < OUTPUTS
    # Vectors are loaded in the weights' shape, and so arrive in their layout; a thread's repeats are merged. Otherwise
    # the compiler sends each piece of the weights through shared memory, and waits for one before it loads the next.
    same, always = tl.zeros((BLOCK_N,), tl.int64), tl.full((BLOCK_N,), True, tl.int1)
    weights = load_rows(weight, output, live, INPUTS, PIECE)
    shift = 0.0 if bias is None else tl.load(bias + output, live, other=0.0).to(tl.float32)
    if norm_weight is not None:
        gains = load_rows(norm_weight, same, always, INPUTS, PIECE)
        offsets = load_rows(norm_bias, same, always, INPUTS, PIECE)
    await_inputs(OVERLAP)

    skip = 0.0 if residual is None else tl.load(residual + row * OUTPUTS + output, live, other=0.0).to(tl.float32)
    if lse is None:
        pieces = load_rows(x, row + same, always, INPUTS, PIECE)
    else:
        pieces = load_merged(x, lse, row + same[:, None], INPUTS, PIECE, HEADS, SPLITS)
    if norm_weight is not None:
        pieces = _layer_norm(pieces, gains, offsets, INPUTS, PIECE, EPS)

    acc = tl.zeros((BLOCK_N, PIECE), tl.float32)
    for i in tl.static_range(len(pieces)):
        acc += weights[i] * pieces[i]
    result = tl.sum(acc, 1) + shift
    if GELU is not None:
        result *= gelu_gate(result, GELU == "none")
    tl.store(out + row * OUTPUTS + output, result + skip, live)
    if norm_weight is not None:  # noqa: SIM102 (this test is made when compiling, and the next when running)
        if block == 0:
            for i in tl.static_range(len(pieces)):
                store_piece(normed, row + same, output == 0, i, pieces[i], INPUTS)


def linear(
    x: Tensor | Attended,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: tuple[Tensor, Tensor] | None = None,
    eps: float = 1e-5,
    gelu: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
    overlap: bool = False,
) -> tuple[Tensor, Tensor]:
    """residual + gelu(norm(x) @ weight.T + bias), less the parts that are None. `gelu` is "tanh", or "none" for exact.

    `x` is [rows, in], or attention's splits. All tensors are contiguous. Also gives `norm(x)`, the next residual.
    """
    x, lse = x if isinstance(x, Attended) else (x, None)
    rows, (outputs, inputs) = len(x), weight.shape
    norm_weight, norm_bias = norm or (None, None)
    normed = None if norm is None else x.new_empty(rows, inputs, dtype=torch.float32)
    out = x.new_empty(rows, outputs, dtype=out_dtype)
    decode_linear_kernel(
        x=x,
        lse=lse,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        weight=weight,
        bias=bias,
        residual=residual,
        normed=normed,
        out=out,
        rows=rows,
        INPUTS=inputs,
        OUTPUTS=outputs,
        PIECE=piece_width(inputs),
        HEADS=None if lse is None else lse.shape[2],
        SPLITS=None if lse is None else lse.shape[1],
        EPS=eps,
        GELU=gelu,
        OVERLAP=overlap,
    )
    return out, x if normed is None else normed
