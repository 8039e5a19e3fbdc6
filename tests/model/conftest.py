import sys

import pytest
import torch

from gpt1.model import fusion


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """A name that is not a folder is looked up in the hub's local cache, and no further."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def notices(monkeypatch, caplog):
    """A function that gives the notices so far. Those that earlier tests gave are forgotten.

    On a T4, it leaves out the one that every model gives there.
    """
    monkeypatch.setattr("gpt1_kernels.runtime.backend._noticed", set())
    on_a_t4 = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)

    def so_far():
        messages = [record.message for record in caplog.records if record.name == "gpt1"]
        return [each for each in messages if not (on_a_t4 and "only from compute capability 8.0" in each)]

    return so_far


@pytest.fixture
def stacks(monkeypatch):
    """How many blocks each call of `transformer_blocks` has run."""
    sizes, run = [], fusion.transformer_blocks
    monkeypatch.setattr(fusion, "transformer_blocks", lambda *a, **k: sizes.append(len(a[1])) or run(*a, **k))
    return sizes


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """Accelerate keeps its settings for the whole process."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
