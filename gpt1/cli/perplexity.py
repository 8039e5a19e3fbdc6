"""`gpt1 perplexity`."""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from gpt1.data import Corpus, token_file
from gpt1.gpt import GPT
from gpt1.tokenizer import Tokenizer
from gpt1.training import language_modelling
from gpt1.training.hardware import autocast, choose_device, choose_dtype, rows_that_fit
from gpt1.training.recipe import check_range
from gpt1.training.world import World


def perplexity(
    model: Annotated[str, typer.Argument(help="A folder or a hub name.")],
    text: Annotated[list[str], typer.Argument(help="Files, folders or globs.")],
    context: Annotated[int | None, typer.Option(help="Tokens in a window. Default: all the positions.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Windows in a batch. Default: what should fit.")] = None,
    field: Annotated[str, typer.Option(help="The field of a record, or the column, that holds the text.")] = "text",
    encoding: Annotated[str | None, typer.Option(help="The files' encoding. Default: detected.")] = None,
    unwrap: Annotated[bool, typer.Option(help="Join the lines of hard-wrapped paragraphs.")] = True,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    precision: Annotated[str, typer.Option(help="auto, fp32, bf16 or fp16.")] = "auto",
) -> None:
    """Measure how well a model predicts some text, by its own tokens."""
    world = World(choose_device(device))
    dtype = choose_dtype(precision, world.device)
    corpus = Corpus(text, field=field, unwrap=unwrap, encoding=encoding)
    gpt, tokenizer = GPT.from_pretrained(model).to(world.device), Tokenizer.from_pretrained(model)
    check_range("context", context, 2, gpt.config.n_positions)
    check_range("batch_size", batch_size, 1)
    context = context or gpt.config.n_positions
    rows = batch_size or rows_that_fit(gpt.config, context, world.device, dtype)
    console = Console(stderr=True)
    progress = partial(track, description="Scoring", console=console, transient=True, disable=not console.is_terminal)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, autocast(world.device, dtype):
        ids = token_file(corpus, tokenizer, folder)
        if len(ids) < 2:
            raise ValueError(f"the text has {len(ids)} token; it needs at least 2")
        loss = language_modelling.mean_loss(gpt, ids, [range(len(ids))], context, rows, world, progress)
    print(f"perplexity {language_modelling.perplexity(loss):,.2f} (loss {loss:.4f} over {len(ids) - 1:,} tokens)")
