"""Fine-tuning steps with the paper's two-term loss, on batches whose shapes change. All get the same optimizer."""

import math
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import gpt1
from bench.baselines import padded, transformers_gpt
from bench.measure import clock, measure
from bench.task_batches import BATCH_SIZE, LM_WEIGHT, TASKS, Lengths, task_examples, task_model
from bench.workload import Workload, default_batch
from gpt1.tasks.finetuning.job import TaskJob
from gpt1.tasks.finetuning.settings import Settings
from gpt1.tasks.predicting.sequences import Encoded
from gpt1.training.hardware import autocast, rows_that_fit
from gpt1.training.loop import Options, Recipe
from gpt1.training.step import Step
from gpt1.training.world import World

pytestmark = [pytest.mark.benchmark(timer=clock), pytest.mark.not_brief]

STEPS = 6  # in one timed call, each on another batch
CONTENDERS = {
    "graph": "gpt1 finetune",
    "plain": "gpt1 finetune --no-cuda-graph",
    "eager": "transformers, eager",
    "compiled": "transformers, compiled",
}


def ours(task: Lengths, examples: list[Encoded], workload: Workload, cuda_graph: bool) -> Callable[[], Tensor]:
    """The command's own step, with its copies to the device. Its loader thread would have packed the batches."""
    world = World(workload.device)
    job = TaskJob(SimpleNamespace(world=world), None, examples, {}, Settings(lm_mean="token", lm_weight=LM_WEIGHT))
    with workload.device:
        model = task_model(task, workload.config)
    longest = max(len(example.sequences[0]) for example in examples)
    fit = max(rows_that_fit(workload.config, longest, workload.device, workload.dtype) // task.choices, 1)
    step = Step(model, job, Recipe(steps=1000), Options(cuda_graph=cuda_graph, micro_batch_size=fit), world)
    batches = [step.load(number) for number in range(STEPS)]
    return lambda: [step(batch) for batch in batches][-1].values[0]


class TransformersTaskModel(nn.Module):
    def __init__(self, task: Lengths, config: gpt1.Config) -> None:
        super().__init__()
        self.gpt, self.dropout = transformers_gpt(padded(config)), nn.Dropout(0.1)
        self.head = nn.Linear(config.n_embd, 2 if task.choices == 1 else 1)

    def forward(self, ids: Tensor, next_ids: Tensor, ends: Tensor, targets: Tensor) -> Tensor:
        hidden = self.gpt.transformer(ids).last_hidden_state  # padded on the right, so it needs no mask
        scores = self.head(self.dropout(hidden[torch.arange(len(ids), device=ids.device), ends]))
        lm_loss = F.cross_entropy(self.gpt.lm_head(hidden).flatten(0, 1), next_ids.flatten())
        return F.cross_entropy(scores.view(len(targets), -1), targets) + LM_WEIGHT * lm_loss


def pad(examples: Sequence[Encoded], device: torch.device) -> list[Tensor]:
    sequences = [torch.from_numpy(sequence) for example in examples for sequence in example.sequences]
    ids = pad_sequence(sequences, batch_first=True, padding_value=-100)
    next_ids, ends = F.pad(ids[:, 1:], (0, 1), value=-100), torch.tensor([len(each) - 1 for each in sequences])
    targets = torch.tensor([example.target for example in examples])
    return [tensor.to(device) for tensor in (ids.clamp(min=0), next_ids, ends, targets)]


def baseline(model: nn.Module, task: Lengths, examples: list[Encoded], workload: Workload) -> Callable[[], Tensor]:
    """Each micro-batch is padded to its own longest sequence, and is already on the device."""
    optimizer = gpt1.AdamW(model, scale_loss=workload.dtype == torch.float16)
    # transformers would need 120 GB for RACE's 128 sequences. A micro-batch holds as many as fit at the full context.
    size = BATCH_SIZE if task.choices == 1 else max(min(default_batch(workload.device), 32) // task.choices, 1)
    micro_batches = [pad(examples[start : start + size], workload.device) for start in range(0, len(examples), size)]
    per_step = BATCH_SIZE // size

    def call() -> Tensor:
        for number, batch in enumerate(micro_batches, 1):
            with autocast(workload.device, workload.dtype):
                loss = model(*batch) / per_step
            optimizer.backward(loss)
            if number % per_step == 0:
                optimizer.step()
                optimizer.zero_grad()
        return loss.detach()

    return call


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_finetune(benchmark, pytestconfig, workload, task, contender):
    examples, latest = task_examples(task, workload.config, STEPS * BATCH_SIZE), {}
    size, precision = "tiny model, " * workload.tiny, str(workload.dtype).removeprefix("torch.")
    benchmark.group = f"Fine-tuning: {size}{STEPS} steps of {BATCH_SIZE} examples of {task.name}'s lengths, {precision}"
    benchmark.extra_info.update(name=CONTENDERS[contender], tokens=sum(example.size for example in examples))

    def build():
        if contender in ("graph", "plain"):
            call = ours(task, examples, workload, cuda_graph=contender == "graph")
        else:
            with workload.device:
                model = TransformersTaskModel(task, workload.config).train()
            if contender == "compiled":
                model = torch.compile(model, dynamic=True, mode=pytestconfig.getoption("compile_mode"))
            call = baseline(model, task, examples, workload)
        return lambda: latest.update(loss=call())

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*without a CUDA graph")  # or the row would be mislabelled
        measure(benchmark, build, workload, calls=1)
    assert math.isfinite(latest["loss"]), "the loss is not finite, so these were not real steps"
    if benchmark.stats:
        benchmark.extra_info["examples/sec"] = len(examples) / benchmark.stats.stats.median
