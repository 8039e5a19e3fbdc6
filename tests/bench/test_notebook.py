"""The notebook's cells, run in order on a tiny model."""

import json
import shutil
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[2]
CELLS = json.loads((ROOT / "notebooks/benchmark.ipynb").read_bytes())["cells"]


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(source, last=None):
        monkeypatch.setenv("GPT1_SOURCE", str(source))
        namespace = {}
        for cell in CELLS:
            if cell["cell_type"] == "code":
                exec(compile("".join(cell["source"]), cell["id"], "exec"), namespace)
            if cell["id"] == last:
                break
        return namespace

    monkeypatch.setenv("GPT1_TINY", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # on a GPU, `gpt1 check` takes the paper's sizes
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling takes minutes; gpu_report.sh's rehearsal covers it
    monkeypatch.delenv("GPT1_TEST_DATA", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return run


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_the_cells_end_in_a_block_for_an_issue(run, capsys):
    pytest.importorskip("transformers")
    matplotlib.use("agg")
    run(ROOT)
    block = capsys.readouterr().out.rpartition("A rehearsal on a tiny model")[2]
    assert "Failed: nothing" in block and "residual_layer_norm" in block
    rows = [line.split("|")[1:3] for line in block.splitlines() if line.startswith("| ")]
    timed = {name.strip() for name, wall_ms in rows if wall_ms.strip()[:1].isdigit()}
    assert {"gpt1.GPT(fused=True)", "SDPA model, compiled", "transformers, eager"} < timed
    assert {"gpt1.fuse(transformers)", "transformers on SDPA, eager", "transformers on SDPA, compiled"} < timed


def test_an_archive_may_hold_the_checkout_in_a_folder(run, tmp_path):
    shutil.copytree(ROOT / "bench", tmp_path / "upload/gpt1-main/bench")
    archive = shutil.make_archive(tmp_path / "gpt1", "zip", tmp_path / "upload")
    assert run(archive, last="install")["checkout"].name == "gpt1-main"


@pytest.mark.parametrize(
    ("source", "message"), [("", "Set SOURCE"), (ROOT / "docs", "holds no checkout"), (ROOT / "absent", "no file")]
)
def test_a_bad_source_is_named(run, source, message):
    with pytest.raises(ValueError, match=message):
        run(source)
