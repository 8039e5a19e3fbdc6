"""The manual's Python examples run, offline and in an empty folder. Those of one page share a namespace.

Its commands have the flags that it shows, its links lead somewhere, and the API reference leaves no name unexplained.
"""

import pkgutil
import re
import textwrap
from pathlib import Path

import pytest
import typer

import gpt1
from gpt1.cli import app
from tests.model.encoders import save_with_tokenizer, tiny_encoder

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RELEASED, BERT = "openai-community/openai-gpt", "google-bert/bert-base-uncased"
OPTIONAL = ("transformers", "peft")
FENCE = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def examples(page):
    """Each is compiled at its own place in the page, so that a traceback shows the page's line."""
    text = page.read_text(encoding="utf-8")
    for fence in FENCE.finditer(text):
        yield compile("\n" * text.count("\n", 0, fence.start(2)) + textwrap.dedent(fence[2]), str(page), "exec")


def run(page):
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(example, namespace)


def save_stand_in(folder):
    """A tiny model in place of the released one. A folder of a hub model's name is read in preference to the hub."""
    tokenizer = gpt1.Tokenizer.train([(ROOT / "LICENSE").read_text(encoding="utf-8")], 300)
    tokenizer.save_pretrained(folder)
    gpt1.GPT(gpt1.Config(vocab_size=len(tokenizer), n_embd=32, n_layer=2, n_head=2)).save_pretrained(folder)


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    save_stand_in(RELEASED)
    if f'"{BERT}"' in page.read_text(encoding="utf-8"):
        save_with_tokenizer(tiny_encoder("BertForSequenceClassification"), BERT)
    try:
        run(page)
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
        pytest.skip(f"the rest of this page needs {error.name}")


def test_a_broken_example_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```sh\nnot python\n```\n- In a list:\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as caught:
        run(page)
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno + 1) == (page, 9)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]


def unknown_flags(text):
    """In the `gpt1` commands of a page, those that its prose quotes too."""
    commands = typer.main.get_command(app).commands
    for name, arguments in re.findall(r"(?:^|`|&& )gpt1 (\w+)([^`#|&\n]*)", text.replace("\\\n", " "), re.MULTILINE):
        if name in commands:
            known = {flag for option in commands[name].params for flag in (*option.opts, *option.secondary_opts)}
            yield from (
                f"{name} {flag}" for flag in re.findall(r" (--[\w-]+)", arguments) if flag not in {*known, "--help"}
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_the_flags_that_are_shown(page):
    assert not list(unknown_flags(page.read_text(encoding="utf-8")))


def test_an_unknown_flag_is_found():
    assert list(unknown_flags("gpt1 pretrain a --out b \\\n  --speed 9  # --fast")) == ["pretrain --speed"]


API = [
    name for page in ROOT.glob("docs/api/*.md") for name in re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)
]


@pytest.mark.parametrize("name", sorted(API))
def test_each_name_in_the_api_reference_has_a_docstring(name):
    """A dataclass or a named tuple without one is given its own signature."""
    found = pkgutil.resolve_name(name)
    named = {name: found} if callable(found) else {each: getattr(found, each) for each in found.__all__}
    docs = {each: value.__doc__ for each, value in named.items() if callable(value)}
    assert not [each for each, doc in docs.items() if not doc or doc.startswith(f"{each}(")]
