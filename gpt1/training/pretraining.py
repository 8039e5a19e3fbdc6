"""Pretraining from end to end: text to vocabulary to tokens to a saved model."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from gpt1.data import Corpus, token_file
from gpt1.data.windows import Windows
from gpt1.gpt import GPT
from gpt1.io import atomic
from gpt1.model.config import Config
from gpt1.tokenizer import Tokenizer
from gpt1.training import presets
from gpt1.training.hardware import autocast, check_model_fits, choose_dtype, device_name, rows_that_fit
from gpt1.training.language_modelling import LanguageModelling, Probe, perplexity
from gpt1.training.loop import Options, Recipe, Run, open_run, train
from gpt1.training.monitor import METRICS
from gpt1.training.recipe import MAX_STEPS, check_range
from gpt1.training.run import begins_with
from gpt1_kernels import backend_name
from gpt1_kernels.testing import quick_check

_MAX_VOCAB_SIZE = 1 << 24
_SMALL_BATCH = 256  # windows; up to this many are allowed on any corpus
_LONG_RUN = 1000  # steps, from which the kernels are checked first
_SAMPLE_TOKENS = 40


def pretrain(
    text: Corpus | str | Path | Iterable[Any],
    out: str | Path,
    *,
    preset: str | None = None,
    model: str | Path | None = None,
    tokenizer: str | Path | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    context: int | None = None,
    held_out: float = 0.02,
    device: str = "auto",
    fused: bool = True,
    recompute: bool = False,
    tuning: str | Path | None = None,
    probe: Probe | None = None,
    on_log: Callable[[dict[str, Any]], object] | None = None,
    **settings: Any,
) -> GPT:
    """Train a language model, as `gpt1 pretrain` does, and return it. The same call again resumes the run.

    Every flag of the command is a keyword here, such as `steps`, `lr`, `n_layer` or `encoding`, except `--zero-shot`.
    The preset supplies what is not given. Ctrl-C and SIGTERM save the run and raise `SystemExit`.

    Args:
        text: Files, folders or globs, a table in memory, or a `gpt1.data.Corpus`.
        out: The run's folder. `GPT.from_pretrained` and `Tokenizer.from_pretrained` read it.
        probe: Called with the model and the tokenizer at each evaluation. The figures that it returns are logged.
            `gpt1.tasks.zero_shot_probe` makes one.
        on_log: Called with each line of metrics.jsonl, as a dict, in the main process.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    if "dropout" in settings:
        settings = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), settings.pop("dropout")) | settings
    reading = {name: settings.pop(name) for name in settings.keys() & {"field", "unwrap", "encoding"}}
    config, recipe, running = (_take_fields(settings, kind) for kind in (Config, Recipe, Options))
    if settings or "n_positions" in config:
        raise TypeError(f"pretrain() got an unexpected keyword argument {min(settings, default='n_positions')!r}")
    options = dataclasses.replace(Options(cuda_graph=True, on_log=on_log), **running)
    dataclasses.replace(Recipe(steps=1), **recipe)  # a bad value should not wait for the tokenizing
    check_range("epochs", epochs, 1e-6, MAX_STEPS)
    check_range("vocab_size", config.get("vocab_size"), 1, _MAX_VOCAB_SIZE)
    check_range("batch_size", batch_size, 1)
    check_range("context", context, 2)
    check_range("held_out", held_out, 0, 0.5)
    if epochs and "steps" in recipe:
        raise ValueError("give --steps or --epochs, not both")
    if model and (fixed := config.keys() & {"vocab_size", "n_layer", "n_embd", "n_head"}):
        raise ValueError(f"--model sets its own {' and '.join(sorted(fixed))}")
    if tokenizer and "vocab_size" in config:
        raise ValueError("--tokenizer sets its own vocab_size")
    folder = Path(out).expanduser()
    corpus = _read_corpus(text, folder, reading)

    with open_run(folder, device) as run:
        _refuse_to_overwrite(run, tokenizer)
        if tuning and not run.resumed:
            run.use_tuning(Path(tuning).expanduser())
        world = run.world
        start = GPT.from_pretrained(model, fused=fused, **config) if model else None
        preset = preset or _default_preset(start, world.device)
        defaults = presets.preset(preset)
        context = context or (start.config if start else defaults.config).n_positions
        sizes = start.config if start else _new_config(run, defaults, n_positions=context, **config)
        check_range("context", context, 2, sizes.n_positions)
        check_model_fits(dataclasses.replace(sizes, vocab_size=1), world.device)  # the vocabulary may come out smaller
        batch_size = batch_size or defaults.batch_size
        if batch_size < world.size:
            raise ValueError(f"batch_size is {batch_size}; {world.size} processes share it, so it must be no smaller")
        run.require(
            text=_text_fingerprint(run, corpus),
            model=start and _fingerprint(start),
            preset=preset,
            batch_size=batch_size,
            context=context,
            held_out=held_out,
            **{name: value for name, value in dataclasses.asdict(sizes).items() if name != "n_positions"},
        )

        with world.main_first():
            source = tokenizer or model or _train_vocabulary(corpus, sizes.vocab_size, run.folder)
            vocabulary = Tokenizer.from_pretrained(source)
            run.require(tokenizer=vocabulary.fingerprint[:16])
            ids = token_file(corpus, vocabulary, run.folder)
        windows = Windows(ids, context, held_out, recipe.get("seed", Recipe.seed))
        if not run.resumed and batch_size > max(10 * windows.per_epoch, _SMALL_BATCH):
            raise ValueError(
                f"batch_size is {batch_size:,}, but the whole corpus is {windows.per_epoch:,} windows of "
                f"{context:,} tokens; add text, or lower --batch-size"
            )
        steps = recipe.get("steps") or max(round((epochs or defaults.epochs) * windows.per_epoch / batch_size), 1)
        chosen = dataclasses.replace(Recipe(steps, defaults.lr, defaults.warmup or steps // 10), **recipe)
        run.require(**dataclasses.asdict(chosen))

        torch.manual_seed(chosen.seed)
        gpt = start or GPT(dataclasses.replace(sizes, vocab_size=len(vocabulary)), fused=fused)
        if len(vocabulary) > gpt.config.vocab_size:
            gpt.resize_token_embeddings(len(vocabulary))
        gpt.to(world.device).gradient_checkpointing_enable(recompute)
        dtype = choose_dtype(chosen.precision, world.device)
        rows = options.micro_batch_size or rows_that_fit(gpt.config, context, world.device, dtype, fused)
        job = LanguageModelling(run, vocabulary, ids, windows, batch_size, rows, probe)
        job.fused, job.flops_per_token = fused, gpt.config.flops_per_token(context)
        eval_every = options.eval_every or min(max(steps // 10, 100), 2000)
        _train(job, gpt, chosen, dataclasses.replace(options, micro_batch_size=rows, eval_every=eval_every), dtype)
    return gpt.eval()


def _train(job: LanguageModelling, model: GPT, recipe: Recipe, options: Options, dtype: torch.dtype) -> None:
    run, world, steps, windows, config = job.run, job.run.world, recipe.steps, job.windows, model.config
    backend = backend_name(world.device, dtype) if job.fused else "reference"
    epochs = steps * job.batch_size / windows.per_epoch
    run.console.print(
        f"Text: {len(job.ids):,} tokens, {sum(map(len, windows.held_out)):,} held out; "
        f"vocabulary {len(job.tokenizer):,}\n"
        f"Model: {config.n_layer} layers, width {config.n_embd}, {config.n_head} heads, "
        f"{sum(param.numel() for param in model.parameters()):,} parameters\n"
        f"Run: {steps:,} steps of {job.batch_size} x {windows.context} tokens, {epochs:.3g} epochs\n"
        f"Backend: {backend}, in {str(dtype).removeprefix('torch.')} on {world.size} x {device_name(world.device)}"
    )
    if recipe.warmup >= steps > 1:
        run.console.print(f"The run ends within its {recipe.warmup:,} steps of warm-up; --warmup shortens them.")
    finished = run.step == steps
    if job.fused and steps >= _LONG_RUN and not finished:
        quick_check(world.device, dtype)
    if not run.resumed:
        with autocast(world.device, dtype):
            job.evaluate(model.eval(), 0)
    train(run, model, job, recipe, options)
    if world.is_main:
        if finished:  # a kill may have come between the last checkpoint and the files that follow it
            job.saved(model)
        with autocast(world.device, dtype):
            _report(run, model, job.tokenizer, recipe.seed)


def _take_fields(settings: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {field.name: settings.pop(field.name) for field in dataclasses.fields(kind) if field.name in settings}


def _read_corpus(text: Any, out: Path, reading: dict[str, Any]) -> Corpus:
    if isinstance(text, Corpus):
        if reading:
            raise ValueError(f"give {' and '.join(sorted(reading))} to the Corpus, which reads the text")
        return text
    corpus = Corpus(text, exclude=out, **reading)
    # `exclude` spares a source that is the run's folder itself, and that holds the log.
    corpus.files = [path for path in corpus.files if path.resolve() != (out / METRICS).resolve()]
    return corpus


def _text_fingerprint(run: Run, corpus: Corpus) -> str:
    """A run whose text's encoding was guessed goes on once that encoding is named."""
    saved = run.settings.get("text")
    is_the_same = saved and corpus.encoding and corpus.fingerprint_with(None).startswith(saved)
    return str(saved) if is_the_same else corpus.fingerprint[:16]


def _new_config(run: Run, preset: presets.Preset, **given: Any) -> Config:
    config = dataclasses.replace(preset.config, **given)
    if "initializer_range" in given or preset.init_gain is None:
        return config
    deviation = run.settings.get("initializer_range", round(preset.init_gain / math.sqrt(config.n_embd), 2))
    return dataclasses.replace(config, initializer_range=deviation)


def _refuse_to_overwrite(run: Run, tokenizer: str | Path | None) -> None:
    """A run writes these files only after its first checkpoint, so without one they are somebody else's."""
    names = ["config.json", "model.safetensors", "loss.png", "zero_shot.png"]
    if not tokenizer or Path(tokenizer).resolve() != run.folder.resolve():
        names += ["tokenizer.json", "tokenizer_config.json"]
    if not begins_with(run.folder / "tokens.bin", b'{"format": '):  # ours comes before any checkpoint
        names.append("tokens.bin")
    if not run.resumed and (found := [name for name in names if (run.folder / name).exists()]):
        raise ValueError(f"{run.folder} already holds {found[0]}, and no run to resume; choose another --out")


def _default_preset(start: GPT | None, device: torch.device) -> str:
    """One that suits the machine; or, for existing weights, one whose learning rate suits their width."""
    if start is None:
        return "small" if device.type == "cuda" else "tiny"
    return presets.suited_to(start.config)


def _fingerprint(model: GPT) -> str:
    """Tells one set of weights from another, wherever their folder has moved. Any training changes this table."""
    return hashlib.sha256(model.transformer.positions_embed.weight.detach().numpy().tobytes()).hexdigest()[:16]


def _train_vocabulary(corpus: Corpus, size: int, cache: Path) -> Path:
    folder = cache / f".vocabulary-{size}-{corpus.fingerprint[:16]}"
    atomic.recover(folder)
    if not (folder / "tokenizer.json").exists():
        Tokenizer.train(corpus.texts("Learning a vocabulary"), size).save_pretrained(folder)
    return folder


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
