import gzip
import json
import os
import random
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import chardet
import numpy as np
import pytest

from gpt1 import Tokenizer
from gpt1.data import Corpus, token_file

PARAGRAPHS = [
    "“The calèche is here,” said Mr. Grey. " * 7 + "It wasn’t.",
    "The <unk> stays text.",
    "We waited—and waited, and at last we went home on foot. " * 5 + "So it ends.",
]
CLEAN = "\n".join(PARAGRAPHS)
WRAPPED = "\n\n".join(textwrap.fill(paragraph, 70) for paragraph in PARAGRAPHS) + "\n"
RECORDS = "".join(json.dumps({"id": 1, "text": paragraph}) + "\n" for paragraph in PARAGRAPHS)

SAVED = {
    "clean.txt": CLEAN.encode(),
    "wrapped.txt": WRAPPED.encode(),
    "padded.txt": ("\n\n" + WRAPPED.replace("\n", "  \n") + "\n\n").encode(),
    "notepad.txt": WRAPPED.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.txt": WRAPPED.replace("\n", "\r\n").encode("utf-16"),
    "packed.txt.gz": gzip.compress(WRAPPED.encode()),
    "records.jsonl": RECORDS.encode(),
    "records.json.gz": gzip.compress(RECORDS.encode("utf-16")),
    "records.txt": RECORDS.encode("utf-8-sig"),
    "joined.JSONL": ('\n{"text": null}\n{"text": NaN}\n' + RECORDS.replace("\n", "\r\n\ufeff")).encode(),
    "array.json": json.dumps([{"text": text} for text in [*PARAGRAPHS, float("nan")]], indent=1).encode(),
    "fenced.jsonl": f"```json\n{RECORDS}```\n".encode(),
    "commented.jsonl": f"// exported in May\n# by hand\n{RECORDS}".encode(),
    "capitals.jsonl": RECORDS.replace('"text"', '"Text"').encode(),
    "fenced.json": f"```\n// May\n{json.dumps([{'text': text} for text in PARAGRAPHS], indent=1)}\n```".encode(),
    "indented.json": "".join(json.dumps({"text": text}, indent=1) for text in PARAGRAPHS).encode(),
    "table.csv": ("Export\nid,Text\n" + "".join(f'1,"{text}"\n' for text in PARAGRAPHS)).encode("utf-16"),
    "table.TSV.gz": gzip.compress(("text\tid\n" + "".join(f"{text}\t1\n" for text in PARAGRAPHS)).encode()),
    "strings.json": json.dumps([*PARAGRAPHS, None], indent=1).encode(),
    "strings.ndjson": json.dumps(WRAPPED.replace("\n", "\r\n")).encode(),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def read(*sources, **options):
    return "".join(Corpus(sources, **options).texts())


@pytest.fixture
def ids(tokenizer, tmp_path):
    return lambda corpus: token_file(corpus, tokenizer, tmp_path / "cache").tolist()


@pytest.mark.parametrize("name", SAVED)
def test_any_way_of_saving_gives_the_clean_text_s_tokens(tokenizer, tmp_path, ids, name):
    write(tmp_path, {name: SAVED[name], "empty.txt": ""})
    assert ids(Corpus([tmp_path / "empty.txt", tmp_path / name])) == tokenizer.encode(CLEAN + "\nx")[:-1]


@pytest.mark.parametrize("seed", range(10))
def test_tokens_do_not_depend_on_where_pieces_are_cut(tokenizer, ids, monkeypatch, seed):
    monkeypatch.setattr("gpt1.data.pieces._PIECE", 16 + seed)
    monkeypatch.setattr("gpt1.data.tokens._BATCH", 100)
    rng = random.Random(seed)
    words = rng.choices(["don't", "Mr.", "“a”", "value...", "-"], k=500)
    text = "".join(word + rng.choice([*" " * 10, "\t", "  ", "\n", " \n", "\n \n ", "\n" * 30]) for word in words)
    assert ids(Corpus.from_text(text)) == tokenizer.encode(text + "\nx")[:-1]


@pytest.mark.parametrize("unit", ["word ", "字"])
def test_one_enormous_line_is_never_held_whole(tmp_path, monkeypatch, unit):
    monkeypatch.setattr("gpt1.io.textfile._MAX_BYTES", 1 << 18)
    chardet.detect(b"its models are loaded once")
    write(tmp_path, {"line.txt.gz": gzip.compress(unit.encode() * 4_000_000, 1)})
    tracemalloc.start()
    try:
        count = sum(piece.count(unit.strip()) for piece in Corpus(tmp_path).texts())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 4_000_000
    assert peak < 7e6


@pytest.mark.parametrize(
    "text",
    [
        "A line of verse is short,\nand so is the next,\nand the third.\n",
        "One sentence stands on each line of this file, as here.\n" * 5,
        "def function_with_a_long_name(first_argument, second_argument):\n    x = 1\n    return x\n",
        "A whole paragraph on a line " * 8 + "\nand another\n",
    ],
)
def test_line_breaks_that_mean_something_stay(text):
    assert "".join(Corpus.from_text(text).texts()) == text


def test_wrapped_text_without_blank_lines_keeps_its_paragraphs():
    lines = ["a line that runs all the way up to the right-hand margin of the page"] * 4 + ["and stops."]
    text = "\n".join(lines * 2) + "\n"
    assert "".join(Corpus.from_text(text).texts()) == (" ".join(lines) + "\n") * 2
    assert "".join(Corpus.from_text(text, unwrap=False).texts()) == text


def test_folders_and_globs(tmp_path, caplog):
    books = {"b.txt": "b", "a/wiki_00": "a", "c [1].md": "c", "cover.jpg": b"\xff\xd8", ".git/HEAD": "hidden"}
    write(tmp_path, {**books, "run/checkpoint.safetensors": "", "run/metrics.jsonl": '{"step": 1}'})
    assert read(tmp_path) == "a\nb\nc\n"
    assert len(caplog.messages) == 1 and "cover.jpg" in caplog.text and "run" in caplog.text
    assert read(tmp_path / "c [1].md", tmp_path / "**/*.txt", tmp_path / "a*", tmp_path / "b.txt") == "c\nb\na\n"


@pytest.mark.parametrize("source", ["", "*", "**", "**/*.jsonl"])
def test_the_excluded_folder_is_read_only_from_inside(tmp_path, source):
    write(tmp_path, {"a.jsonl": '"book"', "out/b.jsonl": '"log"'})
    assert read(tmp_path / source, exclude=tmp_path / "out") == "book\n"
    assert read(tmp_path / "out" / source, exclude=tmp_path / "out") == "log\n"


@pytest.mark.skipif(sys.platform == "win32", reason="makes links and a pipe")
def test_links_are_followed_once_and_a_pipe_is_never_opened(tmp_path):
    write(tmp_path, {"books/a.txt": "a", "elsewhere/b.txt": "b"})
    (tmp_path / "books/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "books/loop").symlink_to(tmp_path / "books")
    assert read(tmp_path / "books") == "a\nb\n"
    os.mkfifo(tmp_path / "books/pipe")
    for source in ["books/pipe", "books/p*", "books"]:
        with pytest.raises(ValueError, match="pipe is a pipe"):
            Corpus(tmp_path / source)


def test_a_table_without_the_column_is_read_as_text_with_one_notice(tmp_path, caplog):
    write(tmp_path, {"a.csv": "id,body\n1,one\n"})
    corpus = Corpus(tmp_path / "a.csv")
    assert "".join(corpus.texts()) == "".join(corpus.texts()) == "id,body\n1,one\n"
    assert len(caplog.messages) == 1 and "no column 'text'" in caplog.text and "--field" in caplog.text
    assert read(tmp_path / "a.csv", field="body") == "one\n"


def test_options(tmp_path):
    write(tmp_path, {"a.jsonl": '{"body": "семья"}'.encode("cp1251")})
    assert read(tmp_path, field="body", encoding="cp1251") == "семья\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", r"no text in .*a\.txt"),
        ("a.txt", bytes(range(256)), r"a\.txt is not plain text"),
        ("a.epub", "", r"holds no \.txt.*a\.epub"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', r"a\.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a",}', r"""a\.jsonl, line 1: not valid JSON.* near '{"text": "a",}'"""),
        ("a.jsonl", '{"body": "a"}', r"a\.jsonl, line 1: no column is named 'text'; there are 'body'"),
        ("a.jsonl", '{"text": ["a"]}', r"a\.jsonl, line 1: 'text' holds a list"),
        ("a.jsonl", "[1, 2]", r"a\.jsonl, line 1: expected a JSON object, found 1"),
        ("a.jsonl", '[\n {\n  "text": "a"\n },\n {\n  "text": b\n }\n]', r"a\.jsonl, line 5: not valid JSON"),
    ],
)
def test_bad_input_is_named_and_leaves_no_token_file(tmp_path, ids, name, content, message):
    write(tmp_path / "books", {name: content})
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ids(Corpus(tmp_path / "books"))
    assert not list(tmp_path.rglob("*tokens.bin*"))


