"""Training under transformers' `Trainer`, Accelerate and TRL's `SFTTrainer`, and `pipeline`: the real libraries."""

import copy
import functools
import math

import pytest
import torch
from torch.testing import assert_close

import gpt1
from tests.model.support import VOCAB, fused_copy, gpt_like, tiny_gpt, tiny_gpt2, tiny_stock, tokens

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

SETTINGS = {"optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
TEXTS = ["the cat sat.", "a dog ran to the mat.", "the dog sat on the cat.", "a cat ran."]


@pytest.fixture
def rows():
    """With unequal label counts, which a mean of means would weigh wrongly."""
    rows = [tokens(10) for _ in range(8)]
    return [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(10) <= i, -100)} for i, ids in enumerate(rows)]


def trainer_of(model, rows, folder, batch=8, **settings):
    settings = SETTINGS | {"max_steps": 2, "save_strategy": "no"} | settings
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=batch, **settings)
    return transformers.Trainer(
        model, arguments, train_dataset=rows, compute_metrics=lambda out: {"logits": out.predictions.tolist()}
    )


@pytest.mark.parametrize(
    ("build", "ours"),
    [(tiny_stock, fused_copy), (tiny_stock, gpt_like), (tiny_gpt2, fused_copy)],
    ids=["fuse", "GPT", "GPT-2"],
)
def test_accumulation_metrics_and_predictions(build, ours, rows, tmp_path):
    stock = build()
    model, before = ours(stock), stock.lm_head.weight.clone()
    trainers = trainer_of(model, rows, tmp_path, 2, gradient_accumulation_steps=4), trainer_of(stock, rows, tmp_path)
    results = []
    for trainer in trainers:
        trainer.train()
        metrics, unlabelled = trainer.evaluate(rows), trainer.predict([{"input_ids": row["input_ids"]} for row in rows])
        results.append([*map(torch.tensor, (metrics["eval_loss"], metrics["eval_logits"], unlabelled.predictions))])
    assert results[0][1].shape == (8, 10, VOCAB)
    assert_close(*results)
    assert_close(model.state_dict(), stock.state_dict())
    assert not torch.allclose(model.lm_head.weight, before)


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_gpt_saves_and_resumes(rows, tmp_path):
    whole = tiny_gpt(resid_pdrop=0.1)
    resumed = copy.deepcopy(whole)
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "bf16": True}
    trainer_of(whole, rows, tmp_path, 2, gradient_checkpointing=True, **settings).train()
    assert whole.transformer.gradient_checkpointing
    trainer = trainer_of(resumed, rows, tmp_path / "second", 2, **settings)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert resumed.is_tied() and len(resumed(rows[0]["input_ids"])) == 4
    assert trainer.evaluate(rows)["eval_loss"] > 0

    with pytest.raises(ValueError, match=r"no config\.json.* n_head=.* afn="):
        gpt1.GPT.from_pretrained(tmp_path / "checkpoint-4")
    loaded = gpt1.GPT.from_pretrained(tmp_path / "checkpoint-4", n_head=2, afn="gelu", layer_norm_epsilon=1e-5)
    assert_close(loaded.state_dict(), whole.state_dict(), rtol=0, atol=0)


OURS = {
    "GPT": tiny_gpt,
    "converted": lambda: tiny_gpt().to_transformers(),
    "fuse": lambda: gpt1.fuse(tiny_stock()),
    "GPT-2": lambda: gpt1.fuse(tiny_gpt2()),
}


@pytest.mark.parametrize("kind", OURS)
def test_the_evaluation_loss_is_the_mean(kind, tmp_path):
    model, ids, documents = OURS[kind](), tokens(8), torch.tensor([0, 0, 0, 1, 1, 1, 2, 2])
    trainer, firsts = trainer_of(model, None, tmp_path), torch.tensor([0, 3, 6])
    for row in ({"labels": ids}, {"labels": ids.index_fill(0, firsts, -100), "document_ids": documents}):
        mean = model.eval()(ids[None], **{name: value[None] for name, value in row.items()}).loss
        assert trainer.evaluate([{"input_ids": ids} | row])["eval_loss"] == pytest.approx(mean.item())
    with pytest.raises(ValueError, match="each document's first token to -100"):
        trainer.evaluate([{"input_ids": ids, "labels": ids, "document_ids": documents}])


@pytest.mark.parametrize("with_labels", [False, True])
def test_gpt_trains_on_a_column_of_shifted_labels(with_labels, tmp_path):
    model, ids, shifted = tiny_gpt(), tokens(8), tokens(8)
    expected = model(ids[None], shift_labels=shifted[None]).loss.item()
    row = {"input_ids": ids, "shift_labels": shifted} | ({"labels": ids} if with_labels else {})
    assert trainer_of(model, [row], tmp_path, max_steps=1).train().training_loss == pytest.approx(expected)


def test_trainer_changes_no_output(tmp_path):
    model, ids = tiny_gpt(), tokens(1, 4)
    before = model(ids, labels=ids)
    trainer_of(model, None, tmp_path)
    after = model(ids, labels=ids)
    assert type(after) is type(before) and after[1:] == before[1:] == (None, None, None)


