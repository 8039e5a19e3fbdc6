"""The 12 tasks: on made-up rows in their layouts, and with GPT1_TEST_DATA on the real files."""

import csv
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

import gpt1
from gpt1 import tasks
from gpt1.tasks.finetuning.job import TaskJob
from gpt1.tasks.finetuning.settings import Settings
from gpt1.tasks.predicting.packing import in_runs, pack
from gpt1.tasks.predicting.sequences import Specials, encode
from gpt1.tasks.reading.splits import read_splits
from tests.tasks import layouts

# The folder, the paper's metric, and the rows of each split that a run on the real files scores.
REAL = {
    "cola": ("CoLA", "matthews", {"dev": 1043}),
    "sst2": ("SST-2", "accuracy", {"dev": 872}),
    "mrpc": ("MRPC", "f1", {"dev": 408}),
    "stsb": ("STS-B", "pearson", {"dev": 1500}),
    "qqp": ("QQP", "f1", {"dev": 9}),
    "mnli": ("MNLI", "accuracy", {"dev_matched": 5, "dev_mismatched": 5}),
    "qnli": ("QNLI", "accuracy", {"dev": 5732}),
    "rte": ("RTE", "accuracy", {"dev": 277}),
    "snli": ("SNLI", "accuracy", {"dev": 10, "test": 10}),
    "scitail": ("SciTail", "accuracy", {"held_out": 261, "test": 2126}),
    "race": ("RACE", "accuracy", {"dev": 833, "dev/high": 429, "dev/middle": 404}),
    "storycloze": ("StoryCloze", "accuracy", {"held_out": 374, "test": 1871}),
}


def test_there_are_twelve_each_with_the_papers_metric():
    assert {name: task.metric for name, task in tasks.TASKS.items()} == {name: row[1] for name, row in REAL.items()}
    with pytest.raises(ValueError, match="there is no task 'squad'; the tasks are cola, sst2"):
        tasks.read("squad", ".")


@pytest.mark.parametrize("task", REAL)
def test_every_row_of_a_layout_is_intact(task, tmp_path):
    layouts.write(task, tmp_path)
    for split in [*tasks.TASKS[task].dev, "test" if task == "storycloze" else "train"]:
        found = tasks.read(REAL[task][0], tmp_path, split)
        assert [(one.texts, one.choices, one.label) for one in found] == layouts.expected(task)


@pytest.mark.parametrize("task", REAL)
def test_each_layout_trains_and_evaluates(task, pretrained, tmp_path):
    folder = layouts.write(task, tmp_path / "data")
    results = tasks.finetune(task, folder, tmp_path / "out", model=pretrained, epochs=1)
    scores = tasks.evaluate(tasks.load(tmp_path / "out"), folder)
    assert scores == {split: figures for split, figures in results["scores"].items() if split != "held_out"}
    assert scores[results["split"]]["examples"] == 4
    assert {round(100 * figures["paper"], 1) for figures in scores.values()} == set(tasks.TASKS[task].paper.values())


def test_ragged_snli_rows_and_those_without_a_gold_label(tmp_path, caplog):
    def row(*labels):
        return "\t".join(["0", "c", "p", "()", "()", "()", "()", "A man.", "A person.", *labels]) + "\n"

    header = f"index captionID pairID {layouts.PARSES} sentence1 sentence2 label1 gold_label\n".replace(" ", "\t")
    rows = row("neutral", "neutral") + row(*["neutral"] * 5, "-") + row(*["neutral"] * 5, "entailment")
    (tmp_path / "train.tsv").write_text(header + rows)
    assert [one.label for one in tasks.read("snli", tmp_path)] == ["neutral", "entailment"]
    assert "skipped 1 row(s) labelled '-'" in caplog.text
    assert "train.tsv, line 3" in caplog.text
    assert len(tasks.read("snli", tmp_path, labelled=False)) == 3  # each row still gets a prediction


