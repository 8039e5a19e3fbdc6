"""The decode kernels against their references, one at a time and as whole steps."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gpt1
from gpt1.generate import kernels as kept
from gpt1.generate.decoders import read_model
from gpt1.generate.graph import Graphed
from gpt1_kernels import LoRA
from gpt1_kernels.block.decode import cpu, trial
from gpt1_kernels.decode import Cache, DecodeWeights, KernelDecoder
from gpt1_kernels.testing.accuracy import error_floor
from tests.kernels.support import DEVICE, DTYPES, ids_below, interpreted, normal
from tests.model.support import VOCAB, scramble, tiny_gpt

pytest.importorskip("triton")

from gpt1_kernels.ops.decode import attention, linear
from gpt1_kernels.runtime import devices, tuning

FP32, FP16, BF16 = DTYPES


def with_dtypes(*cases):
    """Each case ends with the dtype that it always runs in. The other two are exhaustive."""
    return [
        pytest.param(*case, dtype, marks=() if dtype == usual else pytest.mark.exhaustive)
        for *case, usual in cases
        for dtype in DTYPES
    ]


def assert_accurate(found, eager, exact):
    """The accuracy rule, for an op with no gradient."""
    floor = error_floor(eager.dtype, DEVICE) * exact.abs().max()
    assert found.shape == exact.shape
    assert (found.double() - exact).abs().max() <= 2 * (eager.double() - exact).abs().max() + floor


def cache_inputs(lengths, capacity, heads, head_dim, dtype):
    """Slots that are not yet filled hold NaN."""
    lengths = torch.tensor(lengths, dtype=torch.int32, device=DEVICE)
    keys, values = normal(2, len(lengths), heads, capacity, head_dim).to(dtype)
    empty = (torch.arange(capacity, device=DEVICE) >= lengths[:, None] - 1)[:, None, :, None]
    qkv = 2 * normal(len(lengths), 3 * heads * head_dim).to(dtype)
    keys, values = keys.masked_fill(empty, torch.nan), values.masked_fill(empty, torch.nan)
    return {"qkv": qkv, "keys": keys, "values": values, "lengths": lengths}


def doubled(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


def attend(qkv, keys, values, lengths, splits):
    return attention.attend(*qkv.chunk(3, 1), keys, values, lengths, splits=splits)


def attend_and_merge(inputs, splits):
    """The matmul that follows merges the splits."""
    qkv = inputs["qkv"]
    identity = torch.eye(qkv.shape[1] // 3, device=DEVICE, dtype=qkv.dtype)
    return linear.linear(attend(**inputs, splits=splits), identity, out_dtype=qkv.dtype)[0]


def by_the_cache(qkv, keys, values, lengths):
    """`Cache.attend`'s output, keys and values. It needs unfilled slots to be finite."""
    rows, heads, capacity, _ = keys.shape
    cache = Cache(rows, capacity, DEVICE)
    cache.layers[0] = keys.nan_to_num(), values.nan_to_num()
    cache.advance(capacity - 1, torch.arange(capacity - 1, device=DEVICE) < lengths[:, None] - 1)
    cache.advance(1)
    return cache.attend(0, *qkv.view(rows, 1, 3, heads, -1).unbind(2)).flatten(1), *cache.layers[0]


@pytest.mark.parametrize(
    ("head_dim", "splits", "dtype"), with_dtypes((64, 1, BF16), (24, 3, FP16), (128, 2, FP32)), ids=str
)
def test_attention_appends_and_attends(head_dim, splits, dtype):
    inputs = cache_inputs([1, 65, 200], 200, 2, head_dim, dtype)
    (eager, *stored), exact = by_the_cache(**inputs), by_the_cache(**doubled(inputs))[0]
    assert_accurate(attend_and_merge(inputs, splits), eager, exact)
    assert all(map(torch.equal, (inputs["keys"].nan_to_num(), inputs["values"].nan_to_num()), stored))


def test_attention_with_scores_that_would_overflow():
    inputs = cache_inputs([100], 100, 1, 16, torch.float32)
    inputs["qkv"][:, :16] *= 300
    eager, exact = by_the_cache(**inputs)[0], by_the_cache(**doubled(inputs))[0]
    assert_accurate(attend_and_merge(inputs, splits=4), eager, exact)


@interpreted
@pytest.mark.parametrize("splits", [1, 3])
def test_attention_reads_each_filled_slot_once_and_no_other(splits):
    from tests.kernels.checked_memory import Region

    inputs, reads, touch = cache_inputs([1, 70, 130], 512, 2, 16, torch.bfloat16), [], Region.touch

    def counted(region, addresses, program, writing):
        if not writing and region.start in (inputs["keys"].data_ptr(), inputs["values"].data_ptr()):
            reads.append(addresses)
        touch(region, addresses, program, writing)

    with mock.patch.object(Region, "touch", counted):
        attend(**inputs, splits=splits)
    reads = np.concatenate(reads)
    assert len(reads) == len(np.unique(reads)) == 2 * (0 + 69 + 129) * 2 * 16


