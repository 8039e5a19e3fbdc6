"""PEFT's adapters give PEFT's own result, inside the fused block where they are ordinary ones."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpt1
from gpt1.model import fusion
from tests.model.support import (
    assert_agrees,
    fused_copy,
    gpt_like,
    gradients,
    loss_and_gradients,
    padded_batch,
    scramble,
    tiny_gpt,
    tiny_gpt2,
    tiny_stock,
    tokens,
)

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:fan_in_fan_out")

ALL_FOUR = ["c_attn", "c_proj", "c_fc"]
MODELS = {"fuse": (tiny_stock, fused_copy), "GPT": (tiny_stock, gpt_like), "GPT-2": (tiny_gpt2, fused_copy)}


def lora(**settings):
    defaults = {"r": 2, "lora_alpha": 3, "target_modules": ALL_FOUR, "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**defaults | settings)


def adapt(model, **settings):
    torch.manual_seed(1)
    return scramble(peft.get_peft_model(model, lora(**settings)))


def logits_of(ids):
    return lambda model: {"logits": model(ids).logits}


@pytest.mark.parametrize("kind", MODELS)
def test_all_four_projections(kind, backend, device, stacks, notices):
    build, ours = MODELS[kind]
    stock = build(n_layer=1).to(device)
    batch = {name: value[1:] for name, value in padded_batch(device).items()}
    assert_agrees(loss_and_gradients(batch), adapt(ours(stock)), adapt(stock))
    assert stacks == [1] and not notices()


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("kind", MODELS)
def test_with_activation_checkpointing(kind):
    build, ours = MODELS[kind]
    stock = build()
    model = ours(stock)
    model.gradient_checkpointing_enable()
    assert_agrees(loss_and_gradients(padded_batch()), adapt(model), adapt(stock))


def test_adapters_first_and_on_the_head_too(backend, device):
    stock = adapt(tiny_stock(n_layer=1).to(device), target_modules=["c_fc", "lm_head"], bias="all", use_rslora=True)
    ids = tokens(1, 5, device=device)
    assert_agrees(loss_and_gradients({"input_ids": ids, "labels": ids}), fused_copy(stock), stock)


@pytest.mark.parametrize("cast", [False, True], ids=["autocast", "cast"])
def test_in_bf16(cast, kernels, device, stacks):
    """PEFT keeps adapters in fp32 on a 16-bit model. Over all their gradients the error is at most twice PEFT's own."""
    stock, ids = tiny_gpt2(n_layer=1).to(device, torch.bfloat16 if cast else None), tokens(1, 12, device=device)
    stock = adapt(stock)

    def measure(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=not cast):
            loss = model(input_ids=ids, labels=ids).loss
        return torch.cat([grad.flatten() for grad in gradients(model, loss).values()])

    ours, exact, theirs = map(measure, (fused_copy(stock), copy.deepcopy(stock).double(), stock))
    assert stacks == [1] and ours.dtype == torch.float32 and (ours - exact).norm() <= 2 * (theirs - exact).norm()


def second_adapter(model, active):
    torch.manual_seed(2)
    model.add_adapter("second", lora(r=3, target_modules=["c_attn"]))
    scramble(model).base_model.set_adapter(active)


def merged_then_disabled(model):
    model.merge_adapter()
    model.base_model.disable_adapter_layers()


def hooked(model):
    model.transformer.h[0].mlp.c_fc.lora_A["default"].register_forward_hook(lambda module, args, out: out.sin())


# The config's settings, what is then done to the model, and why the block is called as modules, if it is.
STATES = {
    "merged": ({}, lambda model: model.merge_adapter(), None),
    "disabled": ({}, lambda model: model.base_model.disable_adapter_layers(), None),
    "another is active": ({}, lambda model: second_adapter(model, "second"), None),
    "merged, then disabled": ({}, merged_then_disabled, "c_attn has an adapter to unmerge"),
    "two are active": ({}, lambda model: second_adapter(model, ["default", "second"]), "several active adapters"),
    "hooked": ({}, hooked, "c_fc has an adapter with a hook"),
    "DoRA": ({"use_dora": True}, lambda model: None, "c_attn has a DoraLinearVariant"),
    "with a bias": ({"lora_bias": True}, lambda model: None, "c_attn has an adapter with a bias"),
}


@pytest.mark.parametrize("state", STATES)
def test_other_states_give_pefts_result(state, kernels, device, stacks, notices):
    settings, change, cause = STATES[state]
    stock, ids = tiny_stock(n_layer=1, n_head=1).to(device), tokens(1, 3, device=device)
    models = [adapt(each, **settings) for each in (fused_copy(stock), stock)]
    for model in models:
        change(model)
    with torch.no_grad():
        assert_agrees(logits_of(ids), *models)
    assert (stacks, notices()) == ([1], []) if cause is None else cause in notices()[0]


