"""Leaves the padding out: the tokens that matter are gathered once, into one row, and scattered back at the end."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpt1_kernels.ops.attention.spans import SPAN_ALIGNMENT, make_spans, number_documents
from gpt1_kernels.runtime.backend import is_capturing
from gpt1_kernels.runtime.checks import check_values
from gpt1_kernels.runtime.private import in_func_transform, is_fake

_MOST_KEPT = 31 / 32  # of the positions; past that, the copies cost about as much as they spare
_static: list[None] = []  # not a thread's own, as autograd's thread may run a checkpointed forward pass again


@contextlib.contextmanager
def static_shapes() -> Iterator[None]:
    """Inside it, as in a CUDA graph, no op reads a count back, so padding is computed unless `max_tokens` is given.

    Warm up under it before a capture, so that the warm-up meets the shapes that the graph will have.
    """
    _static.append(None)
    try:
        yield
    finally:
        _static.pop()


def can_read_back(tensor: Tensor) -> bool:
    """Whether a shape may follow from this tensor's values: not while tracing, capturing or under `static_shapes`."""
    return not (_is_traced(tensor) or _static or is_capturing(tensor))


@dataclass
class Packing:
    """A batch's masks, all [B, T], and which of its positions are computed."""

    key_mask: Tensor | None
    document_ids: Tensor | None
    kept: Tensor | None = None  # the outputs that are not zeros; None if all that is computed is kept
    rows: Tensor | None = None  # the computed positions, as indices into B T in rising order; None for all

    def pack(self, x: Tensor) -> Tensor:
        """[B, T, ...] -> [1, rows, ...]."""
        return x if self.rows is None else x.flatten(0, 1).index_select(0, self.rows)[None]

    def unpack(self, x: Tensor) -> Tensor:
        """The reverse, with zeros where nothing was computed."""
        if self.rows is None or self.key_mask is None:
            return x
        padded = x.new_zeros(self.key_mask.numel(), *x.shape[2:])
        padded.index_put_((self.rows,), x.squeeze(0))  # `index_copy_` would keep `x` for backward
        return padded.unflatten(0, self.key_mask.shape)

    def zeroed(self, x: Tensor) -> Tensor:
        """[B, T, D], with zeros at every position that is not kept, whether it is computed or not."""
        return x if self.kept is None else torch.where(self.kept[..., None], x, 0)

    def input(self, x: Tensor) -> Tensor:
        """What the blocks read. Padding goes in as zeros, since attention's weight of 0 would not stop a NaN."""
        return self.pack(self.zeroed(x))

    def input_with_copy(self, x: Tensor, copy_dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
        """`input`, and a copy in `copy_dtype` if the same launch can write one."""
        return self.input(x), None

    def output(self, x: Tensor) -> Tensor:
        return self.zeroed(self.unpack(x))

    def packed_masks(self) -> tuple[Tensor | None, Tensor | None]:
        """The key mask and document ids of what `pack` gives. Each row's documents stay apart from the others'."""
        if self.rows is None or self.key_mask is None:
            return self.key_mask, self.document_ids
        document = (self.rows // self.key_mask.shape[1])[None]
        if (ids := self.document_ids) is not None:  # by runs, as two with one id may meet when padding has left
            document = document * (ids.shape[1] + 1) + self.pack(number_documents(ids))
        return self.pack(self.key_mask), document

    def spans(self) -> Tensor | None:
        """The same, as attention's kernels read it."""
        return make_spans(*self.packed_masks())

    def max_document_length(self) -> int:
        """In what `pack` gives, rounded up; 0 if it is the padded form. It keeps attention's dropout bits few."""
        if self.rows is None or self.key_mask is None:
            return 0
        return _round_up(self.key_mask.shape[1], SPAN_ALIGNMENT)


def padded(key_mask: Tensor | None, document_ids: Tensor | None, query_mask: Tensor | None) -> Packing:
    """Computes every position. Those in neither mask are only zeroed."""
    if key_mask is None or query_mask is None:
        return Packing(key_mask, document_ids)
    kept = key_mask.bool() if query_mask is key_mask else torch.logical_or(key_mask, query_mask)
    return Packing(key_mask, document_ids, kept)


def select(whole: Packing, kept_so_far: Tensor, size: int) -> Packing:
    """Computes `size` positions: those that are kept, and the first of the others."""
    assert whole.kept is not None
    flat = whole.kept.flatten()
    computed = flat | ((~flat).cumsum(0) <= size - kept_so_far[-1])
    return Packing(whole.key_mask, whole.document_ids, whole.kept, torch.nonzero_static(computed, size=size)[:, 0])


def packed(
    key_mask: Tensor | None,
    document_ids: Tensor | None,
    query_mask: Tensor | None,
    *,
    max_tokens: int | None,
    few_sizes: bool,
    select: Callable[[Packing, Tensor, int], Packing] = select,
) -> Packing:
    """Computes the positions in either mask, if their count or a bound on it can be had, and they are few enough.

    Some padding stays, to reach the bound, or with `few_sizes` to round the count up. It is masked as a key, so it
    changes nothing.
    """
    whole = padded(key_mask, document_ids, query_mask)
    kept = whole.kept
    if kept is None or not kept.numel() or _drops_assertions():
        return whole
    is_static = not can_read_back(kept)
    if is_static and max_tokens is None:
        return whole
    kept_so_far = kept.flatten().cumsum(0)
    count = count_kept(kept_so_far) if max_tokens is None else max_tokens
    if max_tokens is None and count == kept.numel():
        return Packing(None if query_mask is key_mask else key_mask, document_ids)
    size = count
    if few_sizes:  # a graph has one size whatever the batch, so whole tiles will do
        size = _round_up(count, SPAN_ALIGNMENT) if is_static else _one_of_few(count)
    if size > _MOST_KEPT * kept.numel():
        return whole
    if max_tokens is not None:
        total = kept_so_far[-1]
        check_values("the count of tokens to compute", total, total <= count, "max_tokens is too low for this batch")
    elif not few_sizes:  # all that is computed is kept
        return Packing(key_mask, document_ids, rows=torch.nonzero_static(kept.flatten(), size=size)[:, 0])
    return select(whole, kept_so_far, size)


def count_kept(kept_so_far: Tensor) -> int:
    """The one host sync."""
    return int(kept_so_far[-1])


def _one_of_few(count: int) -> int:
    """Up to one of eight sizes between two powers of two, so that plans and launches meet few shapes."""
    return _round_up(count, max(SPAN_ALIGNMENT, 1 << count.bit_length() >> 4))


def _round_up(count: int, step: int) -> int:
    return max((count + step - 1) // step, 1) * step


def _is_traced(tensor: Tensor) -> bool:
    """A tracer would keep this batch's count for every batch."""
    return torch.compiler.is_compiling() or _drops_assertions() or is_fake(tensor)


def _drops_assertions() -> bool:
    """Under these a `max_tokens` that is too low would lose tokens in silence."""
    return torch.jit.is_tracing() or in_func_transform()
