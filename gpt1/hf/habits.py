"""What `Trainer`, PEFT and programs written for a transformers model expect of one. transformers is never imported."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gpt1.hf.subclass import PACKING, parameters_of, pop_documents
from gpt1.model import LanguageModel, Output, Projection
from gpt1.model.config import NEEDS_TRANSFORMERS

_POSITIONAL = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds")


class _Gathered(tuple[Any, ...]):
    """`Trainer` detaches predictions by building their tuple's type again from a generator, and can gather no None."""

    __slots__ = ()

    def __new__(cls, *fields: Any, **named: Any) -> Any:
        if len(fields) == 1 and isinstance(fields[0], Iterator):
            return tuple(value for value in fields[0] if value is not None)
        return super().__new__(cls, *fields, **named)


class GPTOutput(_Gathered, Output):
    """An `Output` from which `Trainer` can gather predictions: from all of it, or with labels from `output[1:]`."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        found = Output.__getitem__(self, key)
        return _Gathered(found) if isinstance(key, slice) else found


class _Signature(inspect.Signature):
    """That of the class's `forward`. A bound method's, which `replace` makes from it, has `shift_labels` too.

    `Trainer` keeps the columns that the method names, and requires every name with "label" in it that the class has.
    """

    def replace(self, **changes: Any) -> Any:
        *parameters, others = changes["parameters"]
        return inspect.Signature([*parameters, parameters[-1].replace(name="shift_labels"), others])


class TransformersHabits(LanguageModel):
    main_input_name = "input_ids"
    base_model_prefix = "transformer"
    loss_type = "ForCausalLM"  # tells `Trainer` not to count a row's first label
    loaded_from = ""  # not `name_or_path`, by which PEFT would take the config for transformers' own
    # PEFT hands this on, and `Trainer` writes token ids to it. `generate` takes its settings as arguments.
    generation_config = property(lambda self: dataclasses.replace(self.config), lambda *_: None)
    _keys_to_ignore_on_save = None
    _tied_weights_keys: ClassVar = {"lm_head.weight": "transformer.tokens_embed.weight"}

    def forward(self, *args: Any, return_dict: bool | None = None, use_cache: bool | None = None, **kwargs: Any) -> Any:
        """`LanguageModel.forward`, which also takes transformers' `return_dict` and its collators' packing keywords."""
        if use_cache:
            raise ValueError("use_cache=True returns no cache here; pass a gpt1.generate.KVCache as cache=")
        if not PACKING.isdisjoint(kwargs):
            kwargs["document_ids"] = pop_documents(dict(zip(_POSITIONAL, args, strict=False)) | kwargs)
            kwargs = {name: value for name, value in kwargs.items() if name not in PACKING}
        output = LanguageModel.forward(self, *args, **kwargs)
        return output.to_tuple() if return_dict is False else GPTOutput(*output)

    forward.__signature__ = _Signature(  # type: ignore[attr-defined]
        parameters_of(LanguageModel.forward, add=["return_dict", "use_cache"], drop=["shift_labels", "max_labels"])
    )

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(f"gpt1.GPT has no attribute {name!r}. {NEEDS_TRANSFORMERS}") from None

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """`Trainer` hands this to safetensors as it stands, which refuses two names for one tensor."""
        state = super().state_dict(*args, **kwargs)
        is_under_trainer = self.config.use_cache is not None  # it sets that, which is all that it tells a model
        if is_under_trainer and self.is_tied() and not kwargs.get("keep_vars"):
            head = f"{kwargs.get('prefix', '')}lm_head.weight"
            if head in state:
                state[head] = state[head].clone()
        return state

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        tables = {id(each.weight) for each in self.modules() if exclude_embeddings and isinstance(each, nn.Embedding)}
        counted = (each for each in self.parameters() if each.requires_grad or not only_trainable)
        return sum(each.numel() for each in counted if id(each) not in tables)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.transformer.tokens_embed

    def set_input_embeddings(self, table: nn.Embedding) -> None:
        """As in transformers, the head keeps its weights until `tie_weights` is called."""
        self.transformer.tokens_embed = table

    def get_output_embeddings(self) -> nn.Linear:
        return self.lm_head

    def set_output_embeddings(self, head: nn.Linear) -> None:
        self.lm_head = head

    def gradient_checkpointing_enable(
        self,
        enable: Any = True,
        gradient_checkpointing_kwargs: Any = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        """Keep only each block's input during training, and compute the rest again in the backward pass."""
        if isinstance(enable, dict | None):  # transformers' first argument
            enable, gradient_checkpointing_kwargs = True, gradient_checkpointing_kwargs or enable
        # Reentrant or not, the gradients are the same.
        others = [name for name in gradient_checkpointing_kwargs or {} if name != "use_reentrant"]
        if others := others + ["every_n_layers"] * (every_n_layers != 1) + ["offload"] * offload:
            raise ValueError(f"activation checkpointing covers every block, and takes no {', '.join(others)}")
        self.transformer.gradient_checkpointing = enable

    def gradient_checkpointing_disable(self) -> None:
        self.transformer.gradient_checkpointing = False

    def activation_checkpointing_enable(self, activation_checkpointing_kwargs: Any = None, **options: Any) -> None:
        self.gradient_checkpointing_enable(True, activation_checkpointing_kwargs, **options)

    activation_checkpointing_disable = gradient_checkpointing_disable
    # Where PEFT finds neither, it takes checkpointing to be on, and hooks the token table.
    is_gradient_checkpointing = is_activation_checkpointing = property(
        lambda self: self.transformer.gradient_checkpointing
    )

    def enable_input_require_grads(self) -> None:
        """Frozen embeddings get a gradient too. The checkpointing here, which is not reentrant, does not need it."""
        self.get_input_embeddings().register_forward_hook(_require_grad)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **inputs: Any) -> dict[str, Any]:
        """PEFT wraps only a language model that has this. `generate` does not call it."""
        return {"input_ids": input_ids, **inputs}

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """PEFT walks the modules before it wraps any, and adapts a weight that is [in, out] only in a `Conv1D`."""
        for name, module in super().named_modules(*args, **kwargs):
            if type(module) is Projection and not torch.compiler.is_compiling() and "peft" in sys.modules:
                from gpt1.hf import convert

                module.__class__ = convert.Projection
            yield name, module


def _require_grad(module: nn.Module, args: Any, output: Tensor) -> None:
    output.requires_grad_()