@pytest.mark.parametrize("name", ["missing.txt", "*.txt"])
def test_a_source_that_matches_nothing(tmp_path, name):
    with pytest.raises(FileNotFoundError, match="txt: no such file"):
        Corpus(tmp_path / name)


def test_the_token_file_is_reused_until_the_text_or_the_tokenizer_changes(tokenizer, tmp_path):
    book, stored = tmp_path / "book.txt", tmp_path / "tokens.bin"

    def build(tokenizer=tokenizer, **options):
        corpus = Corpus(book, **options)
        with mock.patch.object(corpus, "texts", wraps=corpus.texts) as texts:
            tokens = token_file(corpus, tokenizer, tmp_path)
        assert isinstance(tokens, np.memmap)
        return texts.called, tokenizer.decode(tokens)

    book.write_text("one")
    assert build() == (True, "one\n")
    os.utime(book, (0, 0))
    assert build() == (False, "one\n")
    book.write_text("one", "utf-16")
    assert build() == (True, "one\n")
    for damaged in [stored.read_bytes()[:-1], b"", stored.read_bytes().replace(b'"format": 1', b'"format": 9')]:
        stored.write_bytes(damaged)
        assert build() == (True, "one\n")
    book.write_text("two", "utf-16")
    os.utime(book, (0, 0))
    assert build() == (True, "two\n")
    assert build(unwrap=False)[0]
    assert build(Tokenizer.train(["two"], 200), unwrap=False) == (True, "two\n")


