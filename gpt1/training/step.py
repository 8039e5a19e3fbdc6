"""One update: a job's examples split among processes and micro-batches, and their gradients summed."""

import gc
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gpt1.training.graph import GraphedStep
from gpt1.training.hardware import autocast, choose_dtype
from gpt1.training.job import Job
from gpt1.training.optimizer import AdamW, flat_state
from gpt1.training.recipe import Options, Recipe
from gpt1.training.world import World
from gpt1_kernels.support import stop_timing

# PyTorch's notes on CUDA graphs ask for this many warm-up steps under DDP, which times its first ten with host syncs.
DDP_WARMUP = 11


class Work(NamedTuple):
    """This process's part of one update."""

    step: int
    batches: list[dict[str, Tensor]]
    totals: dict[str, int]
    weight: int
    micro_batch_size: int


class Report(NamedTuple):
    """What an update did, in one tensor, so that one copy takes it to the host."""

    values: Tensor
    losses: tuple[str, ...]  # the names of the first values, from "loss"; the optimizer's three follow

    def read(self) -> dict[str, float]:
        return dict(zip((*self.losses, "lr", "grad_norm", "skipped"), self.values.tolist(), strict=True))


class _Losses(nn.Module):
    """DDP must see the whole forward pass, and a job's loss may call the model's parts one by one."""

    def __init__(self, model: nn.Module, job: Job) -> None:
        super().__init__()
        self.model, self.loss = model, job.loss

    def forward(self, batch: dict[str, Tensor], totals: Mapping[str, Any]) -> dict[str, Tensor]:
        losses = self.loss(self.model, batch, totals)
        return {"loss": losses} if isinstance(losses, Tensor) else {"loss": losses["loss"]} | losses


