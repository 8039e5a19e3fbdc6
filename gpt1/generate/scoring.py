"""The log-probability of continuations after their contexts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import gpt1_kernels
from gpt1.generate.modules import evaluating, why_call
from gpt1.model import LanguageModel
from gpt1_kernels import reference
from gpt1_kernels.support import check_ids

_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2048, 16_384  # the larger only where no logits are built


@torch.no_grad()
def score(model: LanguageModel, pairs: Iterable[Sequence[Any]], *, tokenizer: Any = None) -> Tensor:
    """log P(continuation | context) for each (context, continuation), summed over the continuation's tokens: [N].

    Each part is a sequence of ids, or a text if there is a `tokenizer`. Dropout is off, whatever the model's mode.
    Only the continuations go through the head, and the fused loss never holds all their logits at once. A model with
    a hook, or with a `forward` or a head of your own, is called whole instead, and its logits are scored.
    """
    read = [_read_pair(number, pair, tokenizer, model) for number, pair in enumerate(pairs)]
    device = next(model.parameters()).device
    scored = [number for number, (_, continuation) in enumerate(read) if len(continuation)]
    # The last token is only predicted, never read.
    inputs = {number: torch.cat(read[number])[:-1] for number in scored}
    totals = torch.zeros(len(read), dtype=torch.float64)
    needs_logits, ops = why_call(model) is not None, gpt1_kernels if model.fused else reference
    with evaluating(model):
        for batch in _batches(inputs, _BATCH_TOKENS if needs_logits or device.type == "cpu" else _GPU_BATCH_TOKENS):
            # No real token sees the padding on its right, so there is no mask.
            ids = pad_sequence([inputs[number] for number in batch], batch_first=True)
            targets = [read[number][1] for number in batch]
            ends = [row * ids.shape[1] + len(inputs[number]) for row, number in enumerate(batch)]
            places = torch.cat([torch.arange(end - len(each), end) for end, each in zip(ends, targets, strict=True)])
            labels = torch.cat(targets).to(device)
            if needs_logits:
                logits = model(ids.to(device)).logits.flatten(0, 1)[places.to(device)]
                losses = F.cross_entropy(logits.float(), labels, reduction="none")
            else:
                hidden = model.transformer(ids.to(device)).last_hidden_state.flatten(0, 1)[places.to(device)]
                losses = ops.linear_cross_entropy(hidden, model.lm_head.weight, labels, reduction="none")
            totals.index_add_(0, torch.tensor(batch)[places // ids.shape[1]], -losses.cpu().double())
    return totals.float()


def _read_pair(number: int, pair: Any, tokenizer: Any, model: LanguageModel) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"pair {number} is not a (context, continuation); pass a list of those")

    def read(name: str, part: Any) -> Tensor:
        name = f"the {name} of pair {number}"
        if isinstance(part, str) and tokenizer is None:
            raise TypeError(f"{name} is a text; pass `tokenizer`, or ids")
        try:
            ids = torch.as_tensor(tokenizer.encode(part) if isinstance(part, str) else part, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} is neither a text nor a sequence of ids: {error}") from None
        if ids.ndim != 1:
            raise ValueError(f"{name} has shape {list(ids.shape)}; it must be one sequence of ids")
        if len(ids):
            check_ids(name, ids, model.config.vocab_size)
        return ids.long()

    context, continuation = read("context", pair[0]), read("continuation", pair[1])
    if not len(context):
        raise ValueError(f"the context of pair {number} is empty; GPT-1 has no start token, so begin with a full stop")
    if (length := len(context) + len(continuation)) > model.config.n_positions:
        raise ValueError(f"pair {number} has {length} tokens; the model has {model.config.n_positions} positions")
    return context, continuation


def _batches(inputs: dict[int, Tensor], tokens: int) -> Iterator[list[int]]:
    """Longest first, so that a batch's rows are of like length and need little padding."""
    order, start = sorted(inputs, key=lambda number: -len(inputs[number])), 0
    while start < len(order):
        rows = max(tokens // len(inputs[order[start]]), 1)
        yield order[start : start + rows]
        start += rows
