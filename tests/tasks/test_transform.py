"""From examples to sequences, and from sequences to packed batches."""

import random

import numpy as np
import pytest
import torch

from gpt1.tasks import Example
from gpt1.tasks.predicting.packing import in_runs, pack
from gpt1.tasks.predicting.sequences import Encoded, Specials, encode, fit
from tests.tasks.support import KINDS

SPECIALS = Specials(1000, 1001, 1002)


@pytest.fixture
def spell(tokenizer):
    """An example's sequences in words, with [ $ ] for the special tokens, and whether it was cut."""

    def spell(kind, *texts, choices=(), context=64):
        (one,) = encode(KINDS[kind], [Example(texts, None, choices, source="here")], tokenizer, SPECIALS, context)
        marks = dict(zip(SPECIALS, "[$]", strict=True))
        words = [[marks.get(token) or tokenizer.decode([token]).strip() for token in ids] for ids in one.sequences]
        return [" ".join(sequence) for sequence in words], one.cut

    return spell


def test_the_four_transformations(spell):
    assert spell("classification", "The cat") == (["[ the cat ]"], False)
    assert spell("entailment", "the cat", "sat") == (["[ the cat $ sat ]"], False)
    assert sorted(spell("similarity", "the cat", "dog")[0]) == ["[ dog $ the cat ]", "[ the cat $ dog ]"]
    sequences, _ = spell("choice", "the cat", "sat", choices=("on a mat", "bad"))
    assert sequences == ["[ the cat sat $ on a mat ]", "[ the cat sat $ bad ]"]


def test_the_longest_part_is_cut_and_no_special_token(spell):
    long = "the cat sat on a mat"
    assert spell("classification", long, context=8) == ([f"[ {long} ]"], False)
    assert spell("classification", long, context=7) == (["[ the cat sat on a ]"], True)
    assert spell("entailment", long, "a dog", context=8) == (["[ the cat sat $ a dog ]"], True)
    assert spell("entailment", "a dog", long, context=8) == (["[ a dog $ the cat sat ]"], True)


def test_an_answer_is_never_cut(spell):
    choices = ("the dog ran on a mat", "bad")
    sequences, cut = spell("choice", "the cat sat on", "good", choices=choices, context=12)
    assert (sequences, cut) == (["[ the cat good $ the dog ran on a mat ]", "[ the cat good $ bad ]"], True)
    with pytest.raises(ValueError, match="here: a choice has 6 tokens and is never cut; the context has room for 5"):
        spell("choice", "the", "cat", choices=choices, context=9)


def test_a_swapped_pair_is_cut_alike(spell):
    a, b = "the cat sat on", "a dog ran on"  # of one length, with room for an odd number of tokens
    assert spell("similarity", a, b, context=8) == spell("similarity", b, a, context=8)


def test_cutting_equals_taking_from_the_longest_one_token_at_a_time():
    draw = random.Random(0)
    for _ in range(300):
        lengths, room = [draw.randint(0, 12) for _ in range(draw.randint(1, 4))], draw.randint(1, 30)
        kept = fit([np.arange(length) for length in lengths], room)
        while sum(lengths) > room:
            lengths[lengths.index(max(lengths))] -= 1
        assert sorted(part.tolist() for part in kept) == [list(range(length)) for length in sorted(lengths)]


def test_packing_keeps_each_sequence_whole_with_little_padding():
    draw = np.random.default_rng(0)
    for _ in range(100):
        longest = draw.integers(2, 80)
        examples = [
            Encoded(tuple(draw.integers(1, 99, draw.integers(2, longest + 1)) for _ in range(draw.integers(1, 4))), n)
            for n in range(draw.integers(1, 33))
        ]
        batch = pack(examples)
        ids, documents, next_ids = (batch[name].flatten() for name in ("input_ids", "document_ids", "next_ids"))
        for example, ends in zip(examples, batch["ends"].tolist(), strict=True):
            assert ends[len(example.sequences) :] == [-1] * (len(ends) - len(example.sequences))
            for sequence, end in zip(example.sequences, ends, strict=False):
                own = documents == documents[end]
                assert ids[own].tolist() == sequence.tolist()
                assert next_ids[own].tolist() == [*sequence[1:], -100]
                assert own.nonzero().max() == end
                assert own.view_as(batch["input_ids"]).any(1).sum() == 1
        assert batch["targets"].tolist() == list(range(len(examples)))
        assert (next_ids[documents < 0] == -100).all()
        assert (documents < 0).sum() <= 0.05 * len(documents)
        assert (batch["document_ids"] < 0).sum(1).max() <= longest  # padding has positions too


def test_runs_cover_the_examples_in_order():
    examples = [Encoded((np.zeros(300),), number) for number in range(50)]
    runs = list(in_runs(examples, torch.device("cpu")))
    assert len(runs) > 1
    assert [one.target for run in runs for one in run] == list(range(50))
