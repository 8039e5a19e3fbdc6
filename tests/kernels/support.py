"""Inputs for each op, the accuracy rule as an assertion, and the masks that the kernels draw."""

import copy

import pytest
import torch
from einops import rearrange

import gpt1
import gpt1_kernels
from gpt1_kernels import reference
from gpt1_kernels.common.dropout import KEEP_ALL, Dropout, draw_seed, keep_threshold
from gpt1_kernels.testing.accuracy import compare

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
OPS = ["causal_attention", "bias_gelu", "residual_layer_norm", "linear_cross_entropy", "embedding"]
NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}
SMALL_MODEL = gpt1.Config(vocab_size=100, n_positions=70, n_embd=48, n_layer=3, n_head=2, **NO_DROPOUT)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "fp16", "bf16"])
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
attention_kernels = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="attention runs on SDPA here"
)
each_op = pytest.mark.parametrize(
    "op", [pytest.param(op, marks=[attention_kernels] * ("attention" in op)) for op in ("attention", *OPS)]
)


def normal(*shape):
    return torch.randn(shape).to(DEVICE)


def ids_below(limit, *shape):
    return torch.randint(limit, shape).to(DEVICE)


def runs(*lengths):
    """Document ids that alternate, so that only adjacency tells documents apart."""
    return torch.cat([torch.full((length,), i % 2) for i, length in enumerate(lengths)]).to(DEVICE)


