import math
import signal
import threading

import pytest
import torch
from torch.testing import assert_close

from gpt1.training.hardware import choose_device, peak_flops
from gpt1.training.loop import Options, Recipe
from gpt1.training.plot import plot_log
from gpt1.training.step import Step
from gpt1.training.world import World
from tests.training.support import RandomTokens, checkpoint, fit, history, metrics, tiny_model

CPU = World(torch.device("cpu"))


class Overflows(RandomTokens):
    def __init__(self, *steps):
        super().__init__()
        self.steps, self.calls = steps, 0

    def loss(self, model, batch, totals):
        self.calls += 1
        return super().loss(model, batch, totals) * (math.inf if self.calls in self.steps else 1)


@pytest.mark.parametrize("micro_batch_size", [1, 2, 3, 4, 9])
def test_any_split_of_a_batch_gives_the_whole_batchs_gradient(micro_batch_size):
    job, whole = RandomTokens(), tiny_model()
    batch = job.collate(job.examples(0))
    assert (batch["labels"] != -100).sum(1).tolist() == [2, 6, 10, 14]
    loss = whole(batch["ids"], labels=batch["labels"]).loss
    loss.backward()

    step = Step(tiny_model(), job, Recipe(steps=1, clip=0), Options(micro_batch_size), CPU)
    work = step.load(0)
    assert max(len(batch["ids"]) for batch in work.batches) <= micro_batch_size
    assert_close(step(work).values[0], loss)
    assert_close([p.grad for p in step.model.parameters()], [p.grad for p in whole.parameters()])


def test_four_by_one_and_two_by_two_give_the_same_updates(tmp_path):
    one, two = (fit(tmp_path / str(size), options=Options(size), eps=1e-4) for size in (1, 2))
    assert_close(one.state_dict(), two.state_dict())
    assert not torch.allclose(one.lm_head.weight, tiny_model().lm_head.weight, atol=1e-3)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_keeps_fp32_weights_and_follows_fp32(tmp_path, precision, dtype):
    fit(tmp_path / "full")
    model = fit(tmp_path / "mixed", precision=precision)
    assert {param.dtype for param in model.parameters()} == {torch.float32}
    assert checkpoint(tmp_path / "mixed")["optimizer.scale"] == (65_536 if precision == "fp16" else 1)
    for name in ("loss", "grad_norm"):
        full, mixed = ([line[name] for line in metrics(tmp_path / folder)] for folder in ("full", "mixed"))
        assert mixed != full
        assert mixed == pytest.approx(full, rel=2 * torch.finfo(dtype).eps)


def test_an_infinite_gradient_is_skipped_and_reported(tmp_path, capsys):
    fit(tmp_path / "three", Overflows(3), steps=3, warmup=4)
    fit(tmp_path / "two", steps=2, warmup=4)
    assert_close(checkpoint(tmp_path / "three"), checkpoint(tmp_path / "two"), rtol=0, atol=0)
    assert history(tmp_path / "three")[2].items() >= {"step": 3, "loss": None, "skipped": True}.items()
    assert "step 3: skipped" in capsys.readouterr().out


def test_a_run_that_only_skips_is_stopped(tmp_path):
    with pytest.raises(ValueError, match="50 steps in a row"):
        fit(tmp_path, Overflows(*range(100)), steps=100)


def test_dropout_differs_by_step_and_seed():
    def losses(seed):
        step = Step(tiny_model(0.5), RandomTokens(), Recipe(steps=3, lr=0, seed=seed), Options(), CPU)
        return [step(step.load(0)._replace(step=number)).read()["loss"] for number in (0, 1, 0)]

    first, second, again = losses(0)
    assert first == again
    assert len({first, second, *losses(1)}) == 4


def test_the_next_batch_loads_during_a_step(tmp_path):
    asked = threading.Event()

    class Waits(RandomTokens):
        def examples(self, step):
            if step == 1:
                asked.set()
            return super().examples(step)

        def loss(self, model, batch, totals):
            assert asked.wait(30)
            return super().loss(model, batch, totals)

    fit(tmp_path, Waits(), steps=2)


