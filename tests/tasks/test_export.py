"""`gpt1 export`, through transformers' own pipeline."""

import dataclasses
import random

import ftfy
import pytest
import torch

import gpt1
from gpt1 import tasks
from gpt1.tasks.predicting.predictor import with_head
from gpt1.tasks.predicting.sequences import Specials
from tests.tasks.support import KINDS, WORDS

transformers = pytest.importorskip("transformers")

CONTEXT = 12
AWKWARD = ["", " ", "The cat's mat, isn't it?", "“Good” — very…", "a\r\n\r\ncat", "и cat", "cat " * 30, "a <unk> cat"]
AWKWARD += ["<gpt1-start>", "a <gpt1-delimiter> cat", "good <gpt1-extract>", "<unk>"]


def saved(folder, tokenizer, task=KINDS["classification"], edit=lambda model: None, **config):
    """Random weights, with a head's bias and a last LayerNorm that matter. The table has spare rows."""
    torch.manual_seed(0)
    size = len(tokenizer) + 5
    model = with_head(gpt1.GPT(gpt1.Config(size + 3, 16, n_embd=8, n_layer=2, n_head=2, **config)), task)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3)
        edit(model)
    scale = (2000.0, 500.0) if task.regression else ()
    predictor = tasks.Predictor(task, model, tokenizer, Specials(size, size + 1, size + 2), CONTEXT, *scale)
    predictor.save_pretrained(folder / "run")
    return predictor


def exported(folder, **options):
    tasks.export(folder / "run", folder / "out")
    return transformers.pipeline("text-classification", str(folder / "out"), device="cpu", **options)


def texts(count):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, 14))) for _ in range(count)]


def assert_agree(predictor, pipeline, inputs, **options):
    given = [one if isinstance(one, str) else {"text": one[0], "text_pair": one[1]} for one in inputs]
    theirs = pipeline(given, top_k=None, **options)
    for one, (ours, probabilities), row in zip(
        inputs, predictor.predict_with_probabilities(inputs), theirs, strict=True
    ):
        assert {item["label"]: item["score"] for item in row} == pytest.approx(probabilities, abs=1e-5), one
        assert row[0]["label"] == ours.label


@pytest.mark.parametrize("batch_size", [1, 7])
def test_a_classifier_gives_our_labels_and_probabilities(tokenizer, tmp_path, batch_size):
    predictor = saved(tmp_path, tokenizer, tasks.Task("classification", "text", labels=("Très bien", "0", "no")))
    assert_agree(predictor, exported(tmp_path, truncation=True), texts(20) + AWKWARD, batch_size=batch_size)


def test_text_that_needs_repair_agrees_once_ftfy_has_seen_it(tokenizer, tmp_path):
    predictor, broken = saved(tmp_path, tokenizer), ["the catâ€™s mat", "cat &amp; dog", "ﬁne", "ｃat", "a\x12t"]
    ids = exported(tmp_path).tokenizer(list(map(ftfy.fix_text, broken)), add_special_tokens=False)["input_ids"]
    assert ids == predictor.tokenizer.encode_batch(broken)


def test_pairs_get_the_delimiter_and_are_cut_alike(tokenizer, tmp_path):
    predictor, some = saved(tmp_path, tokenizer, KINDS["entailment"]), texts(12) + AWKWARD
    pairs = [(first, second) for first in some for second in some]
    assert_agree(predictor, exported(tmp_path, truncation=True), pairs, batch_size=64)


