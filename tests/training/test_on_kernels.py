"""The command on the Triton kernels: interpreted, or natively where there is a GPU."""

import importlib
import pkgutil

import pytest

import gpt1_kernels
from tests.training.support import metrics, pretrain


@pytest.fixture
def flags(kernels, device, monkeypatch):
    monkeypatch.setattr("gpt1.training.pretraining._SAMPLE_TOKENS", 1)
    return {"device": device.type, "preset": "tiny", "batch_size": 2, "steps": 4, "lr": 0.01, "held_out": 0.002}


def test_pretraining_runs_every_default_kernel_and_the_loss_falls(tmp_path, text, flags, monkeypatch, capsys):
    from gpt1_kernels.runtime.launch import KERNELS, Kernel

    for module in pkgutil.walk_packages(gpt1_kernels.__path__, "gpt1_kernels."):
        importlib.import_module(module.name)
    launched, launch = set(), Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, **args: launched.add(kernel.name) or launch(kernel, **args))
    assert pretrain(text, out=tmp_path, **flags) == 0
    out = capsys.readouterr().out
    assert "Backend: triton" in out
    idle = {name for name in KERNELS.keys() - launched if not name.startswith("decode")}
    if "triton+sdpa" in out:  # a T4
        idle = {name for name in idle if not name.startswith(("attention", "draw_words"))}
    # GELU's epilogue is tried only on large tensors, and pretraining has no padding to leave out.
    assert idle == {"matmul_gelu_kernel", "matmul_slope_kernel", "find_places_kernel"}
    lines = metrics(tmp_path)
    assert lines[-1]["held_out_loss"] < lines[0]["loss"] - 0.3


def test_without_dropout_the_fused_curve_is_the_references(tmp_path, text, flags):
    flags |= {"dropout": 0, "precision": "fp32", "steps": 3}
    assert pretrain(text, out=tmp_path / "fused", **flags) == 0
    assert pretrain(text, out=tmp_path / "reference", no_fused=True, **flags) == 0
    for name in ("loss", "grad_norm"):
        fused, reference = ([line[name] for line in metrics(tmp_path / run)] for run in ("fused", "reference"))
        assert fused == pytest.approx(reference, rel=1e-5)
