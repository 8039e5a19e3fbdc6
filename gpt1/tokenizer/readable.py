"""Tokens back to prose. Spacing is lost in encoding, so it is restored by the rules of English punctuation."""

import re
from collections.abc import Iterable, Iterator

WORD_END = "</w>"
UNKNOWN = "<unk>"

_ENDINGS = {"s", "t", "m", "d", "ll", "re", "ve"}
_NO_SPACE_BEFORE = re.compile(r"[.,;:!?)\]}%»\n]|\.{2,}|-+|/+|n'?t|'(?:s|t|m|d|ll|re|ve)")
_NO_SPACE_AFTER = re.compile(r"[(\[{$£€#«¿¡\n]|-+|/+")
_SPLIT_WORDS = {("can", "not"), ("gon", "na"), ("got", "ta"), ("we", "d"), ("i", "d"), ("y'", "all"), ("c'm", "on")}


def prose(tokens: Iterable[str]) -> Iterator[str]:
    """Each word with the space before it, if it has one, as soon as its last token arrives."""
    open_marks: set[str] = set()
    before_last, last, joined = "", "", True
    for word in _rejoin_apostrophes(_words(tokens)):
        joins_next = bool(_NO_SPACE_AFTER.fullmatch(word))
        if word in open_marks:
            open_marks.remove(word)
            joined = True
        elif word == "'" and last.endswith(("s", "in")) and not joined:  # "the boys' hats", "walkin'"
            joined = True
        elif word in ('"', "'", "_"):
            open_marks.add(word)
            joins_next = True
        elif word == "\n":
            open_marks.clear()  # a speech of several paragraphs opens its quotes in each
        thousands = last == "," and before_last.isdigit() and word.isdigit() and len(word) == 3
        joined = joined or thousands or (last, word) in _SPLIT_WORDS or bool(_NO_SPACE_BEFORE.fullmatch(word))
        yield word if joined else " " + word
        before_last, last, joined = last, word, joins_next


def _words(tokens: Iterable[str]) -> Iterator[str]:
    word = ""
    for token in tokens:
        word += token.removesuffix(WORD_END)
        if token.endswith(WORD_END):
            yield word
            word = ""
    if word:
        yield word


def _rejoin_apostrophes(words: Iterable[str]) -> Iterator[str]:
    """transformers' rules make three words of "it's", so an apostrophe waits for the word after it."""
    held = ""
    for word in words:
        if held and word in _ENDINGS:
            word = held + word
        elif held:
            yield held
        held = word if word == "'" else ""
        if not held:
            yield word
    if held:
        yield held
