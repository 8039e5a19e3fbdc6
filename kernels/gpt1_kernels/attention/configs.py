"""Tuning candidates for the attention kernels, best guess first.

Tiles are 64 x 64 on 4 warps. What is left to tune is the depth of the load pipeline, and a register cap that lets one
more program share a multiprocessor.
"""

from typing import Any

import torch

from gpt1_kernels.runtime.choices import Config

Table = dict[str, list[Config]]


def _stages(*depths: int, **options: int) -> list[Config]:
    return [{"num_warps": 4, "num_stages": depth, **options} for depth in depths]


def _is_wide(a: Any) -> bool:
    return a.SIZE > 64 or a.qkv.dtype == torch.float32


def _is_plain(a: Any) -> bool:
    """Masks and ragged tiles take registers of their own, which a cap leaves no room for."""
    return a.spans is None and not a.RAGGED


def forward(a: Any) -> Table:
    table = {"amd": _stages(1), "other": _stages(2) if _is_wide(a) else _stages(3, 2)}
    if _is_plain(a) and not _is_wide(a):
        table["hopper"] = _stages(*((3, 2) if a.bits is None else (2, 3)), maxnreg=128)
    return table


def queries(a: Any) -> Table:
    if _is_wide(a):
        return {"amd": _stages(1), "other": _stages(2, num_warps=8)}
    return {"amd": _stages(1), "other": _stages(2, 3) if a.bits is None else _stages(3, 2)}


def keys(a: Any) -> Table:
    if _is_wide(a):
        return queries(a)
    capped = _stages(2, maxnreg=168) + _stages(3)
    return {
        "amd": _stages(1),
        "hopper": capped if _is_plain(a) and a.bits is None else _stages(3, 2),
        "blackwell": _stages(3, 2),
        # With mma.sync a third stage spills, and on RTX cards leaves shared memory for only one program.
        "other": _stages(2),
    }
