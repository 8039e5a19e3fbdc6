"""Next-token prediction on a corpus's windows: the job for the training loop, and perplexity."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpt1.data.windows import Windows
from gpt1.gpt import GPT
from gpt1.model.inputs import IGNORE
from gpt1.tokenizer import Tokenizer
from gpt1.training.job import Job
from gpt1.training.plot import ZERO_SHOT, plot_log
from gpt1.training.run import Run
from gpt1.training.world import World

Probe = Callable[[GPT, Tokenizer], dict[str, float]]


@dataclass
class LanguageModelling(Job):
    """An example is where a window starts."""

    run: Run
    tokenizer: Tokenizer
    ids: np.ndarray
    windows: Windows
    batch_size: int
    micro_batch_size: int
    probe: Probe | None

    def examples(self, step: int) -> list[int]:
        return self.windows.starts(step * self.batch_size, self.batch_size)

    def totals(self, examples: Sequence[int]) -> dict[str, int]:
        return {"tokens": len(examples) * self.windows.context, "targets": len(examples) * (self.windows.context - 1)}

    def collate(self, examples: Sequence[int]) -> dict[str, Tensor]:
        places = np.add.outer(examples, np.arange(self.windows.context))
        return {"ids": torch.from_numpy(self.ids[places].astype(np.int64))}

    def loss(self, model: GPT, batch: dict[str, Tensor], totals: Mapping[str, int]) -> Tensor:
        return model(batch["ids"], labels=batch["ids"], num_items_in_batch=totals["targets"]).loss

    def evaluate(self, model: GPT, step: int) -> dict[str, float]:
        probed = self.probe(model, self.tokenizer) if self.probe and self.run.world.is_main else {}
        if not (spans := self.windows.held_out):
            return probed
        loss = mean_loss(model, self.ids, spans, self.windows.context, self.micro_batch_size, self.run.world)
        self.run.state["loss_after" if step else "loss_before"] = loss
        return {"held_out_loss": loss, "perplexity": perplexity(loss)} | probed

    def saved(self, model: GPT) -> None:
        """The folder is a usable model at every checkpoint, not only the last."""
        self.tokenizer.save_pretrained(self.run.folder)
        model.save_pretrained(self.run.folder)
        plot_log(self.run.folder / "loss.png", {"loss (nats per token)": ["loss", "held_out_loss"]})
        plot_log(self.run.folder / "zero_shot.png", {"zero-shot score": [f"{ZERO_SHOT}*"]})


@torch.no_grad()
def mean_loss(
    model: GPT,
    ids: np.ndarray,
    spans: Sequence[range],
    context: int,
    rows: int,
    world: World,
    progress: Callable[[range], Iterable[int]] = iter,
) -> float:
    """The mean over every token of each span but its first. Windows overlap by one, so each is predicted once."""
    windows = [span[start : start + context] for span in spans for start in range(0, len(span) - 1, context - 1)]
    mine = world.share(windows)
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    for first in progress(range(0, len(mine), rows)):
        batch = mine[first : first + rows]
        padded = np.full((len(batch), context), IGNORE, np.int64)
        for row, window in zip(padded, batch, strict=True):
            row[: len(window)] = ids[window.start : window.stop]
        labels = torch.from_numpy(padded).to(world.device)
        # Padding is on the right, where no real token attends, so it needs no mask.
        total += model(labels.clamp(min=0), labels=labels, return_logits=False, num_items_in_batch=1).loss
    return sum(world.gather(total.item())) / sum(len(span) - 1 for span in spans)


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
