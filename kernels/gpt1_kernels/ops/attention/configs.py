"""Tuning candidates for the attention kernels, best guess first.

Tiles are 64 x 64 on 4 warps. What is left to tune is the depth of the load pipeline, a register cap that lets one
more program share an SM, and whether dK and dV take a tile's queries at once or in halves.
"""

from typing import Any

import torch

from gpt1_kernels.runtime.choices import Config

Table = dict[str, list[Config]]


def _stages(*depths: int, **options: int) -> list[Config]:
    return [{"num_warps": 4, "num_stages": depth, **options} for depth in depths]


def _is_wide(a: Any) -> bool:
    return a.HEAD_DIM > 64 or a.qkv.dtype == torch.float32


def _is_plain(a: Any) -> bool:
    """Masks and ragged tiles take registers of their own, which a cap leaves no room for."""
    return a.spans is None and not a.RAGGED


def forward(a: Any) -> Table:
    table = {"amd": _stages(1), "other": _stages(2) if _is_wide(a) else _stages(3, 2)}
    if _is_plain(a) and not _is_wide(a):
        table["hopper"] = _stages(*((3, 2) if a.keep_bits is None else (2, 3)), maxnreg=128)
    return table


def queries(a: Any) -> Table:
    if _is_wide(a):
        return {"amd": _stages(1), "other": _stages(2, num_warps=8)}
    table = {"amd": _stages(1), "other": _stages(2, 3) if a.keep_bits is None else _stages(3, 2)}
    if a.strides is not None and not _is_plain(a):
        table["mma.sync"] = _stages(2)  # with three inputs' addresses, a third stage spills
    return table


def keys(a: Any) -> Table:
    if _is_wide(a):
        step = a.BLOCK_N if _is_plain(a) else 32
        return {"amd": _stages(1, BLOCK_M=step), "other": _stages(2, num_warps=8, BLOCK_M=step)}
    whole = hopper = _stages(3, 2, BLOCK_M=64)
    if _is_plain(a):
        # Under the cap three programs share an SM. Whole tiles fit it only without dropout.
        halves = _stages(3, BLOCK_M=32, maxnreg=168)
        hopper = whole + halves if a.keep_bits is not None else _stages(2, BLOCK_M=64, maxnreg=168) + whole[:1] + halves
    return {
        "amd": _stages(1, BLOCK_M=64),
        "interpreter": whole,
        "hopper": hopper,
        "blackwell": whole,
        # mma.sync takes its operands from registers, so whole tiles spill. With a mask, so does a third stage.
        "other": _stages(2, 3, BLOCK_M=32) if _is_plain(a) else _stages(2, BLOCK_M=32),
    }
