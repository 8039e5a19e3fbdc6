"""Under a `datasets.ClassLabel`, classes go by name, and -1 is no class."""

import pytest

from gpt1 import tasks
from gpt1.tasks.reading.splits import read_splits

datasets = pytest.importorskip("datasets")

OWN = tasks.Task("classification", "sentence")


def table(names, ids):
    """Each text starts with its class's name."""
    texts = [f"{names[id] if id >= 0 else 'none'} {row}" for row, id in enumerate(ids)]
    columns = dict.fromkeys(["sentence", "premise", "hypothesis", "sentence1", "sentence2"], texts) | {"label": ids}
    return datasets.Dataset.from_dict(columns).cast_column("label", datasets.ClassLabel(names=names))


def meanings(examples):
    return {(one.texts[0].split()[0], one.label) for one in examples}


@pytest.fixture(params=["in memory", "Parquet", "save_to_disk"])
def stored(request, tmp_path):
    def stored(**splits):
        if request.param == "in memory":
            return datasets.DatasetDict(splits)
        if request.param == "save_to_disk":
            datasets.DatasetDict(splits).save_to_disk(tmp_path)
        else:
            for name, split in splits.items():
                split.to_parquet(tmp_path / f"{name}.parquet")
        return tmp_path

    return stored


def test_mnli_in_another_order_than_the_hubs(stored):
    names = ["contradiction", "neutral", "entailment"]
    assert meanings(tasks.read("mnli", stored(train=table(names, [0, 1, 2])))) == set(zip(names, names, strict=True))


@pytest.mark.parametrize(
    ("task", "names", "labels"),
    [
        (OWN, ["sad", "happy"], ("sad", "happy")),  # in their own order, so that F1 is still that of id 1
        (OWN, ["1", "0"], ("1", "0")),
        (tasks.TASKS["sst2"], ["negative", "positive"], ("0", "1")),
        (tasks.TASKS["sst2"], ["neg", "pos"], ("0", "1")),
        (tasks.Task("classification", "sentence", labels=("0", "1")), ["sad", "happy"], ("0", "1")),
        (tasks.Task("classification", "sentence", regression=True), ["low", "high"], (0.0, 1.0)),
        (tasks.Task("classification", "sentence", regression=True), ["1", "5"], (1.0, 5.0)),
    ],
)
def test_splits_whose_names_are_in_opposite_orders(stored, task, names, labels):
    data = stored(train=table(names, [0, 1]), validation=table(names[::-1], [0, 1]), test=table(names, [1, 0]))
    splits = read_splits(task, data)
    assert splits.task.labels == (() if task.regression else labels)
    for part in splits.train, *splits.dev.values(), *splits.test.values():
        assert meanings(part) == set(zip(names, labels, strict=True))


def test_sst2s_1_is_positive_whatever_the_order():
    assert meanings(tasks.read("sst2", table(["positive", "negative"], [0, 1]))) == {
        ("positive", "1"),
        ("negative", "0"),
    }


def test_names_that_are_not_the_tasks_are_refused():
    with pytest.raises(ValueError, match="'label' is 'no'; it must be one of entailment, not_entailment"):
        tasks.read("rte", table(["no", "yes"], [0, 1]))


def test_minus_one_is_unlabelled(stored, caplog):
    names = ["sad", "happy"]
    data = stored(train=table(names, [0, -1, 1]), validation=table(names, [-1, 1]), test=table(names, [-1, -1]))
    splits = read_splits(OWN, data)
    assert (splits.task.labels, len(splits.train), len(splits.dev["dev"]), splits.test) == (tuple(names), 2, 1, {})
    assert "skipped 1 row(s) labelled '-1'" in caplog.text
    assert len(tasks.read(OWN, data, "train", labelled=False)) == 3
