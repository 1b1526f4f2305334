"""Simulated tables whose slopes follow a random walk."""

import numpy as np
import polars as pl


def make_drifting_table(
    times: int, features: int, per_time: int = 1, seed: int = 0
) -> pl.DataFrame:
    """Columns "time", "x0", "x1", ... and "y", in time order."""
    rng = np.random.default_rng(seed)
    rows = times * per_time
    columns = {"time": np.arange(times).repeat(per_time)}
    y = rng.normal(size=rows)
    for j in range(features):
        x = columns[f"x{j}"] = rng.normal(size=rows)
        y += x * (1 + np.cumsum(rng.normal(size=times)) / np.sqrt(times)).repeat(per_time)
    return pl.DataFrame(columns | {"y": y})


def make_panel(times: int, features: int, groups: int, seed: int = 0) -> pl.DataFrame:
    """The same with a "group" column: a row for each group at each time."""
    return make_drifting_table(times, features, groups, seed).with_columns(
        group=pl.int_range(pl.len()) % groups
    )


def get_feature_names(table: pl.DataFrame) -> list[str]:
    return [name for name in table.columns if name.startswith("x")]
