"""Unusual autograd and edited modules give transformers' result or an error, and a fusion that is off says why."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close

import gpt1
from tests.kernels.support import attention_kernels
from tests.model.support import (
    NO_DROPOUT,
    SIZES,
    VOCAB,
    assert_agrees,
    fused_copy,
    gpt_like,
    loss_and_gradients,
    scramble,
    tiny_gpt,
    tiny_stock,
    tokens,
)

both = pytest.mark.parametrize("ours", [fused_copy, gpt_like], ids=["fuse", "GPT"])


def gradient_penalty(model, ids):
    parameters = dict(model.named_parameters())
    first = torch.autograd.grad(model(ids, labels=ids).loss, list(parameters.values()), create_graph=True)
    second = torch.autograd.grad(sum(each.square().sum() for each in first), list(parameters.values()))
    return dict(zip(parameters, second, strict=True))


@both
def test_a_second_derivative_is_refused_with_the_way_out(ours, backend, device):
    with pytest.raises(RuntimeError, match="fused=False"):
        gradient_penalty(ours(tiny_stock(n_layer=1).to(device)), tokens(1, 4, device=device))


def test_the_kernels_refuse_a_second_derivative_without_the_loss_too(kernels, device):
    model = tiny_gpt(n_layer=1).to(device)
    with pytest.raises(RuntimeError, match="fused=False"):
        torch.autograd.grad(model(tokens(1, 4, device=device)).logits.sum(), model.parameters(), create_graph=True)


def test_the_references_have_a_second_derivative():
    stock, ids = tiny_stock(), tokens(2, 5)
    assert_agrees(lambda model: gradient_penalty(model, ids), gpt_like(stock, fused=False), stock)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients():
    stock, ids = tiny_stock(), tokens(3, 5)

    def measure(model):
        def loss(parameters, row):
            return functional_call(model, parameters, (row[None],), {"labels": row[None]}).loss

        return vmap(grad(loss), (None, 0))(dict(model.named_parameters()), ids)

    stock.config.pad_token_id = None  # or transformers would read the ids to look for it
    assert_agrees(measure, gpt_like(stock, fused=False), stock)
    with pytest.raises(RuntimeError, match="fused=False"):
        measure(gpt_like(stock))


@both
def test_a_norm_with_no_bias(ours, backend, device):
    stock, ids = tiny_stock(n_layer=1).to(device), tokens(1, 5, device=device)
    model, norm = ours(stock), scramble(nn.LayerNorm(SIZES["n_embd"], bias=False, device=device))
    model.transformer.h[0].ln_1, stock.transformer.h[0].ln_1 = norm, copy.deepcopy(norm)
    assert_agrees(loss_and_gradients({"input_ids": ids, "labels": ids}), model, stock)


@both
def test_padding_rows_get_no_gradient_from_a_look_up(ours, backend, device):
    stock, ids = tiny_stock(n_layer=1).to(device), tokens(1, 5, device=device)
    model = ours(stock)
    for each in (model, stock):
        each.transformer.tokens_embed.padding_idx, each.transformer.positions_embed.padding_idx = int(ids[0, 1]), 2
    assert_agrees(loss_and_gradients({"input_ids": ids, "token_type_ids": ids.flip(1), "labels": ids}), model, stock)
    assert not model.transformer.positions_embed.weight.grad[2].any()


@both
def test_a_global_hook_fires_for_every_module(ours, backend, device):
    model, ids, called = ours(tiny_stock(n_layer=1).to(device)), tokens(1, 4, device=device), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        model(ids, labels=ids)
    assert [name for name, module in model.named_modules() if module not in called] == ["transformer.h"]


@pytest.mark.parametrize("part", ["drop", "h.0.attn.attn_dropout", "h.0.attn.resid_dropout", "h.0.mlp.dropout"])
def test_a_hook_on_a_dropout_module_fires(part):
    stock, ids = tiny_stock(), tokens(2, 5)
    model = gpt_like(stock)
    for each in (stock, model):
        each.transformer.get_submodule(part).register_forward_hook(lambda module, args, out: out.sin())
    assert_agrees(lambda each: {"logits": each(ids).logits}, model, stock)


@both
@pytest.mark.parametrize("training", [True, False])
def test_labels_as_token_files_hold_them_are_refused_by_dtype(ours, training):
    model, ids = ours(tiny_stock()).train(training), tokens(2, 5)
    with pytest.raises(TypeError, match=r"labels has dtype torch\.uint16"):
        model(ids, labels=ids.to(torch.uint16))


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_from_the_meta_device_keeps_its_tie(assign):
    source, ids = tiny_gpt(), tokens(2, 5)
    with torch.device("meta"):
        model = gpt1.GPT(gpt1.Config(**SIZES, **NO_DROPOUT))
    (model if assign else model.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    assert model.lm_head.weight is model.transformer.tokens_embed.weight
    assert torch.equal(model(ids).logits, source(ids).logits)


def test_resizing_keeps_an_untied_heads_rows():
    model, ids = tiny_gpt(), tokens(2, 5)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    before = model(ids).logits
    model.resize_token_embeddings(VOCAB + 3)
    after = model(ids).logits
    assert after.shape[-1] == VOCAB + 3 and not model.is_tied()
    assert_close(after[..., :VOCAB], before)


def hook(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda *_: None)


EDITS = {
    "the blocks are called as modules: a block has a hook": hook("transformer.h.0"),
    "the blocks are called as modules: c_fc has a hook": hook("transformer.h.0.mlp.c_fc"),
    "the embedding runs as separate ops: tokens_embed has a hook": hook("transformer.tokens_embed"),
    "the loss builds all the logits: the head has a hook": hook("lm_head"),
    "the blocks are called as modules: ln_2 is a torch.nn.modules.linear.Identity": lambda model: setattr(
        model.transformer.h[0], "ln_2", nn.Identity()
    ),
    None: lambda model: None,
}


@pytest.mark.parametrize("notice", EDITS)
def test_a_fusion_that_is_off_says_why_once(notice, notices, kernels, device):
    model, ids = tiny_gpt(n_layer=1, n_head=1).to(device), tokens(1, 2, device=device)
    EDITS[notice](model)
    with torch.no_grad():
        for _ in range(2):
            model(ids, labels=ids)
    assert notices() == ([] if notice is None else [f"gpt1: {notice}"])


@attention_kernels
def test_a_dtype_that_turns_fusion_off_says_so_once(notices, kernels, device, monkeypatch):
    monkeypatch.setenv("GPT1_BACKEND", "auto")
    tiny_gpt().to(device, torch.float64)(tokens(1, 2, device=device))
    assert sum("the blocks run as separate ops: the dtype is torch.float64" in each for each in notices()) == 1
