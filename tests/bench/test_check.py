"""`gpt1 check`, and its quick form, on right kernels and on planted wrong ones."""

import sys

import pytest
import torch

import gpt1_kernels
from gpt1.cli import main
from gpt1_kernels.testing import Result, advice, check, check_ops, quick_check

OPS = ["causal_attention", "attention", "bias_gelu", "residual_layer_norm", "linear_cross_entropy", "embedding"]


@pytest.fixture(autouse=True)
def _small_on_a_gpu_too(request, monkeypatch):
    if not request.node.get_closest_marker("large"):
        monkeypatch.setattr(check, "_ON_A_GPU", check._SMALL)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `gpt1 check` through the real entry point. Gives what it exits with, its table and all its output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpt1", "check", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        out = capsys.readouterr().out
        rows = [line.split() for line in out.partition("\n\n")[0].splitlines()[2:]]
        return stop.value.code, {op: cells for op, *cells in rows}, out

    return run


@pytest.fixture
def only(kernels, monkeypatch):
    """Leave these kernels on and the rest to PyTorch, which is quicker than interpreting them all."""

    def keep(*names):
        others = [
            name for name in ("attention", "bias_gelu", "layer_norm", "cross_entropy", "embedding") if name not in names
        ]
        monkeypatch.setenv("GPT1_DISABLE", ",".join(others))
        return others

    return keep


def test_every_kernel_passes_in_bf16_and_the_random_state_is_kept(kernels, command, device):
    before = torch.rand(1, device=device)
    torch.manual_seed(0)
    status, rows, out = command("--precision", "bf16")
    assert status == 0
    is_t4 = gpt1_kernels.backend_name(device) == "triton+sdpa"
    assert list(rows) == [*OPS] + ["transformer_blocks"] * (not is_t4)
    for op, (backend, result, error, limit, *times) in rows.items():
        assert (backend, result) == ("torch" if is_t4 and "attention" in op else "triton", "ok")
        assert 0 < float(error) <= float(limit) < 0.1
        assert (times == ["-", "-"]) == (device.type == "cpu") == ("never timed" in out)
    assert torch.rand(1, device=device) == before


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", pytest.param("auto", marks=pytest.mark.large)])
def test_on_a_gpu_it_says_what_runs_attention(command, monkeypatch, device, precision):
    monkeypatch.setenv("GPT1_BACKEND", "auto")
    status, rows, out = command("--precision", precision, "--no-speed")
    is_fused = precision == "auto" and gpt1_kernels.autocast_dtype(device) == torch.bfloat16
    assert status == 0 and out.partition("\n")[0].endswith(": triton" if is_fused else ": triton+sdpa")
    assert (rows["attention"][0] == "triton") == ("transformer_blocks" in rows) == is_fused
    assert rows["residual_layer_norm"][0] == "triton" and "attention runs on PyTorch's SDPA" in out


def test_without_kernels_it_says_so_and_times_pytorch(command):
    status, rows, out = command()
    assert (status, list(rows)) == (0, OPS)
    assert all(row[:2] == ["torch", "ok"] and row[-1].endswith("×") for row in rows.values())
    assert "No Triton kernel ran" in out


def test_a_wrong_kernel_fails_the_command_and_its_advice_works(only, command, monkeypatch):
    others = only("bias_gelu")
    from gpt1_kernels.ops.gelu import kernel

    right = kernel.bias_gelu_forward
    monkeypatch.setattr(kernel, "bias_gelu_forward", lambda bias, **rest: right(bias=bias.roll(1), **rest))
    status, rows, out = command("--no-speed")
    setting = ",".join([*others, "bias_gelu"])
    assert status.startswith("error: bias_gelu failed against the reference")  # sys.exit prints it, with status 1
    assert status.endswith(f"set GPT1_DISABLE={setting}")
    assert [op for op, row in rows.items() if row[1] != "ok"] == ["bias_gelu"]
    assert "bias_gelu: output is off by" in out

    monkeypatch.setenv("GPT1_DISABLE", setting)
    assert command("--no-speed")[0] == 0


def steeper_gradient(out):
    return out.detach() + 1.001 * (out - out.detach())