@pytest.mark.parametrize(
    ("inputs", "outputs", "parts", "dtype"),
    with_dtypes(
        (768, 20, "norm", BF16),
        (100, 13, "bias norm tanh", FP32),
        (40, 9, "bias none", FP32),
        (3072, 6, "bias residual", FP16),
        (5, 1, "", BF16),
    ),
    ids=str,
)
def test_linear(inputs, outputs, parts, dtype, gpu_tiles):
    given = {"x": 3 + normal(3, inputs), "weight": normal(outputs, inputs) * inputs**-0.5}
    given |= {"bias": normal(outputs), "residual": normal(3, outputs), "gain": normal(inputs), "shift": normal(inputs)}
    given = {name: x.to(dtype) for name, x in given.items()}

    def call(function, x, weight, bias, residual, gain, shift, **options):
        optional = {"bias": bias, "residual": residual, "norm": (gain, shift)}
        options |= {name: value for name, value in optional.items() if name in parts}
        return function(x, weight, gelu=next((form for form in ("tanh", "none") if form in parts), None), **options)

    def on_pytorch(x, weight, bias=None, **options):
        return cpu.project(x, lambda x: F.linear(x, weight, bias), eps=1e-5, **options)

    results = (
        call(linear.linear, **given, out_dtype=dtype),
        call(on_pytorch, **given),
        call(on_pytorch, **doubled(given)),
    )
    for found, eager, exact in zip(*results, strict=True):
        assert_accurate(found, eager, exact)


def decoder_for(model, rows, dtype, capacity=24):
    params = read_model(model, model.lm_head.weight.device)
    weights = DecodeWeights(params, dtype)
    weights.load(params)
    return KernelDecoder(weights, rows=rows, capacity=capacity)


@pytest.mark.parametrize(
    ("variant", "afn", "autocast", "dtype"),
    with_dtypes(("few_rows", "gelu", False, BF16), ("cublas", "gelu_exact", True, FP16)),
    ids=str,
)
@torch.no_grad()
def test_prefill_and_steps_give_the_whole_models_logits(variant, afn, autocast, dtype, monkeypatch):
    stored = FP32 if autocast else dtype
    model = tiny_gpt(fused=False, n_positions=70, afn=afn).to(DEVICE, stored).eval()
    ids, lengths, rows = ids_below(VOCAB, 2, 67), torch.tensor([65, 2], device=DEVICE), torch.arange(2, device=DEVICE)
    decoder = decoder_for(model, 2, dtype, capacity=67)
    decoder.variant = variant
    monkeypatch.setattr(attention, "split_count", lambda keys: 2)
    prompts = torch.stack([ids[0, :65], ids[1, :65].roll(63)])
    real = torch.arange(65, device=DEVICE) >= 65 - lengths[:, None]
    found = [decoder.prefill(prompts, real), *(decoder.step(ids[rows, lengths + i]) for i in range(2))]

    places = rows, lengths + torch.arange(-1, 2, device=DEVICE)[:, None]
    with torch.autocast(DEVICE.type, dtype, enabled=stored != dtype):
        eager = model(ids).logits[places]
    assert_accurate(torch.stack(found), eager, model.double()(ids).logits[places])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 9], ids=["few rows", "cuBLAS"])
def test_graphed_generation_in_fp16_takes_the_models_likeliest_tokens(rows):
    """fp16 is what a T4 runs in. Rounding may swap two tokens that are nearly tied, so logits are compared."""
    model, ids = tiny_gpt(n_layer=1).cuda(), ids_below(VOCAB, rows, 3)
    with torch.autocast("cuda", FP16):
        ids = model.generate(ids, max_new_tokens=4)
    model.transformer.fused = False
    logits = model(ids).logits[:, 2:-1]
    assert model in kept._KEPT and (logits.amax(2, True) - logits.gather(2, ids[:, 3:, None])).max() < 0.05


@pytest.fixture
def model():
    return tiny_gpt(n_layer=1).to(DEVICE)


