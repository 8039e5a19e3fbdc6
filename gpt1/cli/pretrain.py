"""`gpt1 pretrain`."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from gpt1.data.corpus import Corpus
from gpt1.tasks import zero_shot_probe
from gpt1.training import pretraining
from gpt1.training.run import saved_settings

log = logging.getLogger(__name__)

DDP_GRAPH = "Replay the step as a CUDA graph on several GPUs too. Not yet run on real cards."
BF16_ALLREDUCE = "Exchange gradients between GPUs in bf16, which halves the traffic."
_NOT_PASSED_ON = ("text", "out", "zero_shot")  # every other flag is a keyword of `gpt1.pretrain`
_DEMO_STEPS, _DEMO_BATCH = 900, {"batch_size": 8, "context": 64}  # in a minute, many small updates teach the most


def _panel(title: str) -> Any:
    return lambda text, *names: typer.Option(*names, help=text, rich_help_panel=title)


_text, _model, _recipe, _running = map(_panel, ("Text", "Model", "Recipe", "Running (may change on resuming)"))


def pretrain(
    text: Annotated[list[str] | None, typer.Argument(help="Files, folders or globs. None: a short demo.")] = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder. Default: runs/pretrain.")] = None,
    preset: Annotated[
        str | None, typer.Option(help="tiny, small or gpt1 (the paper's). Default: tiny, or small on a GPU.")
    ] = None,
    tokenizer: Annotated[str | None, _text("Use this folder's or hub name's vocabulary, and train none.")] = None,
    vocab_size: Annotated[int | None, _text("The size of the vocabulary to train.")] = None,
    field: Annotated[str, _text("The field of a record, or the column of a table, that holds the text.")] = "text",
    encoding: Annotated[str | None, _text("The files' encoding. Default: detected.")] = None,
    unwrap: Annotated[bool, _text("Join the lines of hard-wrapped paragraphs.")] = True,
    held_out: Annotated[float, _text("The fraction kept for perplexity, up to a million tokens.")] = 0.02,
    model: Annotated[str | None, _model("Start from this folder's or hub name's weights.")] = None,
    n_layer: Annotated[int | None, _model("Blocks.")] = None,
    n_embd: Annotated[int | None, _model("Width.")] = None,
    n_head: Annotated[int | None, _model("Attention heads.")] = None,
    afn: Annotated[str | None, _model("gelu (the tanh form; default), gelu_exact, relu, silu or swish.")] = None,
    dropout: Annotated[float | None, _model("On embeddings, attention and residuals. Default: 0.1.")] = None,
    initializer_range: Annotated[float | None, _model("The first weights' deviation. Default: the preset's.")] = None,
    layer_norm_epsilon: Annotated[float | None, _model("Added to LayerNorm's variance. Default: 1e-5.")] = None,
    steps: Annotated[int | None, _recipe("The run's length in updates.")] = None,
    epochs: Annotated[float | None, _recipe("The run's length in passes over the text.")] = None,
    batch_size: Annotated[int | None, _recipe("Windows in one update, over all processes.")] = None,
    context: Annotated[int | None, _recipe("Tokens in a window.")] = None,
    lr: Annotated[float | None, _recipe("The peak learning rate.")] = None,
    warmup: Annotated[int | None, _recipe("Updates until the peak.")] = None,
    schedule: Annotated[str, _recipe("The decay to 0: cosine or linear.")] = "cosine",
    beta1: Annotated[float, _recipe("Adam's first decay.")] = 0.9,
    beta2: Annotated[float, _recipe("Adam's second decay.")] = 0.999,
    eps: Annotated[float, _recipe("Adam's epsilon.")] = 1e-8,
    weight_decay: Annotated[float, _recipe("Decoupled, and not on biases or gains.")] = 0.01,
    clip: Annotated[float, _recipe("The limit on the gradient's norm; 0 for none.")] = 1.0,
    precision: Annotated[str, _recipe("auto, fp32, bf16 or fp16.")] = "auto",
    seed: Annotated[int, _recipe("For the weights, the windows and dropout.")] = 0,
    tuning: Annotated[Path | None, _recipe("Use the kernel choices of this run's folder, to repeat it.")] = None,
    device: Annotated[str, _running("auto, cpu, cuda or cuda:N.")] = "auto",
    micro_batch_size: Annotated[int | None, _running("Windows in a micro-batch. Default: what should fit.")] = None,
    recompute: Annotated[bool, _running("Activation checkpointing: less memory, more time.")] = False,
    fused: Annotated[bool, _running("The fused ops, or their plain references, whose dropout masks differ.")] = True,
    cuda_graph: Annotated[bool, _running("Replay the step as a CUDA graph, on a single GPU.")] = True,
    eval_every: Annotated[
        int | None, _running("Steps between held-out losses. Default: a tenth, 100 to 2,000.")
    ] = None,
    save_minutes: Annotated[float, _running("Minutes between checkpoints; 0 saves after every step.")] = 10,
    tensorboard: Annotated[bool, _running("Also log to OUT/tensorboard.")] = False,
    zero_shot: Annotated[
        Path | None, _running("A folder of the paper's tasks: score them zero-shot at each evaluation, and plot that.")
    ] = None,
    ddp_graph: Annotated[bool, _running(DDP_GRAPH, "--ddp-graph")] = False,
    bf16_allreduce: Annotated[bool, _running(BF16_ALLREDUCE, "--bf16-allreduce")] = False,
) -> None:
    """Train a language model on text. The same command again resumes it. The preset supplies what is not given."""
    flags = {name: value for name, value in locals().items() if value is not None and name not in _NOT_PASSED_ON}
    if not text:
        flags = {name: value for name, value in flags.items() if name not in ("field", "unwrap", "encoding")}
        flags = ({} if epochs is not None else {"steps": _DEMO_STEPS}) | flags
        flags = ({} if preset or model else _DEMO_BATCH) | flags
    probe = zero_shot_probe(zero_shot, encoding, precision) if zero_shot else None
    pretraining.pretrain(text or python_manual(), out or _default_folder(demo=not text), probe=probe, **flags)


def _default_folder(demo: bool) -> Path:
    """runs/pretrain, unless the demo and a run on the user's text would share it. The later one then moves aside."""
    usual, aside = Path("runs/pretrain"), Path("runs/pretrain-demo" if demo else "runs/pretrain-text")
    if aside.exists():
        return aside
    text = saved_settings(usual).get("text")
    if text is None or python_manual().fingerprint.startswith(text) == demo:
        return usual
    log.warning("%s holds %s, so this run is in %s", usual, "another run" if demo else "the demo", aside)
    return aside


def python_manual() -> Corpus:
    """The prose behind Python's `help()`. Its topics share paragraphs, and a copy would leak into the held-out text."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    prose = [part for part in dict.fromkeys(paragraphs) if sum(map(str.isalpha, part)) > 0.6 * len(part)]
    return Corpus.from_text("\n\n".join(prose))
