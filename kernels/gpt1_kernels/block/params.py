"""What describes a block to `transformer_blocks`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, q, k, v) -> out, all [B, T, H, Dh]


class LoRA(NamedTuple):
    """Adds scale · dropout(x) aᵀ bᵀ to a projection's output. As in PEFT, `a` is [rank, in] and `b` is [out, rank]."""

    a: Tensor
    b: Tensor
    scale: float = 1.0
    dropout_p: float = 0.0


class Projection(NamedTuple):
    """A linear layer. `weight` is [in, out]; or with `transposed`, [out, in], as `torch.nn.Linear` holds it."""

    weight: Tensor
    bias: Tensor | None = None
    lora: LoRA | None = None
    transposed: bool = False


class Norm(NamedTuple):
    """A LayerNorm's parameters."""

    weight: Tensor
    bias: Tensor | None = None


class BlockParams(NamedTuple):
    """One block's parameters.

    `qkv` is one projection whose output is Q, K and V side by side, or a tuple of the three. `ln_1` belongs to
    attention and `ln_2` to the MLP, whether they come after their sublayers or before.
    """

    qkv: Projection | tuple[Projection, Projection, Projection]
    attn_proj: Projection
    ln_1: Norm
    fc: Projection
    mlp_proj: Projection
    ln_2: Norm


class FlatParams(NamedTuple):
    """`BlockParams` as the fused block takes it, with a fixed place for each tensor."""

    qkv: Projection  # or, with `k` and `v`, Q's alone. All three are then transposed
    k: Projection | None
    v: Projection | None
    attn_proj: Projection
    ln_1: Norm
    fc: Projection
    mlp_proj: Projection
    ln_2: Norm


class BlockConfig(NamedTuple):
    """The settings that all the blocks of a stack share.

    Attributes:
        n_head: The number of attention heads.
        attn_dropout_p: Dropout on the attention weights.
        resid_dropout_p: Dropout on each sublayer's output, before it is added to the residual.
        eps: The LayerNorms' epsilon.
        approximate: GELU's form: "tanh", or "none" for the exact one.
        causal: Whether a token sees only itself and those before it.
        attn_proj_dropout_p: Dropout on the attention sublayer's output, if that is not `resid_dropout_p`.
        activation: "gelu", "relu" or "silu". Only GELU has a fused block.
        recompute_gelu: The fused block makes GELU's output again in backward, and does not keep it. That saves a
            quarter of its activations, and costs one more write of that tensor, with no more launches. A block with
            LoRA on `mlp_proj` keeps it all the same.
    """

    n_head: int
    attn_dropout_p: float = 0.0
    resid_dropout_p: float = 0.0
    eps: float = 1e-5
    approximate: str = "tanh"
    causal: bool = True
    attn_proj_dropout_p: float | None = None
    activation: str = "gelu"
    recompute_gelu: bool = False

    @property
    def attn_branch_dropout_p(self) -> float:
        return self.resid_dropout_p if self.attn_proj_dropout_p is None else self.attn_proj_dropout_p


def shift_norms(blocks: Sequence[BlockParams], final_norm: Norm) -> tuple[list[Norm], list[BlockParams]]:
    """Pre-norm blocks in a post-norm block's order: the norms between blocks, and blocks whose norms follow sublayers.

    One op can then add each residual and normalize the sum.
    """
    between = [*(block.ln_1 for block in blocks), final_norm]
    return between, [
        BlockParams(block.qkv, block.attn_proj, block.ln_2, block.fc, block.mlp_proj, after)
        for block, after in zip(blocks, between[1:], strict=True)
    ]
