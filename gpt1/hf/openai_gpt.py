"""GPT-1. transformers' own has no key/value cache, packed documents or activation checkpointing; the fused one has."""

import inspect
import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationMixin
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast
from transformers.models.openai import modeling_openai as stock

from gpt1.hf import heads
from gpt1.hf.backbone import CACHE, Backbone, additive_mask, read_activation, unknown
from gpt1.hf.subclass import View, pop_documents
from gpt1.model import layers
from gpt1.model.fusion import BlockArguments, read_gpt_block, read_part
from gpt1.model.inputs import Inputs
from gpt1.model.plain import plain_type
from gpt1.pickles import moved_from
from gpt1_kernels.support import check_values, version_of

plain_type(stock.Block)
plain_type(stock.MLP)
plain_type(stock.Attention, only_if=lambda attn: attn.scale and _is_causal(attn))
__getattr__ = moved_from(__name__)


def _wrong_entries(mask: Tensor) -> Tensor:
    return mask != torch.ones_like(mask).tril()


def _is_causal(attn: Any) -> bool:
    """The mask is a buffer, which `fuse` reads. That takes a host sync, so a later change is only asserted against."""
    if vars(attn).get("_has_own_mask"):
        return False
    if not torch.compiler.is_compiling() and vars(attn).get("_mask_version") != (version := version_of(attn.bias)):
        rule = "after changing it, call gpt1.fuse again"
        check_values("the causal mask, attn.bias,", attn.bias, ~_wrong_entries(attn.bias), rule)
        attn._mask_version = version
    return True


def _warn_of(names: list[str]) -> None:
    """transformers passes over a keyword that it does not know, so an error would stop programs that run on it."""
    if names and not torch.compiler.is_compiling():
        warnings.warn(f"neither transformers' model nor the fused one uses {', '.join(names)}", stacklevel=2)


class OpenAIGPTModel(Backbone, stock.OpenAIGPTModel):
    gradient_checkpointing = False

    def prepare(self, **options: Any) -> None:
        for attn in self.modules():
            if isinstance(attn, stock.Attention) and not attn.bias.is_meta:
                attn._has_own_mask = bool(_wrong_entries(attn.bias).any())
        super().prepare(**options)

    def blocks(self) -> nn.ModuleList:
        return self.h

    def read_block(self, block: Any) -> BlockArguments:
        return read_gpt_block(block, afn=read_activation(read_part(block, "mlp"), "act"))

    def embed(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        return layers.embed(self.tokens_embed, self.positions_embed, self.drop, inputs, fused=True, compute_copy=True)

    def output(self, hidden: Tensor, **fields: Any) -> Any:
        return BaseModelOutput(last_hidden_state=hidden, **fields)

    def checkpointing_of(self, block: Any) -> Any:
        return super().checkpointing_of(self)  # its blocks have no such setting

    def read(self, arguments: dict[str, Any], documents: Tensor | None) -> Inputs:
        _warn_of(unknown(arguments))
        return super().read(arguments, documents)

    def covers(self, arguments: dict[str, Any]) -> bool:
        return not self.setting(arguments, "output_attentions")

    def on_own_code(self, arguments: dict[str, Any], documents: Tensor | None) -> Any:
        """transformers' backbone, around blocks that are checkpointed and that keep documents apart."""
        inputs = self.read(arguments, documents)
        is_long = inputs.shape[-1] > self.config.n_positions  # past the blocks' own causal mask, so ours must do
        mask = None if documents is None else additive_mask(inputs, self.dtype, causal=is_long)
        checkpointed = vars(self).get("_gradient_checkpointing_func") or partial(checkpoint, use_reentrant=False)

        def run_block(block: nn.Module, x: Tensor, padding: Tensor | None, **options: Any) -> Any:
            call = partial(block, **options)
            if mask is not None and is_long:
                call = partial(_call_with, block, {"attn.bias": x.new_ones(1, 1, 1, 1)}, options)
            args = x, padding if mask is None else mask
            return checkpointed(call, *args) if self.is_checkpointing() else call(*args)

        arguments |= {"attention_mask": inputs.key_mask, "token_type_ids": inputs.token_type_ids}
        arguments |= {"position_ids": inputs.position_ids}
        return self.stock_forward(View(self, h=[partial(run_block, block) for block in self.h]), **arguments)


def _call_with(block: nn.Module, buffers: dict[str, Tensor], options: dict[str, Any], *args: Any) -> Any:
    return torch.func.functional_call(block, buffers, args, options)


class _WarnsOfKeywords:
    """GPT-1's heads hand no keywords on to their backbone, which would warn of them."""

    def run_stock(self: Any, arguments: dict[str, Any], options: dict[str, Any], **parts: Any) -> Any:
        if (names := unknown(arguments)) and "_loss_function" not in vars(self) and not torch.compiler.is_compiling():
            _warn_of([name for name in names if name not in inspect.signature(type(self).forward).parameters])
        return super().run_stock(arguments, options, **parts)  # type: ignore[misc]


class OpenAIGPTLMHeadModel(_WarnsOfKeywords, heads.NextTokenHead, stock.OpenAIGPTLMHeadModel):
    """`generate` makes a cache for every model, reorders it for beams and crops it for drafts. This class fills it."""

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        cache, backbone = kwargs.get(CACHE), self.transformer
        has_cache = cache is not None and not cache.is_compileable and kwargs.get("use_cache") is not False
        # With a cache these would cover the new tokens alone, and dropout would not be drawn anew for the others.
        differs = self.training or any(
            self.setting(kwargs, f"output_{name}") for name in ("attentions", "hidden_states")
        )
        if has_cache and not differs and isinstance(backbone, OpenAIGPTModel) and backbone.fusable_stack():
            return {**GenerationMixin.prepare_inputs_for_generation(self, input_ids, **kwargs), "fills_cache": True}
        return super().prepare_inputs_for_generation(input_ids, **kwargs)

    def run(self, arguments: dict[str, Any]) -> Any:
        if not arguments.pop("fills_cache", False):
            return super().run(arguments)
        if pop_documents(arguments) is not None:
            raise ValueError("packed documents cannot be combined with a cache")
        cache, mask = arguments.pop(CACHE), arguments.pop("attention_mask", None)  # it covers the cached tokens too
        cached, length = cache.get_seq_length(), self.shape_of(arguments)[-1]
        slots = torch.arange(cached + length, device=self.device)
        visible = None
        if mask is not None or length > 1:
            visible = slots <= slots[cached:, None]
            visible = visible if mask is None else visible & mask.bool()[:, None, None]
            visible = visible | ~visible.any(-1, keepdim=True)  # an empty row is NaN in some of SDPA's kernels

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = cache.update(k.transpose(1, 2), v.transpose(1, 2), layer)
            return F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, visible).transpose(1, 2)

        positions = arguments.get("position_ids")
        arguments["position_ids"] = slots[None, cached:] if positions is None else positions
        logits = self.run_stock(arguments | {"return_dict": True}, {"attend": attend}).logits
        return CausalLMOutputWithPast(logits=logits, **{CACHE: cache})


class OpenAIGPTDoubleHeadsModel(_WarnsOfKeywords, heads.DoubleHeads, stock.OpenAIGPTDoubleHeadsModel):
    pass


class OpenAIGPTForSequenceClassification(
    _WarnsOfKeywords, heads.LastTokenClassifier, stock.OpenAIGPTForSequenceClassification
):
    pass
