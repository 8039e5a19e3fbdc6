"""`attention`: Q, K and V apart, under either mask. What it shares with `causal_attention` is tested there."""

import pytest
import torch
import torch.nn.functional as F

from gpt1_kernels import attention, causal_attention, reference
from gpt1_kernels.common import cpu_dropout
from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.ops.attention.spans import make_spans
from tests.kernels.support import (
    DEVICE,
    as_leaves,
    assert_accurate,
    assert_accurate_with_dropout,
    attention_kernels,
    attention_mask,
    each_dtype,
    interpreted,
    normal,
    runs,
)

each_mask = pytest.mark.parametrize("causal", [False, True], ids=["bidirectional", "causal"])


def apart(*shape):
    return {name: normal(*shape) for name in "qkv"}


@each_mask
def test_the_reference_is_pytorchs(causal):
    q, k, v = normal(3, 2, 9, 2, 16).double()
    expected = F.scaled_dot_product_attention(*[x.transpose(1, 2) for x in (q, k, v)], is_causal=causal, scale=0.7)
    torch.testing.assert_close(reference.attention(q, k, v, causal=causal, scale=0.7), expected.transpose(1, 2))


def test_the_result_is_contiguous_whatever_the_inputs(backend):
    q, k, v = normal(3, 2, 2, 9, 16).transpose(2, 3)
    assert attention(q, k, v).is_contiguous()


