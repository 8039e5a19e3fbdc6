import copy
import inspect
import json
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpt1
from tests.model.support import (
    CLASSES,
    VOCAB,
    assert_agrees,
    fused_copy,
    gradients,
    loss_and_gradients,
    padded_batch,
    scramble,
    tiny_gpt,
    tiny_stock,
    tokens,
)

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("name", CLASSES)
def test_changes_that_one_instance_and_keeps_its_parameters(name):
    model, other = tiny_stock(name), tiny_stock(name)
    before = model.state_dict(keep_vars=True)
    assert gpt1.fuse(gpt1.fuse(model)) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert type(model).__name__ == name and type(model) is not type(other) and isinstance(model, type(other))
    assert not any(type(module).__module__.startswith("gpt1") for module in other.modules())
    ours, theirs = (list(inspect.signature(each.forward).parameters) for each in (model, other))
    assert [argument for argument in ours if argument not in ("return_logits", "document_ids")] == theirs


@pytest.mark.parametrize("name", CLASSES)
def test_runs_on_the_fused_ops(name, stacks):
    gpt1.fuse(nn.Sequential(tiny_stock(name)))(tokens(2, 5))
    assert stacks == [2]


@pytest.mark.parametrize("model", [nn.Linear(2, 2), "openai-gpt"])
def test_refuses_other_models(model):
    with pytest.raises(
        TypeError,
        match=f"OpenAIGPTModel.*GPT2Model.*XLMRobertaModel.*DistilBertModel.*; {type(model).__name__} holds none",
    ):
        gpt1.fuse(model)


def test_a_refused_subclass_is_left_as_it_was():
    model = type("Custom", (transformers.OpenAIGPTModel,), {})(tiny_stock().config)
    before = list(map(type, model.modules()))
    with pytest.raises(TypeError, match="not a subclass of it; Custom holds none"):
        gpt1.fuse(model)
    assert list(map(type, model.modules())) == before


@pytest.mark.parametrize("name", CLASSES[1:3])
def test_training_builds_no_logits_unless_asked(name):
    stock, ids = tiny_stock(name), tokens(2, 5)
    model, expected = fused_copy(stock), stock(ids, labels=ids, output_hidden_states=True)
    out = model(ids, labels=ids, output_hidden_states=True)
    assert out.logits is None and out[1] is None and list(out) == list(expected)
    as_tuple = model(ids, labels=ids, output_hidden_states=True, return_dict=False)
    assert type(as_tuple) is tuple and as_tuple[1] is None and len(as_tuple) == len(expected)
    assert_close(model(ids, labels=ids, return_logits=True).logits, expected.logits)
    assert_close(model(ids).logits, expected.logits)
    assert_close(model.eval()(ids, labels=ids).logits, expected.logits)
    assert_close(gpt1.fuse(model, return_logits=True).train()(ids, labels=ids).logits, expected.logits)
    assert_close(gpt1.fuse(model)(ids, labels=ids).logits, expected.logits)


@pytest.mark.parametrize("name", CLASSES)
def test_a_keyword_that_nothing_uses_is_named(name):
    model, ids = fused_copy(tiny_stock(name)), tokens(2, 5)
    with pytest.warns(UserWarning, match="nor the fused one uses document_id$"):
        model(ids, document_id=ids)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(ids, use_cache=False, num_items_in_batch=3, return_dict=True, head_mask=None)


def test_one_row_of_the_mask_serves_the_batch(backend, device):
    stock, ids = tiny_stock(n_layer=1).to(device), tokens(2, 5, device=device)
    batch = {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 0, 1, 1]], device=device), "labels": ids}
    assert_agrees(loss_and_gradients(batch), fused_copy(stock), stock)


def test_keeps_other_losses():
    stock, ids = tiny_stock(), tokens(2, 5)
    for more in ({"shift_labels": tokens(2, 5)}, {"ignore_index": int(ids[0, 2])}):
        assert_agrees(loss_and_gradients({"input_ids": ids, "labels": ids} | more), fused_copy(stock), stock)
    stock.loss_function = lambda logits, **_: logits.square().mean()
    assert_agrees(loss_and_gradients({"input_ids": ids, "labels": ids}), fused_copy(stock), stock)


@pytest.mark.parametrize("return_logits", [None, False])
def test_shift_labels_need_no_labels(return_logits):
    stock, ids, shifted = tiny_stock(), tokens(2, 5), tokens(2, 5)
    out = fused_copy(stock)(ids, shift_labels=shifted, return_logits=return_logits)
    assert_close(out.loss, stock(ids, labels=ids, shift_labels=shifted).loss)
    assert (out.logits is None) == (return_logits is False)


def test_an_untied_head():
    stock = tiny_stock(tie_word_embeddings=False)
    assert_agrees(loss_and_gradients(padded_batch()), fused_copy(stock), stock)


