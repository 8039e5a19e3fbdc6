"""Each script in examples/ runs on a tiny model, and saves one that has learned."""

import runpy

import pytest
import torch

import gpt1
from tests.model.encoders import save_with_tokenizer, tiny_encoder
from tests.model.support import tiny_gpt, tiny_gpt2


@pytest.mark.parametrize(
    ("script", "needs"), [("plain_loop", []), ("trainer_lora", ["accelerate", "peft"]), ("gpt2", ["transformers"])]
)
@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_an_example(script, needs, tmp_path, monkeypatch, pytestconfig):
    for package in needs:
        pytest.importorskip(package)
    text = pytestconfig.rootpath / "LICENSE"
    tokenizer = gpt1.Tokenizer.train([text.read_text(encoding="utf-8")], 200)
    before = (tiny_gpt2 if script == "gpt2" else tiny_gpt)(vocab_size=len(tokenizer), n_positions=40).eval()
    for each in (before, tokenizer):
        each.save_pretrained(tmp_path / "model")
    options = [f"--model={tmp_path / 'model'}", f"--out={tmp_path / 'out'}", "--steps=3", "--context=16"]
    monkeypatch.setattr("sys.argv", [script, str(text), *options])
    runpy.run_path(str(pytestconfig.rootpath / f"examples/{script}.py"), run_name="__main__")

    after, ids = type(before).from_pretrained(tmp_path / "out"), tokenizer.encode(text.read_text(encoding="utf-8"))
    windows = torch.tensor(ids).unfold(0, 16, 16)
    assert after(windows, labels=windows).loss < before(windows, labels=windows).loss


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_bert_learns_which_pairs_match(tmp_path, monkeypatch, pytestconfig, capsys):
    pytest.importorskip("accelerate")
    save_with_tokenizer(tiny_encoder("BertForSequenceClassification", layers=1), tmp_path / "model")
    (pairs := tmp_path / "pairs.tsv").write_text("label\tone\ttwo\n" + "1\ta cat\tthe cat\n0\ta cat\ta mat sat\n" * 4)
    options = [f"--model={tmp_path / 'model'}", f"--out={tmp_path / 'out'}", "--epochs=12", "--lr=0.01"]
    monkeypatch.setattr("sys.argv", ["bert", str(pairs), str(pairs), *options])
    runpy.run_path(str(pytestconfig.rootpath / "examples/bert.py"), run_name="__main__")
    assert "dev accuracy 100.0%" in capsys.readouterr().out and (tmp_path / "out/model.safetensors").exists()
