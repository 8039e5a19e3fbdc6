"""What the training loop needs to know about the thing that it trains."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor


class Job(ABC):
    """The data and the loss of one run. An example is anything that `totals` and `collate` understand."""

    flops_per_token: int | None = None  # for MFU
    fused: bool = True  # false where the model runs on the ops' references
    # Whether `totals` change from step to step. If so, on a GPU `loss` gets them as tensors, for a graph's sake.
    totals_vary: bool = False

    @abstractmethod
    def examples(self, step: int) -> Sequence[Any]:
        """One whole update's examples, counting steps from 0. There is at least one, and their number may vary.

        They depend on `step` alone, and are the same in every process: that is how a run resumes, and how its batches
        are split. This, `totals` and `collate` run in a loader thread, so must not use a global random generator.
        """

    @abstractmethod
    def totals(self, examples: Sequence[Any]) -> dict[str, int]:
        """Counts over a whole update: each denominator of the loss, and "tokens" for tokens/sec."""

    @abstractmethod
    def collate(self, examples: Sequence[Any]) -> dict[str, Tensor]:
        """Some of an update's examples as CPU tensors, of any shapes."""

    @abstractmethod
    def loss(self, model: Any, batch: dict[str, Tensor], totals: Mapping[str, Any]) -> Tensor | dict[str, Tensor]:
        """This batch's share of the update's loss: each term summed over the batch, and divided by its total.

        The shares add up to the same loss however the update is split. It runs under autocast, with the batch on the
        device, and must use every trainable parameter. To log terms apart, return a dict with the same keys each time:
        "loss" is minimised, and the others are only summed and logged.
        """

    def evaluate(self, model: Any, step: int) -> dict[str, float]:
        """Figures for this step's line in metrics.jsonl, after `step` steps.

        Every process calls it, in eval mode, under autocast and without gradients. `World.share` and `World.gather`
        split the work, and only the main process should write files.
        """
        return {}

    def saved(self, model: Any) -> None:  # noqa: B027
        """Called in the main process after each checkpoint."""
