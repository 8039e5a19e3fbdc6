import pytest
import torch

from gpt1_kernels import causal_attention
from tests.kernels.support import (
    DEVICE,
    assert_accurate,
    assert_accurate_with_dropout,
    attention_kernels,
    attention_mask,
    each_dtype,
    interpreted,
    normal,
    runs,
)


@each_dtype
@pytest.mark.parametrize("length", [1, 7, 17, 64, 129])
def test_lengths(length, dtype):
    assert_accurate("causal_attention", {"qkv": normal(2 if length < 64 else 1, length, 3, 2, 16)}, dtype)


def test_the_models_own_shape_less_one():
    assert_accurate("causal_attention", {"qkv": normal(1, 511, 3, 1, 64)}, torch.bfloat16)


@pytest.mark.parametrize("size", [8, 20, 32, 48, 96, 128])
def test_head_sizes(size):
    assert_accurate("causal_attention", {"qkv": normal(1, 70, 3, 2, size)}, torch.bfloat16)


@each_dtype
def test_scores_far_from_zero(dtype):
    assert_accurate("causal_attention", {"qkv": 6 * normal(1, 70, 3, 2, 32)}, dtype)


@pytest.mark.parametrize(("scale", "dtype"), [(1.0, torch.float32), (0.03, torch.bfloat16)])
def test_a_scale(scale, dtype, backend):
    qkv = normal(1, 70, 3, 1, 16)
    assert_accurate("causal_attention", {"qkv": qkv}, dtype, scale=scale)
    assert_accurate("causal_attention", {"qkv": qkv[:, :9], "document_ids": runs(4, 5)[None]}, dtype, scale=scale)


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf, torch.nan])
def test_a_bad_scale_is_named(scale):
    with pytest.raises(ValueError, match=f"scale is {scale}"):
        causal_attention(normal(1, 2, 3, 1, 16), scale=scale)


def test_a_scale_that_would_not_learn_is_refused(backend):
    with pytest.raises(TypeError, match="scale is a tensor"):
        causal_attention(normal(1, 2, 3, 1, 16), scale=torch.tensor(0.5, requires_grad=True))


@interpreted
@pytest.mark.parametrize("mask", [[0.0, 0.0, 0.0], [0.0, 0.0, -torch.inf], [0.0, -1e4, -1e4], [0, 0, -10_000]])
def test_an_additive_mask_is_refused(mask, backend):
    with pytest.raises(ValueError, match="not additive"):
        causal_attention(normal(1, 3, 3, 1, 16), key_mask=torch.tensor([mask]))


@each_dtype
def test_padding_masks(backend, dtype):
    key_mask = torch.tensor([[0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]], device=DEVICE)
    qkv = normal(3, 4, 3, 2, 16)
    assert_accurate("causal_attention", {"qkv": qkv, "key_mask": key_mask}, dtype)
    out = causal_attention(qkv.to(dtype), key_mask=key_mask)
    assert not out[0, :2].any() and not out[2].any()


def test_padding_that_covers_whole_tiles():
    position = torch.arange(150, device=DEVICE)
    key_mask = torch.stack([position >= 140, position < 10])
    assert_accurate("causal_attention", {"qkv": normal(2, 150, 3, 1, 16), "key_mask": key_mask}, torch.bfloat16)


@each_dtype
def test_packed_documents_with_padding(backend, dtype):
    document_ids = torch.stack([runs(64, 1, 70, 15), runs(3, 147)])
    inputs = {"qkv": normal(2, 150, 3, 1, 16), "document_ids": document_ids, "key_mask": normal(2, 150) < 1}
    assert_accurate("causal_attention", inputs, dtype)


@attention_kernels
@pytest.mark.filterwarnings("ignore:All-NaN")
def test_tiles_of_other_documents_are_never_read():
    qkv = normal(1, 192, 3, 1, 16).bfloat16()
    qkv[:, :64] = qkv[:, 128:] = torch.nan
    alone = qkv[:, 64:128].clone().requires_grad_()
    out = causal_attention(qkv.requires_grad_(), document_ids=runs(64, 64, 64)[None])[:, 64:128]
    expected = causal_attention(alone)
    (out.sum() + expected.sum()).backward()
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(qkv.grad[:, 64:128], alone.grad)


@attention_kernels
@each_dtype
@pytest.mark.parametrize("p", [0.1, 0.6])
def test_dropout(dtype, p):
    batch, length, heads = (2, 70, 2) if p == 0.1 else (1, 130, 1)
    inputs = {"qkv": normal(batch, length, 3, heads, 16)}
    if p == 0.6:
        inputs["document_ids"] = runs(20, 110)[None]
    assert_accurate_with_dropout("causal_attention", inputs, dtype, p, attention_mask(batch, length, heads, dtype, p))


def test_dropping_everything_gives_zeros():
    qkv = normal(1, 9, 3, 1, 16).requires_grad_()
    out = causal_attention(qkv, dropout_p=1.0)
    out.sum().backward()
    assert not out.any() and not qkv.grad.any()
