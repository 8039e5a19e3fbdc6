"""Packed batches against the paper's formulas, worked one sequence at a time in float64."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import gpt1
from gpt1.tasks.finetuning.job import TaskJob
from gpt1.tasks.finetuning.settings import Settings
from gpt1.tasks.predicting.packing import pack
from gpt1.tasks.predicting.predictor import with_head
from gpt1.tasks.predicting.sequences import Specials, encode
from gpt1_kernels.testing.accuracy import error_floor
from tests.tasks.support import KINDS, examples


def build(kind, tokenizer, dropout=0.0):
    size = len(tokenizer)
    config = gpt1.Config(size + 3, 16, n_embd=32, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = with_head(gpt1.GPT(config), KINDS[kind], dropout)
    with torch.no_grad():  # fresh attention is flat, which would hide a leak between sequences
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    encoded = encode(KINDS[kind], examples(kind, 4), tokenizer, Specials(size, size + 1, size + 2), 16)
    return model, [one._replace(target=one.target / 1000) if kind == "regression" else one for one in encoded]


def packed_loss(model, encoded, settings, as_on_a_gpu):
    """On a GPU a batch is padded to one of a few shapes, and its counts are tensors."""
    device, run = model.head.weight.device, mock.Mock(**{"world.device.type": "cuda" if as_on_a_gpu else "cpu"})
    job = TaskJob(run, None, encoded, {}, settings)
    batch, totals = {name: tensor.to(device) for name, tensor in job.collate(encoded).items()}, job.totals(encoded)
    if as_on_a_gpu:
        assert (batch["document_ids"] < 0).any()
        totals = {name: torch.tensor(count, device=device) for name, count in totals.items()}
    return job.loss(model, batch, totals)["loss"]


def papers_loss(kind, model, encoded, settings):
    task_losses, token_losses = [], []
    for one in encoded:
        states = []
        for sequence in one.sequences:
            ids = torch.tensor(sequence, device=model.head.weight.device).long()
            hidden = model.gpt.transformer(ids[None]).last_hidden_state[0]
            states.append(hidden[-1])
            token_losses.append(F.cross_entropy(model.gpt.lm_head(hidden[:-1]), ids[1:], reduction="none"))
        outputs = model.head(torch.stack(states))[:, 0] if kind == "choice" else model.head(sum(states))
        task_losses.append(
            (outputs[0] - one.target) ** 2 if kind == "regression" else -outputs.log_softmax(0)[one.target]
        )
    if settings.lm_mean == "sequence":
        token_losses = [losses.mean(0, keepdim=True) for losses in token_losses]
    return torch.stack(task_losses).mean() + settings.lm_weight * torch.cat(token_losses).mean()


def measure(model, loss):
    """The loss and all the gradients."""
    gradients = torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])
    return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_follows_the_paper(kind, tokenizer, device, lm_weight=0.5, lm_mean="sequence", as_on_a_gpu=False):
    settings = Settings(lm_weight=lm_weight, lm_mean=lm_mean)
    model, encoded = build(kind, tokenizer)
    eager = copy.deepcopy(model.to(device))
    eager.gpt.transformer.fused = False
    exact = copy.deepcopy(eager).double()
    ours = measure(model, packed_loss(model, encoded, settings, as_on_a_gpu))
    theirs, truth = (measure(baseline, papers_loss(kind, baseline, encoded, settings)) for baseline in (eager, exact))
    for value, baseline, true in zip(ours, theirs, truth, strict=True):
        floor = error_floor(torch.float32, device) * true.abs().max()
        assert (value - true).abs().max() <= 2 * (baseline - true).abs().max() + floor


@pytest.mark.parametrize("kind", KINDS)
def test_loss_and_gradients(kind, backend, tokenizer, device):
    assert_follows_the_paper(kind, tokenizer, device)


@pytest.mark.parametrize("kind", ["choice", "regression"])
def test_padding_to_a_usual_shape_changes_nothing(kind, backend, tokenizer, device):
    assert_follows_the_paper(kind, tokenizer, device, as_on_a_gpu=True)


def test_the_next_token_loss_as_a_mean_over_tokens(tokenizer, device):
    assert_follows_the_paper("choice", tokenizer, device, lm_mean="token")


def test_without_the_language_model_loss(tokenizer, device):
    assert_follows_the_paper("entailment", tokenizer, device, lm_weight=0)


def test_a_questions_choices_share_one_dropout_mask(tokenizer):
    model, encoded = build("choice", tokenizer, dropout=0.5)
    same_choices = encoded[0]._replace(sequences=encoded[0].sequences[:1] * 2)
    first, second = model.train()(pack([same_choices] * 2))
    assert torch.allclose(first[0], first[1], atol=1e-6)
    assert not torch.allclose(first, second)


def test_outputs_stay_in_full_precision_under_autocast(tokenizer):
    model, encoded = build("regression", tokenizer)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(pack(encoded))
    assert outputs.dtype == torch.float32
    assert not torch.equal(outputs, outputs.bfloat16().float())
