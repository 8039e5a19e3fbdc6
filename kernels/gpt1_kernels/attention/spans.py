"""Padding masks and packed documents in the one form that the kernels read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.runtime.checks import check_device, check_shape

SPAN_ALIGNMENT = 64  # a whole number of tiles


def check_masks(x: Tensor, key_mask: Tensor | None, document_ids: Tensor | None) -> None:
    check_shape("key_mask", key_mask, x.shape[:2])
    check_shape("document_ids", document_ids, x.shape[:2])
    check_device(x.device, key_mask=key_mask, document_ids=document_ids)


def make_spans(key_mask: Tensor | None, document_ids: Tensor | None) -> Tensor | None:
    """int32 [B, 2, T padded]: where each token's document starts, and where the queries that see it end."""
    if document_ids is not None:
        document = (document_ids != document_ids.roll(1, -1)).cumsum(-1).contiguous()
        first, reach = torch.searchsorted(document, document), torch.searchsorted(document, document, right=True)
    elif key_mask is not None:
        first = torch.zeros_like(key_mask, dtype=torch.int64)
        reach = first + key_mask.shape[1]
    else:
        return None
    if key_mask is not None:
        reach = reach * key_mask.bool()
    return F.pad(torch.stack([first, reach], 1).int(), (0, -first.shape[1] % SPAN_ALIGNMENT))
