"""The benchmark suite itself, on a tiny model. No test here looks at how long anything took."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench import bert
from bench.measure import kernel_profile, measure
from bench.workload import workloads

ROOT = Path(__file__).parents[2]
WITHOUT_TRANSFORMERS = "import sys, pytest; sys.modules['transformers'] = None; sys.exit(pytest.main())"


@pytest.fixture
def profiler(device):
    """A GPU's kernels are recorded through CUPTI, which not every installation or simulator has."""
    with torch.profiler.profile() as recorded:
        torch.ones(8, device=device).sum().item()
    if not any(event.device_type.name == device.type.upper() for event in recorded.events()):
        pytest.skip("torch.profiler records no kernel on this device")


def test_the_command_reports_without_transformers(tmp_path, device, profiler):
    steps = "(fused or sdpa_eager or transformers_eager) and plain"
    selection = f"{steps} or fused-graph or bias_gelu-both-ours"
    arguments = [
        "bench/test_step.py",
        "bench/test_ops.py",
        "--benchmark-only",
        "--tiny",
        "--batches=2",
        "-k",
        selection,
    ]
    arguments += [f"--report={tmp_path}", f"--benchmark-json={tmp_path / 'saved.json'}", "-p", "no:cacheprovider"]
    command = [sys.executable, "-c", WITHOUT_TRANSFORMERS, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("tokens/sec", "MFU", "peak MB", "kernel ms", "tiny model, 2 × 32", "transformers is not installed"):
        assert words in done.stdout
    assert "no Triton kernel was timed" in done.stdout

    ours, graph, baseline, absent, op = json.loads((tmp_path / "report.json").read_bytes())["rows"]
    assert ours["tokens_per_sec"] == pytest.approx(64 / ours["seconds"])
    assert baseline["ratio"] == pytest.approx(baseline["seconds"] / ours["seconds"])
    assert ours["peak_memory_bytes"] > 16 * (250 * 64 + 12 * 64**2)  # weights, gradients and two moments
    assert ("seconds" in graph) == (device.type == "cuda")
    assert absent["status"] == "transformers is not installed"
    assert op["group"].startswith("bias_gelu, forward and backward")
    saved = json.loads((tmp_path / "saved.json").read_bytes())
    assert {"tokens_per_sec", "mfu", "peak_memory_bytes"} <= set(saved["benchmarks"][0]["extra_info"])
    assert len(saved["report"]["rows"]) == 5
    assert "gpt1.GPT(fused=True)" in (tmp_path / "kernels.md").read_text(encoding="utf-8")
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_running_out_of_memory_is_a_row_and_other_errors_are_failures():
    (workload,) = workloads([1], [0.0], tiny=True)
    with pytest.raises(pytest.skip.Exception, match="out of memory"):
        measure(mock.MagicMock(), mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")), workload, 1)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        measure(mock.MagicMock(), mock.Mock(side_effect=RuntimeError("an illegal memory access")), workload, 1)


def test_a_profile_counts_the_launches_of_one_call_and_nothing_else(device, profiler):
    x = torch.ones(8, device=device)
    kernels = kernel_profile(lambda: x.sin_().sin_().sin_().cos_(), device, flush=8)
    assert sorted(("::sin_" in kernel["name"], kernel["launches"]) for kernel in kernels) == [(False, 1), (True, 3)]


@pytest.mark.parametrize(
    ("capability", "memory", "title"),
    [((9, 0), 85e9, "64 × 512, bfloat16"), ((8, 9), 25e9, "16 × 512, bfloat16"), ((7, 5), 15.8e9, "8 × 512, float16")],
    ids=["H100", "RTX 4090", "T4"],
)
def test_a_gpu_gets_the_batch_and_the_dtype_that_suit_it(monkeypatch, capability, memory, title):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: mock.Mock(total_memory=memory))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr("gpt1_kernels.runtime.backend._capability", lambda device: capability)
    (workload,) = workloads(None, [0.1], tiny=False)
    assert workload.title() == f"{title}, model dropout 0.1"
    assert (workload.config.n_layer, workload.config.vocab_size, workload.brief) == (12, 40_478, False)


@pytest.mark.parametrize(("task", "ratio"), [("sst2", 3.0), ("mrpc", 1.5)])
def test_seeded_lengths_are_padded_as_much_as_the_real_ones(task, ratio, monkeypatch):
    monkeypatch.delenv("GPT1_TEST_DATA", raising=False)
    lengths, kind = bert.lengths(bert.TASKS[task])
    assert kind == "seeded" and lengths.mean() == pytest.approx(bert.TASKS[task].mean, rel=0.03)
    assert bert.padding_ratio(bert.batches(lengths, 112, torch.device("cpu"))) == pytest.approx(ratio, rel=0.05)
    assert bert.padding_ratio(bert.batches(lengths, 7, torch.device("cpu"), by_length=True)) < 1.03
