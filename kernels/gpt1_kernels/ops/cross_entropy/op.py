"""Linear + cross-entropy: checks, backend choice and autograd."""

from typing import Any

import torch
from torch import Tensor

from gpt1_kernels.ops.cross_entropy import reference
from gpt1_kernels.ops.cross_entropy.chunks import Options, chunked_loss
from gpt1_kernels.runtime.autograd import first_order, needs_grad, refuse_func_transforms, unaliased
from gpt1_kernels.runtime.backend import compute_dtype, interpreting, unsupported_dtype, use_triton
from gpt1_kernels.runtime.checks import (
    check_choice,
    check_device,
    check_floats,
    check_fraction,
    check_ids,
    check_shape,
    check_values,
)
from gpt1_kernels.runtime.private import is_batched, is_fake, is_last_backward

# Multiply-adds of the head. By their count, these take an H100 longer than the small launches that pick rows out.
_LEAST_SPARED = 256 * 40_000 * 768


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    row_weights: Tensor | None = None,
    max_labels: int | None = None,
) -> Tensor:
    """The fp32 cross-entropy of the logits `hidden @ weight.T + bias`, which never exist all at once.

    Args:
        hidden: [..., D].
        weight: [V, D], as `nn.Linear` or a tied `nn.Embedding` holds it.
        labels: [...], each below V or equal to `ignore_index`.
        bias: [V].
        reduction: "mean", "sum" or "none". A mean over no labels is 0, where PyTorch's is NaN.
        ignore_index: The label of the rows that add nothing to the loss.
        label_smoothing: As in `F.cross_entropy`.
        row_weights: [...], constants that multiply the rows' losses before the reduction.
        max_labels: An upper bound on the labels that are not ignored. A GPU then skips the other rows without a host
            sync; a CPU always skips them. A batch with more labels is an error.
    """
    if hidden.ndim < 2 or weight.ndim != 2 or hidden.shape[-1] != weight.shape[1] or not weight.shape[0]:
        raise ValueError(
            f"hidden has shape {list(hidden.shape)} and weight {list(weight.shape)}; they must be [..., D] and [V, D]"
        )
    check_floats(hidden=hidden, weight=weight, bias=bias)
    check_shape("bias", bias, weight.shape[:1])
    check_shape("labels", labels, hidden.shape[:-1])
    check_shape("row_weights", row_weights, hidden.shape[:-1])
    check_device(hidden.device, weight=weight, bias=bias, labels=labels, row_weights=row_weights)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_fraction("label_smoothing", label_smoothing)
    dtype = compute_dtype(hidden)
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and compute_dtype(other) != dtype:
            raise TypeError(
                f"hidden has dtype {hidden.dtype} and {name} {other.dtype}; without autocast they must match"
            )

    backend = "triton" if use_triton("cross_entropy", hidden.device, unsupported_dtype(dtype)) else "torch"
    if not hidden.numel():
        return reference.linear_cross_entropy(
            hidden, weight, labels, bias=bias, reduction=reduction, ignore_index=ignore_index
        )
    refuse_func_transforms()
    count = _check_labels(labels, weight.shape[0], ignore_index, backend)
    if ignore_index >= 0:
        labels = labels.masked_fill(labels == ignore_index, -1)
    options = Options(dtype, float(label_smoothing), backend, needs_grad(hidden), needs_grad(weight), needs_grad(bias))
    if row_weights is not None:
        row_weights = row_weights.detach().to(torch.promote_types(dtype, torch.float32)).flatten()
    shape, hidden, labels = labels.shape, hidden.flatten(0, -2), labels.flatten()
    if (rows := _rows_worth_computing(labels, max_labels, weight, backend)) is not None:
        hidden, labels = hidden.index_select(0, rows), labels.index_select(0, rows)
        row_weights = None if row_weights is None else row_weights.index_select(0, rows)
    hidden, weight = unaliased(hidden, weight)

    if reduction == "none":
        losses = _RowLosses.apply(hidden, weight, bias, labels, options)
        losses = losses if row_weights is None else losses * row_weights
        return (losses if rows is None else losses.new_zeros(shape.numel()).index_copy(0, rows, losses)).view(shape)
    total = _TotalLoss.apply(hidden, weight, bias, labels, row_weights, options)
    if reduction == "sum":
        return total
    return total / ((labels >= 0).sum().clamp(min=1) if count is None else count)


