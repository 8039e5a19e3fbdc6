"""What the decoders share: the cache, the embeddings, and a pass through the blocks in five calls each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.block.decode.cache import Cache
from gpt1_kernels.block.decode.weights import ModelParams
from gpt1_kernels.block.params import BlockConfig


class Decoder(ABC):
    """Continues `rows` sequences of up to `capacity` tokens. Logits are [rows, V], in fp32."""

    def __init__(self, params: ModelParams, *, rows: int, capacity: int) -> None:
        if rows < 1 or not 1 <= capacity <= len(params.positions):
            limits = f"at least 1 row, of 1 to {len(params.positions)} tokens"
            raise ValueError(f"rows is {rows} and capacity {capacity}; there must be {limits}")
        head, heads = params.head, params.config.n_head
        self.params, self.cache = params, Cache(rows, capacity, head.device)
        self.cache.allocate(range(len(params.blocks)), heads=heads, head_dim=head.shape[1] // heads, dtype=head.dtype)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        """A position past the cache's capacity is an error."""
        return F.embedding(ids, self.params.tokens) + F.embedding(
            positions, self.params.positions[: self.cache.capacity]
        )

    @abstractmethod
    def prefill(self, ids: Tensor, real: Tensor | None = None) -> Tensor:
        """Start afresh from prompts, [rows, T], padded on the left with any valid id. `real` is False there."""

    @abstractmethod
    def step(self, ids: Tensor) -> Tensor:
        """Add a token, [rows], to each row."""


def run_tokens(
    x: Tensor,
    blocks: Sequence[Sequence[Any]],
    head: Any,
    config: BlockConfig,
    *,
    project: Callable[..., tuple[Tensor, Tensor]],
    attend: Callable[[int, Tensor], Any],
) -> Tensor:
    """From embedded tokens, [N, D], to the head's output, in five calls a block, so five launches on a GPU.

    Each LayerNorm waits for the matmul that reads it. So `project(x, projection, norm=, gelu=, residual=)` gives its
    output and also the normalised `x`, which is the next residual. `attend` takes a layer and its qkv, [N, 3 D].
    """
    norm = None
    for layer, (qkv, attn_proj, ln_1, fc, mlp_proj, ln_2) in enumerate(blocks):
        packed, x = project(x, qkv, norm=norm)
        x, _ = project(attend(layer, packed), attn_proj, residual=x)
        activation, x = project(x, fc, norm=ln_1, gelu=config.approximate)
        x, _ = project(activation, mlp_proj, residual=x)
        norm = ln_2
    return project(x, head, norm=norm)[0]
