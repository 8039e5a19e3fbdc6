"""Made-up examples with the lengths of two of the paper's tasks, for the fine-tuning benchmark and its counts."""

from typing import NamedTuple

import numpy as np

from gpt1 import GPT, Config
from gpt1.model.heads import TaskModel
from gpt1.tasks.predicting.sequences import Encoded

BATCH_SIZE = 32
LM_WEIGHT = 0.5


class Lengths(NamedTuple):
    """A log-normal distribution of a sequence's tokens."""

    name: str
    median: float
    sigma: float
    choices: int  # sequences an example; 1 is classification


TASKS = {"sst2": Lengths("SST-2", 10.5, 0.6, choices=1), "race": Lengths("RACE", 350, 0.35, choices=4)}


def task_examples(task: Lengths, config: Config, count: int) -> list[Encoded]:
    draw = np.random.default_rng(0)
    lengths = draw.lognormal(np.log(task.median), task.sigma, count).clip(3, config.n_positions).round().astype(int)
    return [
        Encoded(tuple(draw.zipf(1.2, (task.choices, length)) % config.vocab_size), target=draw.integers(2))
        for length in lengths
    ]


def task_model(task: Lengths, config: Config) -> TaskModel:
    return TaskModel(GPT(config), classes=2, choices=task.choices > 1)
