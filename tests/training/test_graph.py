import gc
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpt1
from gpt1.capture import Recorder
from gpt1.training.loop import Options, Recipe
from gpt1.training.step import Step
from gpt1.training.world import World
from gpt1_kernels import autocast_dtype
from gpt1_kernels.support import device_lock
from tests.training.support import CONTEXT, VOCAB, RandomTokens, assert_same_run, fit, tiny_model


def training_step(device, dropout=0.0, lr=1e-3):
    model = tiny_model(dropout).to(device)
    optimizer = gpt1.AdamW(model, lr * torch.linspace(1, 0.1, 8))

    def step(ids):
        optimizer.zero_grad()
        with torch.autocast(ids.device.type, autocast_dtype(ids.device)):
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
    with pytest.warns(UserWarning, match="without a CUDA graph: (?!.*previous error)"):
        losses = list(map(graphed, data))
    assert not graphed.captured
    assert losses == [result["loss"].item() for result in map(training_step(device), data)]
    assert torch.rand(2, device=device).unique().numel() == 2  # the generator has left capture mode


@pytest.mark.gpu
def test_a_step_follows_manual_seed_after_anothers_capture_has_failed():
    x = torch.zeros(4, device="cuda")
    step, broken = gpt1.GraphedStep(torch.rand_like, warmup=1), gpt1.GraphedStep(lambda x: x.sum().item(), warmup=1)

    def seeded():
        torch.manual_seed(1)
        return step(x).tolist()

    before = [seeded() for _ in range(3)]
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        assert [broken(x) for _ in range(3)] == [0, 0, 0]
    assert [seeded() for _ in range(3)] == before and step.captured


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
    fit(tmp_path / "plain", options=Options(eval_every=6), **settings)
    settings["options"] = Options(eval_every=6, cuda_graph=True)
    with pytest.raises(SystemExit):
        fit(tmp_path / "graphed", RandomTokens(stop_after=6), **settings)
    fit(tmp_path / "graphed", **settings)
    assert_same_run(tmp_path / "graphed", tmp_path / "plain")


