"""Whether an op runs on Triton or on PyTorch's own ops, and in which dtype. Nothing here imports Triton."""

import functools
import importlib.util
import logging
import os

import torch
from torch import Tensor

from gpt1_kernels.runtime.checks import check_choice
from gpt1_kernels.runtime.private import constant_when_compiling

OPS = ("attention", "bias_gelu", "layer_norm", "cross_entropy", "embedding", "adamw", "decode")
_SWITCHES = (*OPS, "compute_copies")  # what GPT1_DISABLE may name
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_WIDTH = 8192

_log = logging.getLogger("gpt1")
_noticed: set[str] = set()


class BackendError(RuntimeError):
    """Triton was chosen, and cannot run on this machine."""


def backend_name(device: torch.device | str) -> str:
    """Which backend runs the ops on this device: "triton" or "torch"."""
    mode = _mode()
    return "torch" if mode == "torch" or (mode == "auto" and _no_triton(torch.device(device))) else "triton"


def use_triton(op: str, device: torch.device, unsupported: str | None, slower: bool = False) -> bool:
    """`unsupported` says what the kernel cannot take. `slower`: it can, but on a GPU PyTorch does it faster."""
    use, reason = _decide(op, device, unsupported, slower)
    if reason:
        notice(reason)
    return use


def all_use_triton(ops: tuple[str, ...], device: torch.device, slower: bool = False) -> bool:
    """For an op that fuses several others. It says nothing: if it declines, they run and speak for themselves."""
    return all(_decide(op, device, None, slower)[0] for op in ops)


@constant_when_compiling
def _decide(op: str, device: torch.device, unsupported: str | None, slower: bool) -> tuple[bool, str | None]:
    mode = _mode()
    if mode == "torch" or not is_enabled(op):
        return False, None
    if mode == "triton":
        if unsupported:
            raise ValueError(f"GPT1_BACKEND=triton, but the {op} kernel cannot run: {unsupported}")
        if not _has_triton():
            raise BackendError("GPT1_BACKEND=triton, but Triton is not installed")
        return True, None
    if reason := _no_triton(device):
        return False, f"running on PyTorch's ops, not the Triton kernels: {reason}"
    if unsupported:
        return False, f"{op} runs on PyTorch's ops: {unsupported}"
    return not (slower and device.type == "cuda"), None


def is_enabled(name: str) -> bool:
    return name not in _disabled(os.environ.get("GPT1_DISABLE", ""))


def notice(message: str) -> None:
    """Say it once, on the `gpt1` logger. Not while compiling, where logging would break the graph."""
    if not torch.compiler.is_compiling() and message not in _noticed:
        _noticed.add(message)
        _log.warning(f"gpt1: {message}")


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def unsupported_dtype(*dtypes: torch.dtype) -> str | None:
    for dtype in dtypes:
        if dtype not in DTYPES:
            return f"the dtype is {dtype}, and the kernels take float32, float16 and bfloat16"
    return None


def unsupported_width(width: int) -> str | None:
    """For the kernels that hold a whole row in registers."""
    return None if width <= MAX_WIDTH else f"the width is {int(width)}, and the kernel takes up to {MAX_WIDTH}"


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which a matmul would take `x`, by the autocast state of its own device type."""
    kind = x.device.type
    if kind != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


@constant_when_compiling
def full_precision(dtype: torch.dtype) -> bool:
    """Whether products in this dtype must stay off the tensor cores."""
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"


def _mode() -> str:
    mode = os.environ.get("GPT1_BACKEND") or "auto"
    check_choice("GPT1_BACKEND", mode, ("auto", "triton", "torch"))
    return mode


@functools.cache
def _disabled(setting: str) -> list[str]:
    names = setting.replace(",", " ").split()
    for name in names:
        check_choice("a name in GPT1_DISABLE", name, _SWITCHES)
    return names


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _no_triton(device: torch.device) -> str | None:
    """Why `auto` leaves this device to PyTorch, or None."""
    if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
        return f"the tensors are on {device.type}, and the kernels need an NVIDIA GPU"
    if not _has_triton():
        return "Triton is not installed"
    return _unsuited_gpu(device) if device.type == "cuda" else None


@functools.cache
def _unsuited_gpu(device: torch.device) -> str | None:
    if torch.version.hip:
        return "on AMD GPUs they are opt-in, with GPT1_BACKEND=triton"
    major, minor = torch.cuda.get_device_capability(device)
    return f"this GPU has compute capability {major}.{minor}, and they need 8.0" if major < 8 else None
