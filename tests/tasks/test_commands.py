"""`gpt1 finetune`, `gpt1 evaluate` and `gpt1 predict`."""

import csv
import io
import json
import logging
import re
import sys

import pytest

from gpt1 import tasks
from gpt1.messages import PlainConsole
from gpt1.tasks.predicting.metrics import per_class
from gpt1.tasks.predicting.scoring import class_table
from tests.tasks import layouts
from tests.tasks.support import examples


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def moods(pretrained, tmp_path_factory):
    """A model that calls a review with "good" in it Happy, and one with "bad" Très triste."""
    folder, names = tmp_path_factory.mktemp("moods"), {"yes": "Happy", "no": "Très triste"}
    rows = [(one.texts[0], names[one.label]) for one in examples("classification", 480)]
    data = write_csv(folder / "reviews.csv", [("Review", "Mood"), *rows])
    task = tasks.Task("classification", "Review", "Mood")
    with pytest.MonkeyPatch.context() as patch:  # this runs before any test's own fixtures choose the backend
        patch.setenv("GPT1_BACKEND", "torch")
        tasks.finetune(task, data, folder / "model", model=pretrained, lr=0.01, batch_size=16)
    return folder / "model"


@pytest.mark.parametrize(
    ("options", "rows", "metric"),
    [
        ("classification", ["text,label", "a,x", "b,y"], "accuracy"),
        ("entailment --text p,h --label gold --metric f1", ["p;h;gold", "a;b;Yes", "a;c;no"], "f1"),
        ("similarity --text a --text b --regression", ["a;b;label", "a;b;1,5", "a;c;2"], "pearson"),
        ("multiple-choice --text q --choices x,y --labels 1,2", ["q,x,y,label", "a,b,c,1", "a,b,c,2"], "accuracy"),
        ("classification --header label,text", ["x\ta", "y\tb"], "accuracy"),
    ],
)
def test_finetune_on_your_own_file(gpt1, pretrained, tmp_path, options, rows, metric):
    (data := tmp_path / "data.txt").write_text("\n".join(rows))
    kind, *options = options.split()
    gpt1(
        "finetune", kind, data, *options, "--dev", data, "--model", pretrained, "--out", tmp_path / "out", "--epochs=1"
    )
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert (results["metric"], results["train"]["examples"]) == (metric, 2)
    assert json.loads(gpt1("evaluate", tmp_path / "out", data, "--json").out) == {"data": results["scores"]["dev"]}


def test_a_papers_task_from_training_to_a_glue_submission(gpt1, pretrained, tmp_path):
    data, out = layouts.write("cola", tmp_path / "CoLA"), tmp_path / "out"
    for printed in gpt1("finetune", "CoLA", data, "--model", pretrained, "--out", out), gpt1("evaluate", out, data):
        score = 100 * json.loads((out / "results.json").read_text())["matthews"]
        assert re.search(rf"matthews +majority +paper.*\n.*\n *dev +4 +0 +{score:.1f} +0\.0 +45\.4", printed.out)
    gpt1("predict", out, data, "--format", "glue", "--out", tmp_path / "CoLA.tsv")
    assert re.fullmatch(r"index\tprediction\n0\t[01]\n1\t[01]\n2\t[01]\n3\t[01]\n", (tmp_path / "CoLA.tsv").read_text())


def test_glue_scores_stay_within_their_bounds(gpt1, pretrained, tmp_path):
    data, out = layouts.write("stsb", tmp_path / "data"), tmp_path / "out"
    gpt1("finetune", "stsb", data, "--model", pretrained, "--out", out, "--epochs=1")
    predictor = tasks.load(out)
    predictor.score_mean = 99.0
    predictor.save_pretrained(out)
    printed = gpt1("predict", out, data, "--split", "dev", "--format", "glue").out
    assert printed == "index\tprediction\n" + "".join(f"{index}\t5.0\n" for index in range(4))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_predictions_keep_the_inputs_order_and_the_datas_names(gpt1, moods, tmp_path, suffix):
    unseen = examples("classification", 700, seed=1)  # more than one batch
    data = write_csv(tmp_path / "new.csv", [("id", "review"), *((f"r{n}", *one.texts) for n, one in enumerate(unseen))])
    ended = gpt1("predict", moods, data, "--out", out := tmp_path / f"out.{suffix}")
    assert "700 predictions; 0 inputs were cut" in ended.err
    assert out.read_bytes().startswith(b"\xef\xbb\xbf") == (suffix == "csv")
    lines = out.read_text("utf-8-sig").splitlines()
    rows = map(json.loads, lines) if suffix == "jsonl" else csv.DictReader(lines, delimiter=",\t"[suffix == "tsv"])
    assert [(row["id"], row["Review"], row["prediction"]) for row in rows] == [
        (f"r{n}", one.texts[0], "Happy" if one.label == "yes" else "Très triste") for n, one in enumerate(unseen)
    ]


