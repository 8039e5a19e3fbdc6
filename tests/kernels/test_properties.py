"""Each op against its reference over random shapes, strides and dtypes."""

import pytest
import torch

from tests.kernels.support import DTYPES, assert_accurate, each_op, ids_below, inputs_for, normal

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


def restrided(x, random):
    """The same values, with the axes stored in a random order and a gap after each innermost run."""
    order = random.sample(range(x.ndim), x.ndim)
    padded = torch.nn.functional.pad(x.permute(order), (0, random.randint(0, 3))).contiguous()
    return padded[..., : x.shape[order[-1]]].permute([order.index(axis) for axis in range(x.ndim)])


@each_op
@hypothesis.settings(max_examples=8, derandomize=True, database=None, deadline=None, phases=[hypothesis.Phase.generate])
@hypothesis.given(
    batch=st.integers(1, 2),
    length=st.integers(2, 70),
    width=st.integers(4, 80),
    vocab=st.integers(2, 300),
    dtype=st.sampled_from(DTYPES),
    random=st.randoms(use_true_random=True),
)
def test_shapes_and_strides(op, batch, length, width, vocab, dtype, random):
    torch.manual_seed(random.getrandbits(32))
    inputs = inputs_for(op, batch, length, 2 * width, vocab)
    if "attention" in op and random.random() < 0.5:
        inputs["key_mask"] = normal(batch, length) < 1
        inputs["document_ids"] = (ids_below(20, batch, length) == 0).cumsum(1)
    inputs = {name: restrided(x.to(dtype) if x.is_floating_point() else x, random) for name, x in inputs.items()}
    assert_accurate(op, inputs, dtype)
