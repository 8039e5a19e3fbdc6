import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import gpt1
from tests.model.support import (
    VOCAB,
    assert_agrees,
    fused_copy,
    gradients,
    loss_and_gradients,
    padded_batch,
    tiny_gpt,
    tiny_stock,
    tokens,
    triton_is_exhaustive,
)


@pytest.fixture(scope="module")
def full_width():
    return gpt1.GPT(gpt1.Config(n_layer=1, n_embd=16, n_head=1))


def test_the_default_is_the_papers_model():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in gpt1.GPT().parameters()) == 116_534_784


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"n_layer": 0}, "n_layer is 0.* at least 1"),
        ({"n_head": 7}, "n_embd is 768.* n_head, 7"),
        ({"afn": "tanh"}, "afn is 'tanh'.* gelu, gelu_exact"),
        ({"afn": ["gelu"]}, "afn is .'gelu'.* gelu, gelu_exact"),
        ({"attn_pdrop": 1.5}, "attn_pdrop is 1.5.* 0 to 1"),
        ({"layer_norm_epsilon": None}, "layer_norm_epsilon is None.* a number"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(ValueError, match=message):
        gpt1.Config(**setting)


IDS = torch.ones(2, 4, dtype=torch.long)
BAD_INPUTS = [
    ({"input_ids": IDS * 40_478}, ValueError, "input_ids holds 40478.* 0 to 40477"),
    ({"input_ids": -IDS}, ValueError, "input_ids holds -1.* 0 to 40477"),
    ({"input_ids": torch.ones(1, 513, dtype=torch.long)}, ValueError, "513 tokens.* 512 positions"),
    ({"inputs_embeds": torch.ones(1, 513, 16)}, ValueError, "513 tokens.* 512 positions"),
    ({"input_ids": IDS.float()}, TypeError, "torch.float32.* torch.int64"),
    ({"input_ids": [[1, 2]]}, TypeError, "input_ids is a list"),
    ({"input_ids": IDS, "attention_mask": IDS[:, :3]}, ValueError, r"attention_mask has shape \[2, 3\].* \[2, 4\]"),
    ({"input_ids": IDS, "attention_mask": IDS.tolist()}, TypeError, "attention_mask is a list"),
    ({"input_ids": IDS, "attention_mask": IDS * -1e4}, ValueError, "attention_mask holds -10000.0.* 1 at real tokens"),
    ({"input_ids": IDS, "attention_mask": IDS * 2}, ValueError, "attention_mask holds 2;"),
    ({"input_ids": IDS, "position_ids": IDS * 512}, ValueError, "position_ids holds 512.* 0 to 511"),
    ({"input_ids": IDS, "token_type_ids": IDS * 40_478}, ValueError, "token_type_ids holds 40478"),
    ({"input_ids": IDS, "labels": IDS * 40_478}, ValueError, "labels holds 40478.* 0 to 40477"),
    ({"input_ids": IDS, "labels": IDS[:1]}, ValueError, r"labels has shape \[1, 4\].* \[2, 4\]"),
    ({"inputs_embeds": torch.ones(2, 4, 15)}, ValueError, r"\[2, 4, 15\].* 16\]"),
    ({"input_ids": IDS, "inputs_embeds": torch.ones(2, 4, 16)}, ValueError, "exactly one"),
    ({}, ValueError, "exactly one"),
]


@pytest.mark.parametrize(("inputs", "error", "message"), BAD_INPUTS)
def test_bad_input_is_named(full_width, inputs, error, message, backend, device):
    if backend == "triton" and device.type != "cpu":
        pytest.skip("only CPU tensors have their ids named, and only the interpreter runs kernels on those")
    with pytest.raises(error, match=message):
        full_width(**inputs)


def test_bad_input_is_named_by_a_fused_transformers_model():
    model = fused_copy(tiny_stock(vocab_size=40_478, n_positions=512, n_embd=16, n_layer=1))
    for inputs, error, message in BAD_INPUTS:
        with pytest.raises(error, match=message):
            model(**inputs)


def test_logits_are_built_unless_training_with_labels():
    model, ids = tiny_gpt(), tokens(2, 5)
    loss, logits, *_ = model(ids, labels=ids)
    assert logits is None
    asked = model(ids, labels=ids, return_logits=True)
    assert_close(asked.loss, loss)
    assert_close(model(ids).logits, asked.logits)
    assert_close(model.eval()(ids, labels=ids).logits, asked.logits)
    assert model(ids, labels=ids, return_logits=False).logits is None
    assert_close(model(ids, labels=ids, logits_to_keep=1)[:2], (loss, asked.logits[:, -1:]))


@triton_is_exhaustive
@pytest.mark.parametrize("training", [True, False])
def test_no_labels_to_predict(training, backend, device):
    model, ids = tiny_gpt().to(device).train(training), tokens(2, 5, device=device)
    for loss in (model(ids, labels=torch.full_like(ids, -100)).loss, model(ids[:, :1], labels=ids[:, :1]).loss):
        assert loss == 0 and not any(grad.any() for grad in gradients(model, loss).values())


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_empty_input(shape, backend, device):
    model, ids = tiny_gpt().to(device), tokens(*shape, device=device)
    loss = model(ids, labels=ids, document_ids=ids).loss
    assert loss == 0 and not any(grad.any() for grad in gradients(model, loss).values())
    out = model.eval()(ids, labels=ids, document_ids=ids)
    assert out.logits.shape == (*shape, VOCAB) and out.loss == 0


def test_choices_take_a_mask_of_their_own_shape():
    model, batch = tiny_gpt().eval(), padded_batch()
    flat, nested = model(**batch), model(**{name: value[None] for name, value in batch.items()})
    assert_close((nested.loss, nested.logits[0]), (flat.loss, flat.logits))


def test_packed_documents_equal_each_alone(backend, device):
    lengths = [9, 1, 20]  # more in all than the 24 positions
    model, alone = tiny_gpt().to(device), tiny_gpt(fused=False).to(device)
    alone.load_state_dict(model.state_dict())
    ids = tokens(1, 30, device=device)
    documents = torch.tensor([7, 2, 7]).repeat_interleave(torch.tensor(lengths))[None].to(device)

    def measure(each):
        if each.fused:
            out = each(ids, labels=ids, document_ids=documents, return_logits=True)
            loss, logits = each(ids, labels=ids, document_ids=documents).loss, out.logits
            assert_close(out.loss, loss)
        else:
            outs = [
                each(part, labels=part, return_logits=True, num_items_in_batch=27) for part in ids.split(lengths, 1)
            ]
            loss, logits = sum(out.loss for out in outs), torch.cat([out.logits for out in outs], 1)
        return {"loss": loss, "logits": logits} | gradients(each, loss)

    assert_agrees(measure, model, alone)


def test_resize_keeps_the_old_rows_and_the_tie():
    model, ids = tiny_gpt(), tokens(2, 5)
    before = model(ids).logits
    table = model.resize_token_embeddings(VOCAB + 200)
    assert model.lm_head.weight is table.weight and model.config.vocab_size == VOCAB + 200
    assert_close(model(ids).logits[..., :VOCAB], before)
    assert table.weight[VOCAB:].std().item() == pytest.approx(0.02, rel=0.05)
    new = ids + 200
    model(new, labels=new).loss.backward()
    assert table.weight.grad[new].any(-1).all()
    model.resize_token_embeddings(VOCAB)
    assert_close(model(ids).logits, before)
    with pytest.raises(ValueError, match="vocab_size is 0"):
        model.resize_token_embeddings(0)


def test_activation_checkpointing_repeats_the_dropout_and_keeps_less(backend, device):
    model = tiny_gpt(n_head=1, resid_pdrop=0.1, attn_pdrop=0.1, embd_pdrop=0.1).to(device)
    batch = {name: value[1:2] for name, value in padded_batch(device).items()}

    def step():
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            # Hidden states make both runs go block by block, and so draw their seeds alike.
            loss = model(**batch, output_hidden_states=True).loss
        return {"loss": loss} | gradients(model, loss), sum(saved.values())

    expected, all_bytes = step()
    model.gradient_checkpointing_enable()
    found, fewer_bytes = step()
    assert_close(found, expected, rtol=0, atol=0)
    assert fewer_bytes < all_bytes / 4


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_compiles_as_one_graph(compiler):
    model, eager, batch = tiny_gpt(n_layer=1), tiny_gpt(n_layer=1), padded_batch()
    eager.load_state_dict(model.state_dict())
    model.compile(fullgraph=True, backend=compiler)

    def measure(each):
        loss = each(**batch).loss
        return {"loss": loss} | gradients(each, loss)

    assert_agrees(measure, model, eager)


def test_runs_without_the_optional_packages(tmp_path):
    script = f"""
import sys
sys.modules.update(transformers=None, triton=None)
import gpt1, torch
gpt1.GPT(gpt1.Config(vocab_size=9, n_layer=1, n_embd=16, n_head=1)).save_pretrained({str(tmp_path)!r})
print(gpt1.GPT.from_pretrained({str(tmp_path)!r}).generate(torch.tensor([[1, 2]]), max_new_tokens=3).shape[1])
try:
    gpt1.fuse(None)
except ImportError as error:
    print(error)
"""
    printed = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert printed.startswith("5\n") and "transformers" in printed


def test_a_bound_on_the_labels_changes_no_result_and_is_checked(backend, device):
    model, ids = tiny_gpt(n_layer=1).to(device), tokens(2, 8, device=device)
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(8, device=device) < 5, -100)}
    assert_close(loss_and_gradients(batch | {"max_labels": 7})(model), loss_and_gradients(batch)(model))
    if device.type == "cpu":
        with pytest.raises(ValueError, match="max_labels=5"):
            model(**batch, max_labels=5)
