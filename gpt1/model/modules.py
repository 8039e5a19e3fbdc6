"""GPT-1, top to bottom: embeddings, post-norm blocks and a tied head, under the attribute names of transformers' own.

With `fused`, `transformer_blocks` stands for the blocks, unless something is attached to one of their modules.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gpt1.model import layers
from gpt1.model.adapters import guard_recomputation
from gpt1.model.config import Config
from gpt1.model.fusion import Stack, in_out_type, read_gpt_block, read_stack
from gpt1.model.inputs import (
    find_documents,
    input_shape,
    next_token_targets,
    read_inputs,
    rows_to_compute,
    wanted_outputs,
    with_room_for_head,
)
from gpt1.model.layers import Cache, Context
from gpt1.model.outputs import BackboneOutput, Output
from gpt1.model.plain import is_plain, plain_type
from gpt1_kernels.support import TiedModule, notice


class Projection(nn.Module):
    """A linear layer whose weight is [in, out], as in the 2018 release."""

    std = Config.initializer_range

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__()
        self.std = std
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.normal_(std=self.std)
        self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.t(), self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.weight.shape[0]}, out_features={self.weight.shape[1]}, bias={self.bias is not None}"


in_out_type(Projection)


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
        return self.resid_dropout(self.c_proj(layers.attend(qkv, self.attn_dropout, context, layer).flatten(-2)))


@plain_type
class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c_fc = Projection(config.n_embd, 4 * config.n_embd, config.initializer_range)
        self.c_proj = Projection(4 * config.n_embd, config.n_embd, config.initializer_range)
        self.dropout = nn.Dropout(config.resid_pdrop)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.dropout(self.c_proj(layers.activate(self.c_fc(x), context.afn)))


@plain_type
class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attn = Attention(config)
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = MLP(config)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, x: Tensor, context: Context, layer: int) -> Tensor:
        if context.fused and context.cache is None and context.attentions is None:  # as under `fully_shard`
            alone = read_stack([self], partial(read_gpt_block, afn=context.afn), are_called=True)
            if isinstance(alone, Stack):
                return alone.run(x, **context.block_options())
        x = self.ln_1(x + self.attn(x, context=context, layer=layer))
        return self.ln_2(x + self.mlp(x, context=context))


@plain_type
class Backbone(nn.Module):
    """The embeddings and the blocks: `gpt1.GPT`'s `transformer`."""

    def __init__(self, config: Config, fused: bool) -> None:
        super().__init__()
        self.config = config
        self.fused = fused
        self.gradient_checkpointing = False
        self.tokens_embed = _table(config.vocab_size, config)
        self.positions_embed = _table(config.n_positions, config)
        self.drop = nn.Dropout(config.embd_pdrop)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        document_ids: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        cache: Cache | None = None,
        query_mask: Tensor | None = None,
        max_tokens: int | None = None,
        for_matmul: bool = False,
        return_dict: bool | None = None,
    ) -> Any:
        """The hidden states, as a `BackboneOutput`. Most arguments are those of `LanguageModel.forward`.

        Args:
            query_mask: True at padded positions whose outputs are wanted all the same. The others are not computed.
            max_tokens: An upper bound on the positions that are real or in `query_mask`, which spares a host sync.
            for_matmul: Only a matmul will read the result, so it may come in autocast's dtype, which spares a cast.
        """
        config = self.config
        if cache is None:
            document_ids = find_documents(document_ids, position_ids, attention_mask)
        inputs = read_inputs(
            *(input_ids, inputs_embeds, attention_mask, token_type_ids, position_ids, document_ids),
            n_embd=config.n_embd,
        )
        if cache is not None:
            if output_attentions:
                raise ValueError("output_attentions cannot be combined with a cache")
            inputs = cache.admit(inputs)
        states: list[Tensor] | None = [] if output_hidden_states else None
        attentions: list[Tensor] | None = [] if output_attentions else None
        context = Context(self.fused, config.afn, inputs.key_mask, inputs.document_ids, cache, attentions)
        recompute = self.gradient_checkpointing and self.training and cache is None and not output_attentions

        stack = None
        if self.fused and not output_attentions:
            stack = read_stack(self.h, partial(read_gpt_block, afn=config.afn))
        tables, is_one_op = (self.tokens_embed, self.positions_embed), isinstance(stack, Stack)
        x, compute_copy = layers.embed(*tables, self.drop, inputs, fused=self.fused, compute_copy=is_one_op)
        if isinstance(stack, Stack):
            x = stack.run(
                x,
                **context.block_options(),
                query_mask=wanted_outputs(inputs, query_mask) if cache is None else None,
                max_tokens=max_tokens,
                recompute=recompute,
                hidden_states=states,
                compute_copy=compute_copy,
                out_in_compute_dtype=for_matmul and states is None,
            )
        else:
            if stack is not None:
                notice(f"the blocks are called as modules: {stack}")
            for layer, block in enumerate(self.h):
                if states is not None:
                    states.append(x)
                x = checkpoint(block, x, context, layer, use_reentrant=False) if recompute else block(x, context, layer)
        if recompute:
            guard_recomputation(self, [x, *(states or ())])

        x = inputs.unflatten(x)
        output = BackboneOutput(x, (*states, x) if states else None, tuple(attentions) if attentions else None)
        return output.to_tuple() if return_dict is False else output


