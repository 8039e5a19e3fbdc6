"""`gpt1 check`."""

from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table

from gpt1.training.hardware import choose_device, choose_dtype, device_name
from gpt1_kernels import backend_name
from gpt1_kernels.support import interpreting
from gpt1_kernels.testing import Result, advice, check_ops


def check(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    precision: Annotated[str, typer.Option(help="auto, fp32, bf16 or fp16.")] = "auto",
    speed: Annotated[bool, typer.Option(help="Time each op too.")] = True,
) -> None:
    """Compare each op, forward and backward, with its reference on this machine."""
    where = choose_device(device)
    dtype = choose_dtype(precision, where)
    console = Console(highlight=False, markup=False)
    checks = check_ops(where, dtype, timed=speed)
    console.print(f"{device_name(where)}, {str(dtype).removeprefix('torch.')}: {backend_name(where, dtype)}")
    with Console(stderr=True).status("Checking; the first run also compiles and tunes the kernels"):
        results = list(checks)
    console.print(_table(results))
    for note in _notes(results, where):
        console.print(note, soft_wrap=True)
    if not all(result.ok for result in results):
        raise ValueError(advice(results))


def _table(results: list[Result]) -> Table:
    table = Table("op", "backend", "result", box=None, pad_edge=False)
    for heading in ("error", "limit", "ms", "speed-up"):
        table.add_column(heading, justify="right")
    for result in results:
        errors = [f"{result.error:.1e}", f"{result.limit:.1e}"] if result.tensor else ["-", "-"]
        times = ["-", "-"]
        if timing := result.timing:
            speed_ups = [f"{other / timing.ours:.2f}×" for other in (timing.reference, timing.pytorch) if other]
            times = [f"{timing.ours * 1e3:.2f}", " ".join(speed_ups)]
        table.add_row(result.op, result.backend, "ok" if result.ok else "FAILED", *errors, *times)
    return table


def _notes(results: list[Result], device: torch.device) -> list[str]:
    notes = ["", "Error: the worst output or gradient, against float64, as a fraction of its largest value."]
    timings = {result.op: result.timing for result in results if result.timing}
    if timings:
        full = max(timing.sizes for timing in timings.values())
        notes.append(f"Times: forward and backward, {full.batch} × {full.length} tokens, width {full.width}.")
        notes += [f"{op} fits only at batch {x.sizes.batch}." for op, x in timings.items() if x.sizes != full]
        second = ", then over PyTorch's best eager ops" if any(x.pytorch for x in timings.values()) else ""
        notes.append(f"Speed-up: over the plain reference{second}.")
    if all(result.backend == "torch" for result in results):
        notes.append("No Triton kernel ran. Without a GPU, TRITON_INTERPRET=1 runs them in Triton's interpreter.")
    elif interpreting():
        notes.append("The kernels ran in Triton's interpreter, which is never timed.")
    elif backend_name(device) == "triton+sdpa":
        notes.append("Below compute capability 8.0, attention runs on PyTorch's SDPA and the blocks as single ops.")
    elif backend_name(device, torch.float32) == "triton+sdpa":
        notes.append("In fp32, attention runs on PyTorch's SDPA and the blocks as single ops. Use torch.autocast.")
    notes += [f"{result.op}: {result.fault}" for result in results if not result.ok]
    return notes
