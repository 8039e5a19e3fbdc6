"""Subclasses of transformers' GPT-1 modules that run this package's model code. They add no state of their own.

Each keeps its parent's name, which transformers writes into `architectures`, and its signature, which `Trainer` and
`generate` read. Whatever the fused path does not cover is left to the parent.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput
from transformers.models.openai import modeling_openai as stock
from transformers.pytorch_utils import Conv1D

from gpt1 import block
from gpt1.block import Context
from gpt1.inputs import next_token_targets, read_inputs
from gpt1.model import language_model_loss, run_backbone
from gpt1.plain import is_plain, plain_type

for _type in (Conv1D, nn.Dropout, *map(type, stock.ACT_FNS.values())):
    plain_type(_type)

# The three parts take a Context where their parents take a mask. Called in the parents' way, they act as the parents.


@plain_type
class Attention(stock.Attention):
    def forward(self, x: Tensor, attention_mask: Any = None, output_attentions: bool = False) -> Any:
        if isinstance(attention_mask, Context):
            return block.Attention.forward(self, x, attention_mask, layer=0)  # only a cache reads `layer`
        return super().forward(x, attention_mask, output_attentions)


@plain_type
class MLP(stock.MLP):
    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        return super().forward(x) if context is None else block.MLP.forward(self, x, context)


@plain_type
class Block(stock.Block):
    def forward(self, x: Tensor, attention_mask: Any = None, output_attentions: bool = False) -> list[Tensor]:
        if isinstance(attention_mask, Context):
            return [block.Block.forward(self, x, attention_mask, layer=0)]  # a list, as hooks on a block expect
        return super().forward(x, attention_mask, output_attentions)


def _call_block(module: Block, x: Tensor, context: Context, layer: int) -> Tensor:
    return module(x, context)[0]


class OpenAIGPTModel(stock.OpenAIGPTModel):
    supports_gradient_checkpointing = True
    gradient_checkpointing = False

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        config = self.config
        inputs = read_inputs(
            input_ids, inputs_embeds, attention_mask, token_type_ids, position_ids, None, n_embd=config.n_embd
        )
        if _setting(config, "output_attentions", output_attentions) or not self.is_fusable():
            return super().forward(
                *(input_ids, inputs.key_mask, inputs.token_type_ids, inputs.position_ids, inputs_embeds),
                *(output_attentions, output_hidden_states, return_dict),
            )
        keep_states = _setting(config, "output_hidden_states", output_hidden_states)
        hidden, states, _ = run_backbone(self, inputs, True, keep_states, False, call=_call_block)
        output = BaseModelOutput(last_hidden_state=hidden, hidden_states=states)
        return output if _setting(config, "return_dict", return_dict) else output.to_tuple()

    def is_fusable(self) -> bool:
        """False if something is attached to a part that the fused path skips, or calls with other arguments."""
        activation = type(stock.ACT_FNS[self.config.afn])
        for layer in self.h:
            if not isinstance(layer, Block) or "forward" in layer.__dict__:
                return False
            attn, mlp = layer.attn, layer.mlp
            if type(attn) is not Attention or type(mlp) is not MLP or type(mlp.act) is not activation:
                return False
            if not is_plain(attn, attn.attn_dropout, attn.resid_dropout, mlp, mlp.act, mlp.dropout):
                return False
        return is_plain(self.drop)


class LanguageModelHead:
    """What the two classes with a language-model loss share."""

    supports_gradient_checkpointing = True
    return_logits: bool | None = None

    def _skips_logits(self: Any, labels: Tensor | None, return_logits: bool | None) -> bool:
        if return_logits is None:
            return_logits = not self.training if self.return_logits is None else self.return_logits
        return labels is not None and not return_logits

    def _output(self: Any, kind: type, backbone: Any, return_dict: bool | None, **fields: Tensor | None) -> Any:
        # The output drops a field that it is built without. Emptied afterwards, logits keep their slot in the tuple.
        output = kind(
            logits=fields["loss"], hidden_states=backbone.hidden_states, attentions=backbone.attentions, **fields
        )
        output["logits"] = None
        return output if _setting(self.config, "return_dict", return_dict) else output.to_tuple()


class OpenAIGPTLMHeadModel(LanguageModelHead, stock.OpenAIGPTLMHeadModel):
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Any = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_logits: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        inputs = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        wanted = (output_attentions, output_hidden_states)
        other_loss = "_loss_function" in self.__dict__ or "ignore_index" in kwargs or "shift_labels" in kwargs
        some_logits = isinstance(logits_to_keep, Tensor) or logits_to_keep
        if other_loss or some_logits or not self._skips_logits(labels, return_logits):
            return super().forward(*inputs, labels, *wanted, return_dict, logits_to_keep, **kwargs)
        backbone = self.transformer(*inputs, *wanted, return_dict=True)
        hidden, count = backbone.last_hidden_state, kwargs.get("num_items_in_batch")
        targets = next_token_targets(labels, hidden.shape[:-1]).to(hidden.device)
        loss = language_model_loss(hidden, self.lm_head, targets, True, "mean" if count is None else "sum")
        if count is not None:
            loss = loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
        return self._output(CausalLMOutput, backbone, return_dict, loss=loss)


class OpenAIGPTDoubleHeadsModel(LanguageModelHead, stock.OpenAIGPTDoubleHeadsModel):
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        mc_token_ids: Tensor | None = None,
        labels: Any = None,
        mc_labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        return_logits: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        inputs = (input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        wanted = (output_attentions, output_hidden_states)
        if not self._skips_logits(labels, return_logits):
            return super().forward(*inputs, mc_token_ids, labels, mc_labels, *wanted, return_dict, **kwargs)
        backbone = self.transformer(*inputs, *wanted, return_dict=True)
        hidden = backbone.last_hidden_state
        loss = language_model_loss(hidden, self.lm_head, next_token_targets(labels, hidden.shape[:-1]), True, "mean")
        mc_logits = self.multiple_choice_head(hidden, mc_token_ids).squeeze(-1)
        mc_loss = (
            None if mc_labels is None else cross_entropy(mc_logits.view(-1, mc_logits.shape[-1]), mc_labels.view(-1))
        )
        kind = stock.OpenAIGPTDoubleHeadsModelOutput
        return self._output(kind, backbone, return_dict, loss=loss, mc_loss=mc_loss, mc_logits=mc_logits)


class OpenAIGPTForSequenceClassification(stock.OpenAIGPTForSequenceClassification):
    supports_gradient_checkpointing = True


def is_backbone(module: nn.Module) -> bool:
    return type(module) is stock.OpenAIGPTModel or isinstance(module, OpenAIGPTModel)


def _setting(config: Any, name: str, given: bool | None) -> bool:
    return getattr(config, name) if given is None else given


FUSED: dict[type, type] = {
    stock.Attention: Attention,
    stock.MLP: MLP,
    stock.Block: Block,
    stock.OpenAIGPTModel: OpenAIGPTModel,
    stock.OpenAIGPTLMHeadModel: OpenAIGPTLMHeadModel,
    stock.OpenAIGPTDoubleHeadsModel: OpenAIGPTDoubleHeadsModel,
    stock.OpenAIGPTForSequenceClassification: OpenAIGPTForSequenceClassification,
}
