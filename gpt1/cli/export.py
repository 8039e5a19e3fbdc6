"""`gpt1 export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpt1 import tasks
from gpt1.messages import printable


def export(
    run: Annotated[str, Argument(help="A folder from gpt1 finetune, for classification or entailment.")],
    out: Annotated[Path, Option(help="The folder to write, which must be new or empty.")],
) -> None:
    """Write a fine-tuned classifier as a model that transformers loads with no code from gpt1."""
    tasks.export(run, out)
    print(printable(f'Load it with transformers.pipeline("text-classification", {str(out)!r}, truncation=True)'))
