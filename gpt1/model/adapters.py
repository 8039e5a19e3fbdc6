"""PEFT's LoRA layers, read without importing PEFT. Anything but one ordinary adapter is left to the layer itself."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gpt1_kernels import LoRA
from gpt1_kernels.support import children, has_hooks, parameters


def is_lora_layer(module: nn.Module) -> bool:
    """Exactly PEFT's class for linear layers. Its subclasses and namesakes hold quantized weights, or do more."""
    kind = type(module)
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def read_adapter(layer: Any) -> LoRA | str | None:
    """The adapter that a call would add to the base layer's output, None if there is none, or why to call it."""
    if has_hooks(layer):
        return "has a hook"
    if layer.disable_adapters:
        return "has an adapter to unmerge" if layer.merged_adapters else None
    if layer.merged_adapters:
        return None
    parts = children(layer)
    downs = children(parts["lora_A"])
    active = [name for name in layer.active_adapters if name in downs]
    if len(active) != 1:
        return "has several active adapters" if active else None
    (name,) = active
    if name in layer.lora_variant:
        return f"has a {type(layer.lora_variant[name]).__name__}"
    a, b, dropout = downs[name], children(parts["lora_B"])[name], children(parts["lora_dropout"])[name]
    if not (type(a) is type(b) is nn.Linear and type(dropout) in (nn.Dropout, nn.Identity)):
        return "has an adapter with a replaced part"
    if has_hooks(a) or has_hooks(b) or has_hooks(dropout):
        return "has an adapter with a hook"
    of_a, of_b = parameters(a), parameters(b)
    if of_a.get("bias") is not None or of_b.get("bias") is not None:
        return "has an adapter with a bias"
    # A replica under `DataParallel` holds its weights as plain attributes.
    down, up = (of_a["weight"], of_b["weight"]) if "weight" in of_a and "weight" in of_b else (a.weight, b.weight)
    dropout_p = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    return LoRA(down, up, float(layer.scaling[name]), dropout_p)


def guard_recomputation(backbone: nn.Module, outputs: Iterable[Tensor]) -> None:
    """Activation checkpointing runs the blocks again in backward, which is right only with the same adapters."""
    if torch.compiler.is_compiling() or "peft" not in sys.modules:
        return
    layers = {name: module for name, module in backbone.named_modules() if hasattr(type(module), "active_adapters")}
    layers.pop("", None)  # transformers' models have a method of that name

    def state(layer: Any) -> str:
        flags = {"disabled": layer.disable_adapters, "merged": layer.merged_adapters, "hooked": has_hooks(layer)}
        return ", ".join([f"adapter {list(layer.active_adapters)}", *(flag for flag in flags if flags[flag])])

    before = {name: state(layer) for name, layer in layers.items()}

    def check(_: Tensor) -> None:
        for name, layer in layers.items():
            if (now := state(layer)) != before[name]:
                raise RuntimeError(
                    f"{name} ran forward with {before[name]}, and checkpointing would run it again with {now}. Call "
                    "backward before switching adapters; for activated LoRA, turn activation checkpointing off"
                )

    for output in outputs:
        if layers and output.requires_grad:
            output.register_hook(check)
