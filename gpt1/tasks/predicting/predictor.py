"""A fine-tuned model with all that prediction needs, and the folder that holds it."""

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from gpt1.gpt import GPT
from gpt1.io import atomic, checkpoint
from gpt1.io.hub import ModelFiles
from gpt1.model.heads import TaskModel
from gpt1.tasks.catalog import find_task
from gpt1.tasks.predicting.packing import in_runs, pack
from gpt1.tasks.predicting.sequences import FINGERPRINT_BYTES, Encoded, Specials, encode
from gpt1.tasks.predicting.zero_shot import ZeroShot
from gpt1.tasks.task import Example, Input, Prediction, Task
from gpt1.tokenizer import Tokenizer
from gpt1.training.hardware import autocast, choose_device, choose_dtype
from gpt1.training.recipe import check_precision

FORMAT = 2  # 1 has no `class_names` in its task
TASK_FILE, HEAD_FILE, TRAINED_FILE = "task.json", "head.safetensors", "trained.hashes"


@dataclass
class Predictor:
    """A fine-tuned model, with its task and its tokenizer. `load` gives one."""

    task: Task
    model: TaskModel
    tokenizer: Tokenizer
    specials: Specials
    context: int
    score_mean: float = 0.0  # a regression learns standardized scores, so that any unit suits one learning rate
    score_std: float = 1.0
    origin: dict[str, Any] = field(default_factory=dict)  # the run's settings, the split it trained on, and the epoch
    precision: str = "auto"
    trained: frozenset[bytes] = field(default=frozenset(), repr=False)  # the training examples' fingerprints, if known

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        encoded = encode(self.task, examples, self.tokenizer, self.specials, self.context)
        return [one._replace(target=(one.target - self.score_mean) / self.score_std) for one in encoded]

    def predict(self, examples: Iterable[Input]) -> list[Prediction]:
        """One prediction for each example, text, pair of texts or row of a table, in their order."""
        return [prediction for prediction, _ in self.predict_with_probabilities(examples)]

    @torch.no_grad()
    def predict_with_probabilities(self, examples: Iterable[Input]) -> list[tuple[Prediction, dict[str, float]]]:
        """Each prediction beside the probability of every class or choice, by name. A regression has none."""
        device = self.model.eval().head.weight.device
        encoded = self.encode(self.task.examples(examples))
        with autocast(device, choose_dtype(self.precision, device)):
            batches = ({name: x.to(device) for name, x in pack(run).items()} for run in in_runs(encoded, device))
            outputs = [self.model(batch) for batch in batches]
        rows = (row for output in outputs for row in (output if self.task.regression else output.softmax(-1)).tolist())
        labels = self.task.labels  # a batch has as many columns as its longest question has choices
        return [
            (self._prediction(row, one.cut), dict.fromkeys(labels, 0.0) | dict(zip(labels, row, strict=False)))
            for row, one in zip(rows, encoded, strict=True)
        ]

    def was_trained_on(self, examples: Sequence[Example]) -> list[bool] | None:
        """For each example, whether training had one with the same tokens. None where the folder has no record."""
        return [one.fingerprint in self.trained for one in self.encode(examples)] if self.trained else None

    def _prediction(self, row: list[float], cut: bool) -> Prediction:
        if not self.task.regression:
            return Prediction(self.task.labels[row.index(max(row))], max(row), cut)
        score = row[0] * self.score_std + self.score_mean
        low, high = self.task.bounds or (score, score)
        return Prediction(float(min(max(score, low), high)), None, cut)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """The folder also loads as a plain language model."""
        fields = {name: getattr(self, name) for name in ("specials", "context", "score_mean", "score_std", "origin")}
        description = {"format": FORMAT, "task": dataclasses.asdict(self.task), **fields}
        with atomic.write_folder(folder) as staged:
            checkpoint.save(staged, self.model.gpt.config, self.model.gpt.state_dict())
            self.tokenizer.save_pretrained(staged)
            (staged / HEAD_FILE).write_bytes(safetensors.torch.save(self.model.head.state_dict()))
            (staged / TASK_FILE).write_text(json.dumps(description, indent=2) + "\n")
            (staged / TRAINED_FILE).write_bytes(b"".join(sorted(self.trained)))

    @classmethod
    def from_pretrained(
        cls, folder_or_hub_name: str | os.PathLike[str], *, device: str | torch.device = "cpu"
    ) -> "Predictor":
        """Read what `save_pretrained` or `finetune` wrote."""
        if (fields := read_description(folder_or_hub_name)) is None:
            ModelFiles(folder_or_hub_name).require("config.json")  # a mistyped name gets its own message
            raise ValueError(f"{folder_or_hub_name} has no {TASK_FILE}, so it has not been fine-tuned")
        model = with_head(GPT.from_pretrained(folder_or_hub_name), fields["task"])
        load_head(model.head, folder_or_hub_name)
        tokenizer, trained = Tokenizer.from_pretrained(folder_or_hub_name), read_fingerprints(folder_or_hub_name)
        return cls(model=model.to(device).eval(), tokenizer=tokenizer, trained=trained, **fields)


