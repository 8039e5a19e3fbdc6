"""The plain PyTorch form of each op, under the same names and signatures; and attention in its parts."""

from gpt1_kernels.block.reference import transformer_blocks
from gpt1_kernels.ops.attention.reference import (
    attention,
    attention_weights,
    causal_attention,
    visible_keys,
    weigh_values,
)
from gpt1_kernels.ops.cross_entropy.reference import linear_cross_entropy
from gpt1_kernels.ops.embedding.reference import embedding
from gpt1_kernels.ops.gelu.reference import bias_gelu
from gpt1_kernels.ops.layer_norm.reference import residual_layer_norm

__all__ = [
    "attention",
    "attention_weights",
    "bias_gelu",
    "causal_attention",
    "embedding",
    "linear_cross_entropy",
    "residual_layer_norm",
    "transformer_blocks",
    "visible_keys",
    "weigh_values",
]
