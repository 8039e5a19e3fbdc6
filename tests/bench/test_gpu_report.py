"""gpu_report.sh: its order, limits and failures with a stand-in for Python, and a real rehearsal."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")

SCRIPT = Path(__file__).parents[2] / "bench/gpu_report.sh"
TEST_FILES = ["tests/kernels/test_a.py", "tests/kernels/test_b.py", "tests/kernels/offline/test_c.py"]
HEADLINE = ["Step: ours", "Step: SDPA model, compiled"]
STAND_IN = """#!/bin/bash
echo "interpret=${TRITON_INTERPRET-} cache=${TRITON_CACHE_DIR-} $*" >>"$CALLS"
case $* in
    *bench.workload*) echo "$GPU" ;;
    *bench.report*) mkdir "$3" && echo "the tables" >"$3/report.md" && echo "{}" >"$3/report.json" ;;
    *"$FAIL"*) echo "1 failed"; exit 1 ;;
    *"$HANG"*) echo $$ >"$CALLS.pid"; echo "$BEFORE_HANG"; exec sleep 100 ;;
    *"$SLOW"*) sleep 6 ;;
    *"gpt1 check"*) echo "gpt1: a notice" >&2 ;;
    *) echo "2 passed" ;;
esac
"""


@pytest.fixture
def start(tmp_path):
    """Start a copy of the script, in a checkout with a space in its name, from outside that checkout."""
    checkout = tmp_path / "a checkout"
    for name in [*TEST_FILES, "bench/gpu_report.sh"]:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).touch()
    shutil.copy(SCRIPT, checkout / "bench")
    (tmp_path / "python").write_text(STAND_IN)
    (tmp_path / "python").chmod(0o755)

    def start(*arguments, **settings):
        env = {"PATH": os.environ["PATH"], "PYTHON": "./python", "CALLS": str(tmp_path / "calls")}
        env |= {"GPU": "64 a GPU", "FAIL": "nothing", "HANG": "nothing", "SLOW": "nothing"}
        env |= {"TRITON_INTERPRET": "1", **settings}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(["a checkout/bench/gpu_report.sh", *arguments], cwd=tmp_path, env=env, **pipes)

    return start


def finish(process):
    _, errors = process.communicate(timeout=120)
    return process.returncode, errors.decode()


def results(folder):
    """Each stage's result, from the report's first table."""
    table = (folder / "report.md").read_text(encoding="utf-8").split("\n\n")[2]
    return dict(line[2:].split(" | ")[:2] for line in table.splitlines()[2:])


@pytest.mark.parametrize("gpu", ["64 a GPU", "1 CPU"])
def test_the_headline_comes_first_and_only_a_rehearsal_is_tiny(start, tmp_path, gpu):
    assert finish(start("my report", GPU=gpu)) == (0, "")
    folder, is_rehearsal = tmp_path / "my report", "CPU" in gpu
    assert list(results(folder))[:6] == [*HEADLINE, "gpt1 check", "The other gpu tests", *TEST_FILES[:2]]
    assert set(results(folder).values()) == {"ok"}
    assert sorted(os.listdir(folder)) == ["log.txt", "report.json", "report.md"]
    report = (folder / "report.md").read_text()
    assert ("rehearsal" in report) == is_rehearsal and "```\ngpt1: a notice\n```" in report
    for call in (tmp_path / "calls").read_text().splitlines():
        assert "offline" not in call.partition(" -m ")[2].replace(str(tmp_path), "")
        assert call.startswith("interpret= ")
        assert ("cache= " not in call) == ("tests/kernels" in call)
        assert ("--tiny" in call) == ("--benchmark-only" in call and is_rehearsal)


def test_a_small_gpu_gets_no_batch_above_its_own(start, tmp_path):
    assert finish(start("out", GPU="8 Tesla T4"))[0] == 0
    assert set(re.findall(r"--batches (\S+)", (tmp_path / "calls").read_text())) == {"8"}
    assert (tmp_path / "out/report.md").read_text().startswith("# Report from Tesla T4\n")


def test_a_limit_that_has_run_out_cuts_all_but_the_headline(start, tmp_path):
    assert finish(start("out", "30", SLOW="-k fused --batches"))[0] == 0  # 30 seconds leave 5 for the stages
    stages = results(tmp_path / "out")
    assert [stages.pop(name) for name in HEADLINE] == ["ok", "ok"]
    assert set(stages.values()) == {"not run: out of time"}


def test_it_goes_on_after_a_failure_and_a_hang(start, tmp_path):
    assert finish(start("out", "45", FAIL="test_a.py", HANG="transformers_eager"))[0] == 1
    stages = results(tmp_path / "out")
    assert stages.pop("tests/kernels/test_a.py") == "FAILED: exit status 1"
    assert stages.pop("Step: eager baselines") == "stopped: out of time"
    assert stages["gpt1 check"] == "ok"
    assert "1 failed" in (tmp_path / "out/log.txt").read_text()


def test_a_failure_is_not_hidden_by_running_out_of_time(start, tmp_path):
    assert finish(start("out", "30", HANG="test_b.py", BEFORE_HANG="1 failed, 3 passed"))[0] == 1
    assert results(tmp_path / "out")["tests/kernels/test_b.py"] == "FAILED, then stopped: out of time"


def test_an_interrupt_stops_the_stage_and_keeps_what_finished(start, tmp_path):
    os.mkfifo(tmp_path / "calls.pid")
    process = start("out", HANG="transformers_eager")
    stage = int((tmp_path / "calls.pid").read_text())
    process.send_signal(signal.SIGTERM)
    assert finish(process)[0] == 130
    assert list(results(tmp_path / "out"))[-1] == "BERT"
    assert not Path(f"/proc/{stage}").exists()


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ([], {}, "usage"),
        (["out", "soon"], {}, "usage"),
        (["python/out"], {}, "cannot be written to python/out"),
        (["a checkout"], {}, "a checkout is not empty"),
        (["out"], {"PYTHON": "no-such-python"}, "there is no no-such-python"),
        (["out"], {"PYTHON": "/bin/false"}, "cannot import torch"),
    ],
)
def test_bad_arguments_get_one_line(start, arguments, settings, message):
    status, errors = finish(start(*arguments, **settings))
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors


@pytest.mark.exhaustive
def test_every_stage_runs(tmp_path):
    subprocess.run([SCRIPT, tmp_path, "7200"], env=os.environ | {"PYTHON": sys.executable}, check=True)
    assert {result for stage, result in results(tmp_path).items() if not stage.startswith(("tests/", "The other"))} == {
        "ok"
    }
    timed = {row["name"] for row in json.loads((tmp_path / "report.json").read_bytes())["rows"] if "seconds" in row}
    assert {"gpt1.GPT(fused=True)", "SDPA model, compiled", "transformers, compiled", "PyTorch, compiled"} <= timed
