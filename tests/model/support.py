"""Tiny models and batches, and the rule by which two results agree."""

import copy

import pytest
import torch

import gpt1

VOCAB, PAD = 61, 0
SIZES = {"vocab_size": VOCAB, "n_positions": 24, "n_embd": 32, "n_layer": 2, "n_head": 2}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
CLASSES = ["OpenAIGPTModel", "OpenAIGPTLMHeadModel", "OpenAIGPTDoubleHeadsModel", "OpenAIGPTForSequenceClassification"]
# For a test that takes `backend`, and is too slow in the interpreter for every run.
triton_is_exhaustive = pytest.mark.parametrize(
    "backend", ["torch", pytest.param("triton", marks=pytest.mark.exhaustive)], indirect=True
)


def scramble(model):
    """Fresh biases are 0, gains 1 and attention flat, which would hide a mix-up among them."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
            if name.endswith("ln_2.weight"):  # with positive gains, the tied head makes greedy repeat one token
                parameter[::2] *= -1
    return model


def tiny_gpt(fused=True, **settings):
    return scramble(gpt1.GPT(gpt1.Config(**SIZES | NO_DROPOUT | settings), fused=fused))


def tiny_stock(name="OpenAIGPTLMHeadModel", **settings):
    transformers = pytest.importorskip("transformers")
    settings = SIZES | NO_DROPOUT | {"summary_first_dropout": 0.0, "pad_token_id": PAD} | settings
    return scramble(getattr(transformers, name)(transformers.OpenAIGPTConfig(**settings)))


def tiny_gpt2(name="GPT2LMHeadModel", **settings):
    transformers = pytest.importorskip("transformers")
    special = {"pad_token_id": PAD, "bos_token_id": None, "eos_token_id": None, "summary_first_dropout": 0.0}
    return scramble(getattr(transformers, name)(transformers.GPT2Config(**SIZES | NO_DROPOUT | special | settings)))


def gpt_like(stock, fused=True):
    model = tiny_gpt(fused, afn=stock.config.afn, n_layer=stock.config.n_layer).to(stock.device)
    model.load_state_dict(stock.state_dict())
    return model


def fused_copy(stock):
    return gpt1.fuse(copy.deepcopy(stock))


def tokens(*shape, device=None):
    return torch.randint(PAD + 1, VOCAB, shape).to(device)  # the same draw on every device


def padded_batch(device=None):
    """A full row, one padded on the right and one on the left."""
    mask = torch.tensor([[1] * 8, [1] * 5 + [0] * 3, [0] * 2 + [1] * 6], device=device)
    ids = tokens(3, 8, device=device) * mask
    # A padded row would predict the first real token, and what padded rows hold is not defined.
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask.cumsum(1) * mask < 2, -100)}


def gradients(model, loss):
    """By name, with those of Q, K and V apart."""
    model.zero_grad()
    loss.backward()
    found = {}
    for name, parameter in model.named_parameters():
        if name.endswith("c_attn.weight") and parameter.grad is not None:
            found |= {f"{name}[{part}]": grad for part, grad in zip("QKV", parameter.grad.chunk(3, -1), strict=True)}
        elif parameter.requires_grad:
            found[name] = parameter.grad
    return found


def loss_and_gradients(batch):
    def measure(model):
        loss = model(**batch).loss
        return {"loss": loss} | gradients(model, loss)

    return measure


def assert_agrees(measure, model, baseline):
    """Each tensor of `measure(model)` is within three times the baseline's own distance from its float64 form."""
    exact = measure(copy.deepcopy(baseline).double())
    ours, theirs = measure(model), measure(baseline)
    assert ours.keys() == exact.keys()
    for name, truth in exact.items():
        assert (ours[name].shape, ours[name].dtype) == (theirs[name].shape, theirs[name].dtype), name
        floor = 8 * torch.finfo(torch.float32).eps * truth.abs().max()
        assert (ours[name] - truth).abs().max() <= 3 * (theirs[name] - truth).abs().max() + floor, name
