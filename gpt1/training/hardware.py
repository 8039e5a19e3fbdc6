"""What suits a device: its precision, how many examples it holds at once, and its peak rate for MFU."""

import os
import re

import torch

from gpt1.model.config import Config
from gpt1.training.recipe import PRECISIONS, check_precision
from gpt1_kernels import autocast_dtype, backend_name

# The makers' figures for dense 16-bit matmuls that sum in fp32. The first pattern found in a name counts.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "G?H[12]00|H800": 989,
    "A100|A800": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A40": 150,
    "A10": 125,
    "RTX A6000": 155,
    "RTX 5090$": 209.5,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
    "V100": 125,
    "T4": 65,
    "MI300X": 1307,
}
_BYTES_PER_PARAMETER = 16  # in fp32: the weight, its gradient and Adam's two moments
_CPU_BYTES = 2 * 2**30  # for one pass's activations; a larger pass is no faster there


def peak_flops(gpu_name: str) -> float | None:
    """FLOP/s in 16 bits for a name from `torch.cuda.get_device_name`, or None for a GPU that is not listed."""
    for pattern, tflops in _PEAK_TFLOPS.items():
        if re.search(rf"\b({pattern})\b", gpu_name):
            return tflops * 1e12
    return None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(f"device is {name!r}; it must be auto, cpu, cuda or cuda:N")
    if name == "cpu":
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"device is cuda:{index}, but PyTorch sees {count} CUDA devices")
    return torch.device("cuda", index)


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Under "auto": bf16 on a GPU that has it, fp16 on an older one, fp32 on a CPU."""
    check_precision(precision)
    if precision != "auto":
        return PRECISIONS[precision]
    return autocast_dtype(device) if device.type == "cuda" else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled=enabled)


def rows_that_fit(config: Config, context: int, device: torch.device, dtype: torch.dtype, fused: bool = True) -> int:
    """A cautious estimate of the rows that one pass can hold. Free memory varies, so it goes by the total."""
    per_token = 20 * dtype.itemsize * config.n_layer * config.n_embd
    backend = backend_name(device, dtype) if fused else "torch"
    if backend != "triton":  # twice the activations without fused blocks, and all the logits without the kernels
        per_token = 2 * per_token + (12 * config.vocab_size if backend == "torch" else 0)
    if device.type == "cuda":
        weights = 12 * config.n_layer * config.n_embd**2 + config.vocab_size * config.n_embd
        budget = 0.7 * torch.cuda.get_device_properties(device).total_memory - 22 * weights
    else:
        per_token += 12 * config.n_layer * config.n_head * context  # with dropout, attention keeps its scores
        budget = _CPU_BYTES
    return max(1, int(budget // (per_token * context)))


def check_model_fits(config: Config, device: torch.device) -> None:
    """By the training state alone, so it refuses only what cannot fit at any batch size."""
    parameters = (12 * config.n_layer * config.n_embd + config.vocab_size + config.n_positions) * config.n_embd
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:  # Windows does not say, so assume more than it has
        memory = 1 << 40
    if (needed := parameters * _BYTES_PER_PARAMETER) > memory:
        raise ValueError(
            f"a model of {config.n_layer:,} layers, width {config.n_embd:,} and {config.n_positions:,} positions needs "
            f"{needed >> 30:,} GiB to train, and {device} has {memory >> 30:,}; choose a smaller one"
        )
