"""When a fused op may read a module's weights and skip the call to it.

Skipping the call also skips whatever was attached to it: a hook, a parametrization, `fully_shard`'s all-gather. So it
is done only for plain modules: those of exactly a known type, with nothing attached and no unusual setting.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from gpt1_kernels import backend_name
from gpt1_kernels.support import has_global_hooks, has_hooks, notice, parameters

_Type = TypeVar("_Type", bound=type)

# transformers leaves this hook on. It acts only while transformers' own code collects states or attention weights.
_COLLECTS_OUTPUTS = "output_capturing_hook"
# Each type whose `forward` the fused ops compute, and the test of the settings under which they do.
_PLAIN: dict[type, Callable[[Any], bool] | None] = {
    nn.Dropout: None,
    nn.Embedding: lambda table: table.max_norm is None and not (table.sparse or table.scale_grad_by_freq),
    nn.LayerNorm: lambda norm: parameters(norm).get("weight") is not None and len(norm.normalized_shape) == 1,
    nn.Linear: None,
}


def plain_type(module_type: _Type, only_if: Callable[[Any], bool] | None = None) -> _Type:
    """Declare that the fused ops compute what this type's `forward` does. Subclasses are not covered."""
    _PLAIN[module_type] = only_if
    return module_type


def is_hooked(module: nn.Module) -> bool:
    return has_hooks(module) or has_global_hooks()


def obstacle_in(name: str, module: Any, kind: type | None = None) -> str | None:
    """Why this module must be called, global hooks apart; or None if it is plain, and of that kind."""
    found = type(module)
    only_if: Any = _PLAIN.get(found, False)
    if only_if is False or (kind is not None and found is not kind):
        return f"{name} is a {found.__module__}.{found.__name__}"
    if has_hooks(module, harmless=_COLLECTS_OUTPUTS):
        return f"{name} has a hook"
    if only_if and not only_if(module):
        return f"{name} has a setting that the fused ops lack"
    return None


def obstacle(**modules: nn.Module) -> str | None:
    """Why one of these modules must be called, or None if all are plain."""
    if has_global_hooks():
        return "a global module hook is registered"
    for name, module in modules.items():
        if cause := obstacle_in(name, module):
            return cause
    return None


def is_plain(*modules: nn.Module) -> bool:
    return all(obstacle(module=module) is None for module in modules)


def tell(what: str, cause: str, device: torch.device) -> None:
    """Say once that a kernel is not used. Without Triton there was nothing to lose, and another notice has said so."""
    if not torch.compiler.is_compiling() and backend_name(device) != "torch":
        notice(f"{what}: {cause}")
