"""Fine-tuning as the training loop sees it: shuffled epochs, the two-term loss, and keeping the best epoch."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from gpt1.model.heads import TaskModel
from gpt1.tasks.finetuning.settings import Settings
from gpt1.tasks.predicting.packing import pack
from gpt1.tasks.predicting.predictor import Predictor
from gpt1.tasks.predicting.scoring import Scores, score
from gpt1.tasks.predicting.sequences import Encoded
from gpt1.tasks.task import Example
from gpt1.training.job import Job
from gpt1.training.run import Run
from gpt1.training.world import World


class TaskJob(Job):
    totals_vary = True

    def __init__(
        self, run: Run, predictor: Predictor, train: list[Encoded], dev: dict[str, list[Example]], settings: Settings
    ) -> None:
        self.run, self.predictor, self.train, self.dev, self.settings = run, predictor, train, dev, settings
        self.steps_per_epoch = math.ceil(len(train) / settings.batch_size)
        self._shuffled = -1, np.arange(0)
        # On a GPU the batches are padded whether or not graphs are on, so that both draw the same dropout masks.
        lengths = (len(sequence) for example in train for sequence in example.sequences)
        self._longest = max(lengths) if run.world.device.type == "cuda" else None

    def examples(self, step: int) -> list[Encoded]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        if self._shuffled[0] != epoch:
            self._shuffled = epoch, np.random.default_rng([self.settings.seed, epoch]).permutation(len(self.train))
        size = self.settings.batch_size
        return [self.train[index] for index in self._shuffled[1][batch * size : (batch + 1) * size]]

    def totals(self, examples: Sequence[Encoded]) -> dict[str, int]:
        tokens, sequences = sum(one.size for one in examples), sum(len(one.sequences) for one in examples)
        next_tokens = sequences if self.settings.lm_mean == "sequence" else tokens - sequences
        return {"examples": len(examples), "tokens": tokens, "next_tokens": next_tokens}

    def collate(self, examples: Sequence[Encoded]) -> dict[str, Tensor]:
        return pack(examples, mean_per_sequence=self.settings.lm_mean == "sequence", longest=self._longest)

    def loss(self, model: TaskModel, batch: dict[str, Tensor], totals: Mapping[str, Any]) -> Tensor:
        return model.loss(batch, totals["examples"], totals["next_tokens"], self.settings.lm_weight)

    def evaluate(self, model: TaskModel, step: int) -> dict[str, float]:
        metric = self.predictor.task.metric
        scores = score_together(self.run.world, self.predictor, self.dev)
        value, history = fmean(scores[name][metric] for name in self.dev), self.run.state.setdefault("epochs", [])
        if value >= max(history, default=-math.inf) and self.run.world.is_main:  # a tie goes to more training
            self.predictor.origin["epoch"] = step // self.steps_per_epoch
            self.predictor.save_pretrained(self.run.folder)
        history.append(value)
        return {f"{name}_{metric}": scores[name][metric] for name in self.dev}


def score_together(world: World, predictor: Predictor, splits: dict[str, list[Example]]) -> Scores:
    """Each process predicts its share, and all get the scores."""
    scores: Scores = {}
    for name, examples in splits.items():
        shares = world.gather(predictor.predict(world.share(examples)))
        predictions = [shares[index % world.size][index // world.size] for index in range(len(examples))]
        scores |= score(predictor.task, name, examples, predictions)
    return scores