def test_text_stays_text_in_a_spreadsheet(gpt1, moods, tmp_path):
    formulas, harmless = ["=1+1", "+A1", "-A1", "@SUM(A1)", "-2+3"], ["-5", 'a "b", c', "a\tb", "a\n=b", "né"]
    records = [{"id": text, "review": text} for text in [*formulas, *harmless, "a\r=b"]]
    (data := tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, records)))
    for format, separator in ("csv", ","), ("tsv", "\t"):
        printed = gpt1("predict", moods, data, "--format", format).out
        _, *rows = csv.reader(io.StringIO(printed, newline=""), delimiter=separator)
        expected = [*(f"'{text}" for text in formulas), *harmless, "a\n=b"]
        assert [row[:2] for row in rows] == [[text, text] for text in expected]
    rows = map(json.loads, gpt1("predict", moods, data, "--format", "jsonl").out.splitlines())
    assert [row["Review"] for row in rows] == [record["review"] for record in records]


@pytest.mark.parametrize("task", ["cola", "sst2", "race", "storycloze"])
def test_zero_shot(gpt1, pretrained, tmp_path, task):
    printed = gpt1("evaluate", pretrained, layouts.write(task, tmp_path), "--task", task).out
    assert "Zero-shot" in printed
    assert re.search(rf"dev +4 +0 +-?\d+\.\d +\d+\.0 +{tasks.TASKS[task].paper['']}", printed)


def test_a_predicted_choice_comes_with_its_text(gpt1, pretrained, tmp_path):
    printed = gpt1("predict", pretrained, layouts.write("storycloze", tmp_path), "--task=storycloze", "--format=jsonl")
    rows = [json.loads(line) for line in printed.out.splitlines()]
    assert [row["id"] for row in rows] == [f"story-{n}" for n in range(4)]
    assert {(row["prediction"], row["choice"]) for row in rows} <= {("1", "Good."), ("2", "Bad.")}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("finetune squad {data} --preset tiny --out {tmp}/out", "there is no task 'squad'"),
        ("finetune entailment {data} --preset tiny --out {tmp}/out", "entailment needs --text"),
        ("finetune classification {data} --preset tiny --out {tmp}/out", "line 1: no column is named 'text'"),
        ("finetune sst2 {tmp}/nowhere --preset tiny --out {tmp}/out", "nowhere does not exist"),
        ("finetune sst2 {tmp} --preset tiny --out {tmp}/out", "has no train split"),
        ("finetune sst2 {tmp}/nowhere --preset tiny --out {tmp}/out --device meta", "device is 'meta'"),
        ("predict {moods} {data} --device meta", "device is 'meta'"),
        ("evaluate {pretrained} {data}", "has not been fine-tuned; to try it zero-shot, name a task with --task"),
        ("evaluate {pretrained} {data} --task mrpc", "mrpc has no zero-shot heuristic"),
        ("evaluate {pretrained} {data} --task sst2 --threshold -3", "a threshold is only for zero-shot cola"),
        ("evaluate {pretrained} {data} --task cola --threshold nan", "threshold is nan"),
        ("evaluate {pretrained} {data} --task cola --threshold 3", "threshold is 3.0"),
        ("predict {pretrained} {data} --task cola --lines", "zero-shot cola needs --threshold"),
        ("evaluate nobody/nothing {data}", "is not a folder, and the hub did not supply it"),
        ("evaluate {moods} {data} --task sst2", "was fine-tuned for custom, not for sst2"),
        ("evaluate {moods} {data}", "line 2: 'Mood' is 'Cross'; it must be one of Happy, Très triste"),
        ("evaluate {moods} {tmp}", "has no dev or test split to score"),
        ("predict {moods} {data} --out {data}", "is the input"),
        ("predict {moods} {data} --out {tmp}/out.xlsx", "name a .csv, .tsv, .json or .jsonl file"),
        ("predict {moods} {data} --out {tmp}/out.parquet", "name a .csv, .tsv, .json or .jsonl file"),
        ("predict {moods} {data} --encoding klingon", "'klingon' is not the name of a text encoding"),
        ("reproduce {tmp} --out {tmp}/out", "has no folder that is named after a task"),
        ("reproduce {tmp} --seeds many", "seeds is 'many'"),
        ("predict {moods} {data} --format xml", "format is 'xml'"),
    ],
)
def test_a_mistake_ends_in_one_line(gpt1, pretrained, moods, tmp_path, command, message):
    data = write_csv(tmp_path / "data.csv", [("Review", "Mood"), ("bad", "Cross")])
    before, paths = data.read_bytes(), {"data": data, "tmp": tmp_path, "pretrained": pretrained, "moods": moods}
    status = gpt1(*(word.format(**paths) for word in command.split()), status=None).status
    assert re.fullmatch(f"error: .*{re.escape(message)}.*", status)
    assert (list(tmp_path.iterdir()), data.read_bytes()) == ([data], before)


