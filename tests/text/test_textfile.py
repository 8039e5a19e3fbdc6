import codecs
import gzip
import io
import random
import tarfile
from pydoc_data.topics import topics

import pytest

from gpt1.io.textfile import open_text
from gpt1.tokenizer import Tokenizer

ENGLISH = topics["execmodel"].encode("ascii", "ignore").decode()
TEXT = ENGLISH + "“The calèche costs €5,” said she—twice.\n"


def read(path, encoding=None):
    with open_text(path, encoding) as file:
        return file.read()


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "book.txt").write_bytes(content)
        return tmp_path / "book.txt"

    return save


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding", "guess"),
    [
        ("", "utf-8", None),
        *(("\ufeff", name, None) for name in ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
        ("", "utf-16-le", None),
        ("", "utf-16-be", None),
        ("", "cp1252", "cp1252"),
    ],
)
def test_reads_as_the_clean_file_and_reports_a_guess_once(saved, caplog, pack, line_end, mark, encoding, guess):
    path = saved(pack((mark + TEXT.replace("\n", line_end)).encode(encoding)))
    assert read(path) == read(path) == TEXT
    assert [str(path) in message and guess in message for message in caplog.messages] == ([True] if guess else [])


def test_the_guess_holds_for_an_accent_at_the_end_of_a_book(saved):
    text = ENGLISH * 100 + "calèche"
    assert read(saved(text.encode("latin-1"))) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Świetny film, gorąco polecam", "cp1250"), ("좋은 영화", "cp949"), ("семья и дом", "cp1251"), ("it’s", "cp1252")],
)
def test_a_few_words_are_refused_with_the_best_guess(saved, text, encoding):
    with pytest.raises(ValueError, match=rf"book\.txt is not valid utf-8.* it may be {encoding}.*--encoding"):
        read(saved(text.encode(encoding)))
    assert read(saved(text.encode(encoding)), encoding) == text


@pytest.mark.parametrize("start", ["é" * 1000, "a" * 2000], ids=["a cut character", "only ASCII"])
def test_past_what_chardet_sees_the_text_must_go_on_as_utf8(saved, monkeypatch, start):
    monkeypatch.setattr("gpt1.io.textfile._MAX_BYTES", 1001)
    assert read(saved(f"{start} naïve".encode())) == f"{start} naïve"
    with pytest.raises(ValueError, match=r"book\.txt is not valid utf-8.*--encoding"):
        read(saved(start.encode() + b" na\xefve"))


def test_utf8_joined_to_latin1_is_refused(saved):
    with pytest.raises(ValueError, match=r"book\.txt is not valid utf-8.*--encoding"):
        read(saved(TEXT.encode() + b"na\xefve"))


def test_utf8_that_a_stray_byte_passes_off_as_cp1252_keeps_its_ids(saved):
    """chardet scores it as it scores a book in Windows-1252, so it is the tokenizer that puts the quotes back."""
    text, tokenizer = ENGLISH + "‘It’s the calèche—twice,’ said she.\n", Tokenizer.train(ENGLISH + "è ï", 200)
    assert tokenizer.encode(read(saved(text.encode() + b"na\xefve"))) == tokenizer.encode(text + "naïve")


@pytest.mark.parametrize("text", ["1 +AGE- 2 ~{ab~}", '<meta charset="koi8-r"> café', "It\x12s " + "so " * 50])
def test_utf8_that_looks_like_something_else(saved, text):
    assert read(saved(text.encode())) == text


@pytest.mark.parametrize("content", [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, gzip.compress(b"", mtime=0)])
def test_empty(saved, content):
    assert read(saved(content)) == ""


def test_a_stated_encoding_replaces_the_guess_but_not_a_mark(saved):
    text = "Все счастливые семьи похожи друг на друга"
    assert read(saved(text.encode("cp1251")), "cp1251") == read(saved(text.encode("utf-16")), "cp1251") == text
    with pytest.raises(ValueError, match=r"book\.txt is not valid UTF8"):
        read(saved(text.encode("cp1251")), "UTF8")
    with pytest.raises(ValueError, match=r"book\.txt is not valid UTF-16 .*BOM"):
        read(saved(text.encode("utf-16-le")), "UTF-16")
    with pytest.raises(ValueError, match="'klingon' is not the name"):
        read(saved(b"text"), "klingon")


def tar_archive():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        member = tarfile.TarInfo("book.txt")
        member.size = 2**20  # so that the archive is nearly all text
        tar.addfile(member, io.BytesIO(b"a" * member.size))
    return archive.getvalue()


REFUSED = {
    "random": (random.Random(0).randbytes(5000), "not plain text"),
    "zeros": (bytes(100), "not plain text"),
    "small integers": (b"\x01\0\0\0\x02\0\0\0" * 50, "not plain text"),
    "pdf": (b"%PDF-1.7\n1 0 obj", "application/pdf"),
    "rtf": (b"{\\rtf1 hello}", "RTF"),
    "epub": (b"PK\x03\x04mimetype", "zip"),
    "tar": (tar_archive(), "tar"),
    "cut gzip": (gzip.compress(TEXT.encode())[:-12], "damaged gzip"),
    "cut UTF-16": (TEXT.encode("utf-16")[:-1], "not valid utf-16"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_is_not_text_is_refused_by_name(saved, kind):
    content, cause = REFUSED[kind]
    with pytest.raises(ValueError, match=rf"book\.txt .*{cause}"):
        read(saved(content))


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        read(tmp_path)


def test_real_novels_in_latin1_and_utf16(data, saved):
    for path in sorted((data / "books").iterdir()):
        text = path.read_text("latin-1" if path.name == "345-8.txt" else "utf-8-sig")
        assert read(path) == text
        for encoding in "latin-1", "cp1252", "utf-16", "utf-16-le":
            content = text.encode(encoding, "replace")
            assert read(saved(content)) == content.decode(encoding), (path.name, encoding)
