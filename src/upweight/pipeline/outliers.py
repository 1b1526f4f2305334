"""The table of the rows that a fit down-weighted."""

import polars as pl

from upweight.base.errors import format_count
from upweight.data.frames import concat_columns
from upweight.pipeline.fit_state import FitState
from upweight.screening.screen import NO_OUTLIERS

_MAX_LISTED_COUNT = 5


def build_outlier_table(fit: FitState) -> pl.DataFrame:
    """Return the table of `Fit.get_outliers`."""
    learner, recipe = fit.learner, fit.recipe
    records = learner.screen.outliers if learner.screen else NO_OUTLIERS
    names = [*(each.name for each in learner.encoder.numeric_features), learner.target.name]
    times = recipe.time_axis.to_times(records["tick"].copy(), fit.time_dtype)
    keys = times.alias(recipe.roles.time).to_frame()
    if recipe.roles.group:
        keys = keys.hstack(learner.groups.keys[records["group"].copy()])
    columns = pl.Series("column", [names[index] for index in records["column"]], pl.String)
    return concat_columns(keys, columns.to_frame()).sort(pl.all())


def describe_outliers(fit: FitState) -> str:
    """Return the count of outliers and the latest few, or "" if there is none."""
    table = build_outlier_table(fit)
    latest = table.tail(_MAX_LISTED_COUNT).iter_rows()
    listed = "; ".join(f"{name} at {', '.join(map(str, key))}" for *key, name in latest)
    prefix = ", the latest" if table.height > _MAX_LISTED_COUNT else ""
    return listed and f"{format_count(table.height, 'value')} down-weighted{prefix}: {listed}"
