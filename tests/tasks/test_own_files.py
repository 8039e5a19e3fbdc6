"""A file as people save it reads like a clean one, or is refused with its name, line and cause."""

import csv
import gzip
import io
import json
import random
import re
import textwrap
from pydoc_data.topics import topics

import pytest

from gpt1.tasks import Task, read

REVIEWS = Task("classification", "text")
SCORES = Task("similarity", ("a", "b"), "score", regression=True)
QUIZ = Task("multiple-choice", "question", "answer", choices=("x", "y", "z"))
ROWS = [("A fine, warm café", "Yes"), ('She said "never"', "No"), ("Dull; too long", "No"), ("007", "Yes")]


def table(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()


CLEAN = table()
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def load(tmp_path):
    def load(content, task=REVIEWS, name="data.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(*one.texts, *one.choices, one.label) for one in read(task, tmp_path / name, **options)]

    return load


SAME = {
    "clean": CLEAN,
    "tabs": table(delimiter="\t"),
    "tabs, unescaped quotes": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "semicolons": table(delimiter=";"),
    "bars": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "all quoted, tabs": table(quoting=csv.QUOTE_ALL, delimiter="\t"),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": table(delimiter="\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "CRLF": table(lineterminator="\r\n"),
    "CR": table(lineterminator="\r"),
    "no final line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,\n  \n"),
    "title": "Reviews, by text and by year\nExported 2024-01-02,,\n\n" + CLEAN,
    "Excel's sep line": "sep=;\n" + table(delimiter=";"),
    "header's case and spaces": table(header=(" Text ", "LABEL")),
    "other columns and order": table([(label, 1, text) for text, label in ROWS], ("label", "stars", "text")),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "pandas' index": table([(n, *row) for n, row in enumerate(ROWS)], ("", "text", "label")),
    "two files joined": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "Markdown fence": f"```csv\n{CLEAN}```\n",
    "JSON Lines": LINES,
    "JSON Lines in a fence": f"```json\n{LINES}```",
    "JSON Lines from Windows": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "JSON Lines with comments": f"// exported in May\n{LINES}# the end",
    "totals": table([*ROWS, ("Total", "")]),
    "JSON array": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_reads_like_the_clean_file(load, content):
    assert load(content) == ROWS


@pytest.mark.parametrize("separator", ",\t;|")
def test_any_text_survives_quoting(load, separator):
    draw = random.Random(0)
    for _ in range(100):
        # In a TSV, a quoted cell with both a tab and a line break can be the same bytes as two rows with stray quotes.
        letters = "ab \"',;|é\\" + (draw.choice("\t\n") if separator == "\t" else "\t\n")
        texts = ["".join(draw.choices(letters, k=draw.randint(0, 6))) for _ in range(4)]
        rows = [(f"{text}x{text}".strip(), "ny"[n % 2]) for n, text in enumerate(texts)]
        assert load(table(rows, delimiter=separator)) == rows


def test_a_stray_quote_in_a_tab_separated_file_swallows_no_row(load):
    rows = [('"It opens', "a"), ("between", "b"), ('it closes"', "a")]
    assert load("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)) == rows


@pytest.mark.parametrize("name", ["data.tsv", "data.txt"])
def test_stray_quotes_in_one_column_merge_no_rows(load, name):
    content = 'text\n"It opens\nbetween\nit closes"\nlast\n'
    with pytest.raises(ValueError, match=r"line 2: a quote opens here.* name the file \.csv"):
        load(content, name=name, labelled=False)
    assert load(content, labelled=False) == [("It opens\nbetween\nit closes", None), ("last", None)]
    assert len(load(content.replace('closes"', '"closes" here'), name=name, labelled=False)) == 4


def test_a_text_that_spells_the_columns_name_is_no_header(load):
    task, texts = Task("classification", "review"), ["great film", "loved it", "Review", "bad", "awful"]
    assert load("\n".join(texts), task, "data.txt", labelled=False) == [(text, None) for text in texts]
    assert load("\n".join(["", "review", *texts]), task, labelled=False) == [(text, None) for text in texts]
    with pytest.raises(ValueError, match="line 3 may be a text or the header"):
        load("\n".join(texts), task, labelled=False)


@pytest.mark.parametrize("error", ["#N/A", "#VALUE!", "#DIV/0!", "#NAME?", "#REF!"])
def test_a_spreadsheets_error_is_an_empty_text(load, caplog, error):
    assert load(f"{CLEAN}{error},No\nit says {error},No\n") == [*ROWS, ("", "No"), (f"it says {error}", "No")]
    assert re.search(r"read 1 failed or unsaved formula.* line 6", caplog.text)


@pytest.mark.parametrize("every", [1, 10, 100])
@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (("Świetny film", "gorąco polecam"), "cp1250"),
        (("良い", "悪い"), "shift_jis"),
        (("긍정", "부정"), "cp949"),
        (("да", "нет"), "cp1251"),
        (("réussi", "raté"), "cp1252"),
    ],
)
def test_a_code_page_among_english_is_refused_until_it_is_named(load, labels, encoding, every):
    """However few its words are, for then they may be the labels."""
    texts = textwrap.wrap(topics["execmodel"].encode("ascii", "ignore").decode() * 5, 200)
    rows = [(text, labels[n // every % 2] if n % every == 0 else "none") for n, text in enumerate(texts)]
    with pytest.raises(ValueError, match=r"data\.csv is not valid utf-8.* it may be \w+.*--encoding"):
        load(table(rows).encode(encoding))
    assert load(table(rows).encode(encoding), encoding=encoding) == rows


def test_a_control_character_among_ascii_needs_no_encoding(load):
    rows = [("It\x12s " + "a fine film, " * 20 + "really", "a"), ("dull", "b")]
    assert load(table(rows)) == rows


def test_a_text_of_any_length(load):
    rows = [("word " * 40_000 + "end", "a"), ("short", "b")]
    assert load(table(rows)) == rows


@pytest.mark.parametrize("content", [table(header=None), table(header=None, delimiter="\t").replace("\n", "\t\n")])
def test_a_file_without_a_header(load, content):
    assert load(content, Task("classification", "text", header=("text", "label"))) == ROWS


def test_prediction_needs_no_labels(load):
    assert load("text\nOne, with a comma\nTwo\n", labelled=False) == [("One, with a comma", None), ("Two", None)]


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (["Yes", "yes ", "YES", "Yes"], "Yes"),
        (["1", "1.0", "1.000", "1,00", "+1", "１", "1.0e+00", "1.", "1"], "1"),
        (["good.", "Good.", "good"], "good"),
        (["caf\u00e9", "cafe\u0301", "caf\u00e9\u200b", "caf\u00e9"], "caf\u00e9"),
        (["very good", "Very\u00a0 good", "very good"], "very good"),
    ],
)
def test_spellings_of_a_label_are_one_class(load, typed, name):
    assert load(table([("t", label) for label in [*typed, "other"]])) == [("t", name)] * len(typed) + [("t", "other")]


def test_named_classes_may_differ_by_a_full_stop(load):
    task = Task("classification", "text", labels=("a", "a.", "b"))
    assert load("text,label\nt,a.\nt,a\nt,b.\n", task) == [("t", "a."), ("t", "a"), ("t", "b")]


@pytest.mark.parametrize(
    ("last", "kept"), [("Total;;4,50", False), ("sum:;;", False), ("Total;loss;2", True), ("x;y;4,5", True)]
)
def test_a_row_of_totals_is_no_example(load, caplog, last, kept):
    content = f"a;b;score\nx;y;1,5\nx;y;3\n{last}\n"
    assert len(load(content, SCORES)) == 2 + kept
    assert ("line 4: skipped a row of totals" in caplog.text) != kept
    assert len(load(content, SCORES, labelled=False)) == 3


@pytest.mark.parametrize(
    "cells",
    [
        ["1,234.5", "2,000", "1,000,000", "0.125"],
        ["1.234,5", "2.000", "1.000.000", "0,125"],
        ["1\u00a0234,5", "2 000", "1\u202f000\u202f000", "0,125"],
        ["1'234.5", "2’000", "1000000", "0.125"],
    ],
)
def test_thousands_marks(load, cells):
    content = table([("a", "b", cell) for cell in cells], ("a", "b", "score"), delimiter=";")
    assert [row[-1] for row in load(content, SCORES)] == [1234.5, 2000, 1e6, 0.125]


def test_a_json_nan_is_an_empty_text(load):
    assert load('{"text": NaN, "label": "a"}\n{"text": "NaN", "label": "b"}') == [("", "a"), ("NaN", "b")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.csv", 'text\ngood\n""\nbad\n""\n'),
        ("data.csv", "text,stars\ngood,5\n,\nbad,1\n,\n\n"),
        ("data.tsv", "text\tstars\ngood\t5\n\t\nbad\t1\n\t\n"),
        ("data.jsonl", '{"text": "good"}\n{"text": null}\n{"text": "bad"}\n{"text": NaN}'),
    ],
)
def test_an_empty_row_keeps_its_place_among_those_to_predict(load, name, content):
    assert load(content, name=name, labelled=False) == [(text, None) for text in ("good", "", "bad", "")]


def test_a_spreadsheets_name_does_not_decide_its_format(load):
    assert load(table(delimiter="\t"), name="data.xls") == ROWS
    with pytest.raises(ValueError, match=r"data\.xls is .* not read; save it as \.xlsx or \.csv"):
        load(b"\xd0\xcf\x11\xe0" + bytes(100), name="data.xls")


def test_json_labels_keep_their_spelling(load):
    assert load('{"text": 1.50, "label": true}\n{"text": "b", "label": 0}') == [("1.50", "true"), ("b", "0")]


@pytest.mark.parametrize(
    "cells", [["3.5", "0.125", "-2", "1e2"], ["3,5", "0,125", "−2", "100,0"], ["３．５", ".125", "－２", "100"]]
)
def test_decimal_points_and_commas(load, cells):
    content = table([("a", "b", cell) for cell in cells], ("a", "b", "score"), delimiter=";")
    assert [row[-1] for row in load(content, SCORES)] == [3.5, 0.125, -2, 100]


@pytest.mark.parametrize("answers", ["AC", "ac", "02", "13", "xz"])
def test_answers_by_letter_number_or_column(load, answers):
    content = table([("q", "one", "two", "three", answer) for answer in answers], ("question", *"xyz", "answer"))
    assert load(content, QUIZ) == [("q", "one", "two", "three", answer) for answer in answers]


def test_questions_may_have_fewer_choices(load):
    expected = [("q", "a", "b", "c", "C"), ("r", "a", "b", "A")]
    assert load("question,x,y,z,answer\nq,a,b,c,C\nr,a,b,,A\n", QUIZ) == expected
    lines = "\n".join(json.dumps({"question": row[0], "options": row[1:-1], "label": row[-1]}) for row in expected)
    assert load(lines, Task("multiple-choice", "question", choices="options")) == expected


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        (REVIEWS, "", " is empty"),
        (REVIEWS, "text,label\n", " has no examples"),
        (REVIEWS, b"PK\x03\x04", " is not plain text, but application/zip"),
        (REVIEWS, "review,label\na,b\n", ", line 1: no column is named 'text'; there are 'review', 'label'"),
        (REVIEWS, "text,stars\na,b\n", ", line 1: no column is named 'label'"),
        (REVIEWS, "text,label,label\na,b,c\n", ", line 1: 2 columns are named 'label'"),
        (REVIEWS, CLEAN + "good, very,Yes\n", ", line 6: the row has 3 cell(s) for 2 named columns; a text that"),
        (REVIEWS, CLEAN + "good, very,\n", ", line 6: the row has 3 cell(s)"),
        (REVIEWS, CLEAN + "\ncut sho", ", line 7: the row has 1 cell(s)"),
        (REVIEWS, CLEAN + '"open,Yes\nnext,No\n', ", line 6: a quoted cell does not end properly"),
        (REVIEWS, CLEAN + "good,\n", ", line 6: 'label' is empty"),
        (REVIEWS, CLEAN + "good,#N/A\n", ", line 6: 'label' is '#N/A', which looks like a missing value"),
        (REVIEWS, CLEAN + "good,<NA>\n", ", line 6: 'label' is '<NA>', which looks like a missing value"),
        (REVIEWS, CLEAN + "good,\\N\n", ", line 6: 'label' is '\\\\N', which looks like a missing value"),
        (REVIEWS, LINES + '{"text": "a", "label": NaN}', ", line 5: 'label' is empty"),
        (REVIEWS, "text,label\na,x\nb,X\n", ", line 2: every row's 'label' is 'x'"),
        (REVIEWS, "text,label\n,x\n,y\n", ", line 2: 'text' is empty in every row"),
        (REVIEWS, "text,label\na,.1\nb,.2\nc,.3\n", ", line 2: 'label' has 3 values in 3 rows"),
        (Task("classification", "text", labels=("yes", "no")), CLEAN + "a,ja\n", ", line 6: 'label' is 'ja'; it must"),
        (REVIEWS, LINES + '{"text": "a"', ", line 5: not valid JSON"),
        (REVIEWS, LINES + '{"text": "a"}', ", line 5: no column is named 'label'"),
        (REVIEWS, LINES + '"text"', ", line 5: expected a JSON object"),
        (REVIEWS, LINES + '{"text": ["a"], "label": "No"}', ", line 5: 'text' holds a list"),
        (SCORES, "a;b;score\nx;y;1,234\nx;y;2\n", ", line 2: 'score' is '1,234', whose comma may mark"),
        (SCORES, "a;b;score\nx;y;1.5\nx;y;2,5\n", ", line 3: 'score' is '2,5', whose comma may mark"),
        (SCORES, "a;b;score\nx;y;1.5\nx;y;1,234\n", ", line 3: 'score' is '1,234', whose comma may mark"),
        (SCORES, "a;b;score\nx;y;1,5\nx;y;1.234\n", ", line 3: 'score' is '1.234', whose point may mark"),
        (SCORES, "a;b;score\nx;y;1.5\nx;y;1.234,5\n", ", line 3: 'score' is '1.234,5', whose comma may mark"),
        (SCORES, "a;b;score\nx;y;2 000\nx;y;1,234\n", ", line 3: 'score' is '1,234', whose comma may mark"),
        (SCORES, "a;b;score\nx;y;1,23,4\n", ", line 2: 'score' is '1,23,4'; it must be a plain number"),
        (SCORES, "a,b,score\nx,y,1\nx,y,2,5\n", ", line 3: the row has 4 cell(s)"),
        (SCORES, "a,b,score\nx,y,1e999\n", ", line 2: 'score' is '1e999'; it must be a plain number"),
        ("stsb", "sentence1,sentence2,score\nx,y,5.5\n", ", line 2: 'score' is '5.5'; it must be from 0 to 5"),
        (QUIZ, "question,x,y,z,answer\nq,a,b,c,1\nq,a,b,c,2\n", ", line 2: no answer is 0 or 3"),
        (QUIZ, "question,x,y,z,answer\nq,a,b,c,A\nq,a,b,,C\n", ", line 3: 'answer' is 'C'; it must be one of A, B"),
    ],
)
def test_what_is_unclear_is_refused(load, task, content, message):
    with pytest.raises(ValueError, match=re.escape("data.csv" + message)):
        load(content, task)


