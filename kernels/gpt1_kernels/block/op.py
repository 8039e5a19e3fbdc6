"""A stack of transformer blocks: checks made once, one dropout seed, and an autograd node for every few blocks."""

from collections.abc import Sequence

import torch
import torch.utils.checkpoint
from torch import Tensor

from gpt1_kernels.block import composed, packing
from gpt1_kernels.block.checks import check_call
from gpt1_kernels.block.params import Attend, BlockConfig, BlockParams, Norm, Projection
from gpt1_kernels.block.sites import sites_of
from gpt1_kernels.block.stopgap import attention
from gpt1_kernels.common.dropout import draw_seed, keep_threshold
from gpt1_kernels.ops.attention.op import unsupported_head_dim
from gpt1_kernels.ops.attention.spans import make_spans
from gpt1_kernels.ops.gelu.op import bias_gelu
from gpt1_kernels.ops.layer_norm.op import residual_layer_norm
from gpt1_kernels.runtime import backend
from gpt1_kernels.runtime.autograd import refuse_func_transforms
from gpt1_kernels.runtime.private import has_saved_tensor_hooks

_PARTS = ("attention", "bias_gelu", "layer_norm")
_OPS = composed.Ops(attention, bias_gelu, residual_layer_norm)
BLOCKS_IN_A_NODE = 4  # more would spare the host little, and hold more gradients at once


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
    if not cause and not backend.all_use_triton(_PARTS, x.device, backend.full_precision(backend.compute_dtype(x))):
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
            under `support.static_shapes` they are computed after all, and then zeroed.
        recompute: Keep only each block's input, and run the block again in backward, with the same results.
        hidden_states: A list, to which each block's input, [B, T, D], is appended.
        attend: `attend(layer, q, k, v)`, all [B, T, H, Dh], stands in for attention, its masks and its dropout, as
            with a key/value cache. It is called once a layer, so the blocks are composed and never recomputed.
        compute_copy: `x` in autocast's dtype, if the caller has it. It may spare a cast, and then gets the gradient.
        out_in_compute_dtype: Leave the result in autocast's dtype, which spares a cast if a matmul comes next.
    """
    check_call(x, config, key_mask, document_ids, query_mask, compute_copy)
    is_fused = attend is None and config.activation == "gelu" and len(blocks) > 0
    is_fused = is_fused and query_mask is None and hidden_states is None and _is_covered(blocks, config, final_norm)
    if is_fused and can_fuse_blocks(x, config.n_head):
        return _fused(
            x, blocks, config, final_norm, key_mask, document_ids, recompute, compute_copy, out_in_compute_dtype
        )
    return composed.run(
        *(_OPS, x, blocks, config, packing.packed(key_mask, document_ids, query_mask, few_sizes=x.is_cuda)),
        final_norm=final_norm,
        recompute=recompute,
        out_in_compute_dtype=out_in_compute_dtype,
        hidden_states=hidden_states,
        attend=attend,
    )


def _is_covered(blocks: Sequence[BlockParams], config: BlockConfig, final_norm: Norm | None) -> bool:
    if not config.causal or config.attn_proj_dropout_p is not None or (final_norm and final_norm.bias is None):
        return False
    parts = [part for block in blocks for part in block]
    return all(getattr(part, "bias", None) is not None and not getattr(part, "transposed", False) for part in parts)


def _fused(
    x: Tensor,
    blocks: Sequence[BlockParams],
    config: BlockConfig,
    final_norm: Norm | None,
    key_mask: Tensor | None,
    document_ids: Tensor | None,
    recompute: bool,
    compute_copy: Tensor | None,
    out_in_compute_dtype: bool,
) -> Tensor:
    from gpt1_kernels.block.node import Layer, Options, copies_of, run_node

    refuse_func_transforms()
    options = Options(
        batch=x.shape[0],
        n_head=config.n_head,
        attn_dropout_p=float(config.attn_dropout_p),
        resid_dropout_p=float(config.resid_dropout_p),
        eps=float(config.eps),
        exact_gelu=config.approximate == "none",
        pre_norm=final_norm is not None,
        # The epilogue is timed on both passes. It saves other tensors, which a compiler must know beforehand.
        try_epilogue=torch.is_grad_enabled() and not torch.compiler.is_compiling(),
    )
    adapters = [part.lora for block in blocks for part in _projections(block) if part.lora is not None]
    rates = [config.attn_dropout_p, config.resid_dropout_p, *(adapter.dropout_p for adapter in adapters)]
    spans = make_spans(key_mask, document_ids)
    seed = draw_seed(x.device, keep_threshold(max(rates)))

    shape, compute_dtype = x.shape, backend.compute_dtype(x)
    last_dtype = compute_dtype if out_in_compute_dtype else x.dtype
    if final_norm is None:
        rows = x.detach()
        x = x if compute_copy is None else compute_copy
    else:
        # Each norm moves back, to follow the sublayer before it. Then a pre-norm block has a post-norm block's order.
        x, rows = residual_layer_norm(x.flatten(0, 1), None, *blocks[0].ln_1, eps=config.eps, return_sum=True)
        following = [*(block.ln_1 for block in blocks[1:]), final_norm]
        blocks = [
            BlockParams(block.qkv, block.attn_proj, block.ln_2, block.fc, block.mlp_proj, after)
            for block, after in zip(blocks, following, strict=True)
        ]
    x = x.flatten(0, -2).to(compute_dtype)

    def layer(index: int, *, needs_input: bool) -> Layer:
        params, residual_norm = blocks[index], None
        if index and final_norm is None:  # its gradient comes through `x`, to the block that owns it
            residual_norm = Norm(*[vector.detach() for vector in blocks[index - 1].ln_2])
        copies, out_dtype = copies_of(params, compute_dtype), last_dtype if index == len(blocks) - 1 else compute_dtype
        return Layer(params, residual_norm, copies, spans, seed, sites_of(index), options, out_dtype, needs_input)

    start, most = 0, 1 if recompute else _most_blocks_in_a_node()
    while start < len(blocks):
        # Until something needs a gradient each block runs alone, so that a frozen one saves nothing.
        end = min(start + (most if x.requires_grad else 1), len(blocks))
        args = (x, rows), [layer(index, needs_input=x.requires_grad) for index in range(start, end)]
        if recompute:  # the seed is an input, so there is no random state to keep
            x, rows = torch.utils.checkpoint.checkpoint(run_node, *args, use_reentrant=False, preserve_rng_state=False)
        else:
            x, rows = run_node(*args)
        start = end
    return x.view(shape)


def _most_blocks_in_a_node() -> int:
    """Fewer nodes cost the host less. But a node hands over its gradients together, and unpacks all it saved at once.

    The first would delay DDP's gradient exchange; the second would bring back several blocks' offloaded activations.
    """
    if backend.is_distributed() or has_saved_tensor_hooks() or not torch.is_grad_enabled():
        return 1
    return BLOCKS_IN_A_NODE


def _projections(block: BlockParams) -> tuple[Projection, ...]:
    return block.qkv, block.attn_proj, block.fc, block.mlp_proj
