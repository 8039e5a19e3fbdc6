"""GELU with the matmul that feeds it, in one of two ways: cuBLAS and a kernel of its own, or `epilogue`.

cuBLAS is the default. The epilogue is used only once it has agreed with it on this GPU, and has been timed as faster.
"""

import functools

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from gpt1_kernels.gelu import epilogue, kernel
from gpt1_kernels.runtime import devices, tuning
from gpt1_kernels.runtime.backend import interpreting, notice
from gpt1_kernels.runtime.compiling import is_fake

EPILOGUE_FROM = 1 << 24  # elements; fewer would not keep the persistent programs busy
_WAYS = [{"EPILOGUE": 0}, {"EPILOGUE": 1}]


def forward(x: Tensor, up: Tensor, bias: Tensor, exact: bool, in_epilogue: bool) -> tuple[Tensor, Tensor]:
    """gelu(x @ up + bias), and what backward needs: the product, in the dtype of `x`, or else the slope."""
    if in_epilogue:
        return epilogue.forward(x, up, bias)
    inner = torch.mm(x, up)
    return kernel.forward(inner, bias, exact), inner


def backward(
    grad: Tensor, down: Tensor, kept: Tensor, bias: Tensor, exact: bool, sum_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """From the gradient of `gelu(...) @ down`: that of GELU's input, and partial sums of the bias's."""
    if kept.dtype != grad.dtype:
        return epilogue.backward(grad, down, kept)
    return kernel.backward(F.linear(grad, down), kept, bias, exact, sum_bias)


def epilogue_wins(x: Tensor, up: Tensor, down: Tensor) -> bool:
    """For the tanh form. Only bf16 is tried, as its rounding is coarser than the error of the GPU's own tanh."""
    if x.dtype != torch.bfloat16 or is_fake(x) or x.shape[0] * up.shape[1] < EPILOGUE_FROM:
        return False
    hardware = devices.hardware(x.device)
    if hardware.family != "hopper" or not epilogue.can_describe(x, up, down):
        return False
    # The code is part of the name, so that a choice restored after an upgrade does not stand in for the trial.
    source = f"{triton.__version__}-{epilogue.matmul_gelu_kernel.source[:8]}-{epilogue.matmul_slope_kernel.source[:8]}"
    variant = f"{hardware.name} gelu_epilogue {source} WIDTH={up.shape[0]} INNER={up.shape[1]}"
    # A dispatch mode, such as selective checkpointing, would take the trial's matmuls for the model's.
    can_time = not (interpreting() or tuning.is_capturing(x) or torch._C._len_torch_dispatch_stack())
    with torch.cuda.device_of(x):
        prepare = functools.partial(_trial, x, up.shape[1]) if can_time else None
        return bool(tuning.choose(variant, source, _WAYS, prepare)["EPILOGUE"])


def _trial(like: Tensor, inner: int) -> tuning.Launch | None:
    """Both passes on random inputs, as a launch to time. None, with a notice, unless the two ways agree."""
    generator, width = torch.Generator(like.device).manual_seed(0), like.shape[1]
    x, up, down, bias = (
        like.new_empty(shape).normal_(std=std, generator=generator)
        for shape, std in [(like.shape, 1), ((width, inner), width**-0.5), ((inner, width), 1), ((inner,), 1)]
    )
    bias = bias.float()

    def launch(way: dict[str, int]) -> list[Tensor]:
        active, kept = forward(x, up, bias, False, bool(way["EPILOGUE"]))
        return [active, *backward(x, down, kept, bias, False, True)]  # type: ignore[list-item]

    try:
        plain, fused = ([active, grad, partial.sum(0)] for active, grad, partial in map(launch, _WAYS))
        limit = 2 * torch.finfo(x.dtype).eps  # between them the two ways round four times, by half an epsilon each
        if all((a - b).abs().max() <= limit * a.abs().max() for a, b in zip(plain, fused, strict=True)):
            return launch
        fault = "its results differ from cuBLAS's"
    except Exception as error:  # whatever keeps it from compiling or launching, the other way still works
        fault = f"{type(error).__name__}: {error}"
    notice(f"gpt1: GELU stays a kernel of its own, as its matmul epilogue failed on this GPU: {fault}")
    return None
