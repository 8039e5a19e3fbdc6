"""Counts a step's launches, memory traffic, live memory and host syncs, without computing any of it."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.tools.tensor_descriptor import TensorDescriptor

from bench.standin import Launch, StandIn
from gpt1_kernels.runtime.launch import KERNELS

_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_MATMULS = ("mm", "addmm", "addmm_")
_SDPA = "_scaled_dot_product_efficient_attention"
_OVERWRITES = ("copy_", "_foreach_copy_", "zero_", "fill_", "normal_")


@dataclass
class Entry:
    launches: int = 0
    bytes: int = 0
    is_matmul: bool = False
    last: Launch | None = None  # for a Triton kernel


def _tensors(tree: Any) -> list[Tensor]:
    leaves = [leaf.base if isinstance(leaf, TensorDescriptor) else leaf for leaf in tree_leaves(tree)]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _size(tree: Any) -> int:
    """An expanded tensor is no larger than its storage."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in _tensors(tree))


def _size_of_distinct(argument: Any) -> int:
    """A tuple of tensors may be filled up with repeats, which the kernel does not read again."""
    return _size(list({id(tensor): tensor for tensor in _tensors(argument)}.values()))


class Ledger(TorchDispatchMode):
    """PyTorch's ops run on the meta device, and their results become CPU memory that nothing ever touches.

    One op is counted as one launch, and a tensor once for each op or kernel that reads it and once for each that
    writes it, as if no cache outlasted a launch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[str, Entry] = {}
        self.host_syncs = self.live = self.peak = 0

    def _add(self, name: str, moved: int, is_matmul: bool, launch: Launch | None = None) -> None:
        entry = self.entries.setdefault(name, Entry(is_matmul=is_matmul, last=launch))
        entry.launches += 1
        entry.bytes += moved

    def _on_launch(self, launch: Launch) -> None:
        kernel, arguments = KERNELS[launch.metadata.name], launch.arguments
        read_and_written = [arguments[name] for name in kernel.in_place(SimpleNamespace(**arguments))]
        scalars = {name: value for name, value in arguments.items() if not _tensors(value)}  # keep no tensor alive
        moved = sum(map(_size_of_distinct, [*arguments.values(), *read_and_written]))
        self._add(
            f"{kernel.name} {launch.metadata.hash[:4]}", moved, kernel.compute_bound, launch._replace(arguments=scalars)
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or func.namespace != "aten" or name in ("_unsafe_view", "set_", "promote_types"):
            with self:  # `to`, `reshape` and `contiguous` may copy, and their parts show it
                parts = func.decompose(*args, **kwargs) if func.namespace == "aten" else NotImplemented
            return func(*args, **kwargs) if parts is NotImplemented else parts
        if _NEEDS_VALUES.intersection(func.tags):
            self.host_syncs += 1
            return func(*args, **kwargs)

        result = self._shapes_only(func, args, kwargs) if func._schema.returns else None
        if "empty" not in name:
            read = () if name.endswith("_like") or name.startswith("new_") else args[name in _OVERWRITES :]
            written = args[0] if result is None and name.endswith("_") else result
            self._add(f"aten.{name}", _size(read) + _size(written), name in _MATMULS or name.startswith(_SDPA))
        return result

    def _shapes_only(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "out" in kwargs and func.overloadpacket.__name__ in _MATMULS:
            return kwargs["out"]  # torch 2.11's meta kernel takes `addmm`'s `out_dtype` for its `beta`
        originals: dict[Tensor, Tensor] = {}  # an op that works in place returns its argument

        def hollow(tensor: Tensor) -> Tensor:
            twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            originals[twin] = tensor
            return twin

        args, kwargs = tree_map_only(Tensor, hollow, (args, kwargs))
        if any(argument.name == "device" for argument in func._schema.arguments):
            kwargs["device"] = torch.device("meta")
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, lambda out: originals[out] if out in originals else self._allocate(out), result)

    def _allocate(self, like: Tensor) -> Tensor:
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
        size = tensor.untyped_storage().nbytes()
        self._move(size)
        weakref.finalize(tensor.untyped_storage(), self._move, -size)
        return tensor

    def _move(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _memory_efficient_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """The kernel that SDPA picks on a T4. For CPU tensors it would take its plain formula."""
    if attn_mask is not None:
        attn_mask = torch.where(attn_mask, q.new_zeros(()), -torch.inf).expand(*q.shape[:3], -1)
    return getattr(torch.ops.aten, _SDPA)(q, k, v, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


@contextlib.contextmanager
def counting(driver: StandIn) -> Iterator[Ledger]:
    ledger = Ledger()

    def watched(method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            ledger.host_syncs += 1
            return method(*args, **kwargs)

        return call

    # These copy from a GPU, but on a CPU tensor they never reach the dispatcher.
    copies = {name: watched(getattr(Tensor, name)) for name in ("tolist", "numpy", "cpu")}
    with (
        mock.patch.multiple(Tensor, **copies),
        mock.patch.object(driver, "on_launch", ledger._on_launch),
        mock.patch("gpt1_kernels.common.matmul.has_fp32_output", return_value=True),  # these three as on a GPU
        mock.patch("gpt1_kernels.common.cpu_dropout.is_eager_cpu", return_value=False),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", _memory_efficient_sdpa),
        ledger,
    ):
        yield ledger
