"""Fused Triton kernels for transformer training, as PyTorch ops.

These modules are public too: `nn` has the ops as layers, `reference` has each in PyTorch, `testing` compares the two,
and `support` has what a model built on the ops needs around them.
"""

from gpt1_kernels.block.op import can_fuse_blocks, transformer_blocks
from gpt1_kernels.block.params import BlockConfig, BlockParams, LoRA, Norm, Projection
from gpt1_kernels.ops.attention.op import attention, causal_attention
from gpt1_kernels.ops.cross_entropy.op import linear_cross_entropy
from gpt1_kernels.ops.embedding.op import embedding, embedding_with_compute_copy
from gpt1_kernels.ops.gelu.op import bias_gelu
from gpt1_kernels.ops.layer_norm.op import residual_layer_norm
from gpt1_kernels.runtime.backend import BackendError, autocast_dtype, backend_name
from gpt1_kernels.runtime.choices import restore_tuning, tuning_choices

__all__ = [
    "BackendError",
    "BlockConfig",
    "BlockParams",
    "LoRA",
    "Norm",
    "Projection",
    "attention",
    "autocast_dtype",
    "backend_name",
    "bias_gelu",
    "can_fuse_blocks",
    "causal_attention",
    "embedding",
    "embedding_with_compute_copy",
    "linear_cross_entropy",
    "residual_layer_norm",
    "restore_tuning",
    "transformer_blocks",
    "tuning_choices",
]
