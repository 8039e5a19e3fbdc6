"""A whole fine-tuning run, from the data and a model to a folder that predicts."""

import dataclasses
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpt1.io import atomic
from gpt1.io.tensor_files import read_json
from gpt1.model import LanguageModel
from gpt1.tasks.catalog import find_task
from gpt1.tasks.finetuning.job import TaskJob, score_together
from gpt1.tasks.finetuning.settings import PAPER_LR, Settings
from gpt1.tasks.finetuning.start import untrained
from gpt1.tasks.predicting.predictor import HEAD_FILE, Predictor, read_description
from gpt1.tasks.predicting.scoring import score_table
from gpt1.tasks.predicting.sequences import Encoded
from gpt1.tasks.reading.examples import Data
from gpt1.tasks.reading.splits import Splits, read_splits
from gpt1.tasks.task import Task
from gpt1.training import presets
from gpt1.training.hardware import choose_device, choose_dtype, rows_that_fit
from gpt1.training.loop import Options, Run, open_run, train
from gpt1.training.presets import Preset
from gpt1.training.run import begins_with
from gpt1_kernels import backend_name

RESULTS, RESULTS_FORMAT = "results.json", 1
_MODEL_FILES = ("config.json", "model.safetensors", "tokenizer.json")
_OTHER_FILES = (RESULTS, HEAD_FILE, "tokenizer_config.json")
# How a run that does not name these settings was trained.
_UNRECORDED = {"lm_mean": "token", "model_dropout": None, "transfer_layers": None}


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
    micro_batch_size: int | None = None,
    save_minutes: float = 10.0,
    tensorboard: bool = False,
    cuda_graph: bool = True,
    ddp_graph: bool = False,
    bf16_allreduce: bool = False,
    rescore: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Train `model`, or a `preset` from scratch, keep the best epoch in `out`, and return what results.json holds.

    `data` is a folder of splits, one file, examples, a table, or a mapping with a table for each split. Other keywords
    are fields of `Settings`. Calling this again continues an interrupted run. A finished one is scored again, unless
    `rescore` is false.
    """
    chosen, source = Settings(**settings), _source(model, preset)
    choose_device(device)  # a wrong name should not wait for the data and the model
    options = Options(
        micro_batch_size=micro_batch_size,
        save_minutes=save_minutes,
        cuda_graph=cuda_graph,
        tensorboard=tensorboard,
        ddp_graph=ddp_graph,
        bf16_allreduce=bf16_allreduce,
    )
    splits = _sample(read_splits(find_task(task), data, dev, encoding), chosen)
    task, predictor = splits.task, untrained(splits, chosen, source)
    preset_lr = source.lr if isinstance(source, Preset) else None
    suited_lr = presets.preset(presets.suited_to(predictor.model.gpt.config)).finetune_lr
    recipe = chosen.recipe(len(splits.train), preset_lr, suited_lr)
    encoded, scored = predictor.encode(splits.train), splits.dev | splits.test
    for examples in scored.values():  # a choice that does not fit should stop the run now, not after an epoch
        predictor.encode(examples)

    with open_run(os.fspath(out), device) as run:
        _claim(run)
        chosen = dataclasses.replace(chosen, lm_mean=chosen.lm_mean or run.settings.get("lm_mean", "sequence"))
        if model and chosen.lr is None and run.settings.get("lr") == PAPER_LR:  # once the default at any width
            recipe = dataclasses.replace(recipe, lr=PAPER_LR)
        run.require(**dataclasses.asdict(chosen) | dataclasses.asdict(recipe) | _identity(predictor, splits, preset))
        if not rescore and run.step == recipe.steps and (run.folder / RESULTS).exists():
            return read_json(run.folder / RESULTS, dict)
        predictor.origin = {"trained_on": splits.trained_on, "settings": run.settings}
        _announce(run, splits, encoded, predictor.context)
        run.console.print(f"{recipe.steps:,} steps, at a peak learning rate of {recipe.lr:g}.")
        job = TaskJob(run, predictor, encoded, splits.dev, chosen)
        at_once = micro_batch_size or _examples_that_fit(run, predictor.model.gpt, encoded, chosen.precision)
        options = dataclasses.replace(options, micro_batch_size=at_once, eval_every=job.steps_per_epoch)
        if run.step < recipe.steps:
            run.note_backend(backend_name(run.world.device))
        train(run, predictor.model, job, recipe, options)

        run.world.gather(None)  # the others wait here for the main process's last save
        best = Predictor.from_pretrained(run.folder, device=run.world.device)
        best.precision, best.tokenizer = chosen.precision, predictor.tokenizer
        scores = score_together(run.world, best, scored)
        headline = next(iter(splits.test or splits.dev))
        results = {
            "format": RESULTS_FORMAT,
            "task": task.name,
            "split": headline,
            "metric": task.metric,
            **{metric: scores[headline][metric] for metric in task.metrics},
            "best_epoch": best.origin["epoch"],
            "epochs": run.state["epochs"],
            "train": {"split": splits.trained_on, "examples": len(encoded), "cut": sum(one.cut for one in encoded)},
            "scores": scores,
        }
        if run.world.is_main:
            with atomic.write_file(run.folder / RESULTS) as path:
                path.write_text(json.dumps(results, indent=2) + "\n")
        run.console.print(f"Kept epoch {results['best_epoch']} of {chosen.epochs} in {run.folder}.")
        run.console.print(score_table(task, scores))
    return results


def _source(model: str | os.PathLike[str] | None, preset: str | None) -> Preset | str:
    if model and not preset:
        return os.fspath(model)
    if preset and not model:
        return presets.preset(preset)
    raise ValueError("pass either --model, the weights to start from, or --preset, to start from scratch")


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
    """Refuse a folder whose model or checkpoint is not this run's. A kill can leave a best epoch and no checkpoint."""
    if not run.resumed and (saved := read_description(run.folder)):
        run.settings = saved["origin"].get("settings", {})
    taken = run.resumed or any((run.folder / name).exists() for name in _MODEL_FILES)
    if taken and "task" not in run.settings:
        raise ValueError(f"{run.folder} holds a model that this run would overwrite; choose another --out")
    others = [] if "task" in run.settings else [name for name in _OTHER_FILES if (run.folder / name).exists()]
    if others or not any(begins_with(run.folder / RESULTS, b'{%s  "format": ' % end) for end in (b"\n", b"\r\n")):
        name = others[0] if others else RESULTS
        raise ValueError(f"{run.folder} already holds {name}, which is not this run's; choose another --out")
    if "task" in run.settings:
        run.settings = _UNRECORDED | run.settings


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
    run.console.print(f"{cut:,} training examples were cut to fit {context} tokens.")
