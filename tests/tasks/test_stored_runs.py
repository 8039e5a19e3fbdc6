"""Folders of earlier releases, in `released_run`: commit 30ae34a wrote `run`, and ed14c2c the other two.

The unfinished ones were stopped after step 2. The expected losses are those that they logged when left alone.
"""

import dataclasses
import json
import shutil
from functools import partial
from pathlib import Path

import pytest

import gpt1
from gpt1 import tasks
from gpt1.training.presets import PRESETS
from tests.tasks.support import logged

TASK = tasks.Task("classification", "text")


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(Path(__file__).with_name("released_run"), tmp_path / "old")


def test_a_run_goes_on_with_its_token_mean_and_learning_rate(old, tmp_path):
    losses = [3.26609, 3.67069, 3.32076, 3.25332, 3.53683, 3.45754]
    options = {"model": old / "model", "batch_size": 4, "epochs": 2, "dropout": 0, "device": "cpu"}
    finetune = partial(tasks.finetune, TASK, old / "data.csv", **options)
    with pytest.raises(ValueError, match="lm_mean is sequence, but was token"):
        finetune(old / "run", lm_mean="sequence")
    finetune(old / "run")
    assert logged(old / "run", "loss") == pytest.approx(losses, rel=1e-5)
    finetune(tmp_path / "new", lr=6.25e-5)
    assert logged(tmp_path / "new", "loss")[2:] != pytest.approx(losses[2:], rel=1e-3)


def test_a_run_from_scratch_goes_on_with_its_split_class_ids_and_auxiliary_loss(old, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    config = gpt1.Config(150, 8, n_embd=8, n_layer=1, n_head=1, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    monkeypatch.setitem(PRESETS, "tiny", dataclasses.replace(PRESETS["tiny"], config=config))
    rows = {"text": ["good cat", "bad dog", "the mat", "a good dog", "a bad cat"] * 3, "label": [1, 0, -1, 1, 0] * 3}
    data = datasets.Dataset.from_dict(rows).cast_column("label", datasets.ClassLabel(names=["sad", "happy"]))
    finetune = partial(tasks.finetune, TASK, data, preset="tiny", batch_size=4, epochs=2, dropout=0, device="cpu")

    results = finetune(old / "scratch")
    losses = [3.62877, 3.58546, 3.57893, 3.59132, 3.56859, 3.59523]
    assert logged(old / "scratch", "loss") == pytest.approx(losses, rel=1e-5)
    assert (results["accuracy"], results["seen"]) == (2 / 3, 3)  # its leak is now reported
    assert tasks.load(old / "scratch").task.labels == ("-1", "0", "1")
    assert finetune(old / "scratch") == results

    assert finetune(tmp_path / "new")["seen"] == 0
    assert tasks.load(tmp_path / "new").task.labels == ("sad", "happy")


def test_a_finished_reproduction_predicts_and_takes_another_seed(old, tmp_path):
    out, run = old / "reproduced", old / "reproduced/sst2/seed-0"
    predictor = tasks.load(run, device="cpu")
    expected = [("1", pytest.approx(0.553265, rel=1e-5)), ("0", pytest.approx(0.795307, rel=1e-5))]
    assert [one[:2] for one in predictor.predict(["good cat", "bad"])] == expected

    (data := tmp_path / "data/SST-2").mkdir(parents=True)
    text = (old / "data.csv").read_text().replace("text,", "sentence,").replace(",no", ",0").replace(",yes", ",1")
    (data / "train.csv").write_text(text)
    assert "seen" not in tasks.evaluate(predictor, data, "train")["train"]  # the folder has no record of it

    results, (before,) = (run / "results.json").read_bytes(), json.loads((out / "summary.json").read_text())["rows"]
    (after,) = tasks.reproduce(data, out, model=old / "model", seeds=[0, 1], epochs=1, device="cpu")
    assert (after["seeds"], after["scores"][:1]) == ([0, 1], before["scores"])
    assert (run / "results.json").read_bytes() == results
    again = tasks.finetune("sst2", data, run, model=old / "model", epochs=1, device="cpu")
    assert again["accuracy"] == json.loads(results)["accuracy"]