def test_a_tokenizer_with_transformers_rules(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    predictor = saved(tmp_path, gpt1.Tokenizer.from_pretrained(tmp_path, transformers_ids=True))
    assert_agree(predictor, exported(tmp_path, truncation=True), [*AWKWARD, "cafÃ© &amp; cat"], batch_size=4)


@pytest.mark.parametrize(
    ("classes", "edit"),
    [
        (3, lambda model: model.head.weight.zero_()),
        (3, lambda model: model.gpt.transformer.h[-1].ln_2.weight[:4].zero_()),
        (20, lambda model: None),
    ],
    ids=["a head of rank 0", "gains of 0", "more classes than width"],
)
def test_a_singular_head_keeps_its_bias(tokenizer, tmp_path, classes, edit):
    predictor = saved(tmp_path, tokenizer, tasks.Task("classification", "text", labels=range(classes)), edit)
    assert_agree(predictor, exported(tmp_path, truncation=True), texts(5))


def test_a_score_comes_in_the_datas_unit(tokenizer, tmp_path):
    predictor = saved(tmp_path, tokenizer, tasks.Task("classification", "text", "price", regression=True))
    expected = [{"label": "price", "score": pytest.approx(one.label, rel=1e-5)} for one in predictor.predict(texts(5))]
    assert exported(tmp_path, truncation=True)(texts(5)) == expected


def test_without_truncation_a_long_text_is_an_error_and_not_another_answer(tokenizer, tmp_path):
    saved(tmp_path, tokenizer)
    pipeline = exported(tmp_path)
    assert len(pipeline("cat " * (CONTEXT - 2))) == 1
    with pytest.raises(RuntimeError, match="size"):
        pipeline("cat " * (CONTEXT - 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": KINDS["similarity"]}, "is a similarity model"),
        ({"task": KINDS["choice"]}, "is a multiple-choice model"),
        ({"task": dataclasses.replace(tasks.TASKS["stsb"], kind="entailment")}, "no bounds on a score"),
        ({"afn": "gelu_exact"}, "no exact GELU"),
    ],
)
@pytest.mark.filterwarnings("ignore:transformers has no exact GELU")
def test_what_transformers_cannot_compute_is_refused_by_name(tokenizer, tmp_path, options, message):
    saved(tmp_path, tokenizer, **options)
    with pytest.raises(ValueError, match=message):
        tasks.export(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_writes_only_into_an_empty_folder(gpt1, tokenizer, pretrained, tmp_path):
    saved(tmp_path, tokenizer)
    (tmp_path / "clone/.git").mkdir(parents=True)
    assert "truncation=True" in gpt1("export", tmp_path / "run", "--out", tmp_path / "clone").out
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    for taken in "clone", "run", "run/task.json":
        assert (
            "is not an empty folder" in gpt1("export", tmp_path / "run", "--out", tmp_path / taken, status=None).status
        )
    assert all(path.read_bytes() == content for path, content in before.items())
    assert "has not been fine-tuned" in gpt1("export", pretrained, "--out", tmp_path / "new", status=None).status


def test_sst2s_dev_set_on_the_2018_vocabulary(data, tmp_path):
    """Only texts that ftfy repairs may differ."""
    predictor = saved(tmp_path, gpt1.Tokenizer.from_pretrained(data / "vocab"))
    sentences = [one.texts[0] for one in tasks.read("sst2", data / "tasks/SST-2", "dev")]
    pipeline = exported(tmp_path, truncation=True)
    whole = pipeline.tokenizer(sentences, add_special_tokens=False, verbose=False)["input_ids"]
    assert whole == predictor.tokenizer.encode_batch(sentences)
    assert_agree(predictor, pipeline, sentences, batch_size=128)


@pytest.mark.exhaustive
def test_a_trained_model_agrees_on_all_of_sst2s_dev_set(data, tmp_path):
    folder = data / "tasks" / "SST-2"
    results = tasks.finetune("sst2", folder, tmp_path / "run", preset="tiny", limit=4000, device="cpu")
    sentences = [example.texts[0] for example in tasks.read("sst2", folder, "dev")]
    assert len(sentences) == 872 and results["accuracy"] > results["majority_score"] + 0.1
    assert_agree(tasks.load(tmp_path / "run", device="cpu"), exported(tmp_path, truncation=True), sentences)
