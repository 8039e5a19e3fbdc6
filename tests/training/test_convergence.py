"""Training on the kernels in 16 bits follows the fp32 reference as closely as PyTorch's own 16-bit training does."""

import functools
from collections import Counter
from unittest import mock

import pytest
import torch

import gpt1
from gpt1.cli.pretrain import python_manual
from gpt1.training.hardware import autocast
from gpt1.training.recipe import Recipe
from gpt1_kernels import autocast_dtype
from tests.training.support import CONTEXT, VOCAB

STEPS, BATCH = 300, 4
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@functools.cache
def characters():
    """English prose, with the rarest characters sharing an id."""
    text = "".join(python_manual().texts()).lower()
    ids = {character: rank for rank, (character, _) in enumerate(Counter(text).most_common(VOCAB - 1))}
    return torch.tensor([ids.get(character, VOCAB - 1) for character in text])


@functools.cache
def curve(steps, device, dtype, fused=False, graphed=False):
    """The losses of the run's first `steps`. There is no dropout, as each backend draws masks of its own."""
    torch.manual_seed(0)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = gpt1.Config(VOCAB, CONTEXT, n_embd=32, n_layer=2, n_head=2, initializer_range=0.1, **rates)
    model = gpt1.GPT(config, fused=fused).to(device)
    optimizer = gpt1.AdamW(model, Recipe(STEPS, 3e-3, warmup=4).rates(), scale_loss=dtype == torch.float16)
    windows = characters().unfold(0, CONTEXT, 1)
    batches = windows[torch.randint(len(windows), (STEPS, BATCH))[:steps]].to(device)

    def step(ids):
        optimizer.zero_grad()
        with autocast(device, dtype):
            loss = model(ids, labels=ids).loss
        optimizer.backward(loss)
        optimizer.step()
        return loss.detach()

    run = gpt1.GraphedStep(step) if graphed else step
    with mock.patch.dict("os.environ", GPT1_BACKEND="triton" if fused else "torch"):
        losses = torch.stack([run(ids.clone()) for ids in batches]).cpu()
    assert optimizer.applied == steps and (not graphed or run.captured)
    return losses


def assert_follows_the_reference(steps, device, dtype):
    """Returns the fused curve. Eager's distance is that of the whole run: over a few steps it is mostly luck."""
    if dtype == torch.bfloat16 != autocast_dtype(device):
        pytest.skip("this GPU has no bf16")
    reference, eager = curve(STEPS, device, torch.float32), curve(STEPS, device, dtype)
    fused = curve(steps, device, dtype, fused=True)
    ours, theirs = ((each - reference[: len(each)]).square().mean().sqrt().item() for each in (fused, eager))
    print(f"loss {fused[0]:.3f} to {fused[-1]:.3f}; off the fp32 curve by {ours:.2e}, and eager by {theirs:.2e}")
    assert 0 < ours <= 2 * theirs  # the rule that each op is held to
    if device.type == "cuda":
        assert torch.equal(curve(steps, device, dtype, fused=True, graphed=True), fused)
    return fused


@each_dtype
def test_the_first_steps(kernels, device, dtype):
    losses = assert_follows_the_reference(8, device, dtype)
    assert losses[-1] < losses[0] - 0.3


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("steps", [20, pytest.param(STEPS, marks=pytest.mark.large)])
def test_on_a_gpu_with_and_without_a_graph(kernels, device, dtype, steps):
    losses = assert_follows_the_reference(steps, device, dtype)
    if steps == STEPS:
        unigram = torch.distributions.Categorical(characters().bincount().double()).entropy()
        assert losses[-20:].mean() < unigram - 0.3
