"""A decode step compiled for each GPU through a stand-in driver: it fits, does not spill, and keeps its counts."""

import itertools

import pytest
import torch

from bench.decode_cost import token_cost
from bench.standin import CARDS, stand_in
from gpt1_kernels.runtime.backend import MAX_WIDTH


def assert_sound(report):
    assert report["host_syncs"] == 0 and report["kernels"]
    assert not {name: row["spill_bytes"] for name, row in report["kernels"].items() if row.get("spill_bytes")}


@pytest.mark.parametrize("cached", [8, 511])
def test_the_counts_of_a_greedy_token(compiler, cached):
    report = compiler(token_cost, "h100", cached=cached)
    assert_sound(report)
    assert report["launches"] <= 70 and report["over_the_least"] <= 1.01
    assert min(row["programs"] for row in report["kernels"].values() if row["launches"] > 1) >= 96


def test_the_counts_of_32_rows_on_cublas(compiler):
    report = compiler(token_cost, "h100", rows=32, way="cublas")
    assert_sound(report)
    assert report["launches"] <= 110 and report["over_the_least"] <= 1.1


def test_only_kernels_that_wait_for_their_inputs_are_overlapped(compiler):
    report = compiler(token_cost, "h100", n_layer=1, way="overlapped")
    assert_sound(report)
    for name, row in report["kernels"].items():
        assert row["overlapped"] == row["waits"] == name.startswith(("decode_linear", "decode_attention")), name


@pytest.mark.parametrize(
    "gpu", [gpu if gpu == "rtx4090" else pytest.param(gpu, marks=pytest.mark.exhaustive) for gpu in CARDS]
)
def test_each_gpu(compiler, gpu):
    assert_sound(compiler(token_cost, gpu, n_layer=1))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("gpu", "dtype", "way"),
    [
        *itertools.product(CARDS, ["bf16", "fp16", "fp32"], ["few_rows", "cublas"]),
        *itertools.product(["h100", "b200"], ["bf16", "fp16", "fp32"], ["overlapped"]),
    ],
)
def test_every_dtype_and_way(compiler, gpu, dtype, way):
    assert_sound(compiler(token_cost, gpu, n_layer=1, rows=3, dtype=dtype, way=way))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("n_embd", "n_head"), [(32, 2), (96, 2), (1024, 8), (1600, 25), (2048, 16)])
def test_other_widths(compiler, n_embd, n_head):
    assert_sound(compiler(token_cost, "h100", n_layer=1, n_embd=n_embd, n_head=n_head, vocab_size=300))


def launch_the_largest(gpu, dtype, widest_rows):
    """The stand-in refuses a launch that needs more shared memory than the card has. Gives how many it took."""
    from gpt1_kernels.ops.decode import attention, linear

    launches, lengths = [], torch.ones(1, dtype=torch.int32)
    with stand_in(gpu) as driver:
        driver.on_launch = launches.append
        for head_dim in (64, 128):
            row, cache = (
                torch.empty(1, MAX_WIDTH, dtype=dtype),
                torch.empty(1, MAX_WIDTH // head_dim, 1, head_dim, dtype=dtype),
            )
            splits = attention.attend(row, row, row, cache, cache, lengths, splits=attention.MAX_SPLITS)
        if widest_rows:
            x = row.float()
            for given, norm in (splits, None), (x, (x[0], x[0])), (row, None):
                linear.linear(given, torch.empty(16, MAX_WIDTH, dtype=dtype), norm=norm)
    return len(launches)


def test_fp32_heads_of_128_fit_an_rtx_cards_shared_memory(compiler):
    assert compiler(launch_the_largest, "rtx4090", torch.float32, widest_rows=False) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("gpu", CARDS)
def test_the_largest_heads_and_rows_fit_every_card(compiler, gpu, dtype):
    assert compiler(launch_the_largest, gpu, dtype, widest_rows=True) == 5
