"""The checks of `transformer_blocks`' arguments."""

from torch import SymInt, Tensor

from gpt1_kernels.block.composed import OTHER_ACTIVATIONS
from gpt1_kernels.block.params import BlockConfig, FlatParams, Norm, Projection
from gpt1_kernels.ops.attention.spans import check_masks, check_not_additive
from gpt1_kernels.runtime.checks import check_choice, check_device, check_floats, check_fraction, check_shape


def check_call(
    x: Tensor,
    config: BlockConfig,
    key_mask: Tensor | None,
    document_ids: Tensor | None,
    query_mask: Tensor | None,
    max_tokens: int | None,
    compute_copy: Tensor | None,
) -> None:
    if x.ndim != 3:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [batch, length, width]")
    if config.n_head < 1 or x.shape[2] % config.n_head:
        raise ValueError(f"the width is {x.shape[2]}; it must be a multiple of the {config.n_head} heads")
    check_floats(x=x)
    check_fraction("attn_dropout_p", config.attn_dropout_p)
    check_fraction("resid_dropout_p", config.resid_dropout_p)
    check_fraction("attn_proj_dropout_p", config.attn_branch_dropout_p)
    check_choice("approximate", config.approximate, ("tanh", "none"))
    check_choice("activation", config.activation, ("gelu", *OTHER_ACTIVATIONS))
    check_masks(x, key_mask, document_ids)
    check_shape("query_mask", query_mask, x.shape[:2])
    if max_tokens is not None and not isinstance(max_tokens, (int, SymInt)):
        raise TypeError(f"max_tokens is a {type(max_tokens).__name__}; it sets a shape, so it must be a Python int")
    check_shape("compute_copy", compute_copy, x.shape)
    check_device(x.device, query_mask=query_mask, compute_copy=compute_copy)
    if query_mask is not key_mask:
        check_not_additive("query_mask", query_mask)


def check_params(params: FlatParams, x: Tensor, *, norm_names: tuple[str, str]) -> None:
    """The kernels trust the parameters' shapes, so a wrong one would be read out of bounds."""
    width, inner = x.shape[-1], params.fc.weight.shape[0 if params.fc.transposed else -1]

    def expect(name: str, tensor: Tensor | None, *shape: int) -> None:
        check_shape(name, tensor, shape)
        check_device(x.device, **{name: tensor})

    def expect_projection(name: str, projection: Projection, inputs: int, outputs: int) -> None:
        shape = (outputs, inputs) if projection.transposed else (inputs, outputs)
        expect(f"{name}.weight", projection.weight, *shape)
        expect(f"{name}.bias", projection.bias, outputs)
        if (lora := projection.lora) is not None:
            expect(f"{name}.lora.a", lora.a, len(lora.a), inputs)
            expect(f"{name}.lora.b", lora.b, outputs, len(lora.a))
            check_fraction(f"{name}.lora.dropout_p", lora.dropout_p)

    def expect_norm(name: str, norm: Norm) -> None:
        expect(f"{name}.weight", norm.weight, width)
        expect(f"{name}.bias", norm.bias, width)

    if params.k is None or params.v is None:
        expect_projection("qkv", params.qkv, width, 3 * width)
    else:
        for name, part in ("q", params.qkv), ("k", params.k), ("v", params.v):
            expect_projection(name, part, width, width)
    expect_projection("attn_proj", params.attn_proj, width, width)
    expect_projection("fc", params.fc, width, inner)
    expect_projection("mlp_proj", params.mlp_proj, inner, width)
    expect_norm(norm_names[0], params.ln_1)
    expect_norm(norm_names[1], params.ln_2)
