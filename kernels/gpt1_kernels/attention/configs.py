"""Tuning candidates for the attention kernels, best guess first.

Tiles are 64 x 64 on 4 warps throughout: larger ones were slower on Hopper and spill elsewhere. What is left to tune is
the depth of the load pipeline, and a register cap that lets one more program share a multiprocessor.
"""

from typing import Any

import torch

from gpt1_kernels.runtime.choices import Config


def _configs(*settings: tuple[int, int | None], warps: int = 4) -> list[Config]:
    return [{"num_warps": warps, "num_stages": stages} | ({"maxnreg": cap} if cap else {}) for stages, cap in settings]


def _table(a: Any, hopper: list[Config], wide_warps: int) -> dict[str, list[Config]]:
    amd = _configs((1, None))
    if a.SIZE > 64 or a.qkv.dtype == torch.float32:
        return {"amd": amd, "other": _configs((2, None), warps=wide_warps)}
    other = _configs((3, None), (2, None))
    # Masks and ragged tiles take registers of their own, which the caps leave no room for.
    return {"amd": amd, "hopper": hopper if a.spans is None and not a.RAGGED else other, "other": other}


def forward(a: Any) -> dict[str, list[Config]]:
    stages = (3, 2) if a.bits is None else (2, 3)
    return _table(a, _configs((stages[0], 128), (stages[1], 128), (3, None)), wide_warps=4)


def queries(a: Any) -> dict[str, list[Config]]:
    stages = (2, 3) if a.bits is None else (3, 2)
    return _table(a, _configs((stages[0], None), (stages[1], None)), wide_warps=8)


def keys(a: Any) -> dict[str, list[Config]]:
    hopper = _configs((2, 168), (3, None)) if a.bits is None else _configs((3, None), (2, None))
    return _table(a, hopper, wide_warps=8)
