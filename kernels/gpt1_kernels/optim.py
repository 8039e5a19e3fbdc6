"""The optimizer's op, which `gpt1.AdamW` is built on, and what capturing a step must know."""

from gpt1_kernels.ops.adamw.op import adamw_step
from gpt1_kernels.ops.adamw.state import Counters, Group, NotWarmedUp, Slot, check_not_capturing

__all__ = ["Counters", "Group", "NotWarmedUp", "Slot", "adamw_step", "check_not_capturing"]
