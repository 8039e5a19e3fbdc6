"""The update in PyTorch's ops. Its fused AdamW divides gradients by one number as it reads them: that is the clip."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from gpt1_kernels.ops.adamw import state
from gpt1_kernels.ops.adamw.state import Counters, Group


@torch.no_grad()
def adamw_step(groups: Sequence[Group], counters: Counters, *, clip: float = 0.0, scale_loss: bool = False) -> Tensor:
    applied, steps, loss_scale, streak = counters
    norm = nn.utils.get_total_norm([_summable(slot.grad) for group in groups for slot in group.slots])
    norm = (norm.full_tensor() if _is_sharded(norm) else norm).float() / loss_scale  # type: ignore[attr-defined]
    finite = norm < torch.inf
    skipped = (~finite).float()
    divisor = loss_scale * (norm / clip).clamp(min=1) if clip else loss_scale
    divides = bool(clip or scale_loss)  # the op then writes each quotient back, so it gets copies
    rates = [group.rates.take(applied.clamp(max=group.rates.numel() - 1)) for group in groups]
    for group, rate in zip(groups, rates, strict=True):
        for decays in (True, False):
            slots = [slot for slot in group.slots if slot.decays == decays]
            adamw(
                [_local(slot.param) for slot in slots],
                [_local(slot.grad).clone() if divides else _local(slot.grad) for slot in slots],
                [_local(slot.exp_avg) for slot in slots],
                [_local(slot.exp_avg_sq) for slot in slots],
                [],
                [steps[slot.place] for slot in slots],
                fused=True,
                grad_scale=divisor if divides else None,
                found_inf=skipped,
                amsgrad=False,
                beta1=group.betas[0],
                beta2=group.betas[1],
                lr=rate,
                weight_decay=group.weight_decay if decays else 0.0,
                eps=group.eps,
                maximize=False,
            )
    applied += finite
    if scale_loss:
        streak.add_(1).mul_(finite)
        loss_scale *= torch.where(finite, torch.where(streak % state.GROWTH_INTERVAL == 0, 2.0, 1.0), 0.5)
    return torch.stack([rates[0], norm, skipped])


def _summable(grad: Tensor) -> Tensor:
    """A tensor with the same norm, in at least fp32: in fp16, a norm of finite numbers may overflow."""
    return torch.linalg.vector_norm(grad, dtype=torch.float32) if grad.itemsize < 4 else grad


def _is_sharded(tensor: Tensor) -> bool:
    """A DTensor, as under `fully_shard`. Importing that class takes seconds."""
    return hasattr(tensor, "to_local")


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if _is_sharded(tensor) else tensor  # type: ignore[attr-defined]