@pytest.mark.parametrize(("length", "size"), [(1, 16), (7, 20), (64, 16), (128, 32), (129, 16)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_lengths(length, size, dtype):
    assert_accurate("attention", apart(*((2, length, 2) if length < 64 else (1, length, 1)), size), dtype)


def test_causal_attention_gives_the_same_bits(backend):
    qkv, upstream, results = normal(1, 70, 3, 2, 16).bfloat16().requires_grad_(), normal(1, 70, 2, 16), []
    for op in (causal_attention, lambda qkv, **options: attention(*qkv.unbind(2), causal=True, **options)):
        torch.manual_seed(1)
        out = op(qkv, dropout_p=0.2)
        results.append([out, *torch.autograd.grad(out, qkv, upstream.to(out))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@attention_kernels
def test_each_input_is_read_where_it_lies(monkeypatch):
    from gpt1_kernels.ops.attention import forward

    q, k = normal(2, 2, 9, 16).transpose(1, 2), normal(2, 9, 3, 2, 16)[:, :, 1]
    v = normal(9, 2, 1, 16).transpose(0, 1).expand(2, 9, 2, 16)  # one head of values for all
    launch, seen = forward.attention_forward_kernel, {}
    monkeypatch.setattr(forward, "attention_forward_kernel", lambda **args: seen.update(args) or launch(**args))
    assert_accurate("attention", {"q": q, "k": k, "v": v})
    assert [seen[name].data_ptr() for name in ("qkv", "k", "v")] == [x.data_ptr() for x in (q, k, v)]


@each_dtype
def test_a_padded_query_attends_and_one_with_no_key_gives_zeros(backend, dtype):
    inputs = apart(3, 4, 1, 16) | {"key_mask": torch.tensor([[0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]], device=DEVICE)}
    assert_accurate("attention", inputs, dtype)
    out = attention(**inputs)
    assert out[:2].all() and not out[2].any()


@each_mask
def test_packed_documents_with_padding(backend, causal):
    """The second row has a tile of padded queries, whose document goes on in the next tile."""
    key_mask = torch.stack([normal(150) < 1, torch.arange(150, device=DEVICE) >= 135])
    masks = {"document_ids": torch.stack([runs(64, 1, 70, 15), runs(3, 147)]), "key_mask": key_mask}
    assert_accurate("attention", apart(2, 150, 1, 16) | masks, torch.bfloat16, causal=causal)


@each_mask
@pytest.mark.parametrize("padding", [False, True])
@pytest.mark.parametrize("way", ["pieces", "windows"])
def test_without_triton_a_long_row_is_never_squared(causal, padding, way, monkeypatch):
    monkeypatch.setenv("GPT1_BACKEND", "torch")
    if way == "windows":
        monkeypatch.setattr(cpu_dropout, "is_eager_cpu", lambda _: False)
    sdpa, key_counts = F.scaled_dot_product_attention, []
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *x, **more: key_counts.append(x[1].shape[2]) or sdpa(*x, **more)
    )
    inputs = apart(1, 305, 2, 8) | {"document_ids": runs(70, 1, 2, 30, 69, 70, 3, 60)[None]}
    if padding:
        inputs["key_mask"] = normal(1, 305) < 0
        inputs["key_mask"][0, 70:73] = False
    assert_accurate("attention", inputs, causal=causal, max_document_length=70)
    assert max(key_counts) <= (70 if way == "pieces" and DEVICE.type == "cpu" else 210)


@attention_kernels
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_tiles_of_other_documents_are_never_read():
    inputs = {name: x.bfloat16() for name, x in apart(1, 192, 1, 16).items()}
    for x in inputs.values():
        x[:, :64] = x[:, 128:] = torch.nan
    inputs, alone = as_leaves(inputs), as_leaves({name: x[:, 64:128] for name, x in inputs.items()})
    out, expected = attention(**inputs, document_ids=runs(64, 64, 64)[None])[:, 64:128], attention(**alone)
    (out.sum() + expected.sum()).backward()
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close([x.grad[:, 64:128] for x in inputs.values()], [x.grad for x in alone.values()])


@attention_kernels
def test_dropout():
    mask = attention_mask(2, 70, 2, torch.float16, 0.2, causal=False)
    assert_accurate_with_dropout("attention", apart(2, 70, 2, 16), torch.float16, 0.2, mask)


@attention_kernels
@each_mask
def test_dropout_with_a_bound_on_the_documents(causal):
    """The third document spans three of the seven tiles, which is the most that its length allows."""
    options = {"causal": causal, "max_document_length": 34}
    inputs = apart(1, 200, 1, 16) | {"document_ids": runs(30, 33, 34, 34, 1, 34, 34)[None]}
    mask = attention_mask(1, 200, 1, torch.float32, 0.5, **options)
    assert_accurate_with_dropout("attention", inputs, torch.float32, 0.5, mask, **options)
    assert not torch.equal(mask[0, 0, 64:96, 32:64], mask[0, 0, 64:96, 96:128])


def test_with_a_bound_the_keep_bits_grow_with_the_row_and_not_its_square():
    from gpt1_kernels.ops.attention.forward import forward

    tokens, heads, meta = 32 * 512, 12, torch.device("meta")
    qkv = torch.empty(1, tokens, 3, heads, 64, dtype=torch.bfloat16, device=meta)
    output = forward(
        qkv=qkv, spans=None, dropout=Dropout.draw(0.1, meta), sm_scale=1.0, causal=False, max_document_length=512
    )
    assert 8 * output.keep_bits.nbytes <= heads * tokens * (512 + 64)


@attention_kernels
@pytest.mark.parametrize("masked", [False, True])
def test_a_packed_bidirectional_gradient_and_its_bias_sums(masked):
    """As the fused block calls it. Scores are far below zero, where a key past the row's end would dominate."""
    from gpt1_kernels.ops.attention.backward import backward
    from gpt1_kernels.ops.attention.forward import forward

    qkv, upstream = normal(1, 40, 3, 2, 16), normal(1, 40, 2, 16)
    qkv[:, :, 0] += 1
    qkv[:, :, 1] -= 3
    ids = runs(5, 35)[None] if masked else None
    shared = {"qkv": qkv, "spans": make_spans(None, ids), "sm_scale": 0.25, "causal": False}
    dropout = Dropout.draw(0.0, DEVICE)
    output = forward(dropout=dropout, **shared)
    grads = backward(grad=upstream, output=output, keep_threshold=dropout.keep_threshold, sum_bias=True, **shared)
    exact = qkv.double().requires_grad_()
    reference.attention(*exact.unbind(2), document_ids=ids).backward(upstream.double())
    expected = [exact.grad.float(), exact.grad.sum((0, 1)).flatten().float()]
    torch.testing.assert_close([grads.qkv, grads.bias_partial.sum(0)], expected, rtol=1e-4, atol=1e-4)


@interpreted
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"q": normal(9, 2, 16)}, r"q has shape \[9, 2, 16\]; it must be \[batch, length, heads"),
        ({"k": normal(1, 8, 2, 16)}, r"k has shape \[1, 8, 2, 16\]; it must be \[1, 9, 2, 16\]"),
        ({"v": normal(1, 9, 2, 16).half()}, "float32 and v torch.float16"),
        ({"max_document_length": 0}, "max_document_length is 0"),
        ({"document_ids": runs(4, 5)[None], "max_document_length": 4}, "holds 1; with max_document_length=4"),
    ],
)
def test_bad_input_is_named(change, words, backend):
    with pytest.raises((ValueError, TypeError), match=words):
        attention(**apart(1, 9, 2, 16) | change)


@pytest.mark.gpu
@attention_kernels
@pytest.mark.parametrize("documents", [3, pytest.param(32, marks=pytest.mark.large)])
def test_berts_heads_on_a_packed_row(documents):
    longest, heads = (64, 1) if documents == 3 else (128, 12)
    ids = runs(*torch.randint(longest // 2, longest + 1, (documents,)).tolist())[None]
    mask = attention_mask(1, ids.shape[1], heads, torch.bfloat16, 0.3, causal=False, max_document_length=longest)
    inputs = apart(*ids.shape, heads, 64) | {"document_ids": ids}
    assert_accurate_with_dropout("attention", inputs, torch.bfloat16, 0.3, mask, max_document_length=longest)