@pytest.mark.parametrize(
    ("content", "rows", "message"),
    [
        ("Title\n" + CLEAN, 4, "skipped 1 line(s) above the header, which is on line 2"),
        (CLEAN + CLEAN, 8, "line 6: skipped a repeat of the header"),
        (CLEAN + ",No\n", 5, "kept 1 row(s) with an empty text"),
        (CLEAN + '"two\nlines",No\n', 5, "1 row(s) have a line break inside quotes, the first on line 6"),
        (table([*ROWS * 5, ("a", "Yse")]), 21, "line 22: no other row has the label 'Yse'"),
    ],
)
def test_what_is_odd_is_reported(load, caplog, content, rows, message):
    assert len(load(content)) == rows
    assert message in caplog.text


def test_a_folder_of_splits(tmp_path):
    (tmp_path / "Train.CSV").write_text(CLEAN, "utf-8")
    (tmp_path / "validation.jsonl").write_text(LINES * 2)
    assert (len(read(REVIEWS, tmp_path)), len(read(REVIEWS, tmp_path, "dev"))) == (4, 8)
    with pytest.raises(FileNotFoundError, match=r"has no test split: looked for test\.tsv.* found Train\.CSV"):
        read(REVIEWS, tmp_path, "test")
    (tmp_path / "train.tsv").write_text(CLEAN, "utf-8")
    with pytest.raises(ValueError, match=r"Train\.CSV and train\.tsv; give the file that is meant"):
        read(REVIEWS, tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": "ranking"}, "the kind is 'ranking'"),
        ({"kind": "entailment"}, "entailment needs 2 text column"),
        ({"kind": "multiple-choice"}, "needs columns of choices"),
        ({"labels": ("Yes", "yes")}, "two or more, all different"),
        ({"label": "Text"}, "each can be used once"),
        ({"metric": "pearson"}, "this task has accuracy, f1, matthews"),
        ({"regression": True, "labels": ("a", "b")}, "regression predicts a number"),
    ],
)
def test_a_task_that_makes_no_sense(fields, message):
    with pytest.raises(ValueError, match=message):
        Task(**{"kind": "classification", "text": "text"} | fields)
