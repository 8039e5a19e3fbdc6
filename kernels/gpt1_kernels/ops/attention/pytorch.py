"""Attention without Triton: on a CPU, on a T4, and in full fp32. Q, K and V are [B, T, H, Dh].

SDPA takes packed documents only as a mask, and computes the row's whole square. So a long row is cut up first.
"""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.common import cpu_dropout
from gpt1_kernels.ops.attention.reference import visible_keys
from gpt1_kernels.ops.attention.spans import number_documents

_BLOCK_M = 128
_PIECE = 64  # tokens; below this, a call costs a CPU more than the scores that it would spare


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    dropout_p: float,
    key_mask: Tensor | None,
    document_ids: Tensor | None,
    scale: float | None,
    max_document_length: int,
) -> Tensor:
    by_hand = cpu_dropout.applies(q, dropout_p)

    def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
        """Without `visible`, only `causal` hides keys."""
        # PyTorch's backends differ on a query that sees no key, so it is shown them all, and then zeroed.
        blind = None if key_mask is None or visible is None else ~visible.any(-1, keepdim=True)
        if blind is not None and visible is not None:
            visible = visible | blind
        heads = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if by_hand:
            visible = visible_keys(q, None, None, causal) if visible is None else visible
            out = _with_cpu_dropout(*heads, visible, dropout_p, scale or q.shape[3] ** -0.5)
        else:
            is_causal = causal and visible is None
            out = F.scaled_dot_product_attention(*heads, visible, dropout_p, is_causal, scale=scale).transpose(1, 2)
        if blind is None or (cpu_dropout.is_eager_cpu(q) and not blind.any()):
            return out
        return out.masked_fill(blind.transpose(1, 2), 0)

    if document_ids is not None and cpu_dropout.is_eager_cpu(q):
        return _in_pieces(attend, q, k, v, key_mask, document_ids, causal)
    if document_ids is not None and 0 < 3 * max_document_length < q.shape[1]:
        return _in_windows(attend, q, k, v, key_mask, document_ids, causal, size=max_document_length)
    is_masked = key_mask is not None or document_ids is not None
    return attend(q, k, v, visible_keys(q, key_mask, document_ids, causal) if is_masked else None)


def _in_pieces(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, ids: Tensor, causal: bool
) -> Tensor:
    """A CPU can read where documents start. It cuts there, if every row allows it, and keeps short ones together."""
    starts = (ids.diff() != 0).all(0).nonzero().flatten() + 1
    sizes: list[int] = []
    for start, end in itertools.pairwise([0, *starts.tolist(), ids.shape[1]]):
        size = end - start
        sizes.append(size + sizes.pop() if sizes and size + sizes[-1] <= _PIECE else size)
    real = torch.ones_like(ids, dtype=torch.bool) if key_mask is None else key_mask
    outputs = []
    for *qkv, its_keys, its_ids in zip(*[x.split(sizes, 1) for x in (q, k, v, real, ids)], strict=True):
        is_masked = its_ids.diff().any() or not its_keys.all()
        outputs.append(attend(*qkv, visible_keys(its_ids, its_keys, its_ids, causal) if is_masked else None))
    return torch.cat(outputs, 1)


def _in_windows(
    attend: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    ids: Tensor,
    causal: bool,
    size: int,
) -> Tensor:
    """With no host sync: each `size` queries meet their own keys and those of the blocks beside them."""
    batch, length = ids.shape

    def blocks(x: Tensor, shifts: tuple[int, ...] = (0,)) -> Tensor:
        """[B, T, ...] -> [B blocks, size len(shifts), ...]. What wraps round is in another document."""
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, -length % size)).unflatten(1, (-1, size))
        return torch.cat([x.roll(shift, 1) for shift in shifts], 2).flatten(0, 1)

    near = (1, 0) if causal else (1, 0, -1)
    document = number_documents(ids) + 1  # 0 is for padding, whose queries see padded keys and are cut off
    key_document = document if key_mask is None else torch.where(key_mask.bool(), document, -1)
    visible = blocks(document)[:, None, :, None] == blocks(key_document, near)[:, None, None, :]
    out = attend(blocks(q), blocks(k, near), blocks(v, near), visible.tril(size) if causal else visible)
    return out.unflatten(0, (batch, -1)).flatten(1, 2)[:, :length]


def _with_cpu_dropout(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, dropout_p: float, sm_scale: float) -> Tensor:
    """[B, H, T, Dh] -> [B, T, H, Dh]. With dropout a CPU's SDPA has no fused form, and computes every score.

    Here queries go in blocks, and each meets only the keys that it can see: at 512 causal tokens, 5/8 of the square.
    """
    q, k, v = q.contiguous() * sm_scale, k.contiguous(), v.contiguous()
    visible = visible.expand(*visible.shape[:-2], q.shape[2], -1)
    outputs = []
    for queries, sees in zip(q.split(_BLOCK_M, -2), visible.split(_BLOCK_M, -2), strict=True):
        seen = sees.flatten(0, -2).any(0).nonzero()
        keys = slice(int(seen[0]), int(seen[-1]) + 1)
        bias = torch.where(sees[..., keys], 0.0, -torch.inf).to(q.dtype)  # added, so that backward has no work
        weights = (queries @ k[:, :, keys].mT).add_(bias).softmax(-1)
        kept = weights * cpu_dropout.keep_mask(weights.shape, dropout_p)
        outputs.append((kept @ v[:, :, keys]).transpose(1, 2))
    return torch.cat(outputs, 1) * cpu_dropout.dropout_scale(dropout_p)
