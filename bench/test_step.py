"""One whole pretraining step: forward, backward, clipping and AdamW. Every contender gets the same optimizer."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

import gpt1
from bench.baselines import SdpaGPT, Unavailable, padded, sdpa_choice, transformers_gpt
from bench.measure import as_graph, clock, measure
from bench.turns import take_turns
from bench.workload import Workload
from gpt1.training.hardware import autocast
from gpt1_kernels.testing.cases import zipf_ids

pytestmark = pytest.mark.benchmark(timer=clock)


class Model(NamedTuple):
    name: str
    build: Callable[[gpt1.Config], nn.Module]
    compiled: bool = False
    on_cpu: bool = True


def _sdpa(config: gpt1.Config) -> nn.Module:
    return SdpaGPT(padded(config))


def _transformers(config: gpt1.Config) -> nn.Module:
    return transformers_gpt(padded(config))


MODELS = {
    "fused": Model("gpt1.GPT(fused=True)", lambda config: gpt1.GPT(config, fused=True)),
    "sdpa_compiled": Model("SDPA model, compiled", _sdpa, compiled=True, on_cpu=False),
    "sdpa_eager": Model("SDPA model, eager", _sdpa),
    "transformers_eager": Model("transformers, eager", _transformers),
    "reference": Model("gpt1.GPT(fused=False)", lambda config: gpt1.GPT(config, fused=False)),
    "drop_in": Model("gpt1.fuse(transformers)", lambda config: gpt1.fuse(transformers_gpt(config)), on_cpu=False),
    "transformers_compiled": Model("transformers, compiled", _transformers, compiled=True, on_cpu=False),
}
CASES = [
    pytest.param(
        model, launch, id=f"{key}-{launch}", marks=[] if model.on_cpu and launch == "plain" else pytest.mark.not_brief
    )
    for key, model in MODELS.items()
    for launch in ("plain", "graph")
]


def training_step(model: nn.Module, workload: Workload) -> Callable[[Tensor], Tensor]:
    optimizer = gpt1.AdamW(model, scale_loss=workload.dtype == torch.float16)

    def step(ids: Tensor) -> Tensor:
        optimizer.zero_grad()
        with autocast(workload.device, workload.dtype):
            loss = model(ids, labels=ids).loss
        optimizer.backward(loss)
        optimizer.step()
        return loss.detach()

    return step


@pytest.mark.parametrize(("model", "launch"), CASES)
def test_step(benchmark, pytestconfig, workload, model, launch):
    config, device = workload.config, workload.device
    benchmark.group = f"Training step{' as one CUDA graph' if launch == 'graph' else ''}: {workload.title()}"
    flops = workload.tokens * config.flops_per_token(workload.context)  # a baseline's padding is not useful work
    benchmark.extra_info.update(name=model.name, tokens=workload.tokens, flops=flops)
    latest = {}

    def build():
        if model.build is _sdpa:
            shape = (workload.batch, workload.context, config.n_head, config.n_embd // config.n_head)
            q = torch.randn(shape, device=device, dtype=workload.dtype).transpose(1, 2)
            benchmark.extra_info["SDPA"] = sdpa_choice(q, workload.dropout)
        ids = zipf_ids((workload.batch, workload.context), config.vocab_size, torch.default_generator).to(device)
        with device:
            module = model.build(config).train()
        if model.compiled:
            module = torch.compile(module, fullgraph=True, dynamic=False, mode=pytestconfig.getoption("compile_mode"))
        step = training_step(module, workload)
        step = as_graph(step) if launch == "graph" else step
        return lambda: latest.update(loss=step(ids))

    measure(benchmark, build, workload, calls=5)
    assert latest["loss"].isfinite(), "the loss is not finite, so this was not a real step"


@pytest.mark.exhaustive
def test_in_turn_with_transformers(benchmark, workload):
    benchmark.group = f"Training step, in turn with transformers: {workload.title()}"
    benchmark.extra_info.update(name=MODELS["fused"].name, tokens=workload.tokens)
    if workload.device.type != "cpu":
        pytest.skip("a GPU's speed does not drift")
    ids = zipf_ids((workload.batch, workload.context), workload.config.vocab_size, torch.default_generator)
    try:
        models = gpt1.GPT(workload.config), _transformers(workload.config)
    except Unavailable as error:
        pytest.skip(str(error))
    ours, baseline = (training_step(model.train(), workload) for model in models)
    take_turns(benchmark, lambda: ours(ids), lambda: baseline(ids), "transformers, eager", rounds=7)
