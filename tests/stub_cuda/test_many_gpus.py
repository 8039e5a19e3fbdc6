"""The training step under DDP, as the first of two processes. A process group that sends nothing stands for NCCL."""

import contextlib
import warnings
from typing import ClassVar
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

import gpt1
from gpt1.training.loop import Job, Options, Recipe
from gpt1.training.step import DDP_WARMUP, Step
from gpt1.training.world import World
from tests.stub_cuda.observe import counting, state
from tests.stub_cuda.support import on_gpu


class Zeros(Job):
    def examples(self, step):
        return range(8)

    def totals(self, examples):
        return {"tokens": 512 * len(examples)}

    def collate(self, examples):
        return {"ids": torch.zeros(len(examples), 512, dtype=torch.int64)}

    def loss(self, model, batch, totals):
        return model(batch["ids"], labels=batch["ids"], num_items_in_batch=totals["tokens"]).loss


class Exchanges(dist.ProcessGroup):
    """Sends nothing, and notes each all-reduce that is captured: its dtype, its size and the matmuls so far."""

    captured: ClassVar = []

    def allreduce(self, tensors, *_):
        if torch.cuda.is_current_stream_capturing():
            self.captured.append((tensors[0].dtype, tensors[0].numel(), state().matmuls))
        return self.broadcast(tensors)

    def broadcast(self, tensors, *_):
        future = torch.futures.Future()
        future.set_result(tensors)
        return _create_work_from_future(future)


@contextlib.contextmanager
def first_of_two(peer_fails=lambda: False, **options):
    """Yields a function that takes one step, of two micro-batches."""
    Exchanges.captured.clear()
    dist.Backend.register_backend("exchanges", lambda _, rank, size, __: Exchanges(rank, size), devices=["cuda"])
    dist.init_process_group("exchanges", store=dist.HashStore(), rank=0, world_size=2)
    state().echoes_uploads = True  # DDP sends its order of the gradients through the GPU
    try:
        with (
            mock.patch("torch.nn.parallel.distributed._verify_param_shape_across_processes"),
            mock.patch.object(World, "largest", lambda _, failed: [failed or peer_fails()]),
            mock.patch.dict("os.environ"),
        ):
            model, world = on_gpu(gpt1.GPT, gpt1.Config(n_layer=2)), World(torch.device("cuda", 0), rank=0, size=2)
            step = Step(
                model, Zeros(), Recipe(steps=100), Options(micro_batch_size=2, cuda_graph=True, **options), world
            )
            yield lambda: step(step.load(0))
    finally:
        state().echoes_uploads = False
        dist.destroy_process_group()


def counts_over(step, steps):
    with counting() as seen:
        for _ in range(steps):
            step()
    return seen


def test_graphs_are_opt_in():
    with first_of_two() as step:
        assert counts_over(step, DDP_WARMUP + 2).captures == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_the_exchange_is_captured_once_an_update_and_while_backward_goes_on(dtype):
    with first_of_two(ddp_graph=True, bf16_allreduce=dtype == torch.bfloat16) as step:
        assert counts_over(step, DDP_WARMUP).captures == 0
        assert counts_over(step, 1).captures == 1
        seen = counts_over(step, 2)
    assert (seen.replays, seen.syncs, seen.matmuls) == (2, 0, 0)
    *buckets, _loss = Exchanges.captured
    dtypes, sizes, matmuls_before = zip(*buckets, strict=True)
    assert set(dtypes) == {dtype} and sum(sizes) == 45_656_064  # each parameter once
    assert matmuls_before[0] < matmuls_before[-1]


@pytest.mark.parametrize("whose", ["ours", "the other's"])
def test_after_any_process_fails_to_capture_this_one_goes_on_without_graphs(whose):
    is_due, loss = [], Zeros.loss

    def reads_a_value(*args):
        value = loss(*args)
        return value + value.item() if is_due and whose == "ours" else value

    with (
        mock.patch.object(Zeros, "loss", reads_a_value),
        first_of_two(lambda: bool(is_due) and whose != "ours", ddp_graph=True) as step,
        warnings.catch_warnings(record=True) as notices,
    ):
        warnings.simplefilter("always")
        counts_over(step, DDP_WARMUP)
        is_due.append(True)
        seen = counts_over(step, 3)
    state().faults -= seen.faults  # the driver refuses our read
    (notice,) = [str(each.message) for each in notices if "without a CUDA graph" in str(each.message)]
    assert ("another process" in notice) == (whose != "ours")
    assert seen.replays == 0 and seen.matmuls > 3 * 2 * 24
