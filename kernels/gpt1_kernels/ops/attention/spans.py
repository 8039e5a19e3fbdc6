"""Padding masks and packed documents in the one form that the kernels read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.runtime.checks import check_device, check_shape, check_values

SPAN_ALIGNMENT = 64  # a whole number of tiles


def check_masks(x: Tensor, key_mask: Tensor | None, document_ids: Tensor | None) -> None:
    check_shape("key_mask", key_mask, x.shape[:2])
    check_shape("document_ids", document_ids, x.shape[:2])
    check_device(x.device, key_mask=key_mask, document_ids=document_ids)
    check_not_additive("key_mask", key_mask)


def check_not_additive(name: str, mask: Tensor | None) -> None:
    """An additive mask, 0 at real tokens and far below at padding, would be read as its opposite."""
    if mask is None or mask.dtype == torch.bool:
        return
    valid = (mask == 1) | ((mask == 0) & (mask == 1).any()) if mask.is_floating_point() else mask >= 0
    rule = "it must be 1 at real tokens and 0 at padding, not additive; to hide every token, pass booleans"
    check_values(name, mask, valid, rule)


def number_documents(document_ids: Tensor) -> Tensor:
    """A run of equal ids is one document. The numbers rise along a row, so no two documents share one."""
    return (document_ids != document_ids.roll(1, -1)).cumsum(-1).contiguous()


def check_document_lengths(document_ids: Tensor, limit: int) -> None:
    """In a longer document, two tokens `limit` apart have the same number."""
    document = number_documents(document_ids)
    rule = f"with max_document_length={int(limit)}, no run of equal ids may be longer"
    check_values("document_ids", document_ids[:, limit:], document[:, limit:] != document[:, :-limit], rule)


def make_spans(key_mask: Tensor | None, document_ids: Tensor | None) -> Tensor | None:
    """int32 [B, 2, T padded]: each token's `first` and `reach`, which are where its document starts and ends.

    A masked key's reach is negated, so that no query lies within it.
    """
    if document_ids is not None:
        document = number_documents(document_ids)
        first, reach = torch.searchsorted(document, document), torch.searchsorted(document, document, right=True)
    elif key_mask is not None:
        first = torch.zeros_like(key_mask, dtype=torch.int64)
        reach = first + key_mask.shape[1]
    else:
        return None
    if key_mask is not None:
        reach = torch.where(key_mask.bool(), reach, -reach)
    return F.pad(torch.stack([first, reach], 1).int(), (0, -first.shape[1] % SPAN_ALIGNMENT))
