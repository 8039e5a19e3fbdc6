"""GELU inside its matmuls: the kernels, the trial that admits them, and the model on them."""

import logging

import pytest
import torch

import gpt1
import gpt1_kernels
from gpt1_kernels import reference
from gpt1_kernels.block import epilogue as choice
from gpt1_kernels.ops.gelu import epilogue
from gpt1_kernels.runtime import backend
from gpt1_kernels.testing.accuracy import compare
from tests.kernels.stacks import Stack
from tests.kernels.support import DEVICE, SMALL_MODEL, assert_model_is_accurate, assert_ok, ids_below, normal

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] != 9, reason="the epilogue is for Hopper"
)


class Projected(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, up, bias, down):
        active, slope = epilogue.forward(x, up, bias)
        ctx.save_for_backward(up, down, slope)
        return active @ down

    @staticmethod
    def backward(ctx, grad):
        up, down, slope = ctx.saved_tensors
        grad_inner, partial = epilogue.backward(grad, down, slope)
        return grad_inner @ up.t(), None, partial.sum(0).to(grad.dtype), None


def assert_accurate(rows, width, inner, scale=1):
    up, down = ((normal(*shape) / shape[0] ** 0.5).bfloat16() for shape in [(width, inner), (inner, width)])

    def plain(x, bias):
        return reference.bias_gelu(x @ up.to(x.dtype), bias) @ down.to(x.dtype)

    inputs = {"x": scale * normal(rows, width), "bias": normal(inner)}
    assert_ok(compare(lambda x, bias: Projected.apply(x, up, bias, down), plain, inputs, torch.bfloat16))


@pytest.mark.parametrize("shape", [(1, 8, 8), (128, 64, 128), (130, 72, 200), (300, 192, 384)], ids=str)
def test_shapes(shape):
    assert_accurate(*shape)


def test_inputs_far_from_zero():
    assert_accurate(64, 64, 128, scale=300)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [128 + 3, pytest.param(16_384 + 3, marks=pytest.mark.large)])
def test_the_models_own_width(rows):
    assert_accurate(rows, 768, 3072)


@pytest.mark.parametrize("recompute_gelu", [False, True])
def test_the_epilogue_gives_way_to_recomputing_gelu(epilogue_launches, recompute_gelu):
    """It keeps the slope in place of GELU's input, so it could not make the output again."""
    stack = Stack(1, recompute_gelu=recompute_gelu)
    fused, plain = lambda **x: stack(gpt1_kernels, x), lambda **x: stack(reference, x)
    assert_ok(compare(fused, plain, stack.inputs(2, 20), torch.bfloat16, autocast=True))
    assert epilogue_launches == ([] if recompute_gelu else ["forward", "backward"])


@pytest.mark.parametrize("cast_weights", [False, True], ids=["autocast", "cast"])
def test_the_whole_model(epilogue_launches, cast_weights):
    """A block that runs from a plan launches the same kernels, but is not counted here."""
    assert_model_is_accurate(SMALL_MODEL, ids_below(100, 1, 70), torch.bfloat16, cast_weights)
    assert epilogue_launches[:2] == ["forward"] * 2 and epilogue_launches[-2:] == ["backward"] * 2


@pytest.mark.parametrize("case", ["fp16", "exact", "no grad", "odd width", "transposed"])
def test_what_it_cannot_take_stays_on_cublas(epilogue_launches, case):
    config = {"exact": {"afn": "gelu_exact"}, "odd width": {"n_embd": 20}}.get(case, {})
    model = gpt1.GPT(gpt1.Config(**{"vocab_size": 10, "n_embd": 16, "n_layer": 1, "n_head": 1} | config)).to(DEVICE)
    if case == "transposed":
        weight = model.transformer.h[0].mlp.c_proj.weight
        weight.data = weight.data.t().contiguous().t()
    dtype = torch.float16 if case == "fp16" else torch.bfloat16
    with torch.autocast(DEVICE.type, dtype), torch.set_grad_enabled(case != "no grad"):
        assert model(ids_below(10, 1, 4)).logits.isfinite().all()
    assert not epilogue_launches


def test_the_trial_admits_a_sound_epilogue():
    assert choice._trial(normal(130, 64).bfloat16(), 256) is not None


@pytest.mark.parametrize("fault", ["one wrong value", "NaN", "wrong sums", "no launch"])
def test_the_trial_refuses_a_faulty_one_and_says_so(monkeypatch, caplog, fault):
    def backward(*args, sound=epilogue.backward):
        if fault == "no launch":
            raise RuntimeError("planted")
        grad, partial = sound(*args)
        grad[3, 5] += {"one wrong value": 3, "NaN": torch.nan}.get(fault, 0)
        return grad, partial[:1] if fault == "wrong sums" else partial

    monkeypatch.setattr(epilogue, "backward", backward)
    monkeypatch.setattr(backend, "_noticed", set())
    with caplog.at_level(logging.WARNING, "gpt1"):
        assert choice._trial(normal(200, 64).bfloat16(), 64) is None
    assert ("planted" if fault == "no launch" else "results differ") in caplog.text
