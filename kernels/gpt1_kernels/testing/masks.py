"""The dropout masks that the kernels draw, found by running them on inputs whose outputs show what was kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt1_kernels.block.sites import sites_of
from gpt1_kernels.common.dropout import KEEP_ALL, Dropout, draw_seed, keep_threshold
from gpt1_kernels.testing.cases import LAYERS, Sizes, fused_op


def reseeded(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Every call draws the same random numbers, and leaves the device's generator as it was."""

    def call(*args: Any, **kwargs: Any) -> Any:
        generator = torch.default_generator
        if device.type == "cuda":
            current = torch.cuda.current_device()  # also fills default_generators
            generator = torch.cuda.default_generators[current if device.index is None else device.index]
        state = generator.get_state()
        try:
            generator.manual_seed(0)
            return function(*args, **kwargs)
        finally:
            generator.set_state(state)

    return call


def dropout_mask(op: str, sizes: Sizes, device: torch.device, dtype: torch.dtype, p: float) -> Any:
    """What the reference must be given to equal the `reseeded` op."""
    batch, length, width, heads, _ = sizes
    keep = keep_threshold(p)
    function = reseeded(partial(fused_op(op, sizes), dropout_p=p), device)

    def factors(kept: Tensor, drawn: int | None = None) -> Tensor:
        """The reference follows any mask, so the rate is checked here, to six standard deviations."""
        drawn = drawn or kept.numel()
        rate = 1 - int(kept.count_nonzero()) / drawn
        if abs(rate - p) > 6 * (p * (1 - p) / drawn) ** 0.5:
            raise ArithmeticError(f"dropout drops {rate:.2%} of its values, and should drop {p:.2%}")
        return kept * (KEEP_ALL / keep)

    def of_attention(attend: Callable[[Tensor], Tensor], causal: bool = True) -> Tensor:
        """With equal scores and one-hot values, the output is the weights of one head size of keys."""
        size, kept = width // heads, []
        qkv = torch.zeros(batch, length, 3, heads, size, device=device, dtype=dtype)
        for keys in torch.eye(length, device=device).split(size, dim=1):
            qkv[:, :, 2] = F.pad(keys, (0, size - keys.shape[1]))[:, None]
            kept.append(attend(qkv) > 0)
        visible = length * (length + 1) // 2 if causal else length**2
        return factors(torch.cat(kept, -1)[..., :length].transpose(1, 2), batch * heads * visible)

    def of_norm(norm: Callable[..., Tensor]) -> Tensor:
        """In a row of ones after dropout, the dropped values are those below the mean."""
        zeros = torch.zeros(batch, length, width, device=device)
        return factors(norm((zeros + 1).to(dtype), zeros, zeros[0, 0] + 1, zeros[0, 0]) > -0.01)

    if op == "attention":
        return of_attention(lambda qkv: function(*qkv.unbind(2)), causal=False)
    if op == "causal_attention":
        return of_attention(function)
    if op == "residual_layer_norm":
        return of_norm(function)
    if op == "embedding":
        ids, ones = torch.zeros(batch, length, device=device).long(), torch.ones(length, width, device=device)
        return factors(function(ids, ones, ones) > 0)

    from gpt1_kernels.ops.attention.forward import forward as attention
    from gpt1_kernels.ops.layer_norm.kernel import forward as layer_norm

    def attend(dropout: Dropout, qkv: Tensor) -> Tensor:
        return attention(qkv=qkv, spans=None, dropout=dropout, sm_scale=(width // heads) ** -0.5).out

    def norm(dropout: Dropout, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return layer_norm(
            x=x, x_bias=bias, residual=residual, weight=weight, bias=bias, dropout=dropout, eps=1e-5, out_dtype=dtype
        ).out

    seed, masks = reseeded(draw_seed, device)(device, keep), {}
    for layer in range(LAYERS):
        sites = sites_of(layer)
        masks[layer, "attention_weights"] = of_attention(partial(attend, Dropout(seed, sites.attention_weights, keep)))
        for site in ("attention_branch", "mlp_branch"):
            masks[layer, site] = of_norm(partial(norm, Dropout(seed, getattr(sites, site), keep)))
    return masks
