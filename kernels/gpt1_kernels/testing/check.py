"""Each op, forward and backward, against its reference on the user's own device."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from gpt1_kernels.runtime.backend import backend_name, full_precision, interpreting, is_out_of_memory, use_triton
from gpt1_kernels.testing.accuracy import Error, compare
from gpt1_kernels.testing.cases import BLOCKS, WITH_DROPOUT, Sizes, fused_op, reference_op, sample_inputs
from gpt1_kernels.testing.masks import dropout_mask, reseeded
from gpt1_kernels.testing.speed import Timing, time_op

# Each op, and the names in GPT1_DISABLE that send it to PyTorch. Any one will do; the first costs least.
_SWITCHES = {
    "causal_attention": ("attention",),
    "attention": ("attention",),
    "bias_gelu": ("bias_gelu",),
    "residual_layer_norm": ("layer_norm",),
    "linear_cross_entropy": ("cross_entropy",),
    "embedding": ("embedding",),
    BLOCKS: ("bias_gelu", "layer_norm", "attention"),
}
_DROPOUT = 0.1  # the rate is compiled in, so this checks the very code that the paper's recipe runs
_SMALL = Sizes(batch=2, length=24, width=32, heads=2, vocab=50)
_TIMED_ON_A_CPU = Sizes(batch=4, length=128, width=128, heads=2, vocab=2000)
_ON_A_GPU = Sizes(batch=64)
_T = TypeVar("_T")


class Result(NamedTuple):
    """`tensor` is the output or gradient that came nearest its limit, or went furthest past it."""

    op: str
    backend: str
    fault: str | None
    tensor: str | None = None
    error: float = 0.0
    limit: float = 0.0
    timing: Timing | None = None

    @property
    def ok(self) -> bool:
        return self.fault is None


class _NoRoom(ValueError):
    """Says nothing of the kernel."""


def check_ops(device: torch.device, dtype: torch.dtype, *, timed: bool = False) -> Iterator[Result]:
    """Compare each op with its reference, forward and backward, and with `timed` time it too.

    Stops early if an op leaves the GPU unusable. The random state is left as it was.
    """
    return _results(_backends(device, dtype), device, dtype, timed)


def quick_check(device: torch.device, dtype: torch.dtype) -> None:
    """Raise a ValueError that says what to do, if a Triton kernel is wrong on this device."""
    if backend_name(device, dtype) == "torch":
        return
    backends = {op: backend for op, backend in _backends(device, dtype).items() if backend == "triton"}
    results = list(_results(backends, device, dtype, timed=False))
    if not all(result.ok for result in results):
        raise ValueError(advice(results) + " (`gpt1 check` says more)")
    if device.type == "cuda":
        torch.cuda.empty_cache()


def advice(results: Sequence[Result]) -> str:
    """Which ops failed, and the setting that does without their kernels."""
    failed = [result for result in results if not result.ok]
    message = f"{', '.join(result.op for result in failed)} failed against the reference"
    if any(result.backend == "torch" for result in failed):
        return f"{message}, on PyTorch's own ops too; try another precision, or fused=False"
    switches = os.environ.get("GPT1_DISABLE", "").replace(",", " ").split()
    for result in failed:
        if not set(_SWITCHES[result.op]) & set(switches):
            switches.append(_SWITCHES[result.op][0])
    return f"{message}; to carry on with PyTorch's ops there, set GPT1_DISABLE={','.join(switches)}"


def _backends(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """A setting that cannot work raises here, so that no kernel is blamed for it."""
    try:
        on_triton = {
            op: all(use_triton(name, device, None, name == "attention" and full_precision(dtype)) for name in names)
            for op, names in _SWITCHES.items()
        }
        if any(on_triton.values()):
            from gpt1_kernels.runtime.devices import hardware

            hardware(device)
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    # Blocks that are not fused are made of the single ops, which are checked already.
    return {op: "triton" if used else "torch" for op, used in on_triton.items() if used or op != BLOCKS}


def _results(backends: dict[str, str], device: torch.device, dtype: torch.dtype, timed: bool) -> Iterator[Result]:
    for op, backend in backends.items():
        try:
            with torch.enable_grad():
                result = reseeded(_check, device)(op, backend, device, dtype, timed)
        except _NoRoom:
            raise
        except Exception as error:  # a kernel that does not compile or launch is as unusable as a wrong one
            result = Result(op, backend, f"{type(error).__name__}: {error}".strip())
        if not result.ok and not _is_usable(device):
            yield result._replace(fault=f"{result.fault}\nThat left the GPU unusable, so no later op was checked.")
            return
        yield result


def _check(op: str, backend: str, device: torch.device, dtype: torch.dtype, timed: bool) -> Result:
    on_gpu, on_triton = device.type == "cuda" and not interpreting(), backend == "triton"
    dtype, timing = torch.float32 if op == "embedding" else dtype, None  # autocast leaves a lookup alone
    # A kernel is tuned at its first large call, and the choice is kept. So the timing comes first, and the comparison
    # too fills the GPU, except for the loss, whose rows are each a program and a third of a megabyte in float64.
    if timed and not (on_triton and interpreting()):
        sizes = _ON_A_GPU if on_gpu else _TIMED_ON_A_CPU
        timing = _as_large_as_fits(lambda sizes: time_op(op, sizes, device, dtype, _DROPOUT, on_triton), sizes)
    sizes = (
        _ON_A_GPU._replace(batch=min(_ON_A_GPU.batch, 2 if op == "linear_cross_entropy" else 16)) if on_gpu else _SMALL
    )
    errors = _as_large_as_fits(lambda sizes: _errors(op, sizes, device, dtype, on_triton), sizes)

    def limit(error: Error) -> float:
        """Through several ops the rounding is chance, so one tensor may be off by three times eager's error."""
        return error.limit + (error.eager if op == BLOCKS else 0)

    worst = max(errors, key=lambda error: (not error.fused <= limit(error), error.fused / limit(error)))
    if worst.fused <= limit(worst):  # false for NaN
        return Result(op, backend, None, worst.name, worst.fused, limit(worst), timing)
    return Result(op, backend, f"{worst.name} is off by {worst.fused:.1e}", worst.name, worst.fused, limit(worst))


def _errors(op: str, sizes: Sizes, device: torch.device, dtype: torch.dtype, on_triton: bool) -> list[Error]:
    fused, reference = fused_op(op, sizes), reference_op(op, sizes)
    if on_triton and op in WITH_DROPOUT:
        fused = reseeded(partial(fused, dropout_p=_DROPOUT), device)
        reference = partial(reference, dropout_mask=dropout_mask(op, sizes, device, dtype, _DROPOUT))
    return compare(fused, reference, sample_inputs(op, sizes, device, dtype), dtype, autocast=dtype != torch.float32)


def _as_large_as_fits(function: Callable[[Sizes], _T], sizes: Sizes) -> _T:
    while sizes.batch:
        try:
            return function(sizes)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            sizes = sizes._replace(batch=sizes.batch // 2)
        gc.collect()
        torch.cuda.empty_cache()
    raise _NoRoom("the GPU has too little free memory to check the kernels, even at batch 1")


def _is_usable(device: torch.device) -> bool:
    """After a bad memory access every CUDA call fails, which would blame the ops that follow."""
    try:
        torch.zeros((), device=device).item()
    except RuntimeError:
        return False
    return True
