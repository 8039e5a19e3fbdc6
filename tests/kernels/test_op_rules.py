"""What holds for every op, because it holds for PyTorch's own."""

from unittest import mock

import pytest
import torch

import gpt1_kernels
from gpt1_kernels import reference
from tests.kernels.support import DEVICE, as_leaves, assert_accurate, each_op, inputs_for, normal


def run(op, inputs, upstream=None):
    """The output and the gradients, by name."""
    leaves = {name: x for name, x in inputs.items() if x.requires_grad}
    out = getattr(gpt1_kernels, op)(**inputs)
    grads = torch.autograd.grad(out.sum() if upstream is None else out, list(leaves.values()), upstream)
    return dict(zip(leaves, grads, strict=True)) | {"out": out}


def every_other(x):
    return x.repeat_interleave(2, -1)[..., ::2]


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def misaligned(x):
    return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)


@each_op
@pytest.mark.parametrize("layout", [every_other, transposed, misaligned])
def test_any_strides(op, layout):
    inputs = inputs_for(op)
    expected = run(op, as_leaves(inputs))  # by a sum, whose gradient has stride 0
    upstream = torch.ones_like(expected["out"])
    actual = run(
        op, as_leaves({name: layout(x) for name, x in inputs.items()}), layout(upstream) if upstream.ndim else None
    )
    torch.testing.assert_close(actual, expected)


@each_op
@pytest.mark.parametrize(("batch", "length"), [(3, 0), (0, 4)])
def test_empty_inputs(op, batch, length, backend):
    inputs = as_leaves(inputs_for(op, batch, length, 768))
    results = run(op, inputs)
    assert results["out"].shape == getattr(reference, op)(**inputs).shape
    assert not any(result.any() for result in results.values())


@each_op
def test_any_one_input_may_be_the_only_one_trained(op):
    inputs = inputs_for(op, 1, 5)
    expected = run(op, as_leaves(inputs))
    for name in expected.keys() - {"out"}:
        torch.testing.assert_close(run(op, inputs | as_leaves({name: inputs[name]}))[name], expected[name])


@each_op
def test_nothing_is_overwritten_and_backward_repeats(op):
    inputs = as_leaves(inputs_for(op, 1, 5))
    out = getattr(gpt1_kernels, op)(**inputs)
    upstream = normal(*out.shape)
    watched = [*inputs.values(), out, upstream]
    before = [tensor.clone() for tensor in watched]
    leaves = [x for x in inputs.values() if x.requires_grad]
    first = [grad.clone() for grad in torch.autograd.grad(out, leaves, upstream, retain_graph=True)]
    torch.testing.assert_close(torch.autograd.grad(out, leaves, upstream), first, rtol=0, atol=0)
    torch.testing.assert_close(watched, before, rtol=0, atol=0)


def test_a_gradient_shared_by_two_inputs_accumulates_separately():
    inputs = as_leaves(inputs_for("residual_layer_norm"))
    upstream = normal(2, 9, 32)
    once = run("residual_layer_norm", inputs, upstream)
    for _ in range(2):
        gpt1_kernels.residual_layer_norm(**inputs).backward(upstream)
    torch.testing.assert_close([inputs["x"].grad, inputs["residual"].grad], [2 * once["x"], 2 * once["residual"]])


@each_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_fp32_inputs_under_autocast(op, dtype):
    assert_accurate(op, inputs_for(op), dtype, autocast=True)


@each_op
def test_a_gradient_with_a_graph_is_refused(op):
    """A plain sum's own gradient has no graph, which is where `once_differentiable` says nothing."""
    inputs = as_leaves(inputs_for(op, 1, 2))
    leaf = next(x for x in inputs.values() if x.requires_grad)
    with pytest.raises(RuntimeError, match=r"no second derivative.*fused=False"):
        torch.autograd.grad(getattr(gpt1_kernels, op)(**inputs).sum(), leaf, create_graph=True)


@pytest.fixture
def last_program_only(monkeypatch):
    """The interpreter runs just the last program of each launch, so the rest of a huge tensor is never touched."""
    if torch.cuda.is_available():
        if torch.cuda.mem_get_info()[0] < 30e9:
            pytest.skip("needs 30 GB of GPU memory")
        yield
        return
    from triton.runtime import interpreter

    from gpt1_kernels.runtime import devices, launch

    def one_program(self, named, config, whole=launch.Kernel._grid):
        builder.grid_dim = whole(self, named, config)
        builder.grid_idx = tuple(size - 1 for size in builder.grid_dim)
        return 1, 1, 1

    builder = interpreter.interpreter_builder
    monkeypatch.setattr(launch.Kernel, "_grid", one_program)
    monkeypatch.setattr(interpreter.GridExecutor, "_restore_args_dev", lambda *_: None)
    monkeypatch.setattr(devices, "INTERPRETER", devices.Hardware("hopper", 2**30, "interpreter"))
    devices.hardware.cache_clear()
    with mock.patch.multiple(type(builder), set_grid_dim=mock.DEFAULT, set_grid_idx=mock.DEFAULT):
        yield
    devices.hardware.cache_clear()


@pytest.mark.unchecked
@pytest.mark.large
@pytest.mark.parametrize("op", ["causal_attention", "bias_gelu", "residual_layer_norm"])
def test_offsets_past_2_to_the_31(op, last_program_only):
    shape = (700_000, 16, 3, 1, 64) if op == "causal_attention" else (2**22 + 64, 512)
    vector = normal(512).bfloat16()
    call = {
        "causal_attention": gpt1_kernels.causal_attention,
        "bias_gelu": lambda x: gpt1_kernels.bias_gelu(x, vector),
        "residual_layer_norm": lambda x: gpt1_kernels.residual_layer_norm(x, x.detach(), vector, vector),
    }[op]
    x = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE)
    assert x[:-1].numel() > 2**31
    x[-1] = normal(*shape[1:])
    results, last_upstream = [], None
    for rows in (x[-1:].clone(), x):
        out = call(rows.requires_grad_())
        upstream = torch.empty_like(out)
        upstream[-1] = last_upstream = normal(*out.shape[1:]) if last_upstream is None else last_upstream
        results.append([out[-1], torch.autograd.grad(out, rows, upstream)[0][-1]])
    assert all(result.any() for result in results[0])
    torch.testing.assert_close(results[1], results[0])
