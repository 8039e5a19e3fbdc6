"""Each op, forward and backward, against its reference on the user's own device."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import gpt1_kernels
from gpt1_kernels import reference
from gpt1_kernels.accuracy import Error, compare

# Each op, and its name in GPT1_DISABLE.
SWITCHES = {
    "causal_attention": "attention",
    "bias_gelu": "bias_gelu",
    "residual_layer_norm": "layer_norm",
    "linear_cross_entropy": "cross_entropy",
    "embedding": "embedding",
}


class Sizes(NamedTuple):
    batch: int = 2
    length: int = 512
    width: int = 768
    heads: int = 12
    vocab: int = 40_478


SMALL = Sizes(batch=2, length=24, width=32, heads=2, vocab=50)


class Result(NamedTuple):
    op: str
    worst: Error | None
    raised: str | None = None

    @property
    def ok(self) -> bool:
        return self.worst is not None and self.worst.ok


def zipf_ids(shape: Sequence[int], vocab: int, generator: torch.Generator) -> Tensor:
    """Id n is drawn about 1/n as often as the first, as words are. Uniform ids would seldom repeat."""
    return ((vocab + 1) ** torch.rand(shape, generator=generator, device=generator.device)).long().clamp(max=vocab) - 1


def sample_inputs(op: str, sizes: Sizes, device: torch.device) -> dict[str, Tensor]:
    """The tensors that a model of these sizes hands to `op`, in fp32, from a generator of their own."""
    batch, length, width, heads, vocab = sizes
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def ids(*shape: int) -> Tensor:
        return zipf_ids(shape, vocab, generator)

    samples: dict[str, Callable[[], dict[str, Tensor]]] = {
        "causal_attention": lambda: {"qkv": normal(batch, length, 3, heads, width // heads)},
        "bias_gelu": lambda: {"x": normal(batch, length, 4 * width), "bias": normal(4 * width)},
        "residual_layer_norm": lambda: (
            {name: normal(batch, length, width) for name in ("x", "residual")}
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
    }
    return samples[op]()


def check_ops(device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    sizes = Sizes() if device.type == "cuda" else SMALL
    for op in SWITCHES:
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
                inputs = sample_inputs(op, sizes, device)
                errors = compare(getattr(gpt1_kernels, op), getattr(reference, op), inputs, dtype)
        except Exception as error:
            yield Result(op, None, f"{type(error).__name__}: {error}")
        else:
            yield Result(op, max(errors, key=lambda error: (not error.ok, error.fused / error.limit)))


def quick_check(device: torch.device, dtype: torch.dtype) -> None:
    """Raise a ValueError if a kernel is wrong on this device. The random state is left as it was."""
    if gpt1_kernels.backend_name(device) != "triton":
        return
    failed = [result.op for result in check_ops(device, dtype) if not result.ok]
    if failed:
        switches = ",".join(filter(None, [os.environ.get("GPT1_DISABLE"), *(SWITCHES[op] for op in failed)]))
        raise ValueError(f"{', '.join(failed)} failed against the reference; set GPT1_DISABLE={switches} to carry on")
