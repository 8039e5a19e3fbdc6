"""What one greedy token costs on a GPU, counted without one: `python -m bench.decode_cost h100`. Never timings."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from triton.runtime.cache import get_cache_manager

import gpt1
from bench import machine_code
from bench.cost import DTYPES
from bench.decode_limit import bytes_to_read
from bench.ledger import counting
from bench.standin import CARDS, Launch, stand_in
from gpt1.generate.decoders import read_model
from gpt1.generate.sampling import Chooser
from gpt1.generate.settings import Settings
from gpt1_kernels.decode import DecodeWeights, KernelDecoder

WAYS = ("few_rows", "overlapped", "cublas")


def token_cost(
    gpu: str, *, rows: int = 1, cached: int = 256, dtype: str = "bf16", way: str = "few_rows", **sizes: Any
) -> dict[str, Any]:
    """A step and the choice of its token. Other keywords are fields of the `Config`.

    A tensor counts once for each launch that reads or writes it. Of a cache that is its filled part, and of an
    embedding table one row a sequence: tests/kernels/test_decode.py shows that attention reads no more.
    """
    config, launches = gpt1.Config(**sizes), []
    with stand_in(gpu) as driver:
        with counting(driver):
            params = read_model(gpt1.GPT(config).to(DTYPES[dtype]), torch.device("cpu"))
            decoder = KernelDecoder(DecodeWeights(params, DTYPES[dtype]), rows=rows, capacity=config.n_positions)
        decoder.variant = way
        ids, chooser = torch.zeros(rows, dtype=torch.int64), Chooser(Settings(), rows, torch.device("cpu"))
        with counting(driver) as ledger:
            count = driver.on_launch
            driver.on_launch = lambda launch: launches.append(launch) or count(_as_read(launch, cached))
            chooser.choose(decoder.step(ids), history=ids[:, None])

    ledger.entries["aten.embedding"].bytes = 4 * rows * params.tokens[0].nbytes  # two rows read, and two written
    moved, least = (
        sum(entry.bytes for entry in ledger.entries.values()),
        bytes_to_read(config, DTYPES[dtype], rows, cached),
    )
    repeats, kernels = Counter(launch.metadata.hash for launch in launches), {}
    for launch in launches:
        row = {"launches": repeats[launch.metadata.hash], "programs": launch.grid[0] * launch.grid[1]}
        row["overlapped"] = bool(getattr(launch.metadata, "launch_pdl", False))
        if CARDS[gpu].backend == "cuda":
            row["waits"] = "griddepcontrol.wait" in _ptx(launch)
            code = machine_code.read(launch.binary)
            row |= {name: getattr(code, name) for name in ("registers", "spill_bytes", "instructions", "wide_share")}
        kernels[f"{launch.metadata.name} {launch.metadata.hash[:4]}"] = row
    return {
        "launches": sum(entry.launches for entry in ledger.entries.values()),
        "host_syncs": ledger.host_syncs,
        "megabytes": round(moved / 1e6, 1),
        "over_the_least": round(moved / least, 3),
        "kernels": kernels,
    }


def _ptx(launch: Launch) -> str:
    return Path(get_cache_manager(launch.metadata.hash).get_file(f"{launch.metadata.name}.ptx")).read_text()


def _as_read(launch: Launch, cached: int) -> Launch:
    filled = {name: value[:, :, : cached + 1] for name, value in launch.arguments.items() if name in ("keys", "values")}
    return launch._replace(arguments=launch.arguments | filled)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.decode_cost", description=__doc__)
    parser.add_argument("gpu", choices=CARDS)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--cached", type=int, default=256, help="tokens in each row's cache")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--way", choices=WAYS, default=WAYS[0])
    options = parser.parse_args()
    if options.rows < 1 or not 0 <= options.cached < gpt1.Config.n_positions:
        parser.error(f"--rows must be at least 1, and --cached from 0 to {gpt1.Config.n_positions - 1}")
    report = token_cost(**vars(options))
    for name, row in report.pop("kernels").items():
        print(f"{name:32}{json.dumps(row)}")
    print(f"\nCounts for {options.gpu}, not timings:", *(f"{key} {value}" for key, value in report.items()), sep="\n  ")


if __name__ == "__main__":
    main()
