import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpt1
from gpt1.training.presets import PRESETS
from gpt1.training.recipe import Recipe


def small(device):
    return nn.Sequential(nn.Linear(6, 9), nn.LayerNorm(9), nn.Linear(9, 3)).to(device)


def update(optimizer, model, x, factor=1.0):
    optimizer.zero_grad()
    optimizer.backward(model(x).square().mean() * factor)
    return optimizer.step().tolist()


@pytest.mark.parametrize("scale_loss", [False, True])
@pytest.mark.parametrize("clip", [0, 0.05, 100])
def test_equals_clipping_then_pytorchs_adamw(device, clip, scale_loss):
    model, rates = small(device), [0.01, 0.03, 0.02, 0.02]
    twin = copy.deepcopy(model)
    # A large epsilon, or Adam would hide the size of the gradient, and so a wrong clip or scale.
    ours = gpt1.AdamW(model, torch.tensor(rates[:3]), eps=0.01, weight_decay=0.5, clip=clip, scale_loss=scale_loss)
    matrices = [twin[0].weight, twin[2].weight]
    others = [twin[0].bias, *twin[1].parameters(), twin[2].bias]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": others, "weight_decay": 0}]
    theirs = torch.optim.AdamW(groups, eps=0.01, foreach=False)
    for rate, x in zip(rates, torch.randn(4, 5, 6, device=device), strict=True):
        theirs.zero_grad()
        twin(x).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), clip or math.inf)
        for group in theirs.param_groups:
            group["lr"] = rate
        theirs.step()
        assert update(ours, model, x) == pytest.approx([rate, norm.item(), 0], rel=1e-5)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("clip", [0, 1])
def test_one_bad_gradient_moves_no_weight_moment_or_schedule(device, bad, clip):
    model, x = small(device), torch.randn(5, 6, device=device)
    optimizer = gpt1.AdamW(model, torch.tensor([0.5, 0.25, 0.125]), clip=clip)
    update(optimizer, model, x)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    model[1].bias.grad[3] = bad
    assert optimizer.step()[2] == 1
    assert_close([model.state_dict(), optimizer.state_dict()], before, rtol=0, atol=0)
    assert update(optimizer, model, x)[::2] == [0.25, 0]


def test_the_loss_scale_halves_on_overflow_and_doubles_after_a_clean_streak(device, monkeypatch):
    monkeypatch.setattr("gpt1.training.optimizer._GROWTH_INTERVAL", 3)
    model, x = small(device), torch.randn(5, 6, device=device)
    optimizer, scales = gpt1.AdamW(model, scale_loss=True), []
    for factor in [1, 1, math.inf, 1, 1, 1, 1]:
        update(optimizer, model, x, factor)
        scales.append(math.log2(optimizer.scale))
    assert scales == [16, 16, 15, 15, 15, 16, 16]


def test_frozen_and_unused_parameters_stay(device):
    model, x = small(device), torch.randn(5, 6, device=device)
    model[0].requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    update(gpt1.AdamW(model, 0.1), model[:2], x)
    assert {name for name, now in model.state_dict().items() if not now.equal(before[name])} == {"1.weight", "1.bias"}


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(ValueError, match="no parameter"):
        gpt1.AdamW(small("cpu").requires_grad_(False))


def test_a_loaded_state_continues_exactly(device):
    model, x, rates = small(device), torch.randn(5, 6, device=device), torch.tensor([0.1, 0.2])
    optimizer = gpt1.AdamW(model, rates)
    update(optimizer, model, x)
    twin = copy.deepcopy(model)
    loaded = gpt1.AdamW(twin, rates)
    loaded.load_state_dict(optimizer.state_dict())
    assert update(loaded, twin, x) == update(optimizer, model, x)
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scale_loss", [False, True])
def test_a_step_reads_no_value(scale_loss, monkeypatch):
    """Meta tensors hold no values, so any read of one raises. PyTorch has no meta form of the fused kernel itself."""
    launches = []
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *tensors, **settings: launches.append(settings))
    model = small("meta")
    optimizer = gpt1.AdamW(model, torch.tensor([0.1, 0.2]), scale_loss=scale_loss)
    optimizer.backward(model(torch.empty(5, 6, device="meta")).sum())
    report = optimizer.step()
    assert [launch[name].is_meta for launch in launches for name in ("lr", "grad_scale", "found_inf")] == [True] * 6
    with pytest.raises(RuntimeError):
        report[0].item()


def test_the_schedules():
    cosine = Recipe(steps=6, lr=1, warmup=2).rates()
    assert cosine.tolist() == pytest.approx([0.5, 1, 1, 0.5 + 0.125**0.5, 0.5, 0.5 - 0.125**0.5])
    assert Recipe(steps=4, lr=1, warmup=0, schedule="linear").rates().tolist() == [1, 0.75, 0.5, 0.25]
    assert Recipe(steps=2, lr=1, warmup=4).rates().tolist() == [0.25, 0.5]


def test_the_gpt1_preset_is_the_papers_recipe():
    paper, recipe = PRESETS["gpt1"], Recipe(steps=1)
    assert (paper.config, paper.batch_size, paper.epochs) == (gpt1.Config(), 64, 100)
    assert (paper.lr, paper.warmup, recipe.schedule) == (2.5e-4, 2000, "cosine")
    assert (recipe.beta1, recipe.beta2, recipe.eps, recipe.weight_decay) == (0.9, 0.999, 1e-8, 0.01)
