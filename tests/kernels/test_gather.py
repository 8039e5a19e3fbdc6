"""The kernels that leave the padding out, against the same in PyTorch's ops."""

import pytest
import torch

from gpt1_kernels.block import packing
from tests.kernels.stacks import gradients
from tests.kernels.support import DEVICE, normal


@pytest.mark.parametrize("seed", range(6))
def test_the_kernel_finds_the_places_that_pytorchs_ops_do(seed):
    """Over several programs, with strided masks, and with or without documents."""
    from gpt1_kernels.block import gather

    torch.manual_seed(seed)
    batch, length = (int(size) for size in torch.randint(20, 70, (2,)))
    keys, queries, starts = (torch.rand(length, batch).to(DEVICE).t() < share for share in (0.4, 0.1, 0.1))
    masks = keys.long(), starts.cumsum(1) % 2 if seed % 2 else None, queries
    options = {"max_tokens": 3 * keys.numel() // 5 if seed % 3 == 0 else None, "few_sizes": True}
    ours, true = packing.packed(*masks, **options, select=gather.select), packing.packed(*masks, **options)
    assert torch.equal(ours.rows, true.rows.where(true.pack(true.kept)[0], -1))
    assert torch.equal(ours.spans(), true.spans())

    x = normal(batch, length, 8).requires_grad_()
    row, copy = ours.input_with_copy(x, torch.float16)
    assert torch.equal(row, true.input(x)) and torch.equal(copy, row.half())
    moved, expected = ours.output(row), true.output(true.input(x))
    torch.testing.assert_close(gradients(moved, {"x": x}), gradients(expected, {"x": x}), rtol=0, atol=0)


def test_a_broken_promise_makes_no_bad_address():
    """On a GPU the kernels run before its assertion has been heard."""
    from gpt1_kernels.block import gather

    kept = torch.ones(5, 30, dtype=torch.bool, device=DEVICE)
    found = gather.select(packing.padded(kept, None, kept), kept.flatten().cumsum(0), size=64)
    assert found.rows.tolist() == list(range(64)) and found.places.flatten().tolist() == [*range(64), *[-1] * 86]
    assert found.spans().tolist() == [[[0] * 30 + [30] * 30 + [60] * 4, [30] * 30 + [60] * 30 + [64] * 4]]
