"""The launchers as custom ops, and the model under `torch.compile`."""

import pytest
import torch
import torch._dynamo  # now: imported under a patched `is_compiling`, it would never know the real one
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import gpt1
import gpt1_kernels
from tests.kernels.stacks import Stack
from tests.kernels.support import DEVICE, as_leaves, attention_kernels, ids_below, inputs_for, normal

pytestmark = pytest.mark.unchecked


@pytest.fixture(autouse=True)
def _forget_graphs():
    yield
    torch.compiler.reset()


def tiny_model(dropout):
    rates = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), dropout)
    return gpt1.GPT(gpt1.Config(vocab_size=30, n_embd=16, n_layer=2, n_head=1, **rates)).to(DEVICE)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "gpt1":
            self.calls[func] = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        return func(*args, **kwargs or {})


def run_everything():
    for op in ("causal_attention", "bias_gelu", "residual_layer_norm"):
        getattr(gpt1_kernels, op)(**as_leaves(inputs_for(op, 1, 3))).sum().backward()
    ids = ids_below(30, 1, 3)
    tiny_model(0.5)(ids, labels=ids).loss.backward()


def test_eager_calls_go_round_the_custom_ops():
    with Recorder() as recorder:
        run_everything()
    assert not recorder.calls


@attention_kernels
def test_every_custom_op_passes_opcheck(monkeypatch):
    with monkeypatch.context() as patch, Recorder() as recorder:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        run_everything()
    assert len(recorder.calls) == 11
    for op, args in recorder.calls.items():
        torch.library.opcheck(op, args)


def step(model, call, ids, **masks):
    model.zero_grad()
    torch.manual_seed(3)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = call(ids, labels=ids, **masks).loss
    loss.backward()
    return loss, [parameter.grad for parameter in model.parameters()]


@attention_kernels  # in bf16, SDPA's plain formula rounds its gradient differently once compiled
def test_the_model_compiles_as_one_graph_for_any_length():
    model = tiny_model(0.2)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for length in (5, 7, 9):
        ids = ids_below(30, 2, length)
        with torch.compiler.set_stance("fail_on_recompile" if length == 9 else "default"):
            actual = step(model, compiled, ids, attention_mask=ids > 3)
        torch.testing.assert_close(actual, step(model, model, ids, attention_mask=ids > 3))


def test_the_single_ops_compile_as_one_graph():
    def chain(qkv, vector, head, labels):
        x = gpt1_kernels.causal_attention(qkv, dropout_p=0.1).flatten(2)
        x = gpt1_kernels.residual_layer_norm(gpt1_kernels.bias_gelu(x, vector), x, vector + 1, vector * 2)
        return gpt1_kernels.linear_cross_entropy(x[0], head, labels, reduction="none").sum()

    head = inputs_for("linear_cross_entropy", 1, 4)
    leaves = [
        x.requires_grad_() for x in (inputs_for("causal_attention", 1, 4)["qkv"], head["hidden"][0], head["weight"])
    ]
    results = []
    for call in (chain, torch.compile(chain, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(3)
        results.append(torch.autograd.grad(call(*leaves, head["labels"]), leaves))
    torch.testing.assert_close(*results)


def test_a_tensor_may_come_twice(backend):
    def chain(table, vector, ids):
        x = gpt1_kernels.embedding(ids, table, table, position_ids=ids)
        heads = x.unflatten(-1, (2, 16))
        x = gpt1_kernels.attention(heads, heads, heads).flatten(2)
        x = gpt1_kernels.residual_layer_norm(x, x, vector, vector) + gpt1_kernels.bias_gelu(vector, vector)
        tied = blocks[0]._replace(ln_2=blocks[0].ln_1)
        x = gpt1_kernels.transformer_blocks(x, [tied], stack.config)[0]
        return gpt1_kernels.linear_cross_entropy(x, x, ids[0])

    stack, ids = Stack(1), ids_below(4, 1, 4)
    weights = as_leaves(stack.inputs(1, 4))
    blocks, leaves = stack.blocks(weights), [normal(4, 32).requires_grad_(), normal(32).requires_grad_()]
    calls, wanted = (chain, torch.compile(chain, fullgraph=True, backend="aot_eager")), [*leaves, *blocks[0].ln_1]
    torch.testing.assert_close(*[torch.autograd.grad(call(*leaves, ids), wanted) for call in calls])


@attention_kernels
@pytest.mark.parametrize(
    "where", [pytest.param("gpu", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.exhaustive)]
)
def test_the_model_compiles_with_inductor(where):
    model, ids = tiny_model(0.0), ids_below(30, 2, 8)
    torch.testing.assert_close(step(model, torch.compile(model, fullgraph=True), ids), step(model, model, ids))


def test_compiled_autograd_gives_the_same_gradients():
    torch.manual_seed(0)
    model, ids = tiny_model(dropout=0.0), torch.arange(4, device=DEVICE)[None]
    loss = model(ids, labels=ids).loss
    expected = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([param.grad for param in model.parameters()], list(expected))


def test_an_encoders_ops_compile_as_one_graph_for_any_length(backend):
    def chain(tokens, token_types, bias, ids, document_ids):
        x = gpt1_kernels.embedding(ids, tokens, token_types=token_types, padding_idx=0)
        heads = x.unflatten(-1, (1, 16))
        x = gpt1_kernels.attention(heads, 2 * heads, heads + 1, document_ids=document_ids, max_document_length=3)
        return gpt1_kernels.linear_cross_entropy(x.flatten(2), tokens, ids, bias=bias)

    leaves = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in [(30, 16), (2, 16), (30,)]]
    compiled = torch.compile(chain, fullgraph=True, backend="aot_eager")
    for length in (11, 14):
        ids = ids_below(30, 1, length), torch.arange(length, device=DEVICE)[None] // 3
        torch.testing.assert_close(*[torch.autograd.grad(call(*leaves, *ids), leaves) for call in (chain, compiled)])
