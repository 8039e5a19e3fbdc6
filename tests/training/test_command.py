import gzip
import io
import json
import math
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import gpt1
from gpt1.cli.pretrain import python_manual
from gpt1.data import Corpus, token_file
from gpt1.training import pretraining
from gpt1.training.language_modelling import mean_loss
from gpt1.training.monitor import read_metrics
from gpt1.training.plot import plot_log
from gpt1.training.world import World
from tests.training.support import FLAGS, assert_same_run, child_environment, command, metrics, pretrain, pretrain_words

FROM_MODEL = {"vocab_size": None, "n_layer": None, "n_embd": None}


def losses_printed(out):
    return [float(loss) for loss in re.search(r"([\d.]+) before, ([\d.]+) after", out).groups()]


def test_a_run_logs_each_step_and_draws_its_curve(finished):
    lines = metrics(finished)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert all(line[name] > 0 for line in lines for name in ("loss", "lr", "tokens_per_sec"))
    assert lines[-1]["perplexity"] == pytest.approx(math.exp(lines[-1]["held_out_loss"]))
    assert (finished / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.parametrize("umask", [0o002, 0o027], ids=oct)
def test_the_umask_decides_who_reads_a_run(tmp_path, text, umask):
    previous = os.umask(umask)
    try:
        assert pretrain(text, out=tmp_path, steps=2, save_minutes=0) == 0  # a first save, and one over it
    finally:
        os.umask(previous)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("[!.]*")}
    assert modes == dict.fromkeys([*modes, "checkpoint.safetensors", "model.safetensors"], 0o666 & ~umask)


def test_the_folder_loads_here_and_in_transformers(finished):
    transformers = pytest.importorskip("transformers")
    ids = gpt1.Tokenizer.from_pretrained(finished).encode("The queen left a café.")
    assert transformers.AutoTokenizer.from_pretrained(finished)("The queen left a café.").input_ids == ids
    models = gpt1.GPT.from_pretrained(finished), transformers.AutoModelForCausalLM.from_pretrained(finished)
    torch.testing.assert_close(*(model(torch.tensor([ids])).logits for model in models))


def test_with_no_text_it_learns_pythons_manual(tmp_path, capsys):
    assert pretrain(out=tmp_path, steps=30, held_out=0.005) == 0
    out = capsys.readouterr().out
    before, after = losses_printed(out)
    assert after < before - 0.3
    assert "Backend: torch" in out and re.search(r"Sample: the\S* \S+", out)


