"""Token + position embedding + dropout in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.common.dropout import dropout
from gpt1_kernels.runtime.checks import check_ids


def check_all_ids(
    ids: Tensor,
    tokens: Tensor,
    positions: Tensor | None,
    token_types: Tensor | None,
    position_ids: Tensor | None,
    token_type_ids: Tensor | None,
    check: Callable[[str, Tensor, int], object] = check_ids,
) -> None:
    check("input_ids", ids, tokens.shape[0])
    if token_type_ids is not None:
        check("token_type_ids", token_type_ids, (tokens if token_types is None else token_types).shape[0])
    if position_ids is not None:
        if positions is None:
            raise ValueError("position_ids are given, but no table of positions")
        check("position_ids", position_ids, positions.shape[0])
    elif positions is not None and ids.shape[-1] > positions.shape[0]:
        raise ValueError(f"input_ids has {ids.shape[-1]} tokens; the table has {positions.shape[0]} positions")


def embedding(
    ids: Tensor,
    tokens: Tensor,
    positions: Tensor | None = None,
    *,
    position_ids: Tensor | None = None,
    token_type_ids: Tensor | None = None,
    dropout_p: float = 0.0,
    token_types: Tensor | None = None,
    padding_idx: int | None = None,
    position_padding_idx: int | None = None,
    dropout_mask: Tensor | None = None,
) -> Tensor:
    """`gpt1_kernels.embedding`. `dropout_mask` replaces the random draw."""
    check_all_ids(ids, tokens, positions, token_types, position_ids, token_type_ids)
    x = F.embedding(ids, tokens, padding_idx)
    if positions is not None:
        position_ids = torch.arange(ids.shape[-1], device=ids.device) if position_ids is None else position_ids
        x = x + F.embedding(position_ids, positions, position_padding_idx)
    if token_types is not None:
        x = x + (token_types[0] if token_type_ids is None else F.embedding(token_type_ids, token_types))
    elif token_type_ids is not None:
        x = x + F.embedding(token_type_ids, tokens, padding_idx)
    return dropout(x, dropout_p, dropout_mask)
