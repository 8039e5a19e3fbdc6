"""transformers' models, stock and fused, as the benchmarks and the tests on the stub driver build them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.baselines import optional


def gpt2(**settings: object) -> nn.Module:
    """GPT-2 small unless the settings say otherwise, on SDPA, and with no key/value cache to build while it trains."""
    transformers = optional("transformers")
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(attn_implementation="sdpa", use_cache=False, **settings)
    )
    model.loss_type = "ForCausalLM"  # its default; left unset, it logs a warning, which breaks torch.compile's graph
    return model


def with_lora(model: nn.Module, dropout: float = 0.0) -> nn.Module:
    """Rank 8 on all four projections of each block."""
    peft = optional("peft")
    targets = ["c_attn", "c_proj", "c_fc"]
    config = peft.LoraConfig(
        r=8, target_modules=targets, lora_dropout=dropout, fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


def passes(model: nn.Module, batches: list[dict[str, Tensor]], *, accumulate: bool = False) -> Callable[[], None]:
    """Forward and backward on each batch, under bf16 autocast."""
    cleared = [parameter for parameter in model.parameters() if parameter.requires_grad and not accumulate]

    def call() -> None:
        for batch in batches:
            for parameter in cleared:
                parameter.grad = None
            with torch.autocast(batch["input_ids"].device.type, torch.bfloat16):
                loss = model(**batch).loss
            loss.backward()

    return call
