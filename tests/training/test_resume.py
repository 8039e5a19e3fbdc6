import json
import random
import signal
import subprocess
import sys
import time

import pytest
from safetensors.torch import save_file

from gpt1.training import run as runs
from gpt1.training.loop import Options, open_run
from tests.training.support import (
    RandomTokens,
    assert_same_run,
    checkpoint,
    child_environment,
    fit,
    metrics,
    pretrain,
    pretrain_words,
)


def stop_after_three(folder, **settings):
    with pytest.raises(SystemExit) as stop:
        fit(folder, RandomTokens(stop_after=3), **settings)
    assert stop.value.code == 128 + signal.SIGTERM
    assert len(metrics(folder)) == 3


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_three_steps_and_three_more_equal_six(tmp_path, precision):
    settings = {"dropout": 0.1, "precision": precision}
    fit(tmp_path / "whole", **settings)
    stop_after_three(tmp_path / "parts", **settings)
    fit(tmp_path / "parts", **settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_the_kernels_dropout_resumes_exactly_too(tmp_path, kernels, device):
    settings = {"dropout": 0.1, "steps": 2, "device": device.type}
    fit(tmp_path / "whole", RandomTokens(1), **settings)
    with pytest.raises(SystemExit):
        fit(tmp_path / "parts", RandomTokens(1, stop_after=1), **settings)
    fit(tmp_path / "parts", RandomTokens(1), **settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_lines_written_after_the_checkpoint_are_not_repeated(tmp_path):
    stop_after_three(tmp_path)
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 4, "loss": 1.0}\n{"step": 5, "lo')
    fit(tmp_path)
    assert [line["step"] for line in metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]


def test_a_crash_before_any_checkpoint_starts_again(tmp_path):
    class Crashes(RandomTokens):
        def evaluate(self, model, step):
            return {"score": 1 / (4 - step)}

    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "parts", Crashes())
    assert len(metrics(tmp_path / "parts")) == 3
    fit(tmp_path / "parts")
    fit(tmp_path / "whole")
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    folder = tmp_path / "parts"
    stop_after_three(folder)
    before, files = (folder / runs.CHECKPOINT).read_bytes(), sorted(folder.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="earlier checkpoint is intact"):
            fit(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ((folder / runs.CHECKPOINT).read_bytes(), sorted(folder.iterdir())) == (before, files)
    fit(folder)
    fit(tmp_path / "whole")
    assert_same_run(folder, tmp_path / "whole")


def test_conflicts_are_named_and_options_may_change(tmp_path):
    stop_after_three(tmp_path)
    with pytest.raises(ValueError, match=r"lr is 0\.5, but was 0\.001; seed is 1, but was 0"):
        fit(tmp_path, lr=0.5, seed=1)
    fit(tmp_path, options=Options(micro_batch_size=1, save_minutes=0))
    assert len(metrics(tmp_path)) == 6


def test_a_second_run_in_one_folder_is_refused(tmp_path):
    with open_run(tmp_path, "cpu"), pytest.raises(ValueError, match="another run is using"):
        fit(tmp_path)


def test_a_newer_or_damaged_checkpoint_is_refused_and_kept(tmp_path):
    stop_after_three(tmp_path)
    path, tensors = tmp_path / runs.CHECKPOINT, checkpoint(tmp_path)
    whole = path.read_bytes()
    save_file(tensors, path, {"gpt1.run": json.dumps({"format": runs.FORMAT + 1})})
    for content, cause in [(path.read_bytes(), "has format 2"), (whole[:-100], "is damaged"), (b"", "is damaged")]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"checkpoint.safetensors {cause}"):
            fit(tmp_path)
        assert (path.read_bytes(), len(metrics(tmp_path))) == (content, 3)


def test_tuning_choices_come_back_on_resuming_and_on_request(tmp_path, text, monkeypatch):
    choices, restored = {"kernel": {"tile": 64}}, []
    monkeypatch.setattr(runs, "tuning_choices", lambda: choices)
    monkeypatch.setattr(runs, "restore_tuning", restored.append)
    stop_after_three(tmp_path / "first")
    assert restored == []
    fit(tmp_path / "first")
    assert restored == [choices]
    assert pretrain(text, out=tmp_path / "second", tuning=tmp_path / "first") == 0
    assert restored == [choices, choices]
    assert "nowhere" in pretrain(text, out=tmp_path / "third", tuning=tmp_path / "nowhere")


def start(text, folder, **flags):
    words = [sys.executable, "-m", "gpt1", *pretrain_words(text, out=folder, **flags)]
    return subprocess.Popen(words, env=child_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for_step(process, folder, step):
    log = folder / "metrics.jsonl"
    while not log.exists() or log.read_bytes().count(b"\n") < step:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_saves_on_a_signal_and_resumes_exactly(tmp_path, text, finished, monkeypatch, capsys, number):
    with monkeypatch.context() as patch:
        patch.setattr(
            "gpt1.training.monitor.Monitor._show", lambda _, step, *rest: step == 2 and signal.raise_signal(number)
        )
        assert pretrain(text, out=tmp_path) == 128 + number
    assert "Stopped and saved after step 3" in capsys.readouterr().out
    assert pretrain(text, out=tmp_path) == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    assert_same_run(tmp_path, finished)
    assert (tmp_path / "model.safetensors").read_bytes() == (finished / "model.safetensors").read_bytes()


@pytest.mark.exhaustive
def test_twenty_kills_end_in_the_same_weights(tmp_path, text):
    """Most of the run's time goes on saving, so many of the kills land in a save. Two land before the first step."""
    flags, draw = {"steps": 1500, "save_minutes": 0.0005, "eval_every": 50}, random.Random(0)
    killed, alone = tmp_path / "killed", tmp_path / "alone"
    for kill in range(20):
        log = killed / "metrics.jsonl"
        logged = log.read_bytes().count(b"\n") if log.exists() else 0
        with start(text, killed, **flags) as process:
            try:
                if kill < 2:
                    while not killed.exists() and process.poll() is None:
                        time.sleep(0.005)
                else:
                    wait_for_step(process, killed, logged + draw.randint(1, 20))
                time.sleep(draw.uniform(0, 0.3))
            finally:
                process.kill()
        assert process.returncode == -signal.SIGKILL
    with open_run(killed, "cpu") as run:
        assert 0 < run.step < flags["steps"]
    for folder in (killed, alone):
        with start(text, folder, **flags | {"save_minutes": 10}) as process:
            output = process.communicate()[0]
        assert process.returncode == 0, output
    assert_same_run(killed, alone)
    assert (killed / "model.safetensors").read_bytes() == (alone / "model.safetensors").read_bytes()
