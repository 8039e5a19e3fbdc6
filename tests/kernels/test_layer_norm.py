import pytest
import torch
import torch.nn.functional as F

from gpt1_kernels import reference, residual_layer_norm
from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.testing.accuracy import compare
from tests.kernels.support import (
    assert_accurate,
    assert_accurate_with_dropout,
    assert_ok,
    each_dtype,
    inputs_for,
    row_mask,
)

OP = "residual_layer_norm"


@each_dtype
@pytest.mark.parametrize("width", [5, 96, 768, 1000, 1600, 8192])
def test_widths(width, dtype):
    assert_accurate(OP, inputs_for(OP, width=width), dtype)


@each_dtype
@pytest.mark.parametrize("width", [20, 768, 1000])
def test_dropout(width, dtype):
    assert_accurate_with_dropout(OP, inputs_for(OP, width=width), dtype, 0.3, row_mask((2, 9, width), 0.3))


def test_many_rows_with_dropout(tiles):
    assert_accurate_with_dropout(OP, inputs_for(OP, 1, 301, 96), torch.bfloat16, 0.1, row_mask((1, 301, 96), 0.1))


def test_no_x_bias_and_a_large_eps():
    inputs = inputs_for(OP)
    del inputs["x_bias"]
    assert_accurate(OP, inputs, eps=0.5)


def test_a_mean_far_from_zero():
    inputs = inputs_for(OP, width=96)
    inputs["residual"] += 1000
    assert_accurate(OP, inputs)


def test_a_zero_weight_loses_nothing():
    inputs = inputs_for(OP)
    inputs["weight"][::2] = 0
    assert_accurate(OP, inputs, torch.bfloat16)


def test_a_16_bit_branch_on_an_fp32_residual():
    inputs = inputs_for(OP, width=96)
    inputs["x"] = inputs["x"].bfloat16()
    assert_accurate(OP, inputs, torch.bfloat16, autocast=True)


@each_dtype
@pytest.mark.parametrize("absent", [["residual"], ["bias"], ["residual", "bias", "x_bias"]], ids=" ".join)
def test_without_some_inputs(absent, dtype):
    inputs = {name: x for name, x in inputs_for(OP, width=96).items() if name not in absent}
    assert_accurate(OP, inputs, dtype, **dict.fromkeys(absent))


def test_with_no_residual_the_reference_is_pytorchs_layer_norm():
    inputs = inputs_for(OP)
    x, weight = inputs["x"], inputs["weight"]
    torch.testing.assert_close(reference.residual_layer_norm(x, None, weight), F.layer_norm(x, weight.shape, weight))


@each_dtype
@pytest.mark.parametrize("read", [[0, 1], [0], [1]], ids=["both", "the norm", "the sum"])
def test_returning_the_sum(read, dtype):
    mask = row_mask((2, 9, 96), 0.3)

    def fused(**inputs):
        torch.manual_seed(1)
        outputs = residual_layer_norm(**inputs, dropout_p=0.3, return_sum=True)
        return torch.stack([outputs[i] for i in read])

    def plain(**inputs):
        outputs = reference.residual_layer_norm(**inputs, dropout_mask=mask, return_sum=True)
        return torch.stack([outputs[i] for i in read])

    assert_ok(compare(fused, plain, inputs_for(OP, width=96), dtype))


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_residual_rebuilt_from_the_norm_before(has_bias):
    from gpt1_kernels.ops.layer_norm.kernel import forward

    x, x_hat, weight, bias, gain = inputs_for(OP).values()
    last = {"residual": x_hat, "residual_weight": gain, "residual_bias": bias if has_bias else None}
    no_dropout = Dropout.draw(0.0, x.device)
    out = forward(x=x, x_bias=None, **last, weight=weight, bias=None, dropout=no_dropout, eps=1e-5, out_dtype=x.dtype)
    torch.testing.assert_close(out.out, reference.residual_layer_norm(x, x_hat * gain + bias * has_bias, weight))
