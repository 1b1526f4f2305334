"""Tables for the distributed tests."""

import numpy as np
import polars as pl
from tables import make_drifting_data

import upweight as uw

WORKFLOW = uw.Workflow(time="t", target="y", features=["x0", "x1"])


def make_dense_table(time_count=60, rows_per_time=120):
    """Many rows per timestamp, with categories, nulls, a constant, a duplicate and a late shop."""
    rng = np.random.default_rng(1)
    rows = make_drifting_data(row_count=time_count * rows_per_time, drift=0.02)

    def sample_mask(probability):
        return pl.Series(rng.random(rows.height) < probability)

    rows = rows.with_columns(
        pl.col("t") // rows_per_time,
        y=pl.when(sample_mask(0.97)).then("y"),
        kind=rng.choice(["p", "q"], rows.height),
        shop=rng.choice(["a", "b", "c"], rows.height),
        count=rng.integers(0, 4, rows.height),
        nullable=pl.when(sample_mask(0.9)).then(pl.Series(rng.integers(0, 9, rows.height))),
        shifted=1e5 + rng.normal(size=rows.height),
        weight=rng.lognormal(size=rows.height) * np.exp(rows["x0"].to_numpy()),
        constant=1.0,
        duplicate=2 * pl.col("x0"),
    )
    return rows.filter((pl.col("shop") != "a") | (pl.col("t") > 40))
