"""What a model built on the ops needs around them: argument checks, notices, and facts that PyTorch keeps private."""

from gpt1_kernels.block.packing import static_shapes
from gpt1_kernels.legacy import redirect
from gpt1_kernels.runtime.backend import compute_dtype, interpreting, notice
from gpt1_kernels.runtime.checks import check_choice, check_id_dtype, check_ids, check_values
from gpt1_kernels.runtime.private import (
    TiedModule,
    abandon_capture,
    children,
    enter_capture,
    has_global_hooks,
    has_hooks,
    parameters,
    stop_timing,
    tree_flatten,
    tree_map_only,
)

__all__ = [
    "TiedModule",
    "abandon_capture",
    "check_choice",
    "check_id_dtype",
    "check_ids",
    "check_values",
    "children",
    "compute_dtype",
    "enter_capture",
    "has_global_hooks",
    "has_hooks",
    "interpreting",
    "notice",
    "parameters",
    "redirect",
    "static_shapes",
    "stop_timing",
    "tree_flatten",
    "tree_map_only",
]
