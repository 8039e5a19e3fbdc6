"""The paper-size training step, plain and as a CUDA graph."""

import gc
import warnings
from unittest import mock

import pytest
import torch

import gpt1
from gpt1.capture import Recorder
from gpt1_kernels import linear_cross_entropy
from gpt1_kernels.block import packing
from gpt1_kernels.nn import TransformerEncoder
from gpt1_kernels.support import static_shapes
from tests.stub_cuda.observe import counting, state
from tests.stub_cuda.support import DTYPES, counts_of, on_gpu, token_ids, training_step


def transformers_gpt():
    import transformers

    return transformers.OpenAIGPTLMHeadModel(transformers.OpenAIGPTConfig())


def assert_runs_plainly_and_as_one_graph(step, *args, syncs=0, **kwargs):
    generator = torch.cuda.default_generators[0]
    step(*args, **kwargs)
    start = generator.get_offset()
    with counting() as plain:
        step(*args, **kwargs)
    drawn = generator.get_offset() - start
    assert plain.syncs <= syncs and drawn > 0

    graphed = gpt1.GraphedStep(step, warmup=1)
    with counting() as first_two:
        for _ in range(2):
            graphed(*args, **kwargs)
    assert graphed.captured and first_two.captures == 1
    start = generator.get_offset()
    with counting() as replay:
        graphed(*args, **kwargs)
    assert (replay.replays, replay.syncs, replay.triton_kernels, replay.matmuls) == (1, 0, 0, 0)
    assert generator.get_offset() - start == drawn  # so a replay draws the masks that a plain step would
    return plain


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(dtype):
    plain = assert_runs_plainly_and_as_one_graph(training_step(on_gpu(gpt1.GPT), DTYPES[dtype]), token_ids())
    assert plain.triton_kernels and plain.matmuls


@pytest.mark.parametrize(("mask", "syncs"), [("attention_mask", 1), ("document_ids", 0)])
def test_with_a_mask(mask, syncs):
    """Outside a graph, leaving the padding out takes a host sync."""
    ids = token_ids()
    assert_runs_plainly_and_as_one_graph(training_step(on_gpu(gpt1.GPT)), ids, syncs=syncs, **{mask: ids + 1})


@pytest.mark.parametrize("route", ["whole stack", "block by block", "references"])
def test_with_recompute(route):
    model = on_gpu(gpt1.GPT, fused=route != "references")
    model.gradient_checkpointing_enable()
    if route == "block by block":
        model.transformer.h[0].register_forward_hook(lambda *_: None)
    assert_runs_plainly_and_as_one_graph(training_step(model), token_ids())


def test_a_fused_transformers_model():
    model = gpt1.fuse(on_gpu(transformers_gpt))
    assert assert_runs_plainly_and_as_one_graph(training_step(model), token_ids()).triton_kernels


def test_tensors_on_another_gpu_than_the_current_one():
    model, ids = on_gpu(gpt1.GPT, gpt1.Config(n_layer=1)).to("cuda:1"), token_ids(2).to("cuda:1")
    step = training_step(model)
    assert counts_of(lambda: step(ids)).triton_kernels and torch.cuda.current_device() == 0


def test_a_step_that_syncs_is_not_captured_and_goes_on():
    step, ids = training_step(on_gpu(gpt1.GPT, gpt1.Config(n_layer=1))), token_ids(2)
    graphed = gpt1.GraphedStep(lambda ids: step(ids).item())
    with warnings.catch_warnings(record=True) as notices, counting() as seen:
        warnings.simplefilter("always")
        for _ in range(6):
            graphed(ids)
    assert sum("without a CUDA graph" in str(notice.message) for notice in notices) == 1
    state().faults -= seen.faults
    assert not graphed.captured and seen.replays == 0
    assert_runs_plainly_and_as_one_graph(step, ids)  # the generator has left capture mode


