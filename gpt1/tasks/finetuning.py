"""A whole fine-tuning run, from the data and a model to a folder that predicts."""

import dataclasses
import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gpt1 import atomic
from gpt1.checkpoint import resolve
from gpt1.model import GPT
from gpt1.tasks.catalog import find_task
from gpt1.tasks.job import TaskJob, score_together
from gpt1.tasks.predictor import Predictor, read_description, with_head
from gpt1.tasks.scoring import score_table
from gpt1.tasks.settings import Settings
from gpt1.tasks.splits import Data, Splits, read_splits
from gpt1.tasks.task import Task
from gpt1.tasks.transform import Encoded, Specials
from gpt1.tokenizer import Tokenizer
from gpt1.training import presets
from gpt1.training.hardware import choose_dtype, rows_that_fit
from gpt1.training.loop import Options, Run, open_run, train

RESULTS_FORMAT = 1


def finetune(
    task: Task | str,
    data: Data,
    out: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    dev: Data | None = None,
    device: str = "auto",
    micro_batch_size: int | None = None,
    save_minutes: float = 10.0,
    tensorboard: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train `model`, or a `preset` from scratch, keep the best epoch in `out`, and return what results.json holds.

    `data` is a folder of splits, one file, or examples. Other keywords are fields of `Settings`. Calling this again
    continues an interrupted run.
    """
    if (model is None) == (preset is None):
        raise ValueError("pass either --model, the weights to start from, or --preset, to start from scratch")
    chosen, scratch = Settings(**settings), None if preset is None else presets.preset(preset)
    options = Options(micro_batch_size, save_minutes=save_minutes, tensorboard=tensorboard)
    splits = _sample(read_splits(find_task(task), data, dev), chosen)
    task, recipe = splits.task, chosen.recipe(len(splits.train), scratch and scratch.lr)
    torch.manual_seed(chosen.seed)
    start = None if model is None else _load(model)
    positions = (start[0].config if start else scratch.config).n_positions
    if (context := chosen.context or positions) > positions and start:
        raise ValueError(f"context is {context}; the model has {positions} positions")

    with open_run(out, device) as run:
        source = preset or "weights " + _digest([start[0].transformer.positions_embed.weight.tolist()])
        examples = (example[:3] for part in (splits.train, *splits.dev.values()) for example in part)
        described = {"task": task.name, "kind": task.kind, "labels": task.labels, "metric": task.metric}
        given = dataclasses.asdict(chosen) | dataclasses.asdict(recipe) | {"context": context}
        _claim(run, {**described, "data": _digest(examples), "model": source, **given})
        gpt, tokenizer, specials = start or _from_scratch(run, scratch, splits, context)
        predictor = Predictor(task, with_head(gpt, task, chosen.dropout), tokenizer, specials, context)
        predictor.precision = chosen.precision
        predictor.origin = {"trained_on": splits.trained_on, "settings": run.settings}
        if task.regression:
            targets = np.array([example.label for example in splits.train])
            predictor.score_mean, predictor.score_std = float(targets.mean()), float(targets.std()) or 1.0

        encoded, scored = predictor.encode(splits.train), splits.dev | splits.test
        for examples in scored.values():  # a choice that does not fit should stop the run now, not after an epoch
            predictor.encode(examples)
        _announce(run, splits, encoded, context)
        job = TaskJob(run, predictor, encoded, splits.dev, chosen)
        at_once = micro_batch_size or _examples_that_fit(run, gpt, encoded, chosen.precision)
        options = dataclasses.replace(options, micro_batch_size=at_once, eval_every=job.steps_per_epoch)
        train(run, predictor.model, job, recipe, options)

        run.world.gather(None)  # the others wait here for the main process's last save
        best = Predictor.from_pretrained(run.folder, device=run.world.device)
        best.precision = chosen.precision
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
            with atomic.write_file(run.folder / "results.json") as path:
                path.write_text(json.dumps(results, indent=2) + "\n")
        run.console.print(f"Kept epoch {results['best_epoch']} of {chosen.epochs} in {run.folder}.")
        run.console.print(score_table(task, scores))
    return results


def _sample(splits: Splits, settings: Settings) -> Splits:
    if settings.limit is None:
        return splits
    kept = np.random.default_rng(settings.seed).permutation(len(splits.train))[: settings.limit]
    return splits._replace(train=[splits.train[index] for index in sorted(kept)])


def _digest(items: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for item in items:
        digest.update(json.dumps(item).encode())
    return digest.hexdigest()[:12]


def _claim(run: Run, settings: dict[str, Any]) -> None:
    """Refuse a folder whose model or checkpoint is not this run's. A kill can leave a best epoch and no checkpoint."""
    if not run.resumed and (saved := read_description(run.folder)):
        run.settings = saved["origin"].get("settings", {})
    if (run.resumed or (run.folder / "config.json").exists()) and "task" not in run.settings:
        raise ValueError(f"{run.folder} holds a model that this run would overwrite; choose another --out")
    run.require(**settings)


def _load(model: str | os.PathLike[str]) -> tuple[GPT, Tokenizer, Specials]:
    """A model that was fine-tuned before keeps its special tokens."""
    gpt, tokenizer = GPT.from_pretrained(model), Tokenizer.from_pretrained(model)
    if len(tokenizer) > gpt.config.vocab_size:
        raise ValueError(f"{model}: the tokenizer has {len(tokenizer)} tokens, and the model {gpt.config.vocab_size}")
    saved = read_description(resolve(model))
    return gpt, tokenizer, saved["specials"] if saved else _add_specials(gpt)


def _from_scratch(run: Run, preset: presets.Preset, splits: Splits, context: int) -> tuple[GPT, Tokenizer, Specials]:
    with run.world.main_first():
        if run.world.is_main and not run.resumed and not read_description(run.folder):
            texts = dict.fromkeys(text for example in splits.train for text in (*example.texts, *example.choices))
            Tokenizer.train(texts, preset.config.vocab_size).save_pretrained(run.folder)
    tokenizer = Tokenizer.from_pretrained(run.folder)
    gpt = GPT(dataclasses.replace(preset.config, vocab_size=len(tokenizer), n_positions=context))
    return gpt, tokenizer, _add_specials(gpt)


def _add_specials(gpt: GPT) -> Specials:
    size = gpt.config.vocab_size
    gpt.resize_token_embeddings(size + 3)
    return Specials(size, size + 1, size + 2)


def _examples_that_fit(run: Run, gpt: GPT, encoded: list[Encoded], precision: str) -> int:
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
