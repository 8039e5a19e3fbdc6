"""Fine-tuning, evaluation and prediction, on the paper's 12 tasks or on your own data."""

from gpt1.tasks.catalog import TASKS
from gpt1.tasks.finetuning.reproduction import reproduce
from gpt1.tasks.finetuning.run import finetune
from gpt1.tasks.predicting.exporting import export
from gpt1.tasks.predicting.predictor import Predictor, load
from gpt1.tasks.predicting.scoring import evaluate, zero_shot_probe
from gpt1.tasks.predicting.zero_shot import ZeroShot
from gpt1.tasks.reading.examples import read
from gpt1.tasks.task import Example, Prediction, Task

__all__ = [
    "TASKS",
    "Example",
    "Prediction",
    "Predictor",
    "Task",
    "ZeroShot",
    "evaluate",
    "export",
    "finetune",
    "load",
    "read",
    "reproduce",
    "zero_shot_probe",
]
