"""A Poisson backtest at every timestamp, beside river and a scikit-learn refit at each origin."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl
from sklearn.linear_model import PoissonRegressor

import upweight as uw
from benchmarks.harness import Comparison, measure_seconds
from benchmarks.tables import get_feature_names, make_drifting_table

RATES = [0.0001 * 2**k for k in range(8)]  # a larger one overflows
SAMPLED_ORIGIN_COUNT = 12


def make_counts(time_count: int, rows_per_time: int) -> pl.DataFrame:
    """Counts whose log mean has six drifting slopes."""
    table = make_drifting_table(time_count, 6, rows_per_time)
    return table.with_columns(
        y=np.random.default_rng(0).poisson(np.exp(0.2 * table["y"].to_numpy()))
    )


def run_upweight(table: pl.DataFrame) -> pl.DataFrame:
    return uw.backtest(uw.Workflow("time", "y", family="poisson"), table).predictions


def run_river(stream: list[tuple[dict[str, float], int]], rates: list[float]) -> None:
    """Predict each row and then learn from it, once per learning rate."""
    from river import linear_model, optim

    for rate in rates:
        model = linear_model.LinearRegression(optim.SGD(rate), loss=optim.losses.Poisson())
        for features, count in stream:
            model.predict_one(features)
            model.learn_one(features, count)


def run_refits(table: pl.DataFrame, origins: np.ndarray) -> None:
    """Refit at each origin, under one half-life, and predict that timestamp."""
    x, y = table.select(get_feature_names(table)).to_numpy(), table["y"].to_numpy()
    times = table["time"].to_numpy()
    for origin in origins:
        start, stop = np.searchsorted(times, [origin, origin + 1])
        weights = 0.5 ** ((origin - times[:start]) / (times[-1] / 10))
        model = PoissonRegressor(alpha=0, solver="newton-cholesky")
        model.fit(x[:start], y[:start], sample_weight=weights).predict(x[start:stop])


def run_comparisons(time_count: int = 5_000, rows_per_time: int = 10) -> Iterator[Comparison]:
    table = make_counts(time_count, rows_per_time)
    job = f"Poisson backtest, {len(table):,} rows at {time_count:,} timestamps"
    seconds = measure_seconds(partial(run_upweight, table))
    stream = list(zip(table.drop("time", "y").to_dicts(), table["y"], strict=True))
    river_seconds = measure_seconds(partial(run_river, stream, RATES), warm=False)
    yield Comparison(job, f"river at {len(RATES)} learning rates", seconds, river_seconds, 10)
    origins = np.linspace(time_count // 2, time_count - 1, SAMPLED_ORIGIN_COUNT).astype(int)
    refit_seconds = measure_seconds(partial(run_refits, table, origins)) / len(origins)
    peer = f"PoissonRegressor at each origin, timed on {len(origins)}"
    yield Comparison(job, peer, seconds, refit_seconds * (time_count - time_count // 2), 100)
