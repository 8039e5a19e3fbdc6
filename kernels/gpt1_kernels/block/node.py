"""One fused block as an autograd node. Here its records become flat lists, and its two passes become plans."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.block import launchers, norm
from gpt1_kernels.block.assembly import Layer, assemble, param_grads
from gpt1_kernels.block.checks import check_params
from gpt1_kernels.block.params import FlatParams
from gpt1_kernels.runtime.autograd import first_order, skip_absent_grads, unaliased
from gpt1_kernels.runtime.launch import contiguous
from gpt1_kernels.runtime.planning import planned
from gpt1_kernels.runtime.records import Layout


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
    qkv_apart: bool


class _Upstream(NamedTuple):
    grad: Tensor
    grad_rows: Tensor | None
    saved: _Saved


_LAYER, _SAVED, _PARAMS = Layout(Layer), Layout(_Saved), Layout(FlatParams)


def run_block(stream: tuple[Tensor, Tensor], layer: Layer) -> tuple[Tensor, Tensor]:
    """From a block's input and the rows of its residual, to the same for the next block.

    After a post-norm block the output carries the whole gradient, and the rows are only a more exact copy of it.
    """
    tensors, constants = _LAYER.split(layer)
    return _Block.apply(layer.options.pre_norm, constants, *unaliased(*stream, *tensors))


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pre_norm: bool, constants: list[Any], *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
        out, rows, (saved, ctx.constants) = _forward(tensors, constants)
        ctx.save_for_backward(*saved)
        skip_absent_grads(ctx)
        if not pre_norm:
            ctx.mark_non_differentiable(rows)
        return out, rows

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, grad_rows: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None and grad_rows is None:
            return (None,) * len(ctx.needs_input_grad)
        if grad is None:  # the loss reads only a pre-norm stack's hidden state
            grad = torch.zeros_like(grad_rows)  # type: ignore[arg-type]
        grads = _backward((grad, grad_rows, *ctx.saved_tensors), ctx.constants)
        # The kernels also sum the gradients of biases that are not there, which autograd would refuse.
        pairs = zip((None, None, *grads), ctx.needs_input_grad, strict=True)
        return tuple([grad if is_needed else None for grad, is_needed in pairs])


@planned(Layout(_Inputs))
def _forward(inputs: _Inputs) -> tuple[Tensor, Tensor, Any]:
    """The output, the next residual's rows, and a `_Saved` that has been split."""
    x, rows, layer = inputs
    params, options = layer.params, layer.options
    check_params(params, x, norm_names=("ln_2", "the next norm") if options.pre_norm else ("ln_1", "ln_2"))
    block = assemble(layer, x.dtype)
    output = launchers.block_forward(
        block=block,
        x=x,
        residual=norm.Residual(rows.contiguous(), *map(contiguous, layer.residual_norm or ())),
        out_dtype=layer.out_dtype,
        try_epilogue=options.try_epilogue,
    )
    vectors = params.ln_1.weight, params.ln_2.weight, *(part.bias for part in params if part is not None)
    saved = _Saved(
        block=block,
        x=x if block.attention.reads_input() else None,
        activations=output.saved,
        residual_dtype=rows.dtype if options.pre_norm else x.dtype,
        needs_input=layer.needs_input,
        needs_vectors=any(vector is not None and vector.requires_grad for vector in vectors),
        qkv_apart=params.k is not None,
    )
    return output.out, output.saved.mlp_norm.x_hat if output.sum is None else output.sum, _SAVED.split(saved)


@planned(Layout(_Upstream))
def _backward(upstream: _Upstream) -> list[Tensor | None]:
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
    of_params = _PARAMS.split(param_grads(grads, saved.block, qkv_apart=saved.qkv_apart))[0]
    return [grads.x, grads.sum, *of_params, *[None] * (_LAYER.tensor_count - len(of_params))]
