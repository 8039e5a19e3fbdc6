"""Every size and dtype that an op accepts fits the cards with the least shared memory."""

import pytest
import torch

from bench.standin import CARDS
from tests.kernels.offline.largest import shared_bytes

slow = pytest.mark.exhaustive


@pytest.mark.parametrize("gpu", ["rtx4090", *[pytest.param(gpu, marks=slow) for gpu in ("rtx5090", "t4")]])
@pytest.mark.parametrize(
    ("op", "size", "dtype"),
    [
        ("residual_layer_norm", 1024, torch.float32),  # the widest rows whose loads are staged
        pytest.param("residual_layer_norm", 8192, torch.float32, marks=slow),
        pytest.param("bias_gelu", 8192, torch.float32, marks=slow),
        pytest.param("embedding", 8192, torch.float32, marks=slow),
        ("attention", 128, torch.float32),
        pytest.param("attention", 128, torch.float16, marks=slow),
    ],
    ids=str,
)
def test_it_fits(compiler, gpu, op, size, dtype):
    if (gpu, op) == ("t4", "attention"):
        pytest.skip("attention runs on SDPA there")
    assert max(compiler(shared_bytes, gpu, op, size, dtype).values()) <= CARDS[gpu].shared_bytes
