"""What only a GPU can show. Each test of a model runs on a small one and, marked `large`, at the paper's width."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gpt1
import gpt1_kernels
from gpt1_kernels.runtime import choices
from tests.kernels.support import DEVICE, as_leaves, assert_accurate, each_op, ids_below, inputs_for, normal

pytestmark = pytest.mark.gpu

SMALL = gpt1.Config(vocab_size=200, n_positions=64, n_embd=64, n_layer=1, n_head=1)


def autocast():
    return torch.autocast("cuda", gpt1_kernels.autocast_dtype(DEVICE))


def step(model, ids):
    model.zero_grad()
    with autocast():
        loss = model(ids, labels=ids).loss
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters())]


@pytest.fixture(params=["small", pytest.param("large", marks=pytest.mark.large)])
def size(request):
    """At 16 x 512 the kernels are tuned, and on Hopper GELU's epilogue has its trial."""
    if request.param == "small":
        return SimpleNamespace(config=SMALL, batch=2, repeats=3)
    return SimpleNamespace(config=gpt1.Config(n_layer=2), batch=16, repeats=100)


@pytest.fixture(params=["as tuned", "epilogue"])
def model(request, size):
    """The second one takes the epilogue, win or lose."""
    if request.param == "epilogue":
        request.getfixturevalue("epilogue_launches")
    return gpt1.GPT(size.config).to(DEVICE)


@pytest.fixture
def ids(size):
    return ids_below(size.config.vocab_size, size.batch, size.config.n_positions)


@each_op
def test_another_gpu_than_the_current_one(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    inputs, results = inputs_for(op), []
    for device in ("cuda:0", "cuda:1"):
        leaves = as_leaves({name: x.to(device) for name, x in inputs.items()})
        out = getattr(gpt1_kernels, op)(**leaves)
        results.append([out, *torch.autograd.grad(out.sum(), [x for x in leaves.values() if x.requires_grad])])
    torch.testing.assert_close(*results, check_device=False)


def test_a_step_never_waits_for_the_gpu(model, ids):
    step(model, ids)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(model, ids)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_the_first_call_on_a_cold_tuning_cache_equals_later_ones(model, ids, monkeypatch):
    monkeypatch.setattr("gpt1_kernels.runtime.launch.TUNE_FROM", 0)
    monkeypatch.setattr("triton.runtime.cache.FileCacheManager.get_file", _without_choices())
    choices.chosen.clear()
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(step(model, ids))
    assert choices.chosen
    torch.testing.assert_close(*results, rtol=0, atol=0)


def _without_choices():
    from triton.runtime.cache import FileCacheManager

    get_file = FileCacheManager.get_file
    return lambda self, name: None if name.startswith("gpt1") else get_file(self, name)


def test_repeated_backward_passes_are_bit_for_bit_the_same(model, ids, size):
    ids = ids % 100  # many rows add to each of the embedding's
    with autocast():
        loss = model(ids, labels=ids).loss
    first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    for _ in range(size.repeats):
        assert all(map(torch.equal, first, torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)))


def test_a_captured_step_equals_a_plain_one(model, ids):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    model.eval()  # no dropout, so that the two can be compared

    def gradients():
        with autocast():
            loss = model(ids, labels=ids, return_logits=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        plain = gradients()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        captured = gradients()
    graph.replay()
    torch.testing.assert_close(captured, plain, rtol=0, atol=0)


def test_replays_of_a_captured_op_draw_different_masks():
    qkv = normal(2, 64, 3, 1, 64).to(gpt1_kernels.autocast_dtype(DEVICE))
    gpt1_kernels.causal_attention(qkv, dropout_p=0.5)
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        out = gpt1_kernels.causal_attention(qkv, dropout_p=0.5)
    for _ in range(2):
        graph.replay()
        results.append(out.clone())
    assert not torch.equal(*results)


@each_op
@pytest.mark.large
def test_the_models_own_sizes(op):
    """Large enough to be tuned, and for every program of the persistent kernels to loop."""
    inputs = inputs_for(op, 16, 512, 768, 40_478) if op != "causal_attention" else {"qkv": normal(4, 512, 3, 12, 64)}
    assert_accurate(op, inputs, gpt1_kernels.autocast_dtype(DEVICE))


@each_op
def test_a_small_size_on_one_sm(op, monkeypatch):
    """So the persistent kernels loop here too."""
    from gpt1_kernels.runtime import devices

    one_sm = devices.hardware(DEVICE)._replace(sm_count=1)
    monkeypatch.setattr(devices, "hardware", lambda device: one_sm)
    inputs = inputs_for(op, 4, 64, 64, 200) if op != "causal_attention" else {"qkv": normal(2, 64, 3, 1, 64)}
    assert_accurate(op, inputs, gpt1_kernels.autocast_dtype(DEVICE))


def test_a_step_that_has_no_memory_to_tune_runs_on_the_first_candidates(monkeypatch):
    """Timing begins by allocating 256 MB, with which to flush the L2 cache."""
    monkeypatch.setattr("gpt1_kernels.runtime.launch.TUNE_FROM", 0)
    monkeypatch.setattr("triton.runtime.cache.FileCacheManager.get_file", _without_choices())
    monkeypatch.setattr("gpt1_kernels.runtime.tuning.chosen", chosen := {})
    model, ids = gpt1.GPT(SMALL).to(DEVICE), ids_below(200, 2, 64)
    torch.cuda.empty_cache()
    total, failures = torch.cuda.mem_get_info()[1], torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 200e6) / total)
    try:
        loss = step(model, ids)[0]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert loss.isfinite() and chosen and torch.cuda.memory_stats()["num_ooms"] > failures


def test_backend_name_says_where_attention_runs(monkeypatch):
    from gpt1_kernels.runtime.launch import Kernel

    monkeypatch.setenv("GPT1_BACKEND", "auto")
    for dtype in (torch.float32, gpt1_kernels.autocast_dtype(DEVICE)):
        launched = []
        monkeypatch.setattr(Kernel, "__call__", lambda self, to=launched, **_: to.append(self.name))
        gpt1_kernels.causal_attention(normal(1, 8, 3, 1, 16).to(dtype))
        assert gpt1_kernels.backend_name(DEVICE, dtype) == ("triton" if launched else "triton+sdpa")
        assert bool(launched) == (dtype == torch.bfloat16)


class RoundedToTf32(TorchDispatchMode):
    """Rounds batched matmuls' operands as cuBLAS does under TF32, which a simulated GPU's may leave undone."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.bmm.default and args[0].dtype == torch.float32:
            args = [((x.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32) for x in args]
        return func(*args, **(kwargs or {}))


def test_attention_in_tf32(tf32):
    if gpt1_kernels.backend_name(DEVICE) != "triton":
        pytest.skip("this GPU has no TF32")
    with RoundedToTf32():
        assert_accurate("causal_attention", {"qkv": normal(2, 129, 3, 2, 64)})
