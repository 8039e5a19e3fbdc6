"""Facts about a device, asked of Triton's driver once: a query takes a millisecond. The interpreter has none."""

import contextlib
import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from gpt1_kernels.runtime.backend import interpreting
from gpt1_kernels.runtime.compiling import is_fake


class Hardware(NamedTuple):
    family: str  # selects the tuning candidates
    multiprocessors: int
    name: str


# The interpreter's time goes by the number of programs, so it gets few, with large tiles.
INTERPRETER = Hardware("interpreter", 1, "interpreter")


@functools.cache
def hardware(device: torch.device) -> Hardware:
    if interpreting():
        from gpt1_kernels.runtime import interpreter

        interpreter.correct()
        return INTERPRETER
    try:
        driver = triton.runtime.driver.active
    except RuntimeError as error:
        needs = "a GPU and a C compiler, or TRITON_INTERPRET=1; GPT1_BACKEND=torch does without them"
        raise RuntimeError(f"the Triton kernels need {needs}. Triton says: {error}") from error
    if driver.get_active_torch_device().type != device.type:
        raise RuntimeError(f"the Triton kernels cannot reach tensors on {device}; move them, or unset GPT1_BACKEND")
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        target = driver.get_current_target()
        properties = driver.utils.get_device_properties(driver.get_current_device())
    # The driver's class is in the name so that a stand-in's made-up timings never reach a real GPU. An H100 and an
    # H200 differ only in their memory.
    count, bus = properties["multiprocessor_count"], properties.get("mem_bus_width", 0)
    name = f"{type(driver).__name__}-{target.arch}-{count}-{bus}"
    return Hardware(_family(target.backend, target.arch), count, name)


def _family(backend: str, arch: int) -> str:
    if backend != "cuda":
        return "amd"
    # The A100 and every RTX card, whatever its generation, multiply with mma.sync.
    return {9: "hopper", 10: "blackwell", 11: "blackwell"}.get(arch // 10, "mma.sync")


def resident_programs(x: Tensor, wanted: int, each: int, strips: int = 1) -> int:
    """How many programs a strip gets if `each` fit on a multiprocessor, so that a looping kernel runs as one wave."""
    if is_fake(x):
        return 1  # sizes only scratch buffers, and comparing a symbolic `wanted` would make Dynamo guard on it
    return min(wanted, max(each * hardware(x.device).multiprocessors // strips, 1))
