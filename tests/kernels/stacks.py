"""Stacks of blocks with random parameters, in every layout."""

import torch

from gpt1_kernels import BlockConfig, BlockParams, LoRA, Norm, Projection
from gpt1_kernels.block.sites import sites_of
from tests.kernels.support import attention_mask, normal, row_mask

WIDTH, HEADS, INNER, RANK = 32, 2, 48, 4
SHAPES = {
    "qkv": (WIDTH, 3 * WIDTH),
    **dict.fromkeys(("q", "k", "v", "attn_proj"), (WIDTH, WIDTH)),
    "fc": (WIDTH, INNER),
    "mlp_proj": (INNER, WIDTH),
}


class Stack:
    """Blocks as a function of tensors by name. `adapted` and `unbiased` name parts; `apart` is of Q, K and V."""

    def __init__(
        self, layers, *, pre_norm=False, adapted=(), lora_p=0.0, apart=False, transposed=False, unbiased=(), **config
    ):
        self.layers, self.pre_norm, self.adapted, self.lora_p = layers, pre_norm, adapted, lora_p
        self.apart, self.transposed, self.unbiased = apart, transposed, unbiased
        self.config = BlockConfig(HEADS, **config)

    def inputs(self, batch, length):
        tensors = {"x": normal(batch, length, WIDTH)}
        norms = [f"{name}_{layer}" for layer in range(self.layers) for name in ("ln_1", "ln_2")]
        for name in norms + ["final"] * self.pre_norm:
            tensors |= {f"{name}_weight": 1 + 0.2 * normal(WIDTH), f"{name}_bias": 0.2 * normal(WIDTH)}
        for layer in range(self.layers):
            for name in *("qkv" if self.apart else ["qkv"]), "attn_proj", "fc", "mlp_proj":
                inputs, outputs = SHAPES[name]
                shapes = {"weight": (outputs, inputs) if self.transposed else (inputs, outputs), "bias": (outputs,)}
                shapes |= {"a": (RANK, inputs), "b": (outputs, RANK)} if name in self.adapted else {}
                tensors |= {f"{name}_{layer}_{part}": 0.2 * normal(*shape) for part, shape in shapes.items()}
        absent = {f"{name}_{layer}_bias" for name in self.unbiased for layer in range(self.layers)}
        return {name: tensor for name, tensor in tensors.items() if name not in absent}

    def blocks(self, tensors):
        def part(name, layer):
            if name == "qkv" and self.apart:
                return tuple(part(each, layer) for each in "qkv")
            weight, bias, a, b = (tensors.get(f"{name}_{layer}_{each}") for each in ("weight", "bias", "a", "b"))
            if name not in SHAPES:
                return Norm(weight, bias)
            return Projection(weight, bias, None if a is None else LoRA(a, b, 1.5, self.lora_p), self.transposed)

        return [BlockParams(*[part(name, layer) for name in BlockParams._fields]) for layer in range(self.layers)]

    def final_norm(self, tensors):
        return Norm(tensors["final_weight"], tensors["final_bias"]) if self.pre_norm else None

    def __call__(self, ops, tensors, **options):
        torch.manual_seed(1)
        blocks, final_norm = self.blocks(tensors), self.final_norm(tensors)
        return ops.transformer_blocks(tensors["x"], blocks, self.config, final_norm=final_norm, **options)

    def masks(self, batch, length, dtype, **bound):
        """Those that the fused block draws after `torch.manual_seed(1)`."""
        rows = {
            "attention_branch": (WIDTH, self.config.attn_branch_dropout_p),
            "mlp_branch": (WIDTH, self.config.resid_dropout_p),
        }
        rows |= {"qkv" if name == "q" else name: (SHAPES[name][0], self.lora_p) for name in self.adapted}
        masks = {}
        for layer in range(self.layers):
            site = sites_of(layer)._asdict()
            if p := self.config.attn_dropout_p:
                masks[layer, "attention_weights"] = attention_mask(
                    batch, length, HEADS, dtype, p, site["attention_weights"], causal=self.config.causal, **bound
                )
            masks |= {
                (layer, name): row_mask((batch, length, width), p, site[name]) for name, (width, p) in rows.items() if p
            }
        return masks


def gradients(out, leaves):
    """The output, and each leaf's gradient under one fixed upstream gradient."""
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return {"out": out, **dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), upstream), strict=True))}
