"""Deals the parameters into launches, and their elements into chunks."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.ops.adamw import kernel, state
from gpt1_kernels.ops.adamw.state import Counters, Group, Slot
from gpt1_kernels.runtime.backend import interpreting

# A launch takes 4,096 bytes of arguments, and a slot has four pointers. A launch is filled up with repeats, so that
# all models share one compiled kernel.
SLOTS = 80
CHUNK_TILES = 8  # enough to outweigh a program's set-up, and few enough for many waves of programs


class _Batch(NamedTuple):
    """The slots of one launch. Their dtypes are the same."""

    group: Group
    slots: list[Slot]
    table: Tensor


def launch_adamw(groups: Sequence[Group], counters: Counters, *, clip: float, scale_loss: bool) -> Tensor:
    applied, steps, loss_scale, streak = counters
    batches = [batch for group in groups for batch in _batches(group)]
    sizes = [len(batch.table) for batch in batches]
    partials, decisions = steps.new_empty(sum(sizes)), steps.new_empty(kernel.DECISIONS.value)
    for batch, part in zip(batches, partials.split(sizes), strict=True):
        grads = _filled([slot.grad for slot in batch.slots])
        kernel.adamw_norm_kernel(partials=part, table=batch.table, grads=grads, chunks=len(part))

    places = _on_device(tuple(slot.place for batch in batches for slot in batch.slots), steps.device)
    kernel.adamw_decide_kernel(
        decisions=decisions,
        partials=partials,
        places=places,
        rates=groups[0].rates,
        applied=applied,
        steps=steps,
        loss_scale=loss_scale,
        streak=streak,
        chunks=len(partials),
        slots=len(places),
        last_rate=groups[0].rates.numel() - 1,
        growth_interval=state.GROWTH_INTERVAL,
        clip=float(clip or math.inf),
        SCALE_LOSS=scale_loss,
    )

    for group, slots, table in batches:
        params, grads, exp_avgs, exp_avg_sqs, *_ = zip(*slots, strict=True)
        kernel.adamw_update_kernel(
            table=table,
            weights=_filled(params),
            grads=_filled(grads),
            exp_avgs=_filled(exp_avgs),
            exp_avg_sqs=_filled(exp_avg_sqs),
            decisions=decisions,
            rates=group.rates,
            applied=applied,
            steps=steps,
            chunks=len(table),
            last_rate=group.rates.numel() - 1,
            rest_1=1.0 - group.betas[0],
            rest_2=1.0 - group.betas[1],
            eps=float(group.eps),
            weight_decay=float(group.weight_decay),
        )
    return decisions[: kernel.DIVISOR.value]


def _batches(group: Group) -> Iterator[_Batch]:
    by_dtypes: dict[torch.dtype, list[Slot]] = {}
    for slot in group.slots:
        by_dtypes.setdefault(slot.param.dtype, []).append(slot)
    for alike in by_dtypes.values():
        for start in range(0, len(alike), SLOTS):
            slots = alike[start : start + SLOTS]
            facts = tuple([(slot.param.numel(), slot.place, slot.decays) for slot in slots])
            yield _Batch(group, slots, _table(facts, group.rates.device))


def _filled(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The interpreter compiles nothing, and pays for each argument."""
    return (*tensors, *[tensors[-1]] * (0 if interpreting() else SLOTS - len(tensors)))


# These are kept for good, as a CUDA graph may hold their addresses. Each set of parameters takes some 100 kB.
@functools.cache
def _table(facts: tuple[tuple[int, int, bool], ...], device: torch.device) -> Tensor:
    """A row for each chunk, with the columns that the kernels name."""
    tile, chunk = kernel.TILE.value, kernel.TILE.value * CHUNK_TILES
    rows = [
        (slot, start // tile, min(chunk, size - start), place, decays)
        for slot, (size, place, decays) in enumerate(facts)
        for start in range(0, size, chunk)
    ]
    return _upload(rows, device)


@functools.cache
def _on_device(places: tuple[int, ...], device: torch.device) -> Tensor:
    return _upload(places, device)


def _upload(values: Sequence[object], device: torch.device) -> Tensor:
    """From pinned memory, or the copy would be a host sync."""
    state.check_not_capturing(device)
    with torch.inference_mode(False):
        on_host = torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        return on_host.to(device, non_blocking=True)
