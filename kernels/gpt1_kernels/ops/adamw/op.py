"""AdamW: the choice between the kernels and PyTorch's fused AdamW."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gpt1_kernels.ops.adamw import reference
from gpt1_kernels.ops.adamw.state import Counters, Group, Slot
from gpt1_kernels.runtime.backend import unsupported_dtype, use_triton


@torch.no_grad()
def adamw_step(groups: Sequence[Group], counters: Counters, *, clip: float = 0.0, scale_loss: bool = False) -> Tensor:
    """Update the parameters, their moments and the counters in place. Returns [learning rate, gradient norm, skipped].

    Gradients are divided by the loss scale, and by more if their norm would then be over `clip`. If the norm is not
    finite, only the loss scale moves. The gradients stay as they were. The rate reported is the first group's.
    """
    # The kernels take no strides, and PyTorch's fused op ignores them on a CPU.
    dense = [group._replace(slots=list(map(_contiguous, group.slots))) for group in groups]
    slots = [slot for group in dense for slot in group.slots]
    params = [slot.param for slot in slots]
    is_plain = all(type(param) in (Tensor, nn.Parameter) for param in params)  # not sharded
    if slots and is_plain and use_triton("adamw", counters.steps.device, _unsupported(params)):
        from gpt1_kernels.ops.adamw.launchers import launch_adamw

        report = launch_adamw(dense, counters, clip=clip, scale_loss=scale_loss)
        torch.autograd.graph.increment_version(params)
    else:
        report = reference.adamw_step(dense, counters, clip=clip, scale_loss=scale_loss)
    for slot, updated in zip((slot for group in groups for slot in group.slots), slots, strict=True):
        if updated is not slot:
            slot.param.copy_(updated.param)
            slot.exp_avg.copy_(updated.exp_avg)
            slot.exp_avg_sq.copy_(updated.exp_avg_sq)
    return report


def _contiguous(slot: Slot) -> Slot:
    """The slot itself, or copies of those of its tensors that need one."""
    param, grad, exp_avg, exp_avg_sq, place, decays = slot
    tensors = param, grad, exp_avg, exp_avg_sq
    if all(map(Tensor.is_contiguous, tensors)) and grad.dtype == exp_avg_sq.dtype == param.dtype:
        return slot
    if grad.is_sparse:
        raise ValueError("AdamW does not take sparse gradients")
    param, grad, exp_avg, exp_avg_sq = (each.to(param.dtype).contiguous() for each in tensors)
    return Slot(param, grad, exp_avg, exp_avg_sq, place, decays)


def _unsupported(params: list[Tensor]) -> str | None:
    is_empty = not all(param.numel() for param in params)
    return "a parameter is empty" if is_empty else unsupported_dtype(*{param.dtype for param in params})
