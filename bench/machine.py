"""The hardware and the versions that a report's figures belong to."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from bench.measure import clock
from gpt1.training.hardware import choose_device, choose_dtype, device_name, peak_flops
from gpt1_kernels import backend_name

_PACKAGES = ("torch", "triton", "transformers", "liger-kernel", "flash-attn")


def describe() -> dict[str, Any]:
    device = choose_device()
    host = f"{_cpu_name()}, {torch.get_num_threads()} of {os.cpu_count()} threads"
    listed = peak_flops(device_name(device))
    return {
        "hardware": host if device.type == "cpu" else f"{device_name(device)} (host: {host})",
        "backend": backend_name(device, choose_dtype("auto", device)),
        "disabled": os.environ.get("GPT1_DISABLE", ""),
        "versions": {name: version for name in _PACKAGES if (version := _version(name))},
        "peak_flops": listed or _matmul_rate(device),
        "peak_flops_source": "the maker's figure" if listed else "a large matmul, timed in this run",
    }


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _matmul_rate(device: torch.device) -> float:
    """The best of five, at the first size that takes 50 ms: a shorter one may only time the waking of threads."""
    for size in (512, 1024, 2048, 4096, 8192):
        matrix = torch.randn(size, size, device=device, dtype=choose_dtype("auto", device))
        times = []
        for _ in range(5):
            start = clock()
            matrix @ matrix
            times.append(clock() - start)
        if min(times) >= 0.05:
            break
    return 2 * size**3 / min(times)
