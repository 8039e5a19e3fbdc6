"""With `query_mask`, the blocks leave the padding out, and give what the padded form gives."""

import contextlib
import functools

import pytest
import torch

import gpt1_kernels
from gpt1_kernels import reference
from gpt1_kernels.block import packing
from gpt1_kernels.support import can_read_back, static_shapes
from gpt1_kernels.testing import compare
from tests.kernels.stacks import Stack, gradients
from tests.kernels.support import DEVICE, as_leaves, assert_ok, attention_kernels

pytestmark = pytest.mark.unchecked
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=2e-4)


def rows(*lines):
    return torch.tensor([[int(digit) for digit in line] for line in lines], device=DEVICE)


# Padding on the right, on the left, in holes, everywhere and nowhere.
KEYS = rows("1110000000000000", "0000000000011111", "1001100010000100", "0000000000000000", "1111111111111111").bool()
QUERIES = rows(
    "1111100000000000", "0100000000000000", "0000000000000000", "0010000000000000", "0000000000000000"
).bool()
# In the third row, two documents with one id meet once the padding has left.
DOCUMENTS = rows("0011111111111111", "1111111111111222", "0110011100000000", "0000000000000000", "0000000111111111")


@pytest.fixture
def computed(monkeypatch):
    """How many positions each call computed."""
    sizes, packed = [], packing.packed

    def note(key_mask, *args, **options):
        found = packed(key_mask, *args, **options)
        sizes.append(key_mask.numel() if found.rows is None else len(found.rows))
        return found

    monkeypatch.setattr(packing, "packed", note)
    return sizes


@pytest.mark.parametrize(
    ("stack", "options"),
    [
        (Stack(2, apart=True, transposed=True, causal=False), {"query_mask": KEYS}),
        (Stack(1, causal=False), {"query_mask": QUERIES, "document_ids": DOCUMENTS, "max_tokens": 40}),
        (Stack(2, pre_norm=True), {"query_mask": QUERIES, "document_ids": DOCUMENTS, "recompute": True}),
    ],
    ids=["BERT", "masked queries, with a bound", "GPT-2 on documents"],
)
def test_any_mask_gives_what_the_padded_form_does(stack, options, backend, computed):
    inputs, kept = as_leaves(stack.inputs(*KEYS.shape)), (KEYS | options["query_mask"])[..., None]
    ours, theirs = [], []
    out = stack(gpt1_kernels, inputs, key_mask=KEYS, hidden_states=ours, **options)
    true = stack(reference, inputs, key_mask=KEYS, document_ids=options.get("document_ids"), hidden_states=theirs)
    close(ours, [state * kept for state in theirs])
    close(gradients(out, inputs), gradients(true * kept, inputs))
    is_rounded = backend == "triton" or DEVICE.type == "cuda"
    assert computed == [64 if is_rounded else options.get("max_tokens", int(kept.sum()))]


@attention_kernels
@pytest.mark.parametrize("causal", [False, True])
def test_dropout_over_several_tiles_equals_the_reference_on_the_same_row(causal):
    stack = Stack(1, causal=causal, attn_dropout_p=0.2, resid_dropout_p=0.1)
    mask = torch.arange(50, device=DEVICE) < torch.tensor([[50], [7], [45], [20]], device=DEVICE)
    inputs, tokens = (
        as_leaves(stack.inputs(*mask.shape)),
        packing.packed(mask, None, mask, max_tokens=None, few_sizes=True),
    )
    key_mask, document_ids = tokens.packed_masks()
    masks = stack.masks(1, 128, torch.float32, max_document_length=64)
    row = inputs | {"x": tokens.pack(inputs["x"])}
    true = tokens.output(stack(reference, row, key_mask=key_mask, document_ids=document_ids, dropout_masks=masks))
    close(gradients(stack(gpt1_kernels, inputs, key_mask=mask, query_mask=mask), inputs), gradients(true, inputs))


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("shapes", [contextlib.nullcontext, static_shapes])
def test_nan_in_the_padding_reaches_nothing(shapes, pre_norm, backend):
    stack = Stack(1, pre_norm=pre_norm, causal=False)
    clean = as_leaves(stack.inputs(*KEYS.shape))
    spoilt = as_leaves(clean | {"x": clean["x"].detach().masked_fill(~KEYS[..., None], torch.nan)})
    with shapes():
        out = stack(gpt1_kernels, spoilt, key_mask=KEYS, query_mask=KEYS, compute_copy=spoilt["x"])
    close(gradients(out, spoilt), gradients(stack(reference, clean, key_mask=KEYS) * KEYS[..., None], clean))


def test_attend_gets_the_padded_form(backend, computed):
    stack = Stack(1)
    inputs = stack.inputs(*KEYS.shape)

    def attend(layer, *qkv):
        return reference.attention(*qkv, causal=True, key_mask=KEYS)

    out = stack(gpt1_kernels, inputs, key_mask=KEYS, query_mask=KEYS, attend=attend)
    close(out, stack(reference, inputs, key_mask=KEYS) * KEYS[..., None])
    assert computed[0] < KEYS.numel()


def test_under_static_shapes_nothing_is_read_back_and_the_result_is_the_same(backend, computed, monkeypatch):
    stack = Stack(1, causal=False)
    run = functools.partial(stack, gpt1_kernels, stack.inputs(*KEYS.shape), key_mask=KEYS.long(), query_mask=QUERIES)
    unpadded = run()
    monkeypatch.delattr(packing, "count_kept")
    with static_shapes():
        assert not can_read_back(KEYS)
        close(run(), unpadded)
    assert can_read_back(KEYS) and computed[0] < computed[1] == KEYS.numel()


