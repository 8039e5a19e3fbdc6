"""Token + position embedding + dropout: checks, backend choice and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gpt1_kernels.dropout.seed import draw_seed, keep_rate
from gpt1_kernels.embed import reference
from gpt1_kernels.runtime.backend import matmul_dtype, unsupported_dtype, unsupported_width, use_triton
from gpt1_kernels.runtime.checks import check_device, check_floats, check_fraction
from gpt1_kernels.runtime.compiling import skip_absent_grads


def embedding(
    ids: Tensor,
    tokens: Tensor,
    positions: Tensor,
    *,
    position_ids: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """dropout(tokens[ids] + positions[position_ids] + tokens[token_type_ids]): [..., T] -> [..., T, D].

    Positions count from 0 unless given. The other ids broadcast to the shape of `ids`.
    """
    return _embed(ids, tokens, positions, position_ids, token_type_ids, dropout_p, None)[0]


def embedding_for_matmul(
    ids: Tensor,
    tokens: Tensor,
    positions: Tensor,
    *,
    position_ids: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """`embedding`, and the same rounded as autocast would round it, which saves a cast each way.

    The second is None where nothing is saved. A compiler would fill the first one's gradient with zeros, and add it.
    """
    dtype = matmul_dtype(tokens)
    saves = dtype != tokens.dtype and not torch.compiler.is_compiling()
    return _embed(ids, tokens, positions, position_ids, token_type_ids, dropout_p, dtype if saves else None)


def _embed(
    ids: Tensor,
    tokens: Tensor,
    positions: Tensor,
    position_ids: Tensor | None,
    token_type_ids: Tensor | None,
    dropout_p: float,
    rounded_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None]:
    if not ids.ndim or tokens.ndim != 2 or positions.shape[1:] != tokens.shape[1:]:
        shapes = f"{list(ids.shape)}, {list(tokens.shape)} and {list(positions.shape)}"
        raise ValueError(f"ids, tokens and positions have shapes {shapes}; they must be [..., T], [V, D] and [P, D]")
    others = {"position_ids": position_ids, "token_type_ids": token_type_ids}
    for name, other in others.items():
        if other is not None and not _broadcasts(other.shape, ids.shape):
            raise ValueError(f"{name} has shape {list(other.shape)}; it must broadcast to {list(ids.shape)}")
    check_floats(tokens=tokens, positions=positions)
    check_device(tokens.device, input_ids=ids, positions=positions, **others)
    check_fraction("dropout_p", dropout_p)

    unsupported = unsupported_dtype(tokens.dtype, positions.dtype) or unsupported_width(tokens.shape[1])
    if not use_triton("embedding", ids.device, unsupported) or not ids.numel() or not tokens.numel():
        return reference.embedding(ids, tokens, positions, dropout_p=dropout_p, **others), None
    reference.check_all_ids(ids, tokens, positions, position_ids, token_type_ids)
    if position_ids is None:
        position_ids = torch.arange(ids.shape[-1], device=ids.device)
    if token_type_ids is not None:
        token_type_ids = token_type_ids.expand_as(ids)
    keep = keep_rate(dropout_p)
    seed = draw_seed(ids.device, keep)
    lookups = ids, position_ids.expand_as(ids), token_type_ids
    return _Embedding.apply(tokens, positions, *lookups, seed, keep, rounded_dtype)


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    return len(shape) <= len(to) and all(a == b or a == 1 for a, b in zip(shape[::-1], to[::-1], strict=False))


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, positions: Tensor, *args: Any) -> tuple[Tensor, Tensor | None]:
        from gpt1_kernels.embed.kernel import embedding_forward

        *lookups_and_seed, keep, _ = args
        out, rounded = embedding_forward(tokens, positions, *args)
        ctx.save_for_backward(*lookups_and_seed)
        ctx.options = keep, [tokens.shape[0], positions.shape[0]], out.dtype
        skip_absent_grads(ctx)
        return out, rounded

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, grad_rounded: Tensor | None) -> tuple[Tensor | None, ...]:
        from gpt1_kernels.embed.kernel import embedding_backward

        if grad_rounded is not None:
            grad = grad_rounded if grad is None else grad + grad_rounded
        if grad is None:
            return (None,) * 8
        needed = list(ctx.needs_input_grad[:2])
        return *embedding_backward(grad, *ctx.saved_tensors, *ctx.options, needed), *(None,) * 6