def test_of_several_writers_one_does_the_work(tokenizer, prose, tmp_path):
    corpus = Corpus.from_text(prose)
    with mock.patch.object(corpus, "texts", wraps=corpus.texts) as texts, ThreadPoolExecutor(3) as pool:
        files = list(pool.map(lambda _: token_file(corpus, tokenizer, tmp_path), range(3)))
    assert texts.call_count == 1
    assert all(np.array_equal(file, files[0]) for file in files)


def test_ids_past_16_bits(tmp_path):
    vocab = {"<unk>": 0, "\n</w>": 1, "a</w>": 70_000}
    write(tmp_path, {"vocab.json": json.dumps(vocab), "merges.txt": ""})
    tokens = token_file(Corpus.from_text("a a"), Tokenizer.from_pretrained(tmp_path), tmp_path)
    assert tokens.tolist() == [70_000, 70_000, 1]


def test_text_that_the_vocabulary_cannot_spell_is_reported(ids, caplog):
    ids(Corpus.from_text("и и и"))
    assert "75% of the tokens are unknown" in caplog.text


def test_a_terminal_shows_progress(ids, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    ids(Corpus.from_text("one"))
    assert "Tokenizing" in capsys.readouterr().err


def test_a_novel_s_newline_tokens_are_its_paragraph_ends(data):
    path = data / "books/1342-0.txt"
    paragraphs = [block for block in path.read_text("utf-8-sig").split("\n\n") if block.strip()]
    lines = [line for line in read(path).split("\n") if line.strip()]
    assert " ".join(lines).split() == " ".join(paragraphs).split()
    assert len(paragraphs) <= len(lines) < 1.01 * len(paragraphs)


PEAK_MEMORY = """
import re, sys
from gpt1 import Tokenizer
from gpt1.data import Corpus, token_file

def peak():
    print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)

peak()
corpus = Corpus(sys.argv[1])
token_file(corpus, Tokenizer.train(corpus.texts(), 40_478), sys.argv[2])
peak()
"""


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_from_8_to_80_megabytes(tmp_path):
    """One line of Zipf-distributed words, so that new ones keep coming, as they do in books."""
    rng, spell = np.random.default_rng(0), str.maketrans("0123456789", "etaoinshrd")
    peaks = {}
    with open(tmp_path / "line.txt", "w") as file:
        for megabytes in [8, 80]:
            while file.tell() < megabytes * 1e6:
                file.write(" ".join(map(str, rng.zipf(1.3, 100_000) % 10**9 * 97)).translate(spell) + " ")
            file.flush()
            output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, file.name, tmp_path])
            imported, peaks[megabytes] = map(int, output.split())
            print(f"{megabytes} MB of text: {imported} MiB after imports, {peaks[megabytes]} MiB at the peak")
    assert peaks[80] - peaks[8] < 36  # half of the text that was added
