"""Each command as a whole process, on Parquet files. A peer's time includes importing it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import polars as pl

from benchmarks.core import run_polars_online
from benchmarks.forecasts import simulate_table
from benchmarks.harness import EXTERNAL_PYTHON, Comparison, has_external_peers, run_external_peer
from benchmarks.sweep.jobs import LARGE_ROW_COUNT, measure_at_size
from benchmarks.sweep.peers import FLOOR, extrapolate_seconds, run_ruptures
from benchmarks.tables import make_drifting_table


def compare_at_size(rows: int) -> Iterator[Comparison]:
    table = make_drifting_table(rows, 10)

    def run(function: Callable[[], object]) -> float:
        return measure_at_size(rows, function)[0]

    with tempfile.TemporaryDirectory() as directory:

        def run_python(*arguments: str) -> None:
            # Installing a package compiles its bytecode, which a source tree may lack.
            command, variables = [sys.executable, *arguments], {"PYTHONDONTWRITEBYTECODE": ""}
            subprocess.run(
                command, cwd=directory, env=os.environ | variables, check=True, capture_output=True
            )

        def time_script(imports: str, file: str, suffix: str = "") -> float:
            code = f"import {imports}, polars; polars.read_parquet({file!r}){suffix}"
            return run(partial(run_python, "-c", code))

        table.write_parquet(f"{directory}/old.parquet")
        table.with_columns(pl.col("time") + rows).write_parquet(f"{directory}/new.parquet")
        start_up = time_script("polars_online", "old.parquet")
        copy = ".write_parquet('out.parquet')"
        online = "polars-online", start_up + extrapolate_seconds(run_polars_online, table, 30_000)
        pair = (
            "polars-online",
            start_up + extrapolate_seconds(run_polars_online, table["time", "x0", "y"], 30_000),
        )
        floor = "a copy of the file", time_script("numpy", "new.parquet", copy), FLOOR
        roles, output = "old.parquet --time time", "--output out.parquet"
        jobs = {
            f"backtest {roles} --target y": (*online, 2),
            f"fit {roles} --target y --save old.fit": (*online, 1),
            f"predict new.parquet --fit old.fit {output}": floor,
            "update new.parquet --fit old.fit --save new.fit": (*online, 1),
            f"track {roles} --x x0 --y y": (*pair, 1),
            f"weights {roles} --decay {rows / 10} {output}": floor,
        }
        if rows <= LARGE_ROW_COUNT:
            search = time_script("ruptures", "old.parquet")
            search += extrapolate_seconds(run_ruptures, table, 1_000)
            jobs[f"drift {roles} --target y"] = "ruptures", search, 1
            unpivot = time_script("numpy", "new.parquet", f".unpivot(index='time'){copy}")
            line = f"explain new.parquet --fit old.fit {output}"
            jobs[line] = "an unpivoted copy of the file", unpivot, FLOOR
        if has_external_peers():
            series = simulate_table(rows // 100, 100)
            series.write_parquet(f"{directory}/series.parquet")
            command = [EXTERNAL_PYTHON, "-c", "import mlforecast, polars"]
            lags = run(partial(subprocess.run, command, check=True))
            lags += run_external_peer("forecast_linear", series)[0]
            panel = "series.parquet --time month --target turnover --group series"
            jobs[f"forecast {panel} --horizon 12 {output}"] = "mlforecast, linear", lags, 1
        for line, (peer, peer_cost, target) in jobs.items():
            upweight_cost = run(partial(run_python, "-m", "upweight", *line.split()))
            yield Comparison(
                f"{line.split()[0]}, {rows:,} rows, command", peer, upweight_cost, peer_cost, target
            )
