import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from gpt1.generate import KVCache
from gpt1.generate.sampling import sampling_weights
from tests.model.support import VOCAB, assert_agrees, padded_batch, tiny_gpt, tokens


@pytest.fixture
def model():
    return tiny_gpt().eval()


def without_a_cache(model, ids, count):
    for _ in range(count):
        ids = torch.column_stack([ids, model(ids).logits[:, -1].argmax(-1)])
    return ids


def test_a_prompt_in_pieces_equals_one_pass(backend, device):
    model, ids = tiny_gpt(n_layer=2 if backend == "torch" else 1).to(device).eval(), tokens(2, 8, device=device)
    whole = copy.deepcopy(model)
    whole.transformer.fused = False

    @torch.no_grad()
    def measure(each):
        if not each.fused:
            return {"logits": each(ids).logits}
        cache = KVCache(2, 10, device)
        return {"logits": torch.cat([each(piece, cache=cache).logits for piece in ids.split([5, 1, 2], 1)], 1)}

    assert_agrees(measure, model, whole)


@torch.no_grad()
def test_padding_anywhere_in_any_piece_takes_no_position(model):
    ids, cache = tokens(3, 9), KVCache(3, 9)
    mask = torch.tensor([[0, 0, 0, 1, 1, 0, 1, 1, 1], [1, 0, 1, 0, 0, 0, 1, 0, 1], [1] * 9]).bool()
    pieces = zip(ids.split([3, 1, 4, 1], 1), [*mask[:, :8].split([3, 1, 4], 1), None], strict=True)
    logits = torch.cat([model(*piece, cache=cache).logits for piece in pieces], 1)
    for row, real, found in zip(ids, mask, logits, strict=True):
        assert_close(found[real], model(row[real][None]).logits[0])


def test_a_cache_serves_calls_in_any_grad_mode(model):
    ids = tokens(2, 6)
    with torch.inference_mode():
        model(ids[:, :4], cache=(cache := KVCache(2, 6)))
    logits = model(ids[:, 4:], cache=cache).logits
    logits.sum().backward()
    assert_close(logits, model(ids).logits[:, 4:])


@pytest.mark.parametrize("fused", [True, False])
def test_greedy_equals_recomputing_up_to_the_last_position(fused, model):
    model.transformer.fused = fused
    ids = tokens(3, 4)
    found = model.generate(ids, max_new_tokens=20)
    assert torch.equal(found, without_a_cache(model, ids, 20))
    assert found[:, 4:].unique().numel() > 5


def test_a_padded_batch_equals_each_prompt_alone(model):
    mask = torch.tensor([[0, 1, 1, 1, 1], [0, 0, 0, 0, 1], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [1, 0, 1, 0, 1]])
    ids = tokens(5, 5).masked_fill(mask == 0, -1)  # GPT-1 has no pad token, so any value will do
    found = model.generate(ids, attention_mask=mask, max_new_tokens=20)  # padding takes up none of the 24 positions
    assert torch.equal(found[:, :5], ids)
    for row, real, new in zip(ids, mask.bool(), found[:, 5:], strict=True):
        assert torch.equal(new, without_a_cache(model, row[real][None], 20)[0, -20:])


