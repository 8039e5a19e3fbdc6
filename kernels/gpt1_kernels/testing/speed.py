"""The wall time of an op's forward and backward pass, beside its reference's and that of PyTorch's own best ops."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.testing.cases import WITH_DROPOUT, Sizes, fused_op, reference_op, sample_inputs


class Timing(NamedTuple):
    """Seconds a call. `pytorch` is None where that is what ran."""

    sizes: Sizes
    ours: float
    reference: float
    pytorch: float | None


def clock(device: torch.device) -> float:
    """The time once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def time_op(op: str, sizes: Sizes, device: torch.device, dtype: torch.dtype, p: float, on_triton: bool) -> Timing:
    inputs = sample_inputs(op, sizes, device, dtype)
    leaves = [x.requires_grad_() for x in inputs.values() if x.is_floating_point()]
    options = {"dropout_p": p} if op in WITH_DROPOUT else {}
    mixed = dtype != torch.float32
    calls = 5 if device.type == "cuda" else 1

    def seconds(function: Callable[..., Tensor]) -> float:
        def forward() -> Tensor:
            with torch.autocast(device.type, dtype if mixed else None, enabled=mixed):
                return function(**inputs, **options)

        upstream, rounds = torch.randn_like(forward()), []
        for _ in range(4):
            start = clock(device)
            for _ in range(calls):
                torch.autograd.grad(forward(), leaves, upstream)
            rounds.append((clock(device) - start) / calls)
        return statistics.median(rounds[1:])  # the first compiles and tunes

    ours, reference = seconds(fused_op(op, sizes)), seconds(reference_op(op, sizes))
    if not on_triton:
        return Timing(sizes, ours, reference, None)
    with _on_pytorchs_ops():
        return Timing(sizes, ours, reference, seconds(fused_op(op, sizes)))


@contextmanager
def _on_pytorchs_ops() -> Iterator[None]:
    before = os.environ.get("GPT1_BACKEND", "")  # empty means the default
    os.environ["GPT1_BACKEND"] = "torch"
    try:
        yield
    finally:
        os.environ["GPT1_BACKEND"] = before
