"""The expected words are those of the 2018 release's steps, run with spaCy 3.8 and ftfy 6.3."""

import ftfy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt1.tokenizer import words

NORMALIZER, PRE_TOKENIZER = words.normalizer(), words.pre_tokenizer()

CASES = {
    "“Don’t,” she said—twice…": '" do n\'t , " she said - twice ...',
    "I'm sure they'd've won't": "i 'm sure they 'd 've wo n't",
    "DON'T say John'll or JOHN'S": "don't say john'll or john 's",
    "We cannot, gonna, cant, wed": "we can not , gon na , ca nt , we d",
    "ill hell shell shed its well were whore": "ill hell shell shed its well were whore",
    "Mr. and Mrs. Grey, MR. Grey, mr. Grey": "mr. and mrs. grey , mr . grey , mr . grey",
    "So did I. Plan b. The U.S. at 5 p.m., etc.": "so did i. plan b. the u.s. at 5 p.m. , etc .",
    "'Tis the boys' 'cause goin' walkin' 'em'": "' tis the boys ' 'cause goin' walkin ' 'em '",
    "''Well.' 'No:' o'clock.''": "'' well . ' ' no : ' o'clock . ''",
    "a--b ~~ c//d What?!! (_so_) **": "a -- b ~~ c // d what ? ! ! ( _ so _ ) * *",
    "wait...no.Then.... ..so": "wait ... no . then .... .. so",
    "$4.50, US$3, £1,000, 50%, 5km, 5th, 10:30, 5pm": "$ 4.50 , us$ 3 , £ 1 , 000 , 50 % , 5 km , 5th , 10:30 , 5 pm",
    "note:this a=b me@example.org #1 &c. I♥you": "note : this a = b me@example.org # 1 & c. i ♥ you",
    " \n one \r\n\r\n  two\rthree\t\xa0four\n": "one \n two \n three four",
    "cafÃ© &amp; ﬁne ＷＩＤＥ cafe\u0301\x00\ufeff": "café & fine wide café",
}


def split(text):
    return [word for word, _ in PRE_TOKENIZER.pre_tokenize_str(NORMALIZER.normalize_str(text))]


@pytest.mark.parametrize("text", CASES)
def test_words(text):
    assert split(words.repair(text)) == CASES[text].split(" ")


PARTS = [*"aIéàâ1 \n\t\r.'’“—…:<$♥-;", "Mr", "n't", "'s", "&amp;", "Ã©", "ﬁ", "\x85", "\u2028"]
TEXTS = st.lists(st.sampled_from(PARTS), max_size=12).map("".join)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(TEXTS)
def test_the_lines_that_skip_ftfy_do_not_need_it(text):
    every_line = "\n".join(map(ftfy.fix_text, text.replace("\r\n", "\n").split("\n")))
    assert split(words.repair(text)) == split(every_line)


def test_an_accent_alone_skips_ftfy_and_mojibake_does_not(monkeypatch):
    monkeypatch.setattr(ftfy, "fix_text", lambda line: "repaired")
    lines = ["“Zoë, a café!”", "cafÃ©", "voilÃ it is", "é”€", "caf√©", "’é"]
    assert words.repair("\n".join(lines)).split("\n") == [lines[0], *["repaired"] * 5]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(TEXTS.map(words.repair).map(str.strip), TEXTS.map(words.repair).map(str.strip))
def test_no_rule_looks_across_a_space(left, right):
    """Vocabulary training and the cutting of long lines both rest on this."""
    assert split(f"{left} {right}") == split(left) + split(right)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text("aI1 \n.':<$♥-;_/", max_size=16))
def test_no_character_is_lost(text):
    assert "".join(split(text)).replace("\n", "") == "".join(text.lower().split())