def _table(rows: int, config: Config) -> nn.Embedding:
    weight = torch.empty(rows, config.n_embd).normal_(std=config.initializer_range)
    return nn.Embedding.from_pretrained(weight, freeze=False)


class LanguageModel(TiedModule):
    """The backbone and its head, with the state dict of transformers' `OpenAIGPTLMHeadModel`. `gpt1.GPT` extends it.

    Args:
        config: The sizes and settings. By default, the paper's.
        fused: False runs the model's modules on the plain PyTorch references.
    """

    def __init__(self, config: Config | None = None, *, fused: bool = True) -> None:
        super().__init__()
        config = config or Config()
        self.transformer = Backbone(config, fused)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False, device="meta")
        self.tie_weights()

    @property
    def config(self) -> Config:
        return self.transformer.config

    @property
    def fused(self) -> bool:
        return self.transformer.fused

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        document_ids: Tensor | None = None,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
        return_logits: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: Tensor | int | None = None,
        shift_labels: Tensor | None = None,
        max_labels: int | None = None,
        max_tokens: int | None = None,
        cache: Cache | None = None,
    ) -> Output:
        """The loss and the logits of `input_ids`, [..., T], or of `inputs_embeds`, [..., T, D].

        Args:
            attention_mask: 1 at real tokens and 0 at padding, anywhere in a row. Padding is not computed.
            token_type_ids: Rows of the token table to add, so zeros differ from None.
            position_ids: By default 0 to T − 1, whatever the mask. With no mask, restarts mark packed documents.
            labels: Shifted here; -100 is ignored. The loss is their mean, or 0 if there are none.
            document_ids: A run of equal ids is a document, with positions, attention and a loss of its own.
            output_hidden_states: Return the embeddings' output and each block's.
            output_attentions: Return each block's [B, H, T, T] weights, by unfused attention.
            return_logits: By default logits are built unless the model is in training mode and has labels.
            logits_to_keep: Logits for only so many last positions, or for a tensor of positions. The loss covers all.
            num_items_in_batch: Divides the summed loss in place of the count of labels, for gradient accumulation.
            shift_labels: In place of `labels`, if a loader has shifted them: each is what its own position predicts.
            max_labels: An upper bound on the labels that are not -100. The loss then skips unlabelled positions,
                which saves time when prompts are masked. A batch with more is an error.
            max_tokens: An upper bound on the positions that are real or predict a label. Padding is then left out with
                no host sync, so also when compiled or in a CUDA graph. A batch that does not fit is an error.
            cache: A `gpt1.generate.KVCache` to continue.
        """
        if cache is None:
            document_ids = find_documents(document_ids, position_ids, attention_mask)
        shape, count = input_shape(input_ids, inputs_embeds, self.config.n_embd), num_items_in_batch
        targets = next_token_targets(labels, shape, shift_labels=shift_labels, document_ids=document_ids, count=count)
        mask = attention_mask if self.fused else None
        options, counted_labels = rows_to_compute(mask, targets, may_sync=max_tokens is None)
        if max_tokens is not None:
            options["max_tokens"] = with_room_for_head(max_tokens, shape)
        if is_plain(self.transformer, self.lm_head):
            options["for_matmul"] = True
        hidden, states, attentions = self.transformer(
            *(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds),
            document_ids=document_ids,
            output_hidden_states=output_hidden_states,
            output_attentions=output_attentions,
            cache=cache,
            **options,
        )
        if return_logits is None:
            return_logits = targets is None or not self.training
        loss = logits = None
        if return_logits:
            kept = logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-logits_to_keep, None)
            logits = self.lm_head(hidden[..., kept, :])
        if targets is not None:
            reduction = "mean" if count is None else "sum"
            if logits is None or isinstance(logits_to_keep, Tensor) or logits_to_keep:
                most = counted_labels if max_labels is None else max_labels
                loss = layers.language_model_loss(hidden, self.lm_head, targets, self.fused, reduction, max_labels=most)
            else:
                loss = layers.loss_from_logits(logits, targets, reduction)
            loss = loss if count is None else loss / count
        return Output(loss, logits, states, attentions)

    def is_tied(self) -> bool:
        return getattr(self.lm_head, "weight", None) is getattr(self.transformer.tokens_embed, "weight", False)

    def tie_weights(self) -> None:
        self.lm_head.weight = self.transformer.tokens_embed.weight
