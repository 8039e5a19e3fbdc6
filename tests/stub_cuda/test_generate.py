"""Generation's host code: launches, host syncs, graph capture and what is kept between calls."""

import gc
from unittest import mock

import pytest
import torch

import gpt1
from gpt1_kernels.decode import KernelDecoder
from tests.stub_cuda.observe import counting
from tests.stub_cuda.support import counts_of, on_gpu, token_ids


def model_of(n_layer=1, dtype=torch.bfloat16):
    return on_gpu(gpt1.GPT, gpt1.Config(n_layer=n_layer)).to(dtype)


def per_token(model, rows=1, **settings):
    """What eight more tokens add to a call."""
    short, long = (
        counts_of(lambda count=count: model.generate(token_ids(rows, 8), max_new_tokens=count, **settings))
        for count in (10, 18)
    )
    return {name: (count - getattr(short, name)) / 8 for name, count in vars(long).items()}


def test_a_greedy_token_takes_at_most_75_launches_and_no_host_sync():
    model = model_of(n_layer=12)
    plain = per_token(model, cuda_graph=False)
    assert plain["launches"] <= 75 and plain["matmuls"] == plain["syncs"] == 0
    graphed = per_token(model)
    assert graphed["replays"] == 1 and graphed["launches"] <= 6 and graphed["syncs"] == graphed["captures"] == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 50, "top_p": 0.9, "min_p": 0.1, "seed": 0},
        {"repetition_penalty": 1.2, "no_repeat_ngram_size": 3, "eos_token_id": [1, 2]},
    ],
    ids=["sampling", "penalties and end tokens"],
)
def test_no_option_adds_a_host_sync_to_each_token(settings):
    seen = per_token(model_of(), rows=2, **settings)
    assert seen["replays"] == 1 and seen["syncs"] == 0


def test_one_graph_serves_every_prompt_length_and_setting():
    model = model_of(dtype=torch.float32)
    with torch.autocast("cuda", torch.bfloat16):
        with torch.inference_mode():
            model.generate(token_ids(2, 8), max_new_tokens=3)
        with counting() as seen:
            model.generate(token_ids(2, 64), max_new_tokens=41, do_sample=True)
            model.generate(token_ids(1, 8), max_new_tokens=11, num_beams=2)
            model.generate(token_ids(2, 510), max_new_tokens=6, sliding_window=True)  # one token comes from a prefill
    assert (seen.captures, seen.replays) == (0, 40 + 10 + 4)


def test_an_interrupted_first_call_leaves_nothing_half_made_and_a_closed_stream_keeps_its_graph():
    model, ids = model_of(), token_ids(1, 8)
    with mock.patch.object(KernelDecoder, "step", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        model.generate(ids, max_new_tokens=3)
    with counting() as seen:
        steps = model.stream(ids, max_new_tokens=9)
        next(steps), next(steps), steps.close()
        model.generate(ids, max_new_tokens=3)
    assert (seen.captures, seen.replays) == (1, 2)


def test_many_rows_run_on_cublas():
    seen = per_token(model_of(), rows=32, cuda_graph=False)
    assert seen["matmuls"] == 5 and seen["syncs"] == 0


def test_a_hook_is_called_for_every_token_and_an_edited_model_gets_a_graph_of_its_own():
    model, calls = model_of(), []
    hook = model.transformer.h[0].register_forward_hook(lambda *_: calls.append(1))
    with counting() as seen:
        model.generate(token_ids(1, 8), max_new_tokens=10)
    assert len(calls) == 10 and seen.captures == 0
    hook.remove()
    model.lm_head.bias = torch.nn.Parameter(model.lm_head.weight[:, 0].clone())
    seen = counts_of(lambda: model.generate(token_ids(1, 8), max_new_tokens=10, num_beams=2))
    assert (seen.captures, seen.replays) == (1, 8)


def test_the_kept_memory_goes_with_the_model_or_on_request():
    model = model_of()
    model.generate(token_ids(1, 8), max_new_tokens=3)
    held, weights = torch.cuda.memory_allocated(), sum(parameter.nbytes for parameter in model.parameters())
    model.release_decode_buffers()
    assert held - torch.cuda.memory_allocated() >= weights
    model.generate(token_ids(1, 8), max_new_tokens=3)
    held = torch.cuda.memory_allocated()
    del model
    gc.collect()
    assert held - torch.cuda.memory_allocated() >= 2 * weights


@pytest.mark.parametrize(
    ("times", "captures", "variant"),
    [([1, 2], 2, "cublas"), ([2, 1, 1, 1], 4, "few_rows"), ([2, 1, 2, 1], 4, "overlapped")],
)
def test_the_variant_that_is_timed_fastest_is_used_and_kept(times, captures, variant, tmp_path):
    import triton

    from gpt1.generate import kernels
    from gpt1_kernels.runtime import choices, tuning

    model, clock = model_of(n_layer=2), iter(times)

    def cache(key):
        file = tmp_path / key
        return mock.Mock(get_file=lambda _: file.exists() and file, put=lambda text, *_, **__: file.write_text(text))

    def benchmark(launch, **_):
        launch()
        return [next(clock)]

    with (
        mock.patch.object(tuning, "get_cache_manager", cache),
        mock.patch.object(triton.runtime.driver.active, "get_benchmarker", lambda: benchmark),
        mock.patch.object(kernels, "choose_variant", wraps=kernels.choose_variant) as trial,
    ):
        for trial_captures in (captures, 0):  # then as a new process would, from the stored choice
            model.release_decode_buffers()
            with mock.patch.dict(choices.chosen, clear=True), counting() as seen:
                model.generate(token_ids(1, 8), max_new_tokens=3)
            assert seen.captures == trial_captures + 1
            assert trial.call_args.args[0].variant == variant
    assert not list(clock)
