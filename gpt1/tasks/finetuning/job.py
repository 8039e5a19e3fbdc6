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
from gpt1.tasks.predicting.scoring import score
from gpt1.tasks.predicting.sequences import Encoded
from gpt1.tasks.task import Example, Prediction
from gpt1.training.job import Job
from gpt1.training.plot import plot_log
from gpt1.training.run import Run
from gpt1.training.world import World

PLOT = "loss.png"
_LEAST_PROBABILITY = 1e-45  # below it, fp32 gives 0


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

    def loss(self, model: TaskModel, batch: dict[str, Tensor], totals: Mapping[str, Any]) -> dict[str, Tensor]:
        return model.losses(batch, totals["examples"], totals["next_tokens"], self.settings.lm_weight)

    def evaluate(self, model: TaskModel, step: int) -> dict[str, float]:
        task, figures = self.predictor.task, {}
        for split, examples in self.dev.items():
            predictions, probabilities = predict_together(self.run.world, self.predictor, examples)
            scores = score(task, split, examples, predictions)[split]
            figures[f"{split}_loss"] = fmean(map(self._task_loss, examples, predictions, probabilities))
            figures |= {f"{split}_{name}": scores[name] for name in (*task.metrics, "majority_score") if name in scores}
        value = fmean(figures[f"{split}_{task.metric}"] for split in self.dev)
        history = self.run.state.setdefault("epochs", [])
        if value >= max(history, default=-math.inf) and self.run.world.is_main:  # a tie goes to more training
            self.predictor.origin["epoch"] = step // self.steps_per_epoch
            self.predictor.save_pretrained(self.run.folder)
        history.append(value)
        return figures

    def saved(self, model: TaskModel) -> None:
        task = self.predictor.task
        panels = {
            "task loss": ["task_loss", *(f"{split}_loss" for split in self.dev)],
            "language-model loss": ["lm_loss"],
            "score": [f"{split}_{name}" for name in (*task.metrics, "majority_score") for split in self.dev],
        }
        plot_log(self.run.folder / PLOT, panels)

    def _task_loss(self, example: Example, prediction: Prediction, probabilities: Mapping[str, float]) -> float:
        """As training counts it."""
        if self.predictor.task.regression:
            return ((float(prediction.label) - float(example.label or 0)) / self.predictor.score_std) ** 2
        return -math.log(max(probabilities[str(example.label)], _LEAST_PROBABILITY))


def predict_together(
    world: World, predictor: Predictor, examples: Sequence[Example]
) -> tuple[list[Prediction], list[dict[str, float]]]:
    """Each process predicts its share, and all get every prediction and its probabilities."""
    shares = world.gather(predictor.predict_with_probabilities(world.share(examples)))
    pairs = [shares[index % world.size][index // world.size] for index in range(len(examples))]
    return [prediction for prediction, _ in pairs], [probabilities for _, probabilities in pairs]
