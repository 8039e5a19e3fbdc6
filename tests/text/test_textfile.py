import codecs
import gzip
import io
import random
import tarfile

import pytest

from gpt1.io.textfile import open_text

TEXT = "“The calèche costs €5,” said she—twice.\n\nCAFÉ” is valid UTF-8 by accident.\n"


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
        ("", "utf-16-le", "UTF-16-LE"),
        ("", "utf-16-be", "UTF-16-BE"),
        ("", "cp1252", "Windows-1252"),
    ],
)
def test_reads_as_the_clean_file_and_reports_a_guess_once(saved, caplog, pack, line_end, mark, encoding, guess):
    path = saved(pack((mark + TEXT.replace("\n", line_end)).encode(encoding)))
    assert read(path) == read(path) == TEXT
    assert [str(path) in message and guess in message for message in caplog.messages] == ([True] if guess else [])


def test_the_guess_looks_at_the_whole_file(saved):
    text = "plain\n" * 400_000 + "calèche"
    assert read(saved(text.encode("latin-1"))) == text


@pytest.mark.parametrize("text", ["café", "it’s", "£5", "naïve", "Größe", "Não há solução", "“You mean——”", "½ cup"])
def test_a_few_letters_of_windows_1252(saved, text):
    assert read(saved(text.encode("cp1252"))) == text


@pytest.mark.parametrize("text", ["20\xa0°C", "«\xa0Oui\xa0»", "§\xa012", "©\xa02020", "10\xa0µm"])
def test_a_symbol_beside_a_no_break_space(saved, text):
    assert read(saved(text.encode("cp1252"))) == text


def test_one_line_of_symbols_is_judged_with_the_accents_around_it(saved):
    text = "½×¼\nthe café was naïve\nshe said “no”\n"
    assert read(saved(text.encode("cp1252"))) == text


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        ("김", "cp949"),
        ("최고", "cp949"),
        ("좋은 영화", "cp949"),
        ("良い映画", "cp932"),
        ("好电影", "gbk"),
        ("да", "cp1251"),
    ],
)
def test_another_script_among_ascii_is_refused_until_its_encoding_is_named(saved, words, encoding):
    text = "a fine, plain film\n" * 5000 + words + ",good\n"
    with pytest.raises(ValueError, match=r"book\.txt is not UTF-8.*--encoding"):
        read(saved(text.encode(encoding)))
    assert read(saved(text.encode(encoding)), encoding) == text


@pytest.mark.parametrize("text", ["a" + "é" * 600_000, "a" * (2**20 - 1) + "é"], ids=["many", "the only one"])
def test_a_character_across_two_blocks_is_not_a_fault(saved, caplog, text):
    assert read(saved(text.encode())) == text
    assert not caplog.messages


@pytest.mark.parametrize("text", [TEXT, TEXT * 20_000], ids=["in the sample", "beyond it"])
def test_utf8_with_a_pasted_line_keeps_both(saved, caplog, text):
    assert read(saved(text.encode() + b"na\xefve \x81")) == text + "naïve \x81"
    assert len(caplog.messages) == 1 and "book.txt has bytes that do not fit" in caplog.text


def test_a_stray_byte_beside_a_closing_quote(saved):
    """The last byte of ” has no character in Windows-1252, which must not leave only other scripts to choose from."""
    assert read(saved("“Yes,” he said".encode() + b" na\xefvely\n")) == "“Yes,” he said naïvely\n"


def test_a_stray_byte_long_before_any_utf8_does_not_decide(saved):
    text = "plain\n" * 200_000 + TEXT
    assert read(saved(b"na\xefve\n" + text.encode())) == "naïve\n" + text


def test_another_script_long_after_an_accent_is_still_refused(saved):
    with pytest.raises(ValueError, match="may be cp949"):
        read(saved(b"na\xefve\n" + b"plain\n" * 200_000 + "좋은 영화\n".encode("cp949")))


def test_utf8_with_a_cut_character_is_not_taken_for_another_script(saved):
    assert read(saved(TEXT.encode() * 2 + "“so”".encode()[:-1] + b"\n")) == TEXT * 2 + "“soâ€\n"


@pytest.mark.parametrize("content", [b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, gzip.compress(b"", mtime=0)])
def test_empty(saved, content):
    assert read(saved(content)) == ""


def test_a_stray_control_character_is_still_text(saved):
    assert read(saved(b"it\x12s\x08")) == "it\x12s\x08"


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
    "random": (random.Random(0).randbytes(5000), "binary"),
    "zeros": (bytes(100), "binary"),
    "small integers": (b"\x01\0\0\0\x02\0\0\0" * 50, "binary"),
    "pdf": (b"%PDF-1.7\n1 0 obj", "PDF"),
    "epub": (b"PK\x03\x04mimetype", "zip"),
    "tar": (tar_archive(), "tar"),
    "cut gzip": (gzip.compress(TEXT.encode())[:-12], "damaged gzip"),
    "cut UTF-16": (TEXT.encode("utf-16")[:-1], "not valid utf-16"),
    "Cyrillic": ("Все счастливые семьи похожи друг на друга".encode("cp1251"), "may be cp1251; .*--encoding"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_is_not_text_is_refused_by_name(saved, kind):
    content, cause = REFUSED[kind]
    with pytest.raises(ValueError, match=rf"book\.txt .*{cause}"):
        read(saved(content))


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        read(tmp_path)


@pytest.mark.parametrize(("name", "encoding"), [("345-8.txt", "latin-1"), ("11-0.txt", "utf-8-sig")])
def test_real_novels(data, name, encoding):
    path = data / "books" / name
    assert read(path) == path.read_bytes().decode(encoding).replace("\r\n", "\n")
