import pytest


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """A name that is not a folder is looked up in the hub's local cache, and no further."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