def test_an_empty_text_keeps_its_row(gpt1, moods, tmp_path):
    (data := tmp_path / "new.csv").write_text('review\ngood\n""\nbad\n')
    gpt1("predict", moods, data, "--out", tmp_path / "p.json")
    rows = json.loads((tmp_path / "p.json").read_text("utf-8"))
    assert [(row["id"], row["Review"]) for row in rows] == [("0", "good"), ("1", ""), ("2", "bad")]


@pytest.mark.parametrize(
    ("name", "flags", "first"), [("new.txt", [], "good, a cat"), ("new.csv", ["--lines"], "review")]
)
def test_one_input_a_line(gpt1, moods, tmp_path, name, flags, first):
    (tmp_path / name).write_bytes(f'{first}\r\n\r\n"bad\tmat\r\n\r\n'.encode())
    rows = map(json.loads, gpt1("predict", moods, tmp_path / name, "--format=jsonl", *flags).out.splitlines())
    assert [row["Review"] for row in rows] == [first, "", '"bad\tmat']


def test_a_line_that_spells_the_columns_name_is_no_header(gpt1, moods, tmp_path):
    lines = ["great film", "loved it", "Review", "bad", "awful"]
    for name in "new.txt", "new.csv":
        (tmp_path / name).write_text("\n".join(lines))
    assert "pass --lines" in gpt1("predict", moods, tmp_path / "new.csv", status=None).status
    for arguments in [tmp_path / "new.txt"], [tmp_path / "new.csv", "--lines"]:
        rows = map(json.loads, gpt1("predict", moods, *arguments, "--format=jsonl").out.splitlines())
        assert [row["Review"] for row in rows] == lines


def test_predictions_have_each_probability_and_the_inputs_own_columns(gpt1, moods, tmp_path):
    own = {"stars": 4.5, "prediction": "mine", "tags": ["=a"], "Mood": "?"}
    (data := tmp_path / "new.jsonl").write_text(
        json.dumps({"review": "the good cat", **own}) + '\n{"review": "a bad dog"}'
    )
    happy, sad = map(json.loads, gpt1("predict", moods, data, "--format=jsonl").out.splitlines())
    assert happy["p_Happy"] == happy["confidence"] == pytest.approx(1 - happy["p_Très triste"], abs=2e-4)
    assert sad["p_Très triste"] == sad["confidence"] > 0.5
    assert [happy[name] for name in ("stars", "input_prediction", "tags", "Mood")] == list(own.values())
    header, *rows = csv.reader(gpt1("predict", moods, data, "--format=csv").out.splitlines())
    assert header[:6] == ["id", "Review", "prediction", "confidence", "p_Happy", "p_Très triste"]
    assert [row[6:] for row in rows] == [["?", "4.5", "mine", '["=a"]'], [""] * 4]


def test_a_row_from_python_is_read_by_its_columns(moods):
    predictor, texts = tasks.load(moods), ["the good cat", "a bad dog", ""]
    expected = predictor.predict(texts)
    assert [prediction.label for prediction in expected[:2]] == ["Happy", "Très triste"]
    assert predictor.predict([{"stars": 1, "review": text or float("nan")} for text in texts]) == expected
    with pytest.raises(TypeError, match="not one mapping"):
        predictor.predict({"review": texts})
    with pytest.raises(ValueError, match="example 0: no column is named 'Review'"):
        predictor.predict([{"text": "good"}])
    frame = pytest.importorskip("pandas").DataFrame({"review": [*texts[:2], None]})
    assert predictor.predict(frame) == predictor.predict(frame["review"]) == expected


