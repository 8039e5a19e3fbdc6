"""Beam search, by transformers' rules. The device ranks the continuations, and the host keeps the books."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpt1.generate.ending import StopStrings, fill_id
from gpt1.generate.rows import Request, open_rows
from gpt1.generate.sampling import NO_CHOICE, discourage_repeats


class _Beam(NamedTuple):
    score: float  # the sum of its log-probabilities; once finished, over its length to the power `length_penalty`
    ids: list[int]  # the new ones
    parent: int = 0  # the running beam that it continues


class _Search:
    """One prompt's beams."""

    def __init__(self, request: Request, stops: StopStrings | None, prompt: int) -> None:
        self._settings, self._new_tokens = request.settings, request.new_tokens
        self._stops, self._prompt = stops, prompt
        # The beams start alike, so only the first counts.
        self.running = [_Beam(0.0, [])] + [_Beam(-math.inf, [])] * (request.settings.num_beams - 1)
        self.finished: list[_Beam] = []
        self.is_over = False

    def advance(self, candidates: list[_Beam]) -> None:
        """`candidates` come best first. One that ends counts only if it would have been a beam."""
        width, length, penalty = self._settings.num_beams, len(candidates[0].ids), self._settings.length_penalty
        ends = [length == self._new_tokens or self._ends(beam.ids) for beam in candidates]
        going_on = [beam for beam, ended in zip(candidates, ends, strict=True) if not ended]
        self.running = (going_on + [candidates[0]._replace(score=-math.inf)] * width)[:width]
        if self.is_over:
            return
        ended = [beam for beam, ended in zip(candidates[:width], ends, strict=False) if ended]
        self.finished += [beam._replace(score=beam.score / length**penalty) for beam in ended]
        self.finished = sorted(self.finished, key=lambda beam: -beam.score)[:width]
        if len(self.finished) == width:
            # A running beam's sum can only fall. "never" allows for the length that would favour it most.
            best_length = self._new_tokens if self._settings.early_stopping == "never" and penalty > 0 else length
            is_beaten = self.running[0].score / best_length**penalty <= self.finished[-1].score
            self.is_over = is_beaten or self._settings.early_stopping is True

    def _ends(self, ids: list[int]) -> bool:
        return ids[-1] in self._settings.eos_token_id or bool(self._stops and self._stops.found(self._prompt, ids))


def beam_search(request: Request) -> Tensor:
    """The new ids of each prompt's `num_return_sequences` best beams, best first."""
    settings, device = request.settings, request.prompts.device
    width, wanted = settings.num_beams, settings.num_return_sequences
    prompts = request.prompts[::width]
    fill = fill_id(settings, len(prompts) * wanted)
    stops = StopStrings(settings, prompts) if settings.stop_strings else None
    searches = [_Search(request, stops, prompt) for prompt in range(len(prompts))]
    ranked = width * max(2, 1 + len(settings.eos_token_id))  # enough to leave `width` going, whichever of them end

    with open_rows(request) as rows:
        for count in range(1, request.new_tokens + 1):
            scores = discourage_repeats(rows.next_logits().float().log_softmax(-1), rows.ids, settings)
            so_far = scores.new_tensor([beam.score for search in searches for beam in search.running])
            vocab, totals = scores.shape[1], (scores + so_far[:, None]).view(len(prompts), -1)
            best, places = (part.tolist() for part in totals.topk(min(ranked, totals.shape[1])))
            for prompt, search in enumerate(searches):
                if math.isnan(best[prompt][0]) or (best[prompt][0] == -math.inf and not search.finished):
                    raise ValueError(NO_CHOICE.format(row=prompt))
                candidates = [
                    _Beam(total, [*search.running[place // vocab].ids, place % vocab], parent=place // vocab)
                    for total, place in zip(best[prompt], places[prompt], strict=True)
                ]
                search.advance(candidates)
            if count == request.new_tokens or all(search.is_over for search in searches):
                break
            moves = [
                (i * width + beam.parent, beam.ids[-1]) for i, each in enumerate(searches) for beam in each.running
            ]
            parents, tokens = torch.tensor(moves, device=device).unbind(1)
            rows.reorder(parents)
            rows.append(tokens)

    results = [beam.ids for search in searches for beam in search.finished[:wanted]]
    longest = max(map(len, results))
    return torch.tensor([ids + [fill] * (longest - len(ids)) for ids in results], device=device)
