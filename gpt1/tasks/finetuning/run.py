"""A whole fine-tuning run, from the data and a model to a folder that predicts."""

import dataclasses
import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from gpt1.io import atomic
from gpt1.io.tensor_files import read_json
from gpt1.messages import name_some
from gpt1.model import LanguageModel
from gpt1.tasks.catalog import find_task
from gpt1.tasks.finetuning.job import PLOT, TaskJob, predict_together
from gpt1.tasks.finetuning.settings import Settings, defaults_for
from gpt1.tasks.finetuning.start import untrained
from gpt1.tasks.predicting.predictor import HEAD_FILE, TRAINED_FILE, Predictor, read_description
from gpt1.tasks.predicting.scoring import Scores, print_scores, score
from gpt1.tasks.predicting.sequences import Encoded
from gpt1.tasks.reading.examples import Data
from gpt1.tasks.reading.splits import Splits, read_splits
from gpt1.tasks.task import Example, Task
from gpt1.training import presets
from gpt1.training.hardware import choose_device, choose_dtype, rows_that_fit
from gpt1.training.loop import Options, Run, open_run, train
from gpt1.training.presets import Preset
from gpt1.training.run import begins_with, saved_settings

log = logging.getLogger(__name__)

RESULTS, RESULTS_FORMAT = "results.json", 1
_MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json")
_OTHER_FILES = (RESULTS, HEAD_FILE, TRAINED_FILE, PLOT, "tokenizer_config.json")
# The flags that may change when a run is resumed.
_RUNNING = ("micro_batch_size", "save_minutes", "tensorboard", "cuda_graph", "ddp_graph", "bf16_allreduce")
# How a stored run that does not name these settings was trained.
_UNRECORDED = {"lm_mean": "token", "model_dropout": None, "transfer_layers": None, "split_by": "row"}


