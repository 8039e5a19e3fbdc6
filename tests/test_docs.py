"""The manual's Python examples run, offline and in an empty folder. Those of one page share a namespace."""

import re
import textwrap
from pathlib import Path

import pytest

import gpt1

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = "openai-community/openai-gpt"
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