@pytest.mark.exhaustive
def test_the_demo_learns_more_than_word_frequencies(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert command("pretrain") == 0
    _, after = losses_printed(capsys.readouterr().out)
    ids = token_file(python_manual(), gpt1.Tokenizer.from_pretrained("runs/pretrain"), "runs/pretrain")
    unigram = torch.distributions.Categorical(torch.tensor(ids.tolist()).bincount().double()).entropy()
    assert after < unigram - 1


def test_a_finished_run_only_restores_its_files(tmp_path, text, finished, capsys):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").unlink()
    assert pretrain(text, out=tmp_path) == 0
    assert "already finished" in capsys.readouterr().out
    assert metrics(tmp_path) == metrics(finished)
    assert (tmp_path / "model.safetensors").read_bytes() == (finished / "model.safetensors").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1", "utf-16", "jsonl.gz"])
def test_text_saved_another_way_trains_the_same_model(tmp_path, text, finished, encoding):
    story, path = text.read_text("utf-8"), tmp_path / f"story.{encoding}"
    if encoding == "jsonl.gz":
        path.write_bytes(gzip.compress(json.dumps({"body": story}).encode()))
    else:
        path.write_bytes(story.replace("\n", "\r\n").encode(encoding))
    assert pretrain(path, out=tmp_path / "run", field="body", encoding=encoding if encoding == "latin-1" else None) == 0
    assert_same_run(tmp_path / "run", finished)


@pytest.mark.parametrize("out", [".", "run"])
def test_a_run_inside_its_corpus_does_not_read_itself(tmp_path, text, finished, out):
    shutil.copy(text, tmp_path)
    assert [pretrain(tmp_path, out=tmp_path / out) for _ in range(2)] == [0, 0]
    assert_same_run(tmp_path / out, finished)


def test_model_continues_from_its_weights_and_vocabulary(tmp_path, text, finished, capsys):
    assert pretrain(text, out=tmp_path, model=finished, **FROM_MODEL) == 0
    before, after = losses_printed(capsys.readouterr().out)
    assert after < before == round(metrics(finished)[-1]["held_out_loss"], 3)
    assert (tmp_path / "tokenizer.json").read_bytes() == (finished / "tokenizer.json").read_bytes()


def test_an_existing_vocabulary_is_used(tmp_path, text):
    tokenizer = gpt1.Tokenizer.train("the quick brown fox jumps over a lazy dog at the café.\n", 160)
    tokenizer.save_pretrained(tmp_path / "words")
    assert pretrain(text, out=tmp_path / "run", tokenizer=tmp_path / "words", vocab_size=None) == 0
    assert gpt1.Tokenizer.from_pretrained(tmp_path / "run").fingerprint == tokenizer.fingerprint
    assert gpt1.GPT.from_pretrained(tmp_path / "run").config.vocab_size == len(tokenizer)


def test_the_model_flags_reach_its_config(tmp_path, text):
    flags = {"afn": "relu", "layer_norm_epsilon": 1e-3, "initializer_range": 0.05}
    assert pretrain(text, out=tmp_path, steps=1, **flags) == 0
    config = gpt1.GPT.from_pretrained(tmp_path).config
    assert {name: getattr(config, name) for name in flags} == flags


def test_recomputing_changes_nothing(tmp_path, text, finished):
    assert pretrain(text, out=tmp_path, recompute=True) == 0
    assert_same_run(tmp_path, finished)


@pytest.mark.parametrize("flag", ["recompute", "no_fused"])
def test_a_flag_that_changes_on_a_resume_changes_nothing_or_says_so(flag, tmp_path, text, finished, capsys):
    with mock.patch.object(World, "largest", lambda *_: [signal.SIGTERM, True]):
        assert pretrain(text, out=tmp_path) == 128 + signal.SIGTERM
    assert pretrain(text, out=tmp_path, **{flag: True}) == 0
    assert ("The backend was torch and is now reference" in capsys.readouterr().out) == (flag == "no_fused")
    if flag == "recompute":
        assert_same_run(tmp_path, finished)


def test_the_function_is_the_command_and_gives_each_line_to_its_callback(tmp_path, text, finished):
    lines = []
    model = pretraining.pretrain(text, tmp_path, on_log=lines.append, probe=lambda *_: {}, **FLAGS)
    assert_same_run(tmp_path, finished)
    assert lines == metrics(tmp_path) and "held_out_loss" in lines[-1] and not model.training
    torch.testing.assert_close(model.state_dict(), gpt1.GPT.from_pretrained(tmp_path).state_dict())


@pytest.mark.parametrize("name", ["learning_rate", "n_positions"])
def test_the_function_names_a_keyword_that_it_does_not_know(tmp_path, text, name):
    with pytest.raises(TypeError, match=name):
        pretraining.pretrain(text, tmp_path, **{name: 8})


def test_the_first_weights_suit_the_width_and_a_saved_run_keeps_its_own(tmp_path, text, finished):
    assert gpt1.GPT.from_pretrained(finished).config.initializer_range == 0.14
    assert pretrain(text, out=tmp_path / "paper", preset="gpt1", n_head=2, steps=1) == 0
    with mock.patch.object(World, "largest", lambda *_: [signal.SIGTERM, True]):
        assert pretrain(text, out=tmp_path / "saved", initializer_range=0.02) == 128 + signal.SIGTERM
    assert pretrain(text, out=tmp_path / "saved") == 0
    assert {gpt1.GPT.from_pretrained(tmp_path / run).config.initializer_range for run in ("paper", "saved")} == {0.02}


@pytest.mark.exhaustive
def test_a_short_run_on_novels_gets_past_word_frequencies(tmp_path, data):
    pretraining.pretrain(data / "books", tmp_path, preset="tiny", steps=300, batch_size=8, context=64, device="cpu")
    assert metrics(tmp_path)[-1]["perplexity"] < 400  # word frequencies alone give about 670


def test_the_version_is_printed(capsys):
    assert command("--version") == 0 and capsys.readouterr().out == f"gpt1 {gpt1.__version__}\n"


def test_epochs_set_the_length_and_nothing_need_be_held_out(tmp_path, text, capsys):
    assert pretrain(text, out=tmp_path, steps=None, epochs=0.5, held_out=0) == 0
    tokens = int(re.search(r"Text: ([\d,]+)", capsys.readouterr().out)[1].replace(",", ""))
    assert len(metrics(tmp_path)) == pytest.approx(0.5 * tokens / (4 * 16), abs=1)
    assert "held_out_loss" not in metrics(tmp_path)[-1]


def test_only_a_long_run_checks_the_kernels_and_a_mismatch_stops_it(tmp_path, text, monkeypatch):
    def mismatch(device, dtype):
        raise ValueError(f"wrong on {device} in {dtype}")

    monkeypatch.setattr("gpt1.training.pretraining.quick_check", mismatch)
    assert pretrain(text, out=tmp_path, steps=1000, precision="bf16") == "error: wrong on cpu in torch.bfloat16"
    assert not (tmp_path / "metrics.jsonl").exists()
    assert pretrain(text, out=tmp_path) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"steps": 7}, "steps is 7, but was 6"),
        ({"batch_size": 2, "context": 8}, "batch_size is 2, but was 4; context is 8, but was 16"),
        ({"n_embd": 64}, "n_embd is 64, but was 32"),
        ({"dropout": 0}, "attn_pdrop is 0.0, but was 0.1"),
        ({"no_unwrap": True}, "text is "),
    ],
)
def test_a_conflict_with_the_saved_run_is_named(text, finished, flags, words):
    before = {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}
    assert words in pretrain(text, out=finished, **flags)
    assert {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"epochs": 2}, "--steps or --epochs"),
        ({"lr": "nan"}, "lr is nan"),
        ({"lr": 1e30}, "lr is 1e+30"),
        ({"n_embd": 1_000_000}, "width 1,000,000 and 16 positions needs 178,814 GiB"),
        ({"n_layer": 10**9}, "GiB to train"),
        ({"vocab_size": 4_000_000_000}, "vocab_size is 4000000000"),
        ({"epochs": 1e308, "steps": None}, "epochs is 1e+308"),
        ({"batch_size": 100_000}, "batch_size is 100,000, but the whole corpus is"),
        ({"device": "meta"}, "device is 'meta'"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"micro_batch_size": -1}, "micro_batch_size is -1"),
        ({"context": 1}, "context is 1"),
        ({"context": 100_000}, "too few for one window of 100,000"),
        ({"n_head": 5}, "multiple of n_head, 5"),
        ({"dropout": 2}, "is 2.0"),
        ({"preset": "huge"}, "tiny, small, gpt1"),
        ({"precision": "int8"}, "precision is 'int8'"),
        ({"model": "anything"}, "--model sets its own"),
    ],
)
def test_a_bad_setting_is_one_line_and_leaves_the_folder_usable(tmp_path, text, flags, words):
    error = pretrain(text, out=tmp_path, **flags)
    assert words in error and "\n" not in error
    assert not (tmp_path / "metrics.jsonl").exists()
    assert pretrain(text, out=tmp_path, steps=1) == 0


