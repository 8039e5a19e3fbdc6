"""Whole runs through the Python API."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import gpt1
from gpt1 import tasks
from gpt1.tasks import Example, Predictor, Task
from gpt1.tasks.finetuning.job import TaskJob
from gpt1.tasks.finetuning.settings import Settings, defaults_for
from gpt1.training.presets import PRESETS
from gpt1.training.world import World
from tests.tasks.support import KINDS, examples, logged


@pytest.fixture
def finetune(pretrained, tmp_path):
    def finetune(kind="classification", out="out", count=16, **options):
        defaults = {"model": pretrained, "dev": examples(kind, 24, seed=1), "lr": 0.01, "batch_size": 8}
        return tasks.finetune(KINDS[kind], examples(kind, count), tmp_path / out, **defaults | options)

    return finetune


def weights(folder):
    tensors = load_file(folder / "model.safetensors") | load_file(folder / "head.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def test_the_defaults_are_the_papers():
    settings = Settings()
    recipe = settings.recipe(examples=320_000)
    assert (settings.batch_size, settings.epochs, settings.lm_weight, settings.dropout) == (32, 3, 0.5, 0.1)
    assert (recipe.steps, recipe.warmup, recipe.lr, recipe.schedule) == (30_000, 60, 6.25e-5, "linear")
    assert (recipe.weight_decay, recipe.clip) == (0.01, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_learns_and_its_folder_predicts_alone(kind, finetune, pretrained, tmp_path):
    shutil.copytree(pretrained, tmp_path / "source")
    results = finetune(kind, count=320, batch_size=16, model=tmp_path / "source")
    assert results[results["metric"]] > 0.95
    assert json.loads((tmp_path / "out/results.json").read_text()) == results

    shutil.rmtree(tmp_path / "source")
    predictor = Predictor.from_pretrained((tmp_path / "out").rename(tmp_path / "moved"))
    unseen = examples(kind, 10, seed=2)
    found = [prediction.label for prediction in predictor.predict(unseen)]
    assert found == [pytest.approx(one.label, abs=500) if kind == "regression" else one.label for one in unseen]
    assert gpt1.GPT.from_pretrained(tmp_path / "moved").config.vocab_size == len(predictor.tokenizer) + 3


@pytest.mark.parametrize("kind", ["similarity", "regression"])
def test_swapping_a_pair_changes_nothing(kind, finetune, tmp_path):
    finetune(kind, epochs=1, context=8)
    predictor, pairs = tasks.load(tmp_path / "out"), [one.texts for one in examples(kind, 20)]
    predictions = predictor.predict(pairs)
    assert predictions == predictor.predict([pair[::-1] for pair in pairs])
    assert {prediction.cut for prediction in predictions} == {True, False}


def test_from_scratch_at_a_quarter_of_the_presets_rate_and_on_the_tasks_loss_alone(finetune, tmp_path):
    finetune(model=None, preset="tiny", lr=None, epochs=1)
    assert max(logged(tmp_path / "out", "lr")) == pytest.approx(PRESETS["tiny"].lr / 4)
    predictor = tasks.load(tmp_path / "out")
    assert len(predictor.tokenizer.encode("good cat")) == 2
    assert min(predictor.specials) >= len(predictor.tokenizer)  # so no text can spell one
    assert logged(tmp_path / "out", "loss") == logged(tmp_path / "out", "task_loss")


@pytest.mark.exhaustive
def test_from_scratch_the_defaults_learn_sst2(data, tmp_path):
    results = tasks.finetune("sst2", data / "tasks/SST-2", tmp_path, preset="tiny", limit=4000)
    assert results["accuracy"] > results["majority_score"] + 0.15


def test_an_epoch_sees_each_example_once_in_a_new_order():
    job = TaskJob(SimpleNamespace(world=World(torch.device("cpu"))), None, list(range(10)), {}, Settings(batch_size=4))
    first, second = ([one for step in steps for one in job.examples(step)] for steps in (range(3), range(3, 6)))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_the_best_epoch_is_kept(finetune, tmp_path):
    """The dev labels are the opposite of the training set's, so learning makes the score worse."""
    dev = [one._replace(label={"yes": "no", "no": "yes"}[one.label]) for one in examples("classification", 24, 1)]
    results = finetune(dev=dev, count=160, batch_size=16, epochs=6)
    assert results["accuracy"] == max(results["epochs"]) > results["epochs"][-1]
    assert results["epochs"][results["best_epoch"] - 1] == results["accuracy"]
    assert tasks.evaluate(tasks.load(tmp_path / "out"), dev)["examples"]["accuracy"] == results["accuracy"]


