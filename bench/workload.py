"""What is timed, and on which device: the same for every contender in one table."""

import dataclasses
from dataclasses import dataclass

import torch

from gpt1 import Config
from gpt1.training.hardware import choose_device, choose_dtype, device_name

TINY = Config(vocab_size=250, n_positions=32, n_embd=64, n_layer=1, n_head=2)
# What transformers' eager step takes: for weights, gradients and moments, and for each row of 512 tokens.
_BYTES_OF_STATE, _BYTES_A_ROW = 2.5e9, 0.95e9


@dataclass(frozen=True)
class Workload:
    config: Config
    batch: int
    device: torch.device
    dtype: torch.dtype
    tiny: bool = False

    @property
    def context(self) -> int:
        return self.config.n_positions

    @property
    def tokens(self) -> int:
        return self.batch * self.context

    @property
    def dropout(self) -> float:
        return self.config.attn_pdrop

    @property
    def brief(self) -> bool:
        """A full-size step takes a CPU seconds, and compiling it minutes. So it gets fewer baselines and calls."""
        return self.device.type == "cpu" and not self.tiny

    @property
    def id(self) -> str:
        return f"b{self.batch}-p{self.dropout:g}"

    def title(self, dtype: torch.dtype | None = None) -> str:
        size = "tiny model, " if self.tiny else "small batch on a CPU, " if self.brief else ""
        precision = str(dtype or self.dtype).removeprefix("torch.")
        return f"{size}{self.batch} × {self.context}, {precision}, model dropout {self.dropout:g}"


def default_batch(device: torch.device) -> int:
    """The paper's 64 on a GPU, halved until the largest contender fits: that leaves 8 on a T4. A CPU gets 1."""
    if device.type == "cpu":
        return 1
    room = 0.9 * torch.cuda.get_device_properties(device).total_memory - _BYTES_OF_STATE
    return next((batch for batch in (64, 32, 16, 8, 4, 2) if batch * _BYTES_A_ROW <= room), 1)


def workloads(batches: list[int] | None, dropouts: list[float], tiny: bool) -> list[Workload]:
    device = choose_device()
    return [
        Workload(
            dataclasses.replace(TINY if tiny else Config(), resid_pdrop=rate, embd_pdrop=rate, attn_pdrop=rate),
            *(batch, device, choose_dtype("auto", device), tiny),
        )
        for batch in batches or [2 if tiny else default_batch(device)]
        for rate in dropouts
    ]


if __name__ == "__main__":  # for gpu_report.sh
    print(default_batch(choose_device()), device_name(choose_device()))
