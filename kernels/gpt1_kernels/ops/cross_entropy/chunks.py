"""The head's three matmuls, a chunk of rows at a time, on either backend. Only one chunk of logits ever exists."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.common.matmul import mm_into
from gpt1_kernels.runtime.private import is_fake
from gpt1_kernels.runtime.records import launcher

# Chunks this large cost nothing against one product. PyTorch's ops need fp32 copies, so their chunks are smaller.
CHUNK_ROWS = 8192
CHUNK_LOGITS = {"triton": 8192 * 40_960, "torch": 2048 * 40_960}
ALIGNMENT = 64  # cuBLAS is over twice as fast on 40,512 columns as on 40,478


class Options(NamedTuple):
    compute_dtype: torch.dtype
    smoothing: float
    backend: str
    needs_hidden: bool = False
    needs_weight: bool = False
    needs_bias: bool = False


class Output(NamedTuple):
    """In fp32 or better. The gradients are those of `losses @ row_weights`."""

    losses: Tensor
    grad_hidden: Tensor | None
    grad_weight: Tensor | None
    grad_bias: Tensor | None


@launcher
def chunked_loss(
    *, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, row_weights: Tensor | None, options: Options
) -> Output:
    """A negative label is ignored. Gradients need `row_weights`."""
    dtype, backend = options.compute_dtype, options.backend
    wide = torch.promote_types(dtype, torch.float32)
    (rows, width), vocab = hidden.shape, weight.shape[0]
    padded = vocab if backend == "torch" and hidden.is_cpu else (vocab + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    losses = hidden.new_empty(rows, dtype=wide)
    grad_hidden = hidden.new_empty(rows, width, dtype=wide) if options.needs_hidden else None
    grad_head = hidden.new_empty(padded, width, dtype=wide) if options.needs_weight else None
    grad_bias = hidden.new_zeros(vocab, dtype=wide) if options.needs_bias else None
    results = Output(losses, grad_hidden, None if grad_head is None else grad_head[:vocab], grad_bias)
    if is_fake(hidden):
        return results

    if backend == "triton":
        from gpt1_kernels.ops.cross_entropy.kernel import score_rows
    else:
        score_rows = _score_rows
    multiply = _rounded_mm_into if backend == "torch" and hidden.is_cpu and dtype == torch.bfloat16 else mm_into
    hidden, labels, head = hidden.to(dtype), labels.contiguous(), _pad_rows(weight, padded, dtype)
    product = torch.mm if bias is None else partial(torch.addmm, _pad_rows(bias, padded, dtype))
    row_weights = None if row_weights is None else row_weights.contiguous()
    step = min(CHUNK_ROWS, max(CHUNK_LOGITS[backend] // padded // 64, 1) * 64)
    buffer = hidden.new_empty(min(rows, step), padded)
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        inputs = hidden[chunk]
        logits = product(inputs, head.t(), out=buffer[: len(inputs)])
        weights = None if row_weights is None else row_weights[chunk]
        score_rows(logits, labels[chunk], weights, losses[chunk], vocab, options.smoothing)
        if grad_hidden is not None:
            multiply(grad_hidden[chunk], logits, head)
        if grad_head is not None:
            multiply(grad_head, logits.t(), inputs, accumulate=start > 0)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=wide)[:vocab]
    return results


def _rounded_mm_into(out: Tensor, a: Tensor, b: Tensor, *, accumulate: bool = False) -> Tensor:
    """A CPU's bf16 matmul has no fp32 output. Its result is rounded once, as eager PyTorch's is; chunks sum in fp32."""
    return out.add_(a @ b) if accumulate else out.copy_(a @ b)


def _pad_rows(weight: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    if rows == len(weight):
        return weight.to(dtype)
    padded = weight.new_empty(rows, *weight.shape[1:], dtype=dtype)
    padded[: len(weight)] = weight
    padded[len(weight) :].zero_()
    return padded


def _score_rows(
    logits: Tensor, labels: Tensor, weights: Tensor | None, losses: Tensor, vocab: int, smoothing: float
) -> None:
    """What the Triton kernel does, in PyTorch's ops."""
    counted, index = labels >= 0, labels.clamp(0, vocab - 1).long()[:, None]
    if logits.is_cpu:  # which has no padding, and pays for every page of new memory
        wide = logits.to(losses.dtype)
        log_probs = torch.log_softmax(wide, -1, out=wide)
    else:
        log_probs = logits[:, :vocab].log_softmax(-1, dtype=losses.dtype)
    expected = log_probs.gather(1, index)[:, 0]
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * log_probs.mean(1)
    losses.copy_(torch.where(counted, -expected, 0))
    if weights is not None:
        grad = log_probs.exp_()
        grad.scatter_(1, index, grad.gather(1, index) - (1 - smoothing))
        if smoothing:
            grad -= smoothing / vocab
        torch.mul(grad, (weights * counted)[:, None], out=logits[:, :vocab])
