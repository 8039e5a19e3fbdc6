"""transformers' GPT-2 gives the same results fused and unfused."""

import copy
import inspect
import pickle
import re

import huggingface_hub
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpt1
from tests.model.support import (
    VOCAB,
    assert_agrees,
    fused_copy,
    gradients,
    loss_and_gradients,
    padded_batch,
    tiny_gpt2,
    tokens,
    triton_is_exhaustive,
)

transformers = pytest.importorskip("transformers")


def test_the_language_model(backend, device, stacks):
    stock = tiny_gpt2(n_inner=48).to(device)
    assert_agrees(loss_and_gradients(padded_batch(device)), fused_copy(stock), stock)
    assert stacks == [2]


@triton_is_exhaustive
@pytest.mark.parametrize(
    "name", ["GPT2ForSequenceClassification", "GPT2ForTokenClassification", "GPT2DoubleHeadsModel"]
)
def test_the_other_heads(name, backend, device):
    stock, batch = tiny_gpt2(name, classifier_dropout=0.0).to(device), padded_batch(device)
    if name == "GPT2ForSequenceClassification":
        batch["labels"] = torch.tensor([0, 1, 1], device=device)
    elif name == "GPT2ForTokenClassification":
        batch["labels"] = torch.where(batch["labels"] < 0, -100, batch["labels"] % 2)
    else:
        batch = {name: value[None] for name, value in batch.items()}
        stock.multiple_choice_head.requires_grad_(False)
    assert_agrees(loss_and_gradients(batch), fused_copy(stock), stock)


def test_hidden_states_and_a_new_cache(backend, device):
    stock, ids = tiny_gpt2("GPT2Model").to(device).eval(), tokens(1, 6, device=device)

    def measure(model):
        out = model(ids[:, :5], token_type_ids=ids[:, 1:], output_hidden_states=True)
        assert list(out) == ["last_hidden_state", list(out)[1], "hidden_states"]
        later = model(ids[:, 5:], out[1]).last_hidden_state
        return dict(enumerate(out.hidden_states)) | {"later": later} | gradients(model, later.sin().sum())

    assert_agrees(measure, fused_copy(stock), stock)


ARGUMENTS = {
    "positions that jump": lambda: {"position_ids": torch.tensor([[0, 1, 5, 6, 9]])},
    "a count of labels": lambda: {"num_items_in_batch": torch.tensor(40)},
    "shifted labels": lambda: {"shift_labels": tokens(2, 5)},
    "another ignored label": lambda: {"ignore_index": 7},
    "a mask with four axes": lambda: {"attention_mask": torch.ones(2, 1, 5, 5, dtype=torch.bool)},
    "attention both ways": lambda: {"is_causal": False},
}


@pytest.mark.parametrize("case", ARGUMENTS)
def test_arguments(case):
    stock, ids = tiny_gpt2(), tokens(2, 5)
    batch = {"input_ids": ids, "labels": ids} | ARGUMENTS[case]()
    assert_agrees(loss_and_gradients(batch), fused_copy(stock), stock)


def test_outputs_and_the_signature():
    stock, ids = tiny_gpt2(), tokens(2, 5)
    model = fused_copy(stock)
    loss, logits = model(ids, labels=ids, return_dict=False)
    assert logits is None and list(model(ids, labels=ids)) == ["loss", "logits"]
    assert_close(loss, stock(ids, labels=ids).loss)
    assert list(model(ids, labels=ids, use_cache=True)) == list(stock(ids, labels=ids))
    assert_close(model(inputs_embeds=stock.transformer.wte(ids), logits_to_keep=2).logits, stock(ids).logits[:, -2:])
    assert list(model.eval()(ids, labels=ids)) == list(stock.eval()(ids, labels=ids))
    ours, theirs = (list(inspect.signature(each.forward).parameters) for each in (model, stock))
    assert [name for name in ours if name not in ("return_logits", "document_ids")] == theirs
    with pytest.raises(ValueError, match=r"25 tokens.* 24 positions"):
        model(tokens(1, 25))


@pytest.mark.parametrize("own_code", [False, True])
def test_one_row_of_the_mask_serves_the_batch(own_code):
    stock, ids, mask = tiny_gpt2(attn_implementation="eager"), tokens(2, 4), torch.tensor([[1, 1, 0, 1]])
    found = fused_copy(stock)(ids, attention_mask=mask, output_attentions=own_code).logits
    assert_close(found[:, [0, 1, 3]], stock(ids, attention_mask=mask.repeat(2, 1)).logits[:, [0, 1, 3]])