@pytest.mark.parametrize("demo_first", [True, False])
def test_the_demo_and_a_run_on_text_have_their_own_default_folders(tmp_path, text, monkeypatch, demo_first):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys.modules["gpt1.cli.pretrain"], "python_manual", lambda: Corpus.from_text("A short manual. " * 99)
    )
    sources = [(), (text,)] if demo_first else [(text,), ()]
    assert [pretrain(*source, steps=1) for source in sources * 2] == [0] * 4
    assert sorted(os.listdir("runs")) == ["pretrain", "pretrain-text" if demo_first else "pretrain-demo"]


def test_the_flags_for_gpus_reach_the_loop(tmp_path, text, monkeypatch):
    monkeypatch.setattr("gpt1.training.pretraining.train", lambda *arguments: sys.exit(arguments[-1]))
    usual, asked = pretrain(text, out=tmp_path), pretrain(text, out=tmp_path, ddp_graph=True, bf16_allreduce=True)
    assert (usual.ddp_graph, usual.bf16_allreduce, asked.ddp_graph, asked.bf16_allreduce) == (False, False, True, True)


def test_a_torn_line_in_the_log_is_dropped(tmp_path, text, finished, monkeypatch):
    monkeypatch.setattr("gpt1.training.language_modelling.plot_log", plot_log)
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(log.read_bytes().replace(b'{"step": 2, "lo', b"\0\0")[:-30])
    assert pretrain(text, out=tmp_path) == 0
    assert [figures["step"] for figures, _ in read_metrics(log)] == [1, 3, 4, 5]


