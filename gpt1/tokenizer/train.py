"""Learn a byte-pair vocabulary in bounded memory, with the same result in every run."""

import json
import string
from collections import Counter
from collections.abc import Iterable, Iterator

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from gpt1.tokenizer import words
from gpt1.tokenizer.readable import UNKNOWN, WORD_END

_ASCII = string.ascii_lowercase + string.digits + string.punctuation
_RESERVED = [UNKNOWN, "\n" + WORD_END]
MIN_VOCAB_SIZE = len(_RESERVED) + 2 * len(_ASCII)  # a character has one token inside a word and one at its end

_MAX_DISTINCT = 400_000  # past this many spellings, the rarer half is forgotten
_MAX_LEARNED = 100_000  # only the commonest words reach the trainer, which needs 1 KB for each
_MAX_WORDS = 20_000_000  # larger counts are scaled down, since the trainer is handed each occurrence
_MAX_LENGTH = 48  # longer runs without a space are counted in parts


def learn(texts: Iterable[str], vocab_size: int) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """At most `vocab_size` tokens, and the merges that make them."""
    if vocab_size < MIN_VOCAB_SIZE:
        raise ValueError(f"vocab_size is {vocab_size}, but the alphabet alone needs {MIN_VOCAB_SIZE} tokens")
    counts = Counter(dict(_count_words(texts).most_common(max(_MAX_LEARNED, 2 * vocab_size))))
    if not counts:
        raise ValueError("there is no text to train a vocabulary on")
    alphabet = _alphabet(counts, extra=(vocab_size - MIN_VOCAB_SIZE) // 4)

    # The trainer breaks ties by id, and would number the word-end characters in the order of a hash table. Listing
    # them as special tokens fixes their ids; only the model is kept, so they do not stay special.
    first = [*_RESERVED, *alphabet, *(character + WORD_END for character in alphabet)]
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=first, end_of_word_suffix=WORD_END, show_progress=False
    )
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    learner.train_from_iterator(_occurrences(counts, set(alphabet)), trainer)
    model = json.loads(learner.to_str())["model"]
    return model["vocab"], [(left, right) for left, right in model["merges"]]


def _count_words(texts: Iterable[str]) -> Counter[str]:
    """The rules never look across a space, so they run once on each distinct spelling, not on the whole text."""
    spellings: Counter[str] = Counter()
    for text in texts:
        found = words.repair(text).split()
        if max(map(len, found), default=0) > _MAX_LENGTH:
            found = [run[start : start + _MAX_LENGTH] for run in found for start in range(0, len(run), _MAX_LENGTH)]
        spellings.update(found)
        if len(spellings) > _MAX_DISTINCT:
            spellings = Counter(dict(spellings.most_common(_MAX_DISTINCT // 2)))

    normalizer, pre_tokenizer = words.normalizer(), words.pre_tokenizer()
    counts: Counter[str] = Counter()
    for spelling, count in spellings.items():
        for word, _ in pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(spelling)):
            counts[word] += count
    return counts


def _alphabet(counts: Counter[str], extra: int) -> list[str]:
    """ASCII, so that no English prompt is unknown, then the commonest other characters."""
    others: Counter[str] = Counter()
    for word, count in counts.items():
        for character in word:
            if character not in _ASCII:
                others[character] += count
    return [*_ASCII, *(character for character, _ in others.most_common(extra))]


def _occurrences(counts: Counter[str], alphabet: set[str]) -> Iterator[str]:
    """Empties `counts`, so that its memory is free before the merges are learned."""
    scale = min(1.0, _MAX_WORDS / counts.total())
    while counts:
        word, count = counts.popitem()
        if alphabet.issuperset(word):
            repeats = round(count * scale)
            for done in range(0, repeats, 1000):
                yield f"{word} " * min(1000, repeats - done)
