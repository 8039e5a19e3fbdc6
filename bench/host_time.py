"""Launches, activation memory and host time of a forward and backward pass in bf16, beside a baseline's.

    python -m tests.stub_cuda -m bench.host_time [--counts] [WORD]

No kernel runs on the stub driver, so its time is the host's alone. The contenders take turns, and it is the CPU time
of the whole process, with autograd's thread. Memory is the peak in PyTorch's allocator, less weights and gradients.
"""

import argparse
import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import gpt1
from bench import bert
from bench.baselines import SdpaGPT, padded, transformers_gpt
from bench.drop_in import gpt2, passes, with_lora
from gpt1_kernels.block import packing
from tests.stub_cuda.observe import counting

ROUNDS = 100
Build = Callable[[], nn.Module]
Batches = list[dict[str, Tensor]]


def _full_rows() -> Batches:
    ids = torch.zeros(8, 512, dtype=torch.long)
    return [{"input_ids": ids, "labels": ids}]


def _mrpc() -> Batches:
    lengths, kind = bert.lengths(bert.TASKS["mrpc"])
    print(f"MRPC's lengths are {kind}.")
    return bert.batches(lengths, len(lengths) // bert.BATCH_SIZE, torch.device("cpu"))


class Pair(NamedTuple):
    baseline: Build
    ours: Build | None = None  # the baseline, fused
    batches: Callable[[], Batches] = _full_rows


PAIRS = {
    "`gpt1.GPT` against the SDPA model": Pair(lambda: SdpaGPT(padded(gpt1.Config())), gpt1.GPT),
    "GPT-1": Pair(lambda: transformers_gpt(gpt1.Config())),
    "GPT-2": Pair(gpt2),
    "GPT-2, LoRA with dropout": Pair(lambda: with_lora(gpt2(), 0.05)),
    "BERT-base, MRPC's lengths": Pair(bert.bert, batches=_mrpc),
}


def _on_gpu(build: Build, batches: Batches) -> tuple[nn.Module, Batches]:
    with torch.device("cuda"):
        return build().train(), [{name: tensor.cuda() for name, tensor in batch.items()} for batch in batches]


def prepare(build: Build, batches: Batches | None = None) -> tuple[Callable[[], None], float, float]:
    """A pass over the batches that has run, a batch's launches, and the peak memory in GiB, weights included."""
    gc.collect()
    before, batches = torch.cuda.memory_allocated(), batches or _full_rows()
    call = passes(*_on_gpu(build, batches))
    call()
    torch.cuda.reset_peak_memory_stats()
    with counting() as seen:
        call()
    return call, seen.launches / len(batches), (torch.cuda.max_memory_allocated() - before) / 2**30


def activation_megabytes(build: Build, batches: Batches) -> float:
    """The peak over what the weights and their gradients hold. The weights' 16-bit casts are part of it."""
    call = passes(*_on_gpu(build, batches), accumulate=True)
    call()
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def true_counts(batches: Batches) -> contextlib.AbstractContextManager[object]:
    """The stub reads every count of real tokens as zero. So the read is made, and the true answer put in its place."""
    counts = itertools.cycle([int(batch["attention_mask"].sum()) for batch in batches if "attention_mask" in batch])
    read = packing.count_kept
    return mock.patch.object(packing, "count_kept", lambda kept: read(kept) + next(counts))


def compare(pair: Pair, rounds: int) -> list[str]:
    """Memory is the peak over all the batches, since the largest decides what fits. Four of them are timed."""
    epoch = pair.batches()
    batches = epoch[len(epoch) // 8 :: max(len(epoch) // 4, 1)]
    builds = pair.ours or (lambda: gpt1.fuse(pair.baseline())), pair.baseline
    with true_counts(epoch):
        peaks = [activation_megabytes(build, epoch) for build in builds]
    with true_counts(batches):
        calls, launches, _ = zip(*(prepare(build, batches) for build in builds), strict=True)
        turns = [[_milliseconds(call) / len(batches) for call in calls] for _ in range(rounds // len(batches))]
    cells = [f"{figure:,.0f}" for figure in (*launches, *peaks)]
    if turns:
        cells += [f"{statistics.median(times):.1f}" for times in zip(*turns, strict=True)]
        cells.append(f"{statistics.median(ours / baseline for ours, baseline in turns):.2f}")
    return cells


def _milliseconds(call: Callable[[], None]) -> float:
    start = time.process_time()
    call()
    return (time.process_time() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.stub_cuda -m bench.host_time", description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the rows whose names hold it, such as BERT")
    parser.add_argument("--counts", action="store_true", help="leave out the timing")
    options = parser.parse_args()
    rows = {
        name: compare(pair, 0 if options.counts else ROUNDS) for name, pair in PAIRS.items() if options.word in name
    }
    print("| Model | Launches, ours | baseline | Activations MB, ours | baseline | Host ms, ours | baseline | Ratio |")
    print("|---" * 8 + "|")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