class Layers:
    """Two linear layers, of which the first starts frozen, or outside the optimizer."""

    def __init__(self, kind=gpt1.AdamW, outside=False, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda()
        self.model[0].requires_grad_(outside)
        self.optimizer = kind(self.model[int(outside) :].parameters(), 0.05, **options)
        self.data = iter(torch.randn(20, 4, 8).cuda())

    def step(self, x):
        self.model.zero_grad()
        self.model(x).square().mean().backward()
        self.optimizer.step()


CHANGES = {
    "unfreeze": lambda layers: layers.model.requires_grad_(),
    "freeze": lambda layers: layers.model[1].bias.requires_grad_(False),
    "add a group": lambda layers: layers.optimizer.add_param_group({"params": layers.model[0].parameters()}),
    "clear the state": lambda layers: layers.optimizer.state.clear(),
    "load a state": lambda layers: layers.optimizer.load_state_dict(layers.optimizer.state_dict()),
    "a new learning rate": lambda layers: layers.optimizer.param_groups[0].update(lr=0.5),
    "a new table": lambda layers: layers.optimizer.param_groups[0].update(lr=torch.linspace(0.1, 0.5, 9)),
}


def assert_graphs_follow(change, *, after, reset, **options):
    plain, layers = (Layers(outside=change == "add a group", **options) for _ in range(2))
    graphed = gpt1.GraphedStep(layers.step)
    for count in range(after + 5):
        if count == after:
            CHANGES[change](plain)
            CHANGES[change](layers)
            if reset:
                graphed.reset()
        plain.step(next(plain.data))
        graphed(next(layers.data))
    assert graphed.captured
    assert_close(layers.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("after", "reset"), [(5, True), (5, False), (3, False)], ids=["reset", "none", "just before"])
def test_a_change_to_the_optimizer_gives_the_run_without_graphs(change, after, reset):
    assert_graphs_follow(change, after=after, reset=reset)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_pytorchs_optimizer_makes_its_new_state_outside_the_next_capture():
    assert_graphs_follow("unfreeze", after=5, reset=True, kind=torch.optim.AdamW, capturable=True)


@pytest.mark.gpu
def test_a_setting_that_a_graph_holds_cannot_change_unnoticed():
    layers = Layers()
    graphed = gpt1.GraphedStep(layers.step, warmup=0)
    for _ in range(2):
        graphed(next(layers.data))
    layers.optimizer.param_groups[0]["betas"] = 0.8, 0.9
    with pytest.raises(RuntimeError, match=r"reset\(\)"):
        graphed(next(layers.data))
    graphed.reset()
    for _ in range(2):
        graphed(next(layers.data))
    assert graphed.captured


@pytest.mark.gpu
def test_a_capture_that_fails_after_meeting_new_parameters_leaves_nothing_unfilled(kernels):
    """The sizes are this test's own, as the kernels' tables are kept by size."""
    results = []
    for wrap in gpt1.GraphedStep, lambda step: step:
        params = [nn.Parameter(torch.ones(size, device="cuda")) for size in (77, 79)]
        optimizer, used = gpt1.AdamW(params, 0.1), params[:]

        def step(optimizer=optimizer, used=used):
            optimizer.zero_grad()
            (loss := sum(param.square().sum() for param in used)).backward()
            optimizer.step()
            return loss.item()

        step = wrap(step)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            losses = [step() for _ in range(3)]
            used.pop()
            results.append([losses, [step() for _ in range(4)], params])
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_compiled_model_is_captured_without_compiling_again():
    layers, compilations = Layers(), []
    model = torch.compile(layers.model, backend=lambda graph, _: compilations.append(graph) or graph.forward)

    @gpt1.GraphedStep
    def step(x):
        layers.optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            model(x).square().mean().backward()
        layers.optimizer.step()

    for _ in range(5):
        step(next(layers.data))
    assert step.captured and len(compilations) == 1


@pytest.mark.gpu
def test_an_old_step_may_be_collected_during_a_capture():
    old, new = Layers(), Layers()
    old.graphed = gpt1.GraphedStep(old.step, warmup=0)  # a cycle
    for _ in range(2):
        old.graphed(next(old.data))
    assert old.graphed.captured
    olds = [old]
    del old

    @gpt1.GraphedStep
    def step(x):
        if torch.cuda.is_current_stream_capturing():
            olds.clear()
            gc.collect()
        new.step(x)

    for _ in range(5):
        step(next(new.data))
    assert step.captured and not olds


@pytest.mark.gpu
def test_another_thread_reads_and_steps_during_a_capture():
    x, other, seen = torch.ones(3, device="cuda"), Layers(), []
    other.step(next(other.data))

    def meanwhile():
        other.optimizer.param_groups[0]["lr"] = 0.25
        seen.extend([x.sum().item(), other.optimizer.step()[0].item()])
        seen.append(device_lock.acquire(blocking=False))  # as tuning asks

    @gpt1.GraphedStep
    def step(x):
        if torch.cuda.is_current_stream_capturing():
            (thread := threading.Thread(target=meanwhile)).start()
            thread.join()
        return x + 1

    assert [step(x).tolist() for _ in range(5)] == [[2, 2, 2]] * 5
    assert step.captured and seen == [3, 0.25, False]


@pytest.mark.gpu
def test_a_capture_in_inference_mode_leaves_later_ones_possible():
    x, graphs = torch.zeros(3, device="cuda"), []
    for inference in (True, False):
        with torch.inference_mode(inference):
            graph, noise = Recorder(x.device).capture(lambda: torch.rand_like(x))
            graph.replay()
        graphs.append(graph)
        assert noise.is_inference() == inference and noise.unique().numel() == 3


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(3, 4), (1, 4), (4, 3)], ids=["rising", "a leap", "falling"])
def test_new_shapes_finish_on_a_card_that_holds_one_step_and_a_half(sizes):
    weight = nn.Parameter(torch.ones((), device="cuda"))
    optimizer = gpt1.AdamW([weight])

    def step(x):
        optimizer.zero_grad()
        (x.expand(-1, 1024) * weight).square().sum().backward()
        optimizer.step()

    batches = [torch.ones(1024 * size, 1, device="cuda") for size in sizes]
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    step(max(batches, key=len))
    one_step = torch.cuda.max_memory_allocated() - before
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.5 * one_step) / total)
    try:
        graphed = gpt1.GraphedStep(step, warmup=0)
        for x in [*(x for x in batches for _ in range(2)), *batches]:
            graphed(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert graphed.captured and optimizer.applied == 1 + 3 * len(sizes)


@pytest.mark.gpu
def test_a_capture_that_runs_out_of_memory_is_tried_again_without_the_other_graphs(kernels, device):
    data, step, captures = batches(device), training_step(device), []
    data[:3] = [ids[:2] for ids in data[:3]]

    def greedy(ids):
        result = step(ids)
        if torch.cuda.is_current_stream_capturing():
            captures.append(len(ids))
            if captures == [2, 4]:
                torch.empty(1 << 40, device=device)
        return result

    results = list(map(graphed := gpt1.GraphedStep(greedy, warmup=1), data))
    assert captures == [2, 4, 4] and graphed.captured
    assert_close(results, list(map(training_step(device), data)), rtol=0, atol=0)
