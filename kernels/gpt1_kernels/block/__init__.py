"""Whole post-norm transformer blocks as one op, which fuses across the parts and costs little host time."""

from gpt1_kernels.block.op import BlockSettings, BlockWeights, can_fuse_blocks, transformer_blocks

__all__ = ["BlockSettings", "BlockWeights", "can_fuse_blocks", "transformer_blocks"]
