"""The checks at the model's door, and the positions and targets that follow from its inputs."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.support import can_read_back, check_id_dtype, check_values

IGNORE = -100


class Inputs(NamedTuple):
    """One forward pass's inputs, with the leading axes flattened to [B, T]."""

    shape: torch.Size  # as given: [B, T], [B, C, T], ...
    input_ids: Tensor | None
    inputs_embeds: Tensor | None
    key_mask: Tensor | None
    token_type_ids: Tensor | None
    position_ids: Tensor | None  # None stands for 0 … T−1
    document_ids: Tensor | None

    @property
    def device(self) -> torch.device:
        given: Any = self.inputs_embeds if self.input_ids is None else self.input_ids
        return given.device

    def unflatten(self, hidden: Tensor) -> Tensor:
        """[B, T, D], with the leading axes as they were given."""
        return hidden if len(self.shape) == 2 else hidden.reshape(*self.shape, hidden.shape[-1])


def read_inputs(
    input_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    attention_mask: Tensor | None,
    token_type_ids: Tensor | None,
    position_ids: Tensor | None,
    document_ids: Tensor | None,
    *,
    n_embd: int,
    shared_mask: bool = False,
) -> Inputs:
    """Check the shapes. The embedding checks the ids themselves, and the length.

    One row of token types, positions or documents serves the whole batch. With `shared_mask`, so does one of the mask.
    """
    shape = input_shape(input_ids, inputs_embeds, n_embd)
    rows, length = math.prod(shape[:-1]), shape[-1]  # `Size.numel` would fix an exported batch size

    def flat(name: str, tensor: Tensor | None, shared: bool = False) -> Tensor | None:
        if tensor is None:
            return None
        if _tensor(name, tensor).shape == (rows, length):  # also how transformers takes a [B, C, T] input's mask
            return tensor
        if shared and tensor.shape[-1:] == (length,) and tensor.numel() == length:
            return tensor.reshape(1, length).expand(rows, length)
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must match the input's {list(shape)}")
        return tensor.reshape(rows, length)

    mask = flat("attention_mask", attention_mask, shared=shared_mask)
    positions = flat("position_ids", position_ids, shared=True)
    documents = flat("document_ids", document_ids, shared=True)
    if positions is None and documents is not None:
        positions = positions_in_document(documents)
    return Inputs(
        shape,
        flat("input_ids", input_ids),
        None if inputs_embeds is None else inputs_embeds.reshape(rows, length, n_embd),
        None if mask is None else _real_positions(mask),
        flat("token_type_ids", token_type_ids, shared=True),
        positions,
        documents,
    )


def input_shape(input_ids: Tensor | None, inputs_embeds: Tensor | None, n_embd: int) -> torch.Size:
    if input_ids is not None and inputs_embeds is None:
        shape = _tensor("input_ids", input_ids).shape
    elif inputs_embeds is not None and input_ids is None:
        if _tensor("inputs_embeds", inputs_embeds).shape[-1:] != (n_embd,):
            raise ValueError(f"inputs_embeds has shape {list(inputs_embeds.shape)}; it must be [..., T, {n_embd}]")
        shape = inputs_embeds.shape[:-1]
    else:
        raise ValueError("pass exactly one of input_ids and inputs_embeds")
    if not shape:
        raise ValueError("the input has shape []; it must be [..., T]")
    return shape


def check_length(length: int, n_positions: int) -> None:
    """For an input without positions of its own. Packed documents restart theirs, so their rows may be longer."""
    if length > n_positions:
        raise ValueError(f"the input has {length} tokens; the model has {n_positions} positions")


def _tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    return value


def _real_positions(mask: Tensor) -> Tensor:
    """Read as truth values, an additive mask (0 and −inf) would silently mean its opposite."""
    real = mask.bool()
    if mask.dtype != torch.bool:
        check_values("attention_mask", mask, mask == real, "it must be 1 at real tokens and 0 at padding")
    return real