def test_cut_inputs_are_counted(finetune, capsys):
    results = finetune(context=5, epochs=1)
    train, dev = (
        sum(len(one.texts[0].split()) > 3 for one in examples("classification", *n)) for n in [(16,), (24, 1)]
    )
    assert (results["train"]["cut"], results["scores"]["dev"]["cut"]) == (train, dev)
    assert f"{train} training examples were cut to fit 5 tokens" in capsys.readouterr().out


def test_without_a_dev_set_a_fifth_is_held_out(finetune, caplog):
    results = finetune(dev=None, count=20, epochs=1)
    assert (results["train"]["examples"], results["scores"]["held_out"]["examples"]) == (16, 4)
    assert "held out 4 of the 20" in caplog.text


def test_the_models_dropout_is_apart_from_the_heads(finetune, tmp_path):
    finetune(epochs=1, model_dropout=0.3, dropout=0.2)
    config = gpt1.GPT.from_pretrained(tmp_path / "out").config
    assert (config.embd_pdrop, config.attn_pdrop, config.resid_pdrop) == (0.3, 0.3, 0.3)
    assert tasks.load(tmp_path / "out").origin["settings"]["dropout"] == 0.2


def test_micro_batches_give_the_same_update(finetune, tmp_path):
    for size in 8, 3:
        finetune("choice", f"by{size}", micro_batch_size=size, dropout=0, epochs=1, precision="fp32")
    for name in "loss", "grad_norm":
        assert logged(tmp_path / "by3", name) == pytest.approx(logged(tmp_path / "by8", name), rel=1e-5)


@pytest.mark.parametrize("stop", ["interrupted", "killed"])
def test_a_resumed_run_ends_as_one_left_alone(stop, finetune, tmp_path, monkeypatch):
    """A kill after an epoch was kept, but before any checkpoint, leaves a model that the same run may replace."""
    options = {"count": 24, "model": None, "preset": "tiny", "epochs": 2, "cuda_graph": False}  # a replay calls no loss
    alone, loss, calls = finetune(out="alone", **options), TaskJob.loss, iter(range(1, 99))

    def stopping_loss(*arguments):
        if next(calls) == 5:
            signal.raise_signal(signal.SIGINT) if stop == "interrupted" else sys.exit()
        return loss(*arguments)

    monkeypatch.setattr(TaskJob, "loss", stopping_loss)
    with pytest.raises(SystemExit):
        finetune(**options)
    assert (tmp_path / "out/checkpoint.safetensors").exists() == (stop == "interrupted")
    with pytest.raises(ValueError, match=r"lm_weight is 0\.5, but was 0"):
        finetune(**options, lm_weight=0.5)
    assert finetune(**options) == alone == finetune(**options)
    assert next(calls) == (7 if stop == "interrupted" else 12)
    assert logged(tmp_path / "out", "loss") == logged(tmp_path / "alone", "loss")
    assert torch.equal(weights(tmp_path / "out"), weights(tmp_path / "alone"))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_run_that_resumes_on_another_backend_is_told_so(backend, finetune, monkeypatch, capsys):
    options, loss = {"count": 24, "model": None, "preset": "tiny", "epochs": 1}, TaskJob.loss

    def interrupted_loss(*arguments):
        signal.raise_signal(signal.SIGINT)
        return loss(*arguments)

    with monkeypatch.context() as first, pytest.raises(SystemExit):
        first.setattr("gpt1.training.loop.backend_name", lambda *arguments: backend)
        first.setattr(TaskJob, "loss", interrupted_loss)
        finetune(**options)
    monkeypatch.setenv("GPT1_BACKEND", "torch")
    finetune(**options)
    assert ("The backend was triton and is now torch" in capsys.readouterr().out) == (backend == "triton")


