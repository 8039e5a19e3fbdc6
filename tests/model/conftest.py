import sys

import pytest

from gpt1.model import fusion


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """A name that is not a folder is looked up in the hub's local cache, and no further."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def notices(monkeypatch, caplog):
    """A function that gives the notices so far. Those that earlier tests gave are forgotten.

    It leaves out the one that every model gives on a T4.
    """
    monkeypatch.setattr("gpt1_kernels.runtime.backend._noticed", set())
    on_a_t4 = "only from compute capability 8.0"
    return lambda: [each.message for each in caplog.records if each.name == "gpt1" and on_a_t4 not in each.message]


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