def test_each_step_runs_one_token_and_only_when_asked(model):
    lengths = []
    model.transformer.h[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    steps = model.stream(tokens(2, 6), max_new_tokens=3)
    assert next(steps).shape == (2,) and lengths == [6] and torch.is_grad_enabled()
    assert len(list(steps)) == 2 and lengths == [6, 1, 1]


def test_dropout_is_off_and_each_mode_is_kept():
    model, ids = tiny_gpt(resid_pdrop=0.5, embd_pdrop=0.5, attn_pdrop=0.5), tokens(4, 4)
    model.transformer.h[0].eval()
    modes = [module.training for module in model.modules()]
    found = model.generate(ids)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(found, model.eval().generate(ids))


@pytest.mark.parametrize("method", ["generate", "score"])
def test_dropout_stays_off_for_a_thread_that_outlasts_another(method):
    model, ids = tiny_gpt(resid_pdrop=0.5), tokens(4, 4)

    def call():
        return model.generate(ids, max_new_tokens=1) if method == "generate" else model.score([(ids[0], ids[1])])

    def start_the_other(*_):
        """The second call begins inside the first, and goes on only once that has ended."""
        if threading.current_thread() is threading.main_thread():
            second.append(pool.submit(call))
            assert has_begun.wait(60)
        else:
            has_begun.set()
            assert first_has_ended.wait(60)

    expected, second, has_begun, first_has_ended = call(), [], threading.Event(), threading.Event()
    model.transformer.drop.register_forward_hook(start_the_other)
    with ThreadPoolExecutor(1) as pool:
        assert_close(call(), expected)
        first_has_ended.set()
        assert_close(second[0].result(), expected)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("autocast", [True, False])
def test_bfloat16(autocast, model):
    ids, cache = tokens(2, 8), KVCache(2, 8)
    with torch.no_grad():
        exact = model(ids).logits
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            model = model if autocast else model.bfloat16()
            whole = model(ids).logits
            cached = torch.cat([model(piece, cache=cache).logits for piece in ids.split(1, 1)], 1)
    assert cached.dtype == torch.bfloat16 and (cached - exact).norm() <= 2 * (whole - exact).norm()


def test_no_new_tokens(model):
    ids = tokens(2, 24)
    assert torch.equal(model.generate(ids, max_new_tokens=0), ids)


def test_rows_end_at_eos(model):
    ids, sampled = tokens(2, 4), {"do_sample": True, "seed": 0}
    free = model.generate(ids, **sampled)[:, 4:].tolist()
    eos = next(token for token in free[0] if token in free[1] and free[0].index(token) != free[1].index(token))
    ends = [row.index(eos) + 1 for row in free]
    for pad, fill in ((None, eos), (-1, -1)):
        found = model.generate(ids, eos_token_id=eos, pad_token_id=pad, **sampled)[:, 4:].tolist()
        assert found == [row[:end] + [fill] * (max(ends) - end) for row, end in zip(free, ends, strict=True)]


def test_a_seed_repeats_and_leaves_the_global_generator_alone(model):
    ids, before = tokens(2, 4), torch.get_rng_state()
    first, again, other = (model.generate(ids, do_sample=True, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(model.generate(ids, do_sample=True), model.generate(ids, do_sample=True))


@pytest.mark.parametrize(
    "setting",
    [
        {"top_k": 1},
        {"top_p": 1e-9},
        {"temperature": 0},
        {"temperature": 1e-45},
        {"top_p": 1e-46},
        {"top_p": 5e-324},
        {"min_p": 1},
    ],
)
def test_the_narrowest_sampling_is_greedy(setting, model):
    ids = tokens(2, 4)
    assert torch.equal(model.generate(ids, do_sample=True, **setting), model.generate(ids))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, None, 1.0), (0.7, 5, 1.0), (1.5, 0, 0.6), (0.8, 9, 0.7), (1.0, 999, 0.9)]
)
def test_sampling_weights_equal_transformers(temperature, top_k, top_p):
    transformers = pytest.importorskip("transformers")
    logits = 2 * torch.randn(20, VOCAB)
    scores = transformers.TopKLogitsWarper(top_k or VOCAB)(None, logits / temperature)
    weights = sampling_weights(logits, temperature, top_k, top_p)
    assert_close(
        weights / weights.sum(-1, keepdim=True), transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)
    )


def test_samples_follow_the_models_distribution(model):
    ids, draws = tokens(1, 1), 4000
    best, allowed = model(ids).logits[0, -1].topk(8)
    chance = torch.zeros(VOCAB).scatter(0, allowed, (best / 0.5).softmax(0))
    found = model.generate(ids.expand(draws, 1), max_new_tokens=1, do_sample=True, temperature=0.5, top_k=8, seed=0)
    counts = found[:, -1].bincount(minlength=VOCAB)
    assert ((counts - draws * chance).abs() <= 4 * (draws * chance * (1 - chance)).sqrt()).all()


