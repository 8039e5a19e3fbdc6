"""The model's settings, under transformers' field names. The defaults are the paper's model."""

from dataclasses import FrozenInstanceError, asdict, dataclass
from typing import Any

# For each of `afn`'s names: the `activation` and `approximate` of the kernels' `BlockConfig`.
ACTIVATIONS = {
    "gelu": ("gelu", "tanh"),
    "gelu_exact": ("gelu", "none"),
    "relu": ("relu", "tanh"),
    "silu": ("silu", "tanh"),
    "swish": ("silu", "tanh"),
}
# What transformers' `Trainer` writes on a config. They are no fields: they change nothing that the model computes.
NOTES = ("use_cache", "bos_token_id", "eos_token_id", "pad_token_id")
NEEDS_TRANSFORMERS = "Code that needs a transformers model, as TRL does, takes model.to_transformers()"


class _TransformersNames:
    """The names by which transformers, PEFT and programs written for them read any model's config."""

    model_type = "openai-gpt"
    is_encoder_decoder = False
    tie_word_embeddings = True
    use_cache = bos_token_id = eos_token_id = pad_token_id = None

    hidden_size = property(lambda self: self.n_embd)
    num_hidden_layers = property(lambda self: self.n_layer)
    num_attention_heads = property(lambda self: self.n_head)
    max_position_embeddings = property(lambda self: self.n_positions)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"gpt1.Config has no attribute {name!r}. {NEEDS_TRANSFORMERS}")

    def get_text_config(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def notes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in NOTES}

    def to_dict(self: Any) -> dict[str, Any]:
        return {"model_type": self.model_type, "tie_word_embeddings": True, **asdict(self), **self.notes()}


@dataclass(frozen=True)
class Config(_TransformersNames):
    """The sizes and settings of a `gpt1.GPT`. It is frozen; `dataclasses.replace` makes a changed copy.

    Attributes:
        vocab_size: Rows of the token table.
        n_positions: Rows of the position table: the longest document.
        n_embd: The width. The feed-forward layer is four times as wide.
        n_layer: The number of blocks.
        n_head: The number of attention heads.
        afn: "gelu" is the tanh form, as in the 2018 release, and "gelu_exact" is x·Φ(x). "relu", "silu" and "swish"
            have no fused block.
        resid_pdrop: Dropout on each sublayer's output.
        embd_pdrop: Dropout on the embeddings.
        attn_pdrop: Dropout on the attention weights.
        layer_norm_epsilon: Added to the variance in each LayerNorm.
        initializer_range: The standard deviation of new weights.
    """

    vocab_size: int = 40_478
    n_positions: int = 512
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    afn: str = "gelu"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02

    def __post_init__(self) -> None:
        for name in ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is {value!r}; it must be an integer of at least 1")
        if self.n_embd % self.n_head:
            raise ValueError(f"n_embd is {self.n_embd}; it must be a multiple of n_head, {self.n_head}")
        if not isinstance(self.afn, str) or self.afn not in ACTIVATIONS:
            raise ValueError(f"afn is {self.afn!r}; it must be one of {', '.join(ACTIVATIONS)}")
        for name in ("resid_pdrop", "embd_pdrop", "attn_pdrop", "layer_norm_epsilon", "initializer_range"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value <= 1:
                raise ValueError(f"{name} is {value!r}; it must be a number from 0 to 1")

    def flops_per_token(self, context: int) -> int:
        """Matmul work of a forward and a backward pass, counting only the causal half of attention."""
        weights = self.n_layer * 12 * self.n_embd**2 + self.vocab_size * self.n_embd
        return 6 * weights + 6 * self.n_layer * context * self.n_embd


def _set_note(config: Config, name: str, value: Any) -> None:
    if name not in NOTES:
        raise FrozenInstanceError(f"cannot assign to {name!r}; dataclasses.replace makes a changed copy of a Config")
    vars(config)[name] = value


Config.__setattr__ = _set_note  # type: ignore[method-assign, assignment]  # a frozen dataclass cannot define its own
