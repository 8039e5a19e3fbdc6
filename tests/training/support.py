"""A job on random tokens for the loop's tests, and the command as a function for the others."""

import json
import os
import signal
import sys
from unittest import mock

import torch
from safetensors.torch import load_file

import gpt1
from gpt1.cli import main
from gpt1.training.loop import Job, Options, Recipe, open_run, train

VOCAB, CONTEXT = 50, 16
FLAGS = {"vocab_size": 200, "n_layer": 1, "n_embd": 32, "context": 16, "batch_size": 4, "steps": 6, "device": "cpu"}


def tiny_model(dropout=0.0):
    torch.manual_seed(0)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return gpt1.GPT(gpt1.Config(VOCAB, CONTEXT, n_embd=32, n_layer=1, n_head=2, **rates))


class RandomTokens(Job):
    """An example is a seed. Examples have unequal counts of labels. `stop_after` steps, SIGTERM arrives."""

    def __init__(self, batch_size=4, stop_after=None):
        self.batch_size, self.stop_after = batch_size, stop_after

    def examples(self, step):
        return list(range(step * self.batch_size, (step + 1) * self.batch_size))

    def totals(self, examples):
        targets = int((self.collate(examples)["labels"][:, 1:] != -100).sum())
        return {"tokens": CONTEXT * len(examples), "targets": targets}

    def collate(self, examples):
        ids = torch.stack(
            [torch.randint(VOCAB, (CONTEXT,), generator=torch.Generator().manual_seed(n)) for n in examples]
        )
        lengths = 2 + torch.tensor(examples)[:, None] % 4 * 4
        return {"ids": ids, "labels": ids.masked_fill(torch.arange(CONTEXT) >= lengths, -100)}

    def loss(self, model, batch, totals):
        return model(batch["ids"], labels=batch["labels"], num_items_in_batch=totals["targets"]).loss

    def evaluate(self, model, step):
        if step == self.stop_after:
            signal.raise_signal(signal.SIGTERM)
        return {}


def train_in(run, job=None, dropout=0.0, options=None, **recipe):
    model = tiny_model(dropout)
    recipe = Recipe(**{"steps": 6, "lr": 1e-3, "warmup": 2} | recipe)
    train(run, model, job or RandomTokens(), recipe, options or Options(eval_every=1))
    return model


def fit(folder, job=None, device="cpu", **settings):
    with open_run(folder, device) as run:
        return train_in(run, job, **settings)


def checkpoint(folder):
    return load_file(folder / "checkpoint.safetensors")


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def history(folder):
    """The log without its timings."""
    return [{key: line[key] for key in line.keys() - {"tokens_per_sec", "mfu"}} for line in metrics(folder)]


def assert_same_run(one, other):
    torch.testing.assert_close(checkpoint(one), checkpoint(other), rtol=0, atol=0)
    assert history(one) == history(other)


def pretrain_words(*text, **flags):
    """A small run's arguments. A flag set to None is left out, and one set to True takes no value."""
    given = {"--" + name.replace("_", "-"): value for name, value in (FLAGS | flags).items() if value is not None}
    words = [word for flag, value in given.items() for word in ([flag] if value is True else [flag, value])]
    return [str(word) for word in ["pretrain", *text, *words]]


def command(*words):
    """Run `gpt1` in this process. Returns 0, another exit status, or the error's line."""
    with mock.patch.object(sys, "argv", ["gpt1", *map(str, words)]):
        try:
            main()
        except SystemExit as stop:
            return stop.code or 0
    return 0


def pretrain(*text, **flags):
    return command(*pretrain_words(*text, **flags))


def child_environment():
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {"GPT1_BACKEND": "torch", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
