"""AdamW: the choice between the kernels and PyTorch's fused AdamW, and the weights' compute copies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gpt1_kernels.common import compute_copies
from gpt1_kernels.ops.adamw import reference
from gpt1_kernels.ops.adamw.state import Counters, Group, Slot
from gpt1_kernels.runtime.backend import interpreting, is_distributed, unsupported_dtype, use_triton
from gpt1_kernels.runtime.private import in_dispatch_mode

_WAYS = [{"KERNELS": 1}, {"KERNELS": 0}]
_TRIAL_SHAPE = (16, 1 << 20)  # tensors, and their size: 300 MB with the state, which no GPU's cache holds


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
    if not use_triton("adamw", device, _unsupported(slots)) or not _kernels_win(counters.steps):
        return reference.adamw_step(groups, counters, clip=clip, scale_loss=scale_loss)
    from gpt1_kernels.ops.adamw.launchers import launch_adamw

    copies = {slot.place: copy for slot in slots if (copy := compute_copies.adopt(slot.param)) is not None}
    report = launch_adamw(groups, counters, copies=copies, clip=clip, scale_loss=scale_loss)
    torch.autograd.graph.increment_version([*(slot.param for slot in slots), *copies.values()])
    for slot in slots:
        if slot.place in copies:
            compute_copies.mark_written(slot.param)
    return report


def _unsupported(slots: list[Slot]) -> str | None:
    for param, grad, exp_avg, exp_avg_sq, *_ in slots:
        if not (param.is_contiguous() and grad.is_contiguous() and exp_avg.is_contiguous() and param.numel()):
            return "a parameter or its gradient is empty, or is not contiguous"
        if not param.dtype == grad.dtype == exp_avg.dtype == exp_avg_sq.dtype:
            return "a parameter, its gradient and its moments differ in dtype"
    return unsupported_dtype(*{slot.param.dtype for slot in slots})


def _kernels_win(like: Tensor) -> bool:
    """They move fewer bytes, so PyTorch's ops take over only if they are timed as faster on this GPU.

    The two round differently, and replicas of a model must not drift apart. So several processes time nothing.
    """
    from gpt1_kernels.ops.adamw import kernel
    from gpt1_kernels.runtime import devices, tuning

    if interpreting() or in_dispatch_mode() or is_distributed():
        return True
    variant, source = f"{devices.hardware(like.device).name} adamw", kernel.adamw_update_kernel.source
    with torch.cuda.device_of(like):
        prepare = None if tuning.is_capturing(like) else lambda: _trial(like)
        return bool(tuning.choose(variant, source, _WAYS, prepare)["KERNELS"])


def _trial(like: Tensor) -> Any:
    """An update of scratch tensors by either way, each with the cast that the next step needs."""
    from gpt1_kernels.ops.adamw.launchers import launch_adamw

    count, size = _TRIAL_SHAPE
    try:
        tensors = like.new_ones(4, count, size)
        copies = torch.empty_like(params := tensors[0], dtype=torch.bfloat16)
    except torch.OutOfMemoryError:
        return None
    slots = [
        Slot(param, grad, exp_avg, exp_avg_sq, place=place, decays=True)
        for place, (param, grad, exp_avg, exp_avg_sq) in enumerate(tensors.unbind(1))
    ]
    groups = [Group(slots, like.new_full((1,), 1e-4), betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)]
    applied, streak = like.new_zeros((), dtype=torch.int64), like.new_zeros((), dtype=torch.int64)
    counters = Counters(applied, like.new_zeros(count), like.new_ones(()), streak)
    by_place = dict(enumerate(copies))

    def launch(way: dict[str, int]) -> None:
        if way["KERNELS"]:
            launch_adamw(groups, counters, copies=by_place, clip=1.0, scale_loss=False)
        else:
            reference.adamw_step(groups, counters, clip=1.0)
            copies.copy_(params)

    return launch
