"""What was trained on is never passed off as unseen, and a model that learnt nothing is shown as one."""

import dataclasses
import random
import re

import numpy as np
import pytest

from gpt1 import tasks
from gpt1.tasks import Example
from gpt1.tasks.reading.splits import read_splits
from tests.tasks.support import KINDS, WORDS, examples


def random_texts(count, words=4):
    draw = random.Random(0)
    return list(dict.fromkeys(" ".join(draw.choices(WORDS, k=words)) for _ in range(2 * count)))[:count]


def test_random_labels_on_repeated_rows_score_as_chance(pretrained, tmp_path):
    draw = random.Random(1)
    rows = [Example((text,), draw.choice(["no", "yes"])) for text in random_texts(200, words=6)] * 4
    results = tasks.finetune(KINDS["classification"], rows, tmp_path, model=pretrained, lr=0.01, lm_weight=0, epochs=8)
    assert (results["scores"]["held_out"]["examples"], results["seen"]) == (160, 0)
    whole = tasks.evaluate(tasks.load(tmp_path), rows)["examples"]
    assert (whole["seen"], whole["unseen"]["accuracy"]) == (640, results["accuracy"])
    assert results["accuracy"] < 0.7


COPIES = {
    "classification": lambda a, b: [Example((text,), "no") for text in (a, a.upper(), f" {a}".replace(" ", "  "))],
    "entailment": lambda a, b: [Example((a, b), "no"), Example((a, b.title()), "yes")],
    "similarity": lambda a, b: [Example((a, b), "no"), Example((b, a), "no")],
    "choice": lambda a, b: [Example(("q", "r"), "A", (a, b)), Example(("q", "r"), "B", (b, a))],
}


@pytest.mark.parametrize("kind", COPIES)
def test_copies_of_an_example_lie_on_one_side(kind):
    texts = random_texts(100)
    pairs = enumerate(zip(texts[::2], texts[1::2], strict=True))
    rows = [one._replace(id=number) for number, pair in pairs for one in COPIES[kind](*pair)]
    splits = read_splits(KINDS[kind], rows)
    held, trained = ({one.id for one in part} for part in (splits.dev["held_out"], splits.train))
    assert (len(held), len(trained)) == (10, 40)


def test_pairs_that_share_one_text_lie_on_one_side():
    texts = random_texts(450)
    chains = zip(texts[::3], texts[1::3], texts[2::3], strict=True)
    rows = [Example(pair, "no") for a, b, c in chains for pair in ((a, b), (c, b), (c, c + " a"))]
    splits = read_splits(KINDS["entailment"], rows)
    held, trained = ({text for one in part for text in one.texts} for part in (splits.dev["held_out"], splits.train))
    assert len(splits.dev["held_out"]) == 90 and held.isdisjoint(trained)


def test_a_few_fixed_hypotheses_are_all_trained_on():
    rows = [Example((text, f"about {WORDS[n % 10]}"), "no") for n, text in enumerate(random_texts(200))]
    splits = read_splits(KINDS["entailment"], rows)
    assert (len(splits.dev["held_out"]), len({one.texts[1] for one in splits.train})) == (40, 10)


@pytest.mark.parametrize("order", [1, -1], ids=["passage first", "question first"])
def test_questions_about_one_passage_lie_on_one_side(order):
    asked = [(passage, question) for passage in random_texts(20, words=9) for question in ("who", "why", "when")]
    splits = read_splits(KINDS["choice"], [Example(texts[::order], "A", ("a", "b"), texts[0]) for texts in asked])
    held, trained = ({one.id for one in part} for part in (splits.dev["held_out"], splits.train))
    assert (len(held), len(trained)) == (4, 16)


def test_a_class_that_is_wholly_held_out_is_named(pretrained, tmp_path, caplog):
    rows = [Example(("good",), "yes")] * 2 + [Example(("bad",), "no")] * 3
    tasks.finetune(KINDS["classification"], rows, tmp_path, model=pretrained, epochs=1)
    assert "no training example has the label 'yes'" in caplog.text


def test_without_copies_the_rows_are_drawn_one_by_one():
    rows = [Example((text,), "no", id=number) for number, text in enumerate(random_texts(50))]
    held = [one.id for one in read_splits(KINDS["classification"], rows).dev["held_out"]]
    assert held == sorted(np.random.RandomState(0).permutation(50)[:10])


def test_a_text_that_fills_most_of_the_file_is_trained_on():
    rows = [Example(("a",), "no")] * 12 + [Example(("b",), "yes")] * 8
    assert [one.texts for one in read_splits(KINDS["classification"], rows).dev["held_out"]] == [("b",)] * 8
    with pytest.raises(ValueError, match="all 12 examples have the same text"):
        read_splits(KINDS["classification"], rows[:12])


