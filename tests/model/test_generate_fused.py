"""transformers' `generate` on a fused GPT-1, which has a cache, against its own class, which has none."""

import copy

import pytest
import torch
from torch.testing import assert_close

import gpt1
from tests.model.support import fused_copy, padded_batch, tiny_stock, tokens

transformers = pytest.importorskip("transformers")


@pytest.fixture
def stock():
    return tiny_stock().eval()


def watch(model):
    """A list that gains the number of tokens in each forward pass."""
    widths = []
    dropout = next(module for name, module in model.named_modules() if name.endswith("transformer.drop"))
    dropout.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    return widths


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "top_k": 9, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2, "no_repeat_ngram_size": 2},
        {"token_type_ids": torch.arange(24).view(3, 8)},
    ],
    ids=lambda settings: " ".join(settings) or "greedy",
)
@pytest.mark.parametrize("padded", [False, True])
def test_the_same_tokens_from_one_token_a_step(padded, settings, stock):
    batch, fused = padded_batch(), fused_copy(stock)
    ids, mask = (batch["input_ids"], batch["attention_mask"]) if padded else (tokens(3, 8), None)
    settings = settings | {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    widths, results = watch(fused), []
    for model in (fused, stock):
        torch.manual_seed(1)
        results.append(model.generate(ids, attention_mask=mask, **settings))
    assert torch.equal(results[0].sequences, results[1].sequences) and widths == [8] + [1] * 11
    assert_close(results[0].logits, results[1].logits)


def test_on_the_kernels(kernels, device):
    stock, ids = tiny_stock(n_layer=1).to(device).eval(), tokens(1, 4, device=device)
    assert torch.equal(fused_copy(stock).generate(ids, max_new_tokens=3), stock.generate(ids, max_new_tokens=3))


@pytest.mark.parametrize("settings", [{"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 3}], ids=str)
def test_drafts_and_prompts_in_chunks_change_no_token(settings, stock):
    ids, fused = tokens(1, 4).repeat(1, 2), fused_copy(stock)
    widths = watch(fused)
    assert torch.equal(fused.generate(ids, max_new_tokens=12, **settings), stock.generate(ids, max_new_tokens=12))
    assert {2, 3, 4} & set(widths)


@pytest.mark.parametrize("name", ["use_cache", "output_attentions", "output_hidden_states", "hook", "training"])
def test_what_a_cache_would_change_runs_without_one(name, stock):
    fused, ids = fused_copy(stock), tokens(2, 4)
    settings = {} if name in ("hook", "training") else {name: name != "use_cache"}
    for model in (fused, stock):
        model.train(name == "training")
        if name == "hook":
            model.transformer.h[1].attn.register_forward_hook(lambda _, args, out: [-out[0]])
    widths = watch(fused)
    assert torch.equal(*(model.generate(ids, max_new_tokens=3, **settings) for model in (fused, stock)))
    assert widths == [4, 5, 6]


def test_under_lora(stock):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    stock, ids = peft.get_peft_model(stock, config).eval(), tokens(2, 4)
    fused = gpt1.fuse(copy.deepcopy(stock))
    widths = watch(fused)
    assert torch.equal(*(model.generate(input_ids=ids, max_new_tokens=9) for model in (fused, stock)))
    assert widths == [4] + [1] * 8


def test_a_pipeline_gets_the_cache(tmp_path):
    ours = gpt1.Tokenizer.train(["the cat sat on the mat"] * 3, 200)
    ours.save_pretrained(tmp_path)
    tokenizer, stock = transformers.AutoTokenizer.from_pretrained(tmp_path), tiny_stock(vocab_size=len(ours)).eval()
    fused = fused_copy(stock)
    widths = watch(fused)
    pipelines = [transformers.pipeline("text-generation", model, tokenizer=tokenizer) for model in (fused, stock)]
    found, expected = (pipeline("the cat", max_new_tokens=6, do_sample=False) for pipeline in pipelines)
    assert found == expected and widths == [2] + [1] * 5
