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
    finite, only the loss scale moves. The learning rate reported is the first group's.
    """
    slots, device = [slot for group in groups for slot in group.slots], counters.steps.device
    is_sharded = any(type(slot.param) not in (Tensor, nn.Parameter) for slot in slots)
    if not slots or is_sharded or torch.compiler.is_compiling():
        return reference.adamw_step(groups, counters, clip=clip, scale_loss=scale_loss)
    if not use_triton("adamw", device, _unsupported(slots)):
        return reference.adamw_step(groups, counters, clip=clip, scale_loss=scale_loss)
    from gpt1_kernels.ops.adamw.launchers import launch_adamw

    report = launch_adamw(groups, counters, clip=clip, scale_loss=scale_loss)
    torch.autograd.graph.increment_version([slot.param for slot in slots])
    return report


def _unsupported(slots: list[Slot]) -> str | None:
    for param, grad, exp_avg, exp_avg_sq, *_ in slots:
        if not (param.is_contiguous() and grad.is_contiguous() and exp_avg.is_contiguous() and param.numel()):
            return "a parameter or its gradient is empty, or is not contiguous"
        if not param.dtype == grad.dtype == exp_avg.dtype == exp_avg_sq.dtype:
            return "a parameter, its gradient and its moments differ in dtype"
    return unsupported_dtype(*{slot.param.dtype for slot in slots})
