"""What the BERT family shares: bidirectional attention, normalized embeddings, and the masked-LM loss."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt1.hf.backbone import Backbone
from gpt1.hf.heads import FusedLoss
from gpt1.hf.subclass import PACKING
from gpt1.model.fusion import Obstacle, Stack, block_config, dropout_p
from gpt1.model.inputs import IGNORE, Inputs, check_labels, check_length, rows_to_compute, with_room_for_head
from gpt1.model.layers import language_model_loss
from gpt1.model.plain import is_hooked, obstacle, tell
from gpt1_kernels import BlockConfig, embedding, residual_layer_norm
from gpt1_kernels.support import can_read_back, children, notice

_ROWS = 64  # a GPU's count of labelled rows is rounded up to a multiple, so that launches meet few shapes
Layers = list[Callable[[Tensor], Tensor]]


def encoder_config(**settings: Any) -> BlockConfig:
    """Encoders are mostly fine-tuned, on cards where memory decides the batch, so GELU's output is not kept."""
    return block_config(causal=False, recompute_gelu=True, **settings)


class Encoder(Backbone):
    causal = False
    embeddings: Any

    def read(self, arguments: dict[str, Any], documents: Tensor | None) -> Inputs:
        mask = arguments.get("attention_mask")  # transformers takes any value but 0 for a real token
        return super().read(
            arguments | {"attention_mask": mask.bool() if isinstance(mask, Tensor) else mask}, documents
        )

    def on_fused_ops(self, stack: Stack, inputs: Inputs, arguments: dict[str, Any], **options: Any) -> Any:
        """Poolers and classifiers read each row's first position, even if it is padding."""
        mask = inputs.key_mask
        if mask is not None and not (mask.is_cpu and can_read_back(mask) and mask[:, :1].all()):
            first = torch.arange(mask.shape[1], device=mask.device) == 0
            wanted = options.get("query_mask")
            options["query_mask"] = first.expand_as(mask) if wanted is None else first | wanted.reshape_as(mask)
            if options.get("max_tokens") is not None:
                options["max_tokens"] = with_room_for_head(options["max_tokens"], mask.shape)
        return super().on_fused_ops(stack, inputs, arguments, **options)

    def default_positions(self, ids: Tensor) -> Tensor:
        check_length(ids.shape[1], self.embeddings.position_ids.shape[1])
        return self.embeddings.position_ids[:, : ids.shape[1]]

    def embed(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """dropout(norm(tokens + positions + types))."""
        ids, parts = inputs.input_ids, children(self.embeddings)
        given: dict[str, Any] = {"position_ids": inputs.position_ids}
        if has_types := "token_type_embeddings" in parts:
            given["token_type_ids"] = inputs.token_type_ids
        if (cause := obstacle(embeddings=self.embeddings, **parts)) or ids is None:
            if cause:
                tell("the embedding runs as separate ops", cause, inputs.device)
            return self.embeddings(input_ids=ids, inputs_embeds=inputs.inputs_embeds, **given), None

        tokens, positions, norm = parts["word_embeddings"], parts["position_embeddings"], parts["LayerNorm"]
        if inputs.position_ids is None:
            given["position_ids"] = self.default_positions(ids)
        if has_types:
            given["token_types"] = parts["token_type_embeddings"].weight
            if inputs.token_type_ids is None:
                defaults = self.embeddings.token_type_ids[0]
                given["token_type_ids"] = defaults[given["position_ids"].clamp(0, len(defaults) - 1)]
        padding = {"padding_idx": tokens.padding_idx, "position_padding_idx": positions.padding_idx}
        x = embedding(ids, tokens.weight, positions.weight, **given, **padding)
        x = residual_layer_norm(x, None, norm.weight, norm.bias, eps=norm.eps)
        return F.dropout(x, dropout_p(parts["dropout"])), None


class MaskedLM(FusedLoss):
    """The head runs on the positions that have a label, which are about one in seven."""

    def read_head(self) -> tuple[Layers, nn.Linear, dict[str, Any]]:
        """The head's layers but the last; the last; and the parts with which transformers' `forward` skips them all."""
        raise NotImplementedError

    def other_loss(self, output: Any, arguments: dict[str, Any]) -> Tensor | float:
        return 0.0

    def run(self: Any, arguments: dict[str, Any]) -> Any:
        labels, wants_logits = arguments.get("labels"), self.wants_logits(arguments, by_default=not self.training)
        if labels is None:
            return self.run_stock(arguments, {})
        shape = self.shape_of(arguments)
        labels = check_labels("labels", labels.view(shape) if labels.shape == (math.prod(shape),) else labels, shape)
        is_bounded = arguments.get("max_tokens") is not None
        options, count = rows_to_compute(arguments.get("attention_mask"), labels, may_sync=not is_bounded)
        if wants_logits:
            return self.run_stock(arguments, options)
        try:
            layers, decoder, parts = self.read_head()
            if any(is_hooked(module) for name in parts for module in getattr(self, name).modules()):
                raise Obstacle("a part of the head has a hook")
        except Obstacle as found:
            notice(f"the loss builds all the logits: {found.args[0]}")
            return self.run_stock(arguments, options)

        is_packed = any(arguments.get(name) is not None for name in ("position_ids", "document_ids", *PACKING))
        may_count = labels.is_cpu or not (is_packed or is_bounded)  # such a step has no host sync
        if count is None and may_count and can_read_back(labels):
            count = int((labels != IGNORE).sum())
        output, hidden = self.run_to_hidden(arguments, options, **parts)
        hidden, labels = hidden.flatten(0, -2), labels.flatten().to(hidden.device)
        if count is not None:
            rows = (labels == IGNORE).argsort(stable=True)[: max(count, 1) + (0 if labels.is_cpu else -count % _ROWS)]
            hidden, labels = hidden.index_select(0, rows), labels.index_select(0, rows)
        for layer in layers:
            hidden = layer(hidden)
        loss = language_model_loss(hidden, decoder, labels, True, "mean", max_labels=arguments.get("max_labels"))
        return self.with_loss(output, loss + self.other_loss(output, arguments), arguments)
