import random

import pytest

from tests.training.support import pretrain


@pytest.fixture(autouse=True)
def _quiet(monkeypatch):
    """No hub, and no picture: drawing one takes longer than a small run. `finished` draws its own."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("gpt1.training.language_modelling.plot_log", lambda *_: None)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Sentences from a small grammar, which a few steps can begin to learn."""
    draw = random.Random(0).choice
    nouns, verbs = ["cat", "sailor", "queen", "café", "doctor", "river"], ["saw", "followed", "feared", "left"]
    path = tmp_path_factory.mktemp("text") / "story.txt"
    path.write_text("".join(f"The {draw(nouns)} {draw(verbs)} a {draw(nouns)}.\n\n" for _ in range(400)), "utf-8")
    return path


@pytest.fixture(scope="session")
def finished(text, tmp_path_factory):
    """The folder of a whole run with the default flags. Tests only read it."""
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPT1_BACKEND", "torch")
        assert pretrain(text, out=folder) == 0
    return folder