def test_evaluation_runs_in_eval_mode_and_joins_its_steps_line(tmp_path):
    class Scores(RandomTokens):
        def evaluate(self, model, step):
            assert not model.training and not torch.is_grad_enabled()
            return {"score": step / 10}

        def loss(self, model, batch, totals):
            assert model.training
            return super().loss(model, batch, totals)

    fit(tmp_path, Scores(), steps=5, options=Options(eval_every=2))
    assert [line.get("score") for line in metrics(tmp_path)] == [None, 0.2, None, 0.4, 0.5]


def test_a_losss_terms_are_logged_apart_given_to_the_callback_and_drawn(tmp_path, capsys):
    class TwoTerms(RandomTokens):
        def loss(self, model, batch, totals):
            loss = super().loss(model, batch, totals)
            return {"quarter_loss": loss / 4, "loss": loss}

        def evaluate(self, model, step):
            return {"dev_loss": 2.0, "dev_score": math.nan}

    lines = []
    fit(tmp_path / "parts", TwoTerms(), options=Options(micro_batch_size=1, on_log=lines.append))
    fit(tmp_path / "whole", options=Options(micro_batch_size=1))
    assert_close(checkpoint(tmp_path / "parts"), checkpoint(tmp_path / "whole"), rtol=0, atol=0)
    assert lines == metrics(tmp_path / "parts") and (lines[-1]["dev_loss"], lines[-1]["dev_score"]) == (2, None)
    assert [4 * line["quarter_loss"] for line in lines] == [line["loss"] for line in metrics(tmp_path / "whole")]
    assert f"quarter_loss {lines[-1]['quarter_loss']:.3f}" in capsys.readouterr().out

    plot_log(tmp_path / "parts/two.png", {"loss": ["loss"], "terms": ["*_loss"], "score": ["dev_score"]})
    plot_log(tmp_path / "parts/none.png", {"score": ["dev_score"]})
    assert [path.name for path in tmp_path.glob("parts/*.png")] == ["two.png"]


def test_a_second_ctrl_c_interrupts_at_once_and_the_handler_is_put_back(tmp_path):
    class Impatient(RandomTokens):
        def loss(self, model, batch, totals):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, Impatient())
    assert signal.getsignal(signal.SIGINT) is handler


def test_running_out_of_memory_names_the_flag(tmp_path):
    class Huge(RandomTokens):
        def loss(self, model, batch, totals):
            raise torch.OutOfMemoryError

    with pytest.raises(ValueError, match=r"with 4 examples in a micro-batch.*--micro-batch-size"):
        fit(tmp_path, Huge())


def test_a_terminals_bar_shows_loss_speed_mfu_and_time_left(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "160")
    monkeypatch.setattr("gpt1.training.monitor.peak_flops", lambda name: 1e9)
    job = RandomTokens()
    job.flops_per_token = 1000
    fit(tmp_path, job)
    last, out = metrics(tmp_path)[-1], capsys.readouterr().out
    assert last["mfu"] == pytest.approx(last["tokens_per_sec"] / 1e6)
    assert all(part in out for part in ["━", "6/6", f"loss {last['loss']:.3f}", "tokens/sec", "MFU", "0:00:00 left"])


def test_tensorboard_gets_every_step(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    fit(tmp_path, options=Options(tensorboard=True))
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in logged] == [
        (line["step"], line["loss"]) for line in metrics(tmp_path)
    ]


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA RTX A4000", None),
        ("CPU", None),
    ],
)
def test_a_gpu_is_not_taken_for_one_with_a_like_name(name, tflops):
    assert peak_flops(name) == (tflops and tflops * 1e12)


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "cuda:-1"])
def test_a_missing_device_is_named(name):
    with pytest.raises(ValueError, match=name):
        choose_device(name)
