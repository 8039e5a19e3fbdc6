"""Attention on its own, as the custom ops that `torch.compile` sees."""

from torch import Tensor

from gpt1_kernels.attention.backward import backward
from gpt1_kernels.attention.forward import forward
from gpt1_kernels.dropout.seed import Dropout
from gpt1_kernels.runtime.compiling import launcher


@launcher
def attention_forward(qkv: Tensor, spans: Tensor | None, seed: Tensor | None, keep: int) -> tuple[Tensor | None, ...]:
    return forward(qkv.contiguous(), spans, Dropout(seed, 0, keep))


@launcher
def attention_backward(
    grad: Tensor, qkv: Tensor, spans: Tensor | None, out: Tensor, log_sums: Tensor, bits: Tensor | None, keep: int
) -> tuple[Tensor]:
    return (backward(grad.contiguous(), qkv.contiguous(), spans, out, log_sums, bits, keep, sum_bias=False)[0],)
