"""The plain PyTorch form of each op, under the same names and signatures."""

from gpt1_kernels.attention.reference import causal_attention
from gpt1_kernels.cross_entropy.reference import linear_cross_entropy
from gpt1_kernels.embed.reference import embedding
from gpt1_kernels.gelu.reference import bias_gelu
from gpt1_kernels.layer_norm.reference import residual_layer_norm

__all__ = ["bias_gelu", "causal_attention", "embedding", "linear_cross_entropy", "residual_layer_norm"]
