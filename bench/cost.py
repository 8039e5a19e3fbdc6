"""What one training step costs on a GPU, counted without one: `python -m bench.cost h100`. Counts, never timings."""

import argparse
import json
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

import gpt1
from bench import machine_code
from bench.ledger import Entry, Ledger, counting
from bench.standin import CARDS, stand_in
from bench.task_batches import BATCH_SIZE, LM_WEIGHT, TASKS, task_examples, task_model
from gpt1.tasks.predicting.packing import pack
from gpt1.training.optimizer import AdamW
from gpt1_kernels import restore_tuning, tuning_choices
from gpt1_kernels.support import static_shapes

MASKS = ("none", "padding", "documents")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def step_cost(
    gpu: str,
    *,
    batch: int = 64,
    length: int = 512,
    dtype: str | None = None,
    dropout: float = 0.1,
    mask: str = "none",
    checkpointing: bool = False,
    all_candidates: bool = False,
    epilogue: bool = False,
    finetune: str | None = None,
    **config: Any,
) -> dict[str, Any]:
    """Forward and backward with fp32 weights, then clipping and AdamW. Other keywords are fields of the `Config`.

    With `finetune`, a packed batch of that task's lengths takes the place of `batch`, `length` and `mask`.
    """
    dtype = dtype or ("fp16" if gpu == "t4" else "bf16")
    settings = gpt1.Config(**dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), dropout), **config)
    ids = torch.zeros(batch, length, dtype=torch.int64)
    masks = {"none": {}, "padding": {"attention_mask": ids + 1}, "documents": {"document_ids": ids}}[mask]
    if finetune:
        examples = task_examples(TASKS[finetune], settings, BATCH_SIZE)
        packed = pack(examples, mean_per_sequence=True, longest=max(len(each.sequences[0]) for each in examples))

    # As in a graph: no values are computed here, so there is no count of real tokens to read.
    with stand_in(gpu, try_all=all_candidates) as driver, static_shapes():
        with counting(driver):
            model = task_model(TASKS[finetune], settings) if finetune else gpt1.GPT(settings)
            getattr(model, "gpt", model).gradient_checkpointing_enable(checkpointing)
            optimizer = AdamW(model, 2.5e-4, scale_loss=dtype == "fp16")

        def forward_and_backward() -> Ledger:
            optimizer.zero_grad()
            with counting(driver) as ledger:
                with torch.autocast("cpu", DTYPES[dtype], enabled=dtype != "fp32"):
                    if finetune:
                        loss = model.losses(packed, BATCH_SIZE, packed["ends"].numel(), LM_WEIGHT)["loss"]
                    else:
                        loss = model(ids, labels=ids, **masks).loss
                optimizer.backward(loss)
            return ledger

        first = forward_and_backward()  # compiles and tunes
        if epilogue:
            restore_tuning({variant: {"EPILOGUE": 1} for variant, way in tuning_choices().items() if "EPILOGUE" in way})
        driver.queries = 0
        step = forward_and_backward()
        for _ in range(2):  # the first step makes the moments
            with counting(driver) as update:
                optimizer.step()

    entries = update.entries | (first if all_candidates else step).entries
    kernels = {name: _describe(entry, gpu) for name, entry in entries.items()}
    return {
        "launches": sum(entry.launches for entry in step.entries.values()),
        "other_gb": _gb(sum(entry.bytes for entry in step.entries.values() if not entry.is_matmul)),
        "matmul_and_attention_gb": _gb(sum(entry.bytes for entry in step.entries.values() if entry.is_matmul)),
        "peak_gb": _gb(step.peak),
        "attention_per_score": _attention_per_score(kernels) if not all_candidates else None,
        "optimizer_ops": sum(entry.launches for entry in update.entries.values()),
        "optimizer_gb": _gb(sum(entry.bytes for entry in update.entries.values())),
        "host_syncs": step.host_syncs + update.host_syncs,
        "device_queries": driver.queries,
        "kernels": dict(sorted(kernels.items(), key=lambda item: -item[1]["gb"])),
    }


def _gb(size: int) -> float:
    return round(size / 1e9, 2)


def _describe(entry: Entry, gpu: str) -> dict[str, Any]:
    row: dict[str, Any] = {"launches": entry.launches, "gb": _gb(entry.bytes)}
    if launch := entry.last:
        row |= {"warps": launch.metadata.num_warps, "shared_bytes": launch.metadata.shared}
        if CARDS[gpu].backend == "cuda":
            row |= machine_code.read(launch.binary)._asdict()
            if "WORDS" in launch.arguments:  # the mask: a thread's whole code, over the bits that it draws
                row["per_score"] = round(row["instructions"] * row["warps"] / launch.arguments["WORDS"], 1)
    return row


def _attention_per_score(kernels: dict[str, dict[str, Any]]) -> float:
    """All three passes, and the drawing of the mask."""
    return round(sum(row.get("per_score", 0) for row in kernels.values()), 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cost", description=__doc__)
    parser.add_argument("gpu", choices=CARDS)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--layers", type=int, default=12, dest="n_layer")
    parser.add_argument("--dtype", choices=DTYPES, help="bf16 unless given, and fp16 on a T4")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--mask", choices=MASKS, default="none")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--all-candidates", action="store_true", help="list the first step, with all that tuning tries")
    parser.add_argument("--epilogue", action="store_true", help="as if tuning had put GELU inside its matmuls (h100)")
    parser.add_argument("--finetune", choices=TASKS, help="a fine-tuning step, on 32 examples of this task's lengths")
    parser.add_argument("--json", action="store_true")
    options = vars(parser.parse_args())
    as_json = options.pop("json")
    if min(options["batch"], options["length"]) < 1:
        parser.error("--batch and --length must be at least 1")
    try:
        report = step_cost(**options)
    except ValueError as error:
        parser.error(str(error))
    if as_json:
        print(json.dumps(report, indent=1))
        return
    kernels = report.pop("kernels")
    columns = list(max(kernels.values(), key=len))
    table = Table("kernel", *(column.replace("_", "\n") for column in columns), box=None, pad_edge=False)
    for name, row in kernels.items():
        table.add_row(name.replace("_kernel", ""), *(str(row.get(column, "")) for column in columns))
    Console(width=160).print(table)
    print(
        f"\nCounts for {options['gpu']}, not timings:", *(f"{key} {value}" for key, value in report.items()), sep="\n  "
    )


if __name__ == "__main__":
    main()
