import pytest
import torch
import torch.nn.functional as F

from gpt1_kernels import embedding
from gpt1_kernels.ops.embedding import reference
from gpt1_kernels.ops.embedding.op import embedding_with_compute_copy
from tests.kernels.support import (
    DEVICE,
    as_leaves,
    assert_accurate,
    assert_accurate_with_dropout,
    each_dtype,
    ids_below,
    inputs_for,
    normal,
    row_mask,
)


@each_dtype
@pytest.mark.parametrize("width", [96, 768, 1000])
def test_widths_with_dropout(width, dtype):
    inputs = inputs_for("embedding", width=width)
    assert_accurate_with_dropout("embedding", inputs, dtype, 0.2, row_mask((2, 9, width), 0.2))


@pytest.mark.parametrize("counts", [[200], [1, 31, 32, 33, 0, 64, 39], [5, 150, 45]], ids=str)
def test_long_runs_of_one_id(counts, tiles):
    inputs = inputs_for("embedding", 40, 5, 16, vocab=len(counts))
    ids = torch.repeat_interleave(torch.tensor(counts))[torch.randperm(200)]
    assert_accurate("embedding", inputs | {"ids": ids.view(40, 5).to(inputs["ids"])})


def test_given_positions_and_token_types():
    others = {"position_ids": ids_below(12, 1, 9).int(), "token_type_ids": ids_below(50, 2, 9)}
    assert_accurate("embedding", inputs_for("embedding") | others)


def test_a_bad_id_never_becomes_an_address(monkeypatch):
    """On a GPU the assertion is asynchronous, so the kernels run regardless."""
    monkeypatch.setattr(reference, "check_all_ids", lambda *_, **__: None)
    inputs = as_leaves(inputs_for("embedding", 1, 3))
    inputs["ids"][0] = torch.tensor([-1, 50, 2**40])
    out = embedding(**inputs)
    out.sum().backward()
    assert torch.equal(out[0], inputs["positions"][:3])


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["exact", "rounded", "both"])
def test_the_copy_for_a_matmul_is_the_same_as_a_cast(used):
    inputs, upstream, results = inputs_for("embedding"), normal(2, 2, 9, 32), []
    for copied in (True, False):
        leaves = as_leaves(inputs)
        torch.manual_seed(1)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            if copied:
                outs = embedding_with_compute_copy(**leaves, dropout_p=0.3)
            else:
                outs = (out := embedding(**leaves, dropout_p=0.3)), out.bfloat16()
        sum((outs[i] * upstream[i]).sum() for i in used).backward()
        results.append([*outs, leaves["tokens"].grad, leaves["positions"].grad])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_no_positions():
    inputs = inputs_for("embedding")
    del inputs["positions"]
    assert_accurate_with_dropout("embedding", inputs, torch.bfloat16, 0.2, row_mask((2, 9, 32), 0.2))
    with pytest.raises(ValueError, match="no table of positions"):
        embedding(**inputs, position_ids=inputs["ids"])


@pytest.mark.parametrize("types", ["mostly the first", "not given"])
def test_a_table_of_token_types(types):
    inputs = inputs_for("embedding", 20, 9) | {"token_types": normal(2, 32)}
    if types != "not given":
        inputs["token_type_ids"] = (ids_below(30, 20, 9) == 0).long()
    assert_accurate("embedding", inputs)


@pytest.mark.parametrize("padding_idx", [1, -1])
def test_padding_rows_get_no_gradient_as_in_pytorch(backend, padding_idx):
    ours = as_leaves(inputs_for("embedding", 10, 9, vocab=3) | {"token_types": normal(2, 32)})
    ours |= {"position_ids": ids_below(12, 10, 9), "token_type_ids": ids_below(2, 10, 9)}
    theirs, upstream = as_leaves(ours), normal(10, 9, 32)
    embedding(**ours, padding_idx=padding_idx, position_padding_idx=padding_idx).backward(upstream)
    for table, ids in [("tokens", "ids"), ("positions", "position_ids"), ("token_types", "token_type_ids")]:
        F.embedding(theirs[ids], theirs[table], None if table == "token_types" else padding_idx).backward(upstream)
        torch.testing.assert_close(ours[table].grad, theirs[table].grad)
    assert not ours["tokens"].grad[padding_idx].any() and not ours["positions"].grad[padding_idx].any()


def test_a_padding_row_outside_its_table_is_named(backend):
    with pytest.raises(ValueError, match="padding_idx is 50; its table has 50 rows"):
        embedding(**inputs_for("embedding"), padding_idx=50)
