"""The attention sublayer: proj(attention(qkv(x))), on [B T, D]. The norm that follows adds `proj`'s bias."""

from typing import NamedTuple

from torch import Tensor

from gpt1_kernels.block import linear, lora
from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.ops.attention.backward import backward as attention_backward
from gpt1_kernels.ops.attention.forward import Output
from gpt1_kernels.ops.attention.forward import forward as attention_forward


class Attention(NamedTuple):
    qkv: linear.Linear  # always packed. If the three came apart, its adapter is Q's
    k_adapter: lora.Adapter | None
    v_adapter: lora.Adapter | None
    proj: linear.Linear
    dropout: Dropout  # on the attention weights
    spans: Tensor | None
    batch: int
    n_head: int
    causal: bool
    max_document_length: int  # 0 if only the row's length bounds it

    def reads_input(self) -> bool:
        """Whether `backward` needs it."""
        return self.qkv.reads_input() or lora.reads_input(self.k_adapter) or lora.reads_input(self.v_adapter)


class Saved(NamedTuple):
    qkv: Tensor
    attended: Output
    qkv_lora: lora.Saved | None
    k_lora: lora.Saved | None
    v_lora: lora.Saved | None
    proj_lora: lora.Saved | None


class AttentionSublayerGrads(NamedTuple):
    x: Tensor | None
    qkv: linear.LinearGrads
    k_adapter: lora.AdapterGrads | None
    v_adapter: lora.AdapterGrads | None
    proj: linear.LinearGrads
    qkv_bias_partial: Tensor | None


def forward(layer: Attention, x: Tensor) -> tuple[Tensor, Saved]:
    rows, width = x.shape
    head_dim = width // layer.n_head
    qkv, qkv_lora = layer.qkv.forward(x, add_bias=True)
    k_lora, v_lora = lora.forward(layer.k_adapter, x, add_to=qkv), lora.forward(layer.v_adapter, x, add_to=qkv)
    qkv = qkv.view(layer.batch, -1, 3, layer.n_head, head_dim)
    attended = attention_forward(
        qkv=qkv,
        spans=layer.spans,
        dropout=layer.dropout,
        sm_scale=head_dim**-0.5,
        causal=layer.causal,
        max_document_length=layer.max_document_length,
    )
    branch, proj_lora = layer.proj.forward(attended.out.view(rows, width))
    return branch, Saved(qkv, attended, qkv_lora, k_lora, v_lora, proj_lora)


def backward(
    layer: Attention,
    grad: Tensor,
    *,
    x: Tensor | None,
    saved: Saved,
    add_to: Tensor | None,
    needs_input: bool,
    sum_bias: bool,
) -> AttentionSublayerGrads:
    rows, width = grad.shape
    grad_out, proj = layer.proj.backward(grad, x=saved.attended.out.view(rows, width), saved=saved.proj_lora)
    assert grad_out is not None
    grad_qkv, bias_partial = attention_backward(
        grad=grad_out,
        qkv=saved.qkv,
        output=saved.attended,
        spans=layer.spans,
        keep_threshold=layer.dropout.keep_threshold,
        sm_scale=(width // layer.n_head) ** -0.5,
        sum_bias=sum_bias,
        causal=layer.causal,
        max_document_length=layer.max_document_length,
    )
    del grad_out
    grad_qkv = grad_qkv.view(rows, 3 * width)
    grad_x, qkv = layer.qkv.backward(grad_qkv, x=x, saved=saved.qkv_lora, add_to=add_to, needs_input=needs_input)
    k_adapter = lora.backward(layer.k_adapter, grad_qkv, x, saved.k_lora, add_to=grad_x)
    v_adapter = lora.backward(layer.v_adapter, grad_qkv, x, saved.v_lora, add_to=grad_x)
    return AttentionSublayerGrads(grad_x, qkv, k_adapter, v_adapter, proj, bias_partial)
