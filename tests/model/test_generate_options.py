"""The options, against transformers' own loop where it has them."""

import copy
import random
import warnings
from unittest import mock

import huggingface_hub
import pytest
import torch
from torch.testing import assert_close

import gpt1
from gpt1.generate.ending import StopStrings
from gpt1.generate.sampling import Chooser, sampling_weights
from gpt1.generate.settings import Settings
from tests.model.support import VOCAB, gpt_like, tiny_gpt, tiny_stock, tokens

# The fused model has a decoder of its own, and the other calls its modules.
both_decoders = pytest.mark.parametrize("fused", [True, False], ids=["fused", "modules"])
TEXT = 'The cat sat on the mat. "The dog lay by the door," and the cat ran off.\n'


@pytest.fixture
def model():
    return tiny_gpt().eval()


@pytest.fixture(scope="module")
def tokenizer():
    return gpt1.Tokenizer.train([TEXT] * 3, 200)


def common_tokens(model, ids, count):
    """End tokens that will really come up."""
    return model.generate(ids, max_new_tokens=12)[:, ids.shape[1] :].flatten().bincount().topk(count).indices.tolist()


@both_decoders
@pytest.mark.parametrize(
    "settings",
    [
        {"max_length": 15},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.5},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 0.3},
        {"no_repeat_ngram_size": 6, "repetition_penalty": 0.1},
        {"eos_token_id": 3},
        {"num_beams": 2},
        {"num_beams": 4, "num_return_sequences": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
        {"num_beams": 3, "eos_token_id": 1},
        {"num_beams": 3, "eos_token_id": 4, "num_return_sequences": 3},
        {"num_beams": 3, "eos_token_id": 4, "num_return_sequences": 2, "early_stopping": True},
        {"num_beams": 3, "eos_token_id": 2, "length_penalty": 2.0},
        {"num_beams": 3, "eos_token_id": 2, "length_penalty": -1.0},
        {"num_beams": 3, "eos_token_id": 4, "length_penalty": -1.0, "early_stopping": "never"},
    ],
    ids=str,
)
def test_equals_transformers(settings, fused):
    stock, ids = tiny_stock().eval(), tokens(5, 4)
    model = gpt_like(stock, fused)
    if "eos_token_id" in settings:  # the table gives how many there are
        settings = settings | {"eos_token_id": common_tokens(model, ids, settings["eos_token_id"]), "pad_token_id": 7}
    settings = settings if "max_length" in settings else settings | {"max_new_tokens": 14}
    found = model.generate(ids, **settings)
    assert found.tolist() == stock.generate(ids, attention_mask=torch.ones_like(ids), **settings).tolist()
    assert not torch.equal(found, model.generate(ids, max_new_tokens=14))


def test_never_stopping_early_finds_transformers_longer_beams():
    stock, ids = tiny_stock().eval(), tokens(8, 4)
    model = gpt_like(stock)
    settings = {"num_beams": 2, "length_penalty": 2.0, "eos_token_id": common_tokens(model, ids, 6), "pad_token_id": 7}
    settings |= {"max_new_tokens": 14}
    found = model.generate(ids, early_stopping="never", **settings).tolist()
    assert (
        found == stock.generate(ids, attention_mask=torch.ones_like(ids), early_stopping="never", **settings).tolist()
    )
    assert found != model.generate(ids, **settings).tolist()


