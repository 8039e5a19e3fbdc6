"""Times two contenders in turn, for a machine whose speed drifts by more than they differ, as a shared CPU's does."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def take_turns(benchmark: Any, ours: Callable[[], Any], baseline: Callable[[], Any], name: str, rounds: int) -> None:
    """`ours` is the row. The baseline runs before each round, and its time and the ratio become the row's notes."""
    baseline_times: list[float] = []

    def run_baseline() -> None:
        start = time.perf_counter()
        baseline()
        baseline_times.append(time.perf_counter() - start)

    benchmark.pedantic(ours, setup=run_baseline, rounds=rounds, warmup_rounds=1)
    if benchmark.stats:
        mine, theirs = benchmark.stats.stats.data, baseline_times[1:]
        ratios = [b / a for a, b in zip(mine, theirs, strict=True)]
        benchmark.extra_info[name] = f"{statistics.median(theirs) * 1e3:,.1f} ms"
        benchmark.extra_info["speed-up"] = (
            f"{sum(theirs) / sum(mine):.2f}× over {rounds} turns ({min(ratios):.2f} to {max(ratios):.2f} by turn)"
        )