def test_a_race_article_with_an_answer_missing(tmp_path):
    (tmp_path / "1.txt").write_text('{"article": "a", "questions": ["q", "r"], "options": [[], []], "answers": ["A"]}')
    with pytest.raises(ValueError, match=r"1\.txt, line 1: there are 2 questions, 2 options, 1 answers"):
        tasks.read("race", tmp_path)


@pytest.mark.parametrize(
    ("task", "path", "split", "rows"),
    [
        ("cola", "CoLA", "train", {"1": 6023, "0": 2528}),
        ("cola", "CoLA", "dev", {"1": 721, "0": 322}),
        ("cola", "CoLA/original", "train", 8551),
        ("cola", "CoLA/original", "dev", 527 + 516),
        ("sst2", "SST-2", "train", {"1": 37569, "0": 29780}),
        ("sst2", "SST-2", "dev", {"1": 444, "0": 428}),
        ("sst2", "SST-2", "test", {None: 1821}),
        ("mrpc", "MRPC", "train", {"1": 2474, "0": 1194}),
        ("mrpc", "MRPC", "dev", {"1": 279, "0": 129}),
        ("stsb", "STS-B", "train", 5749),
        ("stsb", "STS-B", "dev", 1500),
        ("rte", "RTE", "train", {"entailment": 1249, "not_entailment": 1241}),
        ("rte", "RTE", "dev", {"entailment": 146, "not_entailment": 131}),
        ("qnli", "QNLI", "train", 5),
        ("qnli", "QNLI", "dev", {"entailment": 2866, "not_entailment": 2866}),
        ("qnli", "QNLI/v2", "dev", {"entailment": 2702, "not_entailment": 2761}),
        ("qqp", "QQP", "train", 9),
        ("mnli", "MNLI", "train", 6),
        ("snli", "SNLI", "train", 10),
        ("snli", "SNLI/snli_1.0_dev.txt", None, 10),
        ("snli", "SNLI/snli_1.0_test.txt", None, 10),
        ("scitail", "SciTail", "dev", {"entails": 657, "neutral": 647}),
        ("scitail", "SciTail", "test", {"entails": 842, "neutral": 1284}),
        ("race", "RACE", "train", 1345 + 1223),
        ("race", "RACE/dev", None, 833),
        ("race", "RACE/dev/middle", None, 404),
        ("storycloze", "StoryCloze", "dev", {"1": 962, "2": 909}),
        ("storycloze", "StoryCloze", "test", {"1": 960, "2": 911}),
    ],
)
def test_real_row_counts(data, task, path, split, rows):
    examples = tasks.read(task, data / "tasks" / path, split, labelled=rows != {None: 1821})
    assert (len(examples) if isinstance(rows, int) else Counter(one.label for one in examples)) == rows


@pytest.mark.parametrize("task", ["qnli", "qqp", "mnli", "snli"])
def test_real_samples_have_16_rows_of_each_class(data, task):
    files = list((data / "tasks" / REAL[task][0]).glob("k-shot/*/*.tsv"))
    assert len(files) == 10
    for file in files:
        assert Counter(one.label for one in tasks.read(task, file)) == dict.fromkeys(tasks.TASKS[task].labels, 16)


@pytest.mark.parametrize(
    ("task", "columns"),
    [("cola", [3]), ("mrpc", [3, 4]), ("stsb", [7, 8]), ("rte", [1, 2]), ("qnli", [1, 2]), ("qqp", [3, 4])],
)
def test_real_texts_keep_their_quotes(data, task, columns):
    files = list((data / "tasks" / REAL[task][0]).rglob("*.tsv"))
    assert files
    for file in files:
        with file.open(encoding="utf-8", newline="") as lines:
            rows = list(
                csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_MINIMAL if task == "qqp" else csv.QUOTE_NONE)
            )
        texts = [tuple(row[column].strip() for column in columns) for row in rows[task != "cola" :]]
        assert [one.texts for one in tasks.read(task, file)] == texts, file


