import pytest
import torch
from torch.testing import assert_close

import gpt1
from gpt1.training.loop import Options, Recipe
from gpt1.training.step import Step
from gpt1.training.world import World
from tests.training.support import CONTEXT, VOCAB, RandomTokens, assert_same_run, fit, tiny_model


def training_step(device, dropout=0.0, lr=1e-3):
    model = tiny_model(dropout).to(device)
    optimizer = gpt1.AdamW(model, lr * torch.linspace(1, 0.1, 8))

    def step(ids):
        optimizer.zero_grad()
        with torch.autocast(ids.device.type, torch.bfloat16):
            loss = model(ids, labels=ids).loss
        optimizer.backward(loss)
        return {"loss": loss.detach(), "report": optimizer.step()}

    return step


def batches(device, count=8):
    return list(torch.randint(VOCAB, (count, 4, CONTEXT), device=device))


def test_off_a_gpu_it_says_so_once_and_takes_every_step():
    data, graphed = batches("cpu", 5), gpt1.GraphedStep(training_step("cpu"))
    with pytest.warns(UserWarning, match="without a CUDA graph: it is not on a CUDA device") as notices:
        results = list(map(graphed, data))
    assert len(notices) == 1 and not graphed.captured
    assert_close(results, list(map(training_step("cpu"), data)), rtol=0, atol=0)


@pytest.mark.gpu
def test_replays_equal_plain_steps_around_a_batch_of_another_shape(kernels, device):
    data, graphed = batches(device), gpt1.GraphedStep(training_step(device))
    data[5] = data[5][:2]
    results = list(map(graphed, data))
    assert graphed.captured
    assert_close(results, list(map(training_step(device), data)), rtol=0, atol=0)


@pytest.mark.gpu
def test_two_replays_draw_different_dropout_masks(kernels, device):
    ids, graphed = batches(device)[0], gpt1.GraphedStep(training_step(device, dropout=0.5, lr=0))
    norms = [graphed(ids)["report"][1].item() for _ in range(6)]
    assert graphed.captured
    assert len(set(norms)) == 6


@pytest.mark.gpu
def test_a_step_that_reads_a_value_falls_back_with_a_notice(kernels, device):
    data, step = batches(device), training_step(device)
    graphed = gpt1.GraphedStep(lambda ids: step(ids)["loss"].item())
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        losses = list(map(graphed, data))
    assert not graphed.captured
    assert losses == [result["loss"].item() for result in map(training_step(device), data)]
    assert torch.rand(2, device=device).unique().numel() == 2  # the generator has left capture mode


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_training_step_never_waits_for_the_gpu(kernels, precision):
    world = World(torch.device("cuda", 0))
    step = Step(tiny_model(0.1), RandomTokens(), Recipe(steps=2, precision=precision), Options(2), world)
    step(step.load(0))  # tuning may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        report = step(step.load(1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert report.values.isfinite().all()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*without a CUDA graph")
def test_a_graphed_run_resumes_exactly_and_equals_a_plain_one(kernels, tmp_path):
    settings = {"device": "cuda", "dropout": 0.1, "steps": 12}
    fit(tmp_path / "plain", **settings)
    settings["options"] = Options(eval_every=1, cuda_graph=True)
    with pytest.raises(SystemExit):
        fit(tmp_path / "graphed", RandomTokens(stop_after=6), **settings)
    fit(tmp_path / "graphed", **settings)
    assert_same_run(tmp_path / "graphed", tmp_path / "plain")
