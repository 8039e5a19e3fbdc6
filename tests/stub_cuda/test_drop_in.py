"""What `fuse` costs at full size, forward and backward."""

import pytest
import torch

import gpt1
from bench import bert
from bench.baselines import optional, transformers_gpt
from bench.drop_in import gpt2, passes, with_lora
from bench.host_time import PAIRS, compare, prepare
from tests.stub_cuda.observe import counting, triton_launches
from tests.stub_cuda.support import counts_of, forward_and_backward, on_gpu, token_ids


def stock_gpt1():
    return transformers_gpt(gpt1.Config())


def test_fuse_launches_and_allocates_what_gpt_does():
    ids, costs = token_ids(), []
    for model in (on_gpu(gpt1.GPT), gpt1.fuse(on_gpu(stock_gpt1))):
        forward_and_backward(model, ids)
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        with counting() as seen, triton_launches() as launches:
            forward_and_backward(model, ids)
        costs.append((vars(seen), launches, torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before))
    assert costs[0] == costs[1] and costs[0][1]


def test_packing_by_positions_needs_no_host_sync():
    ids = token_ids()
    for model in (on_gpu(gpt1.GPT), gpt1.fuse(on_gpu(stock_gpt1))):
        assert counts_of(lambda model=model: forward_and_backward(model, ids, position_ids=ids)).syncs == 0


def test_lora_takes_fewer_launches_than_pefts_own_and_less_memory_than_a_full_step():
    full_peak = prepare(gpt1.GPT)[2]
    for build in (gpt1.GPT, lambda: gpt1.fuse(stock_gpt1())):
        call, launches, peak = prepare(lambda build=build: with_lora(build(), dropout=0.05))
        assert launches <= 750 and peak < full_peak and counts_of(call).syncs == 0


def test_gpt2_takes_few_launches_and_half_the_memory():
    stock_peak = prepare(gpt2)[2]
    call, launches, peak = prepare(lambda: gpt1.fuse(gpt2()))
    assert launches <= 400 and peak <= stock_peak / 2 and counts_of(call).syncs == 0
    graphed = gpt1.GraphedStep(call, warmup=1)
    for _ in range(3):
        graphed()
    assert graphed.captured


@pytest.mark.exhaustive
@pytest.mark.parametrize(("width", "heads"), [(1024, 16), (1280, 20), (1600, 25)], ids=["medium", "large", "xl"])
def test_the_larger_gpt2s_blocks_are_fused_too(width, heads):
    small = prepare(lambda: gpt1.fuse(gpt2(n_layer=2)))[0]
    large = prepare(lambda: gpt1.fuse(gpt2(n_layer=2, n_embd=width, n_head=heads)))[0]
    assert counts_of(large).triton_kernels == counts_of(small).triton_kernels


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "BertForMaskedLM", "GPT2LMHeadModel"])
def test_padding_takes_one_host_sync_and_a_bound_a_packed_batch_or_a_graph_none(name):
    kind = getattr(optional("transformers"), name)
    model, ids = gpt1.fuse(on_gpu(kind, kind.config_class(num_hidden_layers=2))), token_ids()
    batch = {"input_ids": ids, "labels": ids[:, 0] if "Sequence" in name else ids}
    padded, packed = (passes(model, [batch | {mark: ids}]) for mark in ("attention_mask", "position_ids"))
    bounded = passes(model, [batch | {"attention_mask": ids, "max_tokens": ids.numel() // 2}])
    assert counts_of(padded).syncs <= 1 and counts_of(packed).syncs == counts_of(bounded).syncs == 0
    for step in (padded, bounded):
        graphed = gpt1.GraphedStep(step, warmup=1)
        for _ in range(3):
            graphed()
        assert graphed.captured and counts_of(graphed).syncs == 0


def test_bert_takes_under_half_of_stocks_launches_and_memory():
    (pair,) = (pair for pair in PAIRS.values() if pair.baseline is bert.bert)
    launches, stocks, megabytes, stocks_megabytes = (int(cell.replace(",", "")) for cell in compare(pair, rounds=0))
    assert launches < stocks / 2 and megabytes < stocks_megabytes / 2
