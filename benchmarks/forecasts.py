"""Forecast backtests, beside statsforecast and mlforecast, peak memory, and growth with size.

Set UPWEIGHT_RETAIL to a parquet file with the columns month, series and turnover to use real
series. Otherwise they are simulated, in the shape of Australia's retail trade table.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import date, datetime, timedelta
from functools import partial

import numpy as np
import polars as pl

import upweight as uw
from benchmarks.harness import (
    Comparison,
    measure_interleaved,
    measure_peak_megabytes,
    measure_seconds,
    run_external_peer,
)

HORIZON, WINDOWS, SAMPLE = 12, 4, 6
FORECASTER = uw.Forecaster("month", "turnover", group="series", horizon=HORIZON)
LARGE = """
import upweight as uw
from benchmarks.forecasts import FORECASTER, simulate_table
data = simulate_table(100_000, 120)
"""


def simulate_table(series: int, months: int) -> pl.DataFrame:
    """Growing series of many sizes, whose levels wander and whose seasons multiply."""
    rng = np.random.default_rng(0)
    logs = rng.normal(0.003, 0.02, (series, months))
    np.cumsum(logs, axis=1, out=logs)
    logs += rng.normal(0, 0.03, logs.shape)
    logs += np.tile(rng.normal(4, 0.1, (series, 12)), months // 12 + 1)[:, :months]
    logs += rng.normal(0, 1.5, (series, 1))
    times = pl.date_range(date(1982, 1, 1), date(2099, 1, 1), "1mo", eager=True)[:months]
    return pl.DataFrame(
        {
            "month": np.tile(times.to_numpy(), series),
            "series": np.arange(series).repeat(months),
            "turnover": np.exp(logs, out=logs).ravel(),
        }
    )


def simulate_hours(hour_count: int) -> pl.DataFrame:
    """One series whose level wanders, with a daily and a weekly cycle."""
    rng, hours = np.random.default_rng(0), np.arange(hour_count)
    load = 1000 + rng.normal(0, 1, hour_count).cumsum() + rng.normal(0, 10, hour_count)
    load += 100 * np.sin(hours * np.pi / 12) + 50 * (hours % 168 < 120)
    start = datetime(2000, 1, 1)
    times = pl.datetime_range(start, start + timedelta(hours=hour_count - 1), "1h", eager=True)
    return pl.DataFrame({"hour": times, "load": load})


def load_retail() -> pl.DataFrame:
    path = os.environ.get("UPWEIGHT_RETAIL")
    table = pl.read_parquet(path) if path else simulate_table(148, 441)
    return table.select("month", "series", "turnover")


def run_comparisons() -> Iterator[Comparison]:
    table = load_retail()
    start = table["month"].unique().sort()[-WINDOWS * HORIZON]
    names = table["series"].unique().sort()
    sampled_names = names.gather_every(len(names) // SAMPLE).head(SAMPLE)
    sample = table.filter(pl.col("series").is_in(sampled_names.implode()))
    job = f"Forecast backtest of {len(names)} monthly series, {WINDOWS} origins"
    seconds = measure_seconds(lambda: uw.backtest(FORECASTER, table, start=start).predictions)
    ets_seconds = run_external_peer("backtest_auto_ets", sample)[0] * len(names) / SAMPLE
    yield Comparison(
        job, f"statsforecast AutoETS (from {SAMPLE} series)", seconds, ets_seconds, 300
    )
    lightgbm_seconds = run_external_peer("backtest_lightgbm", table)[0]
    yield Comparison(job, "mlforecast with LightGBM", seconds, lightgbm_seconds, 5)
    for name, code in (
        ("Fit and forecast", "FORECASTER.fit(data).predict(level=0.9)"),
        ("Backtest", "uw.backtest(FORECASTER, data, level=0.9).predictions"),
    ):
        peak = measure_peak_megabytes(LARGE + code)
        yield Comparison(f"{name} 100,000 series of 120 months", "budget", peak, 2048, 1, "MB")
    yield from compare_growth()


def compare_growth() -> Iterator[Comparison]:
    """Ten times the horizon, the series or their length may cost at most 12 times the time."""
    hourly = uw.Forecaster("hour", "load", horizon=24)
    panel, hours = simulate_table(300, 360), simulate_hours(20_000)
    pairs = {
        "horizon, on a panel": ((FORECASTER, panel), (replace(FORECASTER, horizon=120), panel)),
        "horizon, on an hourly series": ((hourly, hours), (replace(hourly, horizon=240), hours)),
        "series": [(FORECASTER, simulate_table(count, 100)) for count in (1_000, 10_000)],
        "length of a panel": [(FORECASTER, simulate_table(300, count)) for count in (100, 1_000)],
        "length of an hourly series": ((hourly, hours[:8_000]), (hourly, simulate_hours(80_000))),
    }
    calls: dict[str, Callable[[uw.Forecaster, pl.DataFrame], object]] = {
        "Fit and forecast": lambda forecaster, table: forecaster.fit(table).predict(level=0.9),
        "Forecast backtest": lambda *arguments: uw.backtest(*arguments).predictions,
    }
    for job, call in calls.items():
        for name, pair in pairs.items():
            small, large = measure_interleaved(*(partial(call, *each) for each in pair))
            yield Comparison(f"{job}, 10 times the {name}", "12 times", large, 12 * small, 1)