def test_the_adapters_dropout_follows_the_mode():
    model = adapt(tiny_gpt(), lora_dropout=0.25)
    for training, rate in ((True, 0.25), (False, 0.0)):
        params, _ = fusion.read_gpt_block(model.train(training).transformer.h[0], afn="gelu")
        assert {each.lora[2:] for each in (params.qkv, params.attn_proj, params.fc, params.mlp_proj)} == {(1.5, rate)}


def test_gpt_merges_saves_loads_and_generates(tmp_path):
    base, ids = tiny_gpt().eval(), tokens(2, 5)
    model = peft.get_peft_model(copy.deepcopy(base), lora(init_lora_weights=False)).eval()
    expected, continued = model(ids).logits, model.generate(input_ids=ids, max_new_tokens=4)
    assert not torch.allclose(expected, base(ids).logits)
    model.save_pretrained(tmp_path / "adapter")
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(ids).logits, expected)
    copy.deepcopy(model).merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = gpt1.GPT.from_pretrained(tmp_path / "merged")
    assert_agrees(logits_of(ids), merged, model)
    assert torch.equal(merged.generate(ids, max_new_tokens=4), continued)
    assert "Projection(in_features=32, out_features=96, bias=True)" in repr(merged)


def test_a_projection_replaced_by_a_linear_layer(kernels, device):
    stock, ids = tiny_stock(n_layer=1, n_head=1).to(device), tokens(1, 3, device=device)
    stock.transformer.h[0].attn.c_proj = nn.Linear(32, 32, bias=False, device=device)
    assert_agrees(logits_of(ids), fused_copy(stock), stock)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", MODELS)
def test_compiles_as_one_graph(kind, kernels, device):
    build, ours = MODELS[kind]
    stock = build(n_layer=1).to(device)
    model = adapt(ours(stock))
    model.get_base_model().compile(fullgraph=True, backend="aot_eager")
    batch = padded_batch(device)
    assert_agrees(lambda each: loss_and_gradients(batch)(each.get_base_model()), model, adapt(stock))


@pytest.mark.parametrize("hooked_part", [None, "h.0.ln_1"], ids=["as one op", "as modules"])
@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("kind", MODELS)
def test_checkpointing_names_an_adapter_that_changed_before_backward(kind, hooked_part):
    build, ours = MODELS[kind]
    model, ids = ours(build()), tokens(2, 5)
    model.gradient_checkpointing_enable()
    if hooked_part:
        model.transformer.get_submodule(hooked_part).register_forward_hook(lambda *_: None)
    model = adapt(model)
    model.add_adapter("second", lora())
    loss = model(input_ids=ids, labels=ids).loss
    with model.disable_adapter():  # as for a reference model's scores: it is back before backward
        model(input_ids=ids)
    loss.backward()
    loss = model(input_ids=ids, labels=ids).loss
    model.set_adapter("second")
    with pytest.raises(RuntimeError, match=r"forward with adapter \['default'\].* again with adapter \['second'\]"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize("kind", MODELS)
def test_checkpointing_with_activated_lora_is_right_or_names_the_adapter(kind):
    build, ours = MODELS[kind]
    stock, ids = build(), torch.tensor([[5, 6, 7, 8, 9]])
    model = ours(stock)
    model.gradient_checkpointing_enable()
    model, stock = (adapt(each, alora_invocation_tokens=[7]) for each in (model, stock))
    measure = loss_and_gradients({"input_ids": ids, "labels": ids})
    if kind == "GPT-2":  # PEFT keeps its hooks on for transformers' own checkpointed layers
        assert_agrees(measure, model, stock)
    else:
        with pytest.raises(RuntimeError, match=r"adapter \['default'\].*activated LoRA"):
            measure(model)


@pytest.mark.parametrize(
    "settings",
    [{"trainable_token_indices": [3, 4]}, {"modules_to_save": ["tokens_embed"], "ensure_weight_tying": True}],
    ids=["trainable tokens", "tying"],
)
def test_peft_sees_that_the_head_is_tied(settings):
    stock, ids = tiny_stock(), torch.tensor([[3, 4, 5, 6]])
    model, stock = adapt(gpt_like(stock), **settings), adapt(stock, **settings)
    assert_agrees(loss_and_gradients({"input_ids": ids, "labels": ids}), model, stock)
    before = model(ids).logits
    assert_close(model.merge_and_unload()(ids).logits, before)


def test_peft_changes_no_class_and_no_pickle():
    model = tiny_gpt()
    merged = adapt(model).merge_and_unload()
    assert gpt1.model.Projection.__bases__ == (nn.Module,)
    assert b"gpt1.hf.convert" not in (stored := pickle.dumps(merged)) and b"transformers." not in stored


def test_an_adapter_of_a_converted_model_finds_its_base(tmp_path):
    tiny_gpt().save_pretrained(tmp_path / "base")
    base, ids = gpt1.GPT.from_pretrained(tmp_path / "base").to_transformers(), tokens(2, 5)
    model = peft.get_peft_model(base, lora(init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    assert_close(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")(ids).logits, model(ids).logits)
