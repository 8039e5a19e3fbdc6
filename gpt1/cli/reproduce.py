"""`gpt1 reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpt1.cli.evaluate import Device, Encoding, Precision
from gpt1.tasks.finetuning import reproduction
from gpt1.tasks.finetuning.settings import Settings
from gpt1.training.recipe import check_range

_MAX_SEEDS = 1000


def reproduce(
    data: Annotated[Path, Argument(help="A folder with a folder for each task, such as CoLA, SST-2 or StoryCloze.")],
    out: Annotated[Path, Option(help="The folder for the runs, summary.json and the plots.")] = Path("runs/reproduce"),
    model: Annotated[str, Option(help="The pretrained model: a folder or a hub name.")] = reproduction.RELEASED,
    tasks: Annotated[str, Option(help="Only these, in this order, as rte,mrpc; by default, all that are found.")] = "",
    seeds: Annotated[str, Option(help="How many runs of each task; or the seeds themselves, as 4,5,6.")] = "1",
    transfer_layers: Annotated[str, Option(help="Also run with only so many pretrained layers, as 0,3,6,9.")] = "",
    ablate_lm: Annotated[bool, Option("--ablate-lm", help="Also run without the auxiliary next-token loss.")] = False,
    epochs: Annotated[int, Option(help="Passes over each training set.")] = Settings.epochs,
    limit: Annotated[int | None, Option(help="For a trial: train on a random sample of this many examples.")] = None,
    encoding: Encoding = None,
    device: Device = "auto",
    precision: Precision = "auto",
    micro_batch_size: Annotated[int | None, Option(help="Examples at a time; by default, what should fit.")] = None,
) -> None:
    """Fine-tune on the paper's tasks with its settings, and print the medians. The same command continues the work."""
    options = dict(locals())  # each flag has the name of the Python argument
    chosen_seeds = _numbers("seeds", seeds)
    if chosen_seeds and "," not in seeds:
        check_range("seeds", chosen_seeds[0], 1, _MAX_SEEDS)
        chosen_seeds = list(range(chosen_seeds[0]))
    options |= {"data": data.expanduser(), "out": out.expanduser(), "tasks": tasks.replace(",", " ").split()}
    options |= {"seeds": chosen_seeds, "transfer_layers": _numbers("transfer_layers", transfer_layers)}
    reproduction.reproduce(**options)


def _numbers(name: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",") if part.strip()]
    except ValueError:
        raise ValueError(f"{name} is {text!r}; it must be whole numbers with commas between them") from None
