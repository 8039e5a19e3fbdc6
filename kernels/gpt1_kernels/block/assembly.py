"""From a block's parameters to the records that its sublayers run on, and from their gradients back to parameters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.block import attention, launchers, linear, lora, mlp, norm
from gpt1_kernels.block.params import FlatParams, LoRA, Norm, Projection
from gpt1_kernels.block.sites import Sites
from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.runtime.launch import contiguous
from gpt1_kernels.runtime.private import copy_in_one_launch


class Options(NamedTuple):
    """What all the blocks of a stack share."""

    batch: int
    n_head: int
    causal: bool
    max_document_length: int
    attn_dropout_p: float
    attn_branch_dropout_p: float
    mlp_branch_dropout_p: float
    eps: float
    exact_gelu: bool
    recompute_gelu: bool
    pre_norm: bool
    try_epilogue: bool


class Layer(NamedTuple):
    """All that a block takes, but for the two tensors that the block before it makes."""

    params: FlatParams  # `ln_1` and `ln_2` are the norms that follow the two sublayers
    residual_norm: Norm | None  # if the residual's rows are an x_hat, the norm that made them
    spans: Tensor | None
    seed: Tensor | None
    sites: Sites
    options: Options
    out_dtype: torch.dtype
    needs_input: bool  # a gradient for `x`


class _Casts:
    """Hands out tensors in the compute dtype. `fill` writes them all, with one launch for each dtype that it reads."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.pairs: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}

    def joined(self, *parts: Tensor) -> Tensor:
        """The parts end to end. So packing Q, K and V costs no more than casting them."""
        first = parts[0]
        if len(parts) == 1 and first.dtype == self.dtype:
            return first
        if torch.compiler.is_compiling():
            return (first if len(parts) == 1 else torch.cat(parts)).to(self.dtype)
        if len(parts) == 1:
            out = torch.empty_like(first, dtype=self.dtype)
        else:
            out = first.new_empty(len(parts) * len(first), *first.shape[1:], dtype=self.dtype)
        for target, part in zip([out] if len(parts) == 1 else out.chunk(len(parts)), parts, strict=True):
            self.pairs.setdefault(part.dtype, []).append((target, part))
        return out

    def fill(self) -> None:
        for pairs in self.pairs.values():
            copy_in_one_launch([target for target, _ in pairs], [part for _, part in pairs])


def assemble(layer: Layer, compute_dtype: torch.dtype) -> launchers.Block:
    """Cast what the matmuls read, and hand each part its own settings."""
    params, seed, sites, options, casts = layer.params, layer.seed, layer.sites, layer.options, _Casts(compute_dtype)

    def adapter(part: Projection | None, site: int, start: int = 0) -> lora.Adapter | None:
        if part is None or part.lora is None:
            return None
        a, b, scale, p = part.lora
        return lora.Adapter(casts.joined(a), casts.joined(b), scale, Dropout.at(site, seed=seed, p=p), a.dtype, start)

    def as_linear(parts: list[Projection], bias: Tensor | None, site: int) -> linear.Linear:
        """The adapter is that of the first part."""
        trained = [part.weight.dtype for part in parts if part.weight.requires_grad]
        weight = casts.joined(*[part.weight for part in parts])
        grad_dtype = trained[0] if trained else None
        return linear.Linear(weight, contiguous(bias), grad_dtype, adapter(parts[0], site), parts[0].transposed)

    def add_norm(params: Norm, site: int, p: float) -> norm.AddNorm:
        dropout = Dropout.at(site, seed=seed, p=p)
        return norm.AddNorm(params.weight.contiguous(), contiguous(params.bias), dropout, options.eps, options.pre_norm)

    qkv = [part for part in (params.qkv, params.k, params.v) if part is not None]
    qkv_bias, width = None, params.ln_1.weight.shape[0]
    if biases := [part.bias for part in qkv if part.bias is not None]:  # cuBLAS adds this one, so it is cast too
        qkv_bias = casts.joined(*[torch.zeros_like(biases[0]) if part.bias is None else part.bias for part in qkv])
    block = launchers.Block(
        attention=attention.Attention(
            qkv=as_linear(qkv, qkv_bias, sites.qkv),
            k_adapter=adapter(params.k, sites.k, start=width),
            v_adapter=adapter(params.v, sites.v, start=2 * width),
            proj=as_linear([params.attn_proj], params.attn_proj.bias, sites.attn_proj),
            dropout=Dropout.at(sites.attention_weights, seed=seed, p=options.attn_dropout_p),
            spans=layer.spans,
            batch=options.batch,
            n_head=options.n_head,
            causal=options.causal,
            max_document_length=options.max_document_length,
        ),
        attention_norm=add_norm(params.ln_1, sites.attention_branch, options.attn_branch_dropout_p),
        mlp=mlp.MLP(
            fc=as_linear([params.fc], params.fc.bias, sites.fc),
            proj=as_linear([params.mlp_proj], params.mlp_proj.bias, sites.mlp_proj),
            exact_gelu=options.exact_gelu,
            recompute_gelu=options.recompute_gelu,
        ),
        mlp_norm=add_norm(params.ln_2, sites.mlp_branch, options.mlp_branch_dropout_p),
    )
    casts.fill()
    return block


def param_grads(grads: launchers.BlockGrads, block: launchers.Block, *, qkv_apart: bool) -> FlatParams:
    """Each gradient in its parameter's place. Those of Q, K and V apart are views of the packed one."""
    vectors: Any = [None] * 8
    if grads.vectors is not None:
        width, inner = block.mlp.fc.features()
        vectors = grads.vectors.split_with_sizes([3 * width, width, width, width, inner, width, width, width])
    qkv_bias, attn_proj_bias, ln_1_weight, ln_1_bias, fc_bias, mlp_proj_bias, ln_2_weight, ln_2_bias = vectors

    def of_projection(weight: Any, adapter: lora.AdapterGrads | None, bias: Tensor | None) -> Projection:
        return Projection(weight, bias, None if adapter is None else LoRA(adapter.a, adapter.b))

    qkv: Any = [of_projection(*grads.qkv, qkv_bias), None, None]
    if qkv_apart:
        weights, biases = [[None] * 3 if packed is None else packed.chunk(3) for packed in (grads.qkv.weight, qkv_bias)]
        qkv = map(of_projection, weights, (grads.qkv.adapter, grads.k_adapter, grads.v_adapter), biases)
    q, k, v = qkv
    return FlatParams(
        qkv=q,
        k=k,
        v=v,
        attn_proj=of_projection(*grads.attn_proj, attn_proj_bias),
        ln_1=Norm(ln_1_weight, ln_1_bias),
        fc=of_projection(*grads.fc, fc_bias),
        mlp_proj=of_projection(*grads.mlp_proj, mlp_proj_bias),
        ln_2=Norm(ln_2_weight, ln_2_bias),
    )
