"""The embedding, attention and the loss: each by one op where its modules are plain, and otherwise by calling them."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpt1_kernels
from gpt1.model.config import ACTIVATIONS
from gpt1.model.fusion import dropout_p
from gpt1.model.inputs import IGNORE, Inputs, check_length
from gpt1.model.plain import is_plain, obstacle, obstacle_in, tell
from gpt1_kernels import reference
from gpt1_kernels.support import check_ids, notice


class Cache(Protocol):
    def admit(self, inputs: Inputs) -> Inputs:
        """Make room for these tokens, and give them their positions."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Store the new keys and values, and attend over all so far. Each tensor is [B, T, H, Dh]."""


@dataclass
class Context:
    """What all the blocks of one forward pass share."""

    fused: bool
    afn: str
    key_mask: Tensor | None = None
    document_ids: Tensor | None = None
    cache: Cache | None = None
    attentions: list[Tensor] | None = None  # a list collects each block's attention weights

    def block_options(self) -> dict[str, Any]:
        """The same, as `transformer_blocks` takes it."""
        attend = None if self.cache is None else self.cache.attend
        return {"key_mask": self.key_mask, "document_ids": self.document_ids, "attend": attend}


def _ops(fused: bool) -> ModuleType:
    """The fused ops, or their references, which have the same names and signatures."""
    return gpt1_kernels if fused else reference


def embed(
    tokens: nn.Embedding, positions: nn.Embedding, drop: nn.Dropout, inputs: Inputs, *, fused: bool, compute_copy: bool
) -> tuple[Tensor, Tensor | None]:
    """The first block's input. With `compute_copy`, perhaps a copy of it in the compute dtype too."""
    if inputs.position_ids is None:
        check_length(inputs.shape[-1], positions.weight.shape[0])
    cause = obstacle(tokens_embed=tokens, positions_embed=positions, drop=drop)
    if inputs.input_ids is not None and not cause:
        args = inputs.input_ids, tokens.weight, positions.weight
        options: dict[str, Any] = {"position_ids": inputs.position_ids, "token_type_ids": inputs.token_type_ids}
        options |= {"padding_idx": tokens.padding_idx, "position_padding_idx": positions.padding_idx}
        if compute_copy:
            return gpt1_kernels.embedding_with_compute_copy(*args, **options, dropout_p=dropout_p(drop))
        return _ops(fused).embedding(*args, **options, dropout_p=dropout_p(drop)), None

    def look_up(table: nn.Embedding, name: str, ids: Any) -> Tensor:
        check_ids(name, ids, table.weight.shape[0])
        return table(ids)

    x = look_up(tokens, "input_ids", inputs.input_ids) if inputs.inputs_embeds is None else inputs.inputs_embeds
    if fused and cause:
        tell("the embedding runs as separate ops", cause, x.device)
    position_ids = torch.arange(x.shape[1], device=x.device) if inputs.position_ids is None else inputs.position_ids
    x = x + look_up(positions, "position_ids", position_ids)
    if inputs.token_type_ids is not None:
        x = x + look_up(tokens, "token_type_ids", inputs.token_type_ids)
    return drop(x), None


def attend(qkv: Tensor, dropout: nn.Dropout, context: Context, layer: int) -> Tensor:
    """[B, T, 3, H, Dh] -> [B, T, H, Dh]."""
    masks: dict[str, Any] = {"key_mask": context.key_mask, "document_ids": context.document_ids}
    if context.cache is not None:
        return context.cache.attend(layer, *qkv.unbind(2))
    if context.attentions is None and is_plain(dropout):
        return _ops(context.fused).causal_attention(qkv, dropout_p=dropout_p(dropout), **masks)
    weights = dropout(reference.attention_weights(qkv, **masks))
    if context.attentions is not None:
        context.attentions.append(weights)
    return reference.weigh_values(weights, qkv)


def activate(x: Tensor, afn: str) -> Tensor:
    activation, approximate = ACTIVATIONS[afn]
    return F.gelu(x, approximate=approximate) if activation == "gelu" else getattr(F, activation)(x)


def language_model_loss(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    fused: bool,
    reduction: str,
    *,
    weights: Tensor | None = None,
    max_labels: int | None = None,
) -> Tensor:
    """The cross-entropy of `head(hidden)`, [..., D], with `targets`, [...], which are already shifted."""
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    weights = None if weights is None else weights.flatten()
    if not (cause := obstacle() or obstacle_in("the head", head, nn.Linear)):
        options = {"reduction": reduction, "row_weights": weights, "max_labels": max_labels}
        return _ops(fused).linear_cross_entropy(hidden, head.weight, targets, bias=head.bias, **options)
    if fused:
        notice(f"the loss builds all the logits: {cause}")
    return loss_from_logits(head(hidden), targets, reduction, weights)


def loss_from_logits(logits: Tensor, targets: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    check_ids("labels", targets, logits.shape[-1], ignore=IGNORE)
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    if weights is None:
        loss = F.cross_entropy(logits, targets.flatten().long(), reduction="none" if reduction == "none" else "sum")
    else:
        losses = F.cross_entropy(logits, targets.flatten().long(), reduction="none") * weights
        loss = losses if reduction == "none" else losses.sum()
    return loss / (targets != IGNORE).sum().clamp(min=1) if reduction == "mean" else loss
