"""What describes an update to `adamw_step` and to its reference."""

from typing import NamedTuple

import torch
from torch import Tensor

GROWTH_INTERVAL = 2000  # finite updates in a row before the loss scale doubles


class Slot(NamedTuple):
    """One parameter that has a gradient."""

    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    place: int  # in `Counters.steps`
    decays: bool


class Group(NamedTuple):
    slots: list[Slot]
    rates: Tensor  # learning rates, by the count of applied updates; the last one holds from then on
    betas: tuple[float, ...]
    eps: float
    weight_decay: float


class Counters(NamedTuple):
    """They live on the device, and are updated in place."""

    applied: Tensor  # int64: the updates that were not skipped
    steps: Tensor  # fp32: that count for each parameter, which may have sat some out
    loss_scale: Tensor
    streak: Tensor  # int64: finite updates since the last that was not


class NotWarmedUp(RuntimeError):
    """A step has to run once outside a CUDA graph, to make its state, before it can be captured."""


def check_not_capturing(device: torch.device) -> None:
    """Call this before making a tensor that outlasts a step. In a capture, only replays would fill it, each anew."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise NotWarmedUp("AdamW cannot make its state inside a CUDA graph's capture; run one step before it")
