"""The CPU time of a forecast with quantiles, beside Chronos-2's."""

import time
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial

import numpy as np
import polars as pl
lazy from chronos import Chronos2Pipeline

import upweight as uw
from benchmarks.forecasts import simulate_table
from benchmarks.harness import Comparison

QUANTILES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
TARGETS = {"linear": 30, "blend": 3}


def simulate_hours(count: int) -> pl.DataFrame:
    """One price with daily and weekly cycles, which follows a known load and wind."""
    rng, hours, first = np.random.default_rng(0), np.arange(count), datetime(2015, 1, 5)
    load = np.sin(hours * np.pi / 12) - (hours // 24 % 7 > 4) + rng.normal(0, 0.2, count)
    wind = np.convolve(rng.normal(size=count), np.ones(48) / 7, "same")
    price = 50 + 10 * load - 5 * wind + rng.normal(0, 0.1, count).cumsum() + rng.normal(0, 2, count)
    times = pl.datetime_range(first, first + timedelta(hours=count - 1), "1h", eager=True)
    return pl.DataFrame({"time": times, "series": 0, "y": price, "load": load, "wind": wind})


def measure_cpu_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Return the least CPU time, over all threads, of several calls."""
    seconds = []
    for _ in range(repeat_count):
        start = time.process_time()
        function()
        seconds.append(time.process_time() - start)
    return min(seconds)


def forecast_rows(forecaster: uw.Forecaster, past: pl.DataFrame, future: pl.DataFrame) -> None:
    forecaster.fit(past).predict(future, quantiles=QUANTILES)


def run_comparisons() -> Iterator[Comparison]:
    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2")
    panel = simulate_table(148, 441).rename({"month": "time", "turnover": "y"})
    for job, table, horizon, features in (
        ("148 monthly series of 441 steps", panel, 12, []),
        (
            "one series of 52,416 hours with 2 features",
            simulate_hours(52_416),
            24,
            ["load", "wind"],
        ),
    ):
        is_past = pl.col("time") < table["time"].unique().sort()[-horizon]
        past, future = table.filter(is_past), table.filter(~is_past)
        inputs = [
            {
                "target": rows["y"].to_numpy(writable=True),
                "past_covariates": {name: rows[name].to_numpy(writable=True) for name in features},
                "future_covariates": {
                    name: future[name].to_numpy(writable=True) for name in features
                },
            }
            for rows in past.partition_by("series")
        ]
        peer = partial(pipeline.predict, inputs, horizon, 100, cross_learning=True)
        peer_seconds = measure_cpu_seconds(peer, 2)
        for model, target in TARGETS.items():
            forecaster = uw.Forecaster(
                "time", "y", group="series", horizon=horizon, features=features, model=model
            )
            seconds = measure_cpu_seconds(partial(forecast_rows, forecaster, past, future), 3)
            yield Comparison(
                f"CPU time, {model}: {job}", "Chronos-2", seconds, peer_seconds, target
            )