def inputs_for(op, batch=2, length=9, width=32, vocab=50):
    if op == "attention":
        return {name: normal(batch, length, 2, width // 2) for name in "qkv"}
    if op == "causal_attention":
        return {"qkv": normal(batch, length, 3, 2, width // 2)}
    if op == "bias_gelu":
        return {"x": 2 * normal(batch, length, width), "bias": normal(width)}
    if op == "residual_layer_norm":
        rows = {name: normal(batch, length, width) for name in ("x", "residual")}
        return rows | {name: normal(width) for name in ("weight", "bias", "x_bias")}
    if op == "linear_cross_entropy":
        hidden, weight = normal(batch * length, width), 2 * normal(vocab, width) / width**0.5
        return {"hidden": hidden, "weight": weight, "labels": ids_below(vocab, batch * length)}
    return {
        "ids": ids_below(vocab, batch, length),
        "tokens": normal(vocab, width),
        "positions": normal(length + 3, width),
    }


def as_leaves(inputs):
    return {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}


def assert_ok(errors):
    assert not [f"{error.name}: {error.fused:.2e} is over {error.limit:.2e}" for error in errors if not error.ok]


def assert_accurate(op, inputs, dtype=torch.float32, **options):
    assert_ok(compare(getattr(gpt1_kernels, op), getattr(reference, op), inputs, dtype, **options))


def assert_accurate_with_dropout(op, inputs, dtype, p, mask, **options):
    """`mask` is the one that follows `torch.manual_seed(1)`."""

    def fused(**arguments):
        torch.manual_seed(1)
        return getattr(gpt1_kernels, op)(**arguments, dropout_p=p)

    def plain(**arguments):
        return getattr(reference, op)(**arguments, dropout_mask=mask)

    assert_ok(compare(fused, plain, inputs, dtype, **options))


def model_gradients(model, ids, dtype, **masks):
    with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
        loss = model(ids, labels=ids, **masks).loss
    (1024 * loss).backward()  # as a loss scale would, for fp16
    grads = {}
    for name, parameter in model.named_parameters():
        assert parameter.grad.dtype == parameter.dtype
        parts = parameter.grad.double().chunk(3 if "c_attn" in name else 1, -1)
        grads |= {f"{name} {i}": part for i, part in enumerate(parts)}
    return grads


class RoundsAsFlashAttention(torch.autograd.Function):
    """Attention in fp32, rounded where any flash attention rounds: delta, too, comes from the rounded output."""

    @staticmethod
    def forward(ctx, qkv, masks):
        with torch.autocast(DEVICE.type, enabled=False):
            weights = reference.attention_weights(qkv.float(), **masks)
            out = reference.weigh_values(weights.to(qkv.dtype).float(), qkv.float()).to(qkv.dtype)
        ctx.save_for_backward(qkv, weights, out)
        return out

    @staticmethod
    def backward(ctx, grad):
        qkv, weights, out = ctx.saved_tensors
        q, k, v, out, grad = (x.float().transpose(1, 2) for x in (*qkv.unbind(2), out, grad))
        delta = (grad * out).sum(-1, keepdim=True)
        grad_scores = (weights * (grad @ v.mT - delta)).to(qkv.dtype).float() * q.shape[-1] ** -0.5
        grads = grad_scores @ k, grad_scores.mT @ q, weights.to(qkv.dtype).float().mT @ grad
        return torch.stack(grads, 2).transpose(1, 3).to(qkv.dtype), None


def round_as_flash_attention(attn, masks):
    """Replaces what lies between the module's two projections."""
    made = []
    attn.c_attn.register_forward_hook(lambda _, __, qkv: made.append(qkv.unflatten(-1, (3, attn.n_head, -1))))
    attn.c_proj.register_forward_pre_hook(lambda *_: RoundsAsFlashAttention.apply(made.pop(), masks).flatten(-2))


def assert_model_is_accurate(config, ids, dtype, cast_weights=False, **masks):
    """Against float64: twice eager's error over all gradients, and three times for any one, with Q, K and V apart.

    Q's may instead be three times that of a model which rounds as flash attention does. Where keys and values share
    an offset, the rounding of delta does not cancel in it, as it does under CUDA's autocast, whose softmax is fp32.
    """
    eager = gpt1.GPT(config, fused=False).to(DEVICE)
    for parameter in eager.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)  # no gain of one or bias of zero to hide behind
    eager.to(dtype if cast_weights else torch.float32)
    fused, flash, exact = copy.deepcopy(eager), copy.deepcopy(eager), copy.deepcopy(eager).double()
    fused.transformer.fused = True
    for block in flash.transformer.h:
        round_as_flash_attention(block.attn, masks)
    true = model_gradients(exact, ids, None, **masks)

    def errors(model):
        grads = model_gradients(model, ids, None if cast_weights else dtype, **masks)
        return {name: float((grad - true[name]).norm()) for name, grad in grads.items()}

    ours, theirs = errors(fused), errors(eager)
    assert torch.tensor(list(ours.values())).norm() <= 2 * torch.tensor(list(theirs.values())).norm()
    for name, error in errors(flash).items():
        if "c_attn" in name and name.endswith(" 0"):
            theirs[name] = max(theirs[name], error)
    assert not {name: ours[name] / theirs[name] for name in true if not ours[name] <= 3 * theirs[name]}


def _bits(p, site, rows, width, seed):
    """[rows, width, 32] factors: 0, or 1 over the keep probability."""
    from gpt1_kernels.common.dropout_bits import draw_words

    torch.manual_seed(seed)
    keep = keep_threshold(p)
    words = draw_words(Dropout(draw_seed(DEVICE, keep), site, keep), rows=rows, width=width)
    return (words[..., None] >> torch.arange(32, device=DEVICE) & 1).double() * (KEEP_ALL / keep if keep else 0)


def row_mask(shape, p, site=0, seed=1):
    """The mask of LayerNorm and the embedding."""
    from gpt1_kernels.common.rows import piece_width

    bits = _bits(p, site, torch.Size(shape[:-1]).numel(), piece_width(shape[-1]) // 8, seed)
    return rearrange(bits, "row word (piece j) -> row (piece word j)", j=8)[:, : shape[-1]].reshape(shape)


def attention_mask(batch, length, heads, dtype, p, site=0, seed=1, causal=True, max_document_length=None):
    """[B, H, query, key]. With only a causal mask, tiles above the diagonal are never drawn, and are zero here."""
    block = 32 if dtype == torch.float32 else 64
    tiles = -(-length // block)
    if causal and not max_document_length:
        i, j = torch.tril_indices(tiles, tiles, device=DEVICE)
        drawn, slot = len(i), torch.arange(len(i), device=DEVICE)
    else:
        band = min(tiles, -(-((max_document_length or length) - 1) // block) + 1)
        i, j = torch.ones(tiles, tiles, device=DEVICE).nonzero().t()
        drawn, slot = tiles * band, i * band + j % band
    bits = _bits(p, site, batch * heads * drawn, 2 * block, seed)[..., : block // 2]
    mask = bits.new_zeros(batch, heads, tiles, tiles, block, block)
    order = "(b h tile) (w r t) (n a e) -> b h tile (w a r) (n t e)"
    mask[:, :, i, j] = rearrange(bits, order, b=batch, h=heads, r=8, t=4, a=2, e=2)[:, :, slot]
    return rearrange(mask, "b h i j query key -> b h (i query) (j key)")[..., :length, :length]
