import pytest
import torch

from gpt1_kernels import linear_cross_entropy, reference
from gpt1_kernels.ops.cross_entropy import chunks
from tests.kernels.support import DEVICE, as_leaves, assert_accurate, each_dtype, inputs_for, interpreted, normal

OP = "linear_cross_entropy"


def gradients(inputs, finish=lambda loss: loss, op=linear_cross_entropy):
    leaves = as_leaves(inputs)
    return torch.autograd.grad(finish(op(**leaves)), [leaves["hidden"], leaves["weight"]])


def relative_error(value, true):
    return float((value.double() - true).norm() / true.norm())


@each_dtype
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_reductions_over_chunks(backend, reduction, smoothing, dtype, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 4)
    inputs = inputs_for(OP, 1, 10)
    inputs["labels"][::3] = -100
    assert_accurate(OP, inputs, dtype, reduction=reduction, label_smoothing=smoothing)


@each_dtype
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_row_weights_far_from_one(backend, reduction, dtype):
    weights = 50 * torch.rand(10, device=DEVICE)
    assert_accurate(OP, inputs_for(OP, 1, 10), dtype, reduction=reduction, row_weights=weights)


@pytest.mark.parametrize("vocab", [1, 64, 1000, 40_478, 50_257])  # the last is more than the registers hold
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_vocabularies(vocab, dtype):
    inputs = inputs_for(OP, 1, 4, 16, vocab)
    inputs["labels"][:2] = torch.tensor([0, vocab - 1])
    inputs["weight"][-1] = inputs["hidden"][1] + inputs["hidden"][2]  # a maximum in the last piece
    assert_accurate(OP, inputs, dtype, reduction="none", label_smoothing=0.1 * (vocab > 1))


def test_ignoring_a_real_id(backend):
    inputs = inputs_for(OP, vocab=5)
    assert_accurate(OP, inputs | {"labels": inputs["labels"].int()}, ignore_index=2)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_label_ignored(backend, reduction):
    leaves = as_leaves(inputs_for(OP, 1, 3))
    leaves["labels"].fill_(-100)
    loss = linear_cross_entropy(**leaves, reduction=reduction)
    loss.sum().backward()
    assert not loss.any() and not leaves["hidden"].grad.any() and not leaves["weight"].grad.any()


def test_gradients_scale_exactly(backend):
    inputs = inputs_for(OP, 1, 5)
    halved, doubled = gradients(inputs, lambda loss: 0.5 * loss), gradients(inputs, lambda loss: loss.mul_(2))
    for plain, half, double in zip(gradients(inputs), halved, doubled, strict=True):
        assert torch.equal(plain, 2 * half) and torch.equal(2 * plain, double)


@pytest.mark.unchecked
def test_fp16_with_a_loss_scale_does_not_underflow():
    """Most rows of the head are no token's label, so their gradient is made of the smallest probabilities alone."""
    inputs = inputs_for(OP, 1, 2048, 16, 4000)
    inputs["labels"] %= 100
    true = gradients(inputs, op=reference.linear_cross_entropy)[1]
    with torch.autocast(DEVICE.type, torch.float16):
        scaled = gradients(inputs, lambda loss: 65_536 * loss)[1]
    assert relative_error(scaled[100:] / 65_536, true[100:]) < 2 * torch.finfo(torch.float16).eps


@pytest.mark.unchecked
def test_the_bf16_weight_gradient_gains_no_error_from_chunks(monkeypatch):
    inputs = inputs_for(OP, 1, 512, 16, 8)
    true = gradients(inputs, op=reference.linear_cross_entropy)[1]
    errors = []
    for rows in (512, 1):
        monkeypatch.setattr(chunks, "CHUNK_ROWS", rows)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            errors.append(relative_error(gradients(inputs)[1], true))
    assert errors[1] <= 1.05 * errors[0]


def test_no_gradient_is_made_where_none_is_wanted(monkeypatch):
    monkeypatch.setattr(chunks, "mm_into", None)
    inputs = as_leaves(inputs_for(OP, 1, 3))
    with torch.no_grad():
        torch.testing.assert_close(linear_cross_entropy(**inputs), reference.linear_cross_entropy(**inputs))


@each_dtype
def test_a_batch_of_upstream_gradients(backend, dtype):
    inputs = inputs_for("linear_cross_entropy")
    leaves = [inputs[name].to(dtype).requires_grad_() for name in ("hidden", "weight")]
    loss, scales = linear_cross_entropy(*leaves, inputs["labels"]), torch.tensor([1.0, -2.0], device=DEVICE)
    batched = torch.autograd.grad(loss, leaves, scales, retain_graph=True, is_grads_batched=True)
    for i, scale in enumerate(scales):
        one = torch.autograd.grad(loss, leaves, scale, retain_graph=True)
        torch.testing.assert_close([grad[i] for grad in batched], list(one))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("max_labels", [None, 4, 6])
def test_leading_axes_and_a_bound_on_the_labels(backend, reduction, max_labels):
    inputs = inputs_for("linear_cross_entropy", 2, 6)
    inputs |= {"hidden": inputs["hidden"].view(2, 6, -1), "labels": inputs["labels"].view(2, 6)}
    inputs["labels"][:, [0, 1, 3, 5]] = -100
    weights = torch.rand(2, 6, device=DEVICE)
    assert_accurate("linear_cross_entropy", inputs, reduction=reduction, max_labels=max_labels, row_weights=weights)


@interpreted
def test_more_labels_than_were_promised_is_an_error():
    with pytest.raises(ValueError, match="with max_labels=3, all but that many must be ignored"):
        linear_cross_entropy(**inputs_for("linear_cross_entropy"), max_labels=3)


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.bfloat16, False), (torch.float16, True)], ids=str
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_bias_over_chunks(backend, reduction, dtype, autocast, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 4)
    inputs = inputs_for(OP, 1, 10) | {"bias": normal(50)}
    inputs["labels"][::3] = -100
    assert_accurate(OP, inputs, dtype, autocast=autocast, reduction=reduction, label_smoothing=0.1)


def test_the_bias_may_be_all_that_is_trained(backend):
    inputs, bias = inputs_for(OP, 1, 3), normal(50).requires_grad_()
    ops = linear_cross_entropy, reference.linear_cross_entropy
    torch.testing.assert_close(*[torch.autograd.grad(op(**inputs, bias=bias), bias) for op in ops])


@pytest.mark.unchecked
def test_a_bias_may_rule_out_every_column_that_the_registers_hold(backend):
    inputs = inputs_for(OP, 1, 3, 16, 50_257)
    inputs["bias"] = normal(50_257).index_fill(0, torch.arange(41_000, device=DEVICE), -torch.inf)
    inputs["labels"][:] = torch.tensor([41_000, 45_000, 50_256])
    assert_accurate(OP, inputs, reduction="none")
