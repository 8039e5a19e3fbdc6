"""Picks the fastest of a kernel's candidates on the user's GPU, and remembers it in Triton's cache folder."""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor
from triton.runtime.cache import CacheManager, get_cache_manager

from gpt1_kernels.runtime.backend import BackendError, device_lock, is_out_of_memory, notice
from gpt1_kernels.runtime.choices import Config, chosen, plans

Launch = Callable[[Config], object]
Prepare = Callable[[], Launch | None]
Outputs = Callable[[Config, bool], list[Tensor]]  # on the caller's inputs, or if told so on random ones
_FASTEST, _DEFAULT = "gpt1-choice.json", "gpt1-default.json"
_MARGIN = 0.98  # a later candidate has to win by more than the noise
_TOLERANCE = 2**-5  # of an output's largest value: four of bf16's epsilons, where rounding accounts for one
_PIECE = 1 << 24  # elements compared at once, which bounds the temporaries


def choose(
    variant: str, source: str, candidates: Sequence[Config], prepare: Prepare | None, outputs: Outputs | None = None
) -> Config:
    """`prepare` gives a launch to time. With `outputs`, a candidate is timed only if its results agree with most.

    Where nothing can be timed, for want of a launch, of memory or of the device, `default` serves for the rest of this
    process.
    """
    if chosen.get(variant) in candidates:
        return chosen[variant]
    cache = _cache(variant, source, candidates)
    config = _read(cache, _FASTEST, candidates)
    # Waiting for the lock could hang: this may be autograd's one thread for the GPU, which the capture needs too.
    if config is None and prepare is not None and device_lock.acquire(blocking=False):
        try:
            right = candidates if outputs is None else _majority(variant, candidates, outputs)
            if right and right[0] != candidates[0]:
                cache.put(json.dumps(right[0]), _DEFAULT, binary=False)
                plans.clear()  # those of small launches hold the wrong one
            if right and (launch := prepare()) is not None:
                config = _fastest(right, launch)
                cache.put(json.dumps(config), _FASTEST, binary=False)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        finally:
            device_lock.release()
    chosen[variant] = config or default(variant, source, candidates)
    return chosen[variant]


def default(variant: str, source: str, candidates: Sequence[Config]) -> Config:
    """For a launch that is not timed: the first candidate, unless tuning has found that one wrong."""
    return _read(_cache(variant, source, candidates), _DEFAULT, candidates) or candidates[0]


def _cache(variant: str, source: str, candidates: Sequence[Config]) -> CacheManager:
    identity = json.dumps([triton.__version__, variant, source, candidates])
    return get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())


def _read(cache: CacheManager, name: str, candidates: Sequence[Config]) -> Config | None:
    if path := cache.get_file(name):
        with contextlib.suppress(OSError, ValueError), open(path) as file:  # a damaged entry is timed again
            return candidates[candidates.index(json.load(file))]
    return None


def _majority(variant: str, candidates: Sequence[Config], outputs: Outputs) -> Sequence[Config]:
    """The candidates that agree with most of those that fit the GPU. An assembler can get one schedule wrong.

    Honest candidates disagree too where a result is all rounding error, as LayerNorm's gradient is under `out.sum()`,
    or lies at either end of fp16's range. So only a disagreement that random inputs repeat is a fault. After a tie
    that they do not repeat, none is returned.
    """
    given = _groups(candidates, outputs, random=False)
    if len(given) < 2:
        return candidates
    groups = _groups(candidates, outputs, random=True)
    if len(groups) < 2:
        return [] if _is_tied(given) else given[0]
    fault = f"the tuning candidates of {variant.split()[1]} give different results on this GPU"
    if _is_tied(groups):
        raise BackendError(f"{fault}, and none has a majority; name its op in GPT1_DISABLE, or try another Triton")
    notice(f"{fault}; only the {len(groups[0])} that agree are used")
    return groups[0]


def _groups(candidates: Sequence[Config], outputs: Outputs, random: bool) -> list[list[Config]]:
    """The candidates by their results, the largest group first."""
    groups: list[tuple[list[Tensor], list[Config]]] = []  # a result, and the candidates that gave it
    for config in candidates:
        with contextlib.suppress(triton.runtime.OutOfResources):
            found = outputs(config, random)
            if same := next((group for result, group in groups if not any(map(_differ, result, found))), None):
                same.append(config)
            else:
                groups.append((found, [config]))
            del found  # before the next is allocated
    return sorted((group for _, group in groups), key=len, reverse=True)


def _is_tied(groups: list[list[Config]]) -> bool:
    return len(groups[0]) == len(groups[1])


def _differ(a: Tensor, b: Tensor) -> bool:
    """Scaled fp16 gradients overflow now and then. If both results do, their finite values are compared."""
    figures = []
    for x, y in zip(a.flatten().split(_PIECE), b.flatten().split(_PIECE), strict=True):
        error, size = (x - y).nan_to_num(0, 0, 0).abs().max(), x.nan_to_num(0, 0, 0).abs().max()
        figures.append(torch.stack([error, size, ~x.isfinite().all(), ~y.isfinite().all()]))
    error, size, a_overflows, b_overflows = torch.stack(figures).amax(0)
    return bool((error > _TOLERANCE * size) | (a_overflows != b_overflows))


def _fastest(candidates: Sequence[Config], launch: Launch) -> Config:
    benchmark = triton.runtime.driver.active.get_benchmarker()
    best, best_time = candidates[0], math.inf
    for config in candidates:
        with contextlib.suppress(triton.runtime.OutOfResources):
            time, *_ = benchmark(lambda config=config: launch(config), warmup=5, rep=25, quantiles=(0.5, 0.2, 0.8))
            if time < _MARGIN * best_time:
                best, best_time = config, time
    return best
