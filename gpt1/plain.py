"""When a fused op may read a module's weights and skip the call to it.

Skipping the call also skips whatever was attached to it: a LoRA adapter, a hook, a parametrization, `fully_shard`'s
all-gather. So it is done only for modules of exactly a known type, with nothing attached.
"""

from typing import TypeVar

from torch import nn

_Type = TypeVar("_Type", bound=type)
_PLAIN_TYPES: set[type] = {nn.Embedding, nn.Linear, nn.LayerNorm}


def plain_type(module_type: _Type) -> _Type:
    """Declare that the fused ops compute what this type's `forward` does. Subclasses are not covered."""
    _PLAIN_TYPES.add(module_type)
    return module_type


def is_hooked(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def is_plain(*modules: nn.Module) -> bool:
    return _PLAIN_TYPES.issuperset(map(type, modules)) and not any(map(is_hooked, modules))
