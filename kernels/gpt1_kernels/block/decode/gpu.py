"""Decoding on the kernels. Each row's length is on the device, and a step reads only the filled slots.

So a step takes no mask, and makes the same launches every time: one CUDA graph serves every prompt.
"""

from typing import Any

import torch
from torch import Tensor

from gpt1_kernels.block.decode.decoder import Decoder, run_tokens
from gpt1_kernels.block.decode.weights import DecodeWeights
from gpt1_kernels.block.op import transformer_blocks
from gpt1_kernels.block.params import Attend, Projection
from gpt1_kernels.common.matmul import mm_into
from gpt1_kernels.runtime.backend import MAX_WIDTH
from gpt1_kernels.runtime.checks import check_device, check_id_dtype, check_shape
from gpt1_kernels.runtime.private import no_autocast

FEW_ROWS = 8  # each row reads the weights from L2 again, so beyond this the few-row kernels are not even tried


class KernelDecoder(Decoder):
    """`variant` says what runs a step's matmuls: "cublas", the "few_rows" kernel, or that kernel "overlapped"."""

    def __init__(self, weights: DecodeWeights, *, rows: int, capacity: int) -> None:
        super().__init__(weights.params, rows=rows, capacity=capacity)
        self._padded_head = weights.padded_head
        fits = rows <= FEW_ROWS and all(block.fc.weight.shape[1] <= MAX_WIDTH for block in self.params.blocks)
        self.variant = "few_rows" if fits else "cublas"

    @torch.no_grad()
    def prefill(self, ids: Tensor, real: Tensor | None = None) -> Tensor:
        self.cache.clear()
        return self._on_cublas(self.embed(ids, self.cache.advance(ids.shape[1], real)), self.cache.attend)

    def _on_cublas(self, x: Tensor, attend: Attend) -> Tensor:
        """The last position's logits, from embedded tokens, [rows, T, D]."""
        params = self.params
        with no_autocast():
            hidden = transformer_blocks(x.to(params.head.dtype), params.blocks, params.config, attend=attend)[:, -1]
            padded = hidden.new_empty(len(hidden), len(self._padded_head), dtype=torch.float32)
            return mm_into(padded, hidden, self._padded_head.t())[:, : len(params.head)]

    def step(self, ids: Tensor) -> Tensor:
        from gpt1_kernels.ops.decode import attention, linear

        params, cache, overlap = self.params, self.cache, self.variant == "overlapped"
        check_id_dtype("ids", ids)
        check_shape("ids", ids, (cache.rows,))
        check_device(params.head.device, ids=ids)
        x = self.embed(ids, cache.lengths)
        cache.lengths += 1

        def attend_whole(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            """cuBLAS cannot merge the splits of a head's keys."""
            return attention.attend(q, k, v, *cache.layers[layer], cache.lengths, splits=1).out.view(q.shape)

        def attend_split(layer: int, qkv: Tensor) -> attention.Attended:
            (q, k, v), (keys, values) = qkv.chunk(3, 1), cache.layers[layer]
            splits = attention.split_count(keys)
            return attention.attend(q, k, v, keys, values, cache.lengths, splits=splits, overlap=overlap)

        def project(x: Any, projection: Projection, **parts: Any) -> tuple[Tensor, Tensor]:
            """The residual stream and the logits stay in fp32."""
            dtype = torch.float32 if "residual" in parts or projection is head else params.head.dtype
            options: dict[str, Any] = {"eps": params.config.eps, "out_dtype": dtype, "overlap": overlap}
            return linear.linear(x, projection.weight.t(), projection.bias, **parts, **options)

        if self.variant == "cublas":
            return self._on_cublas(x[:, None], attend_whole)
        head = Projection(params.head.t(), None)
        return run_tokens(x, params.blocks, head, params.config, project=project, attend=attend_split)
