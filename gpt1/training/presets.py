"""Model sizes, each with the training settings that suit it."""

from dataclasses import dataclass

from gpt1.model.config import Config
from gpt1_kernels.support import check_choice


@dataclass(frozen=True)
class Preset:
    config: Config  # vocab_size is the size to train a vocabulary to, and n_positions the context
    batch_size: int
    lr: float
    epochs: int
    warmup: int | None = None  # None for a tenth of the run
    finetune_lr: float = 6.25e-5  # for a pretrained model of this width
    # Pretraining draws weights with this deviation times 1/√width; None for the paper's 0.02. With that, a narrow
    # post-norm model rests on word frequencies alone for hundreds of updates.
    init_gain: float | None = None


_TINY = Config(vocab_size=4096, n_positions=128, n_embd=128, n_layer=2, n_head=2)
_SMALL = Config(vocab_size=8192, n_positions=256, n_embd=384, n_layer=6, n_head=6)
PRESETS = {
    "tiny": Preset(_TINY, batch_size=16, lr=2e-3, epochs=3, finetune_lr=1e-3, init_gain=0.8),
    "small": Preset(_SMALL, batch_size=32, lr=6e-4, epochs=10, finetune_lr=1.5e-4, init_gain=0.8),
    "gpt1": Preset(Config(), batch_size=64, lr=2.5e-4, epochs=100, warmup=2000),
}


def preset(name: str) -> Preset:
    check_choice("preset", name, list(PRESETS))
    return PRESETS[name]


def suited_to(config: Config) -> str:
    """The narrowest preset that is at least as wide as this model, or else the widest."""
    return next((name for name, entry in PRESETS.items() if entry.config.n_embd >= config.n_embd), "gpt1")
