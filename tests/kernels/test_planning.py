"""A plan does what its function does, and is used only for the calls that it was made for."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import gpt1_kernels
from gpt1_kernels.runtime import planning
from gpt1_kernels.runtime.planning import planned
from gpt1_kernels.runtime.records import Layout, Varying
from tests.kernels.stacks import Stack, gradients
from tests.kernels.support import DEVICE, as_leaves, attention_kernels, normal


@attention_kernels
@pytest.mark.unchecked
@pytest.mark.parametrize(
    "options",
    [
        {"attn_dropout_p": 0.2, "resid_dropout_p": 0.3},
        {"pre_norm": True, "adapted": ("fc",), "lora_p": 0.3},
        {"apart": True, "transposed": True, "causal": False, "unbiased": ("k", "ln_2"), "adapted": ("q", "v")},
    ],
    ids=["post-norm", "pre-norm LoRA", "apart"],
)
def test_planned_blocks_give_the_same_bits(options, monkeypatch):
    """In each pass, one block runs as written, the next is recorded, and the next repeats that with other masks."""
    stack, replays = Stack(5, **options), []
    inputs = as_leaves(stack.inputs(1, 3))

    def run():
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = stack(gpt1_kernels, inputs, out_in_compute_dtype=True)
        return gradients(out, inputs)

    look_up = planning._look_up
    monkeypatch.setattr(planning, "_look_up", lambda *args: replays.append((e := look_up(*args)).plan) or e)
    with monkeypatch.context() as patch:
        patch.setenv("GPT1_DISABLE", "plans")
        expected = run()
    assert not replays
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)
    assert len(set(replays) - {None}) == 2


class Pair(NamedTuple):
    a: Tensor
    b: Tensor | None
    factor: float
    site: Varying


def test_a_plan_serves_only_calls_like_its_own():
    runs, layout = [], Layout(Pair)

    @planned(layout)
    def function(pair):
        runs.append(pair)
        product = pair.a.contiguous().mul(pair.factor)
        return (product if pair.b is None else product.add_(pair.b)), pair.site

    def is_planned(a, b, factor=2.0, site=0):
        before = len(runs)
        result, same_site = function(*layout.split(Pair(a, b, factor, site)))
        assert torch.equal(result, a * factor + (0 if b is None else b)) and (type(same_site), same_site) == (int, site)
        return len(runs) == before

    a, b = normal(4, 4), normal(4, 4)
    assert [is_planned(a, a) for _ in range(3)] == [False, False, True]
    assert [is_planned(a, b) for _ in range(3)] == [False, False, True]  # the first plan took the two for one tensor
    assert is_planned(b, a, site=7)
    unlike = [(a, None), (a.t(), b), (a, b[0]), (a.double(), b), (a, normal(17)[1:].view(4, 4)), (a, b, 3.0)]
    assert not any(is_planned(*call) for call in unlike)
