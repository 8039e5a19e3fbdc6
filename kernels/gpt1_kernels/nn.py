"""Modules to build a model of your own on the kernels. Like the ops, they run on every backend."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt1_kernels.block.op import transformer_blocks
from gpt1_kernels.block.params import BlockConfig, BlockParams, Norm, Projection
from gpt1_kernels.ops.cross_entropy.op import linear_cross_entropy
from gpt1_kernels.runtime.checks import check_choice
from gpt1_kernels.runtime.private import has_hooks

__all__ = ["LinearCrossEntropy", "TransformerEncoder"]

_NAMES: dict[Any, str] = {F.relu: "relu", F.gelu: "gelu", F.silu: "silu"}


class TransformerEncoder(nn.Module):
    """`num_layers` transformer blocks, run as one call of `transformer_blocks`.

    The arguments, their defaults and the initialisation are `torch.nn.TransformerEncoderLayer`'s, and the state dict
    of a `torch.nn.TransformerEncoder` loads. But there is no dropout between the MLP's two layers. With `norm_first`
    the stack always ends in a LayerNorm, `norm`, and without it never. And the modules in `layers` only hold
    parameters, so one that is hooked or replaced is an error.

    Args:
        activation: "relu", "gelu", "gelu_tanh" (GPT-2's) or "silu"; or `F.relu`, `F.gelu` or `F.silu`. Only the two
            GELUs have a fused block.
        recompute: Keep only each block's input, and run the block again in backward.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        *,
        num_layers: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        activation = _NAMES.get(activation, str(activation))
        check_choice("activation", activation, ("relu", "gelu", "gelu_tanh", "silu"))
        if nhead < 1 or d_model % nhead:
            raise ValueError(f"d_model is {d_model}; it must be a multiple of nhead, {nhead}")
        self.nhead, self.dropout, self.activation, self.layer_norm_eps = nhead, dropout, activation, layer_norm_eps
        self.batch_first, self.recompute = batch_first, recompute
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}

        def layer() -> nn.ModuleDict:
            in_proj, out_proj = nn.Linear(d_model, 3 * d_model, **shared), nn.Linear(d_model, d_model, **shared)
            nn.init.xavier_uniform_(in_proj.weight)  # as in `nn.MultiheadAttention`
            if bias:
                nn.init.zeros_(in_proj.bias)
                nn.init.zeros_(out_proj.bias)
            parts = {
                "in_proj": in_proj,
                "out_proj": out_proj,
                "norm1": nn.LayerNorm(d_model, layer_norm_eps, **shared),
                "linear1": nn.Linear(d_model, dim_feedforward, **shared),
                "linear2": nn.Linear(dim_feedforward, d_model, **shared),
                "norm2": nn.LayerNorm(d_model, layer_norm_eps, **shared),
            }
            return nn.ModuleDict(parts)

        self.layers = nn.ModuleList(layer() for _ in range(num_layers))
        self.norm = nn.LayerNorm(d_model, layer_norm_eps, **shared) if norm_first else None
        self.register_load_state_dict_pre_hook(_rename_from_torch)

    def forward(
        self,
        src: Tensor,
        *,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        document_ids: Tensor | None = None,
        max_tokens: int | None = None,
    ) -> Tensor:
        """Run the blocks on `src`, which is [T, B, D], or [B, T, D] with `batch_first`.

        Args:
            src_key_padding_mask: [B, T], True at padding. Those positions are not computed, and come out as zeros.
            is_causal: Whether a token sees only itself and those before it. It needs no mask.
            document_ids: [B, T]. A run of equal ids attends only within itself.
            max_tokens: An upper bound on the positions that are not padding. The padding is then left out with no
                host sync, so also when compiled or in a CUDA graph. A batch that does not fit is an error.
        """
        if src.ndim != 3:
            axes = "batch, length" if self.batch_first else "length, batch"
            raise ValueError(f"src has shape {list(src.shape)}; it must be [{axes}, d_model]")
        if src_key_padding_mask is not None and src_key_padding_mask.dtype != torch.bool:
            raise TypeError(f"src_key_padding_mask has dtype {src_key_padding_mask.dtype}; it must be torch.bool")
        is_real = None if src_key_padding_mask is None else ~src_key_padding_mask
        dropout_p = self.dropout if self.training else 0.0
        activation, _, form = self.activation.partition("_")
        config = BlockConfig(
            self.nhead, dropout_p, dropout_p, self.layer_norm_eps, form or "none", is_causal, activation=activation
        )
        out = transformer_blocks(
            src if self.batch_first else src.transpose(0, 1),
            [_read_block(layer) for layer in self.layers],
            config,
            final_norm=None if self.norm is None else _read_norm(self.norm),
            key_mask=is_real,
            query_mask=is_real,
            document_ids=document_ids,
            max_tokens=max_tokens,
            recompute=self.recompute,
        )
        return out if self.batch_first else out.transpose(0, 1).contiguous()


class LinearCrossEntropy(nn.Linear):
    """A `torch.nn.Linear` head with its loss, which never holds all the logits at once."""

    def forward(self, input: Tensor, target: Tensor | None = None, **options: Any) -> Tensor:
        """The cross-entropy of `input`, [..., D], with `target`, [...]; or without a target, the logits.

        The options are those of `linear_cross_entropy`, such as `reduction`, `ignore_index` and `label_smoothing`.
        """
        if target is None:
            return super().forward(input)
        return linear_cross_entropy(input, self.weight, target, bias=self.bias, **options)


def _read_block(layer: Any) -> BlockParams:
    _check_plain(layer, nn.ModuleDict)
    qkv, attn_proj, fc, mlp_proj = [_read_linear(layer[name]) for name in ("in_proj", "out_proj", "linear1", "linear2")]
    return BlockParams(qkv, attn_proj, _read_norm(layer["norm1"]), fc, mlp_proj, _read_norm(layer["norm2"]))


def _read_linear(linear: nn.Linear) -> Projection:
    _check_plain(linear, nn.Linear)
    return Projection(linear.weight, linear.bias, transposed=True)


def _read_norm(norm: nn.LayerNorm) -> Norm:
    _check_plain(norm, nn.LayerNorm)
    return Norm(norm.weight, norm.bias)


def _check_plain(module: nn.Module, kind: type) -> None:
    """What is attached to a module that is never called would be lost in silence."""
    if type(module) is not kind or has_hooks(module):
        fault = "has a hook" if type(module) is kind else f"was replaced by a {type(module).__module__} module"
        raise RuntimeError(
            f"a {kind.__name__} of this TransformerEncoder {fault}, but its parts are read, never called; wrap or hook "
            "the whole encoder, or give transformer_blocks the weights and their LoRA adapters yourself"
        )


def _rename_from_torch(_: nn.Module, state: dict[str, Any], prefix: str, *args: Any) -> None:
    for name in [name for name in state if name.startswith(f"{prefix}layers.")]:
        ours = name.removeprefix(prefix).replace(".self_attn.", ".").replace("in_proj_", "in_proj.")
        state[prefix + ours] = state.pop(name)
