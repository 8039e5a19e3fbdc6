"""`gpt1 finetune`, and `gpt1 export` for the model that it makes."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gpt1 import tasks
from gpt1.cli.evaluate import Encoding
from gpt1.cli.pretrain import BF16_ALLREDUCE, DDP_GRAPH
from gpt1.io.columns import plain
from gpt1.messages import printable
from gpt1.tasks.catalog import TASKS, find_task
from gpt1.tasks.finetuning.settings import Settings
from gpt1.tasks.task import KINDS, Task


def _column(help: str) -> Any:
    return Option(help=help, rich_help_panel="Your own data", show_default=False)


def _setting(help: str) -> Any:
    return Option(help=help, rich_help_panel="Training")


def finetune(
    task: Annotated[str, Argument(help=f"One of {', '.join(TASKS)}; or for your own data, {', '.join(KINDS)}.")],
    data: Annotated[Path, Argument(help="A folder of splits, or one CSV, TSV, JSON, Parquet or Excel file.")],
    out: Annotated[Path, Option(help="The folder for the best epoch, results.json and the checkpoint.")],
    model: Annotated[str | None, Option(help="The pretrained model: a folder or a hub name.")] = None,
    preset: Annotated[str | None, Option(help="Start from scratch instead: tiny, small or gpt1.")] = None,
    dev: Annotated[Path | None, Option(help="The file that picks the best epoch, if not DATA's own.")] = None,
    encoding: Encoding = None,
    text: Annotated[list[str] | None, _column("The text columns, as a,b or by repeating the option.")] = None,
    label: Annotated[str | None, _column("The label column; by default, label.")] = None,
    choices: Annotated[list[str] | None, _column("The columns of choices, or a JSON key with a list.")] = None,
    labels: Annotated[list[str] | None, _column("The names of the classes, or of the choices in order.")] = None,
    header: Annotated[list[str] | None, _column("The names of all the columns, where no line gives them.")] = None,
    regression: Annotated[bool, _column("The labels are scores.")] = False,
    metric: Annotated[str | None, _column("Picks the best epoch: accuracy, f1, matthews, pearson, spearman.")] = None,
    epochs: Annotated[int, _setting("Passes over the training set.")] = Settings.epochs,
    batch_size: Annotated[int, _setting("Examples in an update, over all processes.")] = Settings.batch_size,
    lr: Annotated[float | None, _setting("The peak learning rate: 6.25e-5, or more for a small model.")] = None,
    warmup: Annotated[float | None, _setting("Its share of the updates: 0.002, or from scratch 0.1.")] = None,
    lm_weight: Annotated[float | None, _setting("λ, on the language-model loss: 0.5, or from scratch 0.")] = None,
    dropout: Annotated[float, _setting("Before the head.")] = Settings.dropout,
    model_dropout: Annotated[float | None, _setting("Inside the model; by default, its own rates.")] = None,
    lm_mean: Annotated[str | None, _setting("The next-token loss is a mean by: sequence (default) or token.")] = None,
    transfer_layers: Annotated[int | None, _setting("Keep the embeddings and this many pretrained blocks.")] = None,
    weight_decay: Annotated[float, _setting("Decoupled; not on biases or gains.")] = Settings.weight_decay,
    clip: Annotated[float, _setting("The limit on the gradient's norm; 0 for none.")] = Settings.clip,
    context: Annotated[int | None, _setting("Tokens in a sequence; by default, all the model's positions.")] = None,
    limit: Annotated[int | None, _setting("Train on a random sample of this many examples.")] = None,
    precision: Annotated[str, _setting("auto, fp32, bf16 or fp16.")] = Settings.precision,
    seed: Annotated[int, _setting("For new weights, the order of examples and dropout.")] = Settings.seed,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    micro_batch_size: Annotated[int | None, Option(help="Examples at a time; by default, what should fit.")] = None,
    save_minutes: Annotated[float, Option(help="Between checkpoints.")] = 10.0,
    tensorboard: Annotated[bool, Option(help="Also log to OUT/tensorboard.")] = False,
    cuda_graph: Annotated[bool, Option(help="Replay the step as a CUDA graph, on a single GPU.")] = True,
    ddp_graph: Annotated[bool, Option("--ddp-graph", help=DDP_GRAPH)] = False,
    bf16_allreduce: Annotated[bool, Option("--bf16-allreduce", help=BF16_ALLREDUCE)] = False,
) -> None:
    """Fine-tune on one of the paper's tasks or on your own data. The same command continues an interrupted run."""
    options = dict(locals())  # each flag has the name of the Python argument
    if os.environ.get("RANK", "0") != "0":  # under torchrun every process reads the files, and one reports on them
        logging.getLogger("gpt1").setLevel(logging.ERROR)
    columns = {name: _names(options.pop(name)) for name in ("text", "choices", "labels", "header")}
    columns |= {name: options.pop(name) for name in ("label", "regression", "metric")}
    options["task"] = _describe(task, {name: value for name, value in columns.items() if value})
    tasks.finetune(**options)


def export(
    run: Annotated[str, Argument(help="A folder from gpt1 finetune, for classification or entailment.")],
    out: Annotated[Path, Option(help="The folder to write, which must be new or empty.")],
) -> None:
    """Write a fine-tuned classifier as a model that transformers loads with no code from gpt1."""
    tasks.export(run, out)
    print(printable(f'Load it with transformers.pipeline("text-classification", {str(out)!r}, truncation=True)'))


def _names(values: list[str] | None) -> list[str] | None:
    """A repeated option is taken as it is, which lets a name hold a comma."""
    return [name.strip() for name in values[0].split(",")] if values and len(values) == 1 else values


def _describe(name: str, columns: dict[str, Any]) -> Task:
    kind = plain(name).replace("_", "-")
    if kind not in KINDS:
        task = find_task(name)
        paper = task.paper if columns.get("metric", task.metric) == task.metric else {}
        return dataclasses.replace(task, **columns, paper=paper)
    if kind == "classification":
        columns = {"text": ["text"]} | columns
    elif "text" not in columns:
        raise ValueError(f"{kind} needs --text, the names of its text columns")
    return Task(kind, **columns)
