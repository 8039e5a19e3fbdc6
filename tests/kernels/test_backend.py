"""Which backend runs, and what bad input is told."""

import os
import subprocess
import sys

import pytest
import torch

import gpt1_kernels
from gpt1_kernels import reference
from gpt1_kernels.runtime import backend, launch
from tests.kernels.support import DEVICE, OPS, each_op, ids_below, inputs_for, interpreted, normal


@pytest.fixture
def launches(monkeypatch):
    names, call = [], launch.Kernel.__call__
    monkeypatch.setattr(launch.Kernel, "__call__", lambda self, **args: (names.append(self.name), call(self, **args)))
    monkeypatch.setattr(backend, "_noticed", set())
    return names


def skip_if_on_sdpa(op):
    if "attention" in op and gpt1_kernels.backend_name(DEVICE) == "triton+sdpa":
        pytest.skip("attention runs on SDPA here")


@pytest.mark.parametrize(("op", "switch"), list(zip(OPS, backend.OPS[: len(OPS)], strict=True)))
def test_each_switch_is_read_at_call_time(op, switch, launches, monkeypatch):
    skip_if_on_sdpa(op)
    inputs = {name: x.half() if x.is_floating_point() else x for name, x in inputs_for(op, 1, 2).items()}
    others = ",".join(name for name in backend.OPS if name != switch)
    for mode, disabled, used in [("torch", "", False), ("auto", others, True), ("triton", switch, False)]:
        monkeypatch.setenv("GPT1_BACKEND", mode)
        monkeypatch.setenv("GPT1_DISABLE", disabled)
        launches.clear()
        getattr(gpt1_kernels, op)(**inputs)
        assert bool(launches) == used


def test_without_a_gpu_auto_says_so_once(launches, monkeypatch, caplog):
    monkeypatch.delenv("GPT1_BACKEND")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for op in OPS:
        getattr(gpt1_kernels, op)(**{name: x.cpu() for name, x in inputs_for(op).items()})
    assert not launches and gpt1_kernels.backend_name("cpu") == "torch"
    assert len(caplog.messages) == 1 and "PyTorch's ops" in caplog.text and "NVIDIA GPU" in caplog.text


@pytest.mark.parametrize(
    ("op", "width", "dtype", "words"),
    [(op, 32, torch.float64, "float64") for op in OPS]
    + [("causal_attention", 260, torch.float32, "130.*128")]
    + [(op, 8200, torch.float32, "8200.*8192") for op in ("residual_layer_norm", "embedding")],
)
def test_what_a_kernel_cannot_take_falls_back_only_under_auto(op, width, dtype, words, launches, monkeypatch):
    skip_if_on_sdpa(op)
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs_for(op, width=width).items()}
    with pytest.raises(ValueError, match=words):
        getattr(gpt1_kernels, op)(**inputs)
    monkeypatch.setenv("GPT1_BACKEND", "auto")
    torch.testing.assert_close(getattr(gpt1_kernels, op)(**inputs), getattr(reference, op)(**inputs))
    assert not launches


@pytest.mark.parametrize(("name", "value"), [("GPT1_BACKEND", "cuda"), ("GPT1_DISABLE", "attension")])
def test_a_misspelt_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'; it must be one of"):
        gpt1_kernels.bias_gelu(normal(4), None)


@pytest.mark.parametrize(
    ("op", "change", "words"),
    [
        ("causal_attention", {"qkv": normal(2, 9, 2, 2, 16)}, r"\[2, 9, 2, 2, 16\]; it must be \[batch, length, 3,"),
        ("causal_attention", {"key_mask": normal(2, 8)}, r"key_mask has shape \[2, 8\]; it must be \[2, 9\]"),
        ("causal_attention", {"dropout_p": 1.5}, "1.5; it must be from 0 to 1"),
        ("bias_gelu", {"bias": normal(31)}, r"\[31\]; it must be \[32\]"),
        ("bias_gelu", {"x": ids_below(5, 2, 32)}, "x has dtype torch.int64"),
        ("bias_gelu", {"approximate": "erf"}, "'erf'; it must be one of tanh, none"),
        ("residual_layer_norm", {"residual": normal(9, 32)}, r"\[9, 32\]; it must be \[2, 9, 32\]"),
        ("residual_layer_norm", {"weight": torch.ones(32, device="meta")}, "weight is on meta"),
        ("linear_cross_entropy", {"weight": normal(50, 31)}, r"\[18, 32\] and weight \[50, 31\]"),
        ("linear_cross_entropy", {"weight": normal(50, 32).half()}, "float32 and weight torch.float16"),
        ("linear_cross_entropy", {"labels": normal(18)}, "labels has dtype torch.float32"),
        ("embedding", {"ids": ids_below(50, 2, 13)}, "13 tokens; the table has 12 positions"),
        ("embedding", {"position_ids": ids_below(5, 3, 9)}, r"\[3, 9\]; it must broadcast to \[2, 9\]"),
    ],
)
def test_bad_input_names_the_value_and_the_limit(op, change, words):
    with pytest.raises((ValueError, TypeError), match=words):
        getattr(gpt1_kernels, op)(**inputs_for(op) | change)


@interpreted
@pytest.mark.parametrize(("op", "name"), [("embedding", "ids"), ("linear_cross_entropy", "labels")])
@pytest.mark.parametrize("value", [-1, 50])
def test_a_bad_id_is_named(op, name, value):
    inputs = inputs_for(op)
    inputs[name][1] = value
    with pytest.raises(ValueError, match=f"holds {value}; ids must be from 0 to 49"):
        getattr(gpt1_kernels, op)(**inputs)


@each_op
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a build of PyTorch with CUDA")
def test_no_stray_cpu_tensor_in_a_forward_pass(op):
    """Fake CUDA tensors refuse to mix with CPU ones, with or without a GPU."""
    inputs = inputs_for(op)
    with torch._subclasses.FakeTensorMode(), torch.no_grad():
        inputs = {name: torch.empty(x.shape, dtype=x.dtype, device="cuda") for name, x in inputs.items()}
        options = {} if op in ("bias_gelu", "linear_cross_entropy") else {"dropout_p": 0.1}
        assert getattr(gpt1_kernels, op)(**inputs, **options).is_cuda


def test_the_model_trains_with_triton_absent():
    script = """
import sys, torch
sys.modules["triton"] = None
import gpt1
ids = torch.arange(8)[None]
gpt1.GPT(gpt1.Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))(ids, labels=ids).loss.backward()
"""
    environment = os.environ | {"GPT1_BACKEND": "auto", "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Triton is not installed" in done.stderr, done.stderr


@pytest.mark.parametrize("mode", ["auto", "triton", "torch"])
@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_backend_name_says_what_an_op_does(mode, device, launches, monkeypatch):
    monkeypatch.setenv("GPT1_BACKEND", mode)
    gpt1_kernels.bias_gelu(torch.ones(2, 8, device=device))
    expected = "triton" if mode == "triton" or (mode == "auto" and device == DEVICE) else "torch"
    assert gpt1_kernels.backend_name(device).removesuffix("+sdpa") == expected == ("triton" if launches else "torch")


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's assertion would end the process")
@pytest.mark.parametrize("ops", [gpt1_kernels, reference])
@pytest.mark.parametrize("hidden", [0.0, -1e4, -torch.inf])
def test_an_additive_mask_is_refused(ops, hidden):
    mask = torch.zeros(2, 9).index_fill(1, torch.tensor([8]), hidden)
    with pytest.raises(ValueError, match=r"key_mask holds .* not additive"):
        ops.causal_attention(**inputs_for("causal_attention"), key_mask=mask)
