"""Commit ed14c2c stored `released_run/` after one step, on a text whose encoding it guessed and chardet doubts."""

import shutil
from pathlib import Path

import pytest

from gpt1.data import Corpus
from tests.training.support import metrics, pretrain

FLAGS = {"vocab_size": 150, "n_embd": 8, "n_head": 1, "context": 8, "batch_size": 2, "steps": 4, "dropout": 0}
UNBROKEN = [5.005123, 4.963871, 4.936030, 4.919760]  # that commit's own losses


@pytest.mark.parametrize("encoding", [None, "cp1252"], ids=["as it was stored", "without its token file"])
def test_a_run_on_a_guessed_encoding_goes_on(tmp_path, encoding):
    run, text = shutil.copytree(Path(__file__).with_name("released_run"), tmp_path / "run"), tmp_path / "story.txt"
    text.write_bytes(("Zoë’s café — «très» naïve. " * 12).encode("cp1252"))
    with pytest.raises(ValueError, match="--encoding"):
        list(Corpus(text).texts())
    if encoding:
        (run / "tokens.bin").unlink()
    assert pretrain(text, out=run, encoding=encoding, **FLAGS) == 0
    assert [line["loss"] for line in metrics(run)] == pytest.approx(UNBROKEN, rel=1e-5)
