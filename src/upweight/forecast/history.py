"""The latest labelled rows that a fit keeps, for updates, explanations and plots."""

from dataclasses import replace

import numpy as np
import polars as pl

from upweight.data.frames import Frame
from upweight.data.roles import GroupIndex, Roles
from upweight.forecast.frequency import Frequency
from upweight.forecast.model import ForecastModel
from upweight.forecast.panel import load_table
from upweight.forecast.preparation import create_panel, regularize_panel
from upweight.forecast.spec import ForecasterSpec

_MAX_PLOT_ROW_COUNT = 500_000


def cut_tails(
    rows: pl.DataFrame, model: ForecastModel, series_count: int, end_step: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the rows of a horizon and a cycle before `end_step`, and a longer tail for plots."""
    frequency, length = model.frequency, model.horizon + (model.seasons or (1,))[0]
    plot_length = max(min(5 * length, _MAX_PLOT_ROW_COUNT // series_count), length)
    first_steps = np.maximum(end_step - np.array([length, plot_length]), 0)
    ticks = frequency.time_axis.to_ticks(rows[frequency.time_axis.name])
    start, plot_start = frequency.to_ticks(first_steps) - frequency.jitter_tolerance
    if not (is_plotted := ticks >= plot_start).all():
        rows, ticks = rows.filter(is_plotted), ticks[is_plotted]
    if (ticks[1:] >= ticks[:-1]).all():  # as after `fit`
        return rows.slice(int(np.searchsorted(ticks, start))), rows
    return rows.filter(ticks >= start), rows


def select_latest_labels(tail: pl.DataFrame, roles: Roles) -> pl.DataFrame:
    """Return each series' newest row."""
    latest = pl.col(roles.time).max()
    return tail.filter(pl.col(roles.time) == (latest.over(roles.group) if roles.group else latest))


def read_labelled_rows(
    data: Frame, spec: ForecasterSpec, frequency: Frequency, groups: GroupIndex
) -> pl.DataFrame:
    """Return the keys and target of a table's labelled rows, aggregated as in a fit."""
    spec = replace(spec, features=(), steps=(), past_features=())
    panel, aggregation = create_panel(load_table(spec, data, frequency.time_axis), spec, groups)
    panel, _ = regularize_panel(panel, frequency, aggregation)
    return panel.table.frame[panel.labelled].select(*spec.roles.key_columns, spec.target)
