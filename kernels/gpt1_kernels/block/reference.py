"""Transformer blocks in plain PyTorch: the composed block, on the references of the single ops."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gpt1_kernels.block import composed, packing
from gpt1_kernels.block.checks import check_call
from gpt1_kernels.block.params import BlockConfig, BlockParams
from gpt1_kernels.ops.attention.reference import attention
from gpt1_kernels.ops.gelu.reference import bias_gelu
from gpt1_kernels.ops.layer_norm.reference import residual_layer_norm

_OPS = composed.Ops(attention, bias_gelu, residual_layer_norm)


def transformer_blocks(
    x: Tensor,
    blocks: Sequence[BlockParams],
    config: BlockConfig,
    *,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    query_mask: Tensor | None = None,
    max_tokens: int | None = None,
    compute_copy: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Takes the arguments of `gpt1_kernels.transformer_blocks`, but computes the padding too.

    One more, `dropout_masks`, replaces the random draws. Its keys are a layer and a field of `block.sites.Sites`.
    """
    check_call(x, config, key_mask, document_ids, query_mask, max_tokens, compute_copy)
    return composed.run(_OPS, x, blocks, config, packing.padded(key_mask, document_ids, query_mask), **options)