@pytest.mark.parametrize("part", ["", "attn", "attn.c_attn", "attn.resid_dropout", "ln_1", "mlp", "mlp.dropout"])
def test_hooks_see_and_change_what_they_did(part, backend, device):
    stock, ids = tiny_stock(n_layer=1).to(device), tokens(2, 5, device=device)
    models = [stock, fused_copy(stock)]
    for model in models:
        model.transformer.h[0].get_submodule(part).register_forward_hook(
            lambda module, args, out: [out[0].sin()] if part in ("", "attn") else out.sin()
        )
    assert_agrees(lambda model: {"logits": model(ids).logits}, models[1], stock)


def test_a_replaced_part_is_kept_and_reported_once(notices):
    stock = tiny_stock()
    stock.transformer.h[1].mlp.act = nn.Tanh()
    assert_agrees(loss_and_gradients(padded_batch()), fused_copy(stock), stock)
    assert [notice for notice in notices() if "own code" in notice] == [
        "gpt1: the blocks run on transformers' own code: act is a torch.nn.modules.activation.Tanh"
    ]


@pytest.mark.parametrize(
    "edit", [lambda attn: attn.bias.fill_(1), lambda attn: setattr(attn, "scale", False)], ids=["mask", "scale"]
)
def test_a_setting_of_the_attention_module_is_honoured(edit):
    stock = tiny_stock()
    edit(stock.transformer.h[1].attn)
    assert_agrees(loss_and_gradients(padded_batch()), fused_copy(stock), stock)


def test_a_causal_mask_that_is_changed_later_needs_fuse_again():
    stock, ids = tiny_stock(), tokens(2, 5)
    model = fused_copy(stock)
    for each in (stock, model):
        each.transformer.h[1].attn.bias.fill_(1)
    with pytest.raises(ValueError, match=r"call gpt1\.fuse again"):
        model(ids)
    assert_close(gpt1.fuse(model)(ids).logits, stock(ids).logits)


def test_resize_token_embeddings():
    stock = tiny_stock()
    model, ids = fused_copy(stock), torch.tensor([[3, VOCAB + 2, VOCAB, 5]])
    for each in (stock, model):
        torch.manual_seed(1)
        each.resize_token_embeddings(VOCAB + 3)
    assert_agrees(loss_and_gradients({"input_ids": ids, "labels": ids}), model, stock)


@pytest.mark.filterwarnings("ignore:.*is deprecated")  # its new name is not in every supported transformers
def test_gradient_checkpointing():
    stock, calls = tiny_stock(), []
    model = fused_copy(stock)
    model.gradient_checkpointing_enable()
    model.transformer.h[0].register_forward_pre_hook(lambda *_: calls.append(1))
    assert_agrees(loss_and_gradients(padded_batch()), model, stock)
    assert len(calls) == 2


@pytest.mark.filterwarnings("error:neither transformers")
def test_beam_search():
    stock, ids = tiny_stock().eval(), tokens(2, 4)
    settings = {"max_new_tokens": 5, "num_beams": 3}
    assert torch.equal(fused_copy(stock).generate(ids, **settings), stock.generate(ids, **settings))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("make", [lambda: gpt1.fuse(tiny_stock()), tiny_gpt])
def test_a_copy_uses_its_own_weights(make, clone):
    model, ids = make(), tokens(2, 5)
    expected, twin = model(ids, labels=ids).loss, clone(model)
    scramble(model)
    out = twin(ids, labels=ids)
    assert out.logits is None and out.loss == expected != model(ids, labels=ids).loss
    assert twin.lm_head.weight is twin.transformer.tokens_embed.weight


@pytest.mark.parametrize("name", CLASSES)
def test_saves_the_same_files(name, tmp_path):
    stock = tiny_stock(name)
    fused_copy(stock).save_pretrained(tmp_path / "fused")
    stock.save_pretrained(tmp_path / "stock")
    fused, plain = ({f.name: f.read_bytes() for f in (tmp_path / each).iterdir()} for each in ("fused", "stock"))
    assert fused == plain
    assert json.loads(fused["config.json"])["architectures"] == [name]


@pytest.mark.exhaustive
def test_compiles_as_one_graph():
    stock, batch = tiny_stock(n_layer=1), padded_batch()
    model = fused_copy(stock)
    model.compile(fullgraph=True, backend="eager")
    assert_agrees(loss_and_gradients(batch), model, stock)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_data_parallel(kernels):
    stock, ids = tiny_stock().cuda(), tokens(4, 8, device="cuda")

    def measure(model):
        loss = nn.DataParallel(model, [0, 1])(ids, labels=ids).loss.mean()
        return {"loss": loss} | gradients(model, loss)

    assert_agrees(measure, fused_copy(stock), stock)


def test_left_padding_changes_the_loss_only_by_the_first_real_token():
    stock, batch = tiny_stock(), padded_batch()
    pads_only = batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}
    assert_close(fused_copy(stock)(**batch).loss, stock(**batch).loss)
    assert not torch.isclose(fused_copy(stock)(**pads_only).loss, stock(**pads_only).loss)
