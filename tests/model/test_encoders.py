"""The BERT family gives transformers' own losses, gradients and outputs at real positions, under any mask."""

import copy
import inspect
import pickle

import huggingface_hub
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpt1
import gpt1_kernels
from gpt1.model import fusion
from tests.model.encoders import FAMILIES, VOCAB, batch_for, masked_batch, save_with_tokenizer, tiny_encoder
from tests.model.support import assert_agrees, fused_copy, gradients, scramble, triton_is_exhaustive

transformers = pytest.importorskip("transformers")

HEADS = ["MaskedLM", "SequenceClassification", "TokenClassification", "MultipleChoice", "QuestionAnswering"]
CLASSES = [
    *(f"{family}{name}" for family in FAMILIES for name in ("Model", *(f"For{head}" for head in HEADS))),
    "BertForPreTraining",
    "BertForNextSentencePrediction",
]


def measure_on(batch):
    """The loss, all the gradients as one vector, and each output at real positions.

    Some gradients, such as that of the keys' bias, are only rounding error, and so have no scale of their own.
    """
    real = batch["attention_mask"].bool() if "attention_mask" in batch else None

    def at_real(value):
        return value[real] if real is not None and value.shape[:2] == real.shape and value.ndim == 3 else value

    def measure(model):
        given = {name: value.to(model.dtype) if name == "inputs_embeds" else value for name, value in batch.items()}
        with torch.no_grad():
            found = {f"eval {name}": at_real(value) for name, value in model.eval()(**given).items()}
        out = model.train()(**given)
        loss = out["loss"] if "loss" in out else sum(at_real(value).sin().sum() for value in out.values())
        grads = [grad.flatten() for grad in gradients(model, loss).values() if grad is not None]
        return found | {"gradients": torch.cat(grads)} | ({"loss": loss} if "loss" in out else {})

    return measure


@pytest.mark.parametrize("name", CLASSES)
def test_each_class(name, stacks, notices):
    stock = tiny_encoder(name)
    assert_agrees(measure_on(batch_for(name)), fused_copy(stock), stock)
    assert stacks == [2, 2] and not notices()


@pytest.mark.parametrize("name", ["BertForPreTraining", "RobertaForQuestionAnswering", "DistilBertForMaskedLM"])
def test_on_the_kernels(name, kernels, device):
    stock = tiny_encoder(name, layers=1).to(device)
    assert_agrees(measure_on(batch_for(name, device)), fused_copy(stock), stock)


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "RobertaForMaskedLM"])
def test_any_mask(name):
    stock = tiny_encoder(name, layers=1)
    model = fused_copy(stock)
    for share in (0.1, 0.3, 0.5, 0.7, 0.9, 1.0):
        batch = batch_for(name)
        mask = torch.rand(batch["input_ids"].shape) < share
        mask[torch.arange(len(mask)), torch.randint(mask.shape[1], (len(mask),))] = True
        assert_agrees(measure_on(batch | {"attention_mask": mask * torch.randint(1, 3, mask.shape)}), model, stock)


def test_the_comparison_can_fail():
    stock = tiny_encoder("BertForMaskedLM")
    model = fused_copy(stock)
    model.bert.embeddings.word_embeddings.padding_idx = None
    with pytest.raises(AssertionError, match="gradients"):
        assert_agrees(measure_on(batch_for("BertForMaskedLM")), model, stock)


ARGUMENTS = {
    "no mask": lambda ids: {"input_ids": ids},
    "embeddings": lambda ids: {"inputs_embeds": torch.randn(*ids.shape, 32), "attention_mask": ids > 1},
    "positions": lambda ids: {"input_ids": ids, "attention_mask": ids > 1, "position_ids": torch.randint_like(ids, 24)},
    "a mask for each query": lambda ids: {"input_ids": ids, "attention_mask": torch.ones(4, 1, 8, 8).tril().bool()},
}


@pytest.mark.parametrize("case", ARGUMENTS)
@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_arguments(family, case):
    stock = tiny_encoder(f"{family}Model", layers=1)
    assert_agrees(measure_on(ARGUMENTS[case](masked_batch()["input_ids"])), fused_copy(stock), stock)


