"""`gpt1 reproduce`, and the paper's three analyses."""

import json
import re
import signal
from statistics import median

import pytest

from gpt1 import tasks
from gpt1.tasks.finetuning.job import TaskJob
from gpt1.tasks.finetuning.reproduction import PLOTS, plot_analyses
from tests.tasks import layouts


@pytest.fixture
def folder(tmp_path):
    for task, name in ("stsb", "glue/STS-B"), ("mnli", "glue/MNLI"), ("storycloze", "story_cloze"):
        layouts.write(task, tmp_path / "data" / name)
    return tmp_path / "data"


def test_it_continues_after_an_interruption_and_prints_medians(gpt1, pretrained, folder, tmp_path, monkeypatch):
    loss, calls, out = TaskJob.loss, iter(range(1, 99)), tmp_path / "out"

    def stopping_loss(*arguments):
        if next(calls) == 5:
            signal.raise_signal(signal.SIGINT)
        return loss(*arguments)

    monkeypatch.setattr(TaskJob, "loss", stopping_loss)
    command = ["reproduce", folder, "--model", pretrained, "--out", out, "--seeds=3", "--epochs=2"]
    gpt1(*command, status=130)
    printed = gpt1(*command).out
    assert next(calls) == 3 * 3 * 2 + 1  # no step was run twice
    assert printed.count("Kept epoch") == 7  # and no finished run scored again

    rows = json.loads((out / "summary.json").read_text())["rows"]
    splits = [("stsb", "dev"), ("mnli", "dev_matched"), ("mnli", "dev_mismatched"), ("storycloze", "test")]
    assert [(row["task"], row["split"]) for row in rows] == splits
    scores = [json.loads((out / f"stsb/seed-{seed}/results.json").read_text())["pearson"] for seed in range(3)]
    assert (rows[0]["scores"], rows[0]["median"], len(set(scores))) == (scores, median(scores), 3)
    low, middle, high = (f"{100 * score:.1f}" for score in sorted(scores))
    assert re.search(rf"stsb +dev +pearson +4 +3 +{middle} +{low} to {high} +82\.0", printed)
    assert "epochs is 1, but was 2" in gpt1(*command, "--epochs=1", status=None).status


def test_the_analyses_change_one_setting_each_and_are_drawn(gpt1, pretrained, folder, tmp_path, drawn):
    flags = ["--tasks=STS-B", "--seeds=7,", "--transfer-layers=0", "--ablate-lm", "--epochs=1"]
    printed = gpt1("reproduce", folder, "--model", pretrained, "--out", tmp_path, *flags).out
    assert "stsb, 0 layers" in printed and "stsb, no LM loss" in printed
    settings = {run.name: tasks.load(run).origin["settings"] for run in (tmp_path / "stsb").iterdir()}
    assert {name: (one["seed"], one["transfer_layers"], one["lm_weight"]) for name, one in settings.items()} == {
        "seed-7": (7, None, 0.5),
        "layers-0-seed-7": (7, 0, 0.5),
        "no-lm-seed-7": (7, None, 0),
    }
    whole, bare, no_lm = (100 * row["median"] for row in json.loads((tmp_path / "summary.json").read_text())["rows"])
    assert drawn["transfer_layers.png"].lines[0].get_xydata().tolist() == [[0, bare], [1, whole]]
    assert [bar.get_width() for bar in drawn["auxiliary_loss.png"].patches] == [whole, no_lm]
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in PLOTS)


def test_nothing_is_drawn_without_an_analysis(tmp_path):
    row = {"task": "rte", "split": "dev", "metric": "accuracy", "transfer_layers": None, "auxiliary_loss": True}
    plot_analyses([row], 12, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": ["rte"]}, "has no folder for rte, only for stsb, mnli, storycloze"),
        ({"transfer_layers": [0, 2]}, "transfer_layers is 2; it must be from 0 to 1"),
        ({"seeds": [0, -1]}, "seed is -1"),
        ({"out": "mine"}, r"already holds summary\.json"),
    ],
)
def test_a_mistake_stops_it_before_the_first_run(pretrained, folder, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/summary.json").write_text("{}")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        tasks.reproduce(folder, **{"out": "out", "model": pretrained} | options)
    assert not list(tmp_path.rglob("seed-*"))


def test_zero_shot_scores_along_a_pretraining_run(gpt1, pretrained, folder, tmp_path, drawn):
    layouts.write("cola", folder / "CoLA")
    (text := tmp_path / "text.txt").write_text("The good cat sat on a mat. " * 40)
    flags = ["--model", pretrained, "--steps=4", "--eval-every=2", "--context=8", "--batch-size=2", "--held-out=0"]
    gpt1("pretrain", text, *flags, "--out", out := tmp_path / "run", "--zero-shot", folder)
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    for task, name, metric in ("cola", "CoLA", "matthews"), ("storycloze", "story_cloze", "accuracy"):
        scores = [line[key] for line in lines if (key := f"zero_shot_{task}_{metric}") in line]
        assert scores[1:] == [tasks.evaluate(tasks.load(out, task), folder / name, "dev")["dev"][metric]]
        curves = {line.get_label(): line.get_xydata().tolist() for line in drawn["zero_shot.png"].lines}
        assert curves[f"zero_shot_{task}_{metric}"] == [[2, scores[0]], [4, scores[1]]]
