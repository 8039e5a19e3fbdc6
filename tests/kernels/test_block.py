"""The fused block, and the whole model on it."""

import pytest
import torch

import gpt1
from gpt1_kernels import reference
from gpt1_kernels.accuracy import compare
from gpt1_kernels.block import BlockSettings, BlockWeights, transformer_blocks
from tests.kernels.support import (
    DEVICE,
    NO_DROPOUT,
    SMALL_MODEL,
    assert_model_is_accurate,
    assert_ok,
    attention_mask,
    ids_below,
    normal,
    row_mask,
)

WIDTH, HEADS = 32, 2


def block_inputs(layers, batch, length):
    shapes = [(WIDTH, 3 * WIDTH), (3 * WIDTH,), (WIDTH, WIDTH), *[(WIDTH,)] * 3]
    shapes += [(WIDTH, 48), (48,), (48, WIDTH), *[(WIDTH,)] * 3]
    weights = {
        f"{name}_{layer}": 0.2 * normal(*shape) + (name in ("norm_1", "norm_2"))
        for layer in range(layers)
        for name, shape in zip(BlockWeights._fields, shapes, strict=True)
    }
    return {"x": normal(batch, length, WIDTH)} | weights


def as_blocks(weights):
    tensors = list(weights.values())
    return [BlockWeights(*tensors[start : start + 12]) for start in range(0, len(tensors), 12)]


@pytest.mark.parametrize(("attention_p", "residual_p"), [(0.2, 0.3), (0.0, 0.3), (0.2, 0.0)])
def test_two_blocks_with_dropout_equal_the_references_given_the_same_masks(attention_p, residual_p):
    def fused(x, **weights):
        torch.manual_seed(1)
        return transformer_blocks(x, as_blocks(weights), BlockSettings(HEADS, attention_p, residual_p, 1e-5, "none"))

    def plain(x, **weights):
        for layer, w in enumerate(as_blocks(weights)):
            mask = attention_mask(2, 20, HEADS, torch.float32, attention_p, 3 * layer) if attention_p else None
            first, second = (row_mask(x.shape, residual_p, 3 * layer + i) if residual_p else None for i in (1, 2))
            mixed = reference.causal_attention((x @ w.qkv + w.qkv_bias).unflatten(2, (3, HEADS, -1)), dropout_mask=mask)
            branch = mixed.flatten(2) @ w.mix + w.mix_bias
            x = reference.residual_layer_norm(branch, x, w.norm_1, w.norm_1_bias, dropout_mask=first)
            branch = reference.bias_gelu(x @ w.up, w.up_bias, approximate="none") @ w.down + w.down_bias
            x = reference.residual_layer_norm(branch, x, w.norm_2, w.norm_2_bias, dropout_mask=second)
        return x

    assert_ok(compare(fused, plain, block_inputs(2, 2, 20), torch.float32))


def test_frozen_inputs_and_a_second_backward():
    inputs = block_inputs(1, 1, 5)
    upstream = normal(1, WIDTH, 5).transpose(1, 2)

    def gradients(names):
        leaves = {name: x.detach().requires_grad_(name in names) for name, x in inputs.items()}
        wanted = [leaves[name] for name in names]
        out = transformer_blocks(leaves.pop("x"), as_blocks(leaves), BlockSettings(HEADS, 0, 0, 1e-5, "tanh"))
        torch.autograd.grad(out, wanted, upstream, retain_graph=True)
        return dict(zip(names, torch.autograd.grad(out, wanted, upstream), strict=True))

    everything = gradients(list(inputs))
    for names in (["x"], list(inputs)[1::2], list(inputs)[2::2]):
        torch.testing.assert_close(gradients(names), {name: everything[name] for name in names})


def test_a_weight_of_the_wrong_shape_is_named():
    x, *weights = block_inputs(1, 1, 5).values()
    block = BlockWeights(*weights)._replace(up_bias=normal(40))
    with pytest.raises(ValueError, match=r"up_bias has shape \[40\]; it must be \[48\]"):
        transformer_blocks(x, [block], BlockSettings(HEADS, 0, 0, 1e-5, "tanh"))


@pytest.mark.parametrize("cast_weights", [False, True], ids=["autocast", "cast"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_the_whole_model(dtype, cast_weights):
    assert_model_is_accurate(SMALL_MODEL, ids_below(100, 1, 70), dtype, cast_weights)


def test_the_whole_model_on_packed_documents_with_a_gpus_tiles(gpu_tiles):
    config = gpt1.Config(vocab_size=100, n_positions=40, n_embd=96, n_layer=2, n_head=2, **NO_DROPOUT)
    ids = ids_below(100, 2, 40)
    assert_model_is_accurate(config, ids, torch.bfloat16, document_ids=(ids < 10).cumsum(1))


@pytest.mark.exhaustive
@pytest.mark.unchecked
def test_twelve_layers_at_full_width():
    assert_model_is_accurate(gpt1.Config(vocab_size=500, **NO_DROPOUT), ids_below(500, 1, 64), torch.bfloat16)


@pytest.mark.gpu
def test_the_papers_model():
    assert_model_is_accurate(gpt1.Config(**NO_DROPOUT), ids_below(40_478, 4, 512), torch.bfloat16)


def test_the_backbones_output_is_rounded_only_where_the_head_alone_reads_it():
    model = gpt1.GPT(gpt1.Config(vocab_size=50, n_embd=WIDTH, n_layer=1, n_head=HEADS)).to(DEVICE).eval()
    ids, seen = ids_below(50, 1, 5), []
    with torch.autocast(DEVICE.type, torch.bfloat16):
        exact, rounded = (model.transformer(ids, for_matmul=flag).last_hidden_state for flag in (False, True))
        logits = model(ids).logits
        with model.transformer.register_forward_hook(lambda _, args, out: seen.append(out.last_hidden_state)):
            assert torch.equal(model(ids).logits, logits)
        with model.lm_head.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            model(ids)
    assert exact.dtype == torch.float32
    torch.testing.assert_close([rounded, *seen], [exact.bfloat16(), exact, exact], rtol=0, atol=0)
