"""Categories with thousands to a million levels: peak memory, and prediction against a Pipeline."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import upweight as uw
from benchmarks.harness import Comparison, measure_interleaved, measure_peak_megabytes

WORKFLOW = uw.Workflow(time="t", target="y")


def make_table(row_count: int, level_count: int, time_count: int = 1000) -> pl.DataFrame:
    """Three numeric features, and a category whose effects are as large as the noise."""
    rng = np.random.default_rng(0)
    codes, x = rng.integers(0, level_count, row_count), rng.standard_normal((3, row_count))
    y = x.sum(axis=0) + rng.standard_normal(level_count)[codes] + rng.standard_normal(row_count)
    columns = {"t": np.arange(row_count) * time_count // row_count, "y": y}
    frame = pl.DataFrame(columns | {f"x{j}": x[j] for j in range(3)})
    return frame.with_columns(customer=pl.Series(codes).cast(pl.String))


def build_predict_jobs(row_count: int = 100_000) -> tuple[partial[object], partial[object]]:
    """Return `predict` on `row_count` rows of 2,000 levels, for a fit and for a sparse Pipeline."""
    table = make_table(row_count, 2000)
    new = table.drop("y").with_columns(t=1000)
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["customer"]), ("passthrough", ["x0", "x1", "x2"])
    )
    pipeline = make_pipeline(encoder, Ridge()).fit(table.drop("y"), table["y"])
    return partial(WORKFLOW.fit(table).predict, new), partial(pipeline.predict, new)


def measure_backtest_peak(row_count: int = 10_000_000, level_count: int = 1_000_000) -> Comparison:
    code = (
        "from benchmarks.categories import WORKFLOW, make_table, uw\n"
        f"str(uw.backtest(WORKFLOW, make_table({row_count}, {level_count})))"
    )
    job = f"backtest of {row_count:,} rows in memory, with {level_count:,} levels"
    return Comparison(job, "the 4 GB budget", measure_peak_megabytes(code), 4000, 1, "MB")


def run_comparisons() -> Iterator[Comparison]:
    times = measure_interleaved(*build_predict_jobs())
    yield Comparison("predict 100,000 rows of 2,000 levels", "a sparse Pipeline", *times, 1)
    yield measure_backtest_peak()