def test_a_compiled_stack_leaves_the_padding_out_for_any_bound(backend):
    stack, sizes = Stack(1, apart=True, causal=False), []
    mask = torch.arange(80, device=DEVICE) < torch.tensor([[30], [7], [20]], device=DEVICE)
    inputs = as_leaves(stack.inputs(*mask.shape))
    blocks = stack.blocks(inputs)

    def run(ops, **options):
        return ops.transformer_blocks(inputs["x"], blocks, stack.config, key_mask=mask, query_mask=mask, **options)

    def note_sizes(graph, _):
        sizes.append([node.kwargs["size"] for node in graph.graph.nodes if node.target is torch.nonzero_static])
        return graph

    compiled = torch.compile(run, fullgraph=True, backend=note_sizes)
    for bound in (57, 100, 150):
        close(gradients(compiled(gpt1_kernels, max_tokens=bound), inputs), gradients(run(reference), inputs))
    torch.compiler.reset()
    assert sizes[0] in ([57], [64]) and [len(each) for each in sizes] == [1, 1]  # the second graph takes any bound


@pytest.mark.parametrize("value", [False, True])
def test_a_batch_of_padding_alone_and_one_with_none(value, backend, computed):
    stack, mask = Stack(1, causal=False), torch.full_like(KEYS, value)
    inputs = as_leaves(stack.inputs(*KEYS.shape))
    out = stack(gpt1_kernels, inputs, key_mask=mask, query_mask=mask)
    close(gradients(out, inputs), gradients(stack(reference, inputs) * value, inputs))
    assert (computed == [mask.numel()]) == value


def test_an_additive_query_mask_is_refused():
    stack, keys = Stack(1), KEYS.cpu()
    inputs = {name: x.cpu() for name, x in stack.inputs(*KEYS.shape).items()}
    with pytest.raises(ValueError, match=r"query_mask holds .* not additive"):
        stack(gpt1_kernels, inputs, key_mask=keys, query_mask=torch.where(keys, 0, -torch.inf))


def test_a_broken_promise_is_an_error():
    with pytest.raises(ValueError, match="holds 29; max_tokens is too low"):
        packing.packed(KEYS.cpu(), None, KEYS.cpu(), max_tokens=20, few_sizes=True)


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="the choice is the host's, and a simulated GPU runs no TorchScript"
)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("max_tokens", [None, 8])
def test_a_trace_does_not_keep_its_own_batchs_count_or_a_bound_that_it_cannot_check(max_tokens, monkeypatch):
    monkeypatch.setenv("GPT1_BACKEND", "torch")
    stack = Stack(1, causal=False)
    inputs = stack.inputs(*KEYS.shape)

    def run(mask, x=inputs["x"], max_tokens=max_tokens):
        return stack(gpt1_kernels, inputs | {"x": x}, key_mask=mask, query_mask=mask, max_tokens=max_tokens)

    expected = run(KEYS, max_tokens=None)
    close(torch.jit.trace(lambda mask: run(mask), QUERIES)(KEYS), expected)
    close(torch.func.vjp(functools.partial(run, KEYS), inputs["x"])[0], expected)


def test_counts_round_up_to_few_sizes_and_waste_little():
    sizes = {count: packing._one_of_few(count) for count in range(16_385)}
    assert all(count <= size <= max(count + 64, 1.125 * count) for count, size in sizes.items())
    assert len(set(sizes.values())) <= 48


@pytest.mark.gpu
@pytest.mark.parametrize("max_tokens", [None, 40])
def test_a_graph_follows_each_replays_mask(max_tokens):
    stack, mask = Stack(2, apart=True, transposed=True, causal=False, adapted=("v",)), QUERIES.clone()
    inputs = as_leaves(stack.inputs(*KEYS.shape))
    blocks, upstream = stack.blocks(inputs), torch.randn_like(inputs["x"])

    def run(ops, **options):
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            out = ops.transformer_blocks(inputs["x"], blocks, stack.config, key_mask=mask, query_mask=mask, **options)
        return out.detach(), *torch.autograd.grad(out, [inputs["x"], inputs["v_0_a"], inputs["k_1_weight"]], upstream)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), static_shapes():
        run(gpt1_kernels, max_tokens=max_tokens)
    with torch.cuda.graph(graph, stream=stream):
        replayed = run(gpt1_kernels, max_tokens=max_tokens)
    mask.copy_(KEYS)
    graph.replay()
    for ours, true in zip(replayed, run(reference), strict=True):
        assert (ours - true).norm() < 0.01 * true.norm()


@attention_kernels
@pytest.mark.parametrize("pre_norm", [False, True])
def test_under_autocast_the_input_gets_the_gradients_of_its_copy_and_of_itself(pre_norm):
    stack = Stack(1, pre_norm=pre_norm)

    def run(ops, **inputs):
        out = stack(ops, inputs, key_mask=KEYS, query_mask=QUERIES, hidden_states=(states := []))
        return out + states[0]

    fused, plain = functools.partial(run, gpt1_kernels), functools.partial(run, reference)
    assert_ok(compare(fused, plain, stack.inputs(*KEYS.shape), torch.bfloat16, autocast=True))
