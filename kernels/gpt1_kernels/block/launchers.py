"""One block's launches, forward and backward. Matmuls are cuBLAS's, but for GELU's epilogue; the rest is fused.

- Biases are added by the kernel that follows the matmul, and their gradients summed by the one that precedes it.
- The residual's gradient is the accumulator of the matmul that makes the branch's, so it is never added on its own.
- Weight gradients leave the matmul in the weights' dtype.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.attention.backward import backward as attention_backward
from gpt1_kernels.attention.forward import forward as attention_forward
from gpt1_kernels.dropout.seed import KEEP_ALL, Dropout
from gpt1_kernels.gelu import projected as gelu
from gpt1_kernels.layer_norm import kernel as layer_norm
from gpt1_kernels.runtime.compiling import launcher
from gpt1_kernels.runtime.matmul import wide_mm
from gpt1_kernels.runtime.sums import finish_sums


def dropouts(seed: Tensor | None, layer: int, attention_keep: int, residual_keep: int) -> list[Dropout]:
    """Those of the attention weights and of the two branches. Each has a site of its own under the stack's seed."""
    keeps = attention_keep, residual_keep, residual_keep
    return [Dropout(seed if keep < KEEP_ALL else None, 3 * layer + i, keep) for i, keep in enumerate(keeps)]


@launcher
def block_forward(
    x: Tensor,
    cast: list[Tensor],
    vectors: list[Tensor],
    residual: Tensor,
    residual_weight: Tensor | None,
    residual_bias: Tensor | None,
    spans: Tensor | None,
    seed: Tensor | None,
    layer: int,
    batch: int,
    heads: int,
    attention_keep: int,
    residual_keep: int,
    eps: float,
    exact: bool,
    try_epilogue: bool,
    out_dtype: torch.dtype,
) -> tuple[Tensor | None, ...]:
    """The output, then what backward needs, of which the first is the next block's residual. `x` is [B T, D]."""
    qkv_matrix, mix_matrix, up_matrix, down_matrix, qkv_bias = cast
    mix_bias, norm_1, norm_1_bias, up_bias, down_bias, norm_2, norm_2_bias = map(Tensor.contiguous, vectors)
    attention_drop, drop_1, drop_2 = dropouts(seed, layer, attention_keep, residual_keep)
    if residual_weight is not None and residual_bias is not None:
        residual_weight, residual_bias = residual_weight.contiguous(), residual_bias.contiguous()
    rows, width = x.shape

    qkv = torch.addmm(qkv_bias, x, qkv_matrix).view(batch, -1, 3, heads, width // heads)
    mixed, log_sums, bits = attention_forward(qkv, spans, attention_drop)
    mixed = mixed.view(rows, width)
    stream = residual.contiguous(), residual_weight, residual_bias
    branch = torch.mm(mixed, mix_matrix)
    middle, unit_1, scale_1 = layer_norm.forward(branch, mix_bias, stream, norm_1, norm_1_bias, drop_1, eps, x.dtype)

    in_epilogue = try_epilogue and gelu.epilogue_wins(middle, up_matrix, down_matrix)
    active, inner = gelu.forward(middle, up_matrix, up_bias, exact, in_epilogue)
    stream = unit_1, norm_1, norm_1_bias
    branch = torch.mm(active, down_matrix)
    out, unit_2, scale_2 = layer_norm.forward(branch, down_bias, stream, norm_2, norm_2_bias, drop_2, eps, out_dtype)
    return out, unit_2, scale_2, active, inner, middle, unit_1, scale_1, mixed, log_sums, qkv, bits


@launcher
def block_backward(
    grad: Tensor,
    x: Tensor,
    weights: list[Tensor],
    saved: list[Tensor],
    bits: Tensor | None,
    spans: Tensor | None,
    seed: Tensor | None,
    layer: int,
    attention_keep: int,
    residual_keep: int,
    exact: bool,
    matrix_dtype: torch.dtype,
    needed: list[bool],
) -> tuple[Tensor | None, ...]:
    """The gradients of x, of the four matrices, and of the eight vectors end to end: six results, each if `needed`.

    `weights` are the few that this pass reads.
    """
    qkv_matrix, mix_matrix, up_matrix, down_matrix, norm_1, up_bias, norm_2 = weights
    unit_2, scale_2, active, inner, middle, unit_1, scale_1, mixed, log_sums, qkv = saved
    need_x, need_qkv, need_mix, need_up, need_down, sums = needed
    _, drop_1, drop_2 = dropouts(seed, layer, attention_keep, residual_keep)

    def weight_grad(inputs: Tensor, upstream: Tensor) -> Tensor:
        return wide_mm(inputs.t(), upstream, inputs.new_empty(inputs.shape[1], upstream.shape[1], dtype=matrix_dtype))

    # Without dropout `branch` and `stream` are one buffer: `branch` is used up before `stream` is added to.
    branch, stream, norm_2_sums = layer_norm.backward(
        grad.contiguous(), unit_2, scale_2, norm_2.contiguous(), drop_2, x.dtype, x.dtype, sums
    )
    grad_down = weight_grad(active, branch) if need_down else None
    branch, up_sums = gelu.backward(branch, down_matrix, inner, up_bias.contiguous(), exact, sums)
    grad_up = weight_grad(middle, branch) if need_up else None
    stream.addmm_(branch, up_matrix.t())

    branch, stream, norm_1_sums = layer_norm.backward(
        stream, unit_1, scale_1, norm_1.contiguous(), drop_1, x.dtype, x.dtype, sums
    )
    grad_mix = weight_grad(mixed, branch) if need_mix else None
    branch = F.linear(branch, mix_matrix)
    branch, qkv_sums = attention_backward(branch, qkv, spans, mixed, log_sums, bits, attention_keep, sums)
    branch = branch.view(x.shape[0], -1)
    grad_qkv = weight_grad(x, branch) if need_qkv else None
    grad_x = stream.addmm_(branch, qkv_matrix.t()) if need_x else None

    grad_vectors = finish_sums((qkv_sums, norm_1_sums, up_sums, norm_2_sums), norm_1.dtype)
    return grad_x, grad_qkv, grad_mix, grad_up, grad_down, grad_vectors
