"""The rows so far, and the window of them that the model sees."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from gpt1.generate.decoders import Decoder, open_decoder
from gpt1.generate.settings import Settings
from gpt1.model import LanguageModel
from gpt1.model.inputs import read_inputs
from gpt1_kernels.support import check_id_dtype, check_ids

MAX_ROWS = 65_536


class Request(NamedTuple):
    """A checked call. Each prompt is there once for each of its samples or beams."""

    model: LanguageModel
    prompts: Tensor  # [rows, T], with no more padding than the longest needs, all of it on the left, and all -1
    is_padded: bool
    new_tokens: int
    settings: Settings


def read_request(model: LanguageModel, ids: Tensor, mask: Tensor | None, settings: Settings) -> Request:
    config = model.config
    mask = read_inputs(ids, None, mask, None, None, None, n_embd=config.n_embd).key_mask
    if ids.ndim != 2 or not ids.numel():
        raise ValueError(f"input_ids has shape {list(ids.shape)}; it must be [B, T], with at least one token")
    check_id_dtype("input_ids", ids)
    lengths = [ids.shape[1]] if mask is None else mask.sum(1).tolist()
    mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
    if 0 in lengths:
        raise ValueError(f"attention_mask hides all of row {lengths.index(0)}; a prompt needs at least one token")
    check_ids("input_ids", ids.masked_fill(~mask, 0), config.vocab_size)

    longest, new_tokens, limit = max(lengths), settings.new_tokens(ids.shape[1]), config.n_positions
    if longest + new_tokens > limit and not settings.sliding_window:
        raise ValueError(
            f"a prompt of {longest} tokens and {new_tokens} new ones make {longest + new_tokens}; "
            f"the model has {limit} positions, and only a sliding window goes past them"
        )
    if (settings.window_stride or 0) > limit:
        raise ValueError(f"window_stride is {settings.window_stride}; the model has {limit} positions")
    copies = max(settings.num_beams, settings.num_return_sequences)
    if copies > 1 and len(ids) * copies > MAX_ROWS:
        raise ValueError(
            f"{copies:,} beams or samples a prompt make {len(ids) * copies:,} rows; the most is {MAX_ROWS:,}"
        )
    order = mask.byte().argsort(dim=1, stable=True)[:, -longest:]
    prompts = ids.long().masked_fill(~mask, -1).gather(1, order)
    return Request(model, prompts.repeat_interleave(copies, 0), min(lengths) < longest, new_tokens, settings)


class Rows:
    """Feeds a decoder. Positions are learned and absolute, so when the window slides, its tokens are read afresh."""

    def __init__(self, request: Request, decoder: Decoder) -> None:
        self.ids, self._is_padded = request.prompts, request.is_padded
        self._decoder, self._limit = decoder, request.model.config.n_positions
        self._stride = request.settings.window_stride or max(self._limit // 4, 1)
        self._filled = 0  # how many tokens of the longest row are in the cache

    def next_logits(self) -> Tensor:
        """Call it once before each `append`."""
        if 0 < self._filled < self._limit:
            self._filled += 1
            return self._decoder.step(self.ids[:, -1])
        fits = self.ids.shape[1] <= self._limit
        window = self.ids if fits else self.ids[:, -(self._limit - self._stride + 1) :]
        self._filled = window.shape[1]
        return self._decoder.prefill(window.clamp(min=0), window >= 0 if self._is_padded else None)

    def append(self, tokens: Tensor) -> None:
        self.ids = torch.column_stack([self.ids, tokens])

    def reorder(self, rows: Tensor) -> None:
        self.ids = self.ids[rows]
        self._decoder.cache.reorder(rows, self._filled)


@contextmanager
def open_rows(request: Request) -> Iterator[Rows]:
    model, prompts, _, new_tokens, settings = request
    capacity = min(prompts.shape[1] + new_tokens, model.config.n_positions)
    options = {"rows": len(prompts), "capacity": capacity, "steps": new_tokens}
    with open_decoder(model, prompts.device, cuda_graph=settings.cuda_graph, **options) as decoder:
        yield Rows(request, decoder)
