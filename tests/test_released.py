"""What the releases stored still opens. Commit 30ae34a wrote the files in `released/` that name no other."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import gpt1
from tests.training.support import metrics, pretrain

FILES = Path(__file__).with_name("released")
IDS = torch.tensor([[1, 2, 3]])


def test_a_pickled_model_and_its_optimizers_state_go_on():
    saved = torch.load(FILES / "pickles.pt", weights_only=False)
    model = saved["model"]
    assert type(model) is gpt1.GPT
    assert_close(model(IDS).logits, saved["output"].logits)
    optimizer = gpt1.AdamW(model, 0.1)
    optimizer.load_state_dict(saved["optimizer"])
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    assert model(IDS, labels=IDS).loss.item() == pytest.approx(1.151802, rel=1e-4)  # the release's own next loss


def test_a_pretraining_run_goes_on_from_its_token_file(tmp_path):
    folder = shutil.copytree(FILES, tmp_path / "old")
    flags = {"vocab_size": 150, "n_embd": 8, "n_head": 1, "context": 8, "batch_size": 2, "steps": 4, "dropout": 0}
    written = (folder / "run/tokens.bin").stat().st_mtime_ns
    assert len(metrics(folder / "run")) == 1
    assert pretrain(folder / "text.txt", out=folder / "run", **flags) == 0
    unbroken = [5.004163, 5.036018, 5.015751, 4.989521]
    assert [line["loss"] for line in metrics(folder / "run")] == pytest.approx(unbroken, rel=1e-5)
    assert (folder / "run/tokens.bin").stat().st_mtime_ns == written


@pytest.mark.parametrize("release", ["30ae34a", "ed14c2c"])
def test_pickled_models_and_outputs_open(release):
    pytest.importorskip("transformers")
    saved = torch.load(FILES / f"models-{release}.pt", weights_only=False)
    assert {"GPT", "OpenAIGPTLMHeadModel", "OpenAIGPTDoubleHeadsModel"} <= saved.keys()
    for name, (model, output) in saved.items():
        assert type(model).__name__ == name and type(model).__module__.startswith("gpt1.")
        assert_close(model(IDS).logits, output.logits)
        assert_close(model(IDS, attention_mask=IDS > 0, output_attentions=True).logits, output.logits)
