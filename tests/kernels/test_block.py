"""The fused block, and the whole model on it."""

import functools
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import gpt1
import gpt1_kernels
from gpt1_kernels import BlockConfig, BlockParams, LoRA, Norm, Projection, reference
from gpt1_kernels.block import node
from gpt1_kernels.block.sites import sites_of
from gpt1_kernels.testing import compare
from tests.kernels.support import (
    DEVICE,
    NO_DROPOUT,
    SMALL_MODEL,
    as_leaves,
    assert_model_is_accurate,
    assert_ok,
    attention_mask,
    ids_below,
    normal,
    row_mask,
)

WIDTH, HEADS, INNER, RANK = 32, 2, 48, 4
SHAPES = {"qkv": (WIDTH, 3 * WIDTH), "attn_proj": (WIDTH, WIDTH), "fc": (WIDTH, INNER), "mlp_proj": (INNER, WIDTH)}


class Stack:
    """Blocks with random parameters, as a function of tensors by name."""

    def __init__(self, layers, *, pre_norm=False, adapted=(), lora_p=0.0, **config):
        self.layers, self.pre_norm, self.adapted, self.lora_p = layers, pre_norm, adapted, lora_p
        self.config = BlockConfig(HEADS, **config)

    def inputs(self, batch, length):
        tensors = {"x": normal(batch, length, WIDTH)}
        norms = [f"{name}_{layer}" for layer in range(self.layers) for name in ("ln_1", "ln_2")]
        for name in norms + ["final"] * self.pre_norm:
            tensors |= {f"{name}_weight": 1 + 0.2 * normal(WIDTH), f"{name}_bias": 0.2 * normal(WIDTH)}
        for layer in range(self.layers):
            for name, (inputs, outputs) in SHAPES.items():
                shapes = {"weight": (inputs, outputs), "bias": (outputs,)}
                shapes |= {"a": (RANK, inputs), "b": (outputs, RANK)} if name in self.adapted else {}
                tensors |= {f"{name}_{layer}_{part}": 0.2 * normal(*shape) for part, shape in shapes.items()}
        return tensors

    def __call__(self, ops, tensors, **options):
        def part(name, key):
            pair = tensors[f"{key}_weight"], tensors[f"{key}_bias"]
            if name not in SHAPES:
                return Norm(*pair)
            lora = LoRA(tensors[f"{key}_a"], tensors[f"{key}_b"], 1.5, self.lora_p) if name in self.adapted else None
            return Projection(*pair, lora)

        blocks = [BlockParams(*[part(name, f"{name}_{i}") for name in BlockParams._fields]) for i in range(self.layers)]
        torch.manual_seed(1)
        final_norm = part("final", "final") if self.pre_norm else None
        return ops.transformer_blocks(tensors["x"], blocks, self.config, final_norm=final_norm, **options)

    def masks(self, batch, length, dtype):
        """Those that follow `torch.manual_seed(1)`."""
        rows = {
            "attention_branch": (WIDTH, self.config.resid_dropout_p),
            "mlp_branch": (WIDTH, self.config.resid_dropout_p),
        }
        rows |= {name: (SHAPES[name][0], self.lora_p) for name in self.adapted}
        masks = {}
        for layer in range(self.layers):
            site = sites_of(layer)._asdict()
            if p := self.config.attn_dropout_p:
                masks[layer, "attention_weights"] = attention_mask(
                    batch, length, HEADS, dtype, p, site["attention_weights"]
                )
            masks |= {
                (layer, name): row_mask((batch, length, width), p, site[name]) for name, (width, p) in rows.items() if p
            }
        return masks


STACKS = {
    "dropout": Stack(2, attn_dropout_p=0.2, resid_dropout_p=0.3, approximate="none"),
    "residual dropout": Stack(2, resid_dropout_p=0.3),
    "attention dropout": Stack(2, attn_dropout_p=0.2),
    "pre-norm": Stack(2, pre_norm=True, attn_dropout_p=0.2, resid_dropout_p=0.3),
    "pre-norm, no dropout": Stack(2, pre_norm=True),
    "LoRA with dropout": Stack(2, adapted=tuple(SHAPES), lora_p=0.4),
    "pre-norm LoRA": Stack(1, pre_norm=True, adapted=("qkv", "mlp_proj"), resid_dropout_p=0.3),
}


@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_blocks_equal_the_reference_given_the_same_masks(stack):
    masks = stack.masks(2, 20, torch.float32)
    fused, plain = lambda **x: stack(gpt1_kernels, x), lambda **x: stack(reference, x, dropout_masks=masks)
    assert_ok(compare(fused, plain, stack.inputs(2, 20), torch.float32))


