"""A stack of fused blocks: one dropout seed, and an autograd node for each block."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gpt1_kernels.block.assembly import Layer, Options
from gpt1_kernels.block.node import run_block
from gpt1_kernels.block.packing import Packing
from gpt1_kernels.block.params import BlockConfig, BlockParams, FlatParams, Norm, Projection, shift_norms
from gpt1_kernels.block.sites import sites_of
from gpt1_kernels.common.dropout import draw_seed, keep_threshold
from gpt1_kernels.ops.layer_norm.op import residual_layer_norm
from gpt1_kernels.runtime.autograd import refuse_func_transforms
from gpt1_kernels.runtime.backend import compute_dtype


def run(
    x: Tensor,
    blocks: Sequence[BlockParams],
    config: BlockConfig,
    packing: Packing,
    *,
    final_norm: Norm | None,
    recompute: bool,
    out_in_compute_dtype: bool,
    hidden_states: list[Tensor] | None,
    compute_copy: Tensor | None,
) -> Tensor:
    """Two tensors pass from block to block: the next matmul's input, in the compute dtype, and the residual's rows."""
    refuse_func_transforms()
    dtype, matmul_dtype = x.dtype, compute_dtype(x)
    if packing.rows is not None:
        needs_copy = final_norm is None and dtype != matmul_dtype
        x, compute_copy = packing.pack_with_copy(x, matmul_dtype if needs_copy else None)
    shape = x.shape
    if hidden_states is not None:
        hidden_states.append(packing.output(x))
    if final_norm is None:
        rows = x.detach()
        x = x if compute_copy is None else compute_copy
    else:
        first_norm, blocks = shift_norms(blocks, final_norm)
        x, rows = residual_layer_norm(x.flatten(0, 1), None, *first_norm, eps=config.eps, return_sum=True)
    x = x.flatten(0, -2).to(matmul_dtype).contiguous()

    options = Options(
        batch=shape[0],
        n_head=config.n_head,
        causal=bool(config.causal),
        max_document_length=packing.max_document_length(),
        attn_dropout_p=float(config.attn_dropout_p),
        attn_branch_dropout_p=float(config.attn_branch_dropout_p),
        mlp_branch_dropout_p=float(config.resid_dropout_p),
        eps=float(config.eps),
        exact_gelu=config.approximate == "none",
        recompute_gelu=bool(config.recompute_gelu),
        pre_norm=final_norm is not None,
        # The epilogue is timed on both passes. It saves other tensors, which a compiler must know beforehand.
        try_epilogue=torch.is_grad_enabled() and not torch.compiler.is_compiling(),
    )
    stack = [_flatten(block) for block in blocks]
    spans, seed = packing.spans(), _draw_seed(stack, config, x.device)
    residual_norm = None
    for index, params in enumerate(stack):
        if hidden_states is not None and index:
            hidden_states.append(packing.output((rows if options.pre_norm else x).view(shape).to(dtype)))
        out_dtype = matmul_dtype if out_in_compute_dtype or index < len(stack) - 1 else dtype
        layer = Layer(params, residual_norm, spans, seed, sites_of(index), options, out_dtype, x.requires_grad)
        if recompute and torch.is_grad_enabled():  # the seed is an input, so there is no random state to keep
            x, rows = checkpoint(run_block, (x, rows), layer, use_reentrant=False, preserve_rng_state=False)
        else:
            x, rows = run_block((x, rows), layer)
        if final_norm is None:  # its gradient comes through `x`, to the block that owns it
            weight, bias = params.ln_2
            residual_norm = Norm(weight.detach(), None if bias is None else bias.detach())
    return packing.output(x.view(shape))


def _flatten(block: BlockParams) -> FlatParams:
    qkv, *others = block
    if isinstance(block.qkv, Projection):
        return FlatParams(qkv, None, None, *others)  # type: ignore[arg-type]
    apart = [part if part.transposed else Projection(part.weight.t(), part.bias, part.lora, True) for part in block.qkv]
    return FlatParams(*apart, *others)  # type: ignore[arg-type]


def _draw_seed(stack: Sequence[FlatParams], config: BlockConfig, device: torch.device) -> Tensor | None:
    """None, and no draw, if nothing has dropout."""
    parts = [part for params in stack for part in params if isinstance(part, Projection)]
    rates = [part.lora.dropout_p for part in parts if part.lora is not None]
    rates += [config.attn_dropout_p, config.attn_branch_dropout_p, config.resid_dropout_p]
    return draw_seed(device, keep_threshold(max(rates)))
