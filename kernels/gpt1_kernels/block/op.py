"""A stack of transformer blocks: checks, and the choice between the fused block and the composed one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpt1_kernels.block import composed, packing
from gpt1_kernels.block.checks import check_call
from gpt1_kernels.block.params import Attend, BlockConfig, BlockParams, Norm
from gpt1_kernels.common import cpu_dropout
from gpt1_kernels.ops.attention.op import attention, unsupported_head_dim
from gpt1_kernels.ops.gelu.op import bias_gelu
from gpt1_kernels.ops.layer_norm.op import residual_layer_norm
from gpt1_kernels.runtime import backend

_PARTS = ("attention", "bias_gelu", "layer_norm")


def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    """In place when a CPU infers: it pays for every page of new memory, and this is a block's widest tensor."""
    if torch.is_grad_enabled() or not cpu_dropout.is_eager_cpu(x) or backend.all_use_triton(("bias_gelu",), x.device):
        return bias_gelu(x, approximate=approximate)
    return torch.ops.aten.gelu_(x, approximate=approximate)


_OPS = composed.Ops(attention, _gelu, residual_layer_norm)


def can_fuse_blocks(x: Tensor, heads: int) -> bool:
    """Whether `transformer_blocks` has a fused block for this input. If not, it composes one of the single ops.

    If the kernels are on, and the input's dtype or size is the obstacle, a notice says so once.
    """
    if x.ndim != 3 or not x.numel() or not backend.all_use_triton(_PARTS, x.device):
        return False
    width = x.shape[2]
    cause = (
        backend.unsupported_dtype(x.dtype) or backend.unsupported_width(width) or unsupported_head_dim(width // heads)
    )
    is_slower = backend.full_precision(backend.compute_dtype(x))
    if not cause and is_slower and not backend.all_use_triton(_PARTS, x.device, slower=True):
        cause = "the dtype is torch.float32, which the tensor cores take only as TF32; use torch.autocast"
    if cause:
        backend.notice(f"the blocks run as separate ops: {cause}")
    return not cause


def transformer_blocks(
    x: Tensor,
    blocks: Sequence[BlockParams],
    config: BlockConfig,
    *,
    final_norm: Norm | None = None,
    key_mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    query_mask: Tensor | None = None,
    max_tokens: int | None = None,
    recompute: bool = False,
    hidden_states: list[Tensor] | None = None,
    attend: Attend | None = None,
    compute_copy: Tensor | None = None,
    out_in_compute_dtype: bool = False,
) -> Tensor:
    """A stack of transformer blocks, on any backend, device and dtype.

    A post-norm block is x = ln_1(x + drop(attention(x))), then x = ln_2(x + drop(mlp(x))). Where the kernels allow,
    each block is one fused op. Elsewhere it is composed of the single ops.

    Args:
        x: The input, [B, T, D].
        blocks: Each block's parameters.
        config: The settings that they share.
        final_norm: Makes them pre-norm blocks, x += drop(attention(ln_1(x))) and so on, and ends the stack.
        key_mask: [B, T], True at the tokens that others may attend to.
        document_ids: [B, T]. A run of equal ids attends only within itself.
        query_mask: [B, T], True at the outputs that are wanted. Positions in neither it nor `key_mask` come out as
            zeros, and are not computed. That takes one host sync; so under `torch.compile`, in a CUDA graph and
            under `support.static_shapes` they are computed after all, and then zeroed, unless `max_tokens` is given.
        max_tokens: A promise that at most so many positions are in either mask. They are then picked out with no
            host sync, compiled or in a CUDA graph too. A batch that does not fit is an error.
        recompute: Keep only each block's input, and run the block again in backward, with the same results.
        hidden_states: A list, to which each block's input, [B, T, D], is appended. Gradients pass through them.
        attend: `attend(layer, q, k, v)`, all [B, T, H, Dh], stands in for attention, its masks and its dropout, as
            with a key/value cache. It is called once a layer, so the blocks are composed and never recomputed.
        compute_copy: `x` in autocast's dtype, if the caller has it. It may spare a cast, and then gets the gradient.
        out_in_compute_dtype: Leave the result in autocast's dtype, which spares a cast if a matmul comes next.
    """
    check_call(x, config, key_mask, document_ids, query_mask, max_tokens, compute_copy)
    is_fused = attend is None and config.activation == "gelu" and len(blocks) > 0 and can_fuse_blocks(x, config.n_head)
    masks = key_mask, document_ids, query_mask
    options: dict[str, Any] = {
        "final_norm": final_norm,
        "recompute": recompute,
        "hidden_states": hidden_states,
        "out_in_compute_dtype": out_in_compute_dtype,
    }
    if not is_fused:
        tokens = packing.packed(*masks, max_tokens=max_tokens, few_sizes=x.is_cuda)
        return composed.run(_OPS, x, blocks, config, tokens, attend=attend, **options)
    from gpt1_kernels.block import fused, gather  # only now, as they need Triton

    select = packing.select if torch.compiler.is_compiling() else gather.select  # a compiler fuses the former itself
    tokens = packing.packed(*masks, max_tokens=max_tokens, few_sizes=True, select=select)
    return fused.run(x, blocks, config, tokens, compute_copy=compute_copy, **options)
