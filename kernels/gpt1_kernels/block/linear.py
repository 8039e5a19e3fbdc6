"""The seam that all of a block's matmuls go through. They are cuBLAS's, but for GELU's epilogue."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.block import lora
from gpt1_kernels.common.matmul import mm_into
from gpt1_kernels.ops.gelu import epilogue


class LinearGrads(NamedTuple):
    """The bias's gradient is not here: the kernel that made the output's gradient has summed it."""

    weight: Tensor | None
    adapter: lora.AdapterGrads | None


class Linear(NamedTuple):
    """A linear layer on [rows, in]. The kernel that follows adds the bias, unless `forward` is asked to."""

    weight: Tensor  # in the compute dtype, and laid out as its parameter is
    bias: Tensor | None
    grad_dtype: torch.dtype | None  # of the weight's gradient; None if the weight is frozen
    adapter: lora.Adapter | None = None
    transposed: bool = False  # the weight is [out, in], not [in, out]

    def features(self) -> tuple[int, int]:
        """In and out."""
        rows, columns = self.weight.shape
        return (columns, rows) if self.transposed else (rows, columns)

    def forward(self, x: Tensor, *, add_bias: bool = False) -> tuple[Tensor, lora.Saved | None]:
        matrix = self.weight.t() if self.transposed else self.weight
        out = torch.addmm(self.bias, x, matrix) if add_bias and self.bias is not None else torch.mm(x, matrix)
        return out, lora.forward(self.adapter, x, add_to=out)

    def input_grad(self, grad: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        """With `add_to`, the residual's gradient is the matmul's accumulator, and is never added on its own."""
        matrix = self.weight if self.transposed else self.weight.t()
        return torch.mm(grad, matrix) if add_to is None else add_to.addmm_(grad, matrix)

    def weight_grad(self, grad: Tensor, x: Tensor | None) -> Tensor | None:
        """It leaves the matmul in the parameter's own dtype and layout, so it needs no copy."""
        if self.grad_dtype is None or x is None:
            return None
        out = x.new_empty(self.weight.shape, dtype=self.grad_dtype)
        return mm_into(out, grad.t(), x) if self.transposed else mm_into(out, x.t(), grad)

    def backward(
        self,
        grad: Tensor,
        *,
        x: Tensor | None,
        saved: lora.Saved | None,
        add_to: Tensor | None = None,
        needs_input: bool = True,
    ) -> tuple[Tensor | None, LinearGrads]:
        """The input's gradient and the parameters', with the adapter's part in each."""
        grad_weight = self.weight_grad(grad, x)
        grad_x = self.input_grad(grad, add_to=add_to) if needs_input else None
        return grad_x, LinearGrads(grad_weight, lora.backward(self.adapter, grad, x, saved, add_to=grad_x))

    def reads_input(self) -> bool:
        """Whether `backward` needs it. A frozen weight lets it go."""
        return self.grad_dtype is not None or lora.reads_input(self.adapter)

    def forward_into_gelu(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """gelu(x @ weight + bias) and GELU's slope, from one Triton matmul."""
        assert self.bias is not None
        return epilogue.forward(x, self.weight, self.bias)

    def input_grad_through_gelu(self, grad: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """`input_grad` times the slope of the GELU that fed this layer, and partial sums of that over rows."""
        return epilogue.backward(grad, self.weight, slope)
