"""What the offline tests run in the compiling process."""

import contextlib
import itertools
import tempfile
from unittest import mock

import torch
import triton
from triton.runtime.cache import FileCacheManager

import gpt1
import gpt1_kernels
from bench import machine_code
from bench.ledger import Ledger, counting
from bench.standin import stand_in
from gpt1_kernels.common.dropout import Dropout
from gpt1_kernels.runtime import choices
from gpt1_kernels.runtime.launch import KERNELS


def variants_over_lengths(lengths):
    """For each kernel, how many compiled variants a model needs for all these lengths."""
    variants = {}
    with stand_in("h100") as driver, counting(driver) as ledger:
        model = gpt1.GPT(gpt1.Config(n_layer=1))
        for length in lengths:
            ids = torch.zeros(1, length, dtype=torch.int64)
            with torch.autocast("cpu", torch.bfloat16):
                model(ids, labels=ids).loss.backward()
    for name, entry in ledger.entries.items():
        if entry.last:
            variants[name.split()[0]] = variants.get(name.split()[0], 0) + 1
    return variants


def attention_spills(gpu, dtype, dropout_p, head_size):
    """The spilled bytes of every candidate of the three passes, for each mask, and with a ragged last tile."""
    from gpt1_kernels.ops.attention import backward, forward, spans

    spills = {}
    for length, masked, causal in itertools.product([512, 500], [False, True], [True, False]):
        with stand_in(gpu, try_all=True) as driver, counting(driver) as ledger:
            qkv = torch.empty(64, length, 3, 768 // head_size, head_size, dtype=dtype)
            seen = spans.make_spans(torch.ones(64, length) if masked else None, None)
            shared = {"qkv": qkv, "spans": seen, "sm_scale": head_size**-0.5, "causal": causal}
            dropout = Dropout.draw(dropout_p, qkv.device)
            output = forward.forward(dropout=dropout, **shared)
            for sum_bias in (True, False):
                backward.backward(
                    grad=output.out, output=output, keep_threshold=dropout.keep_threshold, sum_bias=sum_bias, **shared
                )
        for name, entry in ledger.entries.items():
            if name.startswith("attention"):
                spills[f"{name} {length=} {masked=} {causal=}"] = machine_code.read(entry.last.binary).spill_bytes
    return spills


def encoder_spills(gpu):
    """The spilled bytes of each candidate of the kernels that only an encoder's padded batch reaches."""
    from gpt1_kernels.block import gather, packing
    from gpt1_kernels.ops.gelu import kernel as gelu

    with stand_in(gpu, try_all=True) as driver, counting(driver) as ledger:
        x, mask = torch.empty(4096, 3072, dtype=torch.bfloat16), torch.ones(64, 128, dtype=torch.bool)
        gelu.backward(grad=x, x=x, bias=torch.empty(3072), exact=True, sum_bias=True, out=torch.empty_like(x))
        for documents in (None, mask.long()):
            gather.select(packing.padded(mask, documents, mask), mask.flatten().long(), size=4096)
    launched = {name: entry.last for name, entry in ledger.entries.items() if entry.last}
    return {name: machine_code.read(launch.binary).spill_bytes for name, launch in launched.items()}


def repeated_launches():
    """(variant, grid, arguments) of three launches: a first, the same again, and one on a misaligned tensor."""
    x, launches = torch.empty(8 * 64 + 1, dtype=torch.bfloat16), []
    with stand_in("h100") as driver:
        driver.on_launch = launches.append
        for start in (0, 0, 1):
            gpt1_kernels.bias_gelu(x[start : start + 512].view(8, 64), None)
    return [
        (launch.metadata.hash, launch.grid, [a for a in launch.arguments.values() if not isinstance(a, torch.Tensor)])
        for launch in launches
    ]


def tuning_story():
    """The second candidate is made the fastest. Returns (timings taken, ROWS launched) at each stage."""
    story, timings, launches = {}, [], []

    def benchmark(launch, quantiles, **_):
        launch()
        timings.append(1 / (1 + len(timings)))
        return timings[-1:] * len(quantiles)

    def run(stage, rows):
        timings.clear()
        gpt1_kernels.bias_gelu(torch.empty(rows, 512, dtype=torch.bfloat16), None)
        story[stage] = len(timings), launches[-1].arguments["ROWS"]

    def forget():
        choices.chosen.clear()
        choices.plans.clear()

    with tempfile.TemporaryDirectory() as folder, stand_in("h100") as driver:

        def cache(key):
            with triton.knobs.cache.scope():
                triton.knobs.cache.dir = folder
                return FileCacheManager("choices")

        driver.get_benchmarker, driver.on_launch = lambda: benchmark, launches.append
        with mock.patch("gpt1_kernels.runtime.tuning.get_cache_manager", cache):
            run("small", 8)
            run("large", 16_384)
            run("new length", 17_000)
            saved = gpt1_kernels.tuning_choices()
            forget()
            run("new process", 16_384)
            gpt1_kernels.restore_tuning({variant: config | {"ROWS": 8} for variant, config in saved.items()})
            run("restored", 16_384)
            forget()
            cache("").put("{", "gpt1-choice.json", binary=False)
            run("damaged cache", 16_384)
    return story


def variants_timed_after_restoring(saved):
    """The kernels that a step of the paper's width tunes though these choices were restored."""
    with stand_in("h100") as driver, counting(driver):
        gpt1_kernels.restore_tuning(saved)
        restored, ids = gpt1_kernels.tuning_choices(), torch.zeros(64, 512, dtype=torch.int64)
        with torch.autocast("cpu", torch.bfloat16):
            loss = gpt1.GPT(gpt1.Config(n_layer=1))(ids, labels=ids).loss
        loss.backward()
        return [variant for variant, way in gpt1_kernels.tuning_choices().items() if restored.get(variant) != way]


def tuned_kernels():
    """For each kernel that the step tunes: the outputs on which its candidates must agree."""
    with stand_in("h100") as driver, counting(driver):
        ids = torch.zeros(64, 512, dtype=torch.int64)
        with torch.autocast("cpu", torch.bfloat16):
            loss = gpt1.GPT(gpt1.Config(n_layer=1))(ids, labels=ids).loss
        loss.backward()
        names = {variant.split()[1] for variant in gpt1_kernels.tuning_choices()} & KERNELS.keys()
    return {name: set(KERNELS[name].writes) & set(KERNELS[name].function.arg_names) for name in names}


def ways_of_gelu():
    """In each situation: whether the epilogue is chosen, and whether a choice is kept for later processes."""
    from gpt1_kernels.block import epilogue, linear, mlp

    def ask(gpu="h100", rows=8192, times=(2.0, 1.0), agrees=True, mode=contextlib.nullcontext):
        x, up, down = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(rows, 768), (768, 3072), (3072, 768)])
        layer = mlp.MLP(linear.Linear(up, up[0], None), linear.Linear(down, down[0], None), exact_gelu=False)
        cache, clock = mock.Mock(**{"get_file.return_value": None}), iter(times)
        with (
            stand_in(gpu) as driver,
            mock.patch("gpt1_kernels.runtime.tuning.get_cache_manager", lambda _: cache),
            mock.patch.object(epilogue, "_trial", return_value=print if agrees else None),
            mode(),
        ):
            driver.get_benchmarker = lambda: lambda *_, **__: [next(clock)]
            return epilogue.epilogue_wins(layer, x), cache.put.called

    return {
        "faster": ask(),
        "level": ask(times=(1.0, 0.99)),
        "wrong": ask(agrees=False),
        "small": ask(rows=4096),
        "not Hopper": ask("a100"),
        "under a dispatch mode": ask(mode=Ledger),
    }