def plainly(model, *args, **settings):
    plain = copy.deepcopy(model)
    plain.transformer.fused = False
    return plain.generate(*args, **settings)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        pytest.param(9, {"max_new_tokens": 2}, marks=pytest.mark.exhaustive),
        (1, {"do_sample": True, "seed": 0, "repetition_penalty": 1.5}),
        (1, {"num_beams": 2}),
        (2, {"sliding_window": True, "window_stride": 3}),
    ],
    ids=str,
)
def test_generate_gives_the_modules_tokens(rows, settings):
    model, settings = tiny_gpt(n_layer=1, n_positions=9).to(DEVICE), {"max_new_tokens": 4} | settings
    ids = ids_below(VOCAB, rows, 8 if "sliding_window" in settings else 5)
    mask = torch.ones_like(ids)
    mask[-1, :2] = 0
    assert torch.equal(model.generate(ids, mask, **settings), plainly(model, ids, mask, **settings))
    assert model in kept._KEPT


def test_nan_weights_are_an_error(model):
    model.transformer.positions_embed.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match="hold NaN"):
        model.generate(ids_below(VOCAB, 1, 3), max_new_tokens=3)


@pytest.mark.unchecked
def test_kept_buffers_never_serve_stale_weights(model):
    ids, other = ids_below(VOCAB, 1, 3), tiny_gpt(n_layer=1).to(DEVICE)

    def optimizer_step():
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        torch.optim.SGD(model.parameters(), lr=0.3).step()

    def write_data():
        model.transformer.h[0].ln_2.weight.data.neg_()

    def untie():
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))

    with torch.inference_mode():
        last = model.generate(ids, max_new_tokens=2)
    buffers = kept._KEPT[model]
    for change in (lambda: model.load_state_dict(other.state_dict()), optimizer_step, write_data, untie):
        change()
        found = model.generate(ids, max_new_tokens=2)
        assert torch.equal(found, plainly(model, ids, max_new_tokens=2)) and not torch.equal(found, last)
        assert (kept._KEPT[model] is buffers) == (change is not untie)
        last = found
    model.half().generate(ids, max_new_tokens=1)
    assert kept._KEPT[model].weights.dtype == torch.float16


@pytest.mark.unchecked
def test_kept_buffers_are_no_part_of_the_model():
    model, ids = tiny_gpt(n_layer=1).to(DEVICE), ids_below(VOCAB, 1, 2)
    size = len(pickle.dumps(model))
    model.generate(ids, max_new_tokens=2)
    assert abs(len(pickle.dumps(model)) - size) < 100 and copy.deepcopy(model) not in kept._KEPT
    buffers = weakref.ref(kept._KEPT[model].weights)
    model.release_decode_buffers()
    assert buffers() is None
    model.generate(ids, max_new_tokens=1, cuda_graph=False)
    assert model not in kept._KEPT
    model.generate(ids, max_new_tokens=2)
    alive = [weakref.ref(each) for each in (model, model.lm_head.weight, kept._KEPT[model].weights)]
    del model
    gc.collect()
    assert not any(each() is not None for each in alive)


@pytest.mark.unchecked
def test_two_streams_at_once_do_not_share_a_cache(model):
    prompts = ids_below(VOCAB, 2, 1, 3)
    model.generate(prompts[0], max_new_tokens=1)
    found = [torch.cat(pair) for pair in zip(*(model.stream(ids, max_new_tokens=3) for ids in prompts), strict=True)]
    assert torch.equal(torch.stack(found, 1), plainly(model, prompts[:, 0], max_new_tokens=3)[:, 3:])


def test_only_so_many_caches_are_kept(model, monkeypatch):
    monkeypatch.setattr(kept, "_CACHE_TOKENS", 24 * 6)
    buffers = kept._Buffers(DecodeWeights(read_model(model, model.lm_head.weight.device), FP32))
    first = buffers.decoder(1, 5, graphed=False)
    for rows, capacity, held in [(2, 5, [1, 2]), (1, 24, [2, 1]), (4, 5, [1, 4]), (40, 5, [40]), (40, 9, [40])]:
        decoder = buffers.decoder(rows, capacity, graphed=False)
        assert (
            list(buffers.decoders) == held and decoder.cache.capacity >= capacity and (decoder is first) == (rows == 1)
        )
    assert decoder.cache.capacity == 16


def test_a_cpus_logits_may_be_changed_in_place():
    decoder = cpu.CpuDecoder(read_model(tiny_gpt(), torch.device("cpu")), rows=1, capacity=4, steps=1)
    ids = torch.ones(1, 2, dtype=torch.long)
    assert not any(logits.zero_().any() for logits in (decoder.prefill(ids), decoder.step(ids[:, 0])))