def finetune(
    task: Task | str,
    data: Data,
    out: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    dev: Data | None = None,
    encoding: str | None = None,
    device: str = "auto",
    on_log: Callable[[dict[str, Any]], object] | None = None,
    rescore: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Train `model`, or a `preset` from scratch, keep the best epoch in `out`, and return what results.json holds.

    Calling this again continues an interrupted run. Arguments that are not described here are `gpt1 finetune`'s flags.

    Args:
        task: A `Task`, or the name of one of the paper's.
        data: A folder of splits, one file, examples, a table, or a mapping with a table for each split.
        on_log: Called with each line of metrics.jsonl, as a dict, in the main process.
        rescore: Whether a finished run is scored again.
        **settings: `epochs`, `batch_size`, `lr`, `lm_weight`, `seed`, `micro_batch_size` and the other flags.
    """
    running = {name: settings.pop(name) for name in _RUNNING if name in settings}
    options = Options(on_log=on_log, **{"cuda_graph": True} | running)
    given = {name: value for name, value in settings.items() if value is not None}
    chosen, source = Settings(**given), _source(model, preset)
    choose_device(device)  # a wrong name should not wait for the data and the model
    stored = _stored_settings(Path(out))
    split_by = stored.get("split_by", "text")
    # A run that was split by row also read class ids without their names, and must go on with the same examples.
    task = find_task(task) if split_by == "text" else dataclasses.replace(find_task(task), class_names=None)
    splits = _sample(read_splits(task, data, dev, encoding, by_text=split_by == "text"), chosen)
    task, predictor = splits.task, untrained(splits, chosen, source)
    defaults = defaults_for(source if isinstance(source, Preset) else predictor.model.gpt.config)
    chosen = Settings(**defaults | _defaults_of(stored, pretrained=bool(model)) | given)
    recipe, encoded = chosen.recipe(len(splits.train)), predictor.encode(splits.train)
    trained = frozenset(one.fingerprint for one in encoded)
    if "held_out" in splits.dev and split_by == "text":
        splits.dev["held_out"] = _truly_held_out(trained, predictor, splits.dev["held_out"])
    predictor.trained |= trained
    # This also stops the run now, not after an epoch, if a choice does not fit.
    seen = {name: predictor.was_trained_on(examples) for name, examples in (splits.dev | splits.test).items()}
    # Rows that were trained on would favour the epoch that recalls the most. Runs split by row began with them in.
    unseen = {name: _without(examples, seen[name] or ()) or examples for name, examples in splits.dev.items()}
    picking = unseen if split_by == "text" else splits.dev

    with open_run(os.fspath(out), device) as run:
        _claim(run)
        identity = _identity(predictor, splits, preset) | {"split_by": split_by}
        run.require(**dataclasses.asdict(chosen) | dataclasses.asdict(recipe) | identity)
        if not rescore and run.step == recipe.steps and (run.folder / RESULTS).exists():
            return read_json(run.folder / RESULTS, dict)
        predictor.origin = {"trained_on": splits.trained_on, "settings": run.settings}
        _announce(run, splits, encoded, predictor.context)
        run.console.print(f"{recipe.steps:,} steps, at a peak learning rate of {recipe.lr:g}.")
        job = TaskJob(run, predictor, encoded, picking, chosen)
        at_once = options.micro_batch_size or _examples_that_fit(run, predictor.model.gpt, encoded, chosen.precision)
        options = dataclasses.replace(options, micro_batch_size=at_once, eval_every=job.steps_per_epoch)
        train(run, predictor.model, job, recipe, options)

        run.world.gather(None)  # the others wait here for the main process's last save
        best = Predictor.from_pretrained(run.folder, device=run.world.device)
        best.precision, best.tokenizer = chosen.precision, predictor.tokenizer
        scores: Scores = {}
        for name, examples in (splits.dev | splits.test).items():
            scores |= score(task, name, examples, predict_together(run.world, best, examples)[0], seen[name])
        return _report(run, splits, encoded, scores, best.origin["epoch"])


def _source(model: str | os.PathLike[str] | None, preset: str | None) -> Preset | str:
    if model and not preset:
        return os.fspath(model)
    if preset and not model:
        return presets.preset(preset)
    raise ValueError("pass either --model, the weights to start from, or --preset, to start from scratch")


def _stored_settings(folder: Path) -> dict[str, Any]:
    """Those of the fine-tuning run in `folder`, or none. A kill can leave a best epoch and no checkpoint."""
    settings = saved_settings(folder)
    if not settings and folder.is_dir() and (saved := read_description(folder)):
        settings = saved["origin"].get("settings", {})
    return _UNRECORDED | settings if "task" in settings else {}


def _defaults_of(stored: dict[str, Any], pretrained: bool) -> dict[str, Any]:
    """The defaults that a stored run began with, where today's differ."""
    defaults = {"lm_mean": stored["lm_mean"]} if stored else {}
    if pretrained and stored.get("lr") == Settings.lr:  # once the default at any width
        defaults["lr"] = Settings.lr
    if stored.get("split_by") == "row":  # then the default from scratch too
        defaults["lm_weight"] = Settings.lm_weight
    return defaults


def _without(examples: list[Example], seen: Iterable[bool]) -> list[Example]:
    return [example for example, is_seen in zip(examples, seen, strict=True) if not is_seen]


def _truly_held_out(trained: frozenset[bytes], predictor: Predictor, held_out: list[Example]) -> list[Example]:
    """Texts that differ can still be the same tokens: once they are cut to fit, or where characters are unknown."""
    if not (kept := _without(held_out, (one.fingerprint in trained for one in predictor.encode(held_out)))):
        raise ValueError(
            f"every held-out example has the same tokens as a training one: the texts differ only after the first "
            f"{predictor.context} tokens, or in characters that the vocabulary lacks"
        )
    if lost := len(held_out) - len(kept):
        log.warning("%d held-out example(s) have the same tokens as a training one, and are not scored", lost)
    return kept


def _sample(splits: Splits, settings: Settings) -> Splits:
    if settings.limit is None:
        return splits
    kept = np.random.default_rng(settings.seed).permutation(len(splits.train))[: settings.limit]
    return splits._replace(train=[splits.train[index] for index in sorted(kept)])


def _identity(predictor: Predictor, splits: Splits, preset: str | None) -> dict[str, Any]:
    """What tells this run from another, wherever its files have moved. Any training changes the table of positions."""
    task, positions = predictor.task, predictor.model.gpt.transformer.positions_embed.weight
    return {
        "task": task.name,
        "kind": task.kind,
        "labels": task.labels,
        "metric": task.metric,
        "data": _digest(example[:3] for part in (splits.train, *splits.dev.values()) for example in part),
        "model": preset or "weights " + _digest(positions.tolist()),
        "tokenizer": predictor.tokenizer.fingerprint[:12],
        "context": predictor.context,
    }


def _digest(items: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item).encode())
    return digest.hexdigest()[:12]


