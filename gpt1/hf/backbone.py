"""A family's backbone. A call runs on `transformer_blocks` if the fused ops cover it, or else on transformers' code."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import activations, modeling_utils
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.pytorch_utils import Conv1D

from gpt1.hf.subclass import FUSED, Fused, continues_cache, take_documents
from gpt1.model.adapters import guard_recomputation
from gpt1.model.fusion import BlockArguments, Obstacle, Stack, in_out_type, read_part, read_stack
from gpt1.model.inputs import Inputs, read_inputs, wanted_outputs
from gpt1.model.plain import plain_type
from gpt1_kernels.reference import visible_keys
from gpt1_kernels.support import can_read_back, notice

# transformers 5 renamed the key/value cache, as an argument and as a field of outputs.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_TOKENS = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids")
_KNOWN = {
    *_TOKENS,
    *("output_hidden_states", "output_attentions", "return_dict", "max_tokens"),
    # What `generate` hands to every model, and the loss's settings, which heads hand on to their backbones.
    *("use_cache", "cache", "past_key_values", "cache_position", "next_sequence_length", "is_first_iteration"),
    *("num_items_in_batch", "shift_labels", "max_labels", "ignore_index"),
}
_OPTIONS = ("query_mask", "max_tokens", "skip_padding", "for_matmul", "attend")  # from our heads
_USUAL_ATTENTION = (None, "eager", "sdpa", "flex_attention")  # and each of flash attention's
# transformers has several classes for some activations. The values are `Config.afn`'s names.
_ACTIVATIONS = {
    plain_type(type(activations.ACT2FN[name])): afn
    for name, afn in {
        **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"),
        "gelu": "gelu_exact",
        "relu": "relu",
        "silu": "silu",
        "swish": "silu",
    }.items()
}
in_out_type(Conv1D)


def read_activation(parent: nn.Module, name: str) -> str:
    kind = type(read_part(parent, name))
    if kind not in _ACTIVATIONS:
        raise Obstacle(f"{name} is a {kind.__name__}")
    return _ACTIVATIONS[kind]


def read_attention_dropout(attn: nn.Module, name: str) -> float:
    """transformers' attention goes by its own mode, and takes only the rate from this module."""
    return read_part(attn, name, nn.Dropout).p if attn.training else 0.0


def has_usual_scale(attn: Any, head_dim: int) -> bool:
    """Not by `math.isclose`, which Dynamo cannot trace on a dynamic float."""
    return abs(getattr(attn, "scaling", head_dim**-0.5) * head_dim**0.5 - 1) < 1e-9


def _choose(states: list[Tensor], chosen: Any) -> tuple[Tensor | None, ...]:
    """`output_hidden_states` is True, or one layer's index, or several."""
    layers = range(len(states)) if chosen is True else [chosen] if isinstance(chosen, int) else chosen
    return tuple(state if i in layers or i - len(states) in layers else None for i, state in enumerate(states))


def unknown(arguments: Mapping[str, Any]) -> list[str]:
    return [name for name, value in arguments.items() if value is not None and name not in _KNOWN]


