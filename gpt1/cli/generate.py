"""`gpt1 generate`."""

import io
import json
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import fields
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch.nn.utils.rnn import pad_sequence

from gpt1.generate.settings import Settings
from gpt1.gpt import GPT
from gpt1.io.textfile import open_text
from gpt1.tokenizer import Tokenizer
from gpt1.training.hardware import autocast, choose_device, choose_dtype

_DEFAULT_NEW_TOKENS, _DEFAULT_TOP_K = 100, 50
_PADDING = -1
_SETTINGS = {field.name for field in fields(Settings)}


class _Prompt(NamedTuple):
    text: str
    ids: list[int]
    name: str  # for errors


def _option(panel: str, text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel)


def generate(
    model: Annotated[str, typer.Argument(help="A model's folder, or its name on the hub.")],
    prompt: Annotated[str | None, typer.Argument(help="The text to continue. Default: see --prompts.")] = None,
    max_new_tokens: Annotated[
        int | None, _option("Length", f"Default: {_DEFAULT_NEW_TOKENS}, or as many as the model has room for.")
    ] = None,
    greedy: Annotated[bool, _option("Choice", "Always take the likeliest token.", "--greedy")] = False,
    temperature: Annotated[float, _option("Choice", "Below 1 favours the likelier tokens.")] = 1.0,
    top_k: Annotated[
        int | None, _option("Choice", f"Sample from this many tokens; 0 is all. Default: {_DEFAULT_TOP_K}.")
    ] = None,
    top_p: Annotated[float, _option("Choice", "Sample from the fewest tokens that hold this probability.")] = 1.0,
    seed: Annotated[int | None, _option("Choice", "Makes the sample repeatable.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="The vocabulary's folder, if it is not the model's.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N, or another accelerator such as mps.")] = "auto",
    precision: Annotated[str, typer.Option(help="fp32, bf16, fp16, or auto: 16 bits on a GPU, by the card.")] = "auto",
    prompts: Annotated[
        Path | None, typer.Option(help="A file with one prompt a line. Default: standard input, also named by -.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="The prompts' encoding, if it is not UTF-8.")] = None,
    batch_size: Annotated[int, typer.Option(help="Prompts that are continued together.")] = 16,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print each result as a line of JSON.")] = False,
    max_length: Annotated[int | None, _option("Length", "The most tokens in a result, with its prompt.")] = None,
    stop: Annotated[list[str] | None, _option("Length", "End once the text holds this. May be repeated.")] = None,
    eos_token_id: Annotated[list[int] | None, _option("Length", "End at this token. May be repeated.")] = None,
    sliding_window: Annotated[
        bool, _option("Length", "Go past the model's positions, forgetting the oldest tokens.", "--sliding-window")
    ] = False,
    window_stride: Annotated[
        int | None, _option("Length", "Tokens forgotten at a time. Default: a quarter of the positions.")
    ] = None,
    min_p: Annotated[float | None, _option("Choice", "Drop tokens under this share of the best's probability.")] = None,
    repetition_penalty: Annotated[float, _option("Choice", "Above 1 discourages tokens already in the text.")] = 1.0,
    no_repeat_ngram_size: Annotated[int, _option("Choice", "Never repeat a run of this many tokens.")] = 0,
    num_return_sequences: Annotated[int, _option("Choice", "Results for each prompt.")] = 1,
    num_beams: Annotated[int, _option("Choice", "Above 1, search with this many beams and do not sample.")] = 1,
    length_penalty: Annotated[float, _option("Choice", "Higher favours longer beams.")] = 1.0,
) -> None:
    """Continue a prompt, printing the text as it comes; or continue each line of a file."""
    do_sample = not greedy and num_beams == 1
    settings = {name: value for name, value in locals().items() if name in _SETTINGS}  # most flags are settings
    settings |= {"stop_strings": stop, "pad_token_id": _PADDING}
    if do_sample and top_k is None:
        settings["top_k"] = _DEFAULT_TOP_K
    target = _device(device)
    dtype = choose_dtype(precision, target)
    if batch_size < 1:
        raise ValueError(f"--batch-size is {batch_size}; it must be at least 1")
    vocabulary = settings["tokenizer"] = Tokenizer.from_pretrained(tokenizer or model)
    for unused in Settings(**settings).unused():
        typer.echo(f"gpt1: {unused}", err=True)
    read = _read_prompts(prompt, prompts, encoding, vocabulary)
    gpt = GPT.from_pretrained(model).to(target)
    if len(vocabulary) > gpt.config.vocab_size:
        raise ValueError(f"the tokenizer has {len(vocabulary)} tokens; the model has {gpt.config.vocab_size}")
    _settle_length(settings, read, gpt.config.n_positions)

    started = time.perf_counter()
    with autocast(target, dtype), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* unused without ")  # said once, above
        if len(read) == num_beams == num_return_sequences == 1 and not jsonl:
            count = _print_as_it_comes(gpt, read[0], settings)
        else:
            count = _print_results(_in_batches(gpt, read, batch_size, settings), vocabulary, jsonl)
    seconds = time.perf_counter() - started
    typer.echo(f"{count:,} new tokens in {seconds:.2f} s: {count / seconds:,.1f} tokens/sec", err=True)


def _device(name: str) -> torch.device:
    """Generation also runs on accelerators that training does not, on PyTorch's ops."""
    other = torch.accelerator.current_accelerator(check_available=True)
    is_other = other is not None and other.type != "cuda" and name in (other.type, f"{other.type}:0")
    return torch.device(name) if is_other else choose_device(name)


def _read_prompts(prompt: str | None, file: Path | None, encoding: str | None, tokenizer: Tokenizer) -> list[_Prompt]:
    """Blank lines are passed over."""
    if prompt is not None:
        if file is not None:
            raise ValueError("pass a prompt or --prompts, not both")
        if not (ids := tokenizer.encode(prompt)):
            raise ValueError("the prompt is empty; GPT-1 has no start token, so it needs at least one word")
        return [_Prompt(prompt, ids, "the prompt")]
    if file is None or str(file) == "-":
        if file is None and sys.stdin.isatty():
            raise ValueError("there is no prompt; pass one, or --prompts FILE, or pipe them in")
        source, lines = "standard input", _standard_input(encoding)
    else:
        with open_text(file, encoding) as text:
            source, lines = str(file), list(text)
    lines = [line.strip() for line in lines]
    numbered = enumerate(zip(lines, tokenizer.encode_batch(lines), strict=True), 1)
    read = [_Prompt(line, ids, f"line {number} of {source}") for number, (line, ids) in numbered if ids]
    if not read:
        raise ValueError(f"{source} holds no prompt")
    return read


def _standard_input(encoding: str | None) -> list[str]:
    try:
        return list(io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), encoding or "utf-8-sig"))
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"standard input cannot be read as {encoding or 'UTF-8'} (see --encoding): {error}") from None


def _settle_length(settings: dict[str, Any], prompts: list[_Prompt], positions: int) -> None:
    """Give the default length, and refuse a prompt that is too long before any other has been continued."""
    longest = max(prompts, key=lambda prompt: len(prompt.ids))
    length, limit = len(longest.ids), float("inf") if settings["sliding_window"] else positions
    if (max_length := settings["max_length"]) is not None:
        if length > max_length:
            raise ValueError(f"{longest.name} has {length} tokens; --max-length is {max_length}")
        new_tokens = max_length - length
    else:
        if settings["max_new_tokens"] is None:
            default = settings["max_new_tokens"] = max(1, min(_DEFAULT_NEW_TOKENS, limit - length))
            if len(prompts) > 1 and default < _DEFAULT_NEW_TOKENS and length < limit:
                room = f"{longest.name} leaves room for {default} new tokens"
                typer.echo(f"gpt1: {room}, so each prompt gets that many; see --sliding-window", err=True)
        new_tokens = settings["max_new_tokens"]
    if length + new_tokens > limit:
        raise ValueError(
            ("" if len(prompts) == 1 else f"{longest.name}: ")
            + f"a prompt of {length} tokens and {new_tokens} new ones make {length + new_tokens}; "
            f"the model has {positions} positions, and --sliding-window goes past them"
        )


def _print_as_it_comes(gpt: GPT, prompt: _Prompt, settings: dict[str, Any]) -> int:
    """Returns the number of new tokens."""
    steps, count = gpt.stream(torch.tensor([prompt.ids], device=gpt.lm_head.weight.device), **settings), 0
    first = list(islice(steps, 1))  # now, so that no notice or error lands in the middle of the text

    def new_ids() -> Iterator[int]:
        nonlocal count
        for step in chain(first, steps):
            count += 1
            yield int(step)

    for word in settings["tokenizer"].stream(chain(prompt.ids, new_ids())):
        typer.echo(word, nl=False)
    typer.echo()
    return count


def _in_batches(
    gpt: GPT, prompts: list[_Prompt], batch_size: int, settings: dict[str, Any]
) -> Iterator[tuple[_Prompt, list[int]]]:
    """Each result's prompt and new ids, in the prompts' order."""
    if settings["max_length"] is not None or settings["sliding_window"]:
        batch_size = 1  # both go by a batch's longest prompt, which would change the others' results
    for start in range(0, len(prompts), batch_size):
        batch = prompts[start : start + batch_size]
        rows = [torch.tensor(prompt.ids) for prompt in batch]
        ids = pad_sequence(rows, batch_first=True, padding_value=_PADDING).to(gpt.lm_head.weight.device)
        seed = None if settings["seed"] is None else (settings["seed"] + start) % 2**64  # no two batches draw alike
        results = gpt.generate(ids, ids != _PADDING if len(batch) > 1 else None, **settings | {"seed": seed})
        for row, new_ids in enumerate(results[:, ids.shape[1] :].tolist()):
            yield batch[row // settings["num_return_sequences"]], list(takewhile(_PADDING.__ne__, new_ids))


def _print_results(results: Iterator[tuple[_Prompt, list[int]]], tokenizer: Tokenizer, jsonl: bool) -> int:
    """A text may hold line breaks, so a line of dashes parts them. Returns the number of new tokens."""
    count = 0
    for number, (prompt, new_ids) in enumerate(results):
        count += len(new_ids)
        text = tokenizer.decode(prompt.ids + new_ids)
        if jsonl:
            typer.echo(json.dumps({"prompt": prompt.text, "text": text, "new_ids": new_ids}))
        else:
            typer.echo(f"---\n{text}" if number else text)
    return count