def _claim(run: Run) -> None:
    """Refuse a folder whose model or checkpoint is not this run's."""
    run.settings = _stored_settings(run.folder)
    taken = run.resumed or any((run.folder / name).exists() for name in _MODEL_FILES)
    if taken and not run.settings:
        raise ValueError(f"{run.folder} holds a model that this run would overwrite; choose another --out")
    others = [] if run.settings else [name for name in _OTHER_FILES if (run.folder / name).exists()]
    if others or not any(begins_with(run.folder / RESULTS, b'{%s  "format": ' % end) for end in (b"\n", b"\r\n")):
        name = others[0] if others else RESULTS
        raise ValueError(f"{run.folder} already holds {name}, which is not this run's; choose another --out")


def _examples_that_fit(run: Run, gpt: LanguageModel, encoded: list[Encoded], precision: str) -> int:
    device = run.world.device
    longest = max(len(sequence) for one in encoded for sequence in one.sequences)
    rows = rows_that_fit(gpt.config, longest, device, choose_dtype(precision, device))
    return max(1, rows // max(len(one.sequences) for one in encoded))


def _announce(run: Run, splits: Splits, encoded: list[Encoded], context: int) -> None:
    """The count of each label shows a mistyped one."""
    task, cut = splits.task, sum(one.cut for one in encoded)
    sizes = {"train": splits.train, **splits.dev, **splits.test}
    run.console.print(
        f"{task.name} ({task.kind}): " + ", ".join(f"{name} {len(part):,}" for name, part in sizes.items())
    )
    if not task.regression:
        counts = Counter(example.label for example in splits.train)
        run.console.print("Training labels: " + ", ".join(f"{label!r} {counts[label]:,}" for label in task.labels))
        if not task.choices and (absent := [repr(label) for label in task.labels if not counts[label]]):
            log.warning("no training example has the label %s, so the model cannot learn it", name_some(absent))
    run.console.print(f"{cut:,} training examples were cut to fit {context} tokens.")


def _report(run: Run, splits: Splits, encoded: list[Encoded], scores: Scores, best_epoch: int) -> dict[str, Any]:
    """Print the scores, and write and return results.json."""
    task, headline = splits.task, next(iter(splits.test or splits.dev))
    figures = scores[headline]
    results = {
        "format": RESULTS_FORMAT,
        "task": task.name,
        "split": headline,
        "metric": task.metric,
        **{name: figures[name] for name in (*task.metrics, "majority_score", "seen") if name in figures},
        "best_epoch": best_epoch,
        "epochs": run.state["epochs"],
        "train": {"split": splits.trained_on, "examples": len(encoded), "cut": sum(one.cut for one in encoded)},
        "scores": scores,
    }
    if run.world.is_main:
        with atomic.write_file(run.folder / RESULTS) as path:
            path.write_text(json.dumps(results, indent=2) + "\n")
    run.console.print(f"Kept epoch {best_epoch} of {len(results['epochs'])} in {run.folder}; {PLOT} has the curves.")
    print_scores(run.console, task, scores)
    return results
