"""Consecutive blocks as one autograd node: from parameters to the sublayers' records, and back to gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.block import attention, launchers, linear, lora, mlp, norm
from gpt1_kernels.block.checks import check_params
from gpt1_kernels.block.params import BlockParams, LoRA, Norm, Projection
from gpt1_kernels.block.sites import Sites
from gpt1_kernels.common.casts import in_compute_dtype
from gpt1_kernels.common.compute_copies import compute_copy, may_have_copies
from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.runtime.autograd import first_order, skip_absent_grads
from gpt1_kernels.runtime.launch import contiguous
from gpt1_kernels.runtime.planning import planned
from gpt1_kernels.runtime.private import has_saved_tensor_hooks, take_saved_tensors
from gpt1_kernels.runtime.records import Layout


class Options(NamedTuple):
    """What all the blocks of a stack share."""

    batch: int
    n_head: int
    attn_dropout_p: float
    resid_dropout_p: float
    eps: float
    exact_gelu: bool
    pre_norm: bool
    try_epilogue: bool


class Copies(NamedTuple):
    """What the matmuls read, in the compute dtype. Whatever is None here gets cast."""

    qkv_bias: Tensor | None = None
    qkv: Tensor | None = None
    attn_proj: Tensor | None = None
    fc: Tensor | None = None
    mlp_proj: Tensor | None = None


class _Params(NamedTuple):
    qkv: Projection
    attn_proj: Projection
    ln_1: Norm
    fc: Projection
    mlp_proj: Projection
    ln_2: Norm


class Layer(NamedTuple):
    """All that a block takes, but for the two tensors that the block before it makes."""

    params: _Params  # `ln_1` and `ln_2` are the norms that follow the two sublayers
    residual_norm: Norm | None  # if the residual's rows are an x_hat, the norm that made them
    copies: Copies
    spans: Tensor | None
    seed: Tensor | None
    sites: Sites
    options: Options
    out_dtype: torch.dtype
    needs_input: bool  # a gradient for `x`


class _Inputs(NamedTuple):
    x: Tensor  # [B T, D], in the compute dtype
    rows: Tensor  # of the residual
    layer: Layer


class _Saved(NamedTuple):
    block: launchers.Block
    x: Tensor | None
    activations: launchers.Saved
    residual_dtype: torch.dtype  # of its gradient
    needs_input: bool
    needs_vectors: bool


class _Upstream(NamedTuple):
    grad: Tensor
    grad_rows: Tensor | None
    saved: _Saved


_LAYER, _SAVED, _PARAMS = Layout(Layer), Layout(_Saved), Layout(_Params)


def copies_of(params: BlockParams, dtype: torch.dtype) -> Copies:
    operands = params.qkv.bias, params.qkv.weight, params.attn_proj.weight, params.fc.weight, params.mlp_proj.weight
    if torch.compiler.is_compiling() or not may_have_copies(operands):
        return Copies()
    return Copies(*[compute_copy(operand, dtype) for operand in operands])


def run_node(stream: tuple[Tensor, Tensor], layers: Sequence[Layer]) -> tuple[Tensor, Tensor]:
    """From the first block's input and the rows of its residual, to the same for the block after the last.

    After a post-norm block the output carries the whole gradient, and the rows are only a more exact copy of it.
    """
    tensors, constants = [], []
    for layer in layers:
        its_tensors, its_constants = _LAYER.split(layer)
        tensors += its_tensors
        constants.append(its_constants)
    return _Blocks.apply(layers[0].options.pre_norm, constants, *stream, *tensors)


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pre_norm: bool, constants: list[list[Any]], x: Tensor, rows: Tensor, *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        x, rows = x.detach(), rows.detach()  # as the later blocks get them, so that all share a plan
        saved, passes, is_hooked = [], [], has_saved_tensor_hooks()
        for its_tensors, its_constants in zip(_by_block(tensors, _LAYER), constants, strict=True):
            (x, rows, (its_saved, saved_constants)), plan = _forward.run((x, rows, *its_tensors), its_constants)
            saved += its_saved
            passes.append((saved_constants, None if is_hooked else plan))
        ctx.passes = passes
        ctx.save_for_backward(*saved)
        skip_absent_grads(ctx)
        if not pre_norm:
            ctx.mark_non_differentiable(rows)
        return x, rows

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, grad_rows: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = _by_block(take_saved_tensors(ctx), _SAVED)
        grads: list[Tensor | None] = []
        for constants, plan in reversed(ctx.passes):
            tensors = grad, grad_rows, *saved.pop()  # so the activations of a finished block are freed
            (grad, grad_rows, its_grads), _ = _backward.run(tensors, constants, after=plan, new=2)
            grads = its_grads + grads
        return None, None, grad, grad_rows, *grads


def _by_block(tensors: Sequence[Tensor | None], layout: Layout) -> list[Sequence[Tensor | None]]:
    size = layout.tensor_count
    return [tensors[start : start + size] for start in range(0, len(tensors), size)]


@planned(Layout(_Inputs))
def _forward(inputs: _Inputs) -> tuple[Tensor, Tensor, Any]:
    """The output, the next residual's rows, and a `_Saved` that has been split."""
    x, rows, layer = inputs
    params, options = layer.params, layer.options
    check_params(params, x, norm_names=("ln_2", "the next norm") if options.pre_norm else ("ln_1", "ln_2"))
    block = _assemble(layer, x.dtype)
    output = launchers.block_forward(
        block=block,
        x=x,
        residual=norm.Residual(rows.contiguous(), *[vector.contiguous() for vector in layer.residual_norm or ()]),
        out_dtype=layer.out_dtype,
        try_epilogue=options.try_epilogue,
    )
    biases = params.qkv.bias, params.attn_proj.bias, params.fc.bias, params.mlp_proj.bias
    saved = _Saved(
        block=block,
        x=block.attention.qkv.if_needed(x),
        activations=output.saved,
        residual_dtype=rows.dtype if options.pre_norm else x.dtype,
        needs_input=layer.needs_input,
        needs_vectors=any(vector.requires_grad for vector in (*biases, *params.ln_1, *params.ln_2)),
    )
    return output.out, output.saved.mlp_norm.x_hat if output.sum is None else output.sum, _SAVED.split(saved)


