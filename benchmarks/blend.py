"""`model="blend"` beside the LightGBM loop that an expert writes by hand: accuracy and time."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from time import perf_counter

import lightgbm
import numpy as np
import polars as pl
import polars.selectors as cs
from scipy.signal import lfilter

import upweight as uw
from benchmarks.harness import Comparison

REFIT_COUNT = 12
HALF_LIFE_FRACTION = 0.5  # of the training rows
VALIDATION_FRACTION = 0.15
MAX_ROUND_COUNT, EARLY_STOPPING_ROUNDS = 1000, 30
PARAMETERS = frozendict(objective="l2", learning_rate=0.05, verbosity=-1, seed=0)


def simulate_hourly_demand(row_count: int = 15_000) -> pl.DataFrame:
    """A daily profile that differs at weekends, times a curved weather effect and a level."""
    rng, hours = np.random.default_rng(0), np.arange(row_count)
    weather, errors = lfilter([1], [1, -0.95], rng.normal(size=(2, row_count)))
    temperature = 12 - 10 * np.cos(2 * np.pi * hours / 8766) + weather
    peak_hour = np.where(hours // 24 % 7 < 5, 8, 14)
    profile = 1 + np.exp(-(((hours % 24 - peak_hour) / 3) ** 2))
    level = 100 + rng.normal(0, 0.2, row_count).cumsum() + errors
    y = level * profile * (1 + ((temperature - 16) / 25) ** 2) + rng.normal(0, 5, row_count)
    times = [datetime(2024, 1, 1) + timedelta(hours=hour) for hour in range(row_count)]
    return pl.DataFrame({"time": times, "temperature": temperature, "y": y})


def simulate_drifting_interactions(row_count: int = 20_000) -> pl.DataFrame:
    """A slope that follows a random walk, a sine, a product and six irrelevant features."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 10))
    slope = rng.normal(size=row_count).cumsum() / np.sqrt(row_count)
    y = slope * x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] * x[:, 3] + rng.normal(size=row_count)
    return pl.DataFrame(x).with_columns(time=np.arange(row_count), y=y)


def simulate_store_sales(day_count: int = 700, store_count: int = 30) -> pl.DataFrame:
    """Stores of unequal size, with weekly patterns, promotions and levels that drift."""
    rng, shape = np.random.default_rng(0), (day_count, store_count)
    days, stores = np.indices(shape)
    discount = rng.uniform(0, 0.4, shape) * (rng.random(shape) < 0.3)
    log_mean = rng.normal(4, 0.5, store_count) + rng.normal(0, 0.01, shape).cumsum(axis=0)
    log_mean += rng.normal(0, 0.2, 7)[days % 7] + discount * rng.uniform(1, 2, store_count)
    return pl.DataFrame(
        {
            "time": np.datetime64("2023-01-01") + days.ravel(),
            "store": stores.ravel(),
            "discount": discount.ravel(),
            "y": rng.poisson(np.exp(log_mean)).ravel().astype(float),
        }
    )


def build_features(table: pl.DataFrame, group: str | None, seasons: tuple[int, ...]) -> np.ndarray:
    """The columns and their changes, the calendar, and lags and exponential means of the target."""
    y, time = pl.col("y"), pl.col("time").dt
    history = [
        *(y.shift(lag).alias(f"lag_{lag}") for lag in (1, 2, 3, *seasons)),
        *(y.shift().ewm_mean(half_life=n).alias(f"mean_{n}") for n in (3, 20, 100)),
        (cs.float() - cs.by_name("y")).diff().name.suffix("_change"),
    ]
    columns = [each.over(group) for each in history] if group else history
    if table["time"].dtype.is_temporal():
        columns += [time.weekday().alias("weekday"), time.ordinal_day().alias("day")]
    if table["time"].dtype == pl.Datetime:
        columns.append(time.hour().alias("hour"))
    return table.with_columns(columns).drop("time", "y").to_numpy()


def run_lightgbm(table: pl.DataFrame, group: str | None, seasons: tuple[int, ...]) -> np.ndarray:
    """Predict the second half. Each refit stops early on recent rows, then trains on all rows."""
    x, y = build_features(table, group, seasons), table["y"].to_numpy()
    starts = np.flatnonzero(table["time"].is_first_distinct())
    cuts = starts[np.linspace(len(starts) // 2, len(starts), REFIT_COUNT + 1, dtype=int)[:-1]]
    predictions = []
    for count, stop in pairwise([*cuts, len(y)]):
        weights = 0.5 ** (np.arange(count)[::-1] / (HALF_LIFE_FRACTION * count))
        split = int((1 - VALIDATION_FRACTION) * count)
        training = lightgbm.Dataset(x[:split], y[:split], weight=weights[:split])
        round_count = lightgbm.train(
            dict(PARAMETERS),
            training,
            MAX_ROUND_COUNT,
            [training.create_valid(x[split:count], y[split:count])],
            callbacks=[lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)],
        ).best_iteration
        every_row = lightgbm.Dataset(x[:count], y[:count], weight=weights)
        booster = lightgbm.train(dict(PARAMETERS), every_row, round_count)
        predictions.append(booster.predict(x[count:stop]))
    return np.concatenate(predictions)


def compare_on_table(
    name: str, table: pl.DataFrame, group: str | None = None, seasons: tuple[int, ...] = ()
) -> Iterator[Comparison]:
    workflow = uw.Workflow("time", "y", group=group, model="blend")
    uw.backtest(workflow, table[:600])  # loads the kernels
    start = perf_counter()
    result = uw.backtest(workflow, table).predictions
    middle = perf_counter()
    predictions = run_lightgbm(table, group, seasons), result["prediction"].to_numpy()
    peer = f"hand-made LightGBM, {REFIT_COUNT} refits"
    yield Comparison(f"blend backtest, {name}", peer, middle - start, perf_counter() - middle, 2)
    actual = result["actual"].to_numpy()
    peer_rmse, rmse = (np.sqrt(np.mean((each - actual) ** 2)) for each in predictions)
    yield Comparison(f"blend's error, {name}", peer, rmse, peer_rmse, 1, unit="RMSE")


def run_comparisons() -> Iterator[Comparison]:
    chicago = uw.datasets.chicago().rename({"date": "time", "ridership": "y"})
    yield from compare_on_table("Chicago", chicago, seasons=(7, 14, 364))
    yield from compare_on_table("hourly demand", simulate_hourly_demand(), seasons=(24, 168))
    yield from compare_on_table("drifting interactions", simulate_drifting_interactions())
    yield from compare_on_table("30 stores", simulate_store_sales(), "store", (7, 14))
