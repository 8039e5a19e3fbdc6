"""From logits to each row's next token, all on the device."""

import torch
from torch import Tensor

from gpt1.generate.settings import Settings
from gpt1_kernels.support import device_lock

NO_CHOICE = "the logits of row {row} hold NaN, or rule out every token; check the weights, and fp16 for overflow"


class Chooser:
    """Chooses each step's tokens without a host sync. `check` reports the rows that had none to choose."""

    def __init__(self, settings: Settings, rows: int, device: torch.device) -> None:
        self._settings = settings
        self._generator = None if settings.seed is None else torch.Generator(device).manual_seed(settings.seed)
        self._lowest = torch.zeros(rows, device=device)  # of the chosen scores; a NaN or -inf, once there, stays

    def choose(self, logits: Tensor, history: Tensor) -> Tensor:
        settings = self._settings
        scores = discourage_repeats(logits, history, settings)
        if settings.samples:
            weights = sampling_weights(scores, settings.temperature, settings.top_k, settings.top_p, settings.min_p)
            # Of exponential clocks that run at these rates, the first to ring is a sample. `torch.multinomial` does
            # the same, but on a GPU it answers NaN with an assertion that leaves the device unusable.
            with device_lock:  # another thread's capture may hold PyTorch's generator
                scores = weights / torch.empty_like(weights).exponential_(generator=self._generator)
        best, ids = scores.max(-1)
        self._lowest = torch.minimum(self._lowest, best)
        return ids

    def check(self) -> None:
        if True in (failed := (self._lowest.isnan() | self._lowest.isneginf()).tolist()):
            raise ValueError(NO_CHOICE.format(row=failed.index(True)))


def sampling_weights(
    logits: Tensor, temperature: float, top_k: int | None, top_p: float, min_p: float | None = None
) -> Tensor:
    """The softmax at `temperature`, cut three times: to the `top_k` likeliest tokens, to the fewest that hold `top_p`
    of it, and to those at least `min_p` times as likely as the best. The best always stays.
    """
    logits = logits.float()
    logits = (logits - logits.amax(-1, keepdim=True)) / min(max(temperature, 1e-30), 1e30)  # no overflow, either way
    top_k = min(top_k or logits.shape[-1], logits.shape[-1])
    if top_k == logits.shape[-1] and top_p == 1:
        weights = logits.softmax(-1)
    else:
        best, ids = logits.topk(top_k)
        weights = best.softmax(-1)
        if top_p < 1:
            weights[..., 1:].masked_fill_(weights.cumsum(-1)[..., :-1] >= top_p, 0)
        weights = torch.zeros_like(logits).scatter_(-1, ids, weights)
    return weights.masked_fill(weights < min_p * weights.amax(-1, keepdim=True), 0) if min_p else weights


def discourage_repeats(scores: Tensor, history: Tensor, settings: Settings) -> Tensor:
    """Apply `repetition_penalty` and `no_repeat_ngram_size`. `history`, [B, T], is padded on the left with -1."""
    if (penalty := settings.repetition_penalty) != 1:
        scores = scores.float()
        seen = torch.where(history < 0, history[:, -1:], history)  # padding stands for a token that is there anyway
        old = scores.gather(1, seen)
        scores = scores.scatter(1, seen, torch.where(old < 0, old * penalty, old / penalty))
    if 0 < (size := settings.no_repeat_ngram_size) <= history.shape[1]:
        ngrams, prefix = history.unfold(1, size, 1), history[:, None, history.shape[1] - size + 1 :]
        would_repeat = (ngrams[..., :-1] == prefix).all(-1) & (ngrams[..., 0] >= 0)
        bans = torch.where(would_repeat, -torch.inf, 0.0).to(scores.dtype)
        scores = scores.scatter_add(1, ngrams[..., -1].clamp(min=0), bans)
    return scores
