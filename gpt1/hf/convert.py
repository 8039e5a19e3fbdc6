"""A `gpt1.GPT` and its projections as transformers' own classes, for the code that takes nothing else."""

import dataclasses
from typing import Any

import torch
from torch import nn
from transformers import OpenAIGPTConfig, OpenAIGPTLMHeadModel
from transformers.pytorch_utils import Conv1D

from gpt1.hf import fuse
from gpt1.messages import name_some
from gpt1.model import modules
from gpt1.model.fusion import in_out_type


class Projection(modules.Projection, Conv1D):
    """The same layer, which PEFT takes for a `Conv1D`. A copy is a plain one, so a pickle needs no transformers."""

    __repr__ = nn.Module.__repr__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (modules.Projection,), self.__getstate__()


in_out_type(Projection)


def to_transformers(source: Any) -> Any:
    if source.config.afn == "gelu_exact":
        raise ValueError("transformers has no exact GELU for GPT-1; afn must be another")
    token_ids = {name: value for name, value in source.config.notes().items() if name != "use_cache"}
    config = OpenAIGPTConfig(**dataclasses.asdict(source.config), **token_ids, tie_word_embeddings=source.is_tied())
    config.name_or_path = source.loaded_from  # from which TRL loads a reference model, and PEFT an adapter's base
    with torch.device("meta"):
        model = OpenAIGPTLMHeadModel(config)
    model.loss_type = source.loss_type

    parameters = dict(source.named_parameters(remove_duplicate=False))
    if odd := sorted(parameters.keys() ^ model.state_dict().keys()):
        raise ValueError(f"the model differs from transformers' in {name_some(odd)}; merge adapters, and undo edits")
    for name, parameter in parameters.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameter)

    # The constant buffers are still on the meta device.
    backbone = model.transformer
    backbone.position_ids = torch.arange(config.n_positions, device=backbone.tokens_embed.weight.device)
    causal = (backbone.position_ids[:, None] >= backbone.position_ids).to(backbone.tokens_embed.weight.dtype)
    for block in backbone.h:
        block.attn.bias = causal[None, None]
    model.train(source.training)
    return fuse(model) if source.fused else model
