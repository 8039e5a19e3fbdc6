"""A report's arithmetic, tables and files, from made-up rows."""

import codecs
import json

import pytest

from bench.report import Report, join

MACHINE = {
    "hardware": "a test bench",
    "backend": "triton",
    "disabled": "",
    "versions": {"torch": "2"},
    "peak_flops": 1e12,
    "peak_flops_source": "made up",
}


def report_of(*rows, **machine):
    report = Report(MACHINE | machine)
    for row in rows:
        report.add({"group": "step", "name": "ours", **row})
    return report


def cells(text, name):
    line = next(line for line in text.splitlines() if line.startswith(f"| {name} "))
    return [cell.strip() for cell in line[1:-1].split(" | ")]


def test_rates_and_ratios_follow_from_the_times():
    work = {"tokens": 1000, "flops": 1e11, "peak_memory_bytes": 5e8}
    ours = {"seconds": 0.5, "kernel_seconds": 0.25, **work}
    baseline = {"name": "baseline", "seconds": 1.0, "kernel_seconds": 0.75, "SDPA": "cudnn", **work}
    tables = report_of(ours, baseline, {"name": "big", "status": "out of memory"}).tables()
    assert cells(tables, "ours") == ["ours", "500", "250", "2,000", "20.0%", "500", "1.00×", "1.00×", ""]
    assert cells(tables, "baseline") == [
        "baseline",
        "1,000",
        "750",
        "1,000",
        "10.0%",
        "500",
        "2.00×",
        "3.00×",
        "SDPA: cudnn",
    ]
    assert cells(tables, "big") == ["big", *[""] * 7, "out of memory"]


def test_no_ratio_is_given_when_the_first_row_did_not_run():
    assert "×" not in report_of({"status": "FAILED"}, {"name": "baseline", "seconds": 1.0}).tables()


def test_the_heading_says_when_kernels_were_left_out():
    assert "no Triton kernel was timed" in report_of(backend="torch").tables()
    assert "no Triton kernel was timed" not in report_of().tables()
    assert "no Triton kernel was timed" not in report_of(backend="triton+sdpa").tables()
    assert "GPT1_DISABLE=attention" in report_of(disabled="attention").tables()


def test_a_long_profile_is_cut_without_losing_time():
    kernels = [{"name": f"k{index}", "launches": 2, "seconds": 1e-3} for index in range(30)]
    report = report_of({"seconds": 1.0, "kernel_seconds": 0.03, "kernels": kernels})
    assert cells(report.profiles(), "`5 others`") == ["`5 others`", "10", "5.00"]
    assert len(report.rows[0]["kernels"]) == 30


def test_joined_runs_are_compared_with_the_first_and_a_missing_run_is_passed_over(tmp_path):
    first, second = report_of({"seconds": 1.0}), report_of({"name": "baseline", "seconds": 4.0})
    first.tuning = {"kernel": 1}
    first.notices, second.notices = ["gpt1: a trial\nfailed"], ["gpt1: a trial\nfailed", "another"]
    first.save_json(tmp_path / "a")
    second.save_json(tmp_path / "c")
    saved = tmp_path / "c/report.json"
    saved.write_bytes(codecs.BOM_UTF8 + saved.read_bytes().replace(b"\n", b"\r\n"))
    joined = join([tmp_path / name for name in "abc"])
    assert [(row["name"], row["ratio"]) for row in joined.rows] == [("ours", 1.0), ("baseline", 4.0)]
    assert joined.tuning == {"kernel": 1}
    assert "made up\n- Notice: a trial failed\n- Notice: another\n" in joined.tables()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(vars(report_of(hardware="another"))), "has hardware 'another', but"),
        (json.dumps(vars(report_of()) | {"version": 2}), "has format version 2; this code reads 1"),
        ('{"machine": ', "is not a benchmark report"),
        ('{"benchmarks": []}', "is not a benchmark report"),
        (json.dumps({"machine": MACHINE, "rows": [{"group": "step"}]}), "is not a benchmark report: .*'name'"),
    ],
    ids=["another machine", "a later format", "cut short", "other JSON", "a missing field"],
)
def test_join_refuses_what_it_cannot_compare(tmp_path, text, message):
    report_of().save_json(tmp_path / "a")
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        join([tmp_path / "a", tmp_path])
