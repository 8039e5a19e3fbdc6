"""One block, forward and backward: attention and the MLP, each followed by a norm. Tensors are [B T, D].

Biases are added by the kernel that follows their matmul, and their gradients summed by the kernel that precedes it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.block import attention, linear, lora, mlp, norm
from gpt1_kernels.block.epilogue import epilogue_wins
from gpt1_kernels.common.sums import finish_sums
from gpt1_kernels.runtime.records import launcher


class Block(NamedTuple):
    attention: attention.Attention
    attention_norm: norm.AddNorm
    mlp: mlp.MLP
    mlp_norm: norm.AddNorm


class Saved(NamedTuple):
    attention: attention.Saved
    attention_norm: norm.Saved
    mlp_input: Tensor | None
    mlp: mlp.Saved
    mlp_norm: norm.Saved


class Output(NamedTuple):
    out: Tensor
    sum: Tensor | None  # a pre-norm block's next residual
    saved: Saved


class BlockGrads(NamedTuple):
    x: Tensor | None
    sum: Tensor | None
    qkv: linear.LinearGrads
    k_adapter: lora.AdapterGrads | None
    v_adapter: lora.AdapterGrads | None
    attn_proj: linear.LinearGrads
    fc: linear.LinearGrads
    mlp_proj: linear.LinearGrads
    vectors: Tensor | None  # the four biases' and the two norms', end to end, in the order that forward uses them


@launcher
def block_forward(
    *, block: Block, x: Tensor, residual: norm.Residual, out_dtype: torch.dtype, try_epilogue: bool
) -> Output:
    branch, attention_saved = attention.forward(block.attention, x)
    x, residual, attention_norm_saved = norm.forward(
        block.attention_norm, branch, branch_bias=block.attention.proj.bias, residual=residual, out_dtype=x.dtype
    )
    branch, mlp_saved = mlp.forward(block.mlp, x, use_epilogue=try_epilogue and epilogue_wins(block.mlp, x))
    out, residual, mlp_norm_saved = norm.forward(
        block.mlp_norm, branch, branch_bias=block.mlp.proj.bias, residual=residual, out_dtype=out_dtype
    )
    mlp_input = x if block.mlp.fc.reads_input() else None
    saved = Saved(attention_saved, attention_norm_saved, mlp_input, mlp_saved, mlp_norm_saved)
    return Output(out, residual.rows if block.mlp_norm.pre_norm else None, saved)


@launcher
def block_backward(
    *,
    block: Block,
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor | None,
    saved: Saved,
    residual_dtype: torch.dtype,
    needs_input: bool,
    needs_vectors: bool,
) -> BlockGrads:
    compute_dtype = block.attention.qkv.weight.dtype
    after_mlp = norm.backward(
        block.mlp_norm,
        grad,
        grad_sum=grad_sum,
        saved=saved.mlp_norm,
        branch_dtype=compute_dtype,
        residual_dtype=residual_dtype,
        sum_vectors=needs_vectors,
    )
    of_mlp = mlp.backward(
        block.mlp, after_mlp.branch, x=saved.mlp_input, saved=saved.mlp, add_to=after_mlp.add_to, sum_bias=needs_vectors
    )
    after_attention = norm.backward(
        block.attention_norm,
        of_mlp.x,
        grad_sum=after_mlp.sum,
        saved=saved.attention_norm,
        branch_dtype=compute_dtype,
        residual_dtype=residual_dtype,
        sum_vectors=needs_vectors,
    )
    of_attention = attention.backward(
        block.attention,
        after_attention.branch,
        x=x,
        saved=saved.attention,
        add_to=after_attention.add_to,
        needs_input=needs_input,
        sum_bias=needs_vectors,
    )
    partials = of_attention.qkv_bias_partial, after_attention.partial, of_mlp.fc_bias_partial, after_mlp.partial
    return BlockGrads(
        x=of_attention.x,
        sum=after_attention.sum,
        qkv=of_attention.qkv,
        k_adapter=of_attention.k_adapter,
        v_adapter=of_attention.v_adapter,
        attn_proj=of_attention.proj,
        fc=of_mlp.fc,
        mlp_proj=of_mlp.proj,
        vectors=finish_sums(partials, block.attention_norm.weight.dtype),
    )
