"""Attention: checks, backend choice and autograd."""

import math
from typing import Any

import torch
from torch import Tensor

from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.ops.attention import pytorch
from gpt1_kernels.ops.attention.spans import check_document_lengths, check_masks, make_spans
from gpt1_kernels.runtime.autograd import first_order, refuse_func_transforms, unaliased
from gpt1_kernels.runtime.backend import compute_dtype, full_precision, unsupported_dtype, use_triton
from gpt1_kernels.runtime.checks import check_device, check_floats, check_fraction, check_shape

MAX_HEAD_DIM = 128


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
    max_document_length: int | None = None,
) -> Tensor:
    """Self-attention, `dropout(softmax(scale q k')) v`. A query that sees no key gives zeros.

    Args:
        q: [B, T, H, Dh], as `k`, `v` and the result are. Each is read in place if its last axis is contiguous.
        k: The keys.
        v: The values.
        causal: Whether a query sees only its own key and earlier ones.
        dropout_p: The share of the softmax's weights that are zeroed.
        key_mask: [B, T], True or 1 at real tokens. It hides keys only: a padded query still attends to real keys.
        document_ids: [B, T]. A run of equal ids is a document, and attends only within itself.
        scale: It multiplies the scores, and is 1 / sqrt(Dh) unless given.
        max_document_length: An upper bound on the documents' lengths. Give it for a long row of short documents:
            dropout's bits, and SDPA's work on a GPU, then grow with T and not with its square. A longer document is
            an error.
    """
    if q.ndim != 4 or not q.shape[3]:
        raise ValueError(f"q has shape {list(q.shape)}; it must be [batch, length, heads, head size]")
    check_floats(q=q, k=k, v=v)
    check_device(q.device, k=k, v=v)
    for name, other in (("k", k), ("v", v)):
        check_shape(name, other, q.shape)
        if compute_dtype(other) != compute_dtype(q):
            raise TypeError(f"q has dtype {q.dtype} and {name} {other.dtype}; without autocast they must match")
    if max_document_length is not None and max_document_length < 1:
        raise ValueError(f"max_document_length is {max_document_length}; it must be at least 1")
    longest = 0 if document_ids is None else max_document_length or 0
    return _attend([q, k, v], causal, dropout_p, key_mask, document_ids, scale, longest)


def causal_attention(
    qkv: Tensor,
    *,
    dropout_p: float = 0.0,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """`attention` with `causal=True`, on one projection's output: [B, T, 3, H, Dh] -> [B, T, H, Dh].

    Its gradient is written in the same packed form, which saves a copy.
    """
    if qkv.ndim != 5 or qkv.shape[2] != 3 or not qkv.shape[4]:
        raise ValueError(f"qkv has shape {list(qkv.shape)}; it must be [batch, length, 3, heads, head size]")
    check_floats(qkv=qkv)
    return _attend([qkv], True, dropout_p, key_mask, document_ids, scale, 0)


def unsupported_head_dim(head_dim: int) -> str | None:
    if head_dim <= MAX_HEAD_DIM:
        return None
    return f"the head size is {int(head_dim)}, and the kernel takes up to {MAX_HEAD_DIM}"


def _attend(
    inputs: list[Tensor],
    causal: bool,
    dropout_p: float,
    key_mask: Tensor | None,
    document_ids: Tensor | None,
    scale: float | None,
    max_document_length: int,
) -> Tensor:
    """`inputs` are Q, K and V, or the three packed in one."""
    first = inputs[0]
    check_masks(first, key_mask, document_ids)
    check_fraction("dropout_p", dropout_p)
    if isinstance(scale, Tensor):
        raise TypeError("scale is a tensor; it must be a number. To learn a scale, multiply q by it")
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale is {scale}; it must be finite and above 0")
    if document_ids is not None and max_document_length:
        check_document_lengths(document_ids, max_document_length)

    dtype, head_dim = compute_dtype(first), first.shape[-1]
    inputs = [x.to(dtype) for x in inputs]
    unsupported = unsupported_dtype(dtype) or unsupported_head_dim(head_dim)
    if not first.numel() or not use_triton("attention", first.device, unsupported, slower=full_precision(dtype)):
        q, k, v = inputs if len(inputs) == 3 else inputs[0].unbind(2)
        if not first.numel():
            return q + k + v  # so that each gets its empty gradient
        masks: dict[str, Any] = {"causal": causal, "key_mask": key_mask, "document_ids": document_ids}
        options: dict[str, Any] = {"dropout_p": dropout_p, "scale": scale, "max_document_length": max_document_length}
        return pytorch.attention(q, k, v, **masks, **options).contiguous()  # as the kernel's is
    refuse_func_transforms()
    sm_scale = float(int(head_dim) ** -0.5 if scale is None else scale)
    settings = {"sm_scale": sm_scale, "causal": bool(causal), "max_document_length": max_document_length}
    qkv, keys, values = (*inputs, None, None)[:3]
    spans, (seed, _, threshold) = make_spans(key_mask, document_ids), Dropout.draw(dropout_p, first.device)
    return _Attention.apply(*unaliased(qkv, keys, values), spans, seed, threshold, settings)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        spans: Tensor | None,
        seed: Tensor | None,
        threshold: int,
        settings: dict[str, Any],
    ) -> Tensor:
        from gpt1_kernels.ops.attention.forward import attention_forward

        output = attention_forward(qkv=qkv, k=k, v=v, spans=spans, dropout=Dropout(seed, 0, threshold), **settings)
        ctx.save_for_backward(qkv, k, v, spans, *output)
        ctx.settings = {"keep_threshold": threshold, "sum_bias": False, **settings}
        return output.out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from gpt1_kernels.ops.attention.backward import Output, attention_backward

        qkv, k, v, spans, *output = ctx.saved_tensors
        grads = attention_backward(grad=grad, qkv=qkv, k=k, v=v, output=Output(*output), spans=spans, **ctx.settings)
        return *((grads.qkv, None, None) if k is None else grads.qkv.unbind(2)), None, None, None, None