def find_documents(
    document_ids: Tensor | None, position_ids: Tensor | None, attention_mask: Tensor | None
) -> Tensor | None:
    """The documents as given, or else as packers mark them: with no mask, and a position that fails to rise.

    Left padding repeats positions too, but comes with a mask. Whether any restart is there is never read back.
    """
    if document_ids is not None or position_ids is None or attention_mask is not None:
        return document_ids
    if not _tensor("position_ids", position_ids).ndim or position_ids.shape[-1] < 2:
        return None
    step = position_ids.diff()
    # No packer makes 0 0 0 0 or 0 0 1 1: its rows rise somewhere, and go back to the start of each document.
    stalls = ((step == 0) & (position_ids[..., 1:] > position_ids[..., :1])).any(-1)
    is_packed = (step > 0).any(-1) & ((step < 0).any(-1) | ~stalls)
    return F.pad((step <= 0) & is_packed[..., None], (1, 0)).cumsum(-1)


def positions_in_document(document_ids: Tensor) -> Tensor:
    index = torch.arange(document_ids.shape[-1], device=document_ids.device)
    opens = document_ids != document_ids.roll(1, -1)
    return index - (index * opens).cummax(-1).values


def check_labels(name: str, labels: Tensor, shape: torch.Size) -> Tensor:
    if _tensor(name, labels).shape not in (shape, (math.prod(shape[:-1]), shape[-1])):
        raise ValueError(f"{name} has shape {list(labels.shape)}; it must match the input's {list(shape)}")
    check_id_dtype(name, labels)
    return labels


def without_first_labels(
    labels: Tensor, document_ids: Tensor | None, count: Tensor | int | None = None, ignore: int = IGNORE
) -> Tensor:
    """Nothing predicts a document's first token, least of all the document before it.

    `count` is `num_items_in_batch`. transformers' `Trainer` gives it as a tensor, and would have counted such labels.
    """
    if document_ids is None:
        return labels
    opens = (document_ids != document_ids.roll(1, -1)).to(labels.device)
    kept = labels.masked_fill(opens.reshape(labels.shape) if opens.numel() == labels.numel() else opens, ignore)
    if isinstance(count, Tensor):
        rule = "with num_items_in_batch, as under Trainer, set the label of each document's first token to -100"
        is_exact = (count.to(kept.device) == (kept[..., 1:] != ignore).sum()).all()
        check_values("labels", labels[..., 1:], (labels == kept)[..., 1:] | is_exact, rule)
    return kept


def next_token_targets(
    labels: Tensor | None,
    shape: torch.Size,
    *,
    shift_labels: Tensor | None,
    document_ids: Tensor | None,
    count: Tensor | int | None,
) -> Tensor | None:
    """What each position predicts: the next label, or nothing at the end of a row or a document.

    Shifting the labels, not the hidden states, saves a copy of the latter in each direction.
    """
    if shift_labels is not None:
        return check_labels("shift_labels", shift_labels, shape)
    if labels is None:
        return None
    labels = without_first_labels(check_labels("labels", labels, shape), document_ids, count)
    return F.pad(labels, (0, 1), value=IGNORE)[..., 1:]


def rows_to_compute(
    attention_mask: Tensor | None, targets: Tensor | None, *, may_sync: bool
) -> tuple[dict[str, Any], int | None]:
    """For a padded batch with a loss: the backbone's `query_mask` and `max_tokens`, and the loss's `max_labels`.

    A padded position that has a label is computed too. The two counts take one host sync between them.
    """
    if targets is None or not isinstance(attention_mask, Tensor):
        return {}, None
    labelled = (targets != IGNORE).to(attention_mask.device)
    if attention_mask.numel() != targets.numel() or not (may_sync and can_read_back(labelled)):
        return {"query_mask": labelled}, None
    wanted = torch.logical_or(labelled, attention_mask.reshape(targets.shape))
    max_tokens, max_labels = torch.stack([wanted.sum(), labelled.sum()]).tolist()
    return {"query_mask": labelled, "max_tokens": max_tokens}, max_labels


def with_room_for_head(max_tokens: int, shape: torch.Size) -> int:
    """A user bounds the real tokens. A head may also read one padded position a row, as before a left-padded text."""
    return max_tokens + math.prod(shape[:-1])


def wanted_outputs(inputs: Inputs, query_mask: Tensor | None) -> Tensor | None:
    """The blocks' `query_mask`. Those of the real tokens are always computed."""
    return inputs.key_mask if query_mask is None or inputs.key_mask is None else query_mask.reshape_as(inputs.key_mask)
