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
    table = {"amd": _configs((1, None))}
    if a.SIZE > 64 or a.qkv.dtype == torch.float32:
        return table | {"other": _configs((2, None), warps=wide_warps)}
    deep = _configs((3, None), (2, None))
    # Masks and ragged tiles take registers of their own, which Hopper's caps leave no room for.
    return table | {"hopper": hopper if _is_plain(a) else deep, "blackwell": deep, "other": deep}


def _is_plain(a: Any) -> bool:
    return a.spans is None and not a.RAGGED


def forward(a: Any) -> dict[str, list[Config]]:
    stages = (3, 2) if a.bits is None else (2, 3)
    return _table(a, _configs((stages[0], 128), (stages[1], 128), (3, None)), wide_warps=4)


def queries(a: Any) -> dict[str, list[Config]]:
    stages = (2, 3) if a.bits is None else (3, 2)
    return _table(a, _configs((stages[0], None), (stages[1], None)), wide_warps=8)


def keys(a: Any) -> dict[str, list[Config]]:
    hopper = _configs((2, 168), (3, None)) if a.bits is None else _configs((3, None), (2, None))
    table = _table(a, hopper, wide_warps=8)
    if "hopper" in table:
        # With mma.sync the operands are in registers too, and a third stage spills. On RTX cards it would also leave
        # shared memory for only one program.
        table["ampere"] = table["other"] if _is_plain(a) else _configs((2, None))
        table["other"] = _configs((2, None))
    return table
