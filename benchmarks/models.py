"""Estimators fitted with a decay, beside the same estimators fitted with sample weights."""

import warnings
from collections.abc import Iterator

import lightgbm
import numpy as np
import polars as pl
from sklearn.linear_model import Ridge

import upweight as uw
from benchmarks.harness import Comparison, measure_interleaved


def make_drifting_table(rows: int, features: int, per_time: int = 1) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, features))
    slope = np.cumsum(rng.normal(size=rows)) / np.sqrt(rows)
    y = slope * x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] * x[:, 3] + rng.normal(size=rows)
    return pl.DataFrame(x).with_columns(t=np.arange(rows) // per_time, y=y)


def compare_fit_with_estimator(model: object, per_time: int) -> Comparison:
    rows, half_life = make_drifting_table(1_000_000, 20, per_time), 200_000 // per_time
    workflow = uw.Workflow("t", "y", model=model, decay=half_life)
    workflow.fit(rows[:2000])

    def fit_estimator() -> None:
        weights = uw.weights(rows["t"], half_life)
        x = rows.drop("t", "y").to_numpy()
        model.fit(x, rows["y"].to_numpy(), sample_weight=weights / weights.mean())

    return Comparison(
        f"fit with a given decay, 1,000,000 x 20, {per_time:,} a time",
        f"the bare {type(model).__name__}",
        *measure_interleaved(lambda: workflow.fit(rows), fit_estimator, warm=False, budget=8),
        1 / 1.2,
    )


def run_comparisons() -> Iterator[Comparison]:
    with warnings.catch_warnings(action="ignore"):
        yield compare_fit_with_estimator(lightgbm.LGBMRegressor(verbose=-1), 1)
        yield compare_fit_with_estimator(lightgbm.LGBMRegressor(verbose=-1), 1000)
        yield compare_fit_with_estimator(Ridge(), 1)
        yield compare_fit_with_estimator(Ridge(), 1000)