@planned(Layout(_Upstream))
def _backward(upstream: _Upstream) -> tuple[Tensor | None, Tensor | None, list[Tensor | None]]:
    """The gradients of `x`, of the residual's rows, and of a `Layer`'s tensors, which begin with the parameters."""
    grad, grad_rows, saved = upstream
    grads = launchers.block_backward(
        block=saved.block,
        grad=grad.contiguous(),
        grad_sum=contiguous(grad_rows) if saved.block.mlp_norm.pre_norm else None,
        x=saved.x,
        saved=saved.activations,
        residual_dtype=saved.residual_dtype,
        needs_input=saved.needs_input,
        needs_vectors=saved.needs_vectors,
    )
    of_params = _PARAMS.split(_param_grads(grads, saved.block))[0]
    return grads.x, grads.sum, of_params + [None] * (_LAYER.tensor_count - len(of_params))


def _assemble(layer: Layer, compute_dtype: torch.dtype) -> launchers.Block:
    """Cast what the matmuls read and has no copy, in one launch, and hand each part its own settings."""
    params, copies, seed, sites, options = layer.params, layer.copies, layer.seed, layer.sites, layer.options
    projections = {"qkv": params.qkv, "attn_proj": params.attn_proj, "fc": params.fc, "mlp_proj": params.mlp_proj}
    operands = [params.qkv.bias if copies.qkv_bias is None else copies.qkv_bias]
    for name, (weight, _, low_rank, _) in projections.items():
        operands += [weight if (copy := getattr(copies, name)) is None else copy]
        operands += [] if low_rank is None else [low_rank.a, low_rank.b]
    cast = iter(in_compute_dtype(operands, compute_dtype))
    qkv_bias = next(cast)

    linears = {}
    for name, (weight, bias, low_rank, _) in projections.items():
        compute_weight, adapter = next(cast), None
        if low_rank is not None:
            dropout = Dropout.at(getattr(sites, name), seed=seed, p=low_rank.dropout_p)
            adapter = lora.Adapter(next(cast), next(cast), low_rank.scale, dropout, grad_dtype=low_rank.a.dtype)
        bias = qkv_bias if name == "qkv" else bias.contiguous()
        linears[name] = linear.Linear(compute_weight, bias, weight.dtype if weight.requires_grad else None, adapter)

    def add_norm(params: Norm, site: int) -> norm.AddNorm:
        dropout = Dropout.at(site, seed=seed, p=options.resid_dropout_p)
        return norm.AddNorm(
            params.weight.contiguous(), params.bias.contiguous(), dropout, options.eps, options.pre_norm
        )

    return launchers.Block(
        attention=attention.Attention(
            qkv=linears["qkv"],
            proj=linears["attn_proj"],
            dropout=Dropout.at(sites.attention_weights, seed=seed, p=options.attn_dropout_p),
            spans=layer.spans,
            batch=options.batch,
            n_head=options.n_head,
        ),
        attention_norm=add_norm(params.ln_1, sites.attention_branch),
        mlp=mlp.MLP(fc=linears["fc"], proj=linears["mlp_proj"], exact_gelu=options.exact_gelu),
        mlp_norm=add_norm(params.ln_2, sites.mlp_branch),
    )


def _param_grads(grads: launchers.Grads, block: launchers.Block) -> BlockParams:
    vectors: Any = [None] * 8
    if grads.vectors is not None:
        width, inner = block.mlp.fc.weight.shape
        vectors = grads.vectors.split_with_sizes([3 * width, width, width, width, inner, width, width, width])
    qkv_bias, attn_proj_bias, ln_1_weight, ln_1_bias, fc_bias, mlp_proj_bias, ln_2_weight, ln_2_bias = vectors

    def of_projection(matrices: Any, bias: Tensor) -> Projection:
        return Projection(matrices.weight, bias, None if matrices.adapter is None else LoRA(*matrices.adapter))

    return BlockParams(
        qkv=of_projection(grads.qkv, qkv_bias),
        attn_proj=of_projection(grads.attn_proj, attn_proj_bias),
        ln_1=Norm(ln_1_weight, ln_1_bias),
        fc=of_projection(grads.fc, fc_bias),
        mlp_proj=of_projection(grads.mlp_proj, mlp_proj_bias),
        ln_2=Norm(ln_2_weight, ln_2_bias),
    )
