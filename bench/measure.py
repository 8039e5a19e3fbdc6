"""Wall time, kernel time and peak memory of one contender."""

import gc
import time
import warnings
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import pytest
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import gpt1
from bench.baselines import Unavailable
from bench.workload import Workload
from gpt1_kernels.support import is_out_of_memory

Call = Callable[[], Any]
WARMUP_CALLS = 3  # they compile and tune; a CUDA graph is captured by the call after them
_PROFILED_CALLS = 2
_FLUSH_FLOATS = 2**26  # 256 MB outgrows every GPU's L2 cache


def clock() -> float:
    """The time once the GPU has caught up. Only a round's two ends wait, so the host runs ahead as in training."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def as_graph(step: Callable[..., Any], *, steps_a_call: int = 1) -> Callable[..., Any]:
    """Where capture fails, `GraphedStep` warns and carries on. Timing that as a graph would mislabel the row."""
    graphed = gpt1.GraphedStep(step, warmup=WARMUP_CALLS * steps_a_call)

    def call(*args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*without a CUDA graph")
            try:
                return graphed(*args, **kwargs)
            except UserWarning as notice:
                raise Unavailable("not captured: " + str(notice).partition(": ")[2]) from None

    return call


def measure(benchmark: Any, build: Callable[[], Call], workload: Workload, calls: int) -> None:
    """Time what `build` returns, in rounds of `calls`. What is missing or does not fit is skipped, with the reason."""
    try:
        return _measure(benchmark, build, workload, calls)
    except Unavailable as error:
        reason = str(error)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        reason = "out of memory"
    pytest.skip(reason)  # out here, so that no traceback keeps the contender's tensors alive


def _measure(benchmark: Any, build: Callable[[], Call], workload: Workload, calls: int) -> None:
    gc.collect()
    torch.manual_seed(0)
    warm_up = _warm_up_on_cpu if workload.device.type == "cpu" else _warm_up_on_gpu
    call, benchmark.extra_info["peak_memory_bytes"] = warm_up(build, 0 if workload.brief else WARMUP_CALLS)
    if workload.brief:
        benchmark.pedantic(call, rounds=2)
        return
    # The profiler can slow a process's launches from its first use on. Profiling first treats every row alike.
    kernels = kernel_profile(call, workload.device, flush=1 if workload.tiny else _FLUSH_FLOATS)
    benchmark.extra_info.update(kernels=kernels, kernel_seconds=sum(kernel["seconds"] for kernel in kernels) or None)
    benchmark.pedantic(call, rounds=5, iterations=calls, warmup_rounds=1)


def _warm_up_on_gpu(build: Callable[[], Call], calls: int) -> tuple[Call, int]:
    """The peak is that of one more call, weights included. A graph allocates in that call, and never again."""
    torch.cuda.empty_cache()
    others = torch.cuda.memory_allocated()
    call = build()
    for _ in range(calls):
        call()
    torch.cuda.reset_peak_memory_stats()
    call()
    return call, torch.cuda.max_memory_allocated() - others


def _warm_up_on_cpu(build: Callable[[], Call], calls: int) -> tuple[Call, int]:
    """The CPU's allocator keeps no statistics, but it tells the profiler of every allocation and release."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        call = build()
        for _ in range(calls + 1):
            call()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return call, max(accumulate((event.nbytes() for event in changes), initial=0))


def kernel_profile(call: Call, device: torch.device, flush: int) -> list[dict[str, Any]]:
    """Each kernel's launches and time in one call, longest first. On a CPU, PyTorch's ops stand for the kernels.

    A call starts with its inputs out of the cache. They are pushed out by `frac_` on `flush` floats; no contender
    uses that op, so its kernel can be left out by name.
    """
    kind = device.type.upper()
    filler = torch.zeros(flush, device=device)
    clock()
    with profile(activities={ProfilerActivity.CPU, getattr(ProfilerActivity, kind)}, acc_events=True) as profiler:
        for _ in range(_PROFILED_CALLS):
            filler.frac_()
            call()
        clock()
    kernels = [
        {
            "name": event.key,
            "launches": event.count / _PROFILED_CALLS,
            "seconds": (event.self_device_time_total or event.self_cpu_time_total) / _PROFILED_CALLS / 1e6,
        }
        for event in profiler.key_averages()
        if event.device_type == getattr(DeviceType, kind)
        and not event.is_user_annotation
        and "::frac_" not in event.key
    ]
    return sorted(kernels, key=lambda kernel: -kernel["seconds"])
