"""The seam that all of a block's matmuls go through. They are cuBLAS's, but for GELU's epilogue."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpt1_kernels.block import lora
from gpt1_kernels.common.matmul import mm_into
from gpt1_kernels.ops.gelu import epilogue


class Grads(NamedTuple):
    """The bias's gradient is not here: the kernel that made the output's gradient has summed it."""

    weight: Tensor | None
    adapter: lora.Grads | None


class Linear(NamedTuple):
    """y = x @ weight, on [rows, in]. The kernel that follows adds the bias, unless `forward` is asked to."""

    weight: Tensor  # [in, out], in the compute dtype
    bias: Tensor
    grad_dtype: torch.dtype | None  # of the weight's gradient; None if the weight is frozen
    adapter: lora.Adapter | None = None

    def forward(self, x: Tensor, *, add_bias: bool = False) -> tuple[Tensor, lora.Saved | None]:
        out = torch.addmm(self.bias, x, self.weight) if add_bias else torch.mm(x, self.weight)
        return out, None if self.adapter is None else self.adapter.forward(x, add_to=out)

    def input_grad(self, grad: Tensor, *, add_to: Tensor | None = None) -> Tensor:
        """With `add_to`, the residual's gradient is the matmul's accumulator, and is never added on its own."""
        return torch.mm(grad, self.weight.t()) if add_to is None else add_to.addmm_(grad, self.weight.t())

    def weight_grad(self, grad: Tensor, x: Tensor | None) -> Tensor | None:
        """It leaves the matmul in the parameter's own dtype, so it needs no cast."""
        if self.grad_dtype is None or x is None:
            return None
        return mm_into(x.new_empty(self.weight.shape, dtype=self.grad_dtype), x.t(), grad)

    def backward(
        self,
        grad: Tensor,
        *,
        x: Tensor | None,
        saved: lora.Saved | None,
        add_to: Tensor | None = None,
        needs_input: bool = True,
    ) -> tuple[Tensor | None, Grads]:
        """The input's gradient and the parameters', with the adapter's part in each."""
        grad_weight, grad_adapter = self.weight_grad(grad, x), None
        grad_x = self.input_grad(grad, add_to=add_to) if needs_input else None
        if self.adapter is not None and saved is not None:
            grad_adapter = self.adapter.backward(grad, x, saved, add_to=grad_x)
        return grad_x, Grads(grad_weight, grad_adapter)

    def if_needed(self, x: Tensor) -> Tensor | None:
        """This input, if `backward` will read it. A frozen weight lets it go."""
        reads_it = self.grad_dtype is not None or (self.adapter is not None and self.adapter.dropout.seed is None)
        return x if reads_it else None

    def forward_into_gelu(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """gelu(x @ weight + bias) and GELU's slope, from one Triton matmul."""
        return epilogue.forward(x, self.weight, self.bias)

    def input_grad_through_gelu(self, grad: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """`input_grad` times the slope of the GELU that fed this layer, and partial sums of that over rows."""
        return epilogue.backward(grad, self.weight, slope)
