"""BERT-base with random weights, and batches that have the lengths of SST-2's and MRPC's examples."""

import csv
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bench.baselines import optional
from gpt1 import Config

BATCH_SIZE = 32
_EXAMPLES = 3584  # whole batches, and nearly all of MRPC
_TOKENIZER = "google-bert/bert-base-uncased"


class Task(NamedTuple):
    """`mean`, `std` and `longest` describe its training set, in bert-base-uncased's tokens."""

    name: str
    columns: tuple[str, ...]
    mean: float
    std: float
    longest: int


TASKS = {
    "sst2": Task("SST-2", ("sentence",), mean=13.4, std=9.7, longest=66),
    "mrpc": Task("MRPC", ("#1 String", "#2 String"), mean=53.2, std=13.0, longest=103),
}


def bert(like: Config | None = None) -> nn.Module:
    """A classifier on SDPA, with dropout 0.1. It is BERT-base, or has the sizes of `like`."""
    transformers, sizes = optional("transformers"), {}
    if like is not None:
        sizes = {"hidden_size": like.n_embd, "num_hidden_layers": like.n_layer, "num_attention_heads": like.n_head}
        sizes |= {"intermediate_size": 4 * like.n_embd, "vocab_size": like.vocab_size}
    # Left unset, the problem's type is written by the first call, and torch.compile would compile again.
    config = transformers.BertConfig(attn_implementation="sdpa", problem_type="single_label_classification", **sizes)
    return transformers.BertForSequenceClassification(config)


def lengths(task: Task) -> tuple[np.ndarray, str]:
    """Examples' lengths in a seeded random order, and "real" or "seeded".

    They are real where GPT1_TEST_DATA holds the task and the tokenizer can be loaded.
    """
    draw = np.random.default_rng(0)
    try:
        path = Path(os.environ["GPT1_TEST_DATA"], "tasks", task.name, "train.tsv")
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        tokenizer = optional("transformers").AutoTokenizer.from_pretrained(_TOKENIZER)
    except (KeyError, OSError):
        # The beta distribution from 3 tokens to the longest that has the task's mean and deviation.
        span = task.longest - 3
        mean, variance = (task.mean - 3) / span, (task.std / span) ** 2
        weight = mean * (1 - mean) / variance - 1
        return (3 + span * draw.beta(mean * weight, (1 - mean) * weight, _EXAMPLES)).round().astype(int), "seeded"
    chosen = draw.permutation(len(rows))[:_EXAMPLES]
    texts = [[rows[index][column] for index in chosen] for column in task.columns]
    return np.array([len(ids) for ids in tokenizer(*texts)["input_ids"]]), "real"


def batches(
    lengths: np.ndarray, count: int, device: torch.device, *, by_length: bool = False
) -> list[dict[str, Tensor]]:
    """Each is padded to its own longest row. Batches `by_length` are taken evenly from the shortest to the longest."""
    groups = (np.sort(lengths) if by_length else lengths)[: len(lengths) // BATCH_SIZE * BATCH_SIZE]
    groups, generator = torch.from_numpy(groups).view(-1, BATCH_SIZE), torch.Generator().manual_seed(0)

    def batch(group: Tensor) -> dict[str, Tensor]:
        mask = (torch.arange(int(group.max())) < group[:, None]).long()
        ids = torch.randint(1, 200, mask.shape, generator=generator) * mask
        labels = torch.randint(2, group.shape, generator=generator)
        tensors = {"input_ids": ids, "token_type_ids": torch.zeros_like(ids), "attention_mask": mask, "labels": labels}
        return {name: tensor.to(device) for name, tensor in tensors.items()}

    return [batch(groups[(2 * index + 1) * len(groups) // (2 * count)]) for index in range(count)]


def real_tokens(batches: list[dict[str, Tensor]]) -> int:
    return sum(int(batch["attention_mask"].sum()) for batch in batches)


def with_max_tokens(batch: dict[str, Tensor]) -> dict[str, Any]:
    """As a collator would give it for a CUDA graph: the count of real tokens, rounded up to one of a few sizes."""
    return batch | {"max_tokens": math.ceil(real_tokens([batch]) / 128) * 128}


def padding_ratio(batches: list[dict[str, Tensor]]) -> float:
    """All positions over real ones: the most that leaving the padding out can gain."""
    return sum(batch["attention_mask"].numel() for batch in batches) / real_tokens(batches)
