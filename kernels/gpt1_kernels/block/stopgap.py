"""Attention on separate Q, K and V, until the op itself takes them."""

from typing import Any

import torch
from torch import Tensor

from gpt1_kernels.common.dropout import dropout
from gpt1_kernels.ops.attention import op, reference


def attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, **options: Any) -> Tensor:
    if causal:
        return op.causal_attention(torch.stack([q, k, v], 2), **options)
    return reference_attention(q, k, v, causal=causal, **options)


def reference_attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, **options: Any) -> Tensor:
    if causal:
        return reference.causal_attention(torch.stack([q, k, v], 2), **options)
    visible = q.new_ones(1, 1, 1, 1, dtype=torch.bool)
    if (key_mask := options["key_mask"]) is not None:
        visible = visible & key_mask.bool()[:, None, None]
    if (ids := options["document_ids"]) is not None:
        document = (ids != ids.roll(1, -1)).cumsum(-1)
        visible = visible & (document[:, None, :, None] == document[:, None, None])
    scores = torch.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k)
    weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
    return torch.einsum("bhqk,bkhd->bqhd", dropout(weights, options["dropout_p"], options.get("dropout_mask")), v)
