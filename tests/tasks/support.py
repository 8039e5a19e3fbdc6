"""A small task of each kind, which a tiny model can learn."""

import json
import random

from gpt1.tasks import Example, Task

FILLER = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat"]
WORDS = [*FILLER, "good", "bad", "very", "positive", "negative"]

KINDS = {
    "classification": Task("classification", "text", labels=("no", "yes")),
    "entailment": Task("entailment", ("a", "b"), labels=("no", "yes")),
    "similarity": Task("similarity", ("a", "b"), labels=("no", "yes")),
    "regression": Task("similarity", ("a", "b"), regression=True),
    "choice": Task("multiple-choice", ("a", "b"), choices="options", labels=("A", "B", "C")),
}


def examples(kind, count, seed=0):
    """The word "good" decides the class, the score or the choice."""
    draw = random.Random(seed)

    def text(*words):
        words = [*words, *draw.choices(FILLER, k=draw.randint(1, 4))]
        return " ".join(draw.sample(words, len(words)))

    made = []
    for number in range(count):
        if kind == "choice":
            size = 2 + number % 2
            right = draw.randrange(size)
            choices = tuple(text("good" if place == right else "bad") for place in range(size))
            made.append(Example((text(), text()), "ABC"[right], choices))
        else:
            texts = (text(), text(("bad", "good")[number % 2]))[kind == "classification" :]
            made.append(Example(texts, ((1000.0, 3000.0) if kind == "regression" else ("no", "yes"))[number % 2]))
    return made


def logged(folder, name):
    return [json.loads(line)[name] for line in (folder / "metrics.jsonl").read_text().splitlines()]
