"""The paper's heuristics, which answer a task with a model that was only pretrained.

threshold   a sentence is acceptable if its mean token log-probability is above a threshold (CoLA)
very        append "very", and compare "positive" with "negative" as the next word (SST-2)
choices     the answer with the highest mean token log-probability after the context (RACE, Story Cloze)
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gpt1.gpt import GPT
from gpt1.tasks.predicting.sequences import Tokens, fit, room_beside, tokenize
from gpt1.tasks.task import Example, Input, Prediction, Task
from gpt1.tokenizer import Tokenizer
from gpt1.training.hardware import autocast, choose_dtype


@dataclass
class ZeroShot:
    """A model that was only pretrained, with its task's heuristic. `load` gives one.

    CoLA's needs a `threshold`, a mean log-probability. The paper gives none, and `evaluate` reports one.
    """

    task: Task
    model: GPT
    tokenizer: Tokenizer
    threshold: float | None = None
    precision: str = "auto"

    def __post_init__(self) -> None:
        if self.threshold is not None and not -np.inf < self.threshold <= 0:
            raise ValueError(f"threshold is {self.threshold}; it is a mean log-probability, so it must be 0 or less")
        if not self.task.zero_shot and not self.task.choices:
            raise ValueError(
                f"{self.task.name} has no zero-shot heuristic (cola, sst2, race and storycloze do); fine-tune first"
            )
        if not self.task.labels:
            raise ValueError("a zero-shot task needs `labels`, the names of its choices")

    def predict(self, examples: Iterable[Input]) -> list[Prediction]:
        """One prediction for each example, text or row of a table. None depends on the others."""
        if self.task.zero_shot == "threshold" and self.threshold is None:
            raise ValueError(
                "zero-shot cola needs --threshold, the mean log-probability above which a sentence is acceptable; "
                "`gpt1 evaluate` on a sample of sentences prints one"
            )
        return self.predict_split(examples)[0]

    def predict_split(self, examples: Iterable[Input]) -> tuple[list[Prediction], float | None]:
        """For scoring: the predictions, and the threshold used, which by default is the median of these examples."""
        examples, threshold = self.task.examples(examples), self.threshold
        tokens = tokenize([*examples, Example((".", "very", "negative", "positive"))], self.tokenizer)
        questions = [self._question(example, tokens) for example in examples]
        device = self.model.lm_head.weight.device
        with autocast(device, choose_dtype(self.precision, device)):
            pairs = ((prompt, ending) for prompt, endings, _ in questions for ending in endings)
            totals = iter(self.model.score(pairs).tolist())
        counts = [list(map(len, endings)) for _, endings, _ in questions]
        sums = [np.fromiter(totals, float, len(count)) for count in counts]
        means = [total / np.maximum(count, 1) for total, count in zip(sums, counts, strict=True)]
        if self.task.zero_shot == "threshold":
            threshold = float(np.median(means)) if threshold is None else threshold
            picks = [int(mean[0] > threshold) for mean in means]
        elif self.task.zero_shot == "very":  # a word may be several tokens, and its probability is their product
            picks = [int(total.argmax()) for total in sums]
        else:
            picks = [int(np.where(count, mean, -np.inf).argmax()) for mean, count in zip(means, counts, strict=True)]
        labels = [self.task.labels[pick] for pick in picks]
        return [Prediction(label, None, cut) for label, (*_, cut) in zip(labels, questions, strict=True)], threshold

    def _question(self, example: Example, tokens: dict[str, Tokens]) -> tuple[Tokens, list[Tokens], bool]:
        """The prompt, the endings that are scored after it, and whether the example was cut to fit."""
        # GPT-1 has no start token, so a full stop stands before a first token that is scored.
        stop, context = tokens["."], self.model.config.n_positions
        parts = [tokens[text] for text in example.texts]
        if self.task.zero_shot == "threshold":
            prompt = [stop]
            kept = endings = fit(parts, context - len(stop))
        elif self.task.zero_shot == "very":
            endings = [tokens["negative"], tokens["positive"]]
            kept = fit(parts, room_beside(endings, example, context - len(tokens["very"])))
            prompt = [*kept, tokens["very"]]
        else:
            endings = [tokens[choice] for choice in example.choices]
            kept = fit(parts, room_beside(endings, example, context))
            prompt = kept if any(map(len, kept)) else [stop]
        return np.concatenate(prompt), endings, sum(map(len, kept)) < sum(map(len, parts))
