"""GPT-1 and GPT-2 leave the padding out, but for the padded positions that a head or a loss reads."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.model.encoders import batch_for, tiny_encoder
from tests.model.support import (
    assert_agrees,
    fused_copy,
    gpt_like,
    gradients,
    loss_and_gradients,
    padded_batch,
    tiny_gpt2,
    tiny_stock,
    tokens,
)

MODELS = {"fuse": (tiny_stock, fused_copy), "GPT": (tiny_stock, gpt_like), "GPT-2": (tiny_gpt2, fused_copy)}


class RowsOfMatmuls(TorchFunctionMode):
    """How many rows each linear layer of this output width has met."""

    def __init__(self, width):
        super().__init__()
        self.width, self.rows = width, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if func in (torch.nn.functional.linear, torch.addmm) and out.shape[-1] == self.width:
            self.rows.append(out.shape[:-1].numel())
        return out


def right_padded():
    mask = torch.arange(8) < torch.tensor([[8], [5], [2]])
    return {"input_ids": tokens(3, 8), "attention_mask": mask.long()}


@pytest.mark.parametrize("kind", MODELS)
def test_only_real_tokens_meet_the_matmuls(kind):
    build, ours = MODELS[kind]
    model, batch = ours(build()), padded_batch()
    with RowsOfMatmuls(128) as seen:
        model(**batch)
        model.eval()(**batch)
    assert seen.rows == [batch["attention_mask"].sum()] * 4


def test_only_real_tokens_and_first_positions_meet_an_encoders_matmuls():
    name = "BertForSequenceClassification"
    model, batch = fused_copy(tiny_encoder(name)), batch_for(name)
    with RowsOfMatmuls(48) as seen:
        model(**batch)
    assert seen.rows == [batch["attention_mask"].sum() + 1] * 2


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_padding_that_has_labels_counts_as_in_transformers(kind, training):
    build, ours = MODELS[kind]
    stock, batch = build().train(training), right_padded()
    assert_agrees(loss_and_gradients(batch | {"labels": batch["input_ids"]}), ours(stock).train(training), stock)


@pytest.mark.parametrize("build", [tiny_stock, tiny_gpt2], ids=["GPT-1", "GPT-2"])
@pytest.mark.parametrize("head", ["ForSequenceClassification", "DoubleHeadsModel"])
def test_a_head_that_reads_a_padded_position_gets_it(build, head):
    """No id here is the pad token, so each head reads the last position."""
    stock, batch = build(("OpenAIGPT" if build is tiny_stock else "GPT2") + head), right_padded()

    def measure(model):
        scores = model(**batch)["mc_logits" if head == "DoubleHeadsModel" else "logits"]
        return {"scores": scores, "gradient": gradients(model, scores.sum())["transformer.h.0.ln_1.weight"]}

    assert_agrees(measure, fused_copy(stock), stock)
