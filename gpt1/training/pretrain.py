"""Pretraining from end to end: text to vocabulary to tokens to a saved model."""

import dataclasses
import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gpt1 import atomic
from gpt1.config import Config
from gpt1.model import GPT
from gpt1.tokenizer import Tokenizer
from gpt1.training.corpus import Corpus, token_file
from gpt1.training.hardware import autocast, choose_dtype, device_name, rows_that_fit
from gpt1.training.language_modelling import LanguageModelling
from gpt1.training.loop import Options, Recipe, Run, train
from gpt1.training.perplexity import perplexity
from gpt1.training.presets import PRESETS, preset
from gpt1.training.recipe import check_range
from gpt1.training.run import begins_with
from gpt1.training.windows import Windows
from gpt1_kernels import backend_name
from gpt1_kernels.check import quick_check

_LONG_RUN = 1000  # steps, from which the kernels are checked first
_SAMPLE_TOKENS = 40


@dataclass(frozen=True)
class Plan:
    """What the user asked for. The preset supplies whatever is None, or missing from a dict."""

    preset: str | None = None
    model: str | None = None
    tokenizer: str | None = None
    config: dict[str, Any] = field(default_factory=dict)  # fields of Config
    recipe: dict[str, Any] = field(default_factory=dict)  # fields of Recipe
    epochs: float | None = None
    batch_size: int | None = None
    context: int | None = None
    held_out: float = 0.02
    fused: bool = True
    recompute: bool = False

    def __post_init__(self) -> None:
        check_range("epochs", self.epochs, 1e-6)
        check_range("batch_size", self.batch_size, 1)
        check_range("context", self.context, 2)
        check_range("held_out", self.held_out, 0, 0.5)
        dataclasses.replace(Recipe(steps=1), **self.recipe)  # a bad value should not wait for the tokenizing
        if self.epochs and "steps" in self.recipe:
            raise ValueError("give --steps or --epochs, not both")
        if self.model and (sizes := self.config.keys() & {"vocab_size", "n_layer", "n_embd", "n_head"}):
            raise ValueError(f"--model sets its own {' and '.join(sorted(sizes))}")
        if self.tokenizer and "vocab_size" in self.config:
            raise ValueError("--tokenizer sets its own vocab_size")


