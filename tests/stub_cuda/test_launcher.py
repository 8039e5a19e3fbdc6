"""The direct launch, against Triton's own; and what a user is told when Triton cannot start."""

import contextlib
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import triton

import gpt1
import gpt1_kernels
from gpt1_kernels.runtime import choices, private
from gpt1_kernels.runtime.launch import Kernel
from tests.stub_cuda.observe import counting, triton_launches
from tests.stub_cuda.support import forward_and_backward, on_gpu, token_ids, training_step


def parameter_sizes(compiled):
    """From the kernel's PTX, which is what the driver reads them by."""
    entry = re.search(r"\.entry \w+\((.*?)\)", compiled.asm["ptx"], re.DOTALL)[1]
    found = re.findall(r"\.param(?: \.align \d+)? \.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?", entry)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def assert_each_launch_is_tritons(work):
    """Every launch is made twice on the same arguments: by its plan, and by `kernel[grid](...)`."""
    call, compared = Kernel.__call__, set()

    def twice(kernel, **arguments):
        args = tuple(arguments[name] for name in kernel.function.arg_names[: len(arguments)])
        call(kernel, **arguments)  # so that the next call has a plan
        with mock.patch("gpt1_kernels.runtime.launch.direct_launcher", side_effect=lambda compiled, *_: compiled):
            compiled = kernel._first_launch(args, args[0])
            with triton_launches(lambda _: parameter_sizes(compiled)) as launches:
                kernel._first_launch(args, args[0])
                with mock.patch.object(kernel, "_first_launch", side_effect=AssertionError("there is no plan")):
                    call(kernel, **arguments)
        tritons, direct = launches
        assert direct == tritons and len(direct[-1]) > 3
        compared.add(kernel.name)

    unplanned = mock.patch.dict(os.environ, GPT1_DISABLE="plans")
    with mock.patch.object(Kernel, "__call__", twice), unplanned, torch.cuda.stream(torch.cuda.Stream()):
        work()
    return compared


@contextlib.contextmanager
def choosing_the_epilogue(way):
    ways = {variant: {"EPILOGUE": way} for variant, chosen in choices.chosen.items() if "EPILOGUE" in chosen}
    with mock.patch.dict(choices.chosen, ways), mock.patch.dict(choices.plans, clear=True):
        yield


@pytest.mark.parametrize("epilogue", [0, 1])
def test_a_direct_launch_sends_the_bytes_that_triton_would(epilogue):
    step, ids = training_step(on_gpu(gpt1.GPT, gpt1.Config(n_layer=2))), token_ids()
    step(ids)
    with choosing_the_epilogue(epilogue):
        compared = assert_each_launch_is_tritons(lambda: step(ids))
    assert "attention_forward_kernel" in compared and ("matmul_slope_kernel" in compared) == bool(epilogue)


@pytest.mark.parametrize("epilogue", [0, 1])
def test_a_plan_launches_what_the_sublayers_would(epilogue):
    """The same kernels, grids and matmuls, in no more memory. `test_planning.py` compares the results."""
    model, ids = on_gpu(gpt1.GPT, gpt1.Config(n_layer=2)), token_ids()

    def observe():
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            with triton_launches() as launches, counting() as seen:
                forward_and_backward(model, ids)
        return launches, vars(seen), torch.cuda.memory_stats()["requested_bytes.all.peak"]

    forward_and_backward(model, ids)
    with choosing_the_epilogue(epilogue):
        with mock.patch.dict(os.environ, GPT1_DISABLE="plans"):
            *expected, memory = observe()
        *planned, planned_memory = observe()
        with mock.patch.object(Kernel, "__call__", autospec=True, side_effect=Kernel.__call__) as calls:
            forward_and_backward(model, ids)
    assert planned == expected and planned_memory <= memory
    assert not [call for call in calls.call_args_list if "attention" in call.args[0].name]


def test_an_unknown_triton_gets_its_public_call():
    x = torch.empty(8, 3072, dtype=torch.bfloat16, device="cuda")
    public = triton.compiler.CompiledKernel.__getitem__
    for known, expected in (private.DIRECT_LAUNCH_VERSIONS, 0), ((), 1):
        with (
            mock.patch.object(private, "DIRECT_LAUNCH_VERSIONS", known),
            mock.patch.dict(choices.plans, clear=True),
            mock.patch.object(
                triton.compiler.CompiledKernel, "__getitem__", autospec=True, side_effect=public
            ) as calls,
        ):
            gpt1_kernels.bias_gelu(x)
            with triton_launches() as launches:
                gpt1_kernels.bias_gelu(x)
        is_known = tuple(map(int, triton.__version__.split(".")[:2])) in known
        assert len(launches) == 1 and calls.call_count == (expected if is_known else 1)


def test_a_profiler_that_hooks_launches_sees_a_repeated_one():
    x, seen = torch.empty(8, 3072, dtype=torch.bfloat16, device="cuda"), []
    for _ in range(2):
        gpt1_kernels.bias_gelu(x)
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    gpt1_kernels.bias_gelu(x)
    triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    assert len(seen) == 1


BROKEN_MACHINES = """
import os, sysconfig, torch, gpt1_kernels
from unittest import mock
from triton.backends.nvidia import driver

x = torch.empty(8, device="cuda")
no_headers = dict(sysconfig.get_paths(), include="/nowhere")
for fault in (
    mock.patch.dict(os.environ, CC="/bin/false"),
    mock.patch.multiple(sysconfig, get_paths=lambda *_, **__: no_headers, get_path=no_headers.get),
    mock.patch.object(driver, "library_dirs", side_effect=AssertionError("libcuda.so cannot found!")),
):
    try:
        with fault:
            gpt1_kernels.bias_gelu(x)
    except gpt1_kernels.BackendError as error:
        print(error)
"""


def test_a_machine_that_cannot_build_the_launcher_is_told_why(tmp_path):
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", BROKEN_MACHINES], env=environment, capture_output=True, text=True)
    causes = ["/bin/false, exited with status 1", "/nowhere/Python.h is missing", "libcuda.so cannot found"]
    assert len(done.stdout.splitlines()) == 3, done.stderr
    for line, cause in zip(done.stdout.splitlines(), causes, strict=True):
        assert cause in line and "GPT1_BACKEND=torch" in line
