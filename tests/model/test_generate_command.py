import sys

import pytest
import torch

import gpt1
from gpt1 import cli
from tests.model.support import tiny_gpt

TEXT = "The cat sat on the mat. The dog lay by the door, and the cat ran off."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), gpt1.Tokenizer.train([TEXT] * 3, 200)
    torch.manual_seed(0)
    tokenizer.save_pretrained(folder)
    tiny_gpt(vocab_size=len(tokenizer)).save_pretrained(folder)
    return folder


@pytest.fixture
def run(monkeypatch, capsys):
    """The command's exit status, or its error, and what it printed."""

    def run(*arguments):
        monkeypatch.delenv("GPT1_DEBUG", raising=False)
        monkeypatch.setattr(sys, "argv", ["gpt1", "generate", "--device", "cpu", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("--greedy", {"max_new_tokens": 22}),  # all the room that the model has
        ("--seed 3 --max-new-tokens 9", {"do_sample": True, "seed": 3, "max_new_tokens": 9, "top_k": 50}),
        (
            "--seed 3 --temperature 2 --top-k 9 --top-p 0.8",
            {"do_sample": True, "seed": 3, "max_new_tokens": 22, "temperature": 2, "top_k": 9, "top_p": 0.8},
        ),
    ],
)
def test_prints_what_the_library_generates(options, settings, folder, run):
    tokenizer = gpt1.Tokenizer.from_pretrained(folder)
    ids = gpt1.GPT.from_pretrained(folder).generate(torch.tensor([tokenizer.encode("The cat")]), **settings)
    assert run(folder, "The cat", *options.split()) == (0, tokenizer.decode(ids[0]) + "\n")


def test_the_device_may_be_auto_as_in_the_other_commands(folder, run):
    status, text = run(folder, "The cat", "--greedy", "--device", "auto")
    assert status == 0 and text.startswith("the cat")


def test_text_is_printed_before_generation_ends(folder, run, monkeypatch, capsys):
    word, printed = gpt1.Tokenizer.from_pretrained(folder).encode("dog"), []

    def stream(*_, **__):
        for _ in range(4):
            yield torch.tensor(word)
            printed.append(capsys.readouterr().out)

    monkeypatch.setattr(gpt1.GPT, "stream", stream)
    run(folder, "the cat")
    assert all(printed) and "".join(printed).startswith("the cat dog dog")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "the prompt is empty"),
        (["the cat " * 12], "a prompt of 24 tokens and 1 new ones make 25; the model has 24 positions"),
        (["the", "--max-new-tokens", 24], "the model has 24 positions"),
        (["the", "--top-p", 2], "top_p is 2.0"),
        (["the", "--device", "gpu"], "device 'gpu' cannot be used"),
    ],
)
def test_bad_input_is_one_line(arguments, message, folder, run):
    error, printed = run(folder, *arguments)
    assert error.startswith("error: ") and message in error and "\n" not in error and not printed


def test_the_tokenizer_may_be_elsewhere_but_must_fit(folder, run, tmp_path):
    assert "no such folder" in run(tmp_path / "typo", "the")[0]
    gpt1.GPT.from_pretrained(folder).save_pretrained(tmp_path)
    assert "holds no tokenizer" in run(tmp_path, "the")[0]
    assert run(tmp_path, "the", "--greedy", "--tokenizer", folder) == run(folder, "the", "--greedy")
    tiny_gpt(vocab_size=5).save_pretrained(tmp_path)
    assert "the model has 5" in run(tmp_path, "the", "--tokenizer", folder)[0]
