"""Linear + cross-entropy in plain PyTorch, with all the logits at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.runtime.checks import check_ids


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
    max_labels: int | None = None,  # a hint, which changes no result
) -> Tensor:
    """`gpt1_kernels.linear_cross_entropy`."""
    check_ids("labels", labels, weight.shape[0], ignore=ignore_index)
    logits = F.linear(hidden, weight, bias).flatten(0, -2)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(
        logits, labels.flatten().long(), reduction="none", ignore_index=ignore_index, label_smoothing=label_smoothing
    ).view(labels.shape)
    if row_weights is not None:
        losses = losses * row_weights.detach().to(losses.dtype)
    if reduction == "none":
        return losses
    # With every label ignored the mean is 0, where PyTorch's is NaN.
    return losses.sum() if reduction == "sum" else losses.sum() / (labels != ignore_index).sum().clamp(min=1)