def _check_labels(labels: Tensor, vocab: int, ignore_index: int, backend: str) -> Tensor | None:
    """The kernel counts them as it goes."""
    if backend == "triton":
        from gpt1_kernels.common import ids

        return ids.check_ids("labels", labels, vocab, ignore=ignore_index)
    check_ids("labels", labels, vocab, ignore=ignore_index)
    return None


def _rows_worth_computing(labels: Tensor, max_labels: int | None, weight: Tensor, backend: str) -> Tensor | None:
    """Some rows that include all those with a label; or None, where picking them out would not pay."""
    if max_labels is not None and max_labels < 0:
        raise ValueError(f"max_labels is {max_labels}; it must be at least 0")
    if backend == "torch" and labels.is_cpu and not torch.compiler.is_compiling() and not is_fake(labels):
        count = int((labels >= 0).sum())
        max_labels = count if max_labels is None else min(count, max_labels)
    if max_labels is None:
        return None
    spared = len(labels) - max(max_labels, 1)
    on_gpu = labels.is_cuda or (backend == "triton" and not interpreting())
    if spared * weight.numel() < (_LEAST_SPARED if on_gpu else 1) or spared < len(labels) // 64:
        return None
    rows = (labels < 0).argsort(stable=True)
    rule = f"with max_labels={max_labels}, all but that many must be ignored"
    left_out = labels.index_select(0, rows[max_labels:])
    check_values("labels", left_out, left_out < 0, rule)
    return rows[: max(max_labels, 1)]


def _headroom(dtype: torch.dtype) -> float:
    """Probabilities near 1 / vocabulary are subnormal in fp16, so there they are stored 4,096 times too large."""
    return 4096.0 if dtype == torch.float16 else 1.0


def _dtypes(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[torch.dtype, ...]:
    return hidden.dtype, weight.dtype, (weight if bias is None else bias).dtype


def _scaled(grad: Tensor | None, factor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Cast to `dtype` as it is written, where autograd would make a second pass to do so."""
    if grad is None:
        return None
    if is_batched(factor):  # a batch of upstream gradients has no `out=`
        return grad * factor
    if dtype == grad.dtype:  # on a CPU, new memory of the head's size costs more than the product
        return grad.mul_(factor) if grad.is_cpu and is_last_backward() else grad * factor
    return torch.mul(grad, factor, out=torch.empty_like(grad, dtype=dtype))


def _unit(row_weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Divided by this, the weights lie in the compute dtype's range."""
    return row_weights.abs().max().clamp(min=1e-30) / _headroom(dtype)


class _TotalLoss(torch.autograd.Function):
    """The gradients are made in forward, while each chunk's logits exist, and only scaled in backward.

    They are kept in fp32 and not divided by the token count, so none underflows before a loss scale reaches it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        row_weights: Tensor | None,
        options: Options,
    ) -> Tensor:
        ctx.headroom, ctx.dtypes = _headroom(options.compute_dtype), _dtypes(hidden, weight, bias)
        unit = scaled = None
        if options.needs_hidden or options.needs_weight or options.needs_bias:
            if row_weights is None:
                scaled = torch.full_like(labels, ctx.headroom, dtype=torch.float32)
            else:
                unit = _unit(row_weights, options.compute_dtype)
                scaled = row_weights / unit
        losses, *grads = chunked_loss(
            hidden=hidden, weight=weight, bias=bias, labels=labels, row_weights=scaled, options=options
        )
        ctx.save_for_backward(*grads, unit)
        return (losses if row_weights is None else losses * row_weights).sum()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *grads, unit = ctx.saved_tensors
        factor = grad * unit if unit is not None else grad if ctx.headroom == 1 else grad / ctx.headroom
        return *[_scaled(each, factor, dtype) for each, dtype in zip(grads, ctx.dtypes, strict=True)], None, None, None


class _RowLosses(torch.autograd.Function):
    """Each row has an upstream gradient of its own, so backward makes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, options: Options
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, labels)
        ctx.options = options
        no_grads = Options(options.compute_dtype, options.smoothing, options.backend)
        return chunked_loss(
            hidden=hidden, weight=weight, bias=bias, labels=labels, row_weights=None, options=no_grads
        ).losses

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        unit = _unit(grad, ctx.options.compute_dtype)
        _, *grads = chunked_loss(
            hidden=hidden, weight=weight, bias=bias, labels=labels, row_weights=grad / unit, options=ctx.options
        )
        dtypes = _dtypes(hidden, weight, bias)
        return *[_scaled(each, unit, dtype) for each, dtype in zip(grads, dtypes, strict=True)], None, None
