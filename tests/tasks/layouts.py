"""Made-up rows in the layout of each of the 12 tasks' publishers, with their quirks."""

import json

OPENS, CLOSES = '"The cat sat, she said.', 'A dog ran off."'  # read as CSV, one cell that runs over three rows
PAIRS = [(OPENS, "It sat."), ("The sun rose.", "It is day."), ("Rain fell.", CLOSES), ("It's late.", "Go home.")]
NLI = ["entailment", "neutral", "contradiction", "neutral"]
TWO_WAY = ["entailment", "not_entailment"] * 2
PARSES = "sentence1_binary_parse sentence2_binary_parse sentence1_parse sentence2_parse"

LABELS = {
    **{task: list("1010") for task in ("cola", "sst2", "mrpc", "qqp")},
    "stsb": [5.0, 3.8, 0.0, 1.25],
    "mnli": NLI,
    "qnli": TWO_WAY,
    "rte": TWO_WAY,
    "snli": NLI,
    "scitail": ["entails", "neutral"] * 2,
    "race": list("ADBC"),
    "storycloze": list("1221"),
}


def expected(task):
    """Each row's texts, choices and label."""
    rows = zip(PAIRS, LABELS[task], strict=True)
    if task == "race":
        return [((a + "\nThe end.", b), ("one", "two", "three", "four"), label) for (a, b), label in rows]
    if task == "storycloze":
        return [((a, b, "Then.", "Next."), ("Good.", "Bad."), label) for (a, b), label in rows]
    return [(pair[: 1 if task in ("cola", "sst2") else 2], (), label) for pair, label in rows]


def write(task, folder):
    for name, content in _files(task).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode())
    return folder


def _files(task):
    def lines(header, row, quote=str):
        numbered = enumerate(zip(PAIRS, LABELS[task], strict=True))
        rows = [row.format(n=n, a=quote(a), b=quote(b), y=y) for n, ((a, b), y) in numbered]
        return "\n".join([header, *rows] if header else rows)

    def tsv(header, row, quote=str):
        return lines(header.replace(" ", "\t").replace("~", " "), row.replace(" ", "\t").replace("~", " "), quote)

    def glue(content):
        return {"train.tsv": content + "\n", "dev.tsv": content}

    if task == "cola":
        return glue(tsv("", "gj04 {y}  {a}")) | {"test.tsv": tsv("index sentence", "{n} {a}")}
    if task == "sst2":
        return glue(tsv("sentence label", "{a}~ {y}")) | {"test.tsv": tsv("index sentence", "{n} {a}")}
    if task == "mrpc":
        return glue(tsv("\ufeffQuality #1~ID #2~ID #1~String #2~String", "{y} 70{n} 80{n} {a} {b}"))
    if task == "stsb":
        header = "index genre filename year old_index source1 source2 sentence1 sentence2 score"
        return glue(tsv(header, "{n} main-news MSRpar 2012 000{n} none none {a} {b} {y:.3f}"))
    if task == "qqp":
        content = tsv("id qid1 qid2 question1 question2 is_duplicate", "{n} 1{n} 2{n} {a} {b} {y}", _quoted)
        return glue(content.replace("\n", "\r\n"))
    if task in ("qnli", "rte"):
        names = "question sentence" if task == "qnli" else "sentence1 sentence2"
        return glue(tsv(f"index {names} label", "{n} {a} {b} {y}"))
    if task == "mnli":
        start, row = f"index promptID pairID genre {PARSES} sentence1 sentence2", "{n} 7 7e slate () () () () {a} {b}"
        dev = tsv(f"{start} label1 label2 label3 label4 label5 gold_label", row + " neutral" * 5 + " {y}")
        train = tsv(f"{start} label1 gold_label", row + " neutral {y}")
        return {"train.tsv": train, "dev_matched.tsv": dev, "dev_mismatched.tsv": dev}
    if task == "snli":
        jsonl = lines("", '{{"gold_label": "{y}", "sentence1": {a}, "sentence2": {b}, "pairID": "p{n}"}}', json.dumps)
        header = f"gold_label {PARSES} sentence1 sentence2 captionID pairID label1 label2 label3 label4 label5"
        text = tsv(header, "{y} () () () () {a} {b} c{n} p{n} neutral    ")
        return {"snli_1.0_train.jsonl": jsonl, "snli_1.0_dev.txt": text, "snli_1.0_test.jsonl": jsonl}
    if task == "scitail":
        return {f"tsv_format/scitail_1.0_{split}.tsv": tsv("", "{a} {b} {y}") for split in ("train", "dev", "test")}
    if task == "race":
        names = ["high/2.txt", "high/10.txt", "middle/2.txt", "middle/10.txt"]
        return {
            f"{split}/{name}": json.dumps({"answers": [y], "options": [choices], "questions": [b], "article": a})
            for split in ("train", "dev")
            for name, ((a, b), choices, y) in zip(names, expected(task), strict=True)
        }
    sentences = ",".join(f"InputSentence{n}" for n in "1234")
    header = f"InputStoryid,{sentences},RandomFifthSentenceQuiz1,RandomFifthSentenceQuiz2,AnswerRightEnding"
    content = lines(header, "story-{n},{a},{b},Then.,Next.,Good.,Bad.,{y}", _quoted)
    return {f"cloze_test_{split}__spring2016 - cloze_test_ALL_{split}.csv": content for split in ("val", "test")}


def _quoted(text):
    return '"' + text.replace('"', '""') + '"' if '"' in text else text
