"""`generate` and `stream`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gpt1.generate.beams import beam_search
from gpt1.generate.ending import Ending
from gpt1.generate.rows import Request, open_rows, read_request
from gpt1.generate.sampling import Chooser
from gpt1.generate.settings import Settings
from gpt1.model import LanguageModel

_STEPS_BETWEEN_SYNCS = 32  # on a GPU, how often the host asks whether a row has failed, or all have ended


def generate(model: LanguageModel, input_ids: Tensor, attention_mask: Tensor | None = None, **settings: Any) -> Tensor:
    """The prompts, [B, T], with the new tokens after them. A prompt's `num_return_sequences` results are adjacent.

    The settings have transformers' names, and docs/generation.md lists them. Dropout is off, whatever the model's mode.
    """
    request = read_request(model, input_ids, attention_mask, Settings.read("generate", settings))
    prompts = input_ids.repeat_interleave(request.settings.num_return_sequences, 0)
    if not request.new_tokens:
        return prompts
    if request.settings.num_beams > 1:
        return torch.column_stack([prompts, beam_search(request)])
    ending = _ending(request)
    steps = list(_steps(request, ending, may_overrun=True))
    return torch.column_stack([prompts, *(steps if ending is None else steps[: ending.longest()])])


def stream(
    model: LanguageModel, input_ids: Tensor, attention_mask: Tensor | None = None, **settings: Any
) -> Iterator[Tensor]:
    """Each step's new ids, one a row, as soon as they are chosen. The settings are `generate`'s, but for beams."""
    request = read_request(model, input_ids, attention_mask, Settings.read("stream", settings))
    if request.settings.num_beams > 1:
        raise ValueError("beam search knows no token until it ends, so it cannot stream; call generate")
    return _steps(request, _ending(request), may_overrun=False)  # a bad request has failed by now, not at a token


def _ending(request: Request) -> Ending | None:
    settings = request.settings
    return Ending(settings, request.prompts) if settings.eos_token_id or settings.stop_strings else None


def _steps(request: Request, ending: Ending | None, *, may_overrun: bool) -> Iterator[Tensor]:
    """With `may_overrun`, a GPU may go on for some steps after every row has ended, to spare host syncs."""
    prompts, new_tokens, settings = request.prompts, request.new_tokens, request.settings
    chooser = Chooser(settings, len(prompts), prompts.device)
    syncs_anyway = prompts.is_cpu or bool(settings.stop_strings) or (ending is not None and not may_overrun)
    with open_rows(request) as rows:
        for count in range(1, new_tokens + 1):
            tokens = chooser.choose(rows.next_logits(), rows.ids)
            rows.append(tokens)
            syncs = syncs_anyway or count in (1, new_tokens) or count % _STEPS_BETWEEN_SYNCS == 0
            if syncs:
                chooser.check()
            yield tokens if ending is None else ending.admit(tokens)
            if syncs and ending is not None and ending.is_over():
                return
