"""The paper's 12 tasks, in their publishers' layouts, with the scores of its Tables 2 to 4."""

from pathlib import Path

from gpt1.io.columns import plain
from gpt1.tasks.task import Task

_PAIR = ("sentence1", "sentence2")
_BINARY = ("0", "1")
_TWO_WAY = ("entailment", "not_entailment")
_THREE_WAY = ("contradiction", "entailment", "neutral")
_SPLITS = ("train", "dev", "test")

# fmt: off
TASKS = {task.name: task for task in (
    Task(
        "classification", ("sentence",), labels=_BINARY, header=("source", "label", "mark", "sentence"),
        files={"train": ("**/in_domain_train.tsv",), "dev": ("**/*_domain_dev.tsv",)},
        class_names=("unacceptable", "acceptable"),
        name="cola", metric="matthews", glue=True, zero_shot="threshold", paper={"": 45.4},
    ),
    Task(
        "classification", ("sentence",), labels=_BINARY, class_names=("negative", "positive"),
        name="sst2", glue=True, zero_shot="very", paper={"": 91.3},
    ),
    Task(
        "similarity", ("#1 String", "#2 String"), "Quality", labels=_BINARY,
        class_names=("not_equivalent", "equivalent"),
        name="mrpc", metric="f1", glue=True, paper={"": 82.3},
    ),
    Task(
        "similarity", _PAIR, "score", regression=True, bounds=(0, 5),
        name="stsb", glue=True, paper={"": 82.0},
    ),
    Task(
        "similarity", ("question1", "question2"), "is_duplicate", labels=_BINARY,
        class_names=("not_duplicate", "duplicate"),
        name="qqp", metric="f1", glue=True, paper={"": 70.3},
    ),
    Task(
        "entailment", _PAIR, "gold_label", labels=_THREE_WAY, ragged=True, no_label="-",
        files={split: (f"multinli_1.0_{split}.jsonl", f"multinli_1.0_{split}.txt")
               for split in ("train", "dev_matched", "dev_mismatched")},
        dev=("dev_matched", "dev_mismatched"),
        name="mnli", glue=True, paper={"dev_matched": 82.1, "dev_mismatched": 81.4},
    ),
    Task("entailment", ("question", "sentence"), labels=_TWO_WAY, name="qnli", glue=True, paper={"": 88.1}),
    Task("entailment", _PAIR, labels=_TWO_WAY, name="rte", glue=True, paper={"": 56.0}),
    Task(
        "entailment", _PAIR, "gold_label", labels=_THREE_WAY, ragged=True, no_label="-",
        files={split: (f"snli_1.0_{split}.jsonl", f"snli_1.0_{split}.txt") for split in _SPLITS},
        name="snli", paper={"": 89.9},
    ),
    Task(
        "entailment", ("premise", "hypothesis"), labels=("entails", "neutral"),
        header=("premise", "hypothesis", "label"),
        files={split: (f"scitail_1.0_{split}.tsv", f"tsv_format/scitail_1.0_{split}.tsv") for split in _SPLITS},
        name="scitail", paper={"": 88.3},
    ),
    Task(
        "multiple-choice", ("article", "questions"), "answers", ("options",), labels=("A", "B", "C", "D"),
        files={split: (f"{split}/*/*.txt",) for split in _SPLITS}, nested=("questions", "options", "answers"),
        name="race", paper={"": 59.0, "middle": 62.9, "high": 57.4},
    ),
    Task(
        "multiple-choice", tuple(f"InputSentence{n}" for n in "1234"), "AnswerRightEnding",
        ("RandomFifthSentenceQuiz1", "RandomFifthSentenceQuiz2"), labels=("1", "2"),
        files={"dev": ("cloze_test_val*2016*.csv",), "test": ("cloze_test_test*2016*.csv",)},
        name="storycloze", paper={"": 86.5},
    ),
)}
# fmt: on


def find_task(task: Task | str) -> Task:
    """`SST-2` and `sst2` name the same task."""
    if isinstance(task, Task):
        return task
    if (name := _name(task)) not in TASKS:
        raise ValueError(f"there is no task {task!r}; the tasks are {', '.join(TASKS)}")
    return TASKS[name]


def find_task_folders(data: Path) -> dict[str, Path]:
    """By task, the folders that are named after one: `data` itself, or those up to two levels below it."""
    if not data.is_dir():
        raise FileNotFoundError(f"{data} is not a folder")
    found: dict[str, Path] = {}
    for folder in [data.resolve(), *sorted(data.glob("*")), *sorted(data.glob("*/*"))]:
        name = _name(folder.name)
        if name in TASKS and folder.is_dir() and not any(map(folder.resolve().is_relative_to, found.values())):
            if name in found:
                raise ValueError(f"both {found[name]} and {folder} are named after {name}; keep one in {data}")
            found[name] = folder.resolve()
    if not found:
        raise FileNotFoundError(f"{data} has no folder that is named after a task: {', '.join(TASKS)}")
    return {name: found[name] for name in TASKS if name in found}


def _name(spelling: str) -> str:
    return "".join(filter(str.isalnum, plain(spelling)))
