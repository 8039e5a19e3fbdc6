"""Kernels from the Hub, which transformers attaches to a model's modules by itself. They would turn the fusion off."""

from typing import Any

from torch import nn


def remove_hub_kernels(model: Any) -> None:
    """On a GPU, each `train()` and `eval()` would download a `forward` for the activation. A user's own one stays."""
    if not getattr(model, "use_kernels", False):
        return
    own = {each: vars(each)["forward"] for each in model.modules() if "forward" in vars(each) and not _is_hubs(each)}
    model.use_kernels = False
    for module, forward in own.items():
        module.forward = forward


def _is_hubs(module: nn.Module) -> bool:
    layer = getattr(vars(module).get("_kernel_repo"), "layer_name", None)
    return getattr(module.forward, "__qualname__", None) == f"{layer}.forward"
