"""The blocks from single ops. On the library's ops they run anywhere; on the references they are the reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gpt1_kernels.block.packing import Packing
from gpt1_kernels.block.params import Attend, BlockConfig, BlockParams, Norm, Projection, shift_norms
from gpt1_kernels.common.cpu_dropout import is_eager_cpu
from gpt1_kernels.common.dropout import dropout
from gpt1_kernels.runtime.backend import compute_dtype

OTHER_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "silu": F.silu}


class Ops(NamedTuple):
    attention: Callable[..., Tensor]
    gelu: Callable[..., Tensor]  # it may overwrite its input, which nothing else reads
    residual_layer_norm: Callable[..., Any]


def run(
    ops: Ops,
    x: Tensor,
    blocks: Sequence[BlockParams],
    config: BlockConfig,
    packing: Packing,
    *,
    final_norm: Norm | None = None,
    recompute: bool = False,
    out_in_compute_dtype: bool = False,
    hidden_states: list[Tensor] | None = None,
    attend: Attend | None = None,
    dropout_masks: Mapping[tuple[int, str], Tensor] | None = None,
) -> Tensor:
    masks, pre_norm = dropout_masks or {}, final_norm is not None
    # On a CPU attention reads where a packed row's documents end, and cuts it there. Otherwise it gets the padded form.
    around = Packing(*packing.packed_masks()) if attend is None and is_eager_cpu(x) else packing

    def mask_at(layer: int, site: str) -> dict[str, Tensor]:
        return {"dropout_mask": masks[layer, site]} if (layer, site) in masks else {}

    def project(x: Tensor, projection: Projection, layer: int, site: str) -> Tensor:
        weight, bias, lora, transposed = projection
        out = F.linear(x, weight if transposed else weight.t(), bias)
        if lora is None:
            return out
        dropped = dropout(x.to(compute_dtype(lora.a)), lora.dropout_p, masks.get((layer, site)))
        return (out + lora.scale * F.linear(F.linear(dropped, lora.a), lora.b)).to(out.dtype)

    def attention(x: Tensor, block: BlockParams, layer: int) -> Tensor:
        heads = config.n_head, x.shape[2] // config.n_head
        if isinstance(block.qkv, Projection):
            q, k, v = around.unpack(project(x, block.qkv, layer, "qkv")).unflatten(2, (3, *heads)).unbind(2)
        else:
            sites = zip(block.qkv, ("qkv", "k", "v"), strict=True)
            q, k, v = [around.unpack(project(x, part, layer, site)).unflatten(2, heads) for part, site in sites]
        if attend is not None:
            out = attend(layer, q, k, v)
        else:
            out = ops.attention(
                *(q, k, v),
                causal=config.causal,
                dropout_p=config.attn_dropout_p,
                key_mask=around.key_mask,
                document_ids=around.document_ids,
                **mask_at(layer, "attention_weights"),
            )
        return project(around.pack(out).flatten(2), block.attn_proj, layer, "attn_proj")

    def mlp(x: Tensor, block: BlockParams, layer: int) -> Tensor:
        x = project(x, block.fc, layer, "fc")
        if config.activation == "gelu":
            x = ops.gelu(x, approximate=config.approximate)
        else:
            x = OTHER_ACTIVATIONS[config.activation](x)
        return project(x, block.mlp_proj, layer, "mlp_proj")

    def add_norm(branch: Tensor, residual: Tensor, norm: Norm, p: float, **mask: Tensor) -> tuple[Tensor, Tensor]:
        """The next sublayer's input, and its residual."""
        out = ops.residual_layer_norm(branch, residual, *norm, dropout_p=p, eps=config.eps, return_sum=pre_norm, **mask)
        return out if pre_norm else (out, out)

    def run_block(x: Tensor, residual: Tensor, block: BlockParams, layer: int) -> tuple[Tensor, Tensor]:
        branch, mask = attention(x, block, layer), mask_at(layer, "attention_branch")
        x, residual = add_norm(branch, residual, block.ln_1, config.attn_branch_dropout_p, **mask)
        branch, mask = mlp(x, block, layer), mask_at(layer, "mlp_branch")
        return add_norm(branch, residual, block.ln_2, config.resid_dropout_p, **mask)

    def enter(padded: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """That block's first sublayer's input, and its residual."""
        x = packing.input(padded)
        return ops.residual_layer_norm(x, None, *first_norms[layer], eps=config.eps) if pre_norm else x, x

    first_norms, blocks = ([], blocks) if final_norm is None else shift_norms(blocks, final_norm)
    if hidden_states is not None and blocks:  # each block reads its state, which so gets the whole gradient
        x = packing.output(packing.input(x))
        hidden_states.append(x)
    x, residual = enter(x, 0)
    for layer, block in enumerate(blocks):
        if hidden_states is not None and layer:
            hidden_states.append(packing.output(residual))
            x, residual = enter(hidden_states[-1], layer)
        if recompute and attend is None and torch.is_grad_enabled():  # a second `attend` would fill its cache twice
            x, residual = checkpoint(run_block, x, residual, block, layer, use_reentrant=False)
        else:
            x, residual = run_block(x, residual, block, layer)
    return packing.output(x.to(compute_dtype(x)) if out_in_compute_dtype else x)
