"""Tuning may pick any candidate, so each must be right. Other tests are too small to be tuned, and meet the first."""

from types import SimpleNamespace

import pytest
import torch

from gpt1_kernels.runtime import choices
from tests.kernels.support import (
    DEVICE,
    assert_accurate,
    assert_accurate_with_dropout,
    attention_kernels,
    attention_mask,
    inputs_for,
    normal,
    runs,
)

MOST = 3  # candidates in any one list


@pytest.fixture
def pick(monkeypatch):
    """Have every kernel launch its `rank`-th candidate: of `family`, or else of this GPU, or of Hopper."""
    from gpt1_kernels.runtime.launch import Kernel

    picked = {}  # how many candidates each launched kernel had

    def force(rank, family=None):
        def choose(self, named, first, hardware):
            table = self.candidates(SimpleNamespace(**named))
            candidates = table.get(family or (hardware.family if first.is_cuda else "hopper")) or table["other"]
            assert len(candidates) <= MOST
            picked[self.name] = len(candidates)
            return candidates[rank % len(candidates)]

        monkeypatch.setattr(Kernel, "_choose", choose)
        choices.plans.clear()

    yield force
    choices.plans.clear()
    assert picked, "no launch went through the forced choice"


@pytest.mark.parametrize("rank", range(MOST))
@pytest.mark.parametrize(
    "op", [pytest.param("causal_attention", marks=attention_kernels), "bias_gelu", "residual_layer_norm"]
)
def test_each_candidate(pick, op, rank):
    pick(rank)
    inputs = {"qkv": normal(1, 128, 3, 1, 64)} if op == "causal_attention" else inputs_for(op, 1, 21, 768)
    assert_accurate(op, inputs, torch.bfloat16)


@pytest.mark.parametrize("rank", range(2))
def test_each_candidate_of_the_loss(pick, rank, monkeypatch):
    """Its second candidate is offered only for many rows."""
    from gpt1_kernels.ops.cross_entropy.kernel import cross_entropy_kernel as kernel

    table = kernel.candidates(SimpleNamespace(STRIDE=40_512, rows=8192))
    assert len(table["other"]) == 2
    monkeypatch.setattr(kernel, "candidates", lambda _: table)
    pick(rank)
    assert_accurate("linear_cross_entropy", inputs_for("linear_cross_entropy", 1, 3, 16, 40_478), torch.bfloat16)


@attention_kernels
@pytest.mark.parametrize("rank", range(MOST))
def test_each_candidate_of_attention_with_dropout(pick, rank):
    pick(rank)
    mask = attention_mask(1, 192, 1, torch.bfloat16, 0.3)
    assert_accurate_with_dropout("causal_attention", {"qkv": normal(1, 192, 3, 1, 64)}, torch.bfloat16, 0.3, mask)


@attention_kernels
@pytest.mark.parametrize(("length", "size"), [(1, 16), (31, 16), (33, 16), (96, 16), (150, 16), (150, 128)])
def test_half_tiles_of_queries_with_masks_and_dropout(pick, length, size):
    pick(0, "mma.sync")
    position = torch.arange(length, device=DEVICE)
    inputs = {
        "qkv": normal(2, length, 3, 2, size),
        "document_ids": torch.stack([position // 70, position // 20]),
        "key_mask": normal(2, length) < 1,
    }
    mask = attention_mask(2, length, 2, torch.float16, 0.3)
    assert_accurate_with_dropout("causal_attention", inputs, torch.float16, 0.3, mask)


@attention_kernels
@pytest.mark.parametrize(("rank", "family"), [(0, None), (1, None), (0, "mma.sync")])
def test_each_candidate_of_bidirectional_attention_on_a_packed_row(pick, rank, family):
    pick(rank, family)
    inputs = {name: normal(1, 200, 1, 64) for name in "qkv"}
    inputs |= {"document_ids": runs(40, 60, 64, 36)[None], "key_mask": normal(1, 200) < 1}
    mask = attention_mask(1, 200, 1, torch.bfloat16, 0.3, causal=False, max_document_length=64)
    assert_accurate_with_dropout("attention", inputs, torch.bfloat16, 0.3, mask, max_document_length=64)
