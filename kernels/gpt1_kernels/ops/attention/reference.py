"""Attention in plain PyTorch."""

from typing import Any

import torch
from einops import einsum
from torch import Tensor

from gpt1_kernels.common.dropout import dropout
from gpt1_kernels.ops.attention.spans import check_masks, number_documents


def visible_keys(x: Tensor, key_mask: Tensor | None, document_ids: Tensor | None, causal: bool = True) -> Tensor:
    """Which keys each query sees, as booleans that broadcast to [B, H, query, key]. `x` is [B, T, ...]."""
    position = torch.arange(x.shape[1], device=x.device)
    visible = position <= position[:, None] if causal else torch.ones_like(position, dtype=torch.bool)[None]
    if key_mask is not None:
        visible = visible & key_mask.bool()[:, None, None, :]
    if document_ids is not None:
        document = number_documents(document_ids)
        visible = visible & (document[:, None, :, None] == document[:, None, None, :])
    return visible


def attention_weights(
    qkv: Tensor,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
) -> Tensor:
    """The softmax for `qkv`, [B, T, 3, H, Dh], as [B, H, query, key]. A query that sees no key has a row of zeros."""
    q, k, _ = qkv.unbind(2)
    scores = einsum(q * (scale or q.shape[-1] ** -0.5), k, "b query h d, b key h d -> b h query key")
    visible = visible_keys(qkv, key_mask, document_ids, causal)
    weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1)
    return weights if key_mask is None else weights * visible


def weigh_values(weights: Tensor, qkv: Tensor) -> Tensor:
    """The rest of attention, after `attention_weights`."""
    return einsum(weights, qkv[:, :, 2], "b h query key, b key h d -> b query h d")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    dropout_p: float = 0.0,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    scale: float | None = None,
    max_document_length: int | None = None,  # a hint, which changes no result
    dropout_mask: Tensor | None = None,
) -> Tensor:
    """`gpt1_kernels.attention`. `dropout_mask`, [B, H, query, key], replaces the random draw."""
    check_masks(q, key_mask, document_ids)
    qkv = torch.stack([q, k, v], 2)
    weights = attention_weights(qkv, key_mask, document_ids, scale, causal)
    return weigh_values(dropout(weights, dropout_p, dropout_mask), qkv)


def causal_attention(qkv: Tensor, **options: Any) -> Tensor:
    """`gpt1_kernels.causal_attention`, with the keywords of `attention`."""
    return attention(*qkv.unbind(2), causal=True, **options)
