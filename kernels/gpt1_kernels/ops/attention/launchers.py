"""Attention on its own, as the custom ops that `torch.compile` sees."""

from typing import Any, NamedTuple

from torch import Tensor

from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.ops.attention.backward import backward
from gpt1_kernels.ops.attention.forward import Output, forward
from gpt1_kernels.runtime.records import launcher


class Problem(NamedTuple):
    """What both passes are given."""

    qkv: Tensor  # all three, packed; or with `k` and `v`, the queries
    k: Tensor | None
    v: Tensor | None
    spans: Tensor | None
    sm_scale: float
    causal: bool
    max_document_length: int

    def arguments(self) -> dict[str, Any]:
        """For `forward` and `backward`, with a copy of any input that the kernels cannot read in place."""
        arguments = self._asdict()
        apart = self.qkv, arguments.pop("k"), arguments.pop("v")
        if self.k is None:
            return arguments | {"qkv": self.qkv.contiguous()}
        return arguments | {"qkv": tuple(x if x.stride(3) == 1 else x.contiguous() for x in apart)}


@launcher
def attention_forward(*, problem: Problem, dropout: Dropout) -> Output:
    return forward(dropout=dropout, **problem.arguments())


@launcher
def attention_backward(*, grad: Tensor, problem: Problem, output: Output, keep_threshold: int) -> Tensor:
    arguments = problem.arguments()
    return backward(
        grad=grad.contiguous(), output=output, keep_threshold=keep_threshold, sum_bias=False, **arguments
    ).qkv
