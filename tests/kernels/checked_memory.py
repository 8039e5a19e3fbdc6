"""Makes the interpreter punish what a GPU would: stray addresses, races between programs, and unwritten memory."""

import contextlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

from gpt1_kernels.runtime.interpreter import correct

NOBODY, SEVERAL = -1, -2


class Region:
    """One argument, and which program last wrote and read each of its elements."""

    def __init__(self, tensor):
        extent = tensor.numel() and 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        self.start, self.item = tensor.data_ptr(), tensor.element_size()
        self.end = self.start + extent * self.item
        self.writer, self.reader = np.full((2, extent), NOBODY, np.int32)

    def touch(self, addresses, program, writing):
        index = (addresses - self.start) // self.item
        writers, readers = self.writer[index], self.reader[index]
        foreign_writer = ((writers != NOBODY) & (writers != program)).any()
        foreign_readers = (readers != NOBODY) & (readers != program)
        assert not (foreign_writer and writing), "two programs write one element"
        assert not (foreign_writer or (writing and foreign_readers.any())), "a program reads what another writes"
        if writing:
            self.writer[index] = program
        else:
            self.reader[index] = np.where(foreign_readers, SEVERAL, program)


def poison(pointers):
    kind = pointers.get_element_ty()
    dtype = interpreter._get_np_dtype(kind)
    value = 0x7FC0 if kind == tl.bfloat16 else np.nan if kind.is_floating() else np.iinfo(dtype).max
    return TensorHandle(np.full(pointers.data.shape, value, dtype), kind)


@contextlib.contextmanager
def checked_memory():
    correct()  # first, or undoing the patches below would undo it too
    launch, load, store = (
        GridExecutor.__call__,
        InterpreterBuilder.create_masked_load,
        InterpreterBuilder.create_masked_store,
    )
    regions = []

    def check(builder, pointers, mask, writing):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        if not addresses.size:
            return
        low, high = addresses.min(), addresses.max()
        region = next((region for region in regions if region.start <= low and high < region.end), None)
        assert region is not None, "an address is outside every argument"
        region.touch(addresses, np.ravel_multi_index(builder.grid_idx, builder.grid_dim), writing)

    def checked_launch(self, *args, **kwargs):
        leaves = [leaf.base if isinstance(leaf, TensorDescriptor) else leaf for leaf in tree_leaves((args, kwargs))]
        regions[:] = [Region(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        return launch(self, *args, **kwargs)

    def checked_load(self, pointers, mask, other, *rest, **options):
        check(self, pointers, mask, writing=False)
        return load(self, pointers, mask, poison(pointers) if other is None else other, *rest, **options)

    def checked_store(self, pointers, value, mask, *rest):
        check(self, pointers, mask, writing=True)
        return store(self, pointers, value, mask, *rest)

    with (
        mock.patch.object(GridExecutor, "__call__", checked_launch),
        mock.patch.multiple(InterpreterBuilder, create_masked_load=checked_load, create_masked_store=checked_store),
    ):
        torch._C._set_deterministic_algorithms(True)  # in this mode torch.empty fills with NaN
        try:
            yield
        finally:
            torch._C._set_deterministic_algorithms(False)
