"""Each heuristic against log-probabilities from the model's plain forward pass."""

import random

import pytest
import torch

import gpt1
from gpt1.tasks import TASKS, Example, ZeroShot, evaluate
from tests.tasks.support import WORDS


@pytest.fixture
def model(tokenizer):
    return gpt1.GPT(gpt1.Config(len(tokenizer), 32, n_embd=32, n_layer=1, n_head=2, initializer_range=0.3)).eval()


@pytest.fixture
def log_probabilities(model, tokenizer):
    @torch.no_grad()
    def of_ending(prompt, ending):
        ids = torch.tensor(tokenizer.encode(f"{prompt} {ending}"))
        each = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        return each[-len(tokenizer.encode(ending)) :]

    return of_ending


def texts(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, 4))) for _ in range(count)]


def labels(predictor, examples):
    found = [prediction.label for prediction in predictor.predict(examples)]
    assert len(set(found)) > 1
    return found


def test_cola_is_a_threshold_on_the_mean(model, tokenizer, log_probabilities):
    sentences = list(dict.fromkeys(texts(30)))[:20]
    means = torch.stack([log_probabilities(".", sentence).mean() for sentence in sentences])
    line = float(means.quantile(0.8))
    predictor, expected = ZeroShot(TASKS["cola"], model, tokenizer, line), [str(int(mean > line)) for mean in means]
    assert labels(predictor, sentences) == expected == [predictor.predict(one)[0].label for one in sentences]


def test_cola_asks_for_a_threshold_and_evaluate_gives_one(model, tokenizer, log_probabilities):
    sentences, predictor = list(dict.fromkeys(texts(30)))[:20], ZeroShot(TASKS["cola"], model, tokenizer)
    with pytest.raises(ValueError, match="needs --threshold"):
        predictor.predict(sentences[0])
    means = torch.stack([log_probabilities(".", sentence).mean() for sentence in sentences])
    rows = [Example((sentence,), int(mean > means.median())) for sentence, mean in zip(sentences, means, strict=True)]
    scores = evaluate(predictor, rows)["examples"]
    assert (scores["matthews"], scores["threshold"]) == pytest.approx((1, float(means.quantile(0.5))))


def test_sst2_compares_very_positive_with_very_negative(model, tokenizer, log_probabilities):
    def pick(text):
        positive, negative = (log_probabilities(f"{text} very", word).sum() for word in ("positive", "negative"))
        return "1" if positive > negative else "0"

    assert labels(ZeroShot(TASKS["sst2"], model, tokenizer), texts(40)) == [pick(text) for text in texts(40)]


@pytest.mark.parametrize("name", ["race", "storycloze"])
def test_the_answer_with_the_highest_mean_wins(name, model, tokenizer, log_probabilities):
    task = TASKS[name]
    questions = [Example(texts(len(task.text), n), None, texts(len(task.labels), 100 + n)) for n in range(12)]
    means = [[log_probabilities(" ".join(one.texts), choice).mean() for choice in one.choices] for one in questions]
    assert labels(ZeroShot(task, model, tokenizer), questions) == [task.labels[row.index(max(row))] for row in means]


@pytest.mark.parametrize("name", ["cola", "sst2"])
def test_long_and_empty_texts(name, model, tokenizer):
    predictor = ZeroShot(TASKS[name], model, tokenizer, -5.0 if name == "cola" else None)
    assert [prediction.cut for prediction in predictor.predict(["cat " * 99, "", "cat"])] == [True, False, False]
    assert predictor.predict([]) == []


def test_an_empty_answer_never_wins(model, tokenizer):
    (prediction,) = ZeroShot(TASKS["race"], model, tokenizer).predict([Example(("the", "cat"), None, ("", "sat"))])
    assert prediction.label == "B"
