"""The `gpt1` command. The subcommands are in the modules beside this one."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from gpt1.cli.check import check
from gpt1.cli.evaluate import evaluate
from gpt1.cli.finetune import export, finetune
from gpt1.cli.generate import generate
from gpt1.cli.perplexity import perplexity
from gpt1.cli.predict import predict
from gpt1.cli.pretrain import pretrain
from gpt1.cli.reproduce import reproduce
from gpt1.messages import printable
from gpt1.version import __version__
from gpt1_kernels import BackendError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in pretrain, perplexity, finetune, evaluate, predict, export, reproduce, generate, check:
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"gpt1 {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """GPT-1 on fused Triton kernels."""


class _Notice(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main() -> None:
    """Bad input is a ValueError or an OSError, and ends as one line. GPT1_DEBUG=1 keeps the traceback."""
    if logging.lastResort:  # the handler that prints notices where no other is set up
        logging.lastResort.setFormatter(_Notice())
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may be beyond the locale's alphabet
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="gpt1")
    except (ValueError, OSError, OverflowError, BackendError) as error:
        if os.environ.get("GPT1_DEBUG"):
            raise
        sys.exit("error: " + printable(str(error).replace("\n", " ")))
