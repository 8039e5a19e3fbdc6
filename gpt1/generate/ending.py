"""When a row is done: at an end token, or once its text holds a stop string."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpt1.generate.settings import Settings


class StopStrings:
    """Looks for stop strings in the decoded text. One may span tokens, or end within one."""

    def __init__(self, settings: Settings, prompts: Tensor) -> None:
        self._decode = settings.tokenizer.decode
        self._stops = {form for stop in settings.stop_strings for form in _spellings(stop, settings.tokenizer)}
        self._prompts = [[id_ for id_ in row if id_ >= 0] for row in prompts.tolist()]
        self._prompt_ends = [len(self._decode(prompt)) for prompt in self._prompts]
        self._spaced_stops = {_space_quotes(stop) for stop in self._stops}
        self._tail = 2 * max(len(stop.encode(errors="replace")) for stop in self._stops) + 8  # a token may be one byte

    def found(self, row: int, new_ids: Sequence[int]) -> bool:
        """Whether one ends after this row's prompt. Ask after each token.

        The last few tokens decide, but for the spaces around a quote, which depend on whether an earlier one is open.
        So the whole text is decoded only to confirm a match.
        """
        tail = _space_quotes(self._decode([*self._prompts[row][-self._tail :], *new_ids[-self._tail :]][-self._tail :]))
        if not any(stop in tail for stop in self._spaced_stops):
            return False
        text, start = self._decode([*self._prompts[row], *new_ids]), self._prompt_ends[row]
        return any(stop in text[max(start - len(stop) + 1, 0) :] for stop in self._stops)


def _space_quotes(text: str) -> str:
    return re.sub(" ?([\"'_]) ?", r" \1 ", text)


def _spellings(stop: str, tokenizer: Any) -> set[str]:
    """How it may read in decoded text. GPT-1's tokenizer folds case, quotes, dashes and runs of line breaks."""

    def round_trip(text: str) -> str:
        return tokenizer.decode(tokenizer.encode(text))

    folded = stop if "A" in round_trip("A") else stop.lower()
    if round_trip("a\n\nb") == round_trip("a\nb"):
        folded = re.sub(r"\s*\n\s*", "\n", folded)
    words = folded.strip()
    return {folded, folded.replace(words, round_trip(words).strip() or words)}


def fill_id(settings: Settings, results: int) -> int:
    """What follows the end of a row, until all `results` rows have ended."""
    if settings.pad_token_id is not None:
        return settings.pad_token_id
    if settings.stop_strings and not settings.eos_token_id and results > 1:
        raise ValueError("stop_strings on several rows needs pad_token_id, to fill those that end first; -1 will do")
    return next(iter(settings.eos_token_id), -1)


class Ending:
    """Which rows have ended. Only stop strings need the host to see each token."""

    def __init__(self, settings: Settings, prompts: Tensor) -> None:
        rows, device = len(prompts), prompts.device
        self._fill = fill_id(settings, rows)
        self._end_ids = torch.tensor(settings.eos_token_id, dtype=torch.long, device=device)
        self._stops = StopStrings(settings, prompts) if settings.stop_strings else None
        self._open_rows: dict[int, list[int]] = {row: [] for row in range(rows)}
        self._ended = torch.zeros(rows, dtype=torch.bool, device=device)
        self._lengths = torch.zeros(rows, dtype=torch.long, device=device)

    def admit(self, tokens: Tensor) -> Tensor:
        """This step's tokens, with the fill in rows that had already ended."""
        shown = tokens.masked_fill(self._ended, self._fill)
        self._lengths += ~self._ended
        self._ended |= (tokens[:, None] == self._end_ids).any(1)
        if self._stops is not None:
            for row, token in enumerate(tokens.tolist()):
                if row in self._open_rows:
                    self._open_rows[row].append(token)
                    if self._stops.found(row, self._open_rows[row]):
                        self._ended[row] = True
                        del self._open_rows[row]
        return shown

    def is_over(self) -> bool:
        return bool(self._ended.all())

    def longest(self) -> int:
        return int(self._lengths.max())
