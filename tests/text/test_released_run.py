"""Runs that commit ed14c2c stored, on files that it read otherwise than they are read now.

`released_run/` stopped after one step, on a text whose encoding it guessed and chardet doubts. `released_finetune/`
stopped after two, on `TABLE`, whose Excel and Windows-1252 forms gave it the same examples.
"""

import shutil
from pathlib import Path

import pytest

from gpt1 import tasks
from gpt1.data import Corpus
from tests.tasks.support import logged
from tests.training.support import metrics, pretrain

FLAGS = {"vocab_size": 150, "n_embd": 8, "n_head": 1, "context": 8, "batch_size": 2, "steps": 4, "dropout": 0}
UNBROKEN = [5.005123, 4.963871, 4.936030, 4.919760]  # that commit's own losses
TABLE = [["text", "label"], ["#N/A", "no"], ["=UPPER(A4)", "yes"]]
TABLE += [["the café’s " * n + text, label] for n in range(5) for text, label in [("good", "yes"), ("bad", "no")]]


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


@pytest.mark.parametrize("name", ["data.xlsx", "data.csv"])
def test_a_finetuning_run_on_spreadsheet_errors_and_a_guessed_encoding_goes_on(tmp_path, name):
    run, data = shutil.copytree(Path(__file__).with_name("released_finetune"), tmp_path / "run"), tmp_path / name
    model = Path(__file__).parents[1] / "tasks/released_run/model"
    options = {"model": model, "batch_size": 4, "epochs": 2, "dropout": 0, "device": "cpu"}
    task = tasks.Task("classification", "text")
    if name == "data.xlsx":
        book = pytest.importorskip("openpyxl").Workbook()
        for row in TABLE:
            book.active.append(row)
        book.save(data)
    else:
        data.write_text("\n".join(map(",".join, TABLE)).replace("=UPPER(A4)", ""), "cp1252")
        with pytest.raises(ValueError, match="--encoding"):
            tasks.finetune(task, data, run, **options)
        options["encoding"] = "cp1252"
    tasks.finetune(task, data, run, **options)
    assert logged(run, "loss") == pytest.approx([3.740819, 3.701144, 4.185058, 3.679947, 3.922228, 3.430288], rel=1e-5)
    assert tasks.load(run).task.labels == ("no", "yes")
