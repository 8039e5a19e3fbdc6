"""Token + position embedding + dropout: checks, backend choice and autograd."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.common.dropout import Dropout, draw_seed, keep_threshold
from gpt1_kernels.ops.embedding import reference
from gpt1_kernels.runtime.autograd import first_order, refuse_func_transforms, skip_absent_grads, unaliased
from gpt1_kernels.runtime.backend import compute_dtype, unsupported_dtype, unsupported_width, use_triton
from gpt1_kernels.runtime.checks import check_device, check_floats, check_fraction


def embedding(
    ids: Tensor,
    tokens: Tensor,
    positions: Tensor | None = None,
    *,
    position_ids: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    dropout_p: float = 0.0,
    token_types: Tensor | None = None,
    padding_idx: int | None = None,
    position_padding_idx: int | None = None,
) -> Tensor:
    """`dropout(tokens[ids] + positions[position_ids] + token_types[token_type_ids])`, as [..., T, D].

    Args:
        ids: [..., T]. The other ids broadcast to this shape.
        tokens: The table of tokens, [V, D].
        positions: The table of positions, if the model has one.
        position_ids: They count from 0 unless given.
        token_type_ids: Rows of `token_types`; or without that table, as in GPT, rows of `tokens`.
        dropout_p: The share of values that are zeroed.
        token_types: BERT's table of token types. Without `token_type_ids`, every token has type 0.
        padding_idx: A row of `tokens` that gets no gradient, as in `nn.Embedding`.
        position_padding_idx: The same for `positions`.
    """
    options = position_ids, token_type_ids, dropout_p, token_types, padding_idx, position_padding_idx
    return _embed(None, ids, tokens, positions, *options)[0]


def embedding_with_compute_copy(
    ids: Tensor, tokens: Tensor, positions: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """`embedding`, and a copy in the compute dtype for the first matmul, which saves a cast each way.

    The copy is None where nothing is saved. A compiler would fill the first one's gradient with zeros, and add it.
    """
    dtype = compute_dtype(tokens)
    saves = dtype != tokens.dtype and not torch.compiler.is_compiling()
    return _embed(dtype if saves else None, ids, tokens, positions, **options)


def _embed(
    copy_dtype: torch.dtype | None,
    ids: Tensor,
    tokens: Tensor,
    positions: Tensor | None,
    position_ids: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    dropout_p: float = 0.0,
    token_types: Tensor | None = None,
    padding_idx: int | None = None,
    position_padding_idx: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if not ids.ndim or tokens.ndim != 2:
        shapes = f"{list(ids.shape)} and {list(tokens.shape)}"
        raise ValueError(f"ids and tokens have shapes {shapes}; they must be [..., T] and [V, D]")
    tables: dict[str, Any] = {"positions": positions, "token_types": token_types}
    for name, table in tables.items():
        if table is not None and table.shape[1:] != tokens.shape[1:]:
            raise ValueError(
                f"{name} has shape {list(table.shape)}; it must be [rows, {tokens.shape[1]}], as tokens is"
            )
    others: dict[str, Any] = {"position_ids": position_ids, "token_type_ids": token_type_ids}
    for name, other in others.items():
        if other is not None and not _broadcasts(other.shape, ids.shape):
            raise ValueError(f"{name} has shape {list(other.shape)}; it must broadcast to {list(ids.shape)}")
    check_floats(tokens=tokens, **tables)
    check_device(tokens.device, input_ids=ids, **tables, **others)
    check_fraction("dropout_p", dropout_p)
    padding = (
        _row("padding_idx", padding_idx, tokens),
        _row("position_padding_idx", position_padding_idx, positions),
        -1,
    )

    dtypes = [table.dtype for table in (tokens, positions, token_types) if table is not None]
    unsupported = unsupported_dtype(*dtypes) or unsupported_width(tokens.shape[1])
    if not use_triton("embedding", ids.device, unsupported) or not ids.numel() or not tokens.numel():
        others |= {"padding_idx": padding_idx, "position_padding_idx": position_padding_idx}
        return reference.embedding(ids, tokens, dropout_p=dropout_p, **tables, **others), None
    from gpt1_kernels.common.ids import check_ids

    refuse_func_transforms()
    reference.check_all_ids(ids, tokens, **tables, **others, check=check_ids)
    if position_ids is not None:
        position_ids = position_ids.expand_as(ids)
    elif positions is not None:
        position_ids = torch.arange(ids.shape[-1], device=ids.device)
    if token_type_ids is not None:
        token_type_ids = token_type_ids.expand_as(ids)
    elif token_types is not None:
        token_type_ids = torch.zeros_like(ids)
    options = _Options(keep_threshold(dropout_p), padding, functools.reduce(torch.promote_types, dtypes), copy_dtype)
    seed = draw_seed(ids.device, options.keep_threshold)
    tensors = unaliased(tokens, positions, token_types, ids, position_ids, token_type_ids)
    return _Embedding.apply(*tensors, seed, options)


def _row(name: str, index: int | None, table: Tensor | None) -> int:
    """A negative index counts from the end, and -1 then stands for None."""
    rows = 0 if table is None else table.shape[0]
    if index is not None and not -rows <= index < rows:
        raise ValueError(f"{name} is {index}; its table has {rows} rows")
    return -1 if index is None else index % rows


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    return len(shape) <= len(to) and all(a == b or a == 1 for a, b in zip(shape[::-1], to[::-1], strict=False))


class _Options(NamedTuple):
    keep_threshold: int
    padding: tuple[int, ...]  # each table's row that gets no gradient, or -1
    dtype: torch.dtype
    copy_dtype: torch.dtype | None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        positions: Tensor | None,
        token_types: Tensor | None,
        ids: Tensor,
        position_ids: Tensor | None,
        type_ids: Tensor | None,
        seed: Tensor | None,
        options: _Options,
    ) -> tuple[Tensor, Tensor | None]:
        from gpt1_kernels.ops.embedding.kernel import embedding_forward

        out, copy = embedding_forward(
            tokens=tokens,
            positions=positions,
            token_types=token_types,
            ids=ids,
            position_ids=position_ids,
            type_ids=type_ids,
            dropout=Dropout(seed, 0, options.keep_threshold),
            dtype=options.dtype,
            copy_dtype=options.copy_dtype,
        )
        ctx.save_for_backward(ids, position_ids, type_ids, seed)
        ctx.rows = [0 if table is None else table.shape[0] for table in (tokens, positions, token_types)]
        ctx.options = options
        skip_absent_grads(ctx)
        return out, copy

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, grad_copy: Tensor | None) -> tuple[Tensor | None, ...]:
        from gpt1_kernels.ops.embedding.kernel import Table, embedding_backward

        if grad_copy is not None:
            grad = grad_copy if grad is None else grad + grad_copy
        if grad is None:
            return (None,) * 8
        ids, position_ids, type_ids, seed = ctx.saved_tensors
        tokens, positions, token_types = map(Table, ctx.rows, ctx.options.padding, ctx.needs_input_grad[:3])
        grads = embedding_backward(
            grad=grad,
            ids=ids,
            position_ids=position_ids,
            type_ids=type_ids,
            dropout=Dropout(seed, 0, ctx.options.keep_threshold),
            tokens=tokens,
            positions=positions,
            token_types=token_types,
            dtype=ctx.options.dtype,
        )
        return *grads, None, None, None, None, None
