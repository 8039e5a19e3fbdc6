"""The paper's four input transformations, from examples to sequences of token ids.

classification    <start> text <extract>
entailment        <start> premise <$> hypothesis <extract>
similarity        <start> a <$> b <extract>, and <start> b <$> a <extract>
multiple-choice   <start> document question <$> answer <extract>, for each answer
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from gpt1.data.tokens import warn_if_unknown
from gpt1.tasks.task import Example, Task
from gpt1.tokenizer import Tokenizer

Tokens = NDArray[np.int32]
FINGERPRINT_BYTES = 8
_TEXTS_AT_ONCE = 10_000
_WARNED: WeakSet[Tokenizer] = WeakSet()  # a run tokenizes its dev set after every epoch


class Specials(NamedTuple):
    """Ids past the tokenizer's own, so that no text can spell one."""

    start: int
    delimiter: int
    extract: int


class Encoded(NamedTuple):
    sequences: tuple[Tokens, ...]
    target: float = 0  # the index of the class or the choice, or the score
    cut: bool = False

    @property
    def size(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def fingerprint(self) -> bytes:
        """The same for examples that the model cannot tell apart. It sees each sequence alone, so in no order."""
        tokens = b"".join(sorted(sequence.tobytes() for sequence in self.sequences))
        return hashlib.blake2b(tokens, digest_size=FINGERPRINT_BYTES).digest()


def encode(
    task: Task, examples: Sequence[Example], tokenizer: Tokenizer, specials: Specials, context: int
) -> list[Encoded]:
    tokens = tokenize(examples, tokenizer)
    start, delimiter, extract = (np.array([token], np.int32) for token in specials)
    places: dict[object, int] = {label: place for place, label in enumerate(task.labels)}
    encoded = []
    for example in examples:
        parts, answers = [tokens[text] for text in example.texts], [tokens[text] for text in example.choices]
        if task.kind == "similarity":  # in a fixed order, so that swapping the pair changes nothing at all
            parts.sort(key=np.ndarray.tobytes)
        kept = fit(parts, room_beside(answers, example, context - (2 if task.kind == "classification" else 3)))
        if task.kind == "classification":
            bodies = [kept]
        elif task.kind == "multiple-choice":
            bodies = [[*kept, delimiter, answer] for answer in answers]
        else:
            orders = (kept, kept[::-1]) if task.kind == "similarity" else (kept,)
            bodies = [[first, delimiter, second] for first, second in orders]
        sequences = tuple(np.concatenate([start, *body, extract]) for body in bodies)
        target = float(example.label or 0) if task.regression else places.get(example.label, 0)
        encoded.append(Encoded(sequences, target, cut=sum(map(len, kept)) < sum(map(len, parts))))
    return encoded


def tokenize(examples: Sequence[Example], tokenizer: Tokenizer) -> dict[str, Tokens]:
    """Each distinct text once: an article serves several questions, and a premise several hypotheses."""
    texts = list(dict.fromkeys(text for example in examples for text in (*example.texts, *example.choices)))
    tokens: dict[str, Tokens] = {}
    for begin in range(0, len(texts), _TEXTS_AT_ONCE):
        some = texts[begin : begin + _TEXTS_AT_ONCE]
        tokens.update(zip(some, (np.array(ids, np.int32) for ids in tokenizer.encode_batch(some)), strict=True))
    if tokens and tokenizer.unknown_id is not None and tokenizer not in _WARNED:
        ids = np.concatenate(list(tokens.values()))
        if warn_if_unknown(int((ids == tokenizer.unknown_id).sum()), len(ids)):
            _WARNED.add(tokenizer)
    return tokens


def room_beside(answers: Sequence[Tokens], example: Example, room: int) -> int:
    """What the longest answer leaves, so that all the answers follow the same context."""
    longest = max(map(len, answers), default=0)
    if longest >= room:
        raise ValueError(
            f"{example.source}: a choice has {longest} tokens and is never cut; the context has room for {room - 1}"
        )
    return room - longest


def fit(parts: Sequence[Tokens], room: int) -> list[Tokens]:
    """What is left when the longest part loses its last token, again and again, until they fit in `room`."""
    kept = list(parts)
    for done, index in enumerate(sorted(range(len(parts)), key=lambda index: len(parts[index]))):
        kept[index] = parts[index][: room // (len(parts) - done)]
        room -= len(kept[index])
    return kept
