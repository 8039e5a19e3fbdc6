"""Parquet, Arrow and Excel files, tables in memory, and the hub's layout of GLUE."""

import re
import sys

import pytest

from gpt1 import tasks
from gpt1.data import Corpus
from gpt1.io.columns import Columns
from gpt1.io.frames import class_names
from gpt1.io.table import read_rows
from gpt1.tasks.reading.examples import read_files
from gpt1.tasks.reading.splits import read_splits

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
openpyxl = pytest.importorskip("openpyxl")

TASK = tasks.Task("classification", "text")
RECORDS = [{"Text": "A café,\ntwo lines", "label": 1}, {"Text": None, "label": 0}, {"Text": "007", "label": 1}]
TABLE = pyarrow.Table.from_pylist(RECORDS)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def saved(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.Table.from_pylist(records)
    if path.suffix == ".xlsx":
        return workbook(path, data=[list(records[0]), *(list(record.values()) for record in records)])
    if path.suffix == ".parquet":
        parquet.write_table(table, path)
    else:
        with (pyarrow.ipc.new_file if path.suffix == ".feather" else pyarrow.ipc.new_stream)(
            path, table.schema
        ) as file:
            file.write(table)
    return path


FORMS = {
    **{
        name: lambda folder, name=name: saved(folder / name, RECORDS)
        for name in ("a.parquet", "a.arrow", "a.feather", "a.xlsx")
    },
    "dicts": lambda _: RECORDS,
    "generator": lambda _: iter(RECORDS),
    "Arrow table": lambda _: TABLE,
    "pandas": lambda _: pytest.importorskip("pandas").DataFrame(RECORDS).astype({"label": float}),
    "pandas, nullable": lambda _: pytest.importorskip("pandas").DataFrame(RECORDS).convert_dtypes(),
    "datasets": lambda _: pytest.importorskip("datasets").Dataset(TABLE),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_is_a_task_and_a_corpus(form, tmp_path):
    examples = tasks.read(tasks.Task("classification", "text", labels=("0", "1")), form(tmp_path))
    assert [(*one.texts, one.label) for one in examples] == [("A café,\ntwo lines", "1"), ("", "0"), ("007", "1")]
    corpus = Corpus(form(tmp_path))
    assert "".join(corpus.texts()) == "".join(corpus.texts()) == "A café,\ntwo lines\n007\n"


def test_a_table_in_memory_has_a_fingerprint():
    assert Corpus(RECORDS).fingerprint == Corpus(TABLE).fingerprint != Corpus(RECORDS[:1]).fingerprint


def test_a_corpus_folder_s_tables_are_read_where_it_has_no_text(tmp_path):
    saved(tmp_path / "data/train-00000-of-00001.parquet", [{"text": "a row"}])
    (tmp_path / "README.md").write_text("a card")
    assert "".join(Corpus(tmp_path).texts()) == "a row\n"
    (licence := tmp_path / "LICENSE").write_text("terms")
    assert "".join(Corpus(tmp_path).texts()) == "a row\n"
    licence.unlink()
    (tmp_path / "book.txt").write_text("a book")
    assert "".join(Corpus(tmp_path).texts()) == "a card\na book\n"


def test_a_workbook_as_people_keep_it(tmp_path, caplog):
    rows = [["Reviews"], [], [None, "Text", "Label"], [None, "good", True], [], [None, 12, False], [None, None, None]]
    path = workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=rows)
    assert [(*one.texts, one.label) for one in tasks.read(TASK, path)] == [("good", "true"), ("12", "false")]
    assert [one.texts for one in tasks.read(TASK, path, labelled=False)] == [("good",), ("",), ("12",)]
    assert "reading 'data'" in caplog.text and "skipped 1 row(s) above the header" in caplog.text
    assert read_files(TASK, path, None, False, None)[0][1] == {"label": True}  # the margin is no column


def test_a_formula_without_a_value_is_empty_and_counted(tmp_path, caplog):
    path = workbook(tmp_path / "a.xlsx", data=[["text"], ["good"], ["#N/A"], ["bad"], ["=UPPER(A2)"]])
    assert "".join(Corpus(path).texts()) == "good\nbad\n"
    assert re.search(r"read 2 failed or unsaved formula.* row 3", caplog.text)
    assert [one.texts for one in tasks.read(TASK, path, labelled=False)] == [("good",), ("",), ("bad",), ("",)]


def test_a_cell_that_spells_the_columns_name_is_no_header(tmp_path):
    with pytest.raises(ValueError, match="no column is named 'text'"):
        tasks.read(TASK, workbook(tmp_path / "a.xlsx", data=[["good"], ["Text"], ["bad"]]), labelled=False)


def test_class_names_come_with_the_rows(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([{"text": "a", "Label": 1, "tags": [0]}, {"text": "b", "Label": -1, "tags": []}])
    rows = rows.cast_column("Label", datasets.ClassLabel(names=["bad", "good"]))
    for table in rows, rows.to_iterable_dataset(), rows.data.table:
        assert class_names(table) == {"Label": ["bad", "good"]}
    assert class_names(TABLE) == class_names(RECORDS) == class_names(TABLE.to_pandas()) == {}
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path)
    for path in tmp_path / "a.parquet", *tmp_path.glob("*.arrow"):
        found = [(row.cells["label"], row.class_names) for row in read_rows(path, Columns(["text"], ["label"]))]
        assert found == [(label, {"label": ["bad", "good"]}) for label in (1, -1)]


def test_two_columns_of_one_name_in_memory():
    frame = pytest.importorskip("pandas").DataFrame([["a", "b"]], columns=["text", "text"])
    for table in frame, pyarrow.table([["a"], ["b"]], names=["text", "text"]):
        with pytest.raises(ValueError, match="2 columns are named 'text'"):
            tasks.read(TASK, table, labelled=False)


@pytest.mark.parametrize(
    ("name", "library"), [("a.parquet", "pyarrow"), ("a.arrow", "pyarrow"), ("a.xlsx", "openpyxl")]
)
def test_a_damaged_file_and_a_missing_extra_are_named(tmp_path, monkeypatch, name, library):
    path = saved(tmp_path / name, RECORDS)
    with pytest.raises(ValueError, match=rf"{name}, row .: no column is named 'review'; there are 'Text', 'label'"):
        tasks.read(tasks.Task("classification", "review"), path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        tasks.read(TASK, path)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ValueError, match=rf"{name} needs .* 'gpt1\[{'excel' if 'xlsx' in name else 'parquet'}\]'"):
        tasks.read(TASK, path)


PAIR = ("sentence1", "sentence2")
HUB = {  # the text columns, the labels as stored, and the labels as read
    "cola": (("sentence",), [0, 1], ["0", "1"]),
    "sst2": (("sentence",), [0, 1], ["0", "1"]),
    "mrpc": (PAIR, [0, 1], ["0", "1"]),
    "stsb": (PAIR, [0.5, 5.0], [0.5, 5.0]),
    "qqp": (("question1", "question2"), [0, 1], ["0", "1"]),
    "qnli": (("question", "sentence"), [0, 1], ["entailment", "not_entailment"]),
    "rte": (PAIR, [0, 1], ["entailment", "not_entailment"]),
    "mnli": (("premise", "hypothesis"), [0, 1, 2], ["entailment", "neutral", "contradiction"]),
    "snli": (("premise", "hypothesis"), [0, -1, 1, 2], ["entailment", "neutral", "contradiction"]),
}


@pytest.mark.parametrize("name", HUB)
def test_the_hubs_layout(name, tmp_path):
    (columns, stored, labels), task = HUB[name], tasks.TASKS[name]
    for split in ["train", "test", *(dev.replace("dev", "validation") for dev in task.dev)]:
        hidden = [type(label)(-1) for label in stored]
        records = [
            {column: f"{split} {column}" for column in columns} | {"label": label, "idx": 10 + number}
            for number, label in enumerate(hidden if split == "test" else stored)
        ]
        saved(tmp_path / f"{split}-00000-of-00002.parquet", records[:1])
        saved(tmp_path / f"{split}-00001-of-00002.parquet", records[1:])
    splits = read_splits(task, tmp_path)
    assert (list(splits.dev), splits.test) == (list(task.dev), {})
    assert all([one.label for one in part] == labels for part in (splits.train, *splits.dev.values()))
    first = tasks.read(task, tmp_path, "test", labelled=False)[0]
    assert (first.id, first.texts) == ("10", tuple(f"test {column}" for column in columns))
    with pytest.raises(ValueError, match="every label is -1, which marks a hidden one"):
        tasks.read(task, tmp_path, "test")


def test_minus_one_is_still_a_class_of_your_own():
    assert [one.label for one in tasks.read(TASK, [{"text": "a", "label": -1}, {"text": "b", "label": 1}])] == [
        "-1",
        "1",
    ]


def test_a_dataset_dict_in_memory_and_on_disk(pretrained, tmp_path):
    datasets = pytest.importorskip("datasets")
    hidden = datasets.Dataset.from_list([{"Text": "a", "label": -1}])
    splits = datasets.DatasetDict(train=datasets.Dataset(TABLE), validation=datasets.Dataset(TABLE[:2]), test=hidden)
    results = tasks.finetune(TASK, splits, tmp_path / "out", model=pretrained, epochs=1)
    assert (results["train"]["examples"], results["split"], results["scores"]["dev"]["examples"]) == (3, "dev", 2)
    splits.save_to_disk(tmp_path / "saved")
    predictor = tasks.load(tmp_path / "out")
    assert tasks.evaluate(predictor, splits) == tasks.evaluate(predictor, tmp_path / "saved") == results["scores"]
    assert tasks.evaluate(predictor, tmp_path / "saved/validation") == {"validation": results["scores"]["dev"]}
