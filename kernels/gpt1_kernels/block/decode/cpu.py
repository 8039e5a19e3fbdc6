"""Decoding on a CPU, in fp32. A token costs one read of the weights, so each matmul is arranged to stream them.

One row      MKL runs a matrix-vector product on one thread, at least on AMD's processors. As a batched matmul over
             slabs of the weight it runs on all of them, with no copy. It streams best where the weight's longer axis
             is the contiguous one, so a long call starts by transposing the weights that lie the other way.
More rows    `weight @ x.T` with an [out, in] weight is two to four times as fast as `x @ weight`, so a call that is
             long enough starts by transposing those that are [in, out].

Each matmul flushes the caches, which makes the small ops between them dear. So a weight's slabs are made once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.block.decode.decoder import Decoder, run_tokens
from gpt1_kernels.block.decode.weights import ModelParams
from gpt1_kernels.block.params import Norm, Projection

Matmul = Callable[[Tensor], Tensor]  # [rows, in] to a new, contiguous [rows, out]

# A copy costs about as much as it saves in this many steps: estimates, from timings on two threads.
_STEPS_TO_TRANSPOSE_FOR_ONE_ROW, _STEPS_TO_TRANSPOSE_FOR_MORE = 64, 12
_TRANSPOSED_AT_ONCE = 128  # rows; a strip stays in the cache, and PyTorch copies it on all threads


class CpuDecoder(Decoder):
    """It reads the model's own weights, arranged for a call of `steps` tokens."""

    def __init__(self, params: ModelParams, *, rows: int, capacity: int, steps: int) -> None:
        super().__init__(params, rows=rows, capacity=capacity)
        self._blocks = self._arrange_blocks(rows=rows, steps=steps)
        self._head = _arrange(Projection(params.head.t(), None), rows=rows, steps=steps)

    def prefill(self, ids: Tensor, real: Tensor | None = None) -> Tensor:
        self.cache.clear()
        return self._run(ids, real, self._arrange_blocks(rows=ids.numel(), steps=1)).clone()

    def step(self, ids: Tensor) -> Tensor:
        return self._run(ids[:, None], None, self._blocks).clone()

    def _arrange_blocks(self, *, rows: int, steps: int) -> list[list[Any]]:
        arrange = partial(_arrange, rows=rows, steps=steps)
        return [[arrange(p) if isinstance(p, Projection) else p for p in block] for block in self.params.blocks]

    @torch.inference_mode()  # after each matmul has flushed the caches, autograd's bookkeeping is 4% of a step
    @torch.autocast("cpu", enabled=False)
    def _run(self, ids: Tensor, real: Tensor | None, blocks: list[list[Any]]) -> Tensor:
        """Gives an inference tensor. Its clone is an ordinary one, which the caller may change."""
        (rows, length), config = ids.shape, self.params.config

        def attend(layer: int, qkv: Tensor) -> Tensor:
            q, k, v = qkv.view(rows, length, 3, config.n_head, -1).unbind(2)
            return self.cache.attend(layer, q, k, v).reshape(rows * length, -1)

        def head(hidden: Tensor) -> Tensor:
            return self._head(hidden[length - 1 :: length])

        x = self.embed(ids, self.cache.advance(length, real)).flatten(0, 1)
        return run_tokens(x, blocks, head, config, project=partial(project, eps=config.eps), attend=attend)


def project(
    x: Tensor,
    matmul: Matmul,
    *,
    eps: float,
    norm: Norm | None = None,
    gelu: str | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """residual + gelu(matmul(norm(x))), less the parts that are None; and norm(x)."""
    x = x if norm is None else torch.layer_norm(x, x.shape[1:], *norm, eps)
    out = matmul(x) if gelu is None else F.gelu(matmul(x), approximate=gelu)
    return out if residual is None else out.add_(residual), x


def _arrange(projection: Projection, *, rows: int, steps: int) -> Matmul:
    """x @ weight + bias, to be called `steps` times. The weight is [in, out], and may lie in memory as [out, in]."""
    weight = projection.weight.detach()
    bias = weight.new_zeros(weight.shape[1]) if projection.bias is None else projection.bias.detach()
    if _pays_to_transpose(weight, rows=rows, steps=steps):
        weight = _transpose(weight).t() if weight.is_contiguous() else _transpose(weight.t())
    if rows == 1:
        return _in_slabs_of_inputs(weight, bias) if weight.is_contiguous() else _in_slabs_of_outputs(weight, bias)
    if weight.is_contiguous():
        return lambda x: (x @ weight).add_(bias)
    return lambda x: (weight.t() @ x.t()).t().contiguous().add_(bias)


def _pays_to_transpose(weight: Tensor, *, rows: int, steps: int) -> bool:
    if rows > 1:
        return weight.is_contiguous() and rows > 2 and steps >= _STEPS_TO_TRANSPOSE_FOR_MORE
    inputs, outputs = weight.shape
    longer_axis_is_contiguous = weight.is_contiguous() == (outputs >= inputs)
    return not longer_axis_is_contiguous and steps >= _STEPS_TO_TRANSPOSE_FOR_ONE_ROW


def _in_slabs_of_inputs(weight: Tensor, bias: Tensor) -> Matmul:
    """Each thread gives a partial sum, and the bias is one more."""
    inputs, outputs = weight.shape
    count = next(count for count in range(torch.get_num_threads(), 0, -1) if inputs % count == 0)
    slabs, terms = weight.view(count, -1, outputs), bias.repeat(count + 1, 1, 1)
    products = terms[:count]

    def matmul(x: Tensor) -> Tensor:
        torch.bmm(x.view(count, 1, -1), slabs, out=products)
        return terms.sum(0)

    return matmul


def _in_slabs_of_outputs(weight: Tensor, bias: Tensor) -> Matmul:
    """Each thread gives some of the outputs. The few that are left over get a matmul of their own."""
    outputs = weight.shape[1]
    count = min(torch.get_num_threads(), outputs)
    even = outputs - outputs % count
    slabs, biases = weight.t()[:even].unflatten(0, (count, -1)).mT, bias[:even].reshape(count, 1, -1)

    def matmul(x: Tensor) -> Tensor:
        out = torch.baddbmm(biases, x.expand(count, 1, -1), slabs).view(1, even)
        return out if even == outputs else torch.cat([out, torch.addmm(bias[even:], x, weight[:, even:])], 1)

    return matmul


def _transpose(matrix: Tensor) -> Tensor:
    """`matrix.t().contiguous()`, which would take one thread."""
    out = matrix.new_empty(matrix.shape[::-1])
    for columns, strip in zip(out.split(_TRANSPOSED_AT_ONCE, 1), matrix.split(_TRANSPOSED_AT_ONCE), strict=True):
        columns.copy_(strip.t())
    return out
