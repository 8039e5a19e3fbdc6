"""`score`, against the log-softmax of the plain forward pass."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gpt1
import gpt1_kernels
from gpt1.generate import scoring
from tests.model.support import VOCAB, tiny_gpt, tokens


@torch.no_grad()
def by_logits(model, context, continuation):
    ids = torch.tensor(context + continuation, device=model.lm_head.weight.device)
    each = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return each[len(context) - 1 :].sum().cpu()


def random_pairs(count):
    draw = random.Random(0)
    return [(tokens(draw.randint(1, 16)).tolist(), tokens(draw.randint(0, 8)).tolist()) for _ in range(count)]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("batch_tokens", [2048, 50, 1])
def test_equals_the_log_softmax_in_any_batches(batch_tokens, fused, monkeypatch):
    monkeypatch.setattr(scoring, "_BATCH_TOKENS", batch_tokens)
    model, pairs = tiny_gpt(fused, resid_pdrop=0.5), [*random_pairs(20), ([1] * 23, [2]), ([1], [])]
    found = model.score(iter(pairs))
    assert model.training and not found.requires_grad
    assert_close(found, torch.stack([by_logits(model.eval(), *pair) for pair in pairs]))


def test_on_the_kernels(kernels, device):
    model, pairs = tiny_gpt(n_layer=1).to(device).eval(), random_pairs(3)
    found = model.score(pairs)
    model.transformer.fused = False
    assert_close(found, torch.stack([by_logits(model, *pair) for pair in pairs]))


def test_only_the_continuations_reach_the_head():
    with mock.patch.object(gpt1_kernels, "linear_cross_entropy", wraps=gpt1_kernels.linear_cross_entropy) as loss:
        tiny_gpt().score([([1] * 20, [2, 3]), ([4] * 9, [5])])
    assert [len(call.args[0]) for call in loss.call_args_list] == [3]


def test_texts_tensors_and_arrays():
    tokenizer = gpt1.Tokenizer.train(["the cat sat on the mat"] * 3, 200)
    model = tiny_gpt(vocab_size=len(tokenizer))
    context, continuation = tokenizer.encode("the cat"), tokenizer.encode("sat on")
    pairs = [("The cat", "sat on"), (torch.tensor(context), np.array(continuation, np.int32)), [context, "sat on"]]
    assert_close(model.score(pairs, tokenizer=tokenizer), by_logits(model, context, continuation).expand(3))
    assert model.score([]).shape == (0,)


@pytest.mark.parametrize(
    ("pair", "error", "message"),
    [
        (([], [1]), ValueError, "the context of pair 1 is empty"),
        (([1] * 20, [1] * 5), ValueError, "pair 1 has 25 tokens; the model has 24"),
        (([1], [VOCAB]), ValueError, f"the continuation of pair 1 holds {VOCAB}"),
        (([1], [-100]), ValueError, "the continuation of pair 1 holds -100"),
        (([[1]], [1]), ValueError, r"the context of pair 1 has shape \[1, 1\]"),
        (([1.5], [1]), TypeError, "the context of pair 1 has dtype"),
        (("the", "cat"), TypeError, "is a text; pass `tokenizer`"),
        (([1], None), TypeError, "neither a text nor a sequence of ids"),
        ("ab", TypeError, r"pair 1 is not a \(context, continuation\)"),
    ],
)
def test_a_bad_pair_is_named(pair, error, message):
    with pytest.raises(error, match=message):
        tiny_gpt().score([([1], [2]), pair])
