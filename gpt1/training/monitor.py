"""What people look at during a run: metrics.jsonl, the progress bar and TensorBoard. It never stalls the GPU."""

import json
import math
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from gpt1.io import atomic
from gpt1.training.hardware import device_name, peak_flops
from gpt1.training.recipe import Options
from gpt1.training.run import Run, begins_with
from gpt1.training.step import Report

METRICS = "metrics.jsonl"
_MAX_LAG = 4  # steps that the host may be ahead of the GPU
_MAX_SKIPPED = 50  # in a row; more than fp16's loss scale needs to settle
_LINE_SECONDS = 30  # between progress lines, where the output is no terminal


class _Moment:
    """When the device reaches the work queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def seconds_since(self, earlier: "_Moment") -> float:
        """Waits for the device to get here."""
        if self._event is None:
            return self._time - earlier._time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000  # type: ignore[union-attr]


class _Pending(NamedTuple):
    step: int
    report: Report  # its values are still being copied to the host, until `end`
    tokens: int
    start: _Moment
    end: _Moment
    figures: dict[str, float]


class Monitor(ExitStack):
    """Writes each step's line a few steps late, when its figures have arrived. Only the main process writes."""

    def __init__(self, run: Run, steps: int, flops_per_token: int | None, options: Options) -> None:
        super().__init__()
        self._run, self._steps, self._device = run, steps, run.world.device
        self._pending: deque[_Pending] = deque()
        self._recent: deque[tuple[int, float]] = deque(maxlen=50)  # tokens and seconds
        self._skipped, self._on_log = 0, options.on_log
        peak = peak_flops(device_name(self._device))
        self._mfu_per_token = flops_per_token / (peak * run.world.size) if peak and flops_per_token else None
        if not run.world.is_main:
            return
        self._board = self.enter_context(_open_tensorboard(run)) if options.tensorboard else None
        self._path = run.folder / METRICS
        _keep_steps(self._path, run.step)
        self._file = self.enter_context(self._path.open("ab", buffering=0))
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=run.console, refresh_per_second=2)
        self._task = self._bar.add_task("", total=steps, completed=run.step)
        if run.console.is_terminal:
            self.enter_context(self._bar)
        self._printed_at = -math.inf
        self._start = _Moment(self._device)

    def add(self, step: int, report: Report, tokens: int) -> None:
        if not self._run.world.is_main:
            return
        report = report._replace(values=report.values.to("cpu", non_blocking=True))
        start, self._start = self._start, _Moment(self._device)
        self._pending.append(_Pending(step, report, tokens, start, self._start, {}))
        self._drain(keep=_MAX_LAG if self._device.type == "cuda" else 1)

    @contextmanager
    def pause(self) -> Iterator[dict[str, float]]:
        """Leave some work out of tokens/sec. Figures put into the dict join the latest step's line."""
        figures = self._pending[-1].figures if self._pending else {}
        yield figures
        self._drain(keep=0)
        self._start = _Moment(self._device)

    def sync(self) -> None:
        self._drain(keep=0)
        if self._run.world.is_main:
            with atomic.naming(self._path):
                os.fsync(self._file.fileno())

    def _drain(self, keep: int) -> None:
        while len(self._pending) > keep:
            step, report, tokens, start, end, figures = self._pending.popleft()
            seconds = end.seconds_since(start)
            line = {"step": step, **report.read(), "tokens_per_sec": tokens / seconds}
            skipped = line.pop("skipped")
            if self._mfu_per_token:
                line["mfu"] = self._mfu_per_token * tokens / seconds
            self._write(line | ({"skipped": True} if skipped else {}) | figures)
            self._recent.append((tokens, seconds))
            self._show(step, {name: line[name] for name in report.losses}, figures)
            self._skipped = self._skipped + 1 if skipped else 0
            if skipped:
                self._run.console.print(f"step {step:,}: skipped, as its gradient is not finite")
            if self._skipped >= _MAX_SKIPPED:
                raise ValueError(f"{_MAX_SKIPPED} steps in a row had no finite gradient; try a lower --lr")

    def _write(self, line: dict[str, Any]) -> None:
        finite = {name: value for name, value in line.items() if math.isfinite(value)}
        line = dict.fromkeys(line) | finite  # JSON has null, but no NaN
        unwritten = json.dumps(line).encode() + b"\n"
        with atomic.naming(self._path):
            while unwritten:  # a full disk takes a part, and refuses the rest
                unwritten = unwritten[self._file.write(unwritten) :]
        if self._board is not None:
            for name in finite.keys() - {"step"}:
                self._board.add_scalar(name, finite[name], line["step"])
        if self._on_log is not None:
            self._on_log(line)

    def _show(self, step: int, losses: dict[str, float], figures: dict[str, float]) -> None:
        tokens, seconds = map(sum, zip(*self._recent, strict=True))
        left = timedelta(seconds=round((self._steps - step) * seconds / len(self._recent)))
        mfu = f"  MFU {self._mfu_per_token * tokens / seconds:.1%}" if self._mfu_per_token else ""
        status = "".join(f"{name} {value:.3f}  " for name, value in losses.items())
        status += f"{tokens / seconds:,.0f} tokens/sec{mfu}  {left} left"
        self._bar.update(self._task, completed=step, description=status)
        console, now = self._run.console, time.monotonic()
        if not console.is_terminal and (now - self._printed_at >= _LINE_SECONDS or step == self._steps):
            console.print(f"step {step:,}/{self._steps:,}: {status}")
            self._printed_at = now
        if figures:
            console.print(f"step {step:,}: " + "  ".join(f"{name} {value:.4f}" for name, value in figures.items()))


def read_metrics(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each line's figures, and the offset of its end. A line that was torn, as by a power cut, is dropped."""
    end = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            end += len(line)
            try:
                figures = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(figures, dict) and "step" in figures:
                yield figures, end


def _keep_steps(path: Path, steps: int) -> None:
    """Drop the lines of steps that came after the checkpoint, and are about to be repeated."""
    if not steps and not begins_with(path, b'{"step": 1, "loss": '):
        raise ValueError(f"{path.parent} already holds {path.name}, and no run to resume; choose another --out")
    if path.exists():
        os.truncate(path, max((end for figures, end in read_metrics(path) if figures["step"] <= steps), default=0))


def _open_tensorboard(run: Run) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ValueError("--tensorboard needs the tensorboard extra: pip install 'gpt1[tensorboard]'") from None
    return SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.step + 1)
