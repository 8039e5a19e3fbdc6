"""Picks the fastest of a kernel's candidates on the user's GPU, and remembers it in Triton's cache folder."""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from gpt1_kernels.runtime.choices import Config, chosen

Launch = Callable[[Config], object]
Prepare = Callable[[], Launch | None]
_FILE = "gpt1-choice.json"
_MARGIN = 0.98  # a later candidate has to win by more than the noise


def choose(variant: str, source: str, candidates: Sequence[Config], prepare: Prepare | None) -> Config:
    """`prepare` gives a launch that may be repeated. Without one nothing can be timed now, and the first must do."""
    if chosen.get(variant) in candidates:
        return chosen[variant]
    identity = json.dumps([triton.__version__, variant, source, candidates])
    cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
    config = None
    if path := cache.get_file(_FILE):
        with contextlib.suppress(OSError, ValueError), open(path) as file:  # a damaged entry is timed again
            config = json.load(file)
    if config is None or config not in candidates:
        config = candidates[0]
        if prepare is not None and (launch := prepare()) is not None:
            config = _fastest(candidates, launch)
            cache.put(json.dumps(config), _FILE, binary=False)
    chosen[variant] = config
    return config


def is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _fastest(candidates: Sequence[Config], launch: Launch) -> Config:
    benchmark = triton.runtime.driver.active.get_benchmarker()
    best, best_time = candidates[0], math.inf
    for config in candidates:
        with contextlib.suppress(triton.runtime.OutOfResources):
            time, *_ = benchmark(lambda config=config: launch(config), warmup=5, rep=25, quantiles=(0.5, 0.2, 0.8))
            if time < _MARGIN * best_time:
                best, best_time = config, time
    return best