@pytest.mark.parametrize("ending", ["the mat {}", "{unknown}"], ids=["cut off", "unknown"])
def test_texts_that_become_the_same_tokens_are_not_held_out_against_each_other(pretrained, tmp_path, ending):
    def finetune(starts):
        texts = [f"{start} {ending.format(n, unknown=chr(0x4E00 + n))}" for n, start in enumerate(starts)]
        rows = [Example((text,), ("no", "yes")[n % 2], id=text.split()[:2]) for n, text in enumerate(texts)]
        splits = read_splits(KINDS["classification"], rows)
        unlike = [one for one in splits.dev["held_out"] if all(one.id != other.id for other in splits.train)]
        results = tasks.finetune(KINDS["classification"], rows, tmp_path, model=pretrained, epochs=1, context=6)
        return results, len(unlike)

    with pytest.raises(ValueError, match="every held-out example has the same tokens as a training one"):
        finetune(["good cat"] * 10)
    results, unlike = finetune(["good cat"] * 20 + random_texts(20, words=2))
    assert 0 < results["scores"]["held_out"]["examples"] == unlike < 8 and results["seen"] == 0


@pytest.mark.parametrize("split", ["dev", "test"])
def test_a_given_split_that_repeats_training_rows_is_also_scored_without_them(gpt1, pretrained, tmp_path, split):
    texts, data, out = random_texts(40), tmp_path / "data", tmp_path / "out"
    lines = [f"{a},{b},{'xy'[n % 2]}\n" for n, (a, b) in enumerate(zip(texts[::2], texts[1::2], strict=True))]
    swapped = [re.sub("(.*),(.*),", r"\2,\1,", line) for line in lines[:3]]
    data.mkdir()
    files = {"train": lines[:12], "dev": lines[12:], split: swapped + lines[12:], "new": lines[12:]}
    for name, rows in files.items():
        (data / f"{name}.csv").write_text("a,b,label\n" + "".join(rows))
    trained = gpt1("finetune", "similarity", data, "--text=a,b", "--model", pretrained, "--out", out, "--epochs=1")
    for printed in trained.out, gpt1("evaluate", out, data).out:
        assert f"{split}: 3 of the 11 examples were trained on" in printed
        assert re.search(rf"{split}, unseen +8 ", printed)
    predictor = tasks.load(out)
    alone = tasks.evaluate(predictor, data / "new.csv")["new"]
    assert alone.pop("seen") == 0 and tasks.evaluate(predictor, data)[split]["unseen"] == alone
    assert "12 of the 12 examples were trained on" in gpt1("evaluate", out, data / "train.csv").out


def test_training_rows_in_the_dev_set_do_not_pick_the_epoch(pretrained, tmp_path):
    rows = [Example((text,), ("no", "yes")[n % 2]) for n, text in enumerate(random_texts(23))]
    options = {"model": pretrained, "lr": 0.01, "batch_size": 8, "epochs": 4}
    clean = tasks.finetune(KINDS["classification"], rows[:16], tmp_path / "clean", dev=rows[16:], **options)
    leaky = tasks.finetune(KINDS["classification"], rows[:16], tmp_path / "leaky", dev=rows, **options)
    assert (leaky["seen"], leaky["epochs"], leaky["best_epoch"]) == (16, clean["epochs"], clean["best_epoch"])


def test_what_an_earlier_fine_tuning_saw_counts_too(pretrained, tmp_path):
    rows = [Example((text,), ("no", "yes")[n % 2]) for n, text in enumerate(random_texts(12))]
    tasks.finetune(KINDS["classification"], rows[:4], tmp_path / "a", model=pretrained, dev=rows, epochs=1)
    again = tasks.finetune(KINDS["classification"], rows[4:6], tmp_path / "b", model=tmp_path / "a", dev=rows, epochs=1)
    assert again["seen"] == 6


def test_one_class_for_every_row_is_said_and_set_beside_the_majority(pretrained, tmp_path, capsys):
    task = dataclasses.replace(KINDS["classification"], metric="f1")
    train = [one._replace(label="no") for one in examples("classification", 32)]
    dev = [Example((text,), label) for text, label in zip(random_texts(4, 9), ["yes"] * 3 + ["no"], strict=True)]
    results = tasks.finetune(task, train, tmp_path, model=pretrained, dev=dev, lr=0.03, batch_size=8)
    assert (results["f1"], results["majority_score"], results["scores"]["dev"]["majority"]) == (0, 6 / 7, 3 / 4)
    printed = capsys.readouterr().out
    assert "dev: the model predicts 'no' for every example" in printed
    assert re.search(r"f1 +majority.*\n.*\n *dev +4 +0 +0\.0 +85\.7", printed)
