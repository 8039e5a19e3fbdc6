"""Generation from a post-norm language model, one token at a time.

A decoder's `prefill` reads the prompts into its `Cache`, and its `step` adds a token to each. Where
`can_use_kernels(params)`, load a `DecodeWeights` and give it to a `KernelDecoder`; on a CPU, use a `CpuDecoder`.
"""

from gpt1_kernels.block.decode.cache import Cache
from gpt1_kernels.block.decode.cpu import CpuDecoder
from gpt1_kernels.block.decode.gpu import KernelDecoder
from gpt1_kernels.block.decode.trial import choose_variant
from gpt1_kernels.block.decode.weights import DecodeWeights, ModelParams, can_use_kernels

__all__ = ["Cache", "CpuDecoder", "DecodeWeights", "KernelDecoder", "ModelParams", "can_use_kernels", "choose_variant"]
