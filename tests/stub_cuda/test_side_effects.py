"""Importing and using the library changes nothing in PyTorch for other code, and needs no private name to import."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).parents[2]


def state_of_pytorch():
    namespaces = torch, torch.Tensor, torch.cuda, nn, nn.functional, nn.Module, nn.Linear, torch.optim.Optimizer
    state = {
        f"{space.__name__}.{name}": id(value)
        for space in namespaces
        for name, value in vars(space).items()
        if callable(value)
    }
    state |= {op: torch._C._dispatch_dump(op) for op in torch._C._dispatch_get_all_op_names() if "gpt1::" not in op}
    state |= {name: repr(value) for name, value in vars(nn.modules.module).items() if name.startswith("_global")}
    matmul = torch.backends.cuda.matmul
    state["precision"] = matmul.fp32_precision, matmul.allow_bf16_reduced_precision_reduction, torch.get_default_dtype()
    state["modes"] = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    state["settings"] = torch.get_num_threads(), torch.is_autocast_cache_enabled(), torch.cuda.get_sync_debug_mode()
    return state


def import_and_train():
    """In a process that has not imported the library."""
    layer = nn.Linear(2, 2, device="cuda")
    layer(layer.bias).sum().backward()
    torch.optim.AdamW(layer.parameters()).step()  # PyTorch registers some things at their first use
    before, called = state_of_pytorch(), set()

    sys.setprofile(lambda frame, *_: frame.f_code.co_filename.endswith("private.py") and called.add(frame.f_code))
    import gpt1

    sys.setprofile(None)
    from gpt1_kernels.runtime import private

    functions = {getattr(value, "__code__", None): name for name, value in vars(private).items()}
    assert {functions[code] for code in called if code in functions} <= {"constant_when_compiling"}  # it reads none

    from tests.stub_cuda.support import on_gpu, token_ids, training_step

    step = gpt1.GraphedStep(training_step(on_gpu(gpt1.GPT, gpt1.Config(n_layer=1))))
    for _ in range(4):
        step(token_ids(2))
    after = state_of_pytorch()
    assert step.captured and not (changed := [name for name in before if before[name] != after.get(name)]), changed


def test_importing_and_training_leave_pytorch_as_it_was():
    code = f"from {__name__} import import_and_train; import_and_train()"
    run = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ, capture_output=True, text=True)
    assert not run.returncode, run.stderr


def test_private_names_are_read_only_inside_functions():
    """`tests/test_layout.py` keeps them all in this file, and the test above shows that no import calls it."""
    tree = ast.parse((ROOT / "kernels/gpt1_kernels/runtime/private.py").read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body = [ast.Pass()]
    outside = [line for line in ast.unparse(tree).splitlines() if "._" in line or "import _" in line]
    assert not outside
