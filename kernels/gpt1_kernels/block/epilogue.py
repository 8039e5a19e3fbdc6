"""Whether GELU runs inside the MLP's matmuls.

cuBLAS and a kernel of its own are the default. The epilogue is used only once it has agreed with them on this GPU, and
has been timed as faster.
"""

import functools

import torch
import triton
from torch import Tensor

from gpt1_kernels.block import mlp
from gpt1_kernels.block.linear import Linear
from gpt1_kernels.ops.gelu import epilogue, kernel
from gpt1_kernels.runtime import devices, tuning
from gpt1_kernels.runtime.backend import interpreting, is_capturing, notice
from gpt1_kernels.runtime.private import in_dispatch_mode, is_fake

EPILOGUE_FROM = 1 << 24  # elements; fewer would not keep the persistent programs busy
_WAYS = [{"EPILOGUE": 0}, {"EPILOGUE": 1}]


def epilogue_wins(layer: mlp.MLP, x: Tensor) -> bool:
    """Only the tanh form in bf16 is tried, as bf16's rounding is coarser than the error of the GPU's own tanh."""
    width, inner = layer.fc.features()
    if x.dtype != torch.bfloat16 or is_fake(x) or x.shape[0] * inner < EPILOGUE_FROM:
        return False
    if layer.exact_gelu or layer.fc.bias is None or layer.remakes_activation():
        return False
    if any(part.transposed or part.adapter is not None for part in (layer.fc, layer.proj)):
        return False
    hardware = devices.hardware(x.device)
    if hardware.family != "hopper" or not epilogue.can_describe(x, layer.fc.weight, layer.proj.weight):
        return False
    # The code is part of the name, so that a choice restored after an upgrade does not stand in for the trial.
    source = f"{triton.__version__}-{epilogue.matmul_gelu_kernel.source[:8]}-{epilogue.matmul_slope_kernel.source[:8]}"
    variant = f"{hardware.name} gelu_epilogue {source} WIDTH={width} INNER={inner}"
    # A dispatch mode, such as selective checkpointing, would take the trial's matmuls for the model's.
    can_time = not (interpreting() or is_capturing(x) or in_dispatch_mode())
    with torch.cuda.device_of(x):
        prepare = functools.partial(_trial, x, inner) if can_time else None
        return bool(tuning.choose(variant, source, _WAYS, prepare)["EPILOGUE"])


def _trial(like: Tensor, inner: int) -> tuning.Launch | None:
    """Both passes on random inputs, as a launch to time. None, with a notice, unless the two ways agree."""
    generator, width = torch.Generator(like.device).manual_seed(0), like.shape[1]

    def normal(*shape: int, std: float = 1.0) -> Tensor:
        return like.new_empty(shape).normal_(std=std, generator=generator)

    x = normal(*like.shape)
    fc = Linear(normal(width, inner, std=width**-0.5), normal(inner).float(), grad_dtype=None)
    proj = Linear(normal(inner, width), normal(width), grad_dtype=None)

    def launch(way: dict[str, int]) -> list[Tensor]:
        """Only the parts in which the two ways differ. `x` also serves as the output's gradient."""
        if way["EPILOGUE"]:
            activation, slope = fc.forward_into_gelu(x)
            return [activation, *proj.input_grad_through_gelu(x, slope)]
        pre_activation, _ = fc.forward(x)
        activation = kernel.forward(x=pre_activation, bias=fc.bias, exact=False)
        grads = kernel.backward(grad=proj.input_grad(x), x=pre_activation, bias=fc.bias, exact=False, sum_bias=True)
        return [activation, *grads]  # type: ignore[list-item]

    try:
        plain, fused = ([activation, grad, partial.sum(0)] for activation, grad, partial in map(launch, _WAYS))
        limit = 2 * torch.finfo(x.dtype).eps  # between them the two ways round four times, by half an epsilon each
        if all((a - b).abs().max() <= limit * a.abs().max() for a, b in zip(plain, fused, strict=True)):
            return launch
        fault = "its results differ from cuBLAS's"
    except Exception as error:  # whatever keeps it from compiling or launching, the other way still works
        fault = f"{type(error).__name__}: {error}"
    notice(f"GELU stays a kernel of its own, as its matmul epilogue failed on this GPU: {fault}")
    return None
