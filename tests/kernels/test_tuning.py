"""Tuning chooses no candidate whose results disagree with the others', and survives a lack of memory."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.cache import FileCacheManager

from gpt1_kernels import BackendError
from gpt1_kernels.runtime import backend, devices, launch, tuning

pytestmark = pytest.mark.unchecked

RIGHT, ALSO_RIGHT, SCALED, HALF_WRITTEN, NOT_FINITE, ROUNDS_OTHERWISE = ({"WAY": way} for way in range(6))


@triton.jit
def _double(x, out, partial, WAY: tl.constexpr):
    """The two right ways leave their sum in different rows of `partial`."""
    index = tl.arange(0, 64)
    values = tl.load(x + index) * (2.5 if WAY == 2 else 2.0)
    if WAY == 5:
        values = (values + 1) - 1
    tl.store(out + 2 * index, tl.where((index == 9) & (WAY == 4), float("nan"), values), (index < 32) | (WAY != 3))
    tl.store(partial + WAY % 2, tl.sum(values))


@pytest.fixture
def tune(monkeypatch, tmp_path, device):
    """Gives the candidate that is chosen, where the later ones are the faster."""
    times = iter(0.5**n for n in range(99))

    def benchmark(call, **_):
        call()
        return [next(times)]

    def run(candidates, x=None, tune_from=0):
        monkeypatch.setattr(launch, "TUNE_FROM", tune_from)
        kernel = launch.Kernel(_double, grid=lambda _: (1,), candidates=lambda _: {"other": candidates}, writes=writes)
        x = torch.randn(64, device=device) if x is None else x
        named = {"x": x, "out": (2 * x).repeat_interleave(2)[::2], "partial": x.new_zeros(2)}  # as a last step left it
        return kernel._choose(named, x, devices.Hardware("other", 1, "card"))

    writes = ("out", "partial")
    driver = mock.Mock(**{"runtime.driver.active.get_benchmarker.return_value": benchmark}, __version__="3")
    driver.runtime.OutOfResources = triton.runtime.OutOfResources
    monkeypatch.setattr(tuning, "triton", driver)
    monkeypatch.setattr(launch, "interpreting", lambda: False)
    monkeypatch.setattr(launch, "KERNELS", {})
    monkeypatch.setattr(launch.Kernel, "source", "")
    monkeypatch.setattr(tuning, "get_cache_manager", lambda key: FileCacheManager(str(tmp_path / key)))
    monkeypatch.setattr(backend, "_noticed", set())
    monkeypatch.setattr(tuning, "chosen", {})
    return run


def test_candidates_that_share_out_their_sums_differently_agree(tune, caplog):
    assert tune([RIGHT, ALSO_RIGHT]) == ALSO_RIGHT and not caplog.messages


@pytest.mark.parametrize("wrong", [SCALED, HALF_WRITTEN, NOT_FINITE], ids=["scaled", "half written", "not finite"])
def test_the_fastest_is_not_chosen_if_it_is_wrong(tune, wrong, caplog):
    assert tune([RIGHT, ALSO_RIGHT, wrong]) == ALSO_RIGHT
    assert "_double give different results" in caplog.text


def test_a_wrong_first_candidate_serves_no_launch_in_this_process_or_the_next(tune):
    candidates = [SCALED, RIGHT, ALSO_RIGHT]
    assert tune(candidates) == ALSO_RIGHT
    tuning.chosen.clear()
    assert tune(candidates, tune_from=1000) == RIGHT
    assert tune(candidates) == ALSO_RIGHT


def test_without_a_majority_none_is_chosen(tune):
    with pytest.raises(BackendError, match=r"_double .* GPT1_DISABLE"):
        tune([RIGHT, SCALED])


def test_a_tie_over_rounding_errors_is_no_fault_and_leaves_the_choice_open(tune, device, caplog):
    assert tune([RIGHT, ROUNDS_OTHERWISE], 1e-9 * torch.randn(64, device=device)) == RIGHT and not caplog.messages
    tuning.chosen.clear()
    assert tune([RIGHT, ROUNDS_OTHERWISE]) == ROUNDS_OTHERWISE


def test_a_minority_over_rounding_errors_is_no_fault(tune, device, caplog):
    x = 1e-9 * torch.randn(64, device=device)
    assert tune([RIGHT, ALSO_RIGHT, ROUNDS_OTHERWISE], x) == ALSO_RIGHT and not caplog.messages


def test_nothing_is_timed_during_another_threads_capture(tune):
    with ThreadPoolExecutor(1) as other:
        with backend.device_lock:
            assert other.submit(tune, [RIGHT, ALSO_RIGHT]).result(timeout=60) == RIGHT
        tuning.chosen.clear()
        assert other.submit(tune, [RIGHT, ALSO_RIGHT]).result() == ALSO_RIGHT
        assert backend.device_lock.acquire(blocking=False)  # or no later capture could begin
        backend.device_lock.release()


def test_an_overflow_in_the_input_is_no_disagreement(tune, device):
    x = torch.randn(64, device=device)
    x[3], x[4] = torch.inf, torch.nan
    assert tune([RIGHT, ALSO_RIGHT, SCALED], x) == ALSO_RIGHT


@pytest.mark.parametrize("stage", [(launch, "_zeros_laid_out_as"), (tuning, "_fastest")], ids=["comparing", "timing"])
def test_without_memory_the_first_candidate_runs_and_a_later_process_tunes(tune, stage):
    with mock.patch.object(*stage, side_effect=torch.OutOfMemoryError("CUDA out of memory.")):
        assert tune([RIGHT, ALSO_RIGHT]) == RIGHT
    assert tune([RIGHT, ALSO_RIGHT]) == RIGHT  # a run's results do not change in its middle
    tuning.chosen.clear()
    assert tune([RIGHT, ALSO_RIGHT]) == ALSO_RIGHT
