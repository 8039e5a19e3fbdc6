"""Next-token prediction on a corpus's windows, as a job for the training loop."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gpt1.data.windows import Windows
from gpt1.gpt import GPT
from gpt1.tokenizer import Tokenizer
from gpt1.training.job import Job
from gpt1.training.perplexity import mean_loss, perplexity
from gpt1.training.plot import ZERO_SHOT, plot_log
from gpt1.training.run import Run

Probe = Callable[[GPT, Tokenizer], dict[str, float]]


class LanguageModelling(Job):
    """An example is where a window starts. `rows` windows are evaluated at a time."""

    probe: Probe | None = None

    def __init__(self, run: Run, tokenizer: Tokenizer, ids: np.ndarray, windows: Windows, batch_size: int, rows: int):
        self.run, self.tokenizer, self.ids, self.windows = run, tokenizer, ids, windows
        self.batch_size, self.rows, self.context = batch_size, rows, windows.context

    def examples(self, step: int) -> list[int]:
        return self.windows.starts(step * self.batch_size, self.batch_size)

    def totals(self, examples: Sequence[int]) -> dict[str, int]:
        return {"tokens": len(examples) * self.context, "targets": len(examples) * (self.context - 1)}

    def collate(self, examples: Sequence[int]) -> dict[str, Tensor]:
        return {"ids": torch.from_numpy(self.ids[np.add.outer(examples, np.arange(self.context))].astype(np.int64))}

    def loss(self, model: GPT, batch: dict[str, Tensor], totals: Mapping[str, int]) -> Tensor:
        return model(batch["ids"], labels=batch["ids"], num_items_in_batch=totals["targets"]).loss

    def evaluate(self, model: GPT, step: int) -> dict[str, float]:
        probed = self.probe(model, self.tokenizer) if self.probe and self.run.world.is_main else {}
        if not self.windows.held_out:
            return probed
        loss = mean_loss(model, self.ids, self.windows.held_out, self.context, self.rows, self.run.world)
        self.run.state["loss_after" if step else "loss_before"] = loss
        return {"held_out_loss": loss, "perplexity": perplexity(loss)} | probed

    def saved(self, model: GPT) -> None:
        """The folder is a usable model at every checkpoint, not only the last."""
        self.tokenizer.save_pretrained(self.run.folder)
        model.save_pretrained(self.run.folder)
        plot_log(self.run.folder / "loss.png", {"loss (nats per token)": ["loss", "held_out_loss"]})
        plot_log(self.run.folder / "zero_shot.png", {"zero-shot score": [f"{ZERO_SHOT}*"]})
