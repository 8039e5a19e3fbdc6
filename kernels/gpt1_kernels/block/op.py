"""Post-norm transformer blocks: checks made once for the stack, one seed, and one autograd node a block."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gpt1_kernels.attention.op import MAX_HEAD_SIZE
from gpt1_kernels.attention.spans import check_masks, make_spans
from gpt1_kernels.dropout.seed import draw_seed, keep_rate
from gpt1_kernels.runtime.backend import DTYPES, MAX_WIDTH, all_use_triton, full_precision, matmul_dtype
from gpt1_kernels.runtime.checks import check_choice, check_device, check_fraction, check_shape
from gpt1_kernels.runtime.compiling import skip_absent_grads


class BlockWeights(NamedTuple):
    """Matrices are [in, out]."""

    qkv: Tensor
    qkv_bias: Tensor
    mix: Tensor
    mix_bias: Tensor
    norm_1: Tensor
    norm_1_bias: Tensor
    up: Tensor
    up_bias: Tensor
    down: Tensor
    down_bias: Tensor
    norm_2: Tensor
    norm_2_bias: Tensor


class BlockSettings(NamedTuple):
    heads: int
    attention_dropout: float
    residual_dropout: float
    eps: float
    approximate: str


def can_fuse_blocks(x: Tensor, heads: int) -> bool:
    """Whether `transformer_blocks` takes this input. It has no PyTorch form: where it does not, call the single ops."""
    fits = x.ndim == 3 and x.numel() > 0 and x.dtype in DTYPES and x.shape[2] <= min(MAX_WIDTH, heads * MAX_HEAD_SIZE)
    return fits and all_use_triton(("attention", "bias_gelu", "layer_norm"), x.device, full_precision(matmul_dtype(x)))


def transformer_blocks(
    x: Tensor,
    blocks: Sequence[BlockWeights],
    settings: BlockSettings,
    *,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    rounded: Tensor | None = None,
    round_output: bool = False,
) -> Tensor:
    """For each block, n = norm_1(x + drop(attention(x))), then x = norm_2(n + drop(mlp(n))). `x` is [B, T, D].

    Two options spare casts under autocast. `rounded` is `x` in the matmuls' dtype, and gets its gradient. With
    `round_output` the result stays in that dtype.
    """
    _check(x, blocks, settings)
    check_masks(x, key_mask, document_ids)
    check_shape("rounded", rounded, x.shape)
    check_device(x.device, rounded=rounded)
    keeps = keep_rate(settings.attention_dropout), keep_rate(settings.residual_dropout)
    shared = make_spans(key_mask, document_ids), draw_seed(x.device, *keeps)
    exact = settings.approximate == "none"
    # The epilogue is timed on both passes. It saves another dtype for backward, which a compiler must know beforehand.
    try_epilogue = not exact and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    options = x.shape[0], settings.heads, *keeps, float(settings.eps), exact, try_epilogue

    # Between blocks x is in the matmuls' dtype, and carries the whole gradient. The residual is a more exact copy of
    # it: at first the input itself, then the last LayerNorm's normalised rows, weight and bias.
    shape, narrow, residual = x.shape, matmul_dtype(x), (x.detach(), None, None)
    out_dtype = narrow if round_output else x.dtype
    x = (x if rounded is None else rounded).flatten(0, 1).to(narrow)
    for layer, weights in enumerate(blocks):
        dtype = out_dtype if layer == len(blocks) - 1 else x.dtype
        x, normalised = _Block.apply(x, *weights, *residual, *shared, (layer, *options, dtype))
        residual = normalised, weights.norm_2, weights.norm_2_bias  # type: ignore[assignment]
    return x.view(shape)


def _check(x: Tensor, blocks: Sequence[BlockWeights], settings: BlockSettings) -> None:
    check_fraction("attention_dropout", settings.attention_dropout)
    check_fraction("residual_dropout", settings.residual_dropout)
    check_choice("approximate", settings.approximate, ("tanh", "none"))
    width, device = x.shape[2], x.device
    if width % settings.heads:
        raise ValueError(f"the width is {width}; it must be a multiple of the {settings.heads} heads")
    for weights in blocks:
        inner, vector = weights.up.shape[-1], (width,)
        shapes = [(width, 3 * width), (3 * width,), (width, width), vector, vector, vector]
        shapes += [(width, inner), (inner,), (inner, width), vector, vector, vector]
        if [tensor.shape for tensor in weights] != shapes or any(tensor.device != device for tensor in weights):
            for name, tensor, shape in zip(BlockWeights._fields, weights, shapes, strict=True):
                check_shape(name, tensor, shape)
                check_device(device, **{name: tensor})


def _cast_together(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """One launch for them all."""
    if torch.compiler.is_compiling() or tensors[0].dtype == dtype:
        return [tensor.to(dtype) for tensor in tensors]
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


_VECTORS = (2, 4, 5, 6, 8, 10, 11, 12)  # the places of the biases and gains among the arguments, after x


class _Block(torch.autograd.Function):
    """Takes x, the twelve weights, the residual's three parts, the spans, the seed and the plain options."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
        from gpt1_kernels.block.launchers import block_forward

        qkv, qkv_bias, mix, mix_bias, norm_1, norm_1_bias, up, up_bias, down, down_bias, norm_2, norm_2_bias = args[:12]
        *residual, spans, seed, ctx.options = args[12:]
        cast = _cast_together([qkv, mix, up, down, qkv_bias], x.dtype)
        vectors = [mix_bias, norm_1, norm_1_bias, up_bias, down_bias, norm_2, norm_2_bias]
        out, *saved = block_forward(x, cast, vectors, *residual, spans, seed, *ctx.options)
        ctx.save_for_backward(x, spans, seed, *cast[:4], norm_1, up_bias, norm_2, *saved)
        ctx.matrix_dtype = qkv.dtype
        ctx.mark_non_differentiable(saved[0])
        skip_absent_grads(ctx)
        return out, saved[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        from gpt1_kernels.block.launchers import block_backward

        if grad is None:
            return (None,) * 19
        x, spans, seed, *rest = ctx.saved_tensors
        layer, _, _, attention_keep, residual_keep, _, exact, _, _ = ctx.options
        need = ctx.needs_input_grad
        needed = [need[0], need[1], need[3], need[7], need[9], any(need[i] for i in _VECTORS)]
        grad_x, qkv, mix, up, down, sums = block_backward(
            *(grad, x, rest[:7], rest[7:-1], rest[-1], spans, seed),
            *(layer, attention_keep, residual_keep, exact, ctx.matrix_dtype, needed),
        )
        grads = [grad_x, qkv, None, mix, None, None, None, up, None, down, *[None] * 9]
        if sums is not None:
            width, inner = x.shape[1], rest[2].shape[1]
            parts = sums.split_with_sizes([3 * width, width, width, width, inner, width, width, width])
            for i, part in zip(_VECTORS, parts, strict=True):
                grads[i] = part if need[i] else None
        return tuple(grads)