def with_head(gpt: GPT, task: Task, dropout: float = 0.1) -> TaskModel:
    return TaskModel(gpt, 1 if task.regression else len(task.labels), choices=bool(task.choices), dropout=dropout)


def load_head(head: torch.nn.Linear, folder_or_hub_name: str | os.PathLike[str]) -> None:
    path = ModelFiles(folder_or_hub_name).require(HEAD_FILE)
    try:
        head.load_state_dict(safetensors.torch.load(path.read_bytes()))
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or is another task's: {error}") from error


def read_fingerprints(folder_or_hub_name: str | os.PathLike[str]) -> frozenset[bytes]:
    """Those of the examples that a saved `Predictor` was trained on. A folder need not have them."""
    hashes = path.read_bytes() if (path := ModelFiles(folder_or_hub_name).find(TRAINED_FILE)) else b""
    return frozenset(hashes[at : at + FINGERPRINT_BYTES] for at in range(0, len(hashes), FINGERPRINT_BYTES))


def read_description(folder_or_hub_name: str | os.PathLike[str]) -> dict[str, Any] | None:
    """A saved `Predictor`'s plain fields, or None where the model has not been fine-tuned."""
    if (path := ModelFiles(folder_or_hub_name).find(TASK_FILE)) is None:
        return None
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) <= FORMAT:
            return fields | {"task": Task(**fields["task"]), "specials": Specials(*fields["specials"])}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    raise ValueError(f"{path} has format {version}; this release reads up to {FORMAT}: upgrade gpt1")


def load(
    model: str | os.PathLike[str],
    task: Task | str | None = None,
    *,
    threshold: float | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Predictor | ZeroShot:
    """A fine-tuned folder's own predictor, or for a model that was only pretrained, `task`'s zero-shot heuristic."""
    check_precision(precision)
    task, saved = None if task is None else find_task(task), read_description(model)
    if threshold is not None and (saved or not task or task.zero_shot != "threshold"):
        raise ValueError("a threshold is only for zero-shot cola")
    if saved:
        if task and task.name != saved["task"].name:
            raise ValueError(f"{model} was fine-tuned for {saved['task'].name}, not for {task.name}")
        return dataclasses.replace(Predictor.from_pretrained(model, device=choose_device(device)), precision=precision)
    if not task:
        ModelFiles(model).require("config.json")  # a mistyped name gets its own message
        raise ValueError(f"{model} has not been fine-tuned; to try it zero-shot, name a task with --task")
    gpt = GPT.from_pretrained(model).to(choose_device(device))
    return ZeroShot(task, gpt, Tokenizer.from_pretrained(model), threshold, precision)