class Step:
    def __init__(self, model: nn.Module, job: Job, recipe: Recipe, options: Options, world: World) -> None:
        self.model, self.job, self.options, self.world = model.to(world.device), job, options, world
        self.seed, self.micro_batch_size = recipe.seed, options.micro_batch_size
        self.dtype = choose_dtype(recipe.precision, world.device)
        self.optimizer = AdamW(
            model,
            recipe.rates(),
            betas=(recipe.beta1, recipe.beta2),
            eps=recipe.eps,
            weight_decay=recipe.weight_decay,
            clip=recipe.clip,
            scale_loss=self.dtype == torch.float16,
        )
        self._on_gpu = world.device.type == "cuda"
        self._generator = torch.cuda.default_generators[world.device.index] if self._on_gpu else torch.default_generator
        self._loss: Any = _Losses(model, job) if world.size == 1 else None  # under DDP, the first update makes it
        self._group: Any = None
        self._run: Any = self._update
        if options.cuda_graph and self._on_gpu and world.size == 1:
            self._run = GraphedStep(self._update)
        elif options.cuda_graph and self._on_gpu and options.ddp_graph:
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # a graph cannot capture it; a new group reads this
            self._group = dist.new_group()
            self._run = GraphedStep(self._update, warmup=DDP_WARMUP, agree=self._any_capture_failed)

    def tensors(self) -> dict[str, Tensor]:
        """All that an update changes, by name. A tied weight appears once."""
        return self._weights() | {f"optimizer.{name}": each for name, each in flat_state(self.optimizer).items()}

    @torch.no_grad()
    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """Load what `tensors` gave."""
        for name, weight in self._weights().items():
            if name not in saved or saved[name].shape != weight.shape:
                raise ValueError(f"the run's checkpoint has no {name} of shape {list(weight.shape)}")
            weight.copy_(saved[name])
        self.optimizer.load_state_dict({name.removeprefix("optimizer."): each for name, each in saved.items()})

    def _weights(self) -> dict[str, Tensor]:
        return dict([*self.model.named_parameters("model"), *self.model.named_buffers("model")])

    def free_memory(self) -> None:
        """Before an evaluation, which could not use what the graphs' pool and the last gradients hold."""
        if isinstance(self._run, GraphedStep):
            self._run.reset()
            self.optimizer.zero_grad()

    def load(self, step: int) -> Work:
        """Runs on the CPU, in another thread, while the previous step computes."""
        examples = self.job.examples(step)
        # DDP averages, so each loss is multiplied by the count of processes. One that has no example of its own must
        # still join the exchange: it borrows one, which counts for nothing.
        mine: Sequence[Any] = self.world.share(examples)
        mine, weight = (mine, self.world.size) if len(mine) else (examples[:1], 0)
        micro_batches = -(-len(mine) // (self.micro_batch_size or len(mine)))
        size = -(-len(mine) // micro_batches)
        batches = [self.job.collate(mine[start : start + size]) for start in range(0, len(mine), size)]
        return Work(step, batches, self.job.totals(examples), weight, size)

    def __call__(self, work: Work) -> Report:
        """Queue the update, without waiting for the device."""
        batches = [{name: self._to_device(tensor) for name, tensor in batch.items()} for batch in work.batches]
        totals: Any = work.totals
        if self.job.totals_vary and self._on_gpu:  # a plain number would be frozen into a graph
            totals = dict(zip(totals, self._to_device(torch.tensor(list(totals.values()))), strict=True))
        # Dropout depends on nothing but these three, so there is no random state to save, or for a hook to disturb.
        entropy = np.random.SeedSequence(self.seed, spawn_key=(work.step, self.world.rank))
        self._generator.manual_seed(int(entropy.generate_state(1, np.uint64)[0]))
        try:
            return self._run(batches, totals, work.weight)
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"{self.world.device} ran out of memory with {work.micro_batch_size} examples in a micro-batch; "
                "a lower --micro-batch-size gives the same update"
            ) from error

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.world.device, non_blocking=True) if self._on_gpu else tensor

    def _update(self, batches: list[dict[str, Tensor]], totals: Mapping[str, Any], weight: int) -> Report:
        if self._loss is None:
            self._replicate(batches[0], totals, weight)
        names, losses = self._gradients(batches, totals, weight)
        if self.world.size > 1:
            dist.all_reduce(losses, group=self._group)
            losses /= self.world.size
        return Report(torch.cat([losses, self.optimizer.step()]), names)

    def _replicate(self, batch: dict[str, Tensor], totals: Mapping[str, Any], weight: int) -> None:
        """This waits for the first update, as DDP's hooks stay on their first stream, and a graph has its own."""
        gc.collect()  # an earlier wrapper takes its hooks off the parameters as it goes
        losses = _Losses(self.model, self.job)
        self._loss = DistributedDataParallel(losses, process_group=self._group, gradient_as_bucket_view=True)
        stop_timing(self._loss)
        if self.options.bf16_allreduce:
            self._loss.register_comm_hook(self._group, _average_in_bf16)
        # DDP regroups the gradients after its first backward pass, which changes the order of their sums. With that
        # pass thrown away, the first step after a resume rounds as it would have without one.
        random_state = self._generator.get_state()
        self._gradients([batch], totals, weight)
        self._generator.set_state(random_state)

    def _any_capture_failed(self, failed: bool) -> bool:
        if failed := bool(self.world.largest(failed)[0]):
            self._loss = None  # a broken capture leaves DDP in the middle of an exchange, so all start it afresh
        return failed

    def _gradients(
        self, batches: list[dict[str, Tensor]], totals: Mapping[str, Any], weight: int
    ) -> tuple[tuple[str, ...], Tensor]:
        """Returns the losses' names, and their sums over the micro-batches."""
        self.optimizer.zero_grad()
        sums = torch.zeros((), device=self.world.device)
        for index, batch in enumerate(batches, 1):
            with self._loss.no_sync() if self.world.size > 1 and index < len(batches) else nullcontext():
                with autocast(self.world.device, self.dtype):
                    losses = self._loss(batch, totals)
                self.optimizer.backward(losses["loss"].float() * weight)
            sums = sums.add(torch.stack([loss.detach().float() for loss in losses.values()]), alpha=weight)
        return tuple(losses), sums


def _average_in_bf16(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """PyTorch's own hook for this refuses every backend but NCCL."""
    gradients = bucket.buffer()
    halves = torch.div(gradients, dist.get_world_size(group), out=torch.empty_like(gradients, dtype=torch.bfloat16))
    work: Any = dist.all_reduce(halves, group=group, async_op=True)
    return work.get_future().then(lambda summed: gradients.copy_(summed.value()[0]))
