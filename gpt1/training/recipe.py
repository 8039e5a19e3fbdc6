"""The settings of the training loop: those that decide the result, and those that only decide how it is reached."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpt1_kernels.support import check_choice

MAX_STEPS = 100_000_000  # the schedule is a table with one rate for each update
MAX_LR = 10  # Adam moves each weight by about this much an update, and the weights are near 0.02
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not (math.isfinite(value) and low <= value <= high):
        limits = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise ValueError(f"{name} is {value}; it must be {limits}")


def check_precision(precision: str) -> None:
    check_choice("precision", precision, ("auto", *PRECISIONS))


@dataclass(frozen=True)
class Recipe:
    """What a resumed run must share with the saved one. The defaults are the paper's."""

    steps: int
    lr: float = 2.5e-4
    warmup: int = 2000
    schedule: str = "cosine"  # or "linear"; both end at 0
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.01
    clip: float = 1.0  # the limit on the gradient's norm; 0 for none
    precision: str = "auto"  # or a key of PRECISIONS
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("steps", self.steps, 1, MAX_STEPS)
        check_range("seed", self.seed, 0, 2**63 - 1)
        check_range("eps", self.eps, 1e-30)
        check_range("lr", self.lr, 0, MAX_LR)
        for name in ("warmup", "weight_decay", "clip"):
            check_range(name, getattr(self, name), 0)
        for name in ("beta1", "beta2"):
            check_range(name, getattr(self, name), 0, 0.999999)
        check_choice("schedule", self.schedule, ("cosine", "linear"))
        check_precision(self.precision)

    def rates(self) -> Tensor:
        """Each update's learning rate: a line up to `lr`, then the decay, which reaches 0 just after the last."""
        update = torch.arange(self.steps, dtype=torch.float64)
        decayed = (update - self.warmup) / max(self.steps - self.warmup, 1)
        falling = 1 - decayed if self.schedule == "linear" else (1 + torch.cos(math.pi * decayed)) / 2
        return (self.lr * torch.where(update < self.warmup, (update + 1) / self.warmup, falling)).float()


@dataclass(frozen=True)
class Options:
    """What may change when a run is resumed."""

    micro_batch_size: int | None = None  # examples that one process runs at once; None for all of its share
    eval_every: int | None = None  # steps between calls of `evaluate`, which also follows the last step
    save_minutes: float = 10.0  # between checkpoints; 0 saves after every step
    cuda_graph: bool = False  # only for a job whose batches come in a few shapes
    tensorboard: bool = False
    ddp_graph: bool = False  # let `cuda_graph` hold on several GPUs too, with the gradient exchange in the graph
    bf16_allreduce: bool = False  # exchange gradients in bf16
    on_log: Callable[[dict[str, Any]], object] | None = None  # gets each line of metrics.jsonl, in the main process

    def __post_init__(self) -> None:
        check_range("micro_batch_size", self.micro_batch_size, 1)
        check_range("eval_every", self.eval_every, 1)
        check_range("save_minutes", self.save_minutes, 0)
