"""The fused block, the composed one, and the whole model on them."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gpt1
import gpt1_kernels
from gpt1_kernels import reference
from gpt1_kernels.block.sites import sites_of
from gpt1_kernels.testing import compare
from tests.kernels.stacks import HEADS, INNER, SHAPES, WIDTH, Stack, gradients
from tests.kernels.support import (
    DEVICE,
    NO_DROPOUT,
    SMALL_MODEL,
    as_leaves,
    assert_model_is_accurate,
    assert_ok,
    attention_kernels,
    ids_below,
    normal,
)

APART = {"apart": True, "transposed": True}
STACKS = {
    "dropout": Stack(2, attn_dropout_p=0.2, resid_dropout_p=0.3, approximate="none"),
    "residual dropout": Stack(2, resid_dropout_p=0.3),
    "attention dropout": Stack(2, attn_dropout_p=0.2),
    "pre-norm": Stack(2, pre_norm=True, attn_dropout_p=0.2, resid_dropout_p=0.3),
    "pre-norm, no dropout": Stack(2, pre_norm=True),
    "LoRA with dropout": Stack(2, adapted=("qkv", "attn_proj", "fc", "mlp_proj"), lora_p=0.4),
    "pre-norm LoRA": Stack(1, pre_norm=True, adapted=("qkv", "mlp_proj"), resid_dropout_p=0.3),
    "DistilBERT": Stack(2, **APART, causal=False, attn_dropout_p=0.2, resid_dropout_p=0.3, attn_proj_dropout_p=0.0),
    "LoRA on Q and V": Stack(1, **APART, causal=False, adapted=("q", "v"), lora_p=0.4),
    "apart, [in, out], K unbiased": Stack(1, apart=True, unbiased=("k",), adapted=("k",), attn_proj_dropout_p=0.3),
    "no biases": Stack(2, transposed=True, unbiased=(*SHAPES, "ln_1", "ln_2")),
}


@attention_kernels
@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_blocks_equal_the_reference_given_the_same_masks(stack):
    masks = stack.masks(2, 20, torch.float32)
    fused, plain = lambda **x: stack(gpt1_kernels, x), lambda **x: stack(reference, x, dropout_masks=masks)
    assert_ok(compare(fused, plain, stack.inputs(2, 20), torch.float32))


def test_the_reference_reads_every_layout_alike():
    """The others are held to the reference, and its packed form to PyTorch's own encoder."""
    packed, apart = Stack(1, adapted=("qkv",)), Stack(1, **APART, adapted=("q", "k", "v"))
    inputs = packed.inputs(2, 5)
    others = {name: x.t() if name.endswith("weight") else x for name, x in inputs.items()}
    for i, name in enumerate("qkv"):
        others |= {f"{name}_0_{part}": others[f"qkv_0_{part}"].chunk(3)[i] for part in ("weight", "bias", "b")}
        others[f"{name}_0_a"] = inputs["qkv_0_a"]
    torch.testing.assert_close(apart(reference, others), packed(reference, inputs))


@pytest.mark.unchecked
@pytest.mark.parametrize("pre_norm", [False, True])
def test_hidden_states_are_the_blocks_inputs_and_take_gradients(pre_norm, backend):
    """The output gets no gradient, so a pre-norm block has only that of its residual."""
    stack = Stack(2, pre_norm=pre_norm)

    def states(ops, **inputs):
        stack(ops, inputs, hidden_states=(found := []))
        assert len(found) == 2 and torch.equal(found[0], inputs["x"])
        return found[1]

    fused, plain = functools.partial(states, gpt1_kernels), functools.partial(states, reference)
    assert_ok(compare(fused, plain, stack.inputs(1, 5), torch.bfloat16, autocast=True))


@pytest.mark.parametrize("approximate", ["tanh", "none"])
def test_inference_gives_the_bits_of_a_pass_with_gradients(approximate, backend):
    stack = Stack(2, approximate=approximate)
    inputs = as_leaves(stack.inputs(1, 5))
    with torch.inference_mode():
        inferred = stack(gpt1_kernels, inputs)
    assert torch.equal(inferred, stack(gpt1_kernels, inputs))