@pytest.mark.parametrize(
    ("limit", "steps", "name"),
    [(1000, 1, ".vocabulary"), (20_000, 400, "metrics.jsonl"), (20_000, 1, "checkpoint.safetensors")],
)
def test_a_write_past_a_size_limit_names_its_file(tmp_path, text, monkeypatch, limit, steps, name):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # an import would leave a cut .pyc behind
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # pytest's own capture is a file too
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
        try:
            error = pretrain(text, out=tmp_path, steps=steps, batch_size=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert str(tmp_path / name) in error and "File too large" in error


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"Too short.", "too few for one window"),
        (bytes(range(256)) * 9, "not plain text"),
        (b"", "no text"),
        (None, "no such"),
    ],
    ids=["short", "binary", "empty", "missing"],
)
def test_bad_text_is_one_line(tmp_path, content, words):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    error = pretrain(tmp_path / "bad.txt", out=tmp_path / "run")
    assert words in error and "\n" not in error
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_an_unwritable_folder_ends_the_real_command_with_one_line(text):
    words = [sys.executable, "-m", "gpt1", *pretrain_words(text, out=text / "run")]  # not even root can write there
    done = subprocess.run(words, env=child_environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith(f"error: cannot write to the folder {text / 'run'}")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "loss.png", "metrics.jsonl", "tokens.bin"])
def test_somebody_elses_file_is_not_overwritten(tmp_path, text, name):
    (tmp_path / name).write_text('{"mine": 1}\n')
    assert f"already holds {name}" in pretrain(text, out=tmp_path)
    assert (tmp_path / name).read_text() == '{"mine": 1}\n'


@pytest.mark.parametrize(("context", "batch_size"), [(16, 64), (7, 5)])
def test_perplexity_predicts_each_token_once(tmp_path, text, finished, capsys, context, batch_size):
    path = tmp_path / "page.txt"
    path.write_text(text.read_text("utf-8")[:600], "utf-8")
    ids = torch.tensor(token_file(Corpus(path), gpt1.Tokenizer.from_pretrained(finished), tmp_path).tolist())
    model = gpt1.GPT.from_pretrained(finished, fused=False)
    logits = torch.cat([model(part[None]).logits[0] for part in ids[:-1].split(context - 1)])
    loss = F.cross_entropy(logits, ids[1:]).item()

    assert command("perplexity", finished, path, "--context", context, "--batch-size", batch_size, "--device=cpu") == 0
    printed = re.fullmatch(r"perplexity (\S+) \(loss (\S+) over (\d+) tokens\)\n", capsys.readouterr().out)
    assert float(printed[1]) == pytest.approx(math.exp(loss), abs=0.01)
    assert (float(printed[2]), int(printed[3])) == (pytest.approx(loss, abs=1e-4), len(ids) - 1)


def test_perplexity_names_a_context_past_the_models(text, finished):
    assert "context is 17; it must be from 2 to 16" in command("perplexity", finished, text, "--context", 17)


@pytest.mark.exhaustive
def test_the_released_weights_have_transformers_perplexity(data, tmp_path, monkeypatch):
    transformers, name = pytest.importorskip("transformers"), "openai-community/openai-gpt"
    monkeypatch.undo()  # this one may use the hub
    try:
        model, tokenizer = gpt1.GPT.from_pretrained(name), gpt1.Tokenizer.from_pretrained(name)
    except FileNotFoundError as error:
        pytest.skip(str(error))
    ids = token_file(Corpus(data / "books/1342-0.txt"), tokenizer, tmp_path)[: 8 * 511 + 1]
    ours = mean_loss(model, ids, [range(len(ids))], 512, 1, World(torch.device("cpu")))
    baseline = transformers.OpenAIGPTLMHeadModel.from_pretrained(name).eval()
    with torch.no_grad():
        windows = torch.tensor(ids.tolist()).unfold(0, 512, 511)
        theirs = sum(baseline(row, labels=row).loss.item() for row in windows.split(1)) / len(windows)
    print(f"perplexity {math.exp(ours):.5f}, and {math.exp(theirs):.5f} in transformers")
    assert ours == pytest.approx(theirs, rel=1e-6)