@pytest.mark.parametrize("own_code", [False, True])
@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_packed_documents_equal_each_alone(family, own_code):
    stock, ids, lengths = tiny_encoder(f"{family}Model").eval(), torch.randint(2, VOCAB, (1, 30)), [9, 1, 20]
    model, expected = fused_copy(stock), torch.cat([stock(part)[0] for part in ids.split(lengths, 1)], 1)
    if own_code:
        model.blocks()[0].register_forward_hook(lambda *_: None)
    positions = torch.cat([torch.arange(length) for length in lengths])[None] + 2 * (family == "Roberta")
    documents = torch.arange(3).repeat_interleave(torch.tensor(lengths))[None]
    for mark in ({"position_ids": positions}, {"document_ids": documents}):
        assert_close(model(ids, **mark)[0], expected)


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_hidden_states_attention_weights_and_tuples(family, stacks):
    stock, batch = tiny_encoder(f"{family}Model", attn_implementation="eager").eval(), masked_batch()
    model, real = fused_copy(stock), batch["attention_mask"].bool()
    assert_close(model(**batch, output_attentions=True).attentions, stock(**batch, output_attentions=True).attentions)
    ours, theirs = (each(**batch, output_hidden_states=True, return_dict=False) for each in (model, stock))
    assert type(ours) is tuple and len(ours) == len(theirs) and stacks == [2]
    assert_close([state[real] for state in ours[-1]], [state[real] for state in theirs[-1]])


@pytest.mark.parametrize("chosen", [1, [0, -1], [7]], ids=str)
def test_chosen_hidden_states(chosen, stacks):
    stock, ids = tiny_encoder("BertModel").eval(), masked_batch()["input_ids"]
    assert_close(*[each(ids, output_hidden_states=chosen).hidden_states for each in (fused_copy(stock), stock)])
    assert stacks == [2]


def test_a_decoder_stays_causal_within_packed_documents():
    stock, ids = tiny_encoder("BertLMHeadModel", is_decoder=True).eval(), torch.randint(2, VOCAB, (1, 8))
    found = fused_copy(stock)(ids, document_ids=torch.arange(8)[None] // 4).logits
    assert_close(found.view(2, 4, -1), stock(ids.view(2, 4)).logits)


def test_robertas_positions_pass_over_padding_in_documents_and_past_the_table():
    stock, batch = tiny_encoder("RobertaModel").eval(), masked_batch(pad=1)
    batch = {name: nn.functional.pad(value, (0, 20), value=int(name == "input_ids")) for name, value in batch.items()}
    real, expected = batch["attention_mask"].bool(), stock(**batch)[0]
    for more in ({}, {"document_ids": torch.zeros_like(batch["input_ids"])}):
        assert_close(fused_copy(stock)(**batch, **more)[0][real], expected[real])


def test_the_default_token_types_are_the_models_own():
    stock, ids = tiny_encoder("BertModel").eval(), masked_batch()["input_ids"]
    stock.embeddings.token_type_ids[:, 3:] = 1
    assert_close(fused_copy(stock)(ids)[0], stock(ids)[0])


def test_the_masked_head_meets_only_the_labelled_rows(monkeypatch):
    stock, batch, rows = tiny_encoder("BertForMaskedLM"), batch_for("BertForMaskedLM"), []
    model, kind = fused_copy(stock), type(stock.cls.predictions.transform)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: rows.append(x.shape[:-1].numel()) or forward(self, x))
    for given in (batch, {name: batch[name] for name in ("input_ids", "labels")}):
        assert model(**given).logits is None
    assert rows == [(batch["labels"] != -100).sum()] * 2
    assert model(**batch, return_logits=True).logits.shape == (4, 8, VOCAB)


@pytest.mark.parametrize(
    "part",
    [
        *("bert.embeddings", "bert.embeddings.LayerNorm", "bert.encoder", "bert.encoder.layer.0"),
        *("bert.encoder.layer.1.attention.self.key", "bert.encoder.layer.0.intermediate.intermediate_act_fn"),
        *("cls", "cls.predictions.transform.dense", "cls.predictions.decoder"),
    ],
)
def test_hooks_see_what_they_did(part):
    stock, batch, seen = tiny_encoder("BertForMaskedLM"), batch_for("BertForMaskedLM"), []
    for each in (fused_copy(stock), stock):
        each.get_submodule(part).register_forward_hook(lambda module, args, out: seen.append(out[0].shape))
        seen.append(each(**batch).loss)
    assert_close(seen[:2], seen[2:])