def one_nan(out):
    return out.flatten().index_fill(0, out.new_tensor([5]).long(), torch.nan).view_as(out)


def does_not_compile(out):
    raise RuntimeError("PassManager::run failed")


@pytest.mark.parametrize("fault", [steeper_gradient, one_nan, does_not_compile, torch.Tensor.double])
def test_the_quick_form_catches_each_kind_of_fault(only, monkeypatch, device, fault):
    only("bias_gelu")
    quick_check(device, torch.float32)
    right = gpt1_kernels.bias_gelu
    monkeypatch.setattr(gpt1_kernels, "bias_gelu", lambda **inputs: fault(right(**inputs)))
    with pytest.raises(ValueError, match=r"^bias_gelu failed .* GPT1_DISABLE=\S*bias_gelu "):
        quick_check(device, torch.float32)


def test_dropout_at_the_wrong_rate_is_caught(only, monkeypatch, device):
    only("embedding")
    right = gpt1_kernels.embedding
    monkeypatch.setattr(gpt1_kernels, "embedding", lambda *args, dropout_p, **inputs: right(*args, **inputs))
    faults = [result.fault for result in check_ops(device, torch.float32) if not result.ok]
    assert faults == ["ArithmeticError: dropout drops 0.00% of its values, and should drop 10.00%"]


def test_a_backward_pass_with_another_mask_is_caught(only, monkeypatch, device):
    only("embedding")
    from gpt1_kernels.ops.embedding import op

    def shifted_seed(ctx, *tensors):
        ctx.to_save = (*tensors[:-1], tensors[-1] + 1)

    monkeypatch.setattr(op._Embedding._backward_cls, "save_for_backward", shifted_seed)
    (result,) = [result for result in check_ops(device, torch.float32) if not result.ok]
    assert result.op == "embedding"
    assert result.tensor.endswith(".grad")


@pytest.mark.parametrize(
    ("failed", "ending"),
    [
        (["causal_attention", "transformer_blocks"], "=attention"),
        (["transformer_blocks"], "=bias_gelu"),
        (["residual_layer_norm", "linear_cross_entropy", "embedding"], "=layer_norm,cross_entropy,embedding"),
    ],
)
def test_advice_disables_no_more_than_it_must(failed, ending):
    assert advice([Result(op, "triton", "wrong") for op in failed]).endswith("set GPT1_DISABLE" + ending)


def test_disabling_is_not_advised_where_pytorch_itself_is_wrong():
    assert "GPT1_DISABLE" not in advice([Result("embedding", "torch", "wrong")])


def test_a_gpu_that_a_kernel_broke_is_not_blamed_on_later_ops(monkeypatch, device):
    monkeypatch.setattr(gpt1_kernels, "bias_gelu", lambda **inputs: does_not_compile(None))
    assert [result.ok for result in check_ops(device, torch.float32)] == [True, True, False, True, True, True]
    monkeypatch.setattr(check, "_is_usable", lambda device: False)
    *_, last = check_ops(device, torch.float32)
    assert last.op == "bias_gelu"
    assert last.fault.endswith("no later op was checked.")


def test_a_lack_of_memory_shrinks_the_batch_and_blames_no_kernel(monkeypatch, command):
    right, room = gpt1_kernels.bias_gelu, 1

    def cramped(x, bias):
        if len(x) > room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return right(x, bias)

    monkeypatch.setattr(gpt1_kernels, "bias_gelu", cramped)
    status, _, out = command()
    assert status == 0
    assert "bias_gelu fits only at batch 1" in out
    room = 0
    assert command("--no-speed")[0].startswith("error: the GPU has too little free memory")


@pytest.mark.parametrize(
    ("arguments", "disabled", "message"),
    [([], "atention", "'atention'"), (["--device", "cuda:99"], "", "cuda:99"), (["--precision", "fp8"], "", "'fp8'")],
)
def test_a_bad_setting_is_named_and_no_op_is_blamed(command, monkeypatch, arguments, disabled, message):
    monkeypatch.setenv("GPT1_BACKEND", "auto")
    monkeypatch.setenv("GPT1_DISABLE", disabled)
    status, rows, _ = command(*arguments)
    assert message in status
    assert not rows