@both_decoders
@pytest.mark.parametrize(
    "settings", [{"repetition_penalty": 2.0}, {"no_repeat_ngram_size": 2, "repetition_penalty": 0.2}, {"num_beams": 3}]
)
def test_padding_changes_no_option(settings, fused):
    model, mask = tiny_gpt(fused), torch.tensor([[0, 0, 0, 0, 1], [1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    ids = tokens(3, 5)
    found = model.generate(ids, mask, max_new_tokens=14, **settings)[:, 5:]
    for row, real, new in zip(ids, mask.bool(), found, strict=True):
        assert torch.equal(new, model.generate(row[real][None], max_new_tokens=14, **settings)[0, -14:])


def test_a_prompts_samples_are_adjacent_and_differ(model):
    ids, sampled = tokens(2, 4), {"do_sample": True, "seed": 0}
    found = model.generate(ids, num_return_sequences=3, **sampled)
    assert torch.equal(found, model.generate(ids.repeat_interleave(3, 0), **sampled))
    assert len(found.unique(dim=0)) == 6


@pytest.mark.parametrize(("top_p", "min_p"), [(1.0, 0.1), (0.9, 0.3)])
def test_min_p_equals_transformers(top_p, min_p):
    transformers = pytest.importorskip("transformers")
    logits = 2 * torch.randn(20, VOCAB)
    scores = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, logits / 0.8))
    weights = sampling_weights(logits, 0.8, None, top_p, min_p)
    assert_close(weights / weights.sum(-1, keepdim=True), scores.softmax(-1))


def test_a_seed_draws_what_multinomial_does():
    logits, generator = torch.randn(50, VOCAB), torch.Generator().manual_seed(5)
    chooser = Chooser(Settings(do_sample=True, seed=5), 50, logits.device)
    for _ in range(2):
        assert torch.equal(chooser.choose(logits, None), logits.softmax(-1).multinomial(1, generator=generator)[:, 0])


def test_a_banned_token_stays_banned_at_any_temperature(model):
    found = model.generate(tokens(4, 1), do_sample=True, temperature=1e300, no_repeat_ngram_size=1)
    assert all(len(set(row)) == 21 for row in found.tolist())


@both_decoders
@pytest.mark.parametrize(("prompt", "stride"), [(20, 1), (20, None), (24, 24), (31, 5)])
def test_a_sliding_window_reads_the_last_tokens(prompt, stride, fused):
    model, expected = tiny_gpt(fused).eval(), tokens(2, prompt)
    found = model.generate(expected, max_new_tokens=20, sliding_window=True, window_stride=stride)
    start = 0
    for length in range(prompt, prompt + 20):
        if length - start > 24:
            start = length - (24 - (stride or 6) + 1)
        expected = torch.column_stack([expected, model(expected[:, start:]).logits[:, -1].argmax(-1)])
    assert torch.equal(found, expected)


@both_decoders
def test_a_window_slides_over_padding_and_beams(fused):
    model, ids, mask = tiny_gpt(fused), tokens(2, 22), torch.ones(2, 22)
    mask[1, :9] = 0
    settings = {"max_new_tokens": 14, "sliding_window": True, "window_stride": 1, "num_beams": 2}
    found = model.generate(ids, mask, **settings)
    assert torch.equal(found[1, 9:], model.generate(ids[1:, 9:], **settings)[0])


@pytest.mark.parametrize("settings", [{"do_sample": True, "seed": 1}, {}], ids=["sampled", "greedy"])
def test_a_row_ends_with_the_token_that_completes_a_stop_string(settings, tokenizer):
    model, ids = tiny_gpt(vocab_size=len(tokenizer)), tokens(3, 3)
    free = model.generate(ids, **settings).tolist()
    # Each spans two or more tokens, and the vocabulary has no capitals.
    stops = [tokenizer.decode(free[row][:end])[-7:-1].upper() for row, end in [(0, 9), (1, 14), (2, 12)]]

    def length(row):
        start = max(len(tokenizer.decode(row[:3])) - 5, 0)
        return next(n for n in range(4, 24) if any(stop in tokenizer.decode(row[:n]).upper()[start:] for stop in stops))

    found = model.generate(ids, stop_strings=stops, tokenizer=tokenizer, pad_token_id=-1, **settings)
    lengths = list(map(length, free))
    assert found.tolist() == [row[:n] + [-1] * (max(lengths) - n) for row, n in zip(free, lengths, strict=True)]
    assert len(set(lengths)) > 1
    with pytest.raises(ValueError, match="several rows needs pad_token_id"):
        model.stream(ids, stop_strings=stops, tokenizer=tokenizer)


@pytest.mark.parametrize("stop", ["\n\n", "”", "—", "</s>", " The "])
def test_a_stop_string_is_found_as_the_tokenizer_spells_it(stop):
    tokenizer = gpt1.Tokenizer.train(['the other "cat" - sat </s>\nso'], 200)
    prompt = tokenizer.encode("so")
    stops = StopStrings(Settings(stop_strings=stop, tokenizer=tokenizer), torch.tensor([prompt]))
    assert stops.found(0, tokenizer.encode(f"cat {stop} sat")) and not stops.found(0, tokenizer.encode("other cat"))


def test_the_search_for_a_stop_string_takes_linear_time(tokenizer):
    """One quote stays open throughout, and the stop string is nearly there in every sentence."""
    ids, counted = tokenizer.encode('"' + "the cat lay by the door, and " * 150), mock.Mock(wraps=tokenizer)
    stops = StopStrings(Settings(stop_strings=["he ca t", '"dog'], tokenizer=counted), torch.tensor([ids[:1]]))
    assert not any(stops.found(0, ids[1:end]) for end in range(2, len(ids)))
    assert sum(len(call.args[0]) for call in counted.decode.call_args_list) < 40 * len(ids)


def test_a_stop_string_is_found_where_the_whole_text_first_has_it():
    draw, words = random.Random(0), ['"', '"', "'", "_", "\n", ",", "-", "cats", "walkin", "s", "so", "1", "000"]
    tokenizer = gpt1.Tokenizer.train([" ".join(words)], 145)
    for _ in range(100):
        ids = tokenizer.encode("so " + " ".join(draw.choices(words, k=50)))
        start = draw.randrange(len(text := tokenizer.decode(ids)) // 2, len(text))
        stop = text[start : start + draw.randint(2, 8)]
        windowed, whole = (
            StopStrings(Settings(stop_strings=stop, tokenizer=tokenizer), torch.tensor([ids[:1]])) for _ in "ab"
        )
        whole._spaced_stops = {""}  # every tail matches
        first = [next((n for n in range(2, len(ids)) if each.found(0, ids[1:n])), None) for each in (windowed, whole)]
        assert first[0] == first[1], (stop, text)


def test_a_stop_string_in_the_prompt_ends_nothing(tokenizer):
    model, ids = tiny_gpt(vocab_size=len(tokenizer)), torch.tensor([tokenizer.encode("the dog lay")])
    assert (
        model.generate(ids, max_new_tokens=5, stop_strings="dog lay", tokenizer=tokenizer).shape[1] == ids.shape[1] + 5
    )


def test_a_stop_string_ends_a_beam_as_its_token_would(model):
    class Letters:
        decode = staticmethod(lambda ids: "".join(chr(65 + id_) for id_ in ids))
        encode = staticmethod(lambda text: [ord(letter) - 65 for letter in text])

    ids, beams = tokens(3, 4), {"num_beams": 3, "num_return_sequences": 2, "pad_token_id": -1}
    (end,) = common_tokens(model, ids, 1)
    found = model.generate(ids, stop_strings=chr(65 + end), tokenizer=Letters, **beams)
    assert torch.equal(found, model.generate(ids, eos_token_id=end, **beams)) and (found == -1).any()


def test_end_tokens_may_be_a_tensor_and_streams_end_too(model):
    ids = tokens(2, 4)
    ends = common_tokens(model, ids, 3)
    streamed = torch.column_stack([ids, *model.stream(ids, eos_token_id=torch.tensor(ends))])
    assert torch.equal(streamed, model.generate(ids, eos_token_id=ends)) and streamed.shape[1] < 24


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 1.5, "top_k": 50}, "temperature, top_k are unused without .*do_sample=True"),
        ({"top_p": 0.5}, "top_p is unused"),
        ({"min_p": 0.5, "num_beams": 2}, "min_p is unused"),
        ({"seed": 0}, "seed is unused"),
        ({"length_penalty": 0.0}, "length_penalty is unused without beam search"),
        ({"window_stride": 4}, "window_stride is unused"),
    ],
)
def test_unused_settings_give_a_warning_at_the_callers_line(settings, message, model):
    with pytest.warns(UserWarning, match=message) as caught:
        model.generate(tokens(1, 2), max_new_tokens=1, **settings)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("settings", [{}, {"temperature": 0, "top_k": 0}, {"do_sample": True, "top_k": 5, "seed": 0}])
