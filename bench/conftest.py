"""The benchmarks' options, and their report.

Any test that uses `benchmark` becomes a row of the table named by `benchmark.group`, and is compared with the first
row there. Its `extra_info` may hold a `name`, and the `tokens` and `flops` of one call; other keys become notes.
A test that skips or fails becomes a row that says why.
"""

import logging
import os
import tempfile
from pathlib import Path

import pytest
import torch

from bench.machine import describe
from bench.report import Report
from bench.workload import workloads
from gpt1_kernels import tuning_choices

_REPORT = pytest.StashKey[Report]()
_FIRST_FILES = ["test_step.py", "test_bert.py", "test_ops.py"]


def pytest_addoption(parser):
    add = parser.getgroup("gpt1 benchmarks").addoption
    add("--batches", type=batch_sizes, help="Such as 64,32,16,8. Default: up to 64, as fits the GPU; 1 on a CPU.")
    add("--dropouts", type=dropout_rates, default=[0.1], help="Dropout rates, such as 0.1,0. Default: 0.1.")
    add("--compile-mode", choices=["default", "max-autotune-no-cudagraphs"], help="The baselines' torch.compile mode.")
    add("--tiny", action="store_true", help="Rehearse every contender on a tiny model. The figures mean nothing.")
    add("--report", type=Path, default=Path(".benchmarks/report"), help="The folder for tables, JSON and the plot.")


def batch_sizes(text):
    sizes = [int(word) for word in text.split(",")]
    if min(sizes) < 1:
        raise pytest.UsageError(f"--batches holds {min(sizes)}; a batch size must be at least 1")
    return list(dict.fromkeys(sizes))


def dropout_rates(text):
    rates = [float(word) for word in text.split(",")]
    if not all(0 <= rate < 1 for rate in rates):
        raise pytest.UsageError(f"--dropouts is {text}; a rate must be at least 0 and under 1")
    return list(dict.fromkeys(rates))


def pytest_configure(config):
    config.addinivalue_line("markers", "not_brief: a contender that a CPU runs only under --tiny")


def pytest_generate_tests(metafunc):
    if "workload" in metafunc.fixturenames:
        cases = workloads(*map(metafunc.config.getoption, ["batches", "dropouts", "tiny"]))
        metafunc.parametrize("workload", cases, ids=[case.id for case in cases], indirect=True, scope="module")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The headline comes first, so that a run which is cut short still has it."""
    left_out = [item for item in items if _is_left_out(item)]
    config.hook.pytest_deselected(items=left_out)
    order = [Path(__file__).with_name(name) for name in _FIRST_FILES]
    kept = [item for item in items if item not in left_out]
    items[:] = sorted(kept, key=lambda item: order.index(item.path) if item.path in order else len(order))


def _is_left_out(item):
    return item.get_closest_marker("not_brief") is not None and item.callspec.params["workload"].brief


@pytest.fixture(scope="module")
def workload(request):
    yield request.param
    torch.compiler.reset()  # or the next shapes would count towards the limit on recompiles


@pytest.fixture(scope="session", autouse=True)
def _session(pytestconfig):
    folder = pytestconfig.getoption("report")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        pytest.exit(f"the report cannot be written to {folder}: {error.strerror}", pytest.ExitCode.USAGE_ERROR)
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET", "0") != "0":
            patch.setenv("GPT1_BACKEND", "torch")  # the interpreter is never timed
        report = pytestconfig.stash[_REPORT] = Report(describe())
        # A failed trial or a fallback changes what was timed, and pytest would hide its notice.
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: report.note(record.getMessage())
        logging.getLogger("gpt1").addHandler(handler)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    outcome = yield
    benchmark = getattr(item, "funcargs", {}).get("benchmark")
    if call.when != "call" or benchmark is None or benchmark.disabled:
        return outcome
    row = {"group": benchmark.group or item.originalname, "name": benchmark.param or item.name, **benchmark.extra_info}
    if call.excinfo:
        reason = str(call.excinfo.value).strip().partition("\n")[0][:120]
        row["status"] = reason if outcome.skipped else f"FAILED: {call.excinfo.typename}: {reason}"
    elif benchmark.stats:
        stats = benchmark.stats.stats
        row["seconds"] = stats.median
        row["spread"] = (stats.max - stats.min) / 2 / stats.median if stats.rounds > 1 else None
    report = item.config.stash[_REPORT]
    report.add(row)
    report.tuning = tuning_choices()
    report.save_json(item.config.getoption("report"))  # after every row, in case the next one kills the process
    benchmark.extra_info.update({key: row[key] for key in ("tokens_per_sec", "mfu", "ratio") if key in row})
    return outcome


def pytest_benchmark_update_json(config, output_json):
    """pytest-benchmark saves only what it timed; the report also has the rows that could not run."""
    if _REPORT in config.stash:
        output_json["report"] = vars(config.stash[_REPORT])


def pytest_benchmark_group_stats(config):
    """No groups, so that pytest-benchmark's own tables do not bury the report, unless an option needs them."""
    wanted = any(config.getoption(f"benchmark_{name}") for name in ("compare", "histogram", "cprofile", "verbose"))
    return None if wanted else []


def pytest_terminal_summary(terminalreporter, config):
    report, folder = config.stash.get(_REPORT, None), config.getoption("report")
    if report is not None and report.rows:
        terminalreporter.section("benchmarks")
        terminalreporter.write_line(report.tables())
        report.save(folder)
        terminalreporter.write_line(f"The tables, their JSON and a plot are in {folder}")