def test_precision_recall_and_confusions(gpt1, moods, tmp_path):
    rows = [("the good cat", "Happy")] * 3 + [("the good cat", "Très triste"), ("a bad dog", "Très triste")]
    data = write_csv(tmp_path / "data.csv", [("Review", "Mood"), *rows])
    classes = json.loads(gpt1("evaluate", moods, data, "--json", "--per-class").out)["data"]["classes"]
    predicted = {"Happy": 1, "Très triste": 1}
    assert classes["Très triste"] == {"examples": 2, "precision": 1, "recall": 0.5, "f1": 2 / 3, "predicted": predicted}
    assert re.search(
        r"as Happy +as Très triste.*\n.*\n *Happy +3 +75.0 +100.0 +85.7 +3 +0", gpt1("evaluate", moods, data).out
    )


def test_many_classes_show_their_commonest_mistake(capsys):
    labels = list("abcdefghij")
    truth = [tasks.Example(("",), label) for label in "aaaab"]
    PlainConsole().print(class_table("dev", per_class(labels, truth, [tasks.Prediction(x, 1, False) for x in "ajjcb"])))
    assert re.search(r"a +4 +100.0 +25.0 +40.0 +j \(2\)", capsys.readouterr().out)


@pytest.mark.skipif(sys.platform == "win32", reason="has an escape in a file's name")
def test_a_terminal_escape_is_shown_and_never_sent(gpt1, pretrained, tmp_path, monkeypatch, caplog):
    escape = "\x1b]0;x\x07\x9b"
    rows = [("text", "label"), (f"a{escape}", f"x{escape}"), ("", "y"), ("b", "y")]
    data, out = write_csv(tmp_path / f"d{escape}.csv", rows), tmp_path / f"out{escape}"
    monkeypatch.setattr(logging.getLogger("gpt1"), "handlers", [logging.lastResort])  # as where pytest has none
    ended = [gpt1("finetune", "classification", data, "--model", pretrained, "--out", out, "--epochs=1")]
    ended += [gpt1("evaluate", out, data), gpt1("evaluate", out, f"{data}.gone", status=None)]
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True, raising=False)
    ended.append(gpt1("predict", out, data))
    for printed in (f"{status}{out}{err}" for status, out, err in ended):
        assert r"\x1b]0;x\x07\x9b" in printed and not set(printed) & set("\x1b\x07\x9b")


def test_each_command_takes_an_encoding(gpt1, pretrained, tmp_path):
    (data := tmp_path / "data.csv").write_text("text,label\ngood,좋음\nbad,나쁨\n", "cp949")
    gpt1(
        "finetune", "classification", data, "--dev", data, "--model", pretrained, "--out", tmp_path, "--encoding=cp949"
    )
    assert "좋음" in gpt1("evaluate", tmp_path, data, "--encoding=cp949").out
    assert gpt1("predict", tmp_path, data, "--encoding=cp949").out.endswith("나쁨\n")


@pytest.mark.parametrize(
    "command",
    [
        "pretrain {file} --model {model} --out {tmp}/out --steps=1 --context=8 --batch-size=2 --held-out=0",
        "perplexity {model} {file}",
        "generate {model} --prompts {file} --max-new-tokens=1",
        "reproduce {tmp} --model {model} --out {tmp}/out --epochs=1",
    ],
    ids=lambda command: command.split()[0],
)
def test_so_does_every_other_command_that_reads_text(gpt1, pretrained, tmp_path, command):
    (file := tmp_path / "SST-2/train.tsv").parent.mkdir()
    file.write_text("sentence\tlabel\n" + "the cat 좋은 영화\t1\na bad dog\t0\n" * 3, "cp949")
    words = [word.format(file=file, model=pretrained, tmp=tmp_path) for word in command.split()]
    assert "name its encoding with --encoding" in gpt1(*words, status=None).status
    gpt1(*words, "--encoding=cp949")


def test_the_flags_for_gpus_reach_the_loop(gpt1, pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr("gpt1.tasks.finetuning.run.train", lambda *arguments: sys.exit(arguments[-1]))
    command = ["finetune", "rte", layouts.write("rte", tmp_path / "data"), "--model", pretrained, "--out", tmp_path]
    for flags in [], ["--no-cuda-graph", "--ddp-graph", "--bf16-allreduce"]:
        options = gpt1(*command, *flags, status=None).status
        assert [not options.cuda_graph, options.ddp_graph, options.bf16_allreduce] == [bool(flags)] * 3


def test_a_label_beyond_the_locales_alphabet_is_shown_escaped(gpt1, moods, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii", write_through=True))
    gpt1("evaluate", moods, moods.parent / "reviews.csv")
    assert rb"Tr\xe8s triste" in printed.getvalue()
