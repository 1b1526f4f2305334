"""Read the `label_time` column, and define when a label is known.

If labels arrive late, say so with `Workflow(label_delay="14d")`. Without it the test uses labels
that you would not have had, and far too short a half-life wins. A label at time `s` is known at
origin `o` when `s < o` and `s + label_delay <= o`.

If each label has its own delay, name the column of times at which they became known, with
`Workflow(label_time="settled")`. A label with label time `k` is known when `s < o` and `k <= o`,
and its weight still follows `s`. Under `label_time`:

- `fit` trains on every label. `update` takes the labels that have arrived since, however old their
  rows.
- A backtest predicts each origin as a fit on the labels known there would. It replays the rows
  after the oldest pending label at every origin, so pass `every=` if there are many origins or the
  delays are long. Without `every=`, trees and estimators take each label as it arrives, on their
  schedule.
- Steps cannot read the target. With lags of other columns, `update` takes only later rows.
"""

from dataclasses import replace

import polars as pl

from upweight.base.arrays import Floats
from upweight.base.errors import ColumnError, format_list, format_value
from upweight.data.frames import check_row_values
from upweight.data.roles import Roles
from upweight.data.time_axis import TimeAxis


def read_arrival_ticks(
    frame: pl.DataFrame, ticks: Floats, roles: Roles, time_axis: TimeAxis
) -> Floats | None:
    """Return the tick at which each row's label is known, or None without `label_time`.

    Parameters
    ----------
    frame, ticks
        The rows in the user's order, and the ticks of their times.
    roles, time_axis
        The column names, and the axis of `ticks`.

    Returns
    -------
    ndarray of shape (row_count,), or None
        A row without a label has its own tick.

    Raises
    ------
    ColumnError
        If the label times are of another kind than the times.
    DataError
        If a label has no label time, or one before its row's time.
    """
    if roles.label_time is None:
        return None
    column, times = frame[roles.label_time], frame[roles.time]
    is_labelled, has_time = _find_values(frame[roles.target]), _find_values(column)
    check_row_values(
        column,
        (is_labelled & ~has_time).to_numpy(),
        f"missing where {format_value(roles.target)} has a label,",
        "Give the time at which each label became known, or make the label null.",
    )
    known, arrivals = column.filter(is_labelled), ticks.copy()
    if len(known) and _get_kind(column.dtype) != _get_kind(times.dtype):
        raise ColumnError(
            f"The label time {format_value(column.name)} has the type {column.dtype}, but the time "
            f"{format_value(times.name)} has {times.dtype}.",
            f"It holds {format_list(known.head(3))}.",
            column=column.name,
            hint="Convert it to the type of the time.",
        )
    arrivals[is_labelled.to_numpy()] = replace(time_axis, name=column.name).to_ticks(known)
    check_row_values(
        column,
        arrivals < ticks,
        f"before {format_value(times.name)}",
        "A label cannot be known before its row's time. Check that the columns are not swapped, "
        "and that they have the same precision.",
    )
    return arrivals


def _find_values(column: pl.Series) -> pl.Series:
    return (column.fill_nan(None) if column.dtype.is_float() else column).is_not_null()


def _get_kind(dtype: pl.DataType) -> str | None:
    if isinstance(dtype, pl.Date | pl.Datetime):
        return "zoned" if getattr(dtype, "time_zone", None) else "naive"
    return "number" if dtype.is_numeric() else None
