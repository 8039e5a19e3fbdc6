"""GPT-1 and GPT-2 leave the padding out, but for the padded positions that a head or a loss reads."""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import gpt1
from gpt1_kernels.support import static_shapes
from tests.model.encoders import batch_for, tiny_encoder
from tests.model.support import (
    assert_agrees,
    fused_copy,
    gpt_like,
    gradients,
    loss_and_gradients,
    padded_batch,
    tiny_gpt,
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


BOUNDED = [
    *("GPT", "OpenAIGPTLMHeadModel", "OpenAIGPTForSequenceClassification", "GPT2LMHeadModel", "GPT2DoubleHeadsModel"),
    *("BertForSequenceClassification", "BertForMultipleChoice", "RobertaForMaskedLM"),
    *("DistilBertForSequenceClassification", "DistilBertForTokenClassification"),
]


def fused_model(name):
    if name == "GPT":
        return tiny_gpt()
    return gpt1.fuse((tiny_stock if "OpenAI" in name else tiny_gpt2 if "GPT2" in name else tiny_encoder)(name))


def mostly_padding(name):
    """Rows of 1 to 4 tokens in 20, padded on the left, so that a head reads a padded position in each."""
    mask = torch.arange(20) >= 20 - torch.tensor([1, 2, 3, 4] * 4)[:, None]
    ids = tokens(*mask.shape).clamp(min=2)
    batch = {"input_ids": ids, "attention_mask": mask.long()}
    if "Choice" in name:
        return {key: value.view(8, 2, 20) for key, value in batch.items()} | {"labels": ids[:8, 0] % 2}
    if "Sequence" in name:
        return batch | {"labels": ids[:, 0] % 2}
    return batch | {"labels": (ids % 2 if "Token" in name else ids).masked_fill(~mask, -100)}


@pytest.mark.filterwarnings("error:neither transformers")
@pytest.mark.parametrize("name", BOUNDED)
def test_max_tokens_leaves_the_padding_out_where_nothing_may_be_read_back(name, notices):
    model, batch = fused_model(name), mostly_padding(name)
    real, inner = int(batch["attention_mask"].sum()), 128 if "GPT" in name else 48
    expected = loss_and_gradients(batch)(model)
    with static_shapes(), RowsOfMatmuls(inner) as seen:
        assert_close(loss_and_gradients(batch | {"max_tokens": real})(model), expected)
    assert len(seen.rows) == 2 and max(seen.rows) <= real + 16
    assert not [each for each in notices() if "own code" in each]


@pytest.mark.parametrize("name", ["GPT", "BertForSequenceClassification", "RobertaForMaskedLM"])
def test_a_bad_max_tokens_is_named(name):
    model, batch = fused_model(name), mostly_padding(name)
    with pytest.raises(ValueError, match="holds 56; max_tokens is too low"):
        model(**batch, max_tokens=10)
    with pytest.raises(TypeError, match=r"max_tokens is a Tensor; .* Python int"):
        model(**batch, max_tokens=batch["attention_mask"].sum())


@pytest.mark.parametrize("name", ["GPT2Model", "BertModel"])
def test_the_batch_size_may_stay_open_when_compiled_or_exported(name):
    model, batch = fused_model(name).eval(), mostly_padding(name)
    model.config.use_cache, names = False, ("input_ids", "attention_mask")
    whole, half = ({key: batch[key][:rows] for key in names} | {"max_tokens": 40} for rows in (16, 8))
    axes = {key: {0: torch.export.Dim.DYNAMIC} for key in names} | {"max_tokens": None}
    exported = torch.export.export(model, (), whole, dynamic_shapes={**axes, "kwargs": {}}).module()
    for call in (exported, torch.compile(model, dynamic=True, fullgraph=True, backend="eager")):
        assert_close(call(**half)[0], model(**half)[0])
    torch.compiler.reset()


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


@pytest.mark.parametrize("masked", [False, True], ids=["full", "padded"])
@pytest.mark.parametrize("name", ["GPT2Model", "BertModel"], ids=["pre-norm", "post-norm"])
def test_hidden_states_get_their_whole_gradients(name, masked, backend, device):
    """As layer attribution asks for them."""
    stock, ids = (tiny_gpt2 if "GPT2" in name else tiny_encoder)(name).to(device), tokens(5, 16, device=device)
    real = torch.arange(16, device=device) < torch.tensor([[16], [5], [2], [9], [1]] if masked else 16, device=device)
    real = real.expand_as(ids)

    def measure(model):
        out = model(ids, attention_mask=real if masked else None, output_hidden_states=True)
        grads = torch.autograd.grad(out.last_hidden_state[real].sin().sum(), out.hidden_states)
        return dict(enumerate(grads))

    assert_agrees(measure, fused_copy(stock), stock)


def test_a_users_subclass_of_a_head_gets_the_padding():
    stock, batch = tiny_gpt2("GPT2ForSequenceClassification"), right_padded()
    stock.__class__ = type("Custom", (type(stock),), {})
    assert_close(fused_copy(stock)(**batch).logits, stock(**batch).logits)


def test_fusing_again_keeps_the_choice_to_compute_padding():
    stock, batch = tiny_gpt2(), right_padded()
    model = gpt1.fuse(gpt1.fuse(copy.deepcopy(stock), skip_padding=False), return_logits=True)
    assert_close(model(**batch).logits, stock(**batch).logits)


@pytest.mark.parametrize("build", [tiny_stock, tiny_gpt2], ids=["GPT-1", "GPT-2"])
def test_the_last_position_has_logits_for_generate(build):
    stock, batch = build(), right_padded()
    assert_close(fused_copy(stock)(**batch).logits[:, -1], stock(**batch).logits[:, -1])
