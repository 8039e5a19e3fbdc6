"""GPT-2: pre-norm blocks and a final norm."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as Output
from transformers.models.gpt2 import modeling_gpt2 as stock

from gpt1.hf import heads
from gpt1.hf.backbone import CACHE, Backbone, has_usual_scale, read_activation, read_attention_dropout
from gpt1.model import layers
from gpt1.model.fusion import BlockArguments, Stack, read_gpt_block, read_norm, read_part
from gpt1.model.inputs import Inputs
from gpt1.model.plain import obstacle_in, plain_type
from gpt1_kernels import attention

plain_type(stock.GPT2Block)
plain_type(stock.GPT2MLP)
plain_type(stock.GPT2Attention, only_if=lambda attn: attn.is_causal and has_usual_scale(attn, attn.head_dim))


class GPT2Model(Backbone, stock.GPT2Model):
    needed_settings: ClassVar = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "reorder_and_upcast_attn": False,
        "add_cross_attention": False,
        "is_causal": True,
        "tie_last_hidden_states": True,
    }

    def blocks(self) -> nn.ModuleList:
        return self.h

    def read_block(self, block: Any) -> BlockArguments:
        attn, afn = read_part(block, "attn"), read_activation(read_part(block, "mlp"), "act")
        params, config = read_gpt_block(block, afn=afn, n_head=attn.num_heads)
        return params, config._replace(attn_dropout_p=read_attention_dropout(attn, "attn_dropout"))

    def read_stack(self) -> Stack | str:
        stack = obstacle_in("ln_f", self.ln_f, nn.LayerNorm) or super().read_stack()
        if isinstance(stack, str):
            return stack
        final_norm, eps = read_norm(self, "ln_f")
        return stack._replace(final_norm=final_norm) if eps == stack.config.eps else "ln_f has an epsilon of its own"

    def embed(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        return layers.embed(self.wte, self.wpe, self.drop, inputs, fused=True, compute_copy=False)

    def output(self, hidden: Tensor, **fields: Any) -> Any:
        return Output(last_hidden_state=hidden, **fields)

    def on_fused_ops(self, stack: Stack, inputs: Inputs, arguments: dict[str, Any], **options: Any) -> Any:
        # Nothing reads the cache of a training step, so there it is built only if the call asks.
        use_cache = arguments.get("use_cache") if self.training else self.setting(arguments, "use_cache")
        if not use_cache or self.is_checkpointing():
            return super().on_fused_ops(stack, inputs, arguments, **options)
        cache = DynamicCache(config=self.config)
        masks: dict[str, Any] = {"key_mask": inputs.key_mask, "document_ids": inputs.document_ids}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache.update(k.transpose(1, 2), v.transpose(1, 2), self.h[layer].attn.layer_idx)
            return attention(q, k, v, causal=True, dropout_p=stack.config.attn_dropout_p, **masks)

        return Output(**super().on_fused_ops(stack, inputs, arguments, attend=attend, **options), **{CACHE: cache})


class GPT2LMHeadModel(heads.NextTokenHead, stock.GPT2LMHeadModel):
    pass


class GPT2DoubleHeadsModel(heads.DoubleHeads, stock.GPT2DoubleHeadsModel):
    return_logits = True


class GPT2ForSequenceClassification(heads.LastTokenClassifier, stock.GPT2ForSequenceClassification):
    pass


class GPT2ForTokenClassification(heads.TokenClassifier, stock.GPT2ForTokenClassification):
    pass