@pytest.fixture(scope="module")
def english(data, tmp_path_factory):
    """Random weights, so large that the predictions vary, and a vocabulary in which the real texts are short."""
    folder = tmp_path_factory.mktemp("english")
    tokenizer = gpt1.Tokenizer.train((one.texts[0] for one in tasks.read("rte", data / "tasks/RTE", "dev")), 2000)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    gpt1.GPT(gpt1.Config(len(tokenizer), 80, n_embd=16, n_layer=1, n_head=1, initializer_range=1)).save_pretrained(
        folder
    )
    return folder


def textbook(metric, truth, predicted):
    """Matthews' coefficient of two classes is the correlation of their 0s and 1s."""
    if metric == "accuracy":
        return np.mean(np.equal(truth, predicted))
    truth, predicted = np.array(truth, float), np.array(predicted, float)
    if metric == "f1":
        return 2 * truth @ predicted / (truth.sum() + predicted.sum())
    return np.corrcoef(truth, predicted)[0, 1]


@pytest.mark.parametrize("task", REAL)
def test_real_files_train_and_evaluate(data, task, english, tmp_path):
    folder, metric, rows = REAL[task]
    context = 80 if tasks.TASKS[task].choices else 16  # the longest answer has to fit
    results = tasks.finetune(
        task, data / "tasks" / folder, tmp_path, model=english, epochs=1, limit=32, context=context
    )
    assert {split: figures["examples"] for split, figures in results["scores"].items()} == rows
    splits = read_splits(tasks.TASKS[task], data / "tasks" / folder)
    scored = (splits.dev | splits.test)[results["split"]]
    truth, predicted = [one.label for one in scored], [one.label for one in tasks.load(tmp_path).predict(scored)]
    assert len(set(predicted)) > 1 or len(scored) <= 10  # or the metrics would be trivial
    assert results[metric] == pytest.approx(textbook(metric, truth, predicted), abs=1e-9)
    assert results["train"]["split"] == ("dev" if "held_out" in rows else "train")


@pytest.mark.parametrize("task", ["sst2", "mrpc", "rte", "storycloze"])
def test_on_a_gpu_an_epoch_takes_few_shapes_with_little_padding(data, task):
    splits = read_splits(tasks.TASKS[task], data / "tasks" / REAL[task][0])
    tokenizer = gpt1.Tokenizer.from_pretrained(data / "vocab")
    encoded = encode(splits.task, splits.train, tokenizer, Specials(1, 2, 3), 512)
    job = TaskJob(mock.Mock(**{"world.device.type": "cuda"}), None, encoded, {}, Settings())
    batches = [job.collate(job.examples(step)) for step in range(job.steps_per_epoch)]
    signatures = Counter(tuple(tensor.shape for tensor in batch.values()) for batch in batches)
    covered = sum(count for _, count in signatures.most_common(8)) / len(batches)
    padding = 1 - sum(one.size for one in encoded) / sum(batch["input_ids"].numel() for batch in batches)
    print(f"{len(signatures)} signatures; 8 cover {covered:.1%} of the steps; {padding:.1%} padding")
    assert covered >= 0.98 and padding <= 0.15


@pytest.mark.parametrize("task", ["sst2", "mrpc"])
def test_real_batches_are_under_a_tenth_padding(data, task, device):
    splits = read_splits(tasks.TASKS[task], data / "tasks" / REAL[task][0])
    tokenizer = gpt1.Tokenizer.from_pretrained(data / "vocab")
    encoded = encode(splits.task, splits.train[:6400], tokenizer, Specials(1, 2, 3), 512)
    for batches in [encoded[start : start + 32] for start in range(0, len(encoded), 32)], in_runs(encoded, device):
        computed = sum(pack(batch)["input_ids"].numel() for batch in batches)
        assert sum(one.size for one in encoded) > 0.9 * computed
