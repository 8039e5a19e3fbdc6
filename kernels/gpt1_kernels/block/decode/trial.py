"""Which variant of a decode step runs on this GPU.

A step is bound by its launches, so the variants are timed whole, as CUDA graphs. One replaces another only once it has
agreed with it on the user's own prompt, and has been timed as faster.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpt1_kernels.block.decode.gpu import KernelDecoder
from gpt1_kernels.runtime.backend import notice

Step = Callable[[Tensor], Tensor]  # from each row's new id to its logits

TRIAL_FROM = 1 << 23  # weights in the blocks; a smaller model is not worth the seconds
_CANDIDATES = [{"CHALLENGER": 0}, {"CHALLENGER": 1}]


def choose_variant(decoder: KernelDecoder, ids: Tensor, graphed: Callable[[Step], Step]) -> None:
    """Set a new decoder's `variant`, by timing a step on these ids if no choice is stored. The rows stay as they are.

    `graphed` wraps a step so that its first call captures it, and later calls replay it.
    """
    import triton

    from gpt1_kernels.ops.decode.attention import decode_attention_kernel
    from gpt1_kernels.ops.decode.linear import decode_linear_kernel
    from gpt1_kernels.runtime import devices, tuning

    params, hardware = decoder.params, devices.hardware(ids.device)
    if decoder.variant == "cublas" or sum(tensor.numel() for tensor in params.tensors()[3:]) < TRIAL_FROM:
        return
    # The code is part of the name, so that a choice restored after an upgrade does not stand in for the trial.
    source = f"{triton.__version__}-{decode_linear_kernel.source[:8]}-{decode_attention_kernel.source[:8]}"
    sizes = f"rows={len(ids)} layers={len(params.blocks)} heads={params.config.n_head} head={list(params.head.shape)}"
    best, lengths = "cublas", decoder.cache.lengths.clone()
    for challenger in ["few_rows", "overlapped"] if hardware.family in ("hopper", "blackwell") else ["few_rows"]:
        name = f"{hardware.name} decode_{challenger} {source} {params.head.dtype} {sizes}"
        with torch.cuda.device_of(ids):
            choice = tuning.choose(name, source, _CANDIDATES, partial(_trial, decoder, ids, graphed, best, challenger))
        decoder.cache.lengths.copy_(lengths)  # the steps wrote only each row's next slot, as the real one will again
        if not choice["CHALLENGER"]:
            break
        best = challenger
    decoder.variant = best


def _trial(
    decoder: KernelDecoder, ids: Tensor, graphed: Callable[[Step], Step], *variants: str
) -> Callable[[dict[str, int]], object] | None:
    """The two variants as a launch to time. None, with a notice, unless they agree."""
    lengths = decoder.cache.lengths.clone()

    def run(variant: str, ids: Tensor) -> Tensor:
        decoder.variant = variant
        decoder.cache.lengths.copy_(lengths)
        return decoder.step(ids)

    try:
        steps = [graphed(partial(run, variant)) for variant in variants]
        _, _, expected, found = (step(ids).clone() for step in steps * 2)  # it is the replays that must agree
        # Rounding alone parts them by an epsilon or two over a dozen blocks. fp32 matmuls may be set to TF32.
        limit = 8 * max(torch.finfo(decoder.params.head.dtype).eps, 2**-10)
        differ = ~((found - expected).norm() <= limit * expected.norm())  # NaN differs too
        if not differ:
            return lambda candidate: steps[candidate["CHALLENGER"]](ids)
        fault = "the logits differ"
    except Exception as error:  # whatever keeps it from compiling or launching, the other variant still works
        fault = f"{type(error).__name__}: {error}"
    notice(f"decoding does without its {variants[1]} kernels, which failed their trial on this GPU: {fault}")
    return None