def pretrain(run: Run, corpus: Corpus, plan: Plan, options: Options) -> None:
    world = run.world
    _refuse_to_overwrite(run, plan)
    start = GPT.from_pretrained(plan.model, fused=plan.fused, **plan.config) if plan.model else None
    name = plan.preset or _default_preset(start, world.device)
    defaults = preset(name)
    context = plan.context or (start.config if start else defaults.config).n_positions
    config = start.config if start else dataclasses.replace(defaults.config, n_positions=context, **plan.config)
    check_range("context", context, 2, config.n_positions)
    batch_size = plan.batch_size or defaults.batch_size
    if batch_size < world.size:
        raise ValueError(f"batch_size is {batch_size}; it is shared by {world.size} processes, so must be no smaller")
    run.require(
        text=corpus.fingerprint[:16],
        model=start and _fingerprint(start),
        preset=name,
        batch_size=batch_size,
        context=context,
        held_out=plan.held_out,
        **{name: value for name, value in dataclasses.asdict(config).items() if name != "n_positions"},
    )

    with world.main_first():
        source = plan.tokenizer or plan.model or _train_vocabulary(corpus, config.vocab_size, run.folder)
        tokenizer = Tokenizer.from_pretrained(source)
        run.require(tokenizer=tokenizer.fingerprint[:16])
        ids = token_file(corpus, tokenizer, run.folder)
    seed = plan.recipe.get("seed", Recipe.seed)
    windows = Windows(ids, context, plan.held_out, seed)
    steps = plan.recipe.get("steps") or max(round((plan.epochs or defaults.epochs) * windows.per_epoch / batch_size), 1)
    recipe = dataclasses.replace(Recipe(steps, defaults.lr, defaults.warmup or steps // 10), **plan.recipe)
    run.require(**dataclasses.asdict(recipe))

    torch.manual_seed(seed)
    model = start or GPT(dataclasses.replace(config, vocab_size=len(tokenizer)), fused=plan.fused)
    if len(tokenizer) > model.config.vocab_size:
        model.resize_token_embeddings(len(tokenizer))
    model.to(world.device).gradient_checkpointing_enable(plan.recompute)
    dtype = choose_dtype(recipe.precision, world.device)
    backend = backend_name(world.device) if plan.fused else "reference"
    rows = options.micro_batch_size or rows_that_fit(model.config, context, world.device, dtype, plan.fused)
    job = LanguageModelling(run, tokenizer, ids, windows, batch_size, rows)
    job.flops_per_token = model.config.flops_per_token(context)

    epochs = steps * batch_size / windows.per_epoch
    run.console.print(
        f"Text: {len(ids):,} tokens, {sum(map(len, windows.held_out)):,} held out; vocabulary {len(tokenizer):,}\n"
        f"Model: {_describe(model.config)}, {sum(param.numel() for param in model.parameters()):,} parameters\n"
        f"Run: {steps:,} steps of {batch_size} x {context} tokens, {epochs:.3g} epochs\n"
        f"Backend: {backend}, in {str(dtype).removeprefix('torch.')} on {world.size} x {device_name(world.device)}"
    )
    if recipe.warmup >= steps > 1:
        run.console.print(f"The run ends within its {recipe.warmup:,} steps of warm-up; --warmup shortens them.")
    finished = run.step == steps
    if plan.fused and steps >= _LONG_RUN and not finished:
        quick_check(world.device, dtype)
    if not run.resumed:
        with autocast(world.device, dtype):
            job.evaluate(model.eval(), 0)
    eval_every = options.eval_every or min(max(steps // 10, 100), 2000)
    train(run, model, job, recipe, dataclasses.replace(options, micro_batch_size=rows, eval_every=eval_every))
    if world.is_main:
        if finished:  # a kill may have come between the last checkpoint and the files that follow it
            job.saved(model)
        with autocast(world.device, dtype):
            _report(run, model, tokenizer, seed)


def _refuse_to_overwrite(run: Run, plan: Plan) -> None:
    """A run writes these files only after its first checkpoint, so without one they are somebody else's."""
    names = ["config.json", "model.safetensors", "loss.png"]
    if not plan.tokenizer or Path(plan.tokenizer).resolve() != run.folder.resolve():
        names.append("tokenizer.json")
    if not begins_with(run.folder / "tokens.bin", b'{"format": '):  # ours comes before any checkpoint
        names.append("tokens.bin")
    if not run.resumed and (found := [name for name in names if (run.folder / name).exists()]):
        raise ValueError(f"{run.folder} already holds {found[0]}, and no run to resume; choose another --out")


def _default_preset(start: GPT | None, device: torch.device) -> str:
    """One that suits the machine; or, for existing weights, one whose rate suits their width."""
    if start is None:
        return "small" if device.type == "cuda" else "tiny"
    return next((name for name, entry in PRESETS.items() if entry.config.n_embd >= start.config.n_embd), "gpt1")


def _fingerprint(model: GPT) -> str:
    """Tells one set of weights from another, wherever their folder has moved. Any training changes this table."""
    return hashlib.sha256(model.transformer.positions_embed.weight.detach().numpy().tobytes()).hexdigest()[:16]


def _train_vocabulary(corpus: Corpus, size: int, cache: Path) -> Path:
    folder = cache / f".vocabulary-{size}-{corpus.fingerprint[:16]}"
    atomic.recover(folder)
    if not (folder / "tokenizer.json").exists():
        Tokenizer.train(corpus.texts("Learning a vocabulary"), size).save_pretrained(folder)
    return folder


def _describe(config: Config) -> str:
    return f"{config.n_layer} layers, width {config.n_embd}, {config.n_head} heads"


def _report(run: Run, model: GPT, tokenizer: Tokenizer, seed: int) -> None:
    if "loss_after" in run.state:
        before, after = run.state["loss_before"], run.state["loss_after"]
        run.console.print(
            f"Held-out loss: {before:.3f} before, {after:.3f} after (perplexity {perplexity(after):,.1f})"
        )
    prompt = tokenizer.encode("The")[:1]
    count = min(_SAMPLE_TOKENS, model.config.n_positions - len(prompt))
    ids = torch.tensor([prompt], device=run.world.device)
    sample = model.generate(ids, max_new_tokens=count, do_sample=True, temperature=0.8, top_k=40, seed=seed)
    run.console.print("Sample:", " ".join(tokenizer.decode(sample[0].tolist()).split()))
    run.console.print(f"Saved in {run.folder}")