def test_every_mask_has_a_site_of_its_own():
    sites = [site for layer in range(99) for site in sites_of(layer)]
    assert len(set(sites)) == len(sites)


@pytest.mark.parametrize("name", ["dropout", "pre-norm LoRA"])
def test_recomputing_changes_no_bit(name):
    stack, results = STACKS[name], []
    inputs = tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, stack.inputs(1, 5))
    for recompute in (False, True):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = stack(gpt1_kernels, inputs, recompute=recompute)
        results.append([out, *torch.autograd.grad(out.square().sum(), tree_leaves(inputs))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "stack", [Stack(1), Stack(1, pre_norm=True, adapted=("qkv", "fc"), lora_p=0.5)], ids=["plain", "LoRA"]
)
def test_frozen_inputs_and_a_second_backward(stack):
    inputs, upstream = stack.inputs(1, 5), normal(1, WIDTH, 5).transpose(1, 2)

    def gradients(names):
        leaves = {name: x.detach().requires_grad_(name in names) for name, x in inputs.items()}
        wanted, out = [leaves[name] for name in names], stack(gpt1_kernels, leaves)
        torch.autograd.grad(out, wanted, upstream, retain_graph=True)
        return dict(zip(names, torch.autograd.grad(out, wanted, upstream), strict=True))

    everything = gradients(list(inputs))
    for ending in ("x", "weight", "bias", ("_a", "_b")):
        if names := [name for name in inputs if name.endswith(ending)]:
            torch.testing.assert_close(gradients(names), {name: everything[name] for name in names})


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


def gradient_batches(stack, inputs, monkeypatch):
    """The gradients, and for each block how many blocks had run backward when its first weight got its own."""
    finished, arrivals, run = [], {}, node._backward.run
    monkeypatch.setattr(node._backward, "run", lambda *args, **kwargs: finished.append(1) or run(*args, **kwargs))
    leaves = {name: x.detach().requires_grad_(x.requires_grad) for name, x in inputs.items()}
    for layer in range(stack.layers):
        if (weight := leaves[f"qkv_{layer}_weight"]).requires_grad:
            weight.register_hook(lambda _, layer=layer: arrivals.update({layer: len(finished)}))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = stack(gpt1_kernels, leaves)
    out.square().sum().backward()
    return [out, *(leaf.grad for leaf in leaves.values())], arrivals


@pytest.mark.unchecked
@pytest.mark.parametrize("pre_norm", [False, True])
def test_blocks_share_a_node_and_the_same_bits_unless_there_are_gradients_to_exchange(pre_norm, monkeypatch):
    """Blocks 0 and 3 are frozen: one that backward never reaches, and one that it only passes through."""
    stack = Stack(5, pre_norm=pre_norm, resid_dropout_p=0.3)
    inputs = stack.inputs(1, 2)
    for name, tensor in inputs.items():
        tensor.requires_grad_(not re.search(r"^x$|_[03]_|^ln_1_1", name))  # pre-norm block 0 ends in ln_1_1
    together, arrivals = gradient_batches(stack, inputs, monkeypatch)
    assert arrivals == {4: 3, 2: 3, 1: 4}
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    alone, arrivals = gradient_batches(stack, inputs, monkeypatch)
    assert arrivals == {4: 1, 2: 3, 1: 4}
    torch.testing.assert_close(together, alone, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["x", "fc_1_weight"])
def test_backward_refuses_an_input_that_was_changed_in_place(name):
    stack = Stack(2)
    inputs = as_leaves(stack.inputs(1, 2))
    out = stack(gpt1_kernels, inputs)
    inputs[name].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_selective_checkpointing_notices_that_lora_adds_to_a_matmul_that_it_kept():
    """Were it not to, the adapter's part would be added again when the block is run again."""
    stack = Stack(1, adapted=("fc",))
    keep_matmuls = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    out = checkpoint(stack, gpt1_kernels, as_leaves(stack.inputs(1, 2)), use_reentrant=False, context_fn=keep_matmuls)
    with pytest.raises(RuntimeError, match="has been mutated"):
        out.sum().backward()


def test_a_weight_of_the_wrong_shape_is_named():
    stack = Stack(1)
    with pytest.raises(ValueError, match=r"fc\.bias has shape \[40\]; it must be \[48\]"):
        stack(gpt1_kernels, stack.inputs(1, 5) | {"fc_0_bias": normal(40)})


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