def test_settings_that_apply_give_none(settings, model):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert model.generate(tokens(1, 2), max_new_tokens=1, **settings).shape == (1, 3)


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_an_unknown_keyword_names_the_method(method, model):
    with pytest.raises(TypeError, match=rf"^{method}\(\) got .* 'max_new_token'; did you mean 'max_new_tokens'"):
        getattr(model, method)(tokens(1, 2), max_new_token=3)


@both_decoders
@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "top_k": 5, "top_p": 0.9}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("position", [0, 6], ids=["from the start", "later"])
def test_nan_logits_are_an_error(position, settings, fused):
    model = tiny_gpt(fused)
    model.transformer.positions_embed.weight.data[position] = torch.nan
    with pytest.raises(ValueError, match="the logits of row 0 hold NaN"):
        model.generate(tokens(2, 3), **settings)


@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"num_beams": 2}], ids=str)
def test_banning_every_token_is_an_error(settings):
    with pytest.raises(ValueError, match="rule out every token"):
        tiny_gpt(vocab_size=5).generate(torch.zeros(1, 1, dtype=torch.long), no_repeat_ngram_size=1, **settings)


@pytest.mark.parametrize("threads", [1, 3, 4])
@pytest.mark.parametrize(("rows", "steps"), [(1, 3), (1, 20), (2, 20), (4, 3), (4, 20)])
def test_each_arrangement_of_a_cpus_matmuls(rows, steps, threads, model, monkeypatch):
    """The vocabulary divides among neither 3 threads nor 4, and the width only among 4."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr("gpt1_kernels.block.decode.cpu._STEPS_TO_TRANSPOSE_FOR_ONE_ROW", 5)
    ids, plain = tokens(rows, 4), copy.deepcopy(model)
    plain.transformer.fused = False
    expected = plain.generate(ids, max_new_tokens=steps)
    monkeypatch.delattr("gpt1.generate.decoders.ModuleDecoder")
    assert torch.equal(model.generate(ids, max_new_tokens=steps), expected)


def hook_on_the_model(model):
    model.register_forward_hook(lambda _, args, out: out._replace(logits=-out.logits))


def hook_on_a_projection(model):
    model.transformer.h[1].mlp.c_proj.register_forward_hook(lambda _, args, out: -out)


def head_with_a_bias(model):
    model.lm_head.bias = torch.nn.Parameter(3 * torch.randn_like(model.lm_head.weight[:, 0]))


def untied_head(model):
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))


def subclass(model):
    class Contrary(gpt1.GPT):
        def forward(self, *args, **kwargs):
            out = super().forward(*args, **kwargs)
            return out._replace(logits=-out.logits)

    model.__class__ = Contrary


def lora(model):
    peft = pytest.importorskip("peft")
    projection = model.transformer.h[0].attn.c_attn
    linear = torch.nn.Linear(*projection.weight.shape).to(projection.weight)
    linear.weight.data, linear.bias.data = projection.weight.data.t().contiguous(), projection.bias.data
    model.transformer.h[0].attn.c_attn = linear
    peft.inject_adapter_in_model(
        peft.LoraConfig(target_modules=["h.0.attn.c_attn"], lora_alpha=64, init_lora_weights=False), model
    )


def fewer_blocks(model):
    del model.transformer.h[1]


@pytest.mark.parametrize(
    "edit", [hook_on_the_model, hook_on_a_projection, head_with_a_bias, untied_head, subclass, lora, fewer_blocks]
)
def test_generate_and_score_honour_an_edit_to_the_model(edit, model):
    ids = expected = tokens(2, 4)
    before = model.generate(ids, max_new_tokens=8)
    edit(model)
    for _ in range(8):
        expected = torch.column_stack([expected, model(expected).logits[:, -1].argmax(-1)])
    assert torch.equal(model.generate(ids, max_new_tokens=8), expected) and not torch.equal(expected, before)
    own = model(expected).logits[:, 3:-1].log_softmax(-1).gather(2, expected[:, 4:, None]).sum((1, 2))
    assert_close(model.score([(row[:4], row[4:]) for row in expected]), own)


class Overriding(gpt1.GPT):
    def generate(self, *args, **kwargs):
        return super().generate(*args, **kwargs)


@pytest.mark.parametrize("method", ["generate", "stream", "score"])
def test_a_tuned_prompt_is_never_left_out(method, model):
    peft, model.__class__ = pytest.importorskip("peft"), Overriding
    wrapper = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    given = [([1], [2])] if method == "score" else tokens(1, 3)
    with pytest.raises(ValueError, match=f"{method} would leave out .* virtual tokens"):
        getattr(wrapper, method)(given)
    with wrapper.disable_adapter():
        assert_close(list(getattr(wrapper, method)(given)), list(getattr(model, method)(given)))


def test_the_tokenizer_reads_what_generate_returns(tokenizer):
    model = tiny_gpt(vocab_size=len(tokenizer))
    ids = model.generate(torch.tensor([tokenizer.encode("the cat")]), max_new_tokens=3)
    assert tokenizer.decode(ids) == tokenizer.decode(ids[0].tolist()) and tokenizer.decode(ids).startswith("the cat")
    with pytest.raises(ValueError, match="decode_batch"):
        tokenizer.decode(ids.expand(2, -1))


@pytest.mark.exhaustive
def test_the_released_weights_give_transformers_tokens():
    name = "openai-community/openai-gpt"
    cached = [huggingface_hub.try_to_load_from_cache(name, file) for file in ("model.safetensors", "tokenizer.json")]
    if not all(isinstance(path, str) for path in cached):
        pytest.skip(f"needs the released weights: hf download {name}")
    stock = pytest.importorskip("transformers").OpenAIGPTLMHeadModel.from_pretrained(name)
    model, tokenizer = gpt1.GPT.from_pretrained(name), gpt1.Tokenizer.from_pretrained(name)
    fused, ids = gpt1.fuse(copy.deepcopy(stock)), torch.tensor([tokenizer.encode("She opened the door and")])
    ends = {"eos_token_id": tokenizer.encode(". !"), "pad_token_id": 0}
    for settings in (
        {"max_new_tokens": 24},
        {"max_length": 20, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 12, "num_beams": 4, "num_return_sequences": 3, **ends},
    ):
        expected = stock.generate(ids, **settings).tolist()
        assert model.generate(ids, **settings).tolist() == fused.generate(ids, **settings).tolist() == expected