def test_attend_stands_in_for_attention_once_a_layer(backend):
    stack, layers = Stack(2), []
    inputs = as_leaves(stack.inputs(2, 5))

    def attend(layer, *qkv):
        layers.append(layer)
        return reference.causal_attention(torch.stack(qkv, 2))

    ours = gradients(stack(gpt1_kernels, inputs, attend=attend, recompute=True), inputs)
    torch.testing.assert_close(ours, gradients(stack(reference, inputs), inputs), rtol=1e-4, atol=1e-3)
    assert layers == [0, 1]


@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
def test_an_empty_batch(shape, backend):
    stack, mask = Stack(1, **APART), torch.ones(shape, dtype=torch.bool, device=DEVICE)
    inputs = as_leaves(stack.inputs(*shape))
    out = stack(gpt1_kernels, inputs, key_mask=mask, query_mask=mask)
    out.sum().backward()
    assert out.shape == (*shape, WIDTH) and not inputs["fc_0_weight"].grad.any()


def test_adapters_in_fp32_on_a_model_in_16_bits(backend):
    stack = Stack(1, **APART, adapted=("q", "fc"))
    exact = as_leaves(stack.inputs(1, 5))
    mixed = as_leaves({name: x if name.endswith(("_a", "_b")) else x.half() for name, x in exact.items()})
    ours, true = gradients(stack(gpt1_kernels, mixed), mixed), gradients(stack(reference, exact), exact)
    assert ours["out"].dtype == torch.float16 and ours["q_0_a"].dtype == torch.float32
    for name in "out", "q_0_a", "fc_0_b":
        assert (ours[name] - true[name]).norm() < 0.02 * true[name].norm()


def test_every_mask_has_a_site_of_its_own():
    sites = [site for layer in range(99) for site in sites_of(layer)]
    assert len(set(sites)) == len(sites)


