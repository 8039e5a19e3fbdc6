"""The optimizer's kernels."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpt1
from tests.kernels.support import normal

SHAPES = [(3, 5), (7,), (), (4096,), (130, 300), (1, 1)]  # less than a tile, a whole one, and two chunks with a tail
SETTINGS = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8}


def test_each_dtype_is_as_close_to_float64_as_pytorchs_fused_adamw():
    """All three dtypes in one optimizer."""
    start = [normal(*shape).to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16) for shape in SHAPES]
    ours, fused, exact = (
        [nn.Parameter(x.to(kind or x.dtype, copy=True)) for x in start] for kind in (None, None, torch.float64)
    )
    optimizers = [gpt1.AdamW([{"params": ours, "weight_decay": 0.1}], clip=0, **SETTINGS)]
    optimizers += [torch.optim.AdamW(p, weight_decay=0.1, fused=p is fused, **SETTINGS) for p in (fused, exact)]
    for _ in range(4):
        grads = [normal(*x.shape).to(x.dtype) for x in start]
        for params, optimizer in zip((ours, fused, exact), optimizers, strict=True):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.to(param.dtype, copy=True)
            report = optimizer.step()
            if params is ours:
                assert report[1].item() == pytest.approx(math.hypot(*(g.double().norm() for g in grads)), rel=1e-6)

    def errors(params, optimizer, dtype):
        """Of the weights and of each moment, over all the tensors of this dtype."""
        pairs = [(param, true) for param, true in zip(params, exact, strict=True) if param.dtype == dtype]
        yield math.hypot(*((param - true).norm().item() for param, true in pairs))
        for name in ("exp_avg", "exp_avg_sq"):
            yield math.hypot(*((optimizer.state[p][name] - optimizers[2].state[t][name]).norm() for p, t in pairs))

    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for mine, theirs in zip(errors(ours, optimizers[0], dtype), errors(fused, optimizers[1], dtype), strict=True):
            assert 0 < mine <= 1.25 * theirs


def test_more_tensors_than_one_launch_takes(monkeypatch):
    monkeypatch.setattr("gpt1_kernels.ops.adamw.launchers.SLOTS", 2)
    results, start = [], [normal(3, 2 + i) for i in range(5)]
    for backend in ("triton", "torch"):
        monkeypatch.setenv("GPT1_BACKEND", backend)
        params = [nn.Parameter(x.clone()) for x in start]
        for param in params:
            param.grad = param.detach().sin()
        results.append([gpt1.AdamW(params, 0.1, eps=0.1, clip=0.5).step(), params])
    assert_close(*results)
