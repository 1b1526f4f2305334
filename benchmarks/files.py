"""Reading a large CSV, and the command line as a whole process."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

import upweight as uw
from benchmarks.harness import Comparison, measure_interleaved, measure_seconds

HEAVY = ("polars", "numba", "sklearn")


def write_clean_csv(path: Path, megabytes: int) -> None:
    """Datetimes, a label, whole numbers and decimals, as a program would export them."""
    rng, size, block = np.random.default_rng(0), 250_000, 0
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            ticks = (1_600_000_000 + block * size + np.arange(size)) * 1_000_000
            frame = pl.DataFrame(
                {"time": pl.Series(ticks).cast(pl.Datetime("us"))}
                | {"store": "store " + pl.Series(rng.integers(0, 500, size)).cast(pl.String)}
                | {f"count_{i}": rng.integers(0, 5000, size) for i in range(3)}
                | {f"x_{i}": rng.normal(size=size).round(6) for i in range(7)}
            )
            frame.write_csv(file, include_header=not block, datetime_format="%Y-%m-%d %H:%M:%S")
            block += 1


def run_python(*arguments: str) -> str:
    process = subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, text=True
    )
    return process.stderr


def run_comparisons() -> Iterator[Comparison]:
    imports = run_python("-X", "importtime", "-m", "upweight", "--help").split()
    light = sum(name not in imports for name in HEAVY)
    yield Comparison(
        "Heavy libraries that --help avoids", ", ".join(HEAVY), len(HEAVY), light, 1, ""
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        uw.datasets.chicago().write_csv(path)
        command = ["backtest", str(path), "--time", "date", "--target", "ridership"]
        yield Comparison(
            "upweight backtest on Chicago, as a process",
            "importing sklearn.linear_model and pandas",
            measure_seconds(lambda: run_python("-m", "upweight", *command), budget=5),
            measure_seconds(
                lambda: run_python("-c", "import sklearn.linear_model, pandas"), budget=5
            ),
            target=1,
        )
        write_clean_csv(path, 500)
        upweight_cost, *peers = measure_interleaved(
            lambda: uw.read(path, quiet=True),
            lambda: pl.read_csv(path),
            lambda: pl.read_csv(path, try_parse_dates=True),
            budget=8,
        )
        names = "polars.read_csv", "the same, parsing dates as we do"
        for peer, peer_cost in zip(names, peers, strict=True):
            yield Comparison(
                "Read a clean 500 MB CSV", peer, upweight_cost, peer_cost, target=1 / 1.5
            )
