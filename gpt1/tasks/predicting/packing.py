"""A batch's sequences laid end to end in rows, so that a random batch computes almost no padding."""

import heapq
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gpt1.model.inputs import IGNORE
from gpt1.tasks.predicting.sequences import Encoded

_MOST_PADDING = 0.05
_SIZES_AN_OCTAVE = 5  # of padded batches: each is 15% larger than the last, so a batch wastes half that on average
_LEAST_WIDTH = 256  # of their rows. Wider ones fill more evenly, but attention's dropout mask grows with the square


def pack(
    examples: Sequence[Encoded], *, mean_per_sequence: bool = False, longest: int | None = None
) -> dict[str, Tensor]:
    """A batch as `TaskModel` takes it. With `mean_per_sequence`, each sequence's next tokens weigh 1 in all.

    Given the `longest` sequence of all the data, batches are padded to a few shapes, so that each can have a graph.
    """
    sequences = [sequence for example in examples for sequence in example.sequences]
    lengths = [len(sequence) for sequence in sequences]
    if longest is None:
        width, starts = lay_out(lengths)
        size = (max(starts) // width + 1) * width
        document_ids = np.full(size, -1)
    else:
        rows, width, starts = lay_out_in_a_usual_shape(lengths, longest=longest)
        size = rows * width
        document_ids = -1 - np.arange(size) % 2  # each pad is a document, or a long run would outgrow the positions
    input_ids, next_ids = np.zeros(size, int), np.full(size, IGNORE)
    for number, (start, sequence) in enumerate(zip(starts, sequences, strict=True)):
        end = start + len(sequence)
        input_ids[start:end], document_ids[start:end], next_ids[start : end - 1] = sequence, number, sequence[1:]

    counts = np.array([len(example.sequences) for example in examples])
    ends = np.full((len(examples), counts.max()), -1)
    ends[np.arange(counts.max()) < counts[:, None]] = np.add(starts, [len(sequence) - 1 for sequence in sequences])
    grids = {"input_ids": input_ids, "document_ids": document_ids, "next_ids": next_ids}
    if mean_per_sequence:
        shares = np.array([1 / (len(sequence) - 1) for sequence in sequences], np.float32)
        grids["next_weights"] = np.where(next_ids == IGNORE, np.float32(0), shares[document_ids.clip(0)])
    return {
        **{name: torch.from_numpy(array).view(-1, width) for name, array in grids.items()},
        "ends": torch.from_numpy(ends),
        "targets": torch.tensor([example.target for example in examples], dtype=torch.float32),
    }


def lay_out(lengths: Sequence[int]) -> tuple[int, list[int]]:
    """The rows' width, and where each sequence starts in the flattened rows.

    Fewer rows even out better, but attention's mask grows with the square of their width, so this takes the most rows
    that keep the padding low.
    """
    total = sum(lengths)
    rows = total // max(lengths)
    while True:
        width, places = _deal(lengths, rows=rows)
        if total >= (1 - _MOST_PADDING) * rows * width:
            return width, [row * width + column for row, column in places]
        rows = rows * 7 // 8


def lay_out_in_a_usual_shape(lengths: Sequence[int], *, longest: int) -> tuple[int, int, list[int]]:
    """The rows, width and starts in the first of a fixed series of shapes that holds these sequences."""
    step = math.floor(_SIZES_AN_OCTAVE * math.log2(sum(lengths)))
    while True:
        size = 2 ** (step / _SIZES_AN_OCTAVE)
        rows = max(int(size // max(longest, _LEAST_WIDTH)), 1)
        width = math.ceil(size / rows / 8) * 8  # cuBLAS's fast kernels need a multiple of 8 tokens
        needed, places = _deal(lengths, rows=rows)
        if needed <= width:
            return rows, width, [row * width + column for row, column in places]
        step += 1


def _deal(lengths: Sequence[int], *, rows: int) -> tuple[int, list[tuple[int, int]]]:
    """Longest first, each sequence goes to the emptiest row. Returns the width needed, and each (row, column)."""
    filled, places = [(0, row) for row in range(rows)], [(0, 0)] * len(lengths)
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        used, row = filled[0]
        places[index] = row, used
        heapq.heapreplace(filled, (used + lengths[index], row))
    return max(filled)[0], places


def in_runs(examples: Sequence[Encoded], device: torch.device) -> Iterator[Sequence[Encoded]]:
    """Consecutive runs of a size that suits the device, for inference."""
    begin, size, tokens = 0, 0, 2048 if device.type == "cpu" else 16_384
    for end, example in enumerate(examples, 1):
        size += example.size
        if size >= tokens or end == len(examples):
            yield examples[begin:end]
            begin, size = end, 0
