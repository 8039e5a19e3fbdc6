"""transformers' classes with a head. Each runs its own `forward`, on a view of itself that has some parts replaced."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpt1.hf.subclass import Fused, View, pop_documents, take_documents
from gpt1.model.inputs import (
    IGNORE,
    input_shape,
    next_token_targets,
    rows_to_compute,
    with_room_for_head,
    without_first_labels,
)
from gpt1.model.layers import language_model_loss
from gpt1.model.plain import is_plain


def unchanged(x: Tensor) -> Tensor:
    return x


class Head(Fused):
    config: Any
    training: bool

    def run_stock(self: Any, arguments: dict[str, Any], options: dict[str, Any], **parts: Any) -> Any:
        """transformers' `forward`. The backbone gets the options too, which not every head would hand on."""
        if (max_tokens := arguments.pop("max_tokens", None)) is not None:
            if self.base_model.causal:  # an encoder makes that room itself
                max_tokens = with_room_for_head(max_tokens, self.shape_of(arguments))
            options = options | {"max_tokens": max_tokens}
        parts[self.base_model_prefix] = partial(self.base_model, **options)
        return self.stock_forward(View(self, **parts), **arguments)

    def shape_of(self, arguments: dict[str, Any]) -> torch.Size:
        return input_shape(arguments.get("input_ids"), arguments.get("inputs_embeds"), self.config.hidden_size)


class TokenClassifier(Head):
    """The loss covers every position that has a label, padded or not."""

    def run(self, arguments: dict[str, Any]) -> Any:
        labels = arguments.get("labels")
        return self.run_stock(arguments, {} if labels is None else {"query_mask": labels != IGNORE})


class LastTokenClassifier(Head):
    """It reads the last id that is not the config's pad token, whatever the mask says there."""

    def run(self, arguments: dict[str, Any]) -> Any:
        options = {"document_ids": pop_documents(arguments)}
        ids, mask, pad = arguments.get("input_ids"), arguments.get("attention_mask"), self.config.pad_token_id
        if isinstance(mask, Tensor):
            shape, last = self.shape_of(arguments), None
            if ids is not None and pad is not None:
                last = (torch.arange(shape[-1], device=ids.device) * (ids != pad)).argmax(-1)
            options["query_mask"] = _one_position(last, shape, mask.device)
        return self.run_stock(arguments, options)


class FusedLoss(Head):
    """A head over the vocabulary. In training its logits are never built."""

    added_arguments = ("return_logits", "document_ids")
    return_logits: bool | None = None
    logits_field = "logits"

    def prepare(self, *, return_logits: bool | None, skip_padding: bool | None) -> None:
        if return_logits is not None:
            self.return_logits = return_logits

    def wants_logits(self, arguments: dict[str, Any], *, by_default: bool) -> bool:
        for wanted in (arguments.pop("return_logits", None), self.return_logits):
            if wanted is not None:
                return wanted
        return by_default

    def run_to_hidden(self, arguments: dict[str, Any], options: dict[str, Any], **parts: Any) -> tuple[Any, Tensor]:
        """With `parts` that leave the head out, the output holds the hidden states in the place of its logits."""
        output = self.run_stock(arguments | {"labels": None, "return_dict": True}, options, **parts)
        return output, output[self.logits_field]

    def with_loss(self, output: Any, loss: Tensor, arguments: dict[str, Any]) -> Any:
        # An output drops a field that it is built without. Emptied afterwards, logits keep their slot in the tuple.
        output = type(output)(loss=loss, **output)
        output[self.logits_field] = None
        return output if self.setting(arguments, "return_dict") else output.to_tuple()


class NextTokenHead(FusedLoss):
    def prepare(self: Any, *, return_logits: bool | None, skip_padding: bool | None) -> None:
        super().prepare(return_logits=return_logits, skip_padding=skip_padding)
        self.loss_type = self.loss_type or "ForCausalLM"  # or `Trainer` would count each row's first label

    def run(self: Any, arguments: dict[str, Any]) -> Any:
        labels, shifted, count = map(arguments.get, ("labels", "shift_labels", "num_items_in_batch"))
        wants_logits = self.wants_logits(arguments, by_default=not self.training or shifted is not None)
        documents, keep = take_documents(arguments), arguments.get("logits_to_keep", 0)
        options: dict[str, Any] = {"document_ids": documents}
        mask = arguments.get("attention_mask")
        if labels is None and shifted is None:
            if isinstance(mask, Tensor):  # `generate` reads the last position, even if it is padding
                options["query_mask"] = _one_position(None, self.shape_of(arguments), mask.device)
            return self.run_stock(arguments, options)

        if "_loss_function" in vars(self) or "ignore_index" in arguments or isinstance(keep, Tensor) or keep:
            wants_logits, options["skip_padding"] = True, False  # there is no telling which positions this loss reads
        else:
            shape = self.shape_of(arguments)
            targets: Any = next_token_targets(labels, shape, shift_labels=shifted, document_ids=documents, count=count)
            rows, counted_labels = rows_to_compute(mask, targets, may_sync=arguments.get("max_tokens") is None)
            options |= rows
        if wants_logits:  # transformers' loss knows no documents, and reads `shift_labels` only beside `labels`
            ignore = arguments.get("ignore_index", IGNORE)
            arguments["labels"] = shifted if labels is None else without_first_labels(labels, documents, count, ignore)
            return self.run_stock(arguments, options)

        options["for_matmul"] = is_plain(self.base_model, self.lm_head)
        output, hidden = self.run_to_hidden(arguments, options, lm_head=unchanged)
        most = counted_labels if arguments.get("max_labels") is None else arguments["max_labels"]
        reduction = "mean" if count is None else "sum"
        loss = language_model_loss(hidden, self.lm_head, targets.to(hidden.device), True, reduction, max_labels=most)
        if count is not None:
            loss = loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
        return self.with_loss(output, loss, arguments)


class DoubleHeads(FusedLoss):
    """The next-token loss, and a score for each choice from the position that `mc_token_ids` names."""

    def run(self: Any, arguments: dict[str, Any]) -> Any:
        labels, documents, shape = arguments.get("labels"), take_documents(arguments), self.shape_of(arguments)
        targets = next_token_targets(labels, shape, shift_labels=None, document_ids=documents, count=None)
        options = {"document_ids": documents, "skip_padding": self.config.summary_type == "cls_index"}
        if isinstance(mask := arguments.get("attention_mask"), Tensor):
            wanted = _one_position(arguments.get("mc_token_ids"), shape, mask.device)
            options["query_mask"] = (
                wanted if targets is None else wanted | (targets != IGNORE).reshape(shape).to(mask.device)
            )
        if self.wants_logits(arguments, by_default=not self.training) or targets is None:
            arguments["labels"] = None if labels is None else without_first_labels(labels, documents)
            return self.run_stock(arguments, options)
        output, hidden = self.run_to_hidden(arguments, options, lm_head=unchanged)
        return self.with_loss(output, language_model_loss(hidden, self.lm_head, targets, True, "mean"), arguments)


def _one_position(index: Tensor | None, shape: torch.Size, device: torch.device) -> Tensor:
    """True at each row's `index`, which is by default its last."""
    place = shape[-1] - 1 if index is None else index.reshape(*shape[:-1], 1)
    return (torch.arange(shape[-1], device=device) == place).expand(shape)
