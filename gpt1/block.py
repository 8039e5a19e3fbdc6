"""One post-norm transformer block, under the attribute names of transformers' GPT-1."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gpt1_kernels
from gpt1.config import Config
from gpt1.plain import is_plain, plain_type
from gpt1_kernels import reference
from gpt1_kernels.attention.reference import attention_weights, weigh_values
from gpt1_kernels.block import BlockSettings, BlockWeights, can_fuse_blocks, transformer_blocks

_GELU_FORMS = {"gelu": "tanh", "gelu_exact": "none"}
_OTHER_ACTIVATIONS = {"relu": F.relu, "silu": F.silu, "swish": F.silu}


class Cache(Protocol):
    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """Store the new keys and values, and attend over all so far. [B, T, 3, H, Dh] -> [B, T, H, Dh]."""


@dataclass
class Context:
    """What all the blocks of one forward pass share."""

    fused: bool
    afn: str
    key_mask: Tensor | None = None
    document_ids: Tensor | None = None
    cache: Cache | None = None
    attentions: list[Tensor] | None = None  # a list collects each block's weights, by the unfused path


def op_set(fused: bool) -> ModuleType:
    return gpt1_kernels if fused else reference


def drop_rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0


@plain_type
class Projection(nn.Module):
    """A linear layer whose weight is [in, out], as in the 2018 release."""

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs).normal_(std=std))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.t(), self.bias)


@plain_type
class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.n_head = config.n_head
        self.c_attn = Projection(config.n_embd, 3 * config.n_embd, config.initializer_range)
        self.c_proj = Projection(config.n_embd, config.n_embd, config.initializer_range)
        self.attn_dropout = nn.Dropout(config.attn_pdrop)
        self.resid_dropout = nn.Dropout(config.resid_pdrop)

    def forward(self, x: Tensor, context: Context, layer: int) -> Tensor:
        qkv = self.c_attn(x).unflatten(-1, (3, self.n_head, -1))
        masks = {"key_mask": context.key_mask, "document_ids": context.document_ids}
        if context.cache is not None:
            mixed = context.cache.attend(layer, qkv)
        elif context.attentions is not None:
            weights = self.attn_dropout(attention_weights(qkv, **masks))
            context.attentions.append(weights)
            mixed = weigh_values(weights, qkv)
        else:
            mixed = op_set(context.fused).causal_attention(qkv, dropout_p=drop_rate(self.attn_dropout), **masks)
        return self.c_proj(mixed.flatten(-2))


@plain_type
class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c_fc = Projection(config.n_embd, 4 * config.n_embd, config.initializer_range)
        self.c_proj = Projection(4 * config.n_embd, config.n_embd, config.initializer_range)
        self.dropout = nn.Dropout(config.resid_pdrop)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.c_fc(x)
        if context.afn in _GELU_FORMS:
            return self.c_proj(op_set(context.fused).bias_gelu(x, None, approximate=_GELU_FORMS[context.afn]))
        return self.c_proj(_OTHER_ACTIVATIONS[context.afn](x))


@plain_type
class Block(nn.Module):
    """n = ln_1(x + drop(attn(x))), then ln_2(n + drop(mlp(n)))."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attn = Attention(config)
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = MLP(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, x: Tensor, context: Context, layer: int) -> Tensor:
        if (out := run_as_one_op([self], x, context)) is not None:
            return out
        x = _add_and_norm(self.attn(x, context, layer), x, self.attn.resid_dropout, self.ln_1, context)
        return _add_and_norm(self.mlp(x, context), x, self.mlp.dropout, self.ln_2, context)


def _add_and_norm(branch: Tensor, x: Tensor, dropout: nn.Dropout, norm: nn.LayerNorm, context: Context) -> Tensor:
    if not is_plain(norm):
        return norm(x + dropout(branch))
    return op_set(context.fused).residual_layer_norm(
        branch, x, norm.weight, norm.bias, dropout_p=drop_rate(dropout), eps=norm.eps
    )


def _children(module: nn.Module, *names: str) -> list[Any]:
    """As attributes they would go through `Module.__getattr__`, which is slow enough to show in a step's host time."""
    return [module._modules[name] for name in names]


def run_as_one_op(blocks: Sequence[Block], x: Tensor, context: Context, **options: Any) -> Tensor | None:
    """The blocks' output by the op that fuses across their parts, or None where the parts must be called."""
    if not context.fused or context.cache is not None or context.attentions is not None:
        return None
    if context.afn not in _GELU_FORMS or not can_fuse_blocks(x, blocks[0].attn.n_head):
        return None
    weights, settings = [], []
    for block in blocks:
        attn, ln_1, mlp, ln_2 = _children(block, "attn", "ln_1", "mlp", "ln_2")
        if not is_plain(attn, mlp):
            return None
        c_attn, mix, attn_dropout, dropout_1 = _children(attn, "c_attn", "c_proj", "attn_dropout", "resid_dropout")
        c_fc, down, dropout_2 = _children(mlp, "c_fc", "c_proj", "dropout")
        parts, rate = (c_attn, mix, ln_1, c_fc, down, ln_2), drop_rate(dropout_1)
        if not is_plain(*parts) or rate != drop_rate(dropout_2) or ln_1.eps != ln_2.eps:
            return None
        weights.append(BlockWeights(*[tensor for part in parts for tensor in (part.weight, part.bias)]))
        settings.append((attn.n_head, drop_rate(attn_dropout), rate, ln_1.eps, _GELU_FORMS[context.afn]))
    if any(other != settings[0] for other in settings):
        return None
    options |= {"key_mask": context.key_mask, "document_ids": context.document_ids}
    return transformer_blocks(x, weights, BlockSettings(*settings[0]), **options)
