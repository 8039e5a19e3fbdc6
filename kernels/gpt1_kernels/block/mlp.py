"""The MLP sublayer: proj(gelu(fc(x))), on [B T, D]. The norm that follows adds `proj`'s bias."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.block import linear, lora
from gpt1_kernels.ops.gelu import kernel as gelu


class MLP(NamedTuple):
    fc: linear.Linear
    proj: linear.Linear
    exact_gelu: bool
    recompute_gelu: bool = False

    def remakes_activation(self) -> bool:
        """Whether GELU's backward kernel writes it again for `proj`'s weight. An adapter needs it before that runs."""
        return self.recompute_gelu and self.proj.reads_input() and self.proj.adapter is None


class Saved(NamedTuple):
    """GELU as a kernel of its own keeps `pre_activation`. As a matmul's epilogue it keeps `slope`."""

    activation: Tensor | None
    pre_activation: Tensor | None
    slope: Tensor | None
    fc_lora: lora.Saved | None
    proj_lora: lora.Saved | None


class MLPGrads(NamedTuple):
    x: Tensor
    fc: linear.LinearGrads
    proj: linear.LinearGrads
    fc_bias_partial: Tensor | None


def forward(layer: MLP, x: Tensor, *, use_epilogue: bool) -> tuple[Tensor, Saved]:
    pre_activation = slope = fc_lora = None
    if use_epilogue:
        activation, slope = layer.fc.forward_into_gelu(x)
    else:
        pre_activation, fc_lora = layer.fc.forward(x)
        activation = gelu.forward(x=pre_activation, bias=layer.fc.bias, exact=layer.exact_gelu)
    branch, proj_lora = layer.proj.forward(activation)
    is_kept = layer.proj.reads_input() and not layer.remakes_activation()
    return branch, Saved(activation if is_kept else None, pre_activation, slope, fc_lora, proj_lora)


def backward(
    layer: MLP, grad: Tensor, *, x: Tensor | None, saved: Saved, add_to: Tensor | None, sum_bias: bool
) -> MLPGrads:
    bias_partial: Tensor | None
    if saved.slope is not None:
        proj = linear.LinearGrads(layer.proj.weight_grad(grad, saved.activation), None)
        grad_pre_activation, bias_partial = layer.proj.input_grad_through_gelu(grad, saved.slope)
    else:
        grad_activation, proj = layer.proj.backward(grad, x=saved.activation, saved=saved.proj_lora)
        assert grad_activation is not None and saved.pre_activation is not None
        activation = torch.empty_like(grad_activation) if layer.remakes_activation() else None
        grad_pre_activation, bias_partial = gelu.backward(
            grad=grad_activation,
            x=saved.pre_activation,
            bias=layer.fc.bias,
            exact=layer.exact_gelu,
            sum_bias=sum_bias,
            out=activation,
        )
        if activation is not None:
            proj = linear.LinearGrads(layer.proj.weight_grad(grad, activation), None)
        del grad_activation, activation
    grad_x, fc = layer.fc.backward(grad_pre_activation, x=x, saved=saved.fc_lora, add_to=add_to)
    assert grad_x is not None
    return MLPGrads(grad_x, fc, proj, bias_partial)
