"""Each op at the sizes and dtypes that need the most shared memory, with every tuning candidate."""

from unittest import mock

import torch

import gpt1_kernels
from bench.standin import stand_in
from gpt1_kernels.runtime import launch


def shared_bytes(gpu, op, size, dtype):
    """The most that each kernel asks for. The stand-in raises if a candidate does not fit the card."""
    needs = {}

    def note(launched):
        needs[launched.metadata.name] = max(launched.metadata.shared, needs.get(launched.metadata.name, 0))

    def leaf(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    ids = torch.zeros(1, 70, dtype=torch.int64)
    with stand_in(gpu, try_all=True) as driver, mock.patch.object(launch, "TUNE_FROM", 0):
        driver.on_launch = note
        if op == "attention":
            with mock.patch("gpt1_kernels.ops.attention.tiles.full_precision", return_value=False):  # as with TF32
                out = gpt1_kernels.attention(*leaf(3, 1, 70, 2, size), document_ids=ids, dropout_p=0.1)
                out.sum().backward()
        elif op == "residual_layer_norm":
            rows, vector = leaf(2, 70, size), leaf(size)
            outs = gpt1_kernels.residual_layer_norm(
                *rows, vector, vector, x_bias=vector, dropout_p=0.1, return_sum=True
            )
            sum(outs).sum().backward()
        elif op == "bias_gelu":
            gpt1_kernels.bias_gelu(leaf(70, size), leaf(size)).sum().backward()
        else:
            with mock.patch("gpt1_kernels.common.ids.check_ids"):  # its kernel computes no verdict here
                table = leaf(70, size)
                gpt1_kernels.embedding(ids, table, table, token_types=table, dropout_p=0.1).sum().backward()
    return needs
