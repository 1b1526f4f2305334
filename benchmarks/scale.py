"""Streaming's peak memory, and two workers against one.

`python -m benchmarks.scale` takes a row count for the streamed table: 100 million rows need 10 GB
of disk under TMPDIR. With `forecasts` in its place, it runs only the forecasts, and with `tasks` it
measures each task's CPU time and bytes.
"""

import pickle
import sys
import time
from collections.abc import Callable, Iterator
from datetime import date
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import polars as pl
from distributed import Future

import upweight as uw
from benchmarks.harness import Comparison, measure_interleaved, measure_peak_megabytes
from upweight.distributed.cluster import connect_cluster

FILE_ROWS = 2_000_000
POOLED = uw.Workflow(time="t", target="y", features=[f"x{j}" for j in range(10)])
PER_GROUP = uw.Workflow(time="t", target="y", group="shop", per_group=True)
FORECASTER = uw.Forecaster(time="month", target="y", group="item", horizon=6)
MONTH_COUNT = 24


def write_table(directory: Path, rows: int, rows_per_time: int = 2000) -> Path:
    """Ten features and a slope that swings, with `each` shops at every time."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for first in range(0, rows, FILE_ROWS):
        row = np.arange(first, min(first + FILE_ROWS, rows))
        x = rng.standard_normal((10, len(row)))
        y = np.sin(20 * row / rows) * x[0] + x[1:].sum(axis=0) + rng.standard_normal(len(row))
        columns = {"t": row // rows_per_time, "shop": row % rows_per_time, "y": y}
        frame = pl.DataFrame(columns | {f"x{j}": x[j] for j in range(10)})
        frame.write_parquet(directory / f"{first:012}.parquet", compression="lz4")
    return directory


def write_series(directory: Path, series_count: int) -> Path:
    """Two years of seasonal series with text keys, in a file for each month."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    items = pl.select(item=pl.format("warehouse item {}", pl.int_range(series_count)))
    levels = rng.normal(4, 1, series_count)
    for month in range(MONTH_COUNT):
        levels += rng.normal(0, 0.03, series_count)
        y = np.exp(levels + 0.2 * np.sin(month * np.pi / 6) + rng.normal(0, 0.1, series_count))
        frame = items.with_columns(month=date(2023 + month // 12, 1 + month % 12, 1), y=y)
        frame.write_parquet(directory / f"{month:02}.parquet", compression="lz4")
    return directory


def run_comparisons(rows: int = 20_000_000) -> Iterator[Comparison]:
    yield from compare_backtests(rows)
    yield from compare_forecasts()


def compare_forecasts() -> Iterator[Comparison]:
    with TemporaryDirectory() as scratch:
        yield measure_forecast_peak(write_series(Path(scratch, "all"), 1_000_000), 1_000_000)
        table, small = (write_series(Path(scratch, str(n)), n) for n in (200_000, 100))
        with connect_cluster(workers=2) as two, connect_cluster(workers=1) as one:
            for client in two, one:
                client.run(_run_forecast, small, None)  # loads the kernels
            jobs = (partial(_run_forecast, table, client) for client in (two, one))
            times = measure_interleaved(*jobs, warm=False, budget=25)
        job = "two one-thread workers: 200,000 series forecast from Parquet"
        yield Comparison(job, "one worker", *times, 1.6)


def measure_forecast_peak(table: Path, series_count: int) -> Comparison:
    code = (
        "import upweight as uw\n"
        f"forecaster = uw.Forecaster('month', 'y', group='item', horizon={FORECASTER.horizon})\n"
        f"fit = forecaster.fit({str(table)!r})\n"
        f"fit.predict(level=0.9, output={str(table) + '.parquet'!r})"
    )
    job = f"{series_count:,} series of {MONTH_COUNT} months forecast from Parquet"
    return Comparison(job, "the 2 GB budget", measure_peak_megabytes(code), 2000, 1, "MB")


def _run_forecast(table: Path, client: Any) -> None:
    with TemporaryDirectory() as scratch:
        FORECASTER.fit(table, client=client).predict(level=0.9, output=Path(scratch, "forecasts"))


def compare_backtests(rows: int) -> Iterator[Comparison]:
    with TemporaryDirectory() as scratch:
        table = write_table(Path(scratch, "table"), rows)
        yield measure_streamed_peak(table, rows)
        panel = write_table(Path(scratch, "panel"), 4_000_000, rows_per_time=1000)
        jobs = {
            f"pooled, {rows:,} rows": partial(_run_backtest, POOLED, table, None),
            "1,000 groups' own fits, 4,000,000 rows": partial(
                _run_backtest, PER_GROUP, panel, 200_000
            ),
        }
        with connect_cluster(workers=2) as two, connect_cluster(workers=1) as one:
            for client in two, one:
                _run_backtest(
                    PER_GROUP, next(panel.iterdir()), 200_000, client
                )  # loads the kernels
                _run_backtest(POOLED, next(table.iterdir()), 500_000, client)
            for name, job in jobs.items():
                times = measure_interleaved(
                    partial(job, two), partial(job, one), warm=False, budget=25
                )
                yield Comparison(f"two one-thread workers: {name}", "one worker", *times, 1.6)


def measure_streamed_peak(table: Path, rows: int) -> Comparison:
    code = (
        "import upweight as uw\n"
        f"flow = uw.Workflow(time='t', target='y', features={POOLED.features!r})\n"
        f"result = uw.backtest(flow, {str(table)!r}, output={str(table) + '.parquet'!r})\n"
        "str(result), result.half_lives"
    )
    job = f"streamed backtest of {rows:,} rows, writing its predictions"
    return Comparison(job, "the 2 GB budget", measure_peak_megabytes(code), 2000, 1, "MB")


def _run_backtest(
    workflow: uw.Workflow,
    table: Path,
    chunk_rows: int | None,
    client: Any,
    level: float | None = None,
) -> None:
    uw.backtest(workflow, table, level=level, client=client, chunk_rows=chunk_rows).verdict()


class FinishedFuture(Future):
    """A Dask future that already has its result, and no client."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def result(self, timeout: float | None = None) -> Any:
        return self.value

    def __del__(self) -> None:
        """There is no task to release."""


class MeteringClient:
    """Stands in for a cluster: runs each task at once, and notes its CPU time and bytes."""

    status = "running"

    def __init__(self, threads: int) -> None:
        self.threads, self.spent = threads, 0.0
        self.tasks: list[tuple[str, float, int, int]] = []

    def nthreads(self) -> dict[str, int]:
        return {"here": self.threads}

    def submit(self, function: Callable[..., Any], *inputs: Any, key: str, **_: Any) -> Future:
        entered = time.process_time()
        arguments = [item.result() if isinstance(item, Future) else item for item in inputs]
        sent, start = len(pickle.dumps(arguments)), time.process_time()
        result = function(*arguments)
        duration = time.process_time() - start
        self.tasks.append((key.partition("-")[0], duration, sent, len(pickle.dumps(result))))
        self.spent += time.process_time() - entered
        return FinishedFuture(result)


def print_task_costs(
    title: str, job: Callable[[Path, Any], object], table: Path, warm_up: Path | None = None
) -> None:
    """CPU seconds and bytes, in all, for each kind of task and for the calling process."""
    job(warm_up or next(table.iterdir()), MeteringClient(2))
    meter, start = MeteringClient(2), time.process_time()
    job(table, meter)
    driver, start = time.process_time() - start - meter.spent, time.process_time()
    job(table, None)
    print(f"{title}: {time.process_time() - start:.2f} s with no client; {driver:.2f} s with one")
    tasks = pl.DataFrame(meter.tasks, ["task", "seconds", "bytes in", "bytes out"], orient="row")
    print(tasks.group_by("task", maintain_order=True).agg(pl.len(), pl.all().sum()))


def print_all_task_costs() -> None:
    pooled: dict[str, Callable[[Path, Any], object]] = {
        "backtest": lambda table, client: _run_backtest(POOLED, table, 500_000, client),
        "intervals": lambda table, client: _run_backtest(POOLED, table, 500_000, client, 0.9),
        "fit": lambda table, client: POOLED.fit(table, client=client, chunk_rows=500_000),
    }
    with TemporaryDirectory() as scratch:
        table = write_table(Path(scratch, "table"), 20_000_000)
        for title, job in pooled.items():
            print_task_costs(f"pooled {title}, 40 chunks", job, table)
        print_task_costs(
            "backtest by group, 20 chunks",
            lambda table, client: _run_backtest(PER_GROUP, table, 200_000, client),
            write_table(Path(scratch, "panel"), 4_000_000, 1000),
        )
        series = write_series(Path(scratch, "series"), 200_000)
        warm_up = write_series(Path(scratch, "small"), 100)
        print_task_costs("forecast, 200,000 series", _run_forecast, series, warm_up)


if __name__ == "__main__":
    if sys.argv[1:] == ["tasks"]:
        print_all_task_costs()
    else:
        is_forecast = sys.argv[1:] == ["forecasts"]
        for comparison in (
            compare_forecasts() if is_forecast else run_comparisons(*map(int, sys.argv[1:]))
        ):
            print(
                f"{comparison.job}: {comparison.upweight_cost:.4g} {comparison.unit}; "
                f"{comparison.peer}: {comparison.peer_cost:.4g}"
            )
