"""What a model built on the ops needs around them: argument checks, notices, and facts that PyTorch keeps private."""

from gpt1_kernels.block.packing import can_read_back, static_shapes
from gpt1_kernels.runtime.backend import compute_dtype, device_lock, interpreting, is_out_of_memory, notice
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
    version_of,
)

__all__ = [
    "TiedModule",
    "abandon_capture",
    "can_read_back",
    "check_choice",
    "check_id_dtype",
    "check_ids",
    "check_values",
    "children",
    "compute_dtype",
    "device_lock",
    "enter_capture",
    "has_global_hooks",
    "has_hooks",
    "interpreting",
    "is_out_of_memory",
    "notice",
    "parameters",
    "static_shapes",
    "stop_timing",
    "tree_flatten",
    "tree_map_only",
    "version_of",
]
