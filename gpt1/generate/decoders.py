"""The choice among three ways to run a step: the decode kernels, PyTorch's ops on a CPU, and the model's modules."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from gpt1.generate.kernels import GraphedDecoder, kernel_decoder
from gpt1.generate.modules import ModuleDecoder, evaluating, why_call
from gpt1.model import LanguageModel
from gpt1.model.fusion import read_gpt_block, read_stack
from gpt1.model.plain import obstacle_in, tell
from gpt1_kernels.decode import CpuDecoder, KernelDecoder, ModelParams, can_use_kernels
from gpt1_kernels.support import compute_dtype

# Each has a `cache`, and `prefill(ids, real)` and `step(ids)`, whose logits the next call may overwrite.
Decoder = KernelDecoder | GraphedDecoder | CpuDecoder | ModuleDecoder


def open_decoder(
    model: LanguageModel, device: torch.device, *, rows: int, capacity: int, steps: int, cuda_graph: bool
) -> AbstractContextManager[Decoder]:
    """Chosen anew at each call, as hooks and adapters come and go."""
    if model.fused:
        params = read_model(model, device)
        if isinstance(params, str):
            tell("decoding calls the model's modules", params, device)
        elif can_use_kernels(params):
            return kernel_decoder(model, params, rows=rows, capacity=capacity, cuda_graph=cuda_graph)
        elif device.type == "cpu" and {compute_dtype(tensor) for tensor in params.tensors()} == {torch.float32}:
            return nullcontext(CpuDecoder(params, rows=rows, capacity=capacity, steps=steps))
    return nullcontext(ModuleDecoder(model, device, rows=rows, capacity=capacity, steps=steps, cuda_graph=cuda_graph))


def read_model(model: LanguageModel, device: torch.device) -> ModelParams | str:
    """What stands for the whole model, or why its modules must be called."""
    if cause := why_call(model):
        return cause
    backbone = model.transformer
    for name, kind in ("tokens_embed", nn.Embedding), ("positions_embed", nn.Embedding), ("drop", nn.Dropout):
        if cause := obstacle_in(name, getattr(backbone, name), kind):
            return cause
    with evaluating(model):  # so that dropout rates make no difference
        stack = read_stack(backbone.h, partial(read_gpt_block, afn=model.config.afn))
    if isinstance(stack, str):
        return stack
    tables = backbone.tokens_embed.weight, backbone.positions_embed.weight
    params = ModelParams(*tables, stack.blocks, model.lm_head.weight, stack.config)
    if not params.is_decodable():
        return "a block has an adapter, a replaced layer, or an activation other than GELU"
    if any(type(tensor) not in (nn.Parameter, Tensor) or tensor.device != device for tensor in params.tensors()):
        return f"a parameter is of a tensor subclass, or is not on {device}"
    return params