def test_what_the_kernels_would_misread_is_refused(model):
    params, decoder = read_model(model, model.lm_head.weight.device), decoder_for(model, 2, torch.float32)
    (block,), weights = params.blocks, DecodeWeights(params, FP32)
    with pytest.raises(ValueError, match=r"has shape \[1\]; it must be \[32\]"):
        weights.load(params._replace(blocks=[block._replace(ln_1=block.ln_1._replace(bias=normal(1)))]))
    assert params.is_decodable() and params._replace(config=params.config._replace(recompute_gelu=True)).is_decodable()
    for change in ({"lora": LoRA(*normal(2, 1, 1))}, {"bias": None}, {"transposed": True}):
        assert not params._replace(blocks=[block._replace(attn_proj=block.attn_proj._replace(**change))]).is_decodable()
    for change in ({"causal": False}, {"activation": "relu"}):
        assert not params._replace(config=params.config._replace(**change)).is_decodable()
    with pytest.raises(ValueError, match=r"ids has shape \[3\]"):
        decoder.step(ids_below(VOCAB, 3))
    with pytest.raises(ValueError, match="makes 25 tokens; the cache has room for 24"):
        decoder.prefill(ids_below(VOCAB, 2, 25))
    with pytest.raises(ValueError, match="capacity 25"):
        KernelDecoder(weights, rows=1, capacity=25)


def test_a_model_that_the_kernels_cannot_take_does_without(monkeypatch):
    wide_heads = gpt1.GPT(gpt1.Config(VOCAB, 8, n_embd=136, n_layer=1, n_head=1)).to(DEVICE)
    monkeypatch.setenv("GPT1_BACKEND", "auto")
    ids = ids_below(VOCAB, 1, 2)
    assert torch.equal(wide_heads.generate(ids, max_new_tokens=2), plainly(wide_heads, ids, max_new_tokens=2))
    monkeypatch.setenv("GPT1_DISABLE", "decode")
    (model := tiny_gpt(n_layer=1).to(DEVICE)).generate(ids, max_new_tokens=2)
    assert wide_heads not in kept._KEPT and model not in kept._KEPT


@pytest.mark.unchecked
@pytest.mark.parametrize("fault", [None, "wrong", "nan", "raises"])
def test_a_variant_is_timed_only_if_it_agrees_and_the_trial_leaves_no_trace(fault, model, monkeypatch):
    decoder, ids, notices, step = decoder_for(model, 1, BF16), ids_below(VOCAB, 1, 4), [], KernelDecoder.step
    decoder.prefill(ids[:, :3])
    filled = [each[:, :, :3].clone() for each in decoder.cache.layers[0]]

    def faulty(decoder, ids):
        logits = step(decoder, ids)
        return logits if decoder.variant == "cublas" else logits * {None: 1, "wrong": 1.2, "nan": torch.nan}[fault]

    monkeypatch.setattr(KernelDecoder, "step", faulty)
    monkeypatch.setattr(trial, "notice", notices.append)
    monkeypatch.setattr(trial, "TRIAL_FROM", 0)
    monkeypatch.setattr(tuning, "choose", lambda name, _, candidates, prepare: candidates[prepare() is not None])
    trial.choose_variant(decoder, ids[:, 3], graphed=lambda step: step)
    assert (decoder.variant == "cublas") == (fault is not None) == bool(notices)
    assert decoder.cache.lengths.tolist() == [3]
    assert all(map(torch.equal, (each[:, :, :3] for each in decoder.cache.layers[0]), filled))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "steps"),
    [
        pytest.param({"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": VOCAB}, 4, id="small"),
        pytest.param({}, 200, id="the paper's", marks=pytest.mark.large),
    ],
)
def test_overlapped_launches_give_the_same_logits_to_the_bit(sizes, steps):
    """In a graph, where the launches are closest together. Both sum in the same order, so any difference is a race."""
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("launches overlap from Hopper on")
    model = scramble(gpt1.GPT(gpt1.Config(**sizes))).cuda()
    ids, logits = ids_below(VOCAB, 2, 63 + steps), []
    for variant in ("few_rows", "overlapped"):
        decoder = decoder_for(model, 2, FP16, capacity=512)
        decoder.variant, step = variant, Graphed(decoder.step)
        decoder.prefill(ids[:, :63])
        logits.append(torch.stack([step(column).clone() for column in ids[:, 63:].unbind(1)]))
    assert torch.equal(*logits)


@pytest.mark.gpu
def test_every_variant_passes_its_trial_as_a_graph(monkeypatch):
    decoder, ids = decoder_for(tiny_gpt(n_positions=512).cuda(), 2, FP16, capacity=512), ids_below(VOCAB, 2, 4)
    decoder.prefill(ids[:, :3])
    monkeypatch.setattr(trial, "TRIAL_FROM", 0)
    monkeypatch.setattr(tuning, "choose", lambda name, _, candidates, prepare: candidates[prepare() is not None])
    trial.choose_variant(decoder, ids[:, 3], Graphed)
    can_overlap = devices.hardware(decoder.params.head.device).family in ("hopper", "blackwell")
    assert decoder.variant == ("overlapped" if can_overlap else "few_rows") and decoder.cache.lengths.tolist() == [3, 3]
