"""`gpt1.GPT`: the language model, and what users do with one besides calling it."""

import dataclasses
import os
from typing import Any

import torch
from torch import Tensor, nn

from gpt1.generate import Generation
from gpt1.hf.habits import TransformersHabits
from gpt1.io import checkpoint


class GPT(Generation, TransformersHabits):
    """GPT-1, with the state dict of transformers' `OpenAIGPTLMHeadModel`."""

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_name: str | os.PathLike[str],
        *,
        fused: bool = True,
        dtype: torch.dtype | str | None = None,
        **options: Any,
    ) -> "GPT":
        """Load any GPT-1 checkpoint, on the CPU and in eval mode.

        Args:
            folder_or_hub_name: A folder, or a model's name on the Hugging Face Hub.
            fused: False for the plain PyTorch references.
            dtype: A dtype or its name, or "auto" for the stored one. By default, PyTorch's default dtype.
            **options: `revision`, `cache_dir`, `token`, `local_files_only` and `subfolder`, as in transformers. Any
                other keyword replaces that field of the `Config`.
        """
        named = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        if dtype not in (None, "auto") and not (isinstance(named, torch.dtype) and named.is_floating_point):
            raise ValueError(f"dtype is {dtype!r}; it must be a floating-point type, its name, or 'auto'")
        settings, state = checkpoint.load(folder_or_hub_name, **options)
        with _NoRandomDraws():
            model = cls(settings, fused=fused)
        if dtype is not None:
            model.to(named or state[checkpoint.TABLE].dtype)
        model.load_state_dict(state | {checkpoint.HEAD: state[checkpoint.TABLE]})
        model.loaded_from = os.fspath(folder_or_hub_name)
        return model.eval()

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that transformers loads too. Under `fully_shard` every rank calls this, and rank 0 writes."""
        checkpoint.save(folder, self.config, self.state_dict())

    def to_transformers(self) -> Any:
        """transformers' `OpenAIGPTLMHeadModel` on these very parameters, fused if this model is."""
        from gpt1.hf.convert import to_transformers

        return to_transformers(self)

    @torch.no_grad()
    def resize_token_embeddings(self, vocab_size: int) -> nn.Embedding:
        """Grow or shrink the token table and the head. New rows are drawn as the first ones were.

        It makes new parameters, so build the optimizer afterwards.
        """
        config = dataclasses.replace(self.config, vocab_size=vocab_size)
        vars(config).update(self.config.notes())

        def resized(old: Tensor) -> nn.Parameter:
            new = old.new_empty(max(vocab_size - len(old), 0), config.n_embd).normal_(std=config.initializer_range)
            return nn.Parameter(torch.cat([old[:vocab_size], new]), old.requires_grad)

        table, head, tied = self.transformer.tokens_embed, self.lm_head, self.is_tied()
        table.weight = resized(table.weight)
        head.weight = table.weight if tied else resized(head.weight)
        if head.bias is not None:
            head.bias = nn.Parameter(nn.functional.pad(head.bias, (0, vocab_size - len(head.bias))))
        table.num_embeddings = head.out_features = vocab_size
        self.transformer.config = config
        return table


class _NoRandomDraws(torch.overrides.TorchFunctionMode):
    """Skip drawing weights that are about to be loaded. The meta device would do, but takes seconds to import."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.normal_ else func(*args, **kwargs or {})