def launches_with_descriptors():
    """(variant, the input's shape) of three launches."""
    from gpt1_kernels.ops.gelu import epilogue

    launches, matrix = [], torch.empty(64, 128, dtype=torch.bfloat16)
    with stand_in("h100") as driver:
        driver.on_launch = launches.append
        for rows in (128, 100, 300):
            epilogue.forward(matrix.new_empty(rows, 64), matrix, torch.empty(128))
    return [(launch.metadata.hash, tuple(launch.arguments["x"].shape)) for launch in launches]


def buffers_written_while_tuning():
    """For each launch of the in-place loss kernel, whether it was given the real logits."""
    from gpt1_kernels.ops.cross_entropy.kernel import score_rows

    logits, launches = torch.empty(1024, 40_512, dtype=torch.bfloat16), []
    with stand_in("h100", try_all=True) as driver:
        driver.on_launch = launches.append
        score_rows(logits, torch.zeros(1024, dtype=torch.int64), torch.ones(1024), torch.empty(1024), 40_478, 0.0)
    return [launch.arguments["logits"] is logits for launch in launches]


def counts_of_planted_costs():
    with stand_in("h100") as driver, counting(driver) as ledger:
        x = torch.ones(1000)
        (x + x).sum().item()
        x.tolist()
    return ledger.host_syncs, ledger.entries["aten.add"].bytes, ledger.peak
