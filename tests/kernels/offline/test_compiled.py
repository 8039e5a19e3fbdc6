"""The step compiled for each GPU through a stand-in driver: it fits, does not spill, and keeps its counts."""

import itertools

import pytest
import triton

from bench.cost import DTYPES, MASKS, step_cost
from bench.standin import CARDS
from tests.kernels.offline import scenarios

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))
WITH_ATTENTION = [name for name in CARDS if name != "t4"]
NVIDIA = [name for name in WITH_ATTENTION if CARDS[name].backend == "cuda"]
HALVES = ("bf16", "fp16")
TENSOR_CORES = {"h100": "HGMMA", "b200": "UTCHMMA"}
MEMORY_BOUND = ("gelu", "layer_norm", "cross_entropy", "embedding_forward", "row_dropout")


def triton_kernels(report, *prefixes):
    kernels = {
        name: row for name, row in report["kernels"].items() if name.startswith(prefixes or "") and "warps" in row
    }
    assert kernels
    return kernels


def assert_no_spills(report):
    assert not {name: row["spill_bytes"] for name, row in triton_kernels(report).items() if row.get("spill_bytes")}


def test_the_counts_of_the_papers_step(compiler):
    report = compiler(step_cost, "h100")
    assert report["host_syncs"] == report["device_queries"] == 0
    assert report["other_gb"] <= 30.5
    assert report["peak_gb"] <= 11.5
    assert report["launches"] <= 345
    assert report["attention_per_score"] <= (35 if TRITON < (3, 9) else 37)
    assert all(row["per_score"] for row in triton_kernels(report, "attention").values()), "a main loop was not found"
    for name, row in triton_kernels(report, *MEMORY_BOUND).items():
        assert row["per_byte"] <= 5, name


def test_the_counts_with_gelu_inside_its_matmuls(compiler):
    report = compiler(step_cost, "h100", epilogue=True)
    assert report["other_gb"] <= 18.5 and report["launches"] <= 322 and report["host_syncs"] == 0
    assert_no_spills(report)
    kernels = triton_kernels(report, "matmul")
    assert len(kernels) == 2
    for name, row in kernels.items():
        assert row["tensor_core"] == "HGMMA" and row["pipelined"] and not row["serialised"], name
        assert 2 * (row["shared_bytes"] + 1024) <= 228 * 1024, f"two programs of {name} do not fit an SM"


def test_the_optimizer_reads_each_gradient_twice_and_all_else_once(compiler):
    report = compiler(step_cost, "h100")
    assert report["optimizer_gb"] == pytest.approx(32 * 116_534_784 / 1e9, rel=0.01) and report["optimizer_ops"] <= 8
    assert_no_spills({"kernels": triton_kernels(report, "adamw")})


def test_a_fine_tuning_step_has_no_host_sync(compiler):
    report = compiler(step_cost, "h100", n_layer=1, finetune="sst2")
    assert report["host_syncs"] == 0 and len(triton_kernels(report, "attention")) == 3


def test_checkpointing_fits_the_step_in_4_gb(compiler):
    assert compiler(step_cost, "h100", checkpointing=True)["peak_gb"] < 4


@pytest.mark.parametrize("dtype", HALVES)
def test_a_t4_runs_every_kernel_but_attention(compiler, dtype):
    report = compiler(step_cost, "t4", n_layer=1, dtype=dtype)
    assert_no_spills(report)
    for prefix in ("gelu", "layer_norm", "cross_entropy", "embedding", "adamw"):
        assert not any(row["tensor_core"] for row in triton_kernels(report, prefix).values())
    attention = {name.split(".")[0] for name in report["kernels"] if "attention" in name}
    assert attention == {"aten"} and report["host_syncs"] == 0


@pytest.mark.parametrize("gpu", WITH_ATTENTION)
def test_each_gpu(compiler, gpu):
    report = compiler(step_cost, gpu, n_layer=2)
    assert len(triton_kernels(report, "attention")) == 3
    if CARDS[gpu].backend != "cuda":
        return
    assert_no_spills(report)
    for name, row in triton_kernels(report, "attention").items():
        assert row["tensor_core"] == TENSOR_CORES.get(gpu, "HMMA") and row["pipelined"] and not row["serialised"], name
    for name, row in triton_kernels(report, "attention", *MEMORY_BOUND).items():
        # Triton 3.6 copies a half tile's log sums, deltas and bits 4 bytes at a time: 80 beside the tiles' 64.
        narrow = name.startswith("attention_key_grad") and TRITON == (3, 6) and gpu not in TENSOR_CORES
        assert row["wide_share"] >= (0.44 if narrow else 0.85), name


@pytest.mark.parametrize(
    "options",
    [{"dtype": "fp16"}, {"dtype": "fp32"}, {"dropout": 0.0}, {"mask": "padding", "length": 500}, {"mask": "documents"}],
    ids=str,
)
def test_each_dtype_and_mask_on_h100(compiler, options):
    report = compiler(step_cost, "h100", n_layer=1, **options)
    assert report["host_syncs"] == 0
    if options.get("dtype") != "fp32":
        assert_no_spills(report)


@pytest.mark.parametrize("gpu", [pytest.param("a100", marks=pytest.mark.exhaustive), "rtx5090"])
def test_masks_on_the_cards_with_least_room(compiler, gpu):
    assert_no_spills(compiler(step_cost, gpu, n_layer=1, mask="padding", length=500))


@pytest.mark.parametrize("gpu", NVIDIA)
def test_an_encoders_own_kernels_do_not_spill(compiler, gpu):
    spills = compiler(scenarios.encoder_spills, gpu)
    assert len(spills) >= 5 and not any(spills.values()), spills


def test_a_batch_past_the_limit_of_a_grids_second_axis(compiler):
    report = compiler(step_cost, "h100", n_layer=1, batch=5462, length=64)  # 65,544 heads in all
    assert len(triton_kernels(report, "attention")) == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "dtype", "dropout"), list(itertools.product(CARDS, HALVES, [0.1, 0.0])))
def test_every_candidate(compiler, gpu, dtype, dropout):
    assert_no_spills(compiler(step_cost, gpu, n_layer=2, dtype=dtype, dropout=dropout, all_candidates=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "dtype", "dropout"), list(itertools.product(NVIDIA, HALVES, [0.1, 0.0])))
def test_every_attention_candidate_with_every_mask(compiler, gpu, dtype, dropout):
    spills = compiler(scenarios.attention_spills, gpu, DTYPES[dtype], dropout, 64)
    assert len(spills) >= 20 and not {name: size for name, size in spills.items() if size}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "dtype", "mask"), list(itertools.product(CARDS, DTYPES, MASKS[:2])))
def test_every_dtype_and_mask(compiler, gpu, dtype, mask):
    report = compiler(step_cost, gpu, n_layer=1, dtype=dtype, mask=mask, length=512 if mask == "none" else 500)
    assert report["host_syncs"] == 0
    if dtype != "fp32":
        assert_no_spills(report)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("gpu", "head_size"), list(itertools.product(["a100", "rtx4090", "h100"], [16, 48, 128])))
def test_other_head_sizes(compiler, gpu, head_size):
    assert_no_spills(compiler(step_cost, gpu, n_layer=1, n_head=768 // head_size))
