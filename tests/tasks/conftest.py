import sys
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch

from gpt1 import GPT, Config, Tokenizer, cli
from gpt1.training.plot import chart
from tests.tasks.support import WORDS


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """A name that is not a folder is looked up in the hub's local cache, and no further."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session")
def tokenizer():
    """Each of WORDS is one token."""
    return Tokenizer.train([" ".join(WORDS)], 300)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory, tokenizer):
    """A folder as pretraining leaves it, with random weights. Only the head will have dropout."""
    folder = tmp_path_factory.mktemp("pretrained")
    sizes = {"vocab_size": len(tokenizer), "n_positions": 160, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, initializer_range=0.1)  # learns sooner
    torch.manual_seed(0)
    GPT(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _no_curves(request, monkeypatch):
    """Drawing takes longer than a tiny run, so only the tests that look at the charts do it."""
    if "drawn" not in request.fixturenames:
        monkeypatch.setattr("gpt1.tasks.finetuning.job.plot_log", lambda path, panels: None)


@pytest.fixture
def drawn(monkeypatch):
    """Each chart's axes, by file name."""
    charts = {}

    @contextmanager
    def watched(path, *labels):
        with chart(path, *labels) as charts[path.name]:
            yield charts[path.name]

    for module in "tasks.finetuning.reproduction", "training.plot":
        monkeypatch.setattr(f"gpt1.{module}.chart", watched)
    return charts


class Ended(NamedTuple):
    status: int | str  # an error's message, where there was one
    out: str
    err: str


@pytest.fixture
def gpt1(monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.delenv("GPT1_DEBUG", raising=False)
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setattr(sys, "argv", ["gpt1", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert status is None or ended.value.code == status
        return Ended(ended.value.code, *capsys.readouterr())

    return run