@pytest.mark.parametrize("build", [gpt_like, fused_copy])
def test_our_optimizer_trains_saves_and_resumes_as_pytorchs_does(build, rows, tmp_path):
    stock, weights = tiny_stock(), []
    ours, pytorchs = functools.partial(gpt1.AdamW, clip=0), torch.optim.AdamW
    for name, kind, resume in [
        ("theirs", pytorchs, None),
        ("ours", ours, None),
        ("resumed", ours, "ours/checkpoint-2"),
    ]:
        model = build(stock)
        trainer = trainer_of(model, rows, tmp_path / name, 2, max_steps=4, save_strategy="steps", save_steps=2)
        optimizers = kind(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0), None  # Trainer adds its scheduler
        trainer = transformers.Trainer(model, trainer.args, train_dataset=rows, optimizers=optimizers)
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume))
        weights.append(model.state_dict())
    assert_close(weights[1], weights[0])
    assert_close(weights[2], weights[1], rtol=0, atol=0)
    assert not torch.allclose(model.lm_head.weight, stock.lm_head.weight)


def test_gpt_under_accelerate(tmp_path):
    accelerator, ids = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), tokens(2, 5)
    model = tiny_gpt()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def step():
        optimizer.zero_grad()
        accelerator.backward(loss := model(ids, labels=ids)["loss"])
        optimizer.step()
        return loss.item()

    first = step()
    accelerator.save_state(tmp_path)
    later = [step(), step()]
    accelerator.load_state(tmp_path)
    assert [step(), step()] == later and later[1] < first
    assert model(ids).logits.dtype == torch.float32


@pytest.fixture
def tokenizer(tmp_path):
    """One that this package saved, with an end token added in transformers."""
    gpt1.Tokenizer.train(TEXTS, 160).save_pretrained(tmp_path / "tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    tokenizer.add_special_tokens({"eos_token": "<|end|>", "pad_token": "<|pad|>"})
    return tokenizer


def test_gpt_with_a_tokenizer_and_the_flattening_collator(tokenizer, tmp_path):
    rows, model = [{"input_ids": tokenizer(text)["input_ids"]} for text in TEXTS], tiny_gpt(vocab_size=len(tokenizer))
    losses = []
    for collator in (
        transformers.DataCollatorWithFlattening(),
        transformers.DataCollatorForLanguageModeling(tokenizer, False),
    ):
        arguments = transformers.TrainingArguments(tmp_path, max_steps=2, **SETTINGS)
        trainer = transformers.Trainer(copy.deepcopy(model), arguments, collator, rows, processing_class=tokenizer)
        losses.append(trainer.train().training_loss)
    assert_close(*map(torch.tensor, losses))


@pytest.mark.parametrize("kind", ["GPT", "GPT-2"])
def test_sft_with_and_without_padding(kind, tokenizer, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    size = {"vocab_size": len(tokenizer)}
    model = tiny_gpt(**size).to_transformers() if kind == "GPT" else gpt1.fuse(tiny_gpt2(**size))
    weights = []
    for padding_free in (False, True):
        arguments = trl.SFTConfig(
            tmp_path,
            max_steps=2,
            bf16=False,
            padding_free=padding_free,
            max_length=None,
            save_strategy="no",
            **SETTINGS,
        )
        texts = datasets.Dataset.from_dict({"text": TEXTS})
        trainer = trl.SFTTrainer(copy.deepcopy(model), arguments, train_dataset=texts, processing_class=tokenizer)
        assert {row["input_ids"][-1] for row in trainer.train_dataset} == {tokenizer.eos_token_id}
        trainer.train()
        weights.append(trainer.model.state_dict())
    assert_close(*weights)
    assert not torch.allclose(weights[0]["lm_head.weight"], model.lm_head.weight)


def test_dpo_loads_its_reference_from_where_the_model_came(tokenizer, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tiny_gpt(vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    model = gpt1.GPT.from_pretrained(tmp_path / "model").to_transformers()
    pairs = datasets.Dataset.from_dict({"prompt": ["the cat"], "chosen": [" sat."], "rejected": [" ran to the mat."]})
    arguments = trl.DPOConfig(tmp_path, max_steps=1, bf16=False, save_strategy="no", **SETTINGS)
    trainer = trl.DPOTrainer(model, args=arguments, train_dataset=pairs, processing_class=tokenizer)
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-4)  # the two models start alike


@pytest.mark.parametrize("with_tokenizer", [True, False])
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl_is_told_of_to_transformers(kind, with_tokenizer, tokenizer, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = {"text": TEXTS} if kind == "SFT" else {"prompt": TEXTS, "chosen": TEXTS, "rejected": TEXTS}
    arguments = getattr(trl, f"{kind}Config")(tmp_path, bf16=False, **SETTINGS)
    with pytest.raises((AttributeError, TypeError), match=r"to_transformers\(\)"):
        getattr(trl, f"{kind}Trainer")(
            tiny_gpt(vocab_size=len(tokenizer)),
            args=arguments,
            train_dataset=datasets.Dataset.from_dict(rows),
            processing_class=tokenizer if with_tokenizer else None,
        )


def test_pipeline(tokenizer):
    model = tiny_gpt(vocab_size=len(tokenizer)).eval()
    write = transformers.pipeline("text-generation", model.to_transformers(), tokenizer=tokenizer, device="cpu")
    (found,) = write("the cat", max_new_tokens=4, do_sample=False, return_tensors=True)
    ids = torch.tensor([tokenizer("the cat")["input_ids"]])
    assert found["generated_token_ids"] == model.generate(ids, max_new_tokens=4)[0].tolist()