@pytest.mark.parametrize(
    "settings",
    [
        {"is_decoder": True},
        {"is_decoder": True, "add_cross_attention": True},
        {"position_embedding_type": "relative_key"},
        {"hidden_act": "mish"},
    ],
    ids=str,
)
def test_what_the_kernels_lack_runs_on_transformers_with_one_notice(settings, notices, stacks):
    stock, batch = tiny_encoder("BertModel", **settings).eval(), masked_batch()
    batch |= {"encoder_hidden_states": torch.randn(4, 3, 32)} if "add_cross_attention" in settings else {}
    model = fused_copy(stock)
    for _ in range(2):
        assert torch.equal(model(**batch)[0], stock(**batch)[0])
    assert not stacks and len(notices()) == 1 and "transformers' own code" in notices()[0]


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_each_dropout_has_its_rate(family, monkeypatch):
    rates = {"Bert": {"hidden_dropout_prob": 0.25, "attention_probs_dropout_prob": 0.5}}
    model = gpt1.fuse(tiny_encoder(f"{family}Model", **rates.get(family, {"dropout": 0.25, "attention_dropout": 0.5})))
    calls = []
    monkeypatch.setattr(fusion, "transformer_blocks", lambda x, _, config, **k: calls.append((x, config)) or x)
    for training in (True, False):
        model.train(training)(torch.randint(2, VOCAB, (16, 20)))
    found = [(c.attn_dropout_p, c.attn_branch_dropout_p, c.resid_dropout_p, (x == 0).float().mean()) for x, c in calls]
    assert found == [(0.5, 0.25 * (family == "Bert"), 0.25, pytest.approx(0.25, abs=0.02)), (0, 0, 0, 0)]


@triton_is_exhaustive
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("targets", [["query", "value"], ["key", "dense"]], ids=str)
def test_lora(targets, checkpointing, backend, device, stacks):
    peft = pytest.importorskip("peft")
    stock = tiny_encoder("BertForSequenceClassification").to(device)
    stock = scramble(peft.get_peft_model(stock, peft.LoraConfig(r=2, target_modules=targets, task_type="SEQ_CLS")))
    model = fused_copy(stock)
    if checkpointing:
        model.activation_checkpointing_enable()
    assert_agrees(measure_on(batch_for("BertForSequenceClassification", device)), model, stock)
    assert stacks == [2, 2]


def test_checkpointing_keeps_less():
    model, batch, saved = gpt1.fuse(tiny_encoder("BertModel")), masked_batch(), []
    for _ in range(2):
        saved.append(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(saved.pop() + x.numel()), lambda _: None):
            model(**batch)
        model.activation_checkpointing_enable()
    assert saved[1] < saved[0] / 3


@pytest.mark.parametrize(
    "name", ["BertForMaskedLM", pytest.param("RobertaForTokenClassification", marks=pytest.mark.exhaustive)]
)
def test_compiles_as_one_graph(name):
    stock, batch = tiny_encoder(name, layers=1), batch_for(name)
    model = fused_copy(stock)
    model.compile(fullgraph=True, backend="eager")
    assert_agrees(measure_on(batch), model, stock)


@pytest.mark.parametrize("name", ["BertForPreTraining", "XLMRobertaForMaskedLM", "DistilBertForTokenClassification"])
def test_files_signatures_and_copies_are_as_stocks(name, tmp_path):
    stock, batch = tiny_encoder(name), batch_for(name)
    model = fused_copy(stock)
    for folder, each in {"stock": stock, "fused": model}.items():
        each.save_pretrained(tmp_path / folder)
    ours, theirs = ({f.name: f.read_bytes() for f in (tmp_path / each).iterdir()} for each in ("fused", "stock"))
    assert ours == theirs
    ours, theirs = (list(inspect.signature(each.forward).parameters) for each in (model, stock))
    assert [name for name in ours if name not in ("return_logits", "document_ids")] == theirs
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin) is type(model) and twin(**batch).loss == model(**batch).loss


def test_your_own_head_may_ask_for_the_padding():
    stock, batch = tiny_encoder("BertModel").eval(), masked_batch()
    holder = nn.ModuleDict({"bert": copy.deepcopy(stock)})
    assert not gpt1.fuse(holder).bert(**batch)[0][1, 5:].any()
    assert_close(gpt1.fuse(holder, skip_padding=False).bert(**batch)[0], stock(**batch)[0])


