"""Documents packed by transformers' collator give what a padded batch of them gives."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.model.support import (
    CLASSES,
    assert_agrees,
    fused_copy,
    gpt_like,
    gradients,
    loss_and_gradients,
    tiny_gpt2,
    tiny_stock,
    tokens,
)

transformers = pytest.importorskip("transformers")

LENGTHS = [5, 1, 7, 2, 1, 1, 9, 4]  # more in all than the 24 positions
MODELS = {"fuse": (tiny_stock, fused_copy), "GPT": (tiny_stock, gpt_like), "GPT-2": (tiny_gpt2, fused_copy)}
MARKS = {
    "positions": {},
    "seq_idx": {"return_position_ids": False, "return_seq_idx": True},
    "bounds": {"return_position_ids": False, "return_flash_attn_kwargs": True},
    "all three": {"return_seq_idx": True, "return_flash_attn_kwargs": True},
}


@pytest.fixture(params=MODELS)
def pair(request):
    build, ours = MODELS[request.param]
    stock = build(n_layer=1)
    return ours(stock), stock


def batches(lengths, device="cpu", **marks):
    rows = [tokens(length) for length in lengths]
    packed = transformers.DataCollatorWithFlattening(**marks)([{"input_ids": row} for row in rows])
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    padded = {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.masked_fill(ids == 0, -100)}
    return [transformers.BatchEncoding(batch).to(device) for batch in (packed, padded)]


def assert_equals_padded(model, stock, packed, padded):
    def measure(each):
        batch = packed if each is model else padded
        with torch.no_grad():
            out = each.eval()(**batch)
        logits = out.logits[0] if each is model else out.logits[padded["attention_mask"]]
        loss = each.train()(**batch).loss
        return {"logits": logits, "eval loss": out.loss, "loss": loss} | gradients(each, loss)

    assert_agrees(measure, model, stock)


def test_eight_flattened_rows(pair, backend, device):
    assert_equals_padded(*(each.to(device) for each in pair), *batches(LENGTHS, device))


@pytest.mark.parametrize("marks", list(MARKS)[1:])
@pytest.mark.filterwarnings("error")
def test_the_collators_other_marks(marks, pair):
    assert_equals_padded(*pair, *batches(LENGTHS, **MARKS[marks]))


@pytest.mark.parametrize("mark", ["position_ids", "document_ids"])
def test_no_loss_crosses_a_boundary_whatever_the_labels(mark, pair):
    packed, padded = batches(LENGTHS, return_seq_idx=True)
    ids, marks = packed["input_ids"], packed["seq_idx" if mark == "document_ids" else mark]
    assert_equals_padded(*pair, {"input_ids": ids, "labels": ids, mark: marks}, padded)


def test_one_row_of_positions_serves_the_batch(pair):
    (model, _), ids, positions = pair, tokens(2, 5), torch.tensor([0, 1, 2, 0, 1])
    shared, each = (model.eval()(ids, position_ids=p, labels=ids) for p in (positions[None], positions.repeat(2, 1)))
    assert_close((shared.loss, shared.logits), (each.loss, each.logits))
    assert_close(shared.logits[:, 3:], model(ids[:, 3:]).logits)


def test_attention_weights_stay_within_documents(pair):
    model, _ = pair
    if model.config.model_type == "gpt2":
        model.set_attn_implementation("eager")
    packed, _ = batches([3, 4])
    (weights,) = model(**packed, output_attentions=True).attentions
    assert not weights[..., 3:, :3].any() and weights[..., 3:, 3].all()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_gpt2s_own_code_keeps_documents_apart_too(attention):
    stock = tiny_gpt2(activation_function="mish", attn_implementation=attention)
    assert_equals_padded(fused_copy(stock), stock, *batches(LENGTHS))


def test_gpt1s_own_blocks_keep_documents_apart_too():
    stock = tiny_stock()
    stock.transformer.h[1].mlp.act = nn.Tanh()
    model = fused_copy(stock)
    assert_equals_padded(model, stock, *batches(LENGTHS[:5]))
    assert_equals_padded(model, stock, *batches(LENGTHS))


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.filterwarnings("error")
def test_each_class_takes_document_ids_with_a_mask(name):
    stock, ids = tiny_stock(name), tokens(1, 7)
    mask, documents = torch.ones_like(ids), torch.tensor([[4, 4, 4, 2, 2, 2, 2]])
    found, expected = fused_copy(stock)(ids, mask, document_ids=documents)[0], stock(ids[:, 3:])[0]
    assert_close(found[:, 3:] if found.ndim == 3 else found, expected)


@pytest.mark.parametrize("positions", [[0, 0, 0, 0, 0, 0], [4, 4, 4, 4, 4, 4], [0, 0, 1, 1, 2, 2], [5, 4, 3, 2, 1, 0]])
def test_positions_that_no_packer_makes_are_one_document(positions, pair):
    ids, positions = tokens(2, 6), torch.tensor([positions] * 2)
    assert_agrees(loss_and_gradients({"input_ids": ids, "labels": ids, "position_ids": positions}), *pair)


def test_documents_of_one_token_may_open_a_row(pair):
    assert_equals_padded(*pair, *batches([1, 1, 4]))


@pytest.mark.parametrize("positions", [[0, 1, 2, 3, 4, 5], [0, 1, 2, 0, 1, 2]], ids=["one document", "two"])
@pytest.mark.parametrize("kind", ["GPT-1", "GPT-2's module", "GPT-2's config"])
def test_attention_that_was_made_bidirectional_stays_so(kind, positions):
    stock = tiny_stock(n_layer=1) if kind == "GPT-1" else tiny_gpt2(n_layer=1)
    if kind == "GPT-1":
        stock.transformer.h[0].attn.bias.fill_(1)
    else:
        (stock.config if "config" in kind else stock.transformer.h[0].attn).is_causal = False
    ids = tokens(1, 6)
    expected = stock(ids.view(positions.count(0), -1)).logits.view(1, 6, -1)
    assert_close(fused_copy(stock)(ids, position_ids=torch.tensor([positions])).logits, expected)


def test_a_tensor_that_counts_the_labels_rightly_is_taken(pair):
    (model, _), ids = pair, tokens(1, 6)
    batch = {"input_ids": ids, "labels": ids, "document_ids": torch.arange(6)[None] // 3}
    assert_close(model(**batch, num_items_in_batch=torch.tensor(4)).loss, model(**batch).loss)
