"""BERT-base on padded batches of 32: `gpt1.fuse` against stock transformers on SDPA."""

import copy
import itertools

import pytest
import torch

import gpt1
from bench import bert
from bench.baselines import Unavailable
from bench.measure import as_graph, clock, measure
from bench.turns import take_turns
from gpt1.training.hardware import autocast

pytestmark = pytest.mark.benchmark(timer=clock)

STEPS = 8  # in one timed call, each on another batch
TURNS = {"training": 5, "inference": 21}
CONTENDERS = {
    "fused": "gpt1.fuse(transformers)",
    "eager": "transformers on SDPA, eager",
    "compiled": "transformers on SDPA, compiled",
}


@pytest.fixture(scope="module", params=bert.TASKS.values(), ids=bert.TASKS)
def task(request):
    """Its examples' lengths, and their description."""
    try:
        lengths, kind = bert.lengths(request.param)
    except Unavailable as error:
        pytest.skip(str(error))
    return lengths, f"{request.param.name}'s lengths ({kind})"


def build_model(workload):
    with workload.device:
        return bert.bert(workload.config if workload.tiny else None)


def title(workload, description):
    precision = str(workload.dtype).removeprefix("torch.")
    return f"{'tiny model, ' * workload.tiny}batches of {bert.BATCH_SIZE} at {description}, {precision}"


@pytest.mark.not_brief
@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("launch", ["plain", "graph"])
def test_bert_step(benchmark, pytestconfig, workload, task, launch, contender):
    """Forward, backward, clipping and AdamW. All get the same optimizer, and batches that are already on the device.

    Each shape gets a graph of its own, which is the baselines' best case: they pad no further to share one.
    """
    lengths, description = task
    batches, latest = bert.batches(lengths, 2 if workload.tiny else STEPS, workload.device), {}
    steps = f"{len(batches)} training steps{' as CUDA graphs' if launch == 'graph' else ''}"
    benchmark.group = f"BERT, {steps}: {title(workload, description)}"
    benchmark.extra_info.update(name=CONTENDERS[contender], tokens=bert.real_tokens(batches))
    benchmark.extra_info["padded ÷ real"] = round(bert.padding_ratio(batches), 2)
    if launch == "graph" and contender == "fused":
        batches = [bert.with_max_tokens(batch) for batch in batches]

    def build():
        model = build_model(workload).train()
        model = gpt1.fuse(model) if contender == "fused" else model
        optimizer = gpt1.AdamW(model, lr=2e-5, scale_loss=workload.dtype == torch.float16)
        if contender == "compiled":
            model = torch.compile(model, mode=pytestconfig.getoption("compile_mode"))
            for batch, name in itertools.product(batches, ["input_ids", "token_type_ids", "attention_mask"]):
                torch._dynamo.maybe_mark_dynamic(batch[name], 1)  # one compile, with the length alone left open

        def step(**batch):
            optimizer.zero_grad()
            with autocast(workload.device, workload.dtype):
                loss = model(**batch).loss
            optimizer.backward(loss)
            optimizer.step()
            return loss.detach()

        run = as_graph(step, steps_a_call=len(batches)) if launch == "graph" else step

        def call():
            for batch in batches:
                latest["loss"] = run(**batch)

        return call

    measure(benchmark, build, workload, calls=1)
    assert latest["loss"].isfinite(), "the loss is not finite, so these were not real steps"


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", TURNS)
def test_bert_in_turn(benchmark, workload, task, mode):
    """Training is forward and backward, in random order and with dropout. Inference takes batches sorted by length."""
    lengths, description = task
    is_training = mode == "training"
    what = "forward and backward" if is_training else "inference, sorted by length"
    benchmark.group = f"BERT in turn with transformers, {what}: {title(workload, description)}"
    if workload.device.type != "cpu":
        pytest.skip("a GPU's speed does not drift")
    batches = bert.batches(lengths, TURNS[mode], workload.device, by_length=not is_training)
    benchmark.extra_info.update({"name": CONTENDERS["fused"], "padded ÷ real": round(bert.padding_ratio(batches), 2)})
    try:
        stock = build_model(workload).train(is_training)
    except Unavailable as error:
        pytest.skip(str(error))

    def passes(model):
        warm_up = {name: tensor[:4] for name, tensor in batches[0].items()}
        remaining = iter([warm_up, *batches])

        def call():
            model.zero_grad()
            with torch.inference_mode(not is_training):
                loss = model(**next(remaining)).loss
            if is_training:
                loss.backward()

        return call

    ours = gpt1.fuse(copy.deepcopy(stock))
    take_turns(benchmark, passes(ours), passes(stock), CONTENDERS["eager"], rounds=len(batches))
