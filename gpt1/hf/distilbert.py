"""DistilBERT: BERT with no token types, no pooler, and no dropout after attention's projection."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.distilbert import modeling_distilbert as stock

from gpt1.hf.backbone import has_usual_scale, read_activation, read_attention_dropout
from gpt1.hf.encoder import Encoder, Layers, MaskedLM, encoder_config
from gpt1.hf.heads import TokenClassifier, unchanged
from gpt1.model.fusion import BlockArguments, Stack, read_dropout, read_norms, read_part, read_projection
from gpt1.model.plain import obstacle_in, plain_type
from gpt1_kernels import BlockParams

for _type in (stock.Embeddings, stock.Transformer, stock.TransformerBlock, stock.FFN):
    plain_type(_type)
plain_type(
    stock.DistilBertSelfAttention,
    only_if=lambda attn: not attn.is_causal and has_usual_scale(attn, attn.attention_head_size),
)
plain_type(
    nn.CrossEntropyLoss,
    only_if=lambda loss: (
        (loss.weight, loss.ignore_index, loss.reduction, loss.label_smoothing) == (None, -100, "mean", 0)
    ),
)


class DistilBertModel(Encoder, stock.DistilBertModel):
    def blocks(self) -> nn.ModuleList:
        return getattr(self.transformer, "layer", nn.ModuleList())

    def read_stack(self) -> Stack | str:
        return obstacle_in("transformer", self.transformer) or super().read_stack()

    def read_block(self, block: Any) -> BlockArguments:
        attn, mlp = read_part(block, "attention"), read_part(block, "ffn")
        q, k, v, attn_proj = [read_projection(attn, name) for name in ("q_lin", "k_lin", "v_lin", "out_lin")]
        ln_1, ln_2, eps = read_norms(block, "sa_layer_norm", block, "output_layer_norm")
        params = BlockParams(
            (q, k, v), attn_proj, ln_1, read_projection(mlp, "lin1"), read_projection(mlp, "lin2"), ln_2
        )
        return params, encoder_config(
            n_head=attn.n_heads,
            afn=read_activation(mlp, "activation"),
            eps=eps,
            attn_dropout_p=read_attention_dropout(attn, "dropout"),
            attn_proj_dropout_p=0.0,
            resid_dropout_p=read_dropout(mlp, "dropout"),
        )

    def output(self, hidden: Tensor, **fields: Any) -> Any:
        return BaseModelOutput(last_hidden_state=hidden, **fields)


class DistilBertForMaskedLM(MaskedLM, stock.DistilBertForMaskedLM):
    def read_head(self) -> tuple[Layers, nn.Linear, dict[str, Any]]:
        read_part(self, "mlm_loss_fct", nn.CrossEntropyLoss)
        names = ("vocab_transform", "activation", "vocab_layer_norm", "vocab_projector")
        return [getattr(self, name) for name in names[:-1]], self.vocab_projector, dict.fromkeys(names, unchanged)


class DistilBertForTokenClassification(TokenClassifier, stock.DistilBertForTokenClassification):
    pass
