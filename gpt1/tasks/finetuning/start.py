"""Where fine-tuning starts: a language model, given the three special tokens and a head."""

import dataclasses
import logging
from typing import Any

import numpy as np
import torch

from gpt1.gpt import GPT
from gpt1.io.columns import plain
from gpt1.messages import name_some
from gpt1.tasks.finetuning.settings import Settings
from gpt1.tasks.predicting.predictor import Predictor, load_head, read_description, read_fingerprints, with_head
from gpt1.tasks.predicting.sequences import Specials
from gpt1.tasks.reading.labels import label_key
from gpt1.tasks.reading.splits import Splits
from gpt1.tasks.task import Task
from gpt1.tokenizer import Tokenizer
from gpt1.training.hardware import check_model_fits
from gpt1.training.presets import Preset
from gpt1.training.recipe import check_range

log = logging.getLogger(__name__)


def untrained(splits: Splits, settings: Settings, source: Preset | str) -> Predictor:
    """From a preset, a folder or a hub name. It is the same in every process, and again when a run is resumed."""
    torch.manual_seed(settings.seed)
    names = () if settings.model_dropout is None else ("embd_pdrop", "attn_pdrop", "resid_pdrop")
    rates = dict.fromkeys(names, settings.model_dropout)
    saved = None  # a model that was fine-tuned before keeps its special tokens, and perhaps its head
    if isinstance(source, Preset):
        if settings.transfer_layers is not None:
            raise ValueError("--transfer-layers needs --model: a preset has no pretrained layers")
        gpt, tokenizer = _from_scratch(source, splits, settings.context, rates)
    else:
        gpt, tokenizer = GPT.from_pretrained(source, **rates), Tokenizer.from_pretrained(source)
        saved = read_description(source)
    if len(tokenizer) > (size := gpt.config.vocab_size):
        raise ValueError(f"{source}: the tokenizer has {len(tokenizer)} tokens, and the model {size}")
    if not saved:
        gpt.resize_token_embeddings(size + 3)
    specials = saved["specials"] if saved else Specials(size, size + 1, size + 2)
    if settings.transfer_layers is not None:
        _keep_first_blocks(gpt, settings.transfer_layers)
    context = settings.context or gpt.config.n_positions
    if context > gpt.config.n_positions:
        raise ValueError(f"context is {context}; the model has {gpt.config.n_positions} positions")
    model = with_head(gpt, splits.task, settings.dropout)
    predictor = Predictor(splits.task, model, tokenizer, specials, context, precision=settings.precision)
    if splits.task.regression:
        scores = np.array([example.label for example in splits.train])
        predictor.score_mean, predictor.score_std = float(scores.mean()), float(scores.std()) or 1.0
    if saved and isinstance(source, str):
        predictor.trained = read_fingerprints(source)
        if obstacle := _why_not_keep(saved["task"], predictor, settings):
            log.warning("%s has a head %s, so a new head is trained", source, obstacle)
        else:
            _keep_head(predictor, source, saved)
    return predictor


def _why_not_keep(old: Task, predictor: Predictor, settings: Settings) -> str | None:
    new = predictor.task
    if settings.transfer_layers not in (None, predictor.model.gpt.config.n_layer):
        return "that reads layers which are not transferred"
    if (old.kind, old.regression) != (new.kind, new.regression):
        return f"for {old.kind}" + (" with scores" if old.regression else "")
    if old.regression:
        return None if plain(old.label) == plain(new.label) else f"for the score {old.label!r}"
    if old.choices or set(map(label_key, old.labels)) == set(map(label_key, new.labels)):
        return None
    return f"for the labels {name_some(old.labels)}"


@torch.no_grad()
def _keep_head(predictor: Predictor, source: str, saved: dict[str, Any]) -> None:
    """The saved head, changed to answer as before under this run's order of labels, or its scale of scores."""
    head, task = predictor.model.head, predictor.task
    load_head(head, source)
    if task.regression:
        head.weight *= saved["score_std"] / predictor.score_std
        head.bias.mul_(saved["score_std"]).add_(saved["score_mean"] - predictor.score_mean).div_(predictor.score_std)
    elif not task.choices:
        keys = list(map(label_key, saved["task"].labels))
        order = [keys.index(label_key(label)) for label in task.labels]
        head.load_state_dict({name: tensor[order] for name, tensor in head.state_dict().items()})


def _keep_first_blocks(gpt: GPT, count: int) -> None:
    """The later blocks start as a new model's do."""
    check_range("transfer_layers", count, 0, gpt.config.n_layer)
    new = GPT(gpt.config)
    for index in range(count, gpt.config.n_layer):
        gpt.transformer.h[index].load_state_dict(new.transformer.h[index].state_dict())


def _from_scratch(preset: Preset, splits: Splits, context: int | None, rates: dict[str, Any]) -> tuple[GPT, Tokenizer]:
    texts = dict.fromkeys(text for example in splits.train for text in (*example.texts, *example.choices))
    tokenizer = Tokenizer.train(texts, preset.config.vocab_size)
    positions = context or preset.config.n_positions
    config = dataclasses.replace(preset.config, vocab_size=len(tokenizer), n_positions=positions, **rates)
    check_model_fits(config, torch.device("cpu"))
    return GPT(config), tokenizer
