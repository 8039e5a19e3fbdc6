"""The modules, against PyTorch's own, and the example that is built on them."""

import functools
import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gpt1_kernels.nn import LinearCrossEntropy, TransformerEncoder
from tests.kernels.support import DEVICE, ids_below, normal

pytestmark = pytest.mark.unchecked
close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def pair(activation="gelu", **options):
    """PyTorch's encoder, and ours with its weights."""
    options |= {"dim_feedforward": 24, "dropout": 0.0, "layer_norm_eps": 1e-3}
    function = functools.partial(F.gelu, approximate="tanh") if activation == "gelu_tanh" else getattr(F, activation)
    layer = nn.TransformerEncoderLayer(16, 2, activation=function, **options)
    norm = nn.LayerNorm(16, 1e-3, bias=options.get("bias", True)) if options.get("norm_first") else None
    theirs = nn.TransformerEncoder(layer, 2, norm, enable_nested_tensor=False)
    for parameter in theirs.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    ours = TransformerEncoder(16, 2, num_layers=2, activation=activation, **options)
    nn.ModuleDict({"inside": ours}).load_state_dict(nn.ModuleDict({"inside": theirs}).state_dict())
    return theirs.to(DEVICE), ours.to(DEVICE)


@pytest.mark.parametrize(
    ("options", "is_causal"),
    [
        ({"batch_first": True}, False),
        ({"norm_first": True, "bias": False, "activation": "gelu_tanh"}, True),
        ({"bias": False, "activation": "relu"}, True),
        ({"norm_first": True, "activation": "silu"}, False),
    ],
    ids=["BERT", "nanoGPT", "relu", "silu"],
)
def test_the_encoder_equals_pytorchs(options, is_causal, backend):
    (theirs, ours), length = pair(**options), 6
    padding = torch.arange(length, device=DEVICE) >= torch.tensor([[6], [2], [4]], device=DEVICE)
    future = torch.ones(length, length, dtype=torch.bool, device=DEVICE).triu(1) if is_causal else None
    real = ~(padding if options.get("batch_first") else padding.t())[..., None]
    x, upstream = normal(*real.shape[:2], 16).requires_grad_(), normal(*real.shape[:2], 16)
    expected = theirs(x, future, padding, is_causal) * real
    actual = ours(x, src_key_padding_mask=padding, is_causal=is_causal)
    close(actual, expected)
    assert actual.is_contiguous()
    close(*(torch.autograd.grad(out, x, upstream, retain_graph=True) for out in (actual, expected)))
    (actual + expected).backward(upstream)
    ours.load_state_dict({name: parameter.grad for name, parameter in theirs.named_parameters()})
    close([parameter.grad for parameter in ours.parameters()], list(ours.parameters()))


def test_the_encoder_has_dropout_only_in_training_and_compiles(backend):
    encoder, x = (
        TransformerEncoder(16, 2, num_layers=1, dim_feedforward=8, activation="gelu").to(DEVICE),
        normal(3, 1, 16),
    )
    assert not torch.equal(encoder(x), encoder(x))
    close(torch.compile(encoder.eval(), fullgraph=True, backend="aot_eager")(x), encoder(x))
    torch.compiler.reset()


def test_the_encoder_starts_as_pytorchs_does():
    layer = nn.TransformerEncoderLayer(256, 4, activation=F.gelu)
    ours, theirs = (TransformerEncoder(256, 4, num_layers=1, activation=F.gelu) for _ in range(2))
    theirs.load_state_dict(nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).state_dict())
    spreads = [[parameter.detach().abs().max() for parameter in each.parameters()] for each in (ours, theirs)]
    torch.testing.assert_close(*spreads, rtol=0.05, atol=0)
    assert ours.activation == "gelu"


def test_the_encoder_takes_a_bound_on_its_tokens(monkeypatch):
    (_, encoder), x = pair(batch_first=True), normal(4, 30, 16)
    padding = torch.arange(30, device=DEVICE).expand(4, -1) >= 5
    expected = encoder(x, src_key_padding_mask=padding)
    monkeypatch.delattr("gpt1_kernels.block.packing.count_kept")
    close(encoder(x, src_key_padding_mask=padding, max_tokens=20), expected)


def test_the_encoder_refuses_what_it_would_pass_over():
    encoder, x = TransformerEncoder(16, 2, num_layers=1), torch.zeros(3, 1, 16)
    with pytest.raises(ValueError, match="d_model is 16; it must be a multiple of nhead, 3"):
        TransformerEncoder(16, 3, num_layers=1)
    with pytest.raises(ValueError, match=r"src has shape \[3, 16\]; it must be \[length, batch, d_model\]"):
        encoder(x[:, 0])
    with pytest.raises(TypeError, match=r"it must be torch\.bool"):
        encoder(x, src_key_padding_mask=torch.zeros(1, 3))
    for module in encoder.layers[0], encoder.layers[0].norm2:
        with module.register_forward_hook(print), pytest.raises(RuntimeError, match="has a hook"):
            encoder(x)
    encoder.layers[0].linear1 = nn.Sequential(encoder.layers[0].linear1)
    with pytest.raises(RuntimeError, match="was replaced"):
        encoder(x)


@pytest.mark.parametrize("bias", [False, True])
def test_the_head_gives_its_logits_or_their_loss(bias, backend):
    head, x, labels = LinearCrossEntropy(16, 11, bias, device=DEVICE), normal(2, 3, 16), ids_below(11, 2, 3)
    expected = F.cross_entropy(F.linear(x, head.weight, head.bias).transpose(1, 2), labels, label_smoothing=0.1)
    actual = head(x, labels, label_smoothing=0.1)
    close(head(x), F.linear(x, head.weight, head.bias))
    close(*([loss, *torch.autograd.grad(loss, list(head.parameters()))] for loss in (actual, expected)))


def test_the_nanogpt_example_learns(monkeypatch, pytestconfig, capsys):
    monkeypatch.setenv("GPT1_BACKEND", "auto" if torch.cuda.is_available() else "torch")
    sizes = ["--steps=30", "--batch-size=4", "--context=16", "--width=64", "--layers=1"]
    monkeypatch.setattr("sys.argv", ["nanogpt", str(pytestconfig.rootpath / "LICENSE"), *sizes])
    runpy.run_path(str(pytestconfig.rootpath / "examples/nanogpt.py"), run_name="__main__")
    first, _, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first - 0.5
