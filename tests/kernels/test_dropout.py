import itertools

import pytest
import torch
import triton
import triton.language as tl

import gpt1_kernels
from gpt1_kernels.common.dropout_bits import philox
from tests.kernels.support import DEVICE, attention_mask, inputs_for, row_mask


@triton.jit
def both_philoxes(out, seed):
    count = tl.arange(0, 64)
    counters = count * 33_554_467 % 2_147_483_647, count, 7 + 0 * count, count % 4
    ours, stock = philox(tl.load(seed), *counters), tl.philox(tl.load(seed), *counters, 7)
    for i in tl.static_range(4):
        tl.store(out + 64 * i + count, ours[i].to(tl.int64))
        tl.store(out + 64 * (4 + i) + count, stock[i].to(tl.int64))


def test_the_generator_is_tritons_philox():
    out = torch.zeros(2, 256, dtype=torch.int64, device=DEVICE)
    both_philoxes[(1,)](out, torch.tensor([0x7123_4567_F9AB_CDEF], device=DEVICE))
    assert torch.equal(out[0], out[1]) and len(out[0].unique()) == 256


@pytest.mark.parametrize("op", ["attention", "causal_attention", "residual_layer_norm", "embedding"])
def test_masks_differ_between_calls_and_repeat_with_the_seed(op):
    inputs, pairs = inputs_for(op, 1), []
    for _ in range(2):
        torch.manual_seed(5)
        pairs.append(torch.stack([getattr(gpt1_kernels, op)(**inputs, dropout_p=0.5) for _ in range(2)]))
    assert not torch.equal(*pairs[0])
    assert torch.equal(*pairs)


@pytest.mark.parametrize("p", [0.1, 0.5, 0.75, 0.003])
def test_the_rate_and_the_mean(p):
    mask = row_mask((1024, 1024), p)
    sigma = (p * (1 - p) / mask.numel()) ** 0.5
    assert abs((mask == 0).double().mean() - p) < 4 * sigma + 2**-17
    assert abs(mask.mean() - 1) < 4 * sigma / (1 - p)


def assert_uncorrelated(a, b):
    assert torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs() < 4.5 / a.numel() ** 0.5


def test_no_correlation_across_layers_ranks_or_neighbours():
    masks = [row_mask((256, 768), 0.1, site, seed) for site, seed in [(0, 1), (1, 1), (3, 1), (0, 2)]]
    for a, b in itertools.combinations(masks, 2):
        assert_uncorrelated(a, b)
    for axis, shift in itertools.product((0, 1), (1, 2, 8, 32, 128)):
        assert_uncorrelated(masks[0], masks[0].roll(shift, axis))


def test_no_correlation_across_heads_batch_rows_or_tiles():
    mask = attention_mask(4, 256, 4, torch.bfloat16, 0.1)[:, :, 128:, :128]
    for axis, shift in [(0, 1), (1, 1), *itertools.product((2, 3), (1, 8, 16, 64))]:
        # Rolling by half an axis would count each pair twice.
        size = mask.shape[axis] - shift
        assert_uncorrelated(mask.narrow(axis, 0, size), mask.narrow(axis, shift, size))
