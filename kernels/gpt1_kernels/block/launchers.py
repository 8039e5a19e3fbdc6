"""One block's launches, forward and backward. Matmuls are cuBLAS's; everything between them is fused.

- Biases are added by the kernel that follows the matmul, and their gradients summed by the one that precedes it.
- The residual's gradient is the accumulator of the matmul that makes the branch's, so it is never added on its own.
- Weight gradients leave the matmul in the weights' dtype.
"""

import torch
from torch import Tensor

from gpt1_kernels.attention.backward import backward as attention_backward
from gpt1_kernels.attention.forward import forward as attention_forward
from gpt1_kernels.block.op import BlockWeights
from gpt1_kernels.dropout.seed import KEEP_ALL, Dropout
from gpt1_kernels.gelu import kernel as gelu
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
    weights: list[Tensor],
    cast: list[Tensor],
    residual: Tensor,
    residual_weight: Tensor | None,
    residual_bias: Tensor | None,
    spans: Tensor | None,
    seed: Tensor | None,
    layer: int,
    heads: int,
    attention_keep: int,
    residual_keep: int,
    eps: float,
    exact: bool,
    out_dtype: torch.dtype,
) -> tuple[Tensor | None, ...]:
    """The output, then what backward needs, of which the first is the next block's residual."""
    w = BlockWeights(*[tensor.contiguous() for tensor in weights])
    qkv_matrix, mix_matrix, up_matrix, down_matrix, qkv_bias = cast
    attention_drop, drop_1, drop_2 = dropouts(seed, layer, attention_keep, residual_keep)
    if residual_weight is not None and residual_bias is not None:
        residual_weight, residual_bias = residual_weight.contiguous(), residual_bias.contiguous()
    batch, length, width = x.shape

    qkv = torch.addmm(qkv_bias, x.reshape(-1, width), qkv_matrix).view(batch, length, 3, heads, -1)
    mixed, log_sums, bits = attention_forward(qkv, spans, attention_drop)
    branch = mixed.view(-1, width) @ mix_matrix
    stream = residual.contiguous(), residual_weight, residual_bias
    middle, unit_1, scale_1 = layer_norm.forward(
        branch, w.mix_bias, stream, w.norm_1, w.norm_1_bias, drop_1, eps, x.dtype
    )

    inner = middle @ up_matrix
    active = gelu.forward(inner, w.up_bias, exact)
    branch = (active @ down_matrix).view(batch, length, width)
    out, unit_2, scale_2 = layer_norm.forward(
        branch, w.down_bias, (unit_1, w.norm_1, w.norm_1_bias), w.norm_2, w.norm_2_bias, drop_2, eps, out_dtype
    )
    return out, unit_2, scale_2, active, inner, middle, unit_1, scale_1, mixed, log_sums, qkv, bits


@launcher
def block_backward(
    grad: Tensor,
    x: Tensor,
    weights: list[Tensor],
    cast: list[Tensor],
    saved: list[Tensor],
    bits: Tensor | None,
    spans: Tensor | None,
    seed: Tensor | None,
    layer: int,
    heads: int,
    attention_keep: int,
    residual_keep: int,
    exact: bool,
    needed: list[bool],
) -> tuple[Tensor | None, ...]:
    """The gradients of x and the twelve weights, where `needed`."""
    w = BlockWeights(*[tensor.contiguous() for tensor in weights])
    qkv_matrix, mix_matrix, up_matrix, down_matrix = cast
    unit_2, scale_2, active, inner, middle, unit_1, scale_1, mixed, log_sums, qkv = saved
    _, drop_1, drop_2 = dropouts(seed, layer, attention_keep, residual_keep)
    need = dict(zip(("x", *BlockWeights._fields), needed, strict=True))
    width, dtype = x.shape[2], x.dtype
    grads: dict[str, Tensor | None] = {}
    partials: dict[str, Tensor | None] = {}

    def weight_grad(name: str, inputs: Tensor, upstream: Tensor) -> None:
        if need[name]:
            grads[name] = wide_mm(inputs.t(), upstream, torch.empty_like(getattr(w, name)))

    def norm_grads(upstream: Tensor, unit: Tensor, scale: Tensor, drop: Dropout, *names: str) -> tuple[Tensor, Tensor]:
        gain, wanted = getattr(w, names[1]), [need[name] for name in names]
        branch, stream, sums = layer_norm.backward(upstream, unit, scale, gain, drop, dtype, dtype, wanted)
        partials.update(zip(names, sums, strict=True))
        return branch, stream

    # Without dropout `branch` and `stream` are one buffer: `branch` is used up before `stream` is added to.
    grad = grad.contiguous().view(-1, width)
    branch, stream = norm_grads(grad, unit_2, scale_2, drop_2, "down_bias", "norm_2", "norm_2_bias")
    weight_grad("down", active, branch)
    branch, partials["up_bias"] = gelu.backward(branch @ down_matrix.t(), inner, w.up_bias, exact, need["up_bias"])
    weight_grad("up", middle, branch)
    stream.addmm_(branch, up_matrix.t())

    branch, stream = norm_grads(stream, unit_1, scale_1, drop_1, "mix_bias", "norm_1", "norm_1_bias")
    weight_grad("mix", mixed.view(-1, width), branch)
    branch, partials["qkv_bias"] = attention_backward(
        branch @ mix_matrix.t(), qkv, spans, mixed, log_sums, bits, attention_keep, need["qkv_bias"]
    )
    branch = branch.view(-1, 3 * width)
    weight_grad("qkv", x.reshape(-1, width), branch)
    if need["x"]:
        grads["x"] = stream.addmm_(branch, qkv_matrix.t()).view(x.shape)

    totals = finish_sums(list(partials.values()), [getattr(w, name) for name in partials])
    grads.update(zip(partials, totals, strict=True))
    return tuple(map(grads.get, need))
