"""The settings that decide a fine-tuning run's result."""

import math
from dataclasses import dataclass
from typing import Any

from gpt1.model import Config
from gpt1.training.presets import Preset, preset, suited_to
from gpt1.training.recipe import MAX_STEPS, Recipe, check_range
from gpt1_kernels.support import check_choice

_MAX_LM_WEIGHT = 1000


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's. `defaults_for` gives those that differ for a small or an untrained model."""

    epochs: int = 3
    batch_size: int = 32
    lr: float = 6.25e-5
    warmup: float = 0.002  # the share of the updates
    lm_weight: float = 0.5
    dropout: float = 0.1  # before the head
    weight_decay: float = 0.01
    clip: float = 1.0
    context: int | None = None  # tokens in a sequence; None for all the model's positions
    limit: int | None = None  # train on a random sample of this many examples
    precision: str = "auto"
    seed: int = 0
    model_dropout: float | None = None  # on embeddings, attention and residuals; None for the model's own rates
    lm_mean: str = "sequence"  # or "token": what the next-token loss is a mean over
    transfer_layers: int | None = None  # keep the embeddings and this many blocks, and draw the rest anew; None for all

    def __post_init__(self) -> None:
        for name, low in {"batch_size": 1, "context": 5, "limit": 1, "transfer_layers": 0}.items():
            check_range(name, getattr(self, name), low)
        check_range("epochs", self.epochs, 1, MAX_STEPS)
        check_range("lm_weight", self.lm_weight, 0, _MAX_LM_WEIGHT)
        for name in ("warmup", "dropout", "model_dropout"):
            check_range(name, getattr(self, name), 0, 1)
        check_choice("lm_mean", self.lm_mean, ("sequence", "token"))
        self.recipe(1)  # checks the rest, before any data is read

    def recipe(self, examples: int) -> Recipe:
        steps = self.epochs * math.ceil(examples / self.batch_size)
        shared = {name: getattr(self, name) for name in ("weight_decay", "clip", "precision", "seed")}
        return Recipe(steps, self.lr, math.ceil(steps * self.warmup), "linear", **shared)


def defaults_for(start: Preset | Config) -> dict[str, Any]:
    """The settings that suit a preset from scratch, or a pretrained model of this width."""
    if isinstance(start, Config):
        return {"lr": preset(suited_to(start)).finetune_lr}
    return {
        "lr": start.lr / 4,  # as the paper's 6.25e-5 is a quarter of its 2.5e-4
        "warmup": 0.1,  # untrained post-norm blocks need a longer one
        "lm_weight": 0.0,  # with no language learnt yet, that term's gradient drowns the task's
    }