@pytest.mark.unchecked
@pytest.mark.parametrize("name", ["dropout", "pre-norm LoRA", "LoRA on Q and V"])
def test_recomputing_changes_no_bit(name, backend):
    stack, results = STACKS[name], []
    inputs = as_leaves(stack.inputs(1, 5))
    for recompute in (False, True):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = stack(gpt1_kernels, inputs, recompute=recompute)
        results.append(gradients(out, inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@attention_kernels
@pytest.mark.parametrize("approximate", ["tanh", "none"])
@pytest.mark.parametrize(("adapted", "wide_tensors"), [((), 1), (("fc",), 1), (("mlp_proj",), 2)], ids=str)
def test_recomputing_gelu_keeps_one_wide_tensor_less_and_changes_no_bit(approximate, adapted, wide_tensors):
    """An adapter after GELU reads its output before the kernel could make that again."""
    stacks = [Stack(1, adapted=adapted, approximate=approximate, recompute_gelu=flag) for flag in (False, True)]
    inputs, results, kept = as_leaves(stacks[0].inputs(1, 5)), [], []
    for stack in stacks:
        shapes = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x, seen=shapes: seen.append(x.shape) or x, lambda x: x)
        with torch.autocast(DEVICE.type, torch.bfloat16), hooks:
            out = stack(gpt1_kernels, inputs)
        results.append(gradients(out, inputs))
        kept.append(shapes.count((5, INNER)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert kept == [2, wide_tensors]


def test_recomputing_uses_the_parameters_that_the_forward_pass_did(backend):
    stack = Stack(1, adapted=("fc",))
    inputs = as_leaves(stack.inputs(1, 2))
    blocks = stack.blocks(inputs)
    out = gpt1_kernels.transformer_blocks(inputs["x"], blocks, stack.config, recompute=True)
    blocks[0] = blocks[0]._replace(fc=blocks[0].fc._replace(lora=None))
    torch.testing.assert_close(gradients(out, inputs), gradients(stack(gpt1_kernels, inputs), inputs), rtol=0, atol=0)


@pytest.mark.unchecked
@pytest.mark.parametrize("recompute", [False, True])
def test_every_layout_compiles_as_one_graph(recompute, backend):
    stack = Stack(
        2, **APART, causal=False, unbiased=("k", "ln_2"), adapted=("v",), pre_norm=recompute, recompute_gelu=True
    )
    inputs, mask = as_leaves(stack.inputs(2, 3)), torch.tensor([[True, True, True], [True, False, False]]).to(DEVICE)

    def run(x, blocks, final_norm):
        options = {"key_mask": mask, "query_mask": mask, "recompute": recompute, "hidden_states": []}
        out = gpt1_kernels.transformer_blocks(x, blocks, stack.config, final_norm=final_norm, **options)
        return out + options["hidden_states"][1]

    arguments = inputs["x"], stack.blocks(inputs), stack.final_norm(inputs)
    compiled = gradients(torch.compile(run, fullgraph=True, backend="aot_eager")(*arguments), inputs)
    torch.compiler.reset()
    torch.testing.assert_close(compiled, gradients(run(*arguments), inputs), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    "stack",
    [
        Stack(1),
        Stack(1, pre_norm=True, adapted=("qkv", "fc"), lora_p=0.5),
        Stack(1, **APART, adapted=("v",), recompute_gelu=True),
    ],
    ids=["plain", "LoRA", "apart"],
)
def test_frozen_inputs_and_a_second_backward(stack):
    inputs, upstream = stack.inputs(1, 5), normal(1, WIDTH, 5).transpose(1, 2)

    def gradients_of(names):
        leaves = {name: x.detach().requires_grad_(name in names) for name, x in inputs.items()}
        wanted, out = [leaves[name] for name in names], stack(gpt1_kernels, leaves)
        torch.autograd.grad(out, wanted, upstream, retain_graph=True)
        return dict(zip(names, torch.autograd.grad(out, wanted, upstream), strict=True))

    everything = gradients_of(list(inputs))
    for ending in ("x", "weight", "bias", ("_a", "_b"), "k_0_weight"):
        if names := [name for name in inputs if name.endswith(ending)]:
            torch.testing.assert_close(gradients_of(names), {name: everything[name] for name in names})


@attention_kernels
def test_recomputing_takes_features_that_were_made_in_inference_mode():
    stack, grads = Stack(1), []
    inputs = as_leaves(stack.inputs(1, 2))
    with torch.inference_mode():
        inputs["x"] = inputs["x"].clone()
    for recompute in (False, True):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = stack(gpt1_kernels, inputs, recompute=recompute)
        grads += torch.autograd.grad(out.square().sum(), inputs["fc_0_weight"])
    assert torch.equal(*grads)


@pytest.mark.parametrize("name", ["x", "fc_1_weight"])
def test_backward_refuses_an_input_that_was_changed_in_place(name):
    stack = Stack(2)
    inputs = as_leaves(stack.inputs(1, 2))
    out = stack(gpt1_kernels, inputs)
    inputs[name].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@attention_kernels
def test_selective_checkpointing_notices_that_lora_adds_to_a_matmul_that_it_kept():
    """Were it not to, the adapter's part would be added again when the block is run again."""
    stack = Stack(1, adapted=("fc",))
    keep_matmuls = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    out = checkpoint(stack, gpt1_kernels, as_leaves(stack.inputs(1, 2)), use_reentrant=False, context_fn=keep_matmuls)
    with pytest.raises(RuntimeError, match="has been mutated"):
        out.sum().backward()


@attention_kernels
def test_an_input_with_gaps_between_its_rows():
    """An adapter's dropout is the one kernel that reads the input itself."""
    stack = Stack(1, adapted=("qkv",), lora_p=0.5)
    inputs, x = stack.inputs(1, 3), normal(1, 3, 2 * WIDTH)[..., :WIDTH]
    assert torch.equal(*(stack(gpt1_kernels, inputs | {"x": each}) for each in (x, x.contiguous())))


@attention_kernels
def test_a_weight_of_the_wrong_shape_is_named():
    stack = Stack(1)
    with pytest.raises(ValueError, match=r"fc\.bias has shape \[40\]; it must be \[48\]"):
        stack(gpt1_kernels, stack.inputs(1, 5) | {"fc_0_bias": normal(40)})
    stack = Stack(1, **APART)
    with pytest.raises(ValueError, match=r"v\.weight has shape \[16, 32\]; it must be \[32, 32\]"):
        stack(gpt1_kernels, stack.inputs(1, 5) | {"v_0_weight": normal(16, 32)})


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
@pytest.mark.large
def test_the_papers_model():
    assert_model_is_accurate(gpt1.Config(**NO_DROPOUT), ids_below(40_478, 4, 512), torch.bfloat16)


def test_the_backbones_output_is_in_the_compute_dtype_only_where_the_head_alone_reads_it():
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
