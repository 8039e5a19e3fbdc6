"""Whether an op runs on Triton or on PyTorch's own ops, and in which dtype. Nothing here imports Triton."""

import functools
import importlib.util
import logging
import os
import threading

import torch
from torch import Tensor

from gpt1_kernels.runtime.checks import check_choice
from gpt1_kernels.runtime.private import constant_when_compiling

OPS = ("attention", "bias_gelu", "layer_norm", "cross_entropy", "embedding", "adamw", "decode")
_SWITCHES = (*OPS, "plans")  # what GPT1_DISABLE may name
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_WIDTH = 8192
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")

# Held through a CUDA graph's capture and through tuning. Each waits for the whole device, which breaks a capture.
device_lock = threading.RLock()

_log = logging.getLogger("gpt1")
_noticed: set[str] = set()


class BackendError(RuntimeError):
    """Triton was chosen, and cannot run on this machine."""


def backend_name(device: torch.device | str, dtype: torch.dtype | None = None) -> str:
    """What runs the ops on `device` when matmuls are in `dtype`, which is 16 bits unless given.

    - "triton": the kernels, fused blocks included.
    - "triton+sdpa": the kernels one by one, with attention on PyTorch's SDPA. That is so on a T4, and in fp32 unless
      TF32 is allowed.
    - "torch": PyTorch's ops.

    It follows `GPT1_BACKEND`, and takes no account of ops that `GPT1_DISABLE` names.
    """
    device, mode = torch.device(device), _mode()
    if mode == "torch" or (mode == "auto" and (_no_triton(device) or dtype not in (None, *DTYPES))):
        return "torch"
    slower = mode == "auto" and device.type == "cuda" and dtype is not None and full_precision(dtype)
    return "triton+sdpa" if slower or _is_before_ampere(device) else "triton"


def autocast_dtype(device: torch.device | str) -> torch.dtype:
    """The 16-bit dtype for `torch.autocast` on `device`: bf16, or fp16 on a GPU below compute capability 8.0.

    Such a GPU, a T4 for one, has no tensor cores for bf16. To train in fp16, scale the loss.
    """
    return torch.float16 if _is_before_ampere(torch.device(device)) else torch.bfloat16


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
    if mode == "auto" and (reason := _no_triton(device)):
        return False, f"running on PyTorch's ops, not the Triton kernels: {reason}"
    if op == "attention" and _is_before_ampere(device):  # there `tl.dot` compiles to scalar code, with 8 KB of spills
        return False, "attention runs on PyTorch's SDPA: Triton uses tensor cores only from compute capability 8.0"
    if mode == "triton":
        if unsupported:
            raise ValueError(f"GPT1_BACKEND=triton, but the {op} kernel cannot run: {unsupported}")
        if not _has_triton():
            raise BackendError("GPT1_BACKEND=triton, but Triton is not installed")
        return True, None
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


def is_capturing(x: Tensor) -> bool:
    """Whether work on this tensor is being recorded into a CUDA graph."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def is_out_of_memory(error: RuntimeError) -> bool:
    """Whether memory ran out, by the error's words: cuBLAS, Triton and `torch.compile` each raise their own type."""
    return any(words in str(error) for words in _NO_MEMORY)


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
    if device.type == "cuda" and torch.version.hip:
        return "on AMD GPUs they are opt-in, with GPT1_BACKEND=triton"
    if (capability := _capability(device)) and capability < (7, 5):
        return f"this GPU has compute capability {capability[0]}.{capability[1]}, and they need 7.5"
    return None


@constant_when_compiling
def _is_before_ampere(device: torch.device) -> bool:
    capability = _capability(device)
    return capability is not None and capability < (8, 0)


@functools.cache
def _capability(device: torch.device) -> tuple[int, int] | None:
    """None off a GPU. Fake CUDA tensors can exist without one."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and torch.cuda.is_available() else None
