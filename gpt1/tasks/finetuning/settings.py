"""The settings that decide a fine-tuning run's result."""

import math
from dataclasses import dataclass

from gpt1.training.recipe import MAX_STEPS, Recipe, check_range
from gpt1_kernels.support import check_choice

PAPER_LR, PAPER_WARMUP = 6.25e-5, 0.002
_MAX_LM_WEIGHT = 1000
_SCRATCH_SHARE = 0.25  # of a preset's learning rate, as the paper's 6.25e-5 is of its 2.5e-4
_SCRATCH_WARMUP = 0.1  # untrained post-norm blocks need a longer one


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's."""

    epochs: int = 3
    batch_size: int = 32
    lr: float | None = None  # None for one that suits the model's width: the paper's from 385 up
    warmup: float | None = None  # the share of the updates; None likewise
    lm_weight: float = 0.5
    dropout: float = 0.1  # before the head
    weight_decay: float = 0.01
    clip: float = 1.0
    context: int | None = None  # tokens in a sequence; None for all the model's positions
    limit: int | None = None  # train on a random sample of this many examples
    precision: str = "auto"
    seed: int = 0
    model_dropout: float | None = None  # on embeddings, attention and residuals; None for the model's own rates
    lm_mean: str | None = None  # "sequence" or "token"; None for the first, or for what a resumed run began with
    transfer_layers: int | None = None  # keep the embeddings and this many blocks, and draw the rest anew; None for all

    def __post_init__(self) -> None:
        for name, low in {"batch_size": 1, "context": 5, "limit": 1, "transfer_layers": 0}.items():
            check_range(name, getattr(self, name), low)
        check_range("epochs", self.epochs, 1, MAX_STEPS)
        check_range("lm_weight", self.lm_weight, 0, _MAX_LM_WEIGHT)
        for name in ("warmup", "dropout", "model_dropout"):
            check_range(name, getattr(self, name), 0, 1)
        check_choice("lm_mean", self.lm_mean or "sequence", ("sequence", "token"))
        self.recipe(1, None)  # checks the rest, before any data is read

    def recipe(self, examples: int, preset_lr: float | None, pretrained_lr: float = PAPER_LR) -> Recipe:
        """`preset_lr` is the pretraining one of a preset that starts from scratch, or None for a pretrained model."""
        lr, warmup = pretrained_lr, PAPER_WARMUP
        if preset_lr is not None:
            lr, warmup = preset_lr * _SCRATCH_SHARE, _SCRATCH_WARMUP
        steps = self.epochs * math.ceil(examples / self.batch_size)
        return Recipe(
            steps,
            lr if self.lr is None else self.lr,
            math.ceil(steps * (warmup if self.warmup is None else self.warmup)),
            "linear",
            weight_decay=self.weight_decay,
            clip=self.clip,
            precision=self.precision,
            seed=self.seed,
        )