def test_trainer(tmp_path):
    pytest.importorskip("accelerate")
    stock, batch, results = tiny_encoder("BertForMaskedLM"), batch_for("BertForMaskedLM"), []
    rows = [{name: value[row] for name, value in batch.items()} for row in range(4)]
    settings = {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "report_to": "none", "save_strategy": "no"}
    for model in (fused_copy(stock), stock):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2, **settings
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        losses = torch.tensor([trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]])
        results.append((losses, model.state_dict()))
    assert_close(*results)


@pytest.fixture
def folder_of(tmp_path):
    return lambda name, **settings: save_with_tokenizer(tiny_encoder(name, **settings), tmp_path)


TEXTS = ["the cat sat on a mat", "a cat", "the mat sat"]


def test_pipeline(folder_of, stacks):
    classify = transformers.pipeline("text-classification", folder_of("BertForSequenceClassification"), device="cpu")
    expected = classify(TEXTS, batch_size=3)
    gpt1.fuse(classify.model)
    assert classify(TEXTS, batch_size=3) == [pytest.approx(each) for each in expected] and stacks == [2]


@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
def test_sentence_transformers(kind, folder_of, stacks, notices):
    library = pytest.importorskip("sentence_transformers")
    is_pairs = kind == "CrossEncoder"
    model = getattr(library, kind)(
        folder_of("BertForSequenceClassification" if is_pairs else "BertModel"), device="cpu"
    )

    def answers():
        return model.predict([(text, TEXTS[1]) for text in TEXTS]) if is_pairs else model.encode(TEXTS)

    expected = answers()
    assert gpt1.fuse(model) is model
    assert_close(answers(), expected)
    assert stacks == [2] and not notices()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("graphed", "options"), [(False, {}), (True, {}), (True, {"max_tokens": 100})], ids=["plain", "graphed", "bounded"]
)
def test_a_loaded_bert_trains_on_the_kernels(graphed, options, folder_of, kernels, stacks, notices):
    """Its loss falls as stock's does under the same autocast, on batches whose padding differs."""
    folder, dtype = folder_of("BertForSequenceClassification", layers=1), gpt1_kernels.autocast_dtype("cuda")
    batches = [batch_for("BertForSequenceClassification", "cuda", repeats=6) for _ in range(2)]
    batches[0]["attention_mask"][:, 6:] = 0
    batches[1]["attention_mask"][:, 3:] = 0
    curves = []
    for fused in (True, False):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, use_kernels=fused)
        model = (gpt1.fuse(model) if fused else model).cuda().train()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

        def step(*values, model=model, optimizer=optimizer, options=options if fused else {}):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype):
                loss = model(**dict(zip(batches[0], values, strict=True)), **options).loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        step = gpt1.GraphedStep(step, warmup=2) if graphed and fused else step
        curves.append(torch.tensor([step(*batches[i % 2].values()).item() for i in range(8)]))
        assert not (graphed and fused) or step.captured
    assert stacks and not [each for each in notices() if "own code" in each]
    assert curves[0][-2:].mean() < curves[0][:2].mean() - 0.05
    assert_close(*curves, atol=0.02, rtol=0)


SENTENCES = ["Angela Merkel met the mayor of Lyon on Tuesday.", "It rained.", "The new library opens in Oslo next May."]


def released(name):
    if not isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"needs the released model: hf download {name}")
    return name


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("task", "name"), [("token-classification", "dslim/bert-base-NER"), ("fill-mask", "FacebookAI/roberta-base")]
)
def test_a_released_pipeline_gives_stocks_answers(task, name, stacks):
    answer = transformers.pipeline(task, released(name), device="cpu", batch_size=3)
    texts = [text.replace(".", " <mask>.") for text in SENTENCES] if task == "fill-mask" else SENTENCES
    expected = [each for row in answer(texts) for each in row]
    gpt1.fuse(answer.model)
    assert [each for row in answer(texts) for each in row] == [pytest.approx(each, abs=1e-5) for each in expected]
    assert len(expected) > 3 and stacks == [12]


@pytest.mark.exhaustive
def test_a_released_embedder_gives_stocks_vectors(stacks):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(released("sentence-transformers/all-MiniLM-L6-v2"), device="cpu")
    expected = model.encode(SENTENCES)
    assert_close(gpt1.fuse(model).encode(SENTENCES), expected)
    assert stacks == [6]
