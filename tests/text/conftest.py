import pytest

from gpt1 import Tokenizer


@pytest.fixture(scope="session")
def prose():
    from pydoc_data.topics import topics

    return "\n\n".join(topics.values())[:30_000] + "\n\nA calèche, a café."


@pytest.fixture(scope="session")
def tokenizer(prose):
    return Tokenizer.train([prose], 600)
