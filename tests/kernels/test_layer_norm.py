import pytest
import torch

from tests.kernels.support import assert_accurate, assert_accurate_with_dropout, each_dtype, inputs_for, row_mask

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
