"""A training step of transformers' GPT-2, whole and with LoRA: fused, and stock on SDPA. All get the same optimizer."""

import dataclasses
from typing import NamedTuple

import pytest
import torch

import gpt1
from bench.baselines import padded_size
from bench.drop_in import gpt2, with_lora
from bench.measure import as_graph, clock, measure
from bench.test_step import training_step
from gpt1_kernels.testing.cases import zipf_ids

pytestmark = [pytest.mark.benchmark(timer=clock), pytest.mark.not_brief]

VOCAB = 50_257


class Model(NamedTuple):
    name: str
    fused: bool = False
    compiled: bool = False


MODELS = {
    "fused": Model("gpt1.fuse(transformers)", fused=True),
    "compiled": Model("transformers on SDPA, compiled", compiled=True),
    "eager": Model("transformers on SDPA, eager"),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("case", ["plain", "graph", "lora"])
def test_gpt2_step(benchmark, pytestconfig, workload, case, model):
    config, device = workload.config, workload.device
    config = config if workload.tiny else dataclasses.replace(config, vocab_size=VOCAB)
    what = {"plain": "", "graph": " as one CUDA graph", "lora": " with LoRA"}[case]
    benchmark.group = f"GPT-2's training step{what}: {workload.title()}"
    benchmark.extra_info.update(name=model.name, tokens=workload.tokens)
    if case != "lora":
        benchmark.extra_info["flops"] = workload.tokens * config.flops_per_token(workload.context)
    settings = {name: value for name, value in dataclasses.asdict(config).items() if name != "afn"}
    if not model.fused:  # a baseline at its best has aligned logits
        settings["vocab_size"] = padded_size(config.vocab_size)
    latest = {}

    def build():
        ids = zipf_ids((workload.batch, workload.context), config.vocab_size, torch.default_generator).to(device)
        with device:
            module = gpt2(**settings, bos_token_id=None, eos_token_id=None)
            module = with_lora(module, dropout=0.05) if case == "lora" else module
        module = (gpt1.fuse(module) if model.fused else module).train()
        if model.compiled:
            module = torch.compile(module, dynamic=False, mode=pytestconfig.getoption("compile_mode"))
        step = training_step(module, workload)
        step = as_graph(step) if case == "graph" else step
        return lambda: latest.update(loss=step(ids))

    measure(benchmark, build, workload, calls=5)
    assert latest["loss"].isfinite(), "the loss is not finite, so this was not a real step"
