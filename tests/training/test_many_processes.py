"""Two real gloo processes against one. This file is also the program that the loop's two processes run."""

import json
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.testing import assert_close

from gpt1.training.loop import Options, Recipe, Run
from gpt1.training.step import Step
from gpt1.training.world import join
from tests.training.support import (
    RandomTokens,
    assert_same_run,
    checkpoint,
    child_environment,
    fit,
    history,
    pretrain,
    pretrain_words,
    tiny_model,
    train_in,
)

BATCH_SIZES = [1, 3, 4]  # one process has nothing; they have unequal shares; equal ones
# Attention's key bias has no true gradient. The usual epsilon would blow its rounding noise up to a full-size step.
EPS = 1e-4


class SameExample(RandomTokens):
    def examples(self, step):
        return [3, 3]

    def loss(self, model, batch, totals):
        self.latest = super().loss(model, batch, totals)
        return self.latest


def work(folder):
    seen = {}
    with join("cpu") as world:

        def run(name):
            (folder / name).mkdir(exist_ok=True)
            world.gather(None)
            return Run(folder / name, world)

        for size in BATCH_SIZES:
            train_in(run(f"batch{size}"), RandomTokens(size), options=Options(micro_batch_size=1), eps=EPS)

        train_in(run("whole"), dropout=0.1)
        with pytest.raises(SystemExit):  # only the second process gets the signal
            train_in(run("parts"), RandomTokens(stop_after=3 if world.rank else None), dropout=0.1)
        seen["stopped"] = run("parts").step
        train_in(run("parts"), dropout=0.1)

        job = SameExample()
        step = Step(tiny_model(0.5), job, Recipe(steps=1), Options(), world)
        step(step.load(0))
        seen["loss"] = job.latest.item()

        for dtype in (torch.float32, torch.bfloat16):
            options = Options(micro_batch_size=1, bf16_allreduce=dtype == torch.bfloat16)
            step = Step(model := tiny_model(), RandomTokens(8), Recipe(steps=2, lr=0, clip=0), options, world)
            step(step.load(0))
            if not options.bf16_allreduce:
                step._loss.register_comm_hook(None, allreduce_hook)  # what DDP does anyway, but where it can be seen
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                step(step.load(1))
            sent = [call.args[0] for call in all_reduce.call_args_list]
            seen[f"exchanged {dtype}"] = sum(
                len(bucket) for bucket in sent if len(bucket) > 1 and bucket.dtype == dtype
            )
            seen[f"gradient {dtype}"] = model.transformer.h[0].mlp.c_fc.weight.grad.flatten().tolist()
        seen["rows"] = [batch["ids"][0].tolist() for batch in step.load(1).batches]

        with pytest.raises(ValueError, match="bad text"), world.main_first():
            raise ValueError("bad text" if world.is_main else "entered")
        (folder / f"rank{world.rank}.json").write_text(json.dumps(seen))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = child_environment() | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    words, root = [sys.executable, "-m", "tests.training.test_many_processes", folder], Path(__file__).parents[2]
    ranks = [subprocess.Popen(words, cwd=root, env=env | {"RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.fixture
def seen(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in "01"]


def assert_close_runs(one, other):
    assert_close(checkpoint(one), checkpoint(other))
    assert history(one) == [pytest.approx(line, rel=1e-5) for line in history(other)]


@pytest.mark.parametrize("size", BATCH_SIZES)
def test_two_processes_equal_one(folder, tmp_path, size):
    fit(tmp_path, RandomTokens(size), eps=EPS)
    assert_close_runs(folder / f"batch{size}", tmp_path)


def test_a_signal_to_one_stops_both_and_they_resume_exactly(folder, seen):
    assert [rank["stopped"] for rank in seen] == [3, 3]
    assert_same_run(folder / "parts", folder / "whole")


def test_each_has_its_own_data_and_dropout(seen):
    job = RandomTokens(8)
    assert sorted(seen[0]["rows"] + seen[1]["rows"]) == sorted(job.collate(job.examples(1))["ids"].tolist())
    assert seen[0]["loss"] != seen[1]["loss"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_four_micro_batches_exchange_each_gradient_once(seen, dtype):
    assert seen[0][f"exchanged {dtype}"] == sum(map(torch.numel, tiny_model().parameters()))
    assert seen[0][f"gradient {dtype}"] == seen[1][f"gradient {dtype}"]


def test_an_exchange_in_bf16_costs_only_its_rounding(seen):
    exact, rounded = (torch.tensor(seen[0][f"gradient {dtype}"]) for dtype in (torch.float32, torch.bfloat16))
    assert 0 < (rounded - exact).norm() <= torch.finfo(torch.bfloat16).eps * exact.norm()


@pytest.mark.parametrize(("error", "is_agreed"), [(OSError("the disk is full"), False), (SystemExit(130), True)])
def test_a_process_that_fails_alone_does_not_wait_for_the_others(error, is_agreed, monkeypatch):
    """Under NCCL, `destroy_process_group` waits for them all."""
    monkeypatch.setenv("WORLD_SIZE", "2")
    with mock.patch("gpt1.training.world.dist") as group, pytest.raises(type(error)), join("cpu"):
        raise error
    assert group.destroy_process_group.called == is_agreed


def test_the_command_under_torchrun_equals_one_process(tmp_path, text):
    flags = {"dropout": 0, "eps": EPS}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    words = [
        *torchrun,
        f"--master-port={free_port()}",
        "-m",
        "gpt1",
        *pretrain_words(text, out=tmp_path / "2", **flags),
    ]
    done = subprocess.run(words, env=child_environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("on 2 x CPU") == done.stdout.count("Sample:") == 1
    assert pretrain(text, out=tmp_path / "1", **flags) == 0
    assert_close_runs(tmp_path / "2", tmp_path / "1")


if __name__ == "__main__":
    work(Path(sys.argv[1]))
