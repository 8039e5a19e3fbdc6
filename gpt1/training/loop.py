"""The one training loop, for pretraining and fine-tuning alike.

    with open_run(out, device="auto") as run:     # joins torchrun's processes, locks the folder, finds a checkpoint
        run.require(task="sst2", batch_size=32)   # refuses, by name, what differs from the saved run
        with run.world.main_first():
            ...                                   # write what all the processes then read, such as a vocabulary
        torch.manual_seed(seed)
        model = ...                               # any nn.Module in fp32, as at step 0; a checkpoint overwrites it
        recipe = Recipe(steps=epochs * steps_per_epoch, lr=6.25e-5, warmup=12, schedule="linear", seed=seed)
        train(run, model, MyJob(...), recipe, Options(eval_every=steps_per_epoch))
        if run.world.is_main:
            run.console.print(...)

`Job` (job.py) supplies the examples, the loss and the hook that evaluates. What it keeps in `run.state`, such as its
best score, is saved with each checkpoint. The loop owns the device, precision, accumulation, DDP, the optimizer,
metrics.jsonl, the progress bar, checkpoints and signals.
"""

import dataclasses
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import nn

from gpt1.training.hardware import autocast
from gpt1.training.job import Job
from gpt1.training.monitor import Monitor
from gpt1.training.recipe import Options, Recipe
from gpt1.training.run import Run, open_run
from gpt1.training.step import Step
from gpt1_kernels import backend_name

__all__ = ["Job", "Options", "Recipe", "Run", "open_run", "train"]


def train(run: Run, model: nn.Module, job: Job, recipe: Recipe, options: Options | None = None) -> None:
    """Train from the run's checkpoint, if any, to its last step. A finished run only has its weights restored.

    Ctrl-C and SIGTERM finish the step, save, and raise SystemExit.
    """
    options, world = options or Options(), run.world
    run.require(**dataclasses.asdict(recipe))
    step = Step(model.train(), job, recipe, options, world)
    if run.resumed:
        step.restore(run.load())
        if run.step == recipe.steps:
            run.console.print(f"{run.folder} has already finished its {recipe.steps:,} steps.")
            return
        run.console.print(f"Resuming after step {run.step:,}.")
    run.note_backend(backend_name(world.device) if job.fused else "reference")

    monitor = Monitor(run, recipe.steps, job.flops_per_token, options)
    with monitor, ThreadPoolExecutor(1) as loader, _deferred_signals() as signals:
        saved_at = time.monotonic()
        ahead = loader.submit(step.load, run.step)
        while run.step < recipe.steps:
            work = ahead.result()
            last = run.step + 1 == recipe.steps
            if not last:
                ahead = loader.submit(step.load, run.step + 1)
            report = step(work)
            run.step += 1
            monitor.add(run.step, report, work.totals["tokens"])

            if last or (options.eval_every and run.step % options.eval_every == 0):
                with monitor.pause() as figures, torch.no_grad(), autocast(world.device, step.dtype):
                    step.free_memory()
                    figures |= job.evaluate(model.eval(), run.step)
                model.train()
            due = time.monotonic() - saved_at >= 60 * options.save_minutes
            stop, save = world.largest(max(signals, default=0), due or last)
            if stop or save:
                with monitor.pause():
                    monitor.sync()  # the log must reach the disk before the checkpoint that counts its lines
                    run.save(step.tensors())
                    if world.is_main:
                        job.saved(model)
                saved_at = time.monotonic()
            if stop and not last:
                run.console.print(f"Stopped and saved after step {run.step:,}. The same command continues the run.")
                raise SystemExit(128 + stop)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM for the loop to act on between steps. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
