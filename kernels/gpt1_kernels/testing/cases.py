"""What is checked: each op's inputs, as a model hands them over, and its reference."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gpt1_kernels
from gpt1_kernels import BlockConfig, BlockParams, Norm, Projection, reference

BLOCKS = "transformer_blocks"
LAYERS = 2  # the first block reads its residual in one way, and later ones in another
WITH_DROPOUT = ("causal_attention", "attention", "residual_layer_norm", "embedding", BLOCKS)


class Sizes(NamedTuple):
    batch: int
    length: int = 512
    width: int = 768
    heads: int = 12
    vocab: int = 40_478


def zipf_ids(shape: Sequence[int], vocab: int, generator: torch.Generator) -> Tensor:
    """Id n is drawn about 1/n as often as the first, as words are. Uniform ids would seldom repeat."""
    return ((vocab + 1) ** torch.rand(shape, generator=generator, device=generator.device)).long().clamp(max=vocab) - 1


def sample_inputs(op: str, sizes: Sizes, device: torch.device, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """As under autocast: what a matmul made is in `dtype`, and the rest in fp32. From a generator of their own."""
    batch, length, width, heads, vocab = sizes
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def ids(*shape: int) -> Tensor:
        return zipf_ids(shape, vocab, generator)

    def block_weights() -> dict[str, Tensor]:
        shapes = {"qkv": (1, 3), "attn_proj": (1, 1), "fc": (1, 4), "mlp_proj": (4, 1)}  # in widths
        weights: dict[str, Tensor] = {}
        for layer, part in itertools.product(range(LAYERS), BlockParams._fields):
            inputs, outputs = (width * size for size in shapes.get(part, (1, 1)))
            weight = normal(inputs, outputs) * inputs**-0.5 if part in shapes else 1 + normal(width) / 4
            weights |= {f"{layer}.{part}.weight": weight, f"{layer}.{part}.bias": normal(outputs) / 4}
        return weights

    samples: dict[str, Callable[[], dict[str, Tensor]]] = {
        "causal_attention": lambda: {"qkv": normal(batch, length, 3, heads, width // heads).to(dtype)},
        "attention": lambda: (
            {name: normal(batch, length, heads, width // heads).to(dtype) for name in "qkv"}
            | {"key_mask": torch.arange(length, device=device) < length - ids(batch, 1) % length}  # padded rows
        ),
        "bias_gelu": lambda: {"x": normal(batch, length, 4 * width).to(dtype), "bias": normal(4 * width)},
        "residual_layer_norm": lambda: (
            {"x": normal(batch, length, width).to(dtype), "residual": normal(batch, length, width)}
            | {name: normal(width) for name in ("weight", "bias", "x_bias")}
        ),
        "linear_cross_entropy": lambda: {
            "hidden": normal(batch * length, width),
            "weight": normal(vocab, width) * width**-0.5,
            "labels": ids(batch * length),
        },
        "embedding": lambda: {
            "ids": ids(batch, length),
            "tokens": normal(vocab, width),
            "positions": normal(length, width),
        },
        BLOCKS: lambda: {"x": normal(batch, length, width)} | block_weights(),
    }
    return samples[op]()


def fused_op(op: str, sizes: Sizes) -> Callable[..., Tensor]:
    return partial(_blocks, gpt1_kernels, sizes.heads) if op == BLOCKS else getattr(gpt1_kernels, op)


def reference_op(op: str, sizes: Sizes) -> Callable[..., Tensor]:
    return partial(_blocks, reference, sizes.heads) if op == BLOCKS else getattr(reference, op)


def _blocks(
    ops: Any, heads: int, x: Tensor, dropout_p: float = 0.0, dropout_mask: Any = None, **weights: Tensor
) -> Tensor:
    """`transformer_blocks` with the arguments of a single op: each weight by its own name."""

    def part(layer: int, name: str) -> Any:
        kind = Norm if name.startswith("ln_") else Projection
        return kind(weights[f"{layer}.{name}.weight"], weights[f"{layer}.{name}.bias"])

    blocks = [BlockParams(*[part(layer, name) for name in BlockParams._fields]) for layer in range(LAYERS)]
    masks = {} if dropout_mask is None else {"dropout_masks": dropout_mask}
    return ops.transformer_blocks(x, blocks, BlockConfig(heads, dropout_p, dropout_p), **masks)
