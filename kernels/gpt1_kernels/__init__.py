"""Fused Triton kernels for transformer training, as PyTorch ops. `gpt1_kernels.reference` has their plain forms."""

from gpt1_kernels.attention.op import causal_attention
from gpt1_kernels.cross_entropy.op import linear_cross_entropy
from gpt1_kernels.embed.op import embedding
from gpt1_kernels.gelu.op import bias_gelu
from gpt1_kernels.layer_norm.op import residual_layer_norm
from gpt1_kernels.runtime.backend import backend_name
from gpt1_kernels.runtime.choices import restore_tuning, tuning_choices

__all__ = [
    "backend_name",
    "bias_gelu",
    "causal_attention",
    "embedding",
    "linear_cross_entropy",
    "residual_layer_norm",
    "restore_tuning",
    "tuning_choices",
]
