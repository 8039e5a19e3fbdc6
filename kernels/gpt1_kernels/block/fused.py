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
    dtype, matmul_dtype, pre_norm = x.dtype, compute_dtype(x), final_norm is not None
    shape = x.shape if packing.rows is None else (1, len(packing.rows), x.shape[2])
    first_norms, blocks = ([], blocks) if final_norm is None else shift_norms(blocks, final_norm)

    def enter(x: Tensor, copy: Tensor | None, index: int) -> tuple[Tensor, Tensor]:
        """Those two tensors, from that block's input in the padded form."""
        if packing.kept is not None:
            x, copy = packing.input_with_copy(x, None if pre_norm or dtype == matmul_dtype else matmul_dtype)
        if pre_norm:
            x, rows = residual_layer_norm(x.flatten(0, 1), None, *first_norms[index], eps=config.eps, return_sum=True)
        else:
            x, rows = x if copy is None else copy, x.detach()
        return x.flatten(0, -2).to(matmul_dtype).contiguous(), rows

    if hidden_states is not None:  # each block reads its state, which so gets the whole gradient
        x, compute_copy = packing.zeroed(x), None
        hidden_states.append(x)
    x, rows = enter(x, compute_copy, 0)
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
        pre_norm=pre_norm,
        # The epilogue is timed on both passes. It saves other tensors, which a compiler must know beforehand.
        try_epilogue=torch.is_grad_enabled() and not torch.compiler.is_compiling(),
    )
    stack = [_flatten(block) for block in blocks]
    spans, seed = packing.spans(), _draw_seed(stack, config, x.device)
    residual_norm = None
    for index, params in enumerate(stack):
        if hidden_states is not None and index:
            hidden_states.append(packing.output((rows if pre_norm else x).view(shape)))
            (x, rows), residual_norm = enter(hidden_states[-1], None, index), None
        is_for_matmul = out_in_compute_dtype if index == len(stack) - 1 else hidden_states is None
        out_dtype = matmul_dtype if is_for_matmul else dtype
        layer = Layer(params, residual_norm, spans, seed, sites_of(index), options, out_dtype, x.requires_grad)
        if recompute and torch.is_grad_enabled():  # the seed is an input, so there is no random state to keep
            x, rows = checkpoint(run_block, (x, rows), layer, use_reentrant=False, preserve_rng_state=False)
        else:
            x, rows = run_block((x, rows), layer)
        if not pre_norm:  # its gradient comes through `x`, to the block that owns it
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
