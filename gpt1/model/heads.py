"""The language model with a task's head: one linear layer on the final hidden state at each extract token."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt1.model.layers import language_model_loss
from gpt1.model.modules import LanguageModel


class TaskModel(nn.Module):
    """An example is one sequence, or several: both orders of a pair, or one for each choice.

    A batch holds them packed: `input_ids`, `document_ids` and `next_ids` are [rows, T], `targets` is [N], and `ends`
    is [N, K], the place of each sequence's last token in the flattened rows, or -1 where an example has fewer than K.
    """

    def __init__(self, gpt: LanguageModel, classes: int = 1, *, choices: bool = False, dropout: float = 0.1) -> None:
        """`classes=1` predicts a number, and `choices=True` picks one of each example's sequences."""
        super().__init__()
        self.gpt, self.choices = gpt, choices
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(gpt.config.n_embd, 1 if choices else classes)
        nn.init.normal_(self.head.weight, std=gpt.config.initializer_range)
        nn.init.zeros_(self.head.bias)
        self.head.bias.requires_grad = not choices  # it would move all of a question's logits alike

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """[N, classes], or [N, K] for choices, in full precision."""
        return self._outputs(self._hidden(batch), batch["ends"])

    def losses(
        self, batch: Mapping[str, Tensor], examples: int | Tensor, next_tokens: int | Tensor, lm_weight: float
    ) -> dict[str, Tensor]:
        """`loss`, which is `task_loss` + λ × `lm_loss`. The counts are a whole update's, so that its parts add up.

        Where the batch has `next_weights`, [rows, T], each next token counts by its weight, in `next_tokens` too.
        """
        hidden = self._hidden(batch)
        outputs, targets = self._outputs(hidden, batch["ends"]), batch["targets"]
        if self.head.out_features == 1 and not self.choices:
            loss = F.mse_loss(outputs[:, 0], targets.to(outputs.dtype), reduction="sum") / examples
        else:
            loss = F.cross_entropy(outputs, targets.long(), reduction="sum") / examples
        if not lm_weight:
            return {"loss": loss, "task_loss": loss}
        next_ids = batch["next_ids"]
        lm_loss = language_model_loss(
            hidden,
            self.gpt.lm_head,
            next_ids,
            fused=self.gpt.fused,
            reduction="sum",
            weights=batch.get("next_weights"),
            max_labels=next_ids.numel() - len(targets),  # an extract token predicts nothing
        )
        lm_loss = lm_loss / next_tokens
        return {"loss": loss + lm_weight * lm_loss, "task_loss": loss, "lm_loss": lm_loss}

    def _hidden(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self.gpt.transformer(batch["input_ids"], document_ids=batch["document_ids"]).last_hidden_state

    def _outputs(self, hidden: Tensor, ends: Tensor) -> Tensor:
        states = hidden.flatten(0, 1).index_select(0, ends.clamp(min=0).flatten()).unflatten(0, ends.shape)
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 would round a score to two or three digits
            states = states.to(self.head.weight.dtype)
            if not self.choices:
                return self.head(self.dropout(states.sum(1)))
            # One mask for all of a question's choices, so that dropout favours none of them.
            logits = self.head(states * self.dropout(torch.ones_like(states[:, :1])))
            return logits[..., 0].masked_fill(ends < 0, -torch.inf)
