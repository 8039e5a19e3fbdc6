"""`gpt1 evaluate`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpt1 import tasks
from gpt1.messages import PlainConsole
from gpt1.tasks.predicting.scoring import print_scores

Model = Annotated[str, Argument(help="A fine-tuned folder; or a pretrained model, with --task.")]
Data = Annotated[Path, Argument(help="A folder of splits, or one file with the columns that were trained on.")]
TaskName = Annotated[str | None, Option(help="For zero-shot: cola, sst2, race or storycloze.")]
Threshold = Annotated[float | None, Option(help="For zero-shot cola: a mean log-probability. evaluate prints one.")]
Encoding = Annotated[str | None, Option(help="DATA's encoding, where it is not UTF-8 or UTF-16.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, Option(help="auto, fp32, bf16 or fp16.")]


def evaluate(
    model: Model,
    data: Data,
    split: Annotated[str | None, Option(help="By default, the dev and test splits that have labels.")] = None,
    task: TaskName = None,
    threshold: Threshold = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
    encoding: Encoding = None,
    per_class: Annotated[
        bool | None, Option(help="Precision, recall and confusions by class; by default shown, but not in JSON.")
    ] = None,
) -> None:
    """Score a fine-tuned model, or a pretrained one zero-shot."""
    predictor = tasks.load(model, task, threshold=threshold, device=device, precision=precision)
    scores = tasks.evaluate(
        predictor, data, split, encoding=encoding, per_class=not as_json if per_class is None else per_class
    )
    if as_json:
        print(json.dumps(scores, indent=2))
        return
    console = PlainConsole()
    if isinstance(predictor, tasks.ZeroShot):
        console.print("Zero-shot: the model has not been fine-tuned.")
    print_scores(console, predictor.task, scores)
