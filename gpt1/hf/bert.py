"""BERT, and RoBERTa and XLM-RoBERTa, whose modules have BERT's names."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions
from transformers.models.bert import modeling_bert as bert
from transformers.models.roberta import modeling_roberta as roberta
from transformers.models.xlm_roberta import modeling_xlm_roberta as xlm

from gpt1.hf.backbone import has_usual_scale, read_activation, read_attention_dropout
from gpt1.hf.encoder import Encoder, Layers, MaskedLM, encoder_config
from gpt1.hf.heads import TokenClassifier, unchanged
from gpt1.hf.subclass import continues_cache, pop_documents
from gpt1.model.fusion import BlockArguments, Stack, read_dropout, read_norms, read_part, read_projection
from gpt1.model.inputs import Inputs
from gpt1.model.plain import obstacle_in, plain_type
from gpt1_kernels import BlockParams

for _module, _prefix in ((bert, "Bert"), (roberta, "Roberta"), (xlm, "XLMRoberta")):
    for _part in ("Embeddings", "Encoder", "Layer", "Attention", "SelfOutput", "Intermediate", "Output"):
        plain_type(getattr(_module, _prefix + _part))
    plain_type(
        getattr(_module, f"{_prefix}SelfAttention"),
        only_if=lambda attn: not attn.is_causal and has_usual_scale(attn, attn.attention_head_size),
    )
for _head in (bert.BertOnlyMLMHead, bert.BertPreTrainingHeads, bert.BertLMPredictionHead):
    plain_type(_head)
plain_type(roberta.RobertaLMHead)
plain_type(xlm.XLMRobertaLMHead)


class _Bert(Encoder):
    needed_settings: ClassVar = {
        "is_decoder": False,
        "is_causal": False,
        "add_cross_attention": False,
        "position_embedding_type": "absolute",
    }
    encoder: Any
    pooler: Any

    def blocks(self) -> nn.ModuleList:
        return getattr(self.encoder, "layer", nn.ModuleList())

    def read_stack(self) -> Stack | str:
        return obstacle_in("encoder", self.encoder) or super().read_stack()

    def read_block(self, block: Any) -> BlockArguments:
        attention, fc, output = [read_part(block, name) for name in ("attention", "intermediate", "output")]
        attn, attn_output = read_part(attention, "self"), read_part(attention, "output")
        q, k, v = [read_projection(attn, name) for name in ("query", "key", "value")]
        ln_1, ln_2, eps = read_norms(attn_output, "LayerNorm", output, "LayerNorm")
        params = BlockParams(
            qkv=(q, k, v),
            attn_proj=read_projection(attn_output, "dense"),
            ln_1=ln_1,
            fc=read_projection(fc, "dense"),
            mlp_proj=read_projection(output, "dense"),
            ln_2=ln_2,
        )
        return params, encoder_config(
            n_head=attn.num_attention_heads,
            afn=read_activation(fc, "intermediate_act_fn"),
            eps=eps,
            attn_dropout_p=read_attention_dropout(attn, "dropout"),
            attn_proj_dropout_p=read_dropout(attn_output, "dropout"),
            resid_dropout_p=read_dropout(output, "dropout"),
        )

    def take_documents(self, arguments: dict[str, Any]) -> Tensor | None:
        """With no mask, transformers' BERT starts a document wherever a position is not the one before it plus 1."""
        documents, positions = pop_documents(arguments), arguments.get("position_ids")
        is_unmarked = positions is None or arguments.get("attention_mask") is not None or continues_cache(arguments)
        if documents is not None or is_unmarked:
            return documents
        return F.pad(arguments["position_ids"].diff() != 1, (1, 0)).cumsum(-1)

    def output(self, hidden: Tensor, **fields: Any) -> Any:
        pooled = None if self.pooler is None else self.pooler(hidden)
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=hidden, pooler_output=pooled, **fields)


class _Roberta(_Bert):
    """Positions count the real ids, from one past the pad token's id, and anew in each document."""

    def default_positions(self, ids: Tensor) -> Tensor:
        return self.embeddings.create_position_ids_from_input_ids(ids, self.embeddings.padding_idx)

    def read(self, arguments: dict[str, Any], documents: Tensor | None) -> Inputs:
        inputs = super().read(arguments, documents)
        if inputs.position_ids is None or arguments.get("position_ids") is not None:
            return inputs
        pad, in_document = self.embeddings.padding_idx, inputs.position_ids
        is_real = torch.ones_like(in_document) if inputs.input_ids is None else (inputs.input_ids != pad).long()
        count, start = is_real.cumsum(1), torch.arange(inputs.shape[-1], device=inputs.device) - in_document
        return inputs._replace(position_ids=(count - (count - is_real).gather(1, start)) * is_real + pad)


class _RobertaMaskedLM(MaskedLM):
    def read_head(self: Any) -> tuple[Layers, nn.Linear, dict[str, Any]]:
        head = read_part(self, "lm_head")
        return [head.dense, F.gelu, head.layer_norm], head.decoder, {"lm_head": unchanged}


class BertForMaskedLM(MaskedLM, bert.BertForMaskedLM):
    def read_head(self) -> tuple[Layers, nn.Linear, dict[str, Any]]:
        head = read_part(read_part(self, "cls"), "predictions")
        return [head.transform], head.decoder, {"cls": unchanged}


class BertForPreTraining(MaskedLM, bert.BertForPreTraining):
    logits_field = "prediction_logits"

    def run(self, arguments: dict[str, Any]) -> Any:
        if arguments.get("next_sentence_label") is None:  # then transformers gives no loss
            arguments["return_logits"] = True
        return super().run(arguments)

    def read_head(self) -> tuple[Layers, nn.Linear, dict[str, Any]]:
        head, next_sentence = read_part(read_part(self, "cls"), "predictions"), self.cls.seq_relationship
        return [head.transform], head.decoder, {"cls": lambda hidden, pooled: (hidden, next_sentence(pooled))}

    def other_loss(self, output: Any, arguments: dict[str, Any]) -> Tensor:
        return F.cross_entropy(output.seq_relationship_logits.view(-1, 2), arguments["next_sentence_label"].view(-1))


# A head that is not listed, such as a sequence classifier, stays transformers' own class, around our backbone.


class BertModel(_Bert, bert.BertModel):
    pass


class BertForTokenClassification(TokenClassifier, bert.BertForTokenClassification):
    pass


class RobertaModel(_Roberta, roberta.RobertaModel):
    pass


class RobertaForMaskedLM(_RobertaMaskedLM, roberta.RobertaForMaskedLM):
    pass


class RobertaForTokenClassification(TokenClassifier, roberta.RobertaForTokenClassification):
    pass


class XLMRobertaModel(_Roberta, xlm.XLMRobertaModel):
    pass


class XLMRobertaForMaskedLM(_RobertaMaskedLM, xlm.XLMRobertaForMaskedLM):
    pass


class XLMRobertaForTokenClassification(TokenClassifier, xlm.XLMRobertaForTokenClassification):
    pass