IDS = torch.ones(2, 4, dtype=torch.long)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_new_tokens": 21}, "4 tokens and 21 new ones make 25.* 24 positions"),
        ({"max_new_tokens": -1}, "max_new_tokens is -1"),
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_k": -1}, "top_k is -1"),
        ({"top_p": 0}, "top_p is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"min_p": 2}, "min_p is 2"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"no_repeat_ngram_size": -1}, "no_repeat_ngram_size is -1"),
        ({"max_length": 3}, "max_length is 3, and input_ids is already 4"),
        ({"max_length": 9, "max_new_tokens": 2}, "not both"),
        ({"num_return_sequences": 2}, "needs do_sample=True, or as many num_beams"),
        ({"num_return_sequences": 10**9, "do_sample": True}, "the most is 65,536"),
        ({"num_beams": 2}, "cannot stream"),
        ({"num_beams": 2, "do_sample": True}, "does not sample"),
        ({"eos_token_id": 2**63}, "64 bits"),
        ({"stop_strings": "."}, "needs `tokenizer`"),
        ({"stop_strings": [""]}, "an empty string"),
        ({"sliding_window": True, "window_stride": 25}, "window_stride is 25; the model has 24"),
        ({"input_ids": IDS * VOCAB}, f"input_ids holds {VOCAB}"),
        ({"input_ids": -IDS}, "input_ids holds -1"),
        ({"input_ids": IDS[0]}, r"shape \[4\].* \[B, T\]"),
        ({"input_ids": IDS[:, :0]}, "at least one token"),
        ({"attention_mask": IDS[:, :3]}, r"attention_mask has shape \[2, 3\]"),
        ({"attention_mask": IDS * torch.tensor([[1], [0]])}, "hides all of row 1"),
    ],
)
def test_a_bad_request_fails_at_the_call(settings, message, model):
    with pytest.raises(ValueError, match=message):
        model.stream(**{"input_ids": IDS} | settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_new_tokens", 2.0), ("top_k", 0.9), ("top_p", None), ("eos_token_id", [1, "2"]), ("stop_strings", [1])],
)
def test_a_setting_of_the_wrong_type_is_named(name, value, model):
    with pytest.raises(TypeError, match=f"{name} is .*; it must be a"):
        model.stream(IDS, **{name: value})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": IDS}, "makes 8 tokens.* room for 6"),
        ({"input_ids": IDS[:1, :1]}, "1 rows; the cache has 2"),
        ({"input_ids": IDS[:, :1], "document_ids": IDS[:, :1]}, "cannot take document_ids"),
        ({"input_ids": IDS[:, :1], "output_attentions": True}, "output_attentions"),
    ],
)
@torch.no_grad()
def test_a_refused_call_leaves_the_cache_as_it_was(inputs, message, model):
    ids, cache = tokens(2, 6), KVCache(2, 6)
    model(ids[:, :4], cache=cache)
    with pytest.raises(ValueError, match=message):
        model(**inputs, cache=cache)
    assert_close(model(ids[:, 4:], cache=cache).logits, model(ids).logits[:, 4:])


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "seed": 0}])
def test_a_cuda_graph_gives_the_same_tokens(settings, model, backend):
    batch = padded_batch("cuda")
    request = {"attention_mask": batch["attention_mask"], "max_new_tokens": 9} | settings
    graphed = model.cuda().generate(batch["input_ids"], **request)
    assert torch.equal(graphed, model.generate(batch["input_ids"], cuda_graph=False, **request))


class ReadsAValue(torch.nn.Module):
    def forward(self, x):
        return x if x.isfinite().all().item() else x.nan_to_num()


@pytest.mark.gpu
def test_a_step_that_cannot_be_captured_goes_on_without_a_graph(model, notices):
    """The window is filled to its last slot, so the failed capture must not have counted as a token."""
    ids, settings = tokens(1, 20, device="cuda"), {"max_new_tokens": 8, "sliding_window": True}
    expected = model.cuda().generate(ids, **settings)
    model.transformer.drop = ReadsAValue()
    assert torch.equal(model.generate(ids, **settings), expected)
    assert sum("without a CUDA graph" in notice for notice in notices()) == 1


@pytest.mark.gpu
def test_the_modules_are_captured_when_their_first_step_fills_the_window(model, notices):
    model.cuda().transformer.fused = False
    ids = tokens(1, model.config.n_positions - 1, device="cuda")
    settings = {"max_new_tokens": 8, "sliding_window": True}
    assert torch.equal(model.generate(ids, **settings), model.generate(ids, cuda_graph=False, **settings))
    assert not notices()


@pytest.mark.gpu
def test_two_threads_get_their_own_tokens(model, backend, notices):
    prompts = tokens(4, 1, 3, device="cuda")
    expected = [model.cuda().generate(ids, max_new_tokens=8, cuda_graph=False) for ids in prompts]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda ids: model.generate(ids, max_new_tokens=8, do_sample=True, top_k=1), prompts))
    assert all(map(torch.equal, found, expected)) and not any("CUDA graph" in notice for notice in notices())


@pytest.mark.gpu
def test_a_thread_generates_while_another_captures(model, notices):
    ids, other, found = tokens(1, 3, device="cuda"), copy.deepcopy(model.cuda()), []
    expected = model.generate(ids, max_new_tokens=8, cuda_graph=False)

    class LetsTheOtherRun(torch.nn.Module):
        def forward(self, x):
            if torch.cuda.is_current_stream_capturing():
                found.append(pool.submit(other.generate, ids, max_new_tokens=8, cuda_graph=False).result(60))
            return x

    model.transformer.drop = LetsTheOtherRun()
    with ThreadPoolExecutor(1) as pool:
        found.append(model.generate(ids, max_new_tokens=8))
    assert [each.tolist() for each in found] == [expected.tolist()] * 2 and not notices()
