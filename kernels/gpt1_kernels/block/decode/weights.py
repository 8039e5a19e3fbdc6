"""A language model's parameters, and the copy of them that the decode kernels read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.block.params import BlockConfig, BlockParams, Norm, Projection
from gpt1_kernels.ops.attention.op import unsupported_head_dim
from gpt1_kernels.runtime import backend
from gpt1_kernels.runtime.checks import check_shape

_HEAD_ALIGNMENT = 64  # cuBLAS's fast kernels need aligned rows of logits


class ModelParams(NamedTuple):
    """Embeddings, post-norm blocks and a head. `is_decodable` says whether a decoder takes such blocks."""

    tokens: Tensor  # [V, D]
    positions: Tensor  # [n_positions, D]
    blocks: Sequence[BlockParams]
    head: Tensor  # [V, D]; `tokens` itself, if they are tied
    config: BlockConfig

    def tensors(self) -> list[Tensor]:
        parts: list[Any] = [part for block in self.blocks for part in block]
        return [self.tokens, self.positions, self.head, *(each for part in parts for each in (part.weight, part.bias))]

    def is_decodable(self) -> bool:
        """Causal blocks with GELU and no dropout; [in, out] weights, each with a bias and no adapter."""
        config = self.config._replace(recompute_gelu=False)  # which only backward reads
        parts = [part for block in self.blocks for part in block]
        if config != BlockConfig(config.n_head, eps=config.eps, approximate=config.approximate):
            return False
        bare = (type(p) is Norm or (type(p) is Projection and p.lora is None and not p.transposed) for p in parts)
        return all(bare) and all(tensor is not None for tensor in self.tensors())


def can_use_kernels(params: ModelParams) -> bool:
    """Whether the decode kernels take this model. If only its dtype or size keeps them off, a notice says so."""
    if not backend.all_use_triton(("decode",), params.tokens.device):
        return False
    width = params.tokens.shape[1]
    cause = (
        backend.unsupported_dtype(*{tensor.dtype for tensor in params.tensors()})
        or backend.unsupported_width(width)
        or unsupported_head_dim(width // params.config.n_head)
    )
    if cause:
        backend.notice(f"decoding runs without its kernels: {cause}")
    return not cause


class DecodeWeights:
    """Buffers at fixed addresses, which a CUDA graph may read for as long as it likes. `load` fills them.

    Projections are in the compute dtype. Their weights keep the shape [in, out], but lie in memory as [out, in].
    """

    @torch.inference_mode(False)  # or a later call outside that mode could not load them
    def __init__(self, like: ModelParams, dtype: torch.dtype) -> None:
        (vocab, width), device = like.head.shape, like.head.device
        if width % like.config.n_head:
            raise ValueError(f"the width is {width}; it must be a multiple of the {like.config.n_head} heads")

        def zeros(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        def block(inner: int) -> BlockParams:
            sizes = (width, 3 * width), (width, width), (width, inner), (inner, width)
            qkv, attn_proj, fc, mlp_proj = (Projection(zeros(out, inputs).t(), zeros(out)) for inputs, out in sizes)
            ln_1, ln_2 = (Norm(*zeros(2, width, dtype=torch.float32)) for _ in range(2))
            return BlockParams(qkv, attn_proj, ln_1, fc, mlp_proj, ln_2)

        self.dtype, self._layout = dtype, _layout(like)
        self.padded_head = zeros(vocab + -vocab % _HEAD_ALIGNMENT, width)
        head, shared = self.padded_head[:vocab], like.tokens is like.head and like.tokens.dtype == dtype
        self.params = ModelParams(
            tokens=head if shared else zeros(len(like.tokens), width, dtype=like.tokens.dtype),
            positions=zeros(len(like.positions), width, dtype=like.positions.dtype),
            blocks=[block(inner=each.fc.weight.shape[-1]) for each in like.blocks],
            head=head,
            config=like.config,
        )

    def fits(self, params: ModelParams, dtype: torch.dtype) -> bool:
        return dtype == self.dtype and _layout(params) == self._layout

    @torch.no_grad()
    def load(self, params: ModelParams) -> None:
        for copy, source in dict(zip(self.params.tensors(), params.tensors(), strict=True)).items():  # a tied one once
            check_shape("a parameter", source, copy.shape)
            copy.copy_(source)


def _layout(params: ModelParams) -> tuple[object, ...]:
    """All that the buffers, and a graph that reads them, depend on."""
    traits = [(tensor.shape, tensor.dtype, tensor.device) for tensor in params.tensors()]
    return params.config, params.tokens is params.head, traits
