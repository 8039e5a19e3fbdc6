"""The host's side of a forward and backward pass: the time that a GPU would spend waiting if its kernels took none.

The model has 12 layers and tiny tensors. Without a GPU, the fused model takes the GPU's path through a stand-in driver
whose launches return at once. It keeps its dropout; the rival has none, because on a CPU that would cost it several ops
for each one that a GPU needs.
"""

import contextlib
import dataclasses

import pytest
import torch

import gpt1
from bench.rivals import SdpaGPT

CONFIG = gpt1.Config(vocab_size=64, n_embd=16, n_head=1)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # waking a pool costs more than these tensors do
    yield
    torch.set_num_threads(threads)


def launches_stubbed():
    if pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("the interpreter is never timed")
    from bench.standin import stand_in

    return stand_in("h100") if DEVICE.type == "cpu" else contextlib.nullcontext()


@pytest.mark.parametrize("name", ["SDPA, eager", "gpt1, fused"])
def test_host_time(benchmark, name, one_thread):
    stubbed = ", launches stubbed out" if DEVICE.type == "cpu" else ""
    benchmark.group, benchmark.extra_info["name"] = f"Host time: 12 layers, tiny tensors{stubbed}", name
    fused = name.startswith("gpt1")
    plain = dataclasses.replace(CONFIG, embd_pdrop=0.0, attn_pdrop=0.0, resid_pdrop=0.0)
    model = (gpt1.GPT(CONFIG) if fused else SdpaGPT(plain)).to(DEVICE)
    ids = torch.arange(4, device=DEVICE)[None]

    def step():
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()

    with launches_stubbed() if fused else contextlib.nullcontext():
        benchmark.pedantic(step, rounds=15, iterations=10, warmup_rounds=2)
