"""Clipping and AdamW on the model's parameters."""

import pytest
import torch

import gpt1
from bench.measure import clock, measure

pytestmark = [pytest.mark.benchmark(timer=clock), pytest.mark.not_brief]

CONTENDERS = {
    "ours": "gpt1.AdamW",
    "no_kernels": "gpt1.AdamW with GPT1_DISABLE=adamw",
    "pytorch": "clip_grad_norm_ and torch.optim.AdamW(fused=True)",
}


@pytest.mark.parametrize("contender", CONTENDERS)
def test_optimizer(benchmark, workload, contender, monkeypatch):
    benchmark.group = f"Optimizer: {'tiny' if workload.tiny else 'full'} model"
    benchmark.extra_info["name"] = CONTENDERS[contender]
    if contender == "no_kernels":
        monkeypatch.setenv("GPT1_DISABLE", "adamw")

    def build():
        with workload.device:
            model = gpt1.GPT(workload.config)
        params = list(model.parameters())
        for param in params:
            param.grad = torch.randn_like(param)
        if contender != "pytorch":
            return gpt1.AdamW(model).step
        optimizer = torch.optim.AdamW(params, fused=True)

        def call():
            torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()

        return call

    measure(benchmark, build, workload, calls=20)
