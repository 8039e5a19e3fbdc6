"""What is checked: each op's inputs, as a model hands them over, and its reference."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gpt1_kernels
from gpt1_kernels import block, reference
from gpt1_kernels.block import BlockSettings, BlockWeights

BLOCKS = "transformer_blocks"
LAYERS = 2  # the first block reads its residual in one way, and later ones in another
WITH_DROPOUT = ("causal_attention", "residual_layer_norm", "embedding", BLOCKS)
_EPS = 1e-5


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

    def block_weights() -> BlockWeights:
        def linear(inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
            return normal(inputs, outputs) * inputs**-0.5, normal(outputs) / 4

        def norm() -> tuple[Tensor, Tensor]:
            return 1 + normal(width) / 4, normal(width) / 4

        attention = *linear(width, 3 * width), *linear(width, width), *norm()
        return BlockWeights(*attention, *linear(width, 4 * width), *linear(4 * width, width), *norm())

    samples: dict[str, Callable[[], dict[str, Tensor]]] = {
        "causal_attention": lambda: {"qkv": normal(batch, length, 3, heads, width // heads).to(dtype)},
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
        BLOCKS: lambda: (
            {"x": normal(batch, length, width)}
            | {f"{layer}.{name}": x for layer in range(LAYERS) for name, x in block_weights()._asdict().items()}
        ),
    }
    return samples[op]()


def fused_op(op: str, sizes: Sizes) -> Callable[..., Tensor]:
    return partial(_fused_blocks, sizes.heads) if op == BLOCKS else getattr(gpt1_kernels, op)


def reference_op(op: str, sizes: Sizes) -> Callable[..., Tensor]:
    return partial(_blocks_from, reference, sizes.heads) if op == BLOCKS else getattr(reference, op)


def _layers(tensors: dict[str, Tensor]) -> list[BlockWeights]:
    return [BlockWeights(*[tensors[f"{layer}.{name}"] for name in BlockWeights._fields]) for layer in range(LAYERS)]


def _fused_blocks(heads: int, x: Tensor, dropout_p: float = 0.0, **weights: Tensor) -> Tensor:
    if not block.can_fuse_blocks(x, heads):
        return _blocks_from(gpt1_kernels, heads, x, dropout_p, None, **weights)
    return block.transformer_blocks(x, _layers(weights), BlockSettings(heads, dropout_p, dropout_p, _EPS, "tanh"))


def _blocks_from(
    ops: Any, heads: int, x: Tensor, dropout_p: float = 0.0, dropout_mask: list[Tensor] | None = None, **weights: Tensor
) -> Tensor:
    """The blocks out of single ops. `dropout_mask` holds three masks a layer, in the order of their use."""
    masks = iter(dropout_mask or [])

    def drop() -> dict[str, Any]:
        return {"dropout_mask": next(masks)} if dropout_mask else {"dropout_p": dropout_p}

    for w in _layers(weights):
        qkv = torch.nn.functional.linear(x, w.qkv.t(), w.qkv_bias).unflatten(-1, (3, heads, -1))
        branch = ops.causal_attention(qkv, **drop()).flatten(-2) @ w.mix
        x = ops.residual_layer_norm(branch, x, w.norm_1, w.norm_1_bias, x_bias=w.mix_bias, eps=_EPS, **drop())
        branch = ops.bias_gelu(x @ w.up, w.up_bias) @ w.down
        x = ops.residual_layer_norm(branch, x, w.norm_2, w.norm_2_bias, x_bias=w.down_bias, eps=_EPS, **drop())
    return x