class Backbone(Fused):
    """A family gives `blocks`, `read_block`, `embed` and `output`."""

    causal = True
    skips_padding = True
    needed_settings: ClassVar[Mapping[str, Any]] = {}  # of the config, where it has them
    config: Any
    training: bool

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls in FUSED.values():
            # transformers notes which outputs a class can record when it builds an instance. `fuse` builds none.
            registry = getattr(modeling_utils, "_CAN_RECORD_REGISTRY", {})
            dict.__setitem__(registry, str(plain_type(cls)), cls._can_record_outputs)  # type: ignore[attr-defined]

    def blocks(self) -> nn.ModuleList:
        raise NotImplementedError

    def read_block(self, block: Any) -> BlockArguments:
        raise NotImplementedError

    def embed(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The first block's input, and perhaps a copy of it in the compute dtype."""
        raise NotImplementedError

    def output(self, hidden: Tensor, **fields: Any) -> Any:
        raise NotImplementedError

    def prepare(self: Any, *, return_logits: bool | None, skip_padding: bool | None) -> None:
        if skip_padding is not None:
            self.skips_padding = skip_padding
        self.fusable_stack()

    def run(self, arguments: dict[str, Any]) -> Any:
        options = {name: arguments.pop(name) for name in _OPTIONS if name in arguments}
        documents = self.take_documents(arguments)
        if (stack := self.fusable_stack()) is None or not self.covers(arguments):
            if documents is not None and can_read_back(documents) and (documents == documents[..., :1]).all():
                documents = None  # one to a row, so transformers' own mask will do
            output = self.on_own_code(arguments | {"return_dict": True}, documents)
        else:
            output = self.on_fused_ops(stack, self.read(arguments, documents), arguments, **options)
        if self.is_checkpointing():
            states = [state for state in output.hidden_states or () if state is not None]
            guard_recomputation(self, [output.last_hidden_state, *states])  # type: ignore[arg-type]
        return output if self.setting(arguments, "return_dict") else output.to_tuple()

    def take_documents(self, arguments: dict[str, Any]) -> Tensor | None:
        return take_documents(arguments)

    def read(self, arguments: dict[str, Any], documents: Tensor | None) -> Inputs:
        ids, embeds, mask, types, positions = map(arguments.get, _TOKENS)
        width = self.config.hidden_size
        return read_inputs(ids, embeds, mask, types, positions, documents, n_embd=width, shared_mask=True)

    def covers(self, arguments: dict[str, Any]) -> bool:
        """Whether the fused ops compute this call. Those that are routine, as in `generate`, get no notice."""
        if continues_cache(arguments) or self.setting(arguments, "output_attentions"):
            return False
        names = unknown(arguments) + ["a mask for each query"] * self.has_square_mask(arguments)
        if names:
            notice(f"the blocks run on transformers' own code: the call has {', '.join(names)}")
        return not names

    def has_square_mask(self, arguments: dict[str, Any]) -> bool:
        """With three axes, a causal model's mask is that of [B, C, T] inputs."""
        return len(getattr(arguments.get("attention_mask"), "shape", ())) > (3 if self.causal else 2)

    def fusable_stack(self) -> Stack | None:
        if isinstance(found := self.read_stack(), str):
            notice(f"the blocks run on transformers' own code: {found}")
            return None
        return found

    def read_stack(self) -> Stack | str:
        """What stands for the blocks, or why transformers' own code must run."""
        settings = vars(self.config)
        for name, needed in self.needed_settings.items():
            if settings.get(name) not in (None, needed):
                return f"the config has {name}={settings[name]!r}"
        attention = self.config._attn_implementation
        if attention not in _USUAL_ATTENTION and "flash" not in attention:
            return f"the attention is {attention!r}"
        plans = [self.checkpointing_of(block) for block in self.blocks()]
        if any(plan is not None for plan in plans) and any(plan is not checkpoint for plan in plans):
            return "activation checkpointing offloads, or leaves some blocks out"
        return read_stack(self.blocks(), self.read_block)

    def checkpointing_of(self, block: Any) -> Any:
        """The function that checkpoints this block, if one does."""
        if not vars(block).get("gradient_checkpointing") or not self.training:
            return None
        function = vars(block).get("_gradient_checkpointing_func", checkpoint)
        return getattr(function, "func", function)

    def is_checkpointing(self) -> bool:
        return torch.is_grad_enabled() and any(self.checkpointing_of(block) is not None for block in self.blocks())

    def on_fused_ops(
        self,
        stack: Stack,
        inputs: Inputs,
        arguments: dict[str, Any],
        *,
        query_mask: Tensor | None = None,
        skip_padding: bool = True,
        for_matmul: bool = False,
        **options: Any,
    ) -> Any:
        """The options are those of `gpt1.model.Backbone.forward` and of `transformer_blocks`."""
        chosen = self.setting(arguments, "output_hidden_states")
        states: list[Tensor] | None = [] if chosen else None
        x, compute_copy = self.embed(inputs)
        hidden = stack.run(
            x,
            key_mask=inputs.key_mask,
            document_ids=inputs.document_ids,
            query_mask=wanted_outputs(inputs, query_mask) if skip_padding and self.skips_padding else None,
            recompute=self.is_checkpointing(),
            hidden_states=states,
            compute_copy=compute_copy,
            out_in_compute_dtype=for_matmul and states is None,
            **options,
        )
        hidden = inputs.unflatten(hidden)
        return self.output(hidden, hidden_states=None if states is None else _choose([*states, hidden], chosen))

    def on_own_code(self: Any, arguments: dict[str, Any], documents: Tensor | None) -> Any:
        """transformers does not always keep packed documents apart, so it gets a mask that does."""
        if documents is not None:
            if continues_cache(arguments) or self.has_square_mask(arguments):
                raise ValueError("packed documents cannot be combined with a cache, or with a mask for each query")
            inputs = self.read(arguments, documents)
            arguments["position_ids"] = inputs.position_ids
            if "flash" not in self.config._attn_implementation:  # which reads the positions itself
                causal = self.setting(arguments, "is_causal")
                if causal is None:
                    causal = next(module.is_causal for module in self.modules() if "is_causal" in vars(module))
                arguments["attention_mask"] = additive_mask(inputs, self.dtype, causal=causal)
        elif not continues_cache(arguments) and getattr(arguments.get("attention_mask"), "shape", ())[:-1] == (1,):
            arguments["attention_mask"] = self.read(arguments, None).key_mask  # or one row is cut up among the batch
        return self.stock_forward(self, **arguments)


def additive_mask(inputs: Inputs, dtype: torch.dtype, *, causal: bool) -> Tensor:
    """[B, 1, T, T], which keeps attention within each document. Padding that sees no key sees itself."""
    assert inputs.document_ids is not None
    visible = visible_keys(inputs.document_ids, inputs.key_mask, inputs.document_ids, causal)
    visible = visible | torch.diag_embed(~visible.any(-1))
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)