@pytest.mark.parametrize("activation", ["gelu", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu"])
def test_each_activation_is_fused(activation, stacks):
    stock = tiny_gpt2(activation_function=activation)
    assert_agrees(loss_and_gradients(padded_batch()), fused_copy(stock), stock)
    assert stacks == [2]


@pytest.mark.parametrize(
    "option",
    [
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"reorder_and_upcast_attn": True},
        {"add_cross_attention": True},
        {"activation_function": "mish"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_not_fused_is_named_once_and_honoured(option, notices):
    stock, ids = tiny_gpt2(**option).eval(), tokens(2, 5)
    more = {"encoder_hidden_states": torch.randn(2, 3, 32)} if "add_cross_attention" in option else {}
    assert torch.equal(fused_copy(stock)(ids, **more).logits, stock(ids, **more).logits)
    (notice,) = notices()
    assert re.search(f"transformers' own code.*({next(iter(option))}|Mish)", notice)


@pytest.mark.parametrize("fused_first", [False, True])
@pytest.mark.parametrize(("name", "value"), [("is_causal", False), ("scaling", 1.0)])
def test_a_setting_of_the_attention_module_is_honoured(name, value, fused_first):
    stock, ids = tiny_gpt2().eval(), tokens(2, 5)
    before, model = stock(ids).logits, fused_copy(stock) if fused_first else copy.deepcopy(stock)
    for block in (*stock.transformer.h, *model.transformer.h):
        setattr(block.attn, name, value)
    assert not torch.allclose(stock(ids).logits, before)
    assert_close((model if fused_first else gpt1.fuse(model))(ids).logits, stock(ids).logits)


def test_question_answering_reads_the_padding():
    stock, batch = tiny_gpt2("GPT2ForQuestionAnswering"), padded_batch()
    spans = {"start_positions": torch.tensor([1, 2]), "end_positions": torch.tensor([3, 4])}
    batch = {name: batch[name][:2] for name in ("input_ids", "attention_mask")} | spans
    stock.qa_outputs.bias.requires_grad = stock.transformer.ln_f.bias.requires_grad = False  # they move no softmax
    assert_agrees(loss_and_gradients(batch), fused_copy(stock), stock)


@pytest.mark.parametrize(
    "part", ["h.0", "h.0.ln_1", "h.1.ln_1", "h.0.attn.c_proj", "h.0.mlp", "h.0.mlp.dropout", "ln_f"]
)
@triton_is_exhaustive
def test_hooks_see_and_change_what_they_did(part, backend, device):
    stock = tiny_gpt2().to(device)
    model = fused_copy(stock)
    for each in (stock, model):
        each.transformer.get_submodule(part).register_forward_hook(lambda module, args, out: out.sin())
    assert_agrees(loss_and_gradients(padded_batch(device)), model, stock)


def test_a_final_norm_of_its_own(kernels, device):
    stock, ids = tiny_gpt2(n_layer=1).to(device), tokens(1, 3, device=device)
    stock.transformer.ln_f = nn.LayerNorm(32, eps=0.5, device=device)
    assert_agrees(lambda model: {"logits": model(ids).logits}, fused_copy(stock), stock)


def test_collecting_outputs_does_not_turn_the_fusion_off(stacks, notices):
    stock, ids = tiny_gpt2(attn_implementation="eager"), tokens(2, 5)
    expected = stock(ids, output_attentions=True, output_hidden_states=True)
    model = fused_copy(stock)
    for _ in range(2):
        out = model(ids, output_attentions=True, output_hidden_states=True)
        assert_close((out.attentions, out.hidden_states), (expected.attentions, expected.hidden_states))
        model(ids)
    assert stacks == [2, 2] and not notices()


@pytest.mark.parametrize("beams", [1, 3])
def test_generate_keeps_its_cache(beams):
    stock, batch, lengths = tiny_gpt2().eval(), padded_batch(), []
    prompts = {name: batch[name][::2] for name in ("input_ids", "attention_mask")}
    model, settings = fused_copy(stock), {"max_new_tokens": 4, "num_beams": beams}
    model.transformer.wte.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    assert torch.equal(model.generate(**prompts, **settings), stock.generate(**prompts, **settings))
    assert lengths == [8, 1, 1, 1]


@triton_is_exhaustive
@pytest.mark.filterwarnings("ignore:.*is deprecated")  # its new name is not in every supported transformers
def test_gradient_checkpointing(backend, device):
    stock, saved = tiny_gpt2().to(device), []
    model, batch = fused_copy(stock), padded_batch(device)
    for _ in range(2):
        saved.append(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(saved.pop() + x.numel()), lambda _: None):
            model(**batch)
        model.gradient_checkpointing_enable()
    assert saved[1] < saved[0] / 3
    assert_agrees(loss_and_gradients(batch), model, stock)


def test_resize_copy_and_save(tmp_path):
    stock, ids = tiny_gpt2(), torch.tensor([[3, VOCAB + 2, VOCAB, 5]])
    model = fused_copy(stock)
    for name, each in {"stock": stock, "fused": model}.items():
        torch.manual_seed(1)
        each.resize_token_embeddings(VOCAB + 3)
        each.save_pretrained(tmp_path / name)
    fused, plain = ({f.name: f.read_bytes() for f in (tmp_path / each).iterdir()} for each in ("fused", "stock"))
    assert fused == plain
    twin = pickle.loads(pickle.dumps(model))
    assert twin.lm_head.weight is twin.transformer.wte.weight and twin(ids, labels=ids).logits is None
    assert_agrees(loss_and_gradients({"input_ids": ids, "labels": ids}), twin, stock)


@pytest.mark.exhaustive
def test_compiles_as_one_graph(backend, device):
    stock, batch = tiny_gpt2(n_layer=1).to(device), padded_batch(device)
    model = fused_copy(stock)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_agrees(loss_and_gradients(batch), model, stock)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_the_released_weights_on_real_text(name, kernels, device, pytestconfig):
    """In bf16, against float64: twice transformers' error over all gradients, and three times for any one."""
    if not isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"needs the released weights: hf download {name} config.json model.safetensors tokenizer.json")
    stock = transformers.GPT2LMHeadModel.from_pretrained(name).to(device)
    text = (pytestconfig.rootpath / "LICENSE").read_text(encoding="utf-8")
    ids = torch.tensor([gpt1.Tokenizer.from_pretrained(name).encode(text)[:64]], device=device)

    def measure(model, **options):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False, **options).loss
        found = {"loss": loss.detach()} | gradients(model, loss)
        model.zero_grad()
        return found

    exact = measure(copy.deepcopy(stock).double())
    theirs = {key: float((value - exact[key]).norm()) for key, value in measure(stock).items()}
    ours = {
        key: float((value - exact[key]).norm()) for key, value in measure(gpt1.fuse(stock), return_logits=False).items()
    }
    assert ours.pop("loss") <= 2 * theirs.pop("loss") + torch.finfo(torch.bfloat16).eps * exact["loss"]
    assert torch.tensor(list(ours.values())).norm() <= 2 * torch.tensor(list(theirs.values())).norm()
    assert not [key for key in ours if not ours[key] <= 3 * theirs[key]]


def test_the_double_heads_loss_stays_within_documents():
    model, ids = fused_copy(tiny_gpt2("GPT2DoubleHeadsModel")), tokens(1, 8)
    packed = model(ids, labels=ids, document_ids=torch.arange(8)[None] // 4).loss
    assert_close(packed, model(ids.view(2, 4), labels=ids.view(2, 4)).loss)


def test_checkpointing_of_some_blocks_is_left_to_transformers(notices):
    stock, calls = tiny_gpt2(), []
    model = fused_copy(stock)
    model.activation_checkpointing_enable(every_n_layers=2)
    for layer, block in enumerate(model.transformer.h):
        block.ln_1.register_forward_pre_hook(lambda *_, layer=layer: calls.append(layer))
    assert_agrees(loss_and_gradients(padded_batch()), model, stock)
    assert calls == [0, 1, 0] and "leaves some blocks out" in notices()[0]


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["fuse, cuda", "cuda, fuse", "a download, fuse"])
def test_no_kernel_from_the_hub_takes_the_fusion_off(order, kernels, stacks, notices, tmp_path, monkeypatch):
    hub_kernels = pytest.importorskip("kernels")
    tiny_gpt2(n_layer=1).save_pretrained(tmp_path)
    model, ids, downloads = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tokens(1, 4).cuda(), []

    class NewGELU(nn.Module):
        def forward(self, input):
            return nn.functional.gelu(input, approximate="tanh")

    NewGELU.forward.__qualname__ = "NewGELU.forward"
    monkeypatch.setattr(hub_kernels.LayerRepository, "load", lambda _: downloads.append(1) or NewGELU)
    if order == "a download, fuse":
        assert "forward" in vars(model.cuda().train().transformer.h[0].mlp.act)
        downloads.clear()
    model = gpt1.fuse(model).cuda() if order == "fuse, cuda" else gpt1.fuse(model.cuda())
    for training in (True, False, True):
        with torch.autocast("cuda", torch.float16):
            model.train(training)(ids, labels=ids)
    assert stacks == [1, 1, 1] and not downloads and not [each for each in notices() if "own code" in each]


def test_a_users_own_forward_outlasts_fuse(tmp_path):
    tiny_gpt2(n_layer=1).save_pretrained(tmp_path)
    (model, stock), ids = (transformers.GPT2LMHeadModel.from_pretrained(tmp_path) for _ in "12"), tokens(1, 4)
    for each in (model, stock):
        each.transformer.h[0].mlp.act.forward = torch.sin
    assert_close(gpt1.fuse(model).train()(ids).logits, stock(ids).logits)


def test_the_cache_of_a_model_with_a_block_taken_out():
    stock, ids = tiny_gpt2(n_layer=3).eval(), tokens(1, 6)
    del stock.transformer.h[1]
    assert_agrees(lambda model: {"logits": model(ids[:, 5:], model(ids[:, :5])[1]).logits}, fused_copy(stock), stock)