def test_the_stub_notices_what_a_capture_would_lose():
    x, other = torch.zeros(8, device="cuda"), torch.cuda.Stream()

    def work():
        with torch.cuda.stream(other):
            x.add_(1)
        return x + 1

    with counting() as seen:
        Recorder(x.device).capture(work)
    assert seen.faults == 1 and b"on another stream" in state().last_fault
    state().faults -= 1
    with counting() as seen:
        x.tolist()
    assert seen.syncs == 1


def test_a_capture_stream_is_reused_but_never_shared():
    first, second = Recorder(torch.device("cuda")), Recorder(torch.device("cuda"))
    stream = first.stream
    assert second.stream != stream
    del first
    assert Recorder(torch.device("cuda")).stream == stream


def test_the_whole_step_stays_under_its_ceiling_of_launches():
    step, ids = training_step(on_gpu(gpt1.GPT)), token_ids()
    step(ids)
    seen = counts_of(lambda: step(ids))
    assert seen.launches <= 345 and seen.syncs == 0


def test_a_capture_that_the_driver_refuses_gives_its_memory_back():
    def work():
        torch.empty(1 << 30, dtype=torch.uint8, device="cuda").zero_()
        torch.cuda.synchronize()

    torch.cuda.empty_cache()
    before, faults = torch.cuda.memory_reserved(), state().faults
    with pytest.raises(RuntimeError):
        Recorder(torch.device("cuda")).capture(work)
    state().faults = faults
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before + (1 << 29)


def test_shapes_share_one_pool_up_to_the_limit_on_graphs():
    graphed = gpt1.GraphedStep(training_step(on_gpu(gpt1.GPT, gpt1.Config(n_layer=1))), max_graphs=3)
    batches = [token_ids(batch) for batch in (16, 15, 14, 13)]
    for ids in batches:
        graphed(ids)
    pool_bytes = []
    for ids in batches:
        graphed(ids)
        pool = next(iter(graphed._graphs.values())).graph.pool()
        pool_bytes.append(sum(s["total_size"] for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] == pool))
    assert 0 < pool_bytes[-1] < 2 * pool_bytes[0]  # three pools would be near three times the first
    assert [counts_of(lambda ids=ids: graphed(ids)).replays for ids in batches] == [1, 1, 1, 0]


def test_leaving_the_padding_out_takes_one_sync_and_memory_in_step_with_the_tokens():
    """The stub computes nothing, so the count is given here. Attention's dropout bits must not grow as its square."""
    options = {"dim_feedforward": 3072, "activation": "gelu", "batch_first": True}
    encoder, count_kept = on_gpu(TransformerEncoder, 768, 12, num_layers=1, **options), packing.count_kept

    def run(batch, real):
        x, mask = torch.empty(batch, 128, 768, device="cuda"), token_ids(batch, 128).bool()
        with mock.patch.object(packing, "count_kept", lambda kept: count_kept(kept) + batch * real):
            before = torch.cuda.memory_allocated()
            with torch.autocast("cuda", torch.bfloat16):
                out = encoder(x, src_key_padding_mask=mask)
            held = torch.cuda.memory_allocated() - before - out.nbytes
        out.backward(x)
        return held

    assert counts_of(lambda: run(32, 32)).syncs == 1
    assert run(1024, 32) < 0.27 * run(1024, 128)
    with static_shapes():
        assert counts_of(lambda: run(32, 32)).syncs == 0


def test_a_bound_on_the_labels_spares_the_heads_rows_without_a_sync():
    hidden, weight = torch.empty(32_768, 768, device="cuda"), torch.empty(40_478, 768, device="cuda")
    labels = token_ids().flatten()

    def matmuls(**bound):
        with torch.autocast("cuda", torch.bfloat16):
            seen = counts_of(lambda: linear_cross_entropy(hidden, weight, labels, **bound))
        assert seen.syncs == 0
        return seen.matmuls

    assert (matmuls(), matmuls(max_labels=8192), matmuls(max_labels=32_700)) == (4, 1, 4)
