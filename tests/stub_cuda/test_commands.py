"""The commands and the benchmarks, as they run on a GPU. Every value that they read back is zero."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import gpt1
from tests.stub_cuda.observe import counting
from tests.stub_cuda.support import VOCAB, on_gpu
from tests.training.support import command, metrics

ROOT = Path(__file__).parents[2]
TEXT = (ROOT / "LICENSE").read_text()


def run(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, counting() as seen:
        status = command(*words)
    assert status == 0
    return out.getvalue(), seen


def saved_model(folder):
    """One layer of the paper's width, so that its kernels are the ones that other tests have compiled."""
    gpt1.Tokenizer.train([TEXT], 300).save_pretrained(folder)
    on_gpu(gpt1.GPT, gpt1.Config(n_layer=1)).cpu().save_pretrained(folder)
    return folder


def test_pretrain_replays_a_graph(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 200)
    flags = "--model", saved_model(tmp_path / "model"), "--steps", 12, "--eval-every", 6, "--out", tmp_path / "run"
    out, seen = run("pretrain", tmp_path / "text.txt", *flags)
    assert "Backend: triton, in bfloat16 on 1 x Stub H100" in out and "Sample:" in out
    assert len(metrics(tmp_path / "run")) == 12 and "mfu" in metrics(tmp_path / "run")[-1]
    assert seen.captures <= 3 and seen.replays >= 8  # before and after an evaluation, and for the sample


def on_a_t4(work, folder, *arguments):
    """Call a function of this file in a process whose card is a T4, with its memory. A lost graph is an error."""
    script = f"import pathlib, {__name__} as t; t.{work.__name__}(pathlib.Path({str(folder)!r}), *{arguments!r})"
    words = [sys.executable, "-W", "error:the step runs without", "-c", script]
    done = subprocess.run(words, cwd=ROOT, env=os.environ | {"STUB_CARD": "t4"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def pretrain_the_papers_model(folder, *flags):
    (folder / "text.txt").write_text(TEXT * 1000)
    gpt1.Tokenizer.train([TEXT], 300).save_pretrained(folder / "vocabulary")
    flags += "--preset", "gpt1", "--tokenizer", folder / "vocabulary", "--steps", 5, "--held-out", 0.1
    with (
        mock.patch.object(gpt1.Tokenizer, "__len__", return_value=VOCAB),
        mock.patch("gpt1.training.pretraining.GPT", lambda *args, **kwargs: on_gpu(gpt1.GPT, *args, **kwargs)),
        mock.patch("gpt1.training.run.Run.save"),  # gigabytes of zeros
        mock.patch.object(gpt1.GPT, "save_pretrained"),
    ):
        out, seen = run("pretrain", folder / "text.txt", *flags, "--out", folder / "run")
    assert "in float16 on 1 x Stub T4" in out and seen.replays >= 2 and "held_out_loss" in metrics(folder / "run")[-1]


@pytest.mark.parametrize("flag", ["--fused", pytest.param("--no-fused", marks=pytest.mark.exhaustive)])
def test_the_papers_pretraining_fits_a_t4_with_its_graph_and_its_evaluation(tmp_path, flag):
    on_a_t4(pretrain_the_papers_model, tmp_path, flag)


def finetune_on_ever_longer_texts(folder):
    from gpt1.tasks.finetuning.job import TaskJob

    words = TEXT.replace(",", "").replace('"', "").split() * 4
    rows = [f"{i} {' '.join(words[: 200 if i < 320 else 500])},{'ny'[i % 2]}" for i in range(512)]
    (folder / "data.csv").write_text("\n".join(["text,label", *rows]))

    def rising(job, step):
        return sorted(job.train, key=lambda example: example.size)[56 * step : 56 * (step + 1)]

    with mock.patch.object(TaskJob, "examples", rising), mock.patch("gpt1.training.run.Run.save"):
        flags = "--preset", "gpt1", "--epochs", 1, "--batch-size", 56, "--micro-batch-size", 56, "--out", folder / "run"
        _, seen = run("finetune", "classification", folder / "data.csv", *flags)
    assert seen.replays and (folder / "run/results.json").exists()


@pytest.mark.exhaustive
def test_finetuning_finishes_on_a_t4_though_its_graphs_pool_would_leave_no_room(tmp_path):
    on_a_t4(finetune_on_ever_longer_texts, tmp_path)


def test_finetune_then_predict(tmp_path):
    words = TEXT.replace(",", "").replace('"', "").split()
    rows = [f"{' '.join(words[i % 90 : i % 90 + 5 + i % 17])},{'ny'[i % 2]}" for i in range(400)]
    (tmp_path / "data.csv").write_text("\n".join(["text,label", *rows]))
    flags = "--model", saved_model(tmp_path / "model"), "--epochs", 1, "--batch-size", 8, "--out", tmp_path / "run"
    _, seen = run("finetune", "classification", tmp_path / "data.csv", *flags)
    assert seen.triton_kernels > 50 and json.loads((tmp_path / "run/results.json").read_text())["best_epoch"] == 1
    assert 1 < seen.captures <= 8 and seen.replays >= 40 - 3 - seen.captures
    out, seen = run("predict", tmp_path / "run", tmp_path / "data.csv")
    assert len(out.splitlines()) == 401 and seen.triton_kernels


def test_generate_replays_a_graph(tmp_path):
    out, seen = run("generate", saved_model(tmp_path), "the software is", "--max-new-tokens", 20)
    assert out.startswith("the software is") and seen.captures == 1 and seen.replays >= 18


def benchmark_rows(folder, selection, *files):
    """There is no CUPTI here, so no kernel profile; and a loss that reads as zero is not `isfinite`."""
    script = """
import sys, pytest, torch, bench.measure
bench.measure.kernel_profile = lambda *_, **__: []
torch.Tensor.isfinite = lambda x: torch.isfinite(x) if x.ndim else True
sys.exit(pytest.main(sys.argv[1:]))
"""
    words = *(f"bench/{file}" for file in files), "--benchmark-only", "-k", selection, "--report", folder
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    command = [sys.executable, "-c", script, *words, "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    rows = json.loads((folder / "report.json").read_text())["rows"]
    assert all("seconds" in row for row in rows), rows
    return rows


@pytest.mark.parametrize(
    "selection",
    ["fused or drop_in or sdpa_eager", pytest.param("reference or transformers_eager", marks=pytest.mark.exhaustive)],
)
def test_the_benchmarks_step_rows(selection, tmp_path):
    rows = benchmark_rows(tmp_path, selection, "test_step.py")
    assert len(rows) == 2 * len(selection.split(" or "))
    assert sum("as one CUDA graph" in row["group"] for row in rows) == len(rows) // 2


@pytest.mark.exhaustive
def test_the_other_benchmarks_rows(tmp_path):
    selection = "not compiled and (not test_generate or gpt1])"  # transformers' loop needs values to end
    files = "test_finetune.py", "test_optimizer.py", "test_gpt2.py", "test_generate.py"
    assert len(benchmark_rows(tmp_path, selection, *files)) == 6 + 3 + 6 + 2
