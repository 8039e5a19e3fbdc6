"""The corrected bf16, against PyTorch's; and the memory checks, against a planted bug of each kind."""

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.support import interpreted

pytestmark = interpreted


@triton.jit
def convert(source, target, SIZE: tl.constexpr):
    tl.store(target + tl.arange(0, SIZE), tl.load(source + tl.arange(0, SIZE)).to(target.dtype.element_ty))


@triton.jit
def combine(a, b, out, DOT: tl.constexpr):
    offset = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    left, right = tl.load(a + offset), tl.load(b + offset)
    tl.store(out + offset, tl.dot(left, right) if DOT else left + right)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("other", [torch.float32, torch.float16])
def test_casts_round_as_pytorch_does(other):
    every_bf16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    ties = (every_bf16.float().view(torch.int32) + 0x8000).view(torch.float32)
    for source in (every_bf16, ties.to(other), torch.randn(2**16).to(other)):
        target = torch.zeros(2**16, dtype=other if source is every_bf16 else torch.bfloat16)
        convert[(1,)](source, target, 2**16)
        torch.testing.assert_close(target, source.to(target.dtype), rtol=0, atol=0, equal_nan=True)


def test_dot_multiplies_values_and_other_arithmetic_is_refused():
    (a, b), out = torch.randn(2, 16, 16).bfloat16(), torch.zeros(16, 16)
    combine[(1,)](a, b, out, True)
    torch.testing.assert_close(out, a.float() @ b.float())
    with pytest.raises(triton.TritonError, match="no bf16 arithmetic"):
        combine[(1,)](a, b, out, False)


@triton.jit
def planted(data, BUG: tl.constexpr):
    lane = tl.arange(0, 4)
    mine = data + 4 * tl.program_id(0) + lane
    if BUG == "past the end":
        tl.store(mine, tl.load(mine + 5))
    if BUG == "before the start":
        tl.store(mine - 1, 1.0)
    if BUG == "two writers":
        tl.store(data + lane, 1.0)
    if BUG == "read after a write":
        tl.store(mine, tl.load(data + lane))
    if BUG == "write after a read":
        tl.store(mine, tl.load(data + 4 + lane))
    if BUG == "no other":
        tl.store(mine, tl.load(mine, lane < 3))
    if BUG == "unwritten":
        tl.store(mine, 1.0, lane < 3)


@pytest.mark.parametrize(
    ("bug", "words"),
    [
        ("past the end", "outside every argument"),
        ("before the start", "outside every argument"),
        ("two writers", "two programs write"),
        ("read after a write", "reads what another writes"),
        ("write after a read", "reads what another writes"),
    ],
)
def test_a_planted_bug_is_caught(bug, words):
    with pytest.raises(triton.TritonError, match=words):
        planted[(2,)](torch.zeros(8), bug)


@pytest.mark.parametrize(("bug", "make"), [("no other", torch.zeros), ("unwritten", torch.empty)])
def test_undefined_values_are_nan(bug, make):
    data = make(8)
    planted[(2,)](data, bug)
    assert data.isnan().tolist() == [False, False, False, True] * 2
