"""What transformers attaches to a model's modules by itself. Left there, each would turn the fusion off for good."""

from typing import Any

import torch
from torch import nn
from transformers import modeling_utils

_INSTALLED = "_output_capturing_hooks_installed"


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


def register_outputs(kind: Any) -> None:
    """transformers notes what a class can record when it builds an instance. `fuse` builds none."""
    dict.__setitem__(getattr(modeling_utils, "_CAN_RECORD_REGISTRY", {}), str(kind), kind._can_record_outputs)


def remove_output_hooks(model: nn.Module) -> None:
    """They collect hidden states and attention weights. transformers adds them again when it next needs them."""
    if torch.compiler.is_compiling() or not vars(model).get(_INSTALLED):
        return
    for module in model.modules():
        with module.register_forward_hook(lambda *_: None) as handle:  # a handle is the public way to a module's hooks
            hooks: Any = handle.hooks_dict_ref()
        for key in [key for key, hook in hooks.items() if getattr(hook, "__name__", "") == "output_capturing_hook"]:
            del hooks[key]
    setattr(model, _INSTALLED, False)
