"""Causal attention: checks, backend choice and autograd."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from gpt1_kernels.attention import reference
from gpt1_kernels.attention.spans import check_masks, make_spans
from gpt1_kernels.dropout.seed import draw_seed, keep_rate
from gpt1_kernels.runtime.backend import full_precision, matmul_dtype, unsupported_dtype, use_triton
from gpt1_kernels.runtime.checks import check_floats, check_fraction

MAX_HEAD_SIZE = 128


def causal_attention(
    qkv: Tensor, *, dropout_p: float = 0.0, key_mask: Tensor | None = None, document_ids: Tensor | None = None
) -> Tensor:
    """[B, T, 3, H, Dh] -> [B, T, H, Dh]. A query that sees no key gives zeros.

    `key_mask`, [B, T], is zero at padding. A run of equal `document_ids`, [B, T], attends only within itself.
    """
    if qkv.ndim != 5 or qkv.shape[2] != 3 or not qkv.shape[4]:
        raise ValueError(f"qkv has shape {list(qkv.shape)}; it must be [batch, length, 3, heads, head size]")
    check_floats(qkv=qkv)
    check_masks(qkv, key_mask, document_ids)
    check_fraction("dropout_p", dropout_p)

    qkv = qkv.to(matmul_dtype(qkv))
    if not qkv.numel():
        return qkv[:, :, 2].clone()
    unsupported = unsupported_dtype(qkv.dtype)
    if qkv.shape[4] > MAX_HEAD_SIZE:
        unsupported = f"the head size is {int(qkv.shape[4])}, and the kernel takes up to {MAX_HEAD_SIZE}"
    if not use_triton("attention", qkv.device, unsupported, slower=full_precision(qkv.dtype)):
        return _by_pytorch(qkv, dropout_p, key_mask, document_ids)
    keep = keep_rate(dropout_p)
    return _Attention.apply(qkv, make_spans(key_mask, document_ids), draw_seed(qkv.device, keep), keep)


def _by_pytorch(qkv: Tensor, dropout_p: float, key_mask: Tensor | None, document_ids: Tensor | None) -> Tensor:
    q, k, v = qkv.transpose(1, 3).unbind(2)
    if key_mask is None and document_ids is None:
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout_p, is_causal=True).transpose(1, 2)
    visible = reference.visible_keys(qkv, key_mask, document_ids)
    # PyTorch's backends differ on a query that sees no key, so it is shown them all, and then zeroed.
    blind = ~visible.any(-1, keepdim=True)
    return F.scaled_dot_product_attention(q, k, v, visible | blind, dropout_p).masked_fill(blind, 0).transpose(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, spans: Tensor | None, seed: Tensor | None, keep: int) -> Tensor:
        from gpt1_kernels.attention.launchers import attention_forward

        out, log_sums, bits = attention_forward(qkv, spans, seed, keep)
        ctx.save_for_backward(qkv, spans, out, log_sums, bits)
        ctx.keep = keep
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from gpt1_kernels.attention.launchers import attention_backward

        return attention_backward(grad, *ctx.saved_tensors, ctx.keep)[0], None, None, None