@pytest.mark.exhaustive
def test_two_processes_under_torchrun_equal_one(pretrained, tmp_path):
    """The last batch has one example, so one process has none of its own."""
    rows = [{"text": one.texts[0], "label": one.label} for one in examples("classification", 26)]
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"model": pretrained, "batch_size": 5, "epochs": 2, "lr": 3e-3, "dropout": 0, "device": "cpu"}
    one = tasks.finetune(Task("classification", "text"), data, tmp_path / "one", **options)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = ["-m", "gpt1", "finetune", "classification", data, "--out", tmp_path / "two"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([*torchrun, *command], env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Kept epoch") == done.stderr.count("held out 5 of the 26") == 1
    assert json.loads((tmp_path / "two/results.json").read_text()) == one
    for name in "loss", "grad_norm":
        assert logged(tmp_path / "two", name) == pytest.approx(logged(tmp_path / "one", name), rel=1e-5)


def test_a_fine_tuned_model_can_be_fine_tuned_again(finetune, tmp_path, caplog):
    finetune(out="first", epochs=1)
    finetune("choice", model=tmp_path / "first", epochs=1)
    first, second = tasks.load(tmp_path / "first"), tasks.load(tmp_path / "out")
    assert (first.specials, first.model.gpt.config) == (second.specials, second.model.gpt.config)
    assert "first has a head for classification, so a new head is trained" in caplog.text
    tasks.finetune(
        Task("classification", "text"),
        [{"text": text, "label": label} for text, label in zip("abcd", "xyxy", strict=True)],
        tmp_path / "third",
        model=tmp_path / "first",
        epochs=1,
    )
    assert "first has a head for the labels no, yes, so a new head is trained" in caplog.text


def test_no_other_model_is_overwritten(finetune, pretrained, tmp_path):
    shutil.copytree(pretrained, tmp_path / "source")
    with pytest.raises(ValueError, match="holds a model that this run would overwrite"):
        finetune(out="source", model=tmp_path / "source")
    finetune(epochs=1)
    kept = weights(tmp_path / "out")
    with pytest.raises(ValueError, match=r"other settings: data is \w+, but was"):
        finetune(epochs=1, count=15)
    assert torch.equal(weights(tmp_path / "out"), kept)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "pass either --model"),
        ({"preset": "tiny"}, "pass either --model"),
        ({"context": 161}, "context is 161; the model has 160 positions"),
        ({"epochs": 0}, "epochs is 0; it must be from 1 to"),
        ({"lm_weight": float("nan")}, "lm_weight is nan"),
        ({"lm_weight": 1e30}, "lm_weight is 1e"),
        ({"lr": 1e30}, "lr is 1e"),
        ({"transfer_layers": 2}, "transfer_layers is 2; it must be from 0 to 1"),
        ({"model": None, "preset": "tiny", "transfer_layers": 0}, "--transfer-layers needs --model"),
        ({"model": None, "preset": "tiny", "context": 10**12}, "GiB to train"),
        ({"count": 1}, "at least 2 are needed"),
        ({"dev": [Example(("a",), "maybe")]}, "example 0: 'label' is 'maybe'; it must be one of no, yes"),
        ({"dev": [Example(("a", "b"), "no")]}, "example 0 has 2 text"),
        ({"kind": "choice", "dev": [Example(("a", "b"), "A", ("cat", "cat " * 200))]}, "a choice has 200 tokens"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(finetune, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        finetune(**options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("task.json", '{"format": 3}', "has format 3; this release reads up to 2"),
        ("task.json", '{"format": 1, "ta', r"task\.json is damaged"),
        ("head.safetensors", "", r"head\.safetensors is damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_named(finetune, tmp_path, name, content, message):
    finetune(epochs=1, count=2)
    (tmp_path / "out" / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        tasks.load(tmp_path / "out")


@pytest.mark.parametrize(("width", "lr"), [(32, 1e-3), (384, 1.5e-4), (768, 6.25e-5), (1024, 6.25e-5)])
def test_the_default_learning_rate_suits_the_width(width, lr):
    assert defaults_for(gpt1.Config(n_embd=width, n_head=2)) == {"lr": lr}


def test_a_small_model_trains_at_its_own_learning_rate_and_logs_to_tensorboard(finetune, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    results = finetune(lr=None, epochs=2, tensorboard=True)
    curves = events.EventAccumulator(str(tmp_path / "out/tensorboard")).Reload()
    assert max(point.value for point in curves.Scalars("lr")) == pytest.approx(1e-3)
    assert [point.value for point in curves.Scalars("loss")] == pytest.approx(logged(tmp_path / "out", "loss"))
    assert [point.value for point in curves.Scalars("dev_accuracy")] == pytest.approx(results["epochs"])


@pytest.mark.parametrize("name", ["results.json", "head.safetensors", "tokenizer_config.json", "task.json", "loss.png"])
def test_somebody_elses_file_is_not_overwritten(finetune, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(ValueError, match=name):
        finetune(out=".")
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_nor_is_one_that_was_put_into_a_run(finetune, tmp_path):
    finetune(epochs=1)
    (tmp_path / "out/results.json").write_text('{"mine": 1}')
    with pytest.raises(ValueError, match=r"already holds results\.json"):
        finetune(epochs=1)


@pytest.mark.parametrize("kind", ["classification", "regression", "choice"])
def test_a_head_for_the_same_labels_is_kept(kind, finetune, tmp_path, caplog):
    """At a learning rate of 0, whatever the labels' order and the scores' mean."""
    finetune(kind, "first", epochs=1)
    task = dataclasses.replace(KINDS[kind], labels=("Yes", "No")) if kind == "classification" else KINDS[kind]
    tasks.finetune(task, examples(kind, 7), tmp_path / "out", model=tmp_path / "first", lr=0, epochs=1)
    first, second = (tasks.load(tmp_path / name).predict(examples(kind, 9, seed=3)) for name in ("first", "out"))
    for old, new in zip(first, second, strict=True):
        assert new.label == (pytest.approx(old.label, rel=1e-5) if kind == "regression" else old.label.title())
        assert new.confidence == pytest.approx(old.confidence)
    assert "new head" not in caplog.text


def test_only_the_first_layers_are_transferred(tokenizer, finetune, tmp_path):
    torch.manual_seed(1)
    source = gpt1.GPT(gpt1.Config(len(tokenizer), 16, n_embd=8, n_layer=3, n_head=1))
    for parameter in source.parameters():
        torch.nn.init.normal_(parameter)
    source.save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")
    finetune(model=tmp_path / "source", transfer_layers=1, lr=0, epochs=1)
    state = gpt1.GPT.from_pretrained(tmp_path / "out").state_dict()
    for name, old in source.state_dict().items():
        assert torch.equal(state[name][: len(old)], old) == (".h.1." not in name and ".h.2." not in name), name
    assert state["transformer.h.2.mlp.c_fc.weight"].std() == pytest.approx(0.02, rel=0.2)


def test_texts_that_the_vocabulary_cannot_spell_are_reported_once(pretrained, tmp_path, caplog):
    rows = [Example(("и и и cat",), "no"), Example(("и и и dog",), "yes")]
    tasks.finetune(KINDS["classification"], rows, tmp_path, model=pretrained, dev=rows, epochs=2)
    assert caplog.text.count("75% of the tokens are unknown") == 1
    tasks.load(tmp_path).predict(["и"])
    assert "100% of the tokens are unknown" in caplog.text


@pytest.mark.parametrize("kind", ["classification", "regression", "choice"])
def test_the_two_losses_and_the_dev_figures_are_logged_and_drawn(kind, finetune, tmp_path, drawn):
    """With one batch, no learning and no dropout, the training set's loss as a dev set is its task loss."""
    lines, options = [], {"lr": 0, "dropout": 0, "epochs": 2, "micro_batch_size": 3, "precision": "fp32"}
    results = finetune(kind, count=8, dev=examples(kind, 8), on_log=lines.append, **options)
    assert lines == [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    metric = f"dev_{results['metric']}"
    for line in lines:
        assert line["loss"] == pytest.approx(line["task_loss"] + 0.5 * line["lm_loss"])
        assert line["dev_loss"] == pytest.approx(line["task_loss"], rel=1e-4)
        assert (line[metric], line.get("dev_majority_score")) == (results["epochs"][0], results.get("majority_score"))
    panels = [{curve.get_label(): list(curve.get_ydata()) for curve in axes.lines} for axes in drawn["loss.png"]]
    for panel, name in (0, "task_loss"), (0, "dev_loss"), (1, "lm_loss"), (2, metric):
        assert panels[panel][name] == [line[name] for line in lines]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["classification", "choice"])
def test_a_graphed_run_in_the_gpus_16_bits_follows_a_cpus(kind, finetune, tmp_path):
    options = {"count": 32, "dev": examples(kind, 8, seed=1), "batch_size": 4, "lr": 1e-3, "dropout": 0, "epochs": 1}
    for device in "cpu", "cuda":
        finetune(kind, device, device=device, **options)
    for name in "task_loss", "lm_loss":
        assert logged(tmp_path / "cuda", name) == pytest.approx(logged(tmp_path / "cpu", name), abs=0.05)
    ours, theirs = (tasks.load(tmp_path / "cuda", device=name).predict(options["dev"]) for name in ("cuda", "cpu"))
    assert [one.confidence for one in ours] == pytest.approx([one.confidence for one in theirs], abs=0.02)
