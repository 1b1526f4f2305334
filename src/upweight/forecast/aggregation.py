"""Aggregate transactions to one row per series and step.

`aggregate` combines the rows of each series and `step`, in `fit`, `update` and a backtest. Without
`step`, it combines rows with equal times. With `step`, a fit needs rows from at least two steps.

- **A step's time**: Its start, in local time. Weeks start on Monday.
- **A step with no row**: For `"sum"`, zero, from the series' first row to the panel's last. It
  repeats the previous features. Otherwise unknown.
- **Null targets**: Ignored and counted. A step with no other row is unknown.
- **`"last"`**: The latest value. Among equal times, the later row of the table.
- **Features**: Numbers are averaged. Other columns take their latest value. `steps` run on the
  combined rows, and `future` has one row per step.
- **An incomplete last step**: Held back, and merged with the rows of the next `update`.
- **An incomplete first step**: Left out.

The last step is incomplete if its rows end earlier than in 95% of the previous 100 steps, and those
steps had over 5% of their rows later than that. The first step is compared with the next eight in
the same way. `fit.notes` reports both.

A complete step is closed, and `update` rejects further rows for it, so end each batch at a step's
boundary if you can. For `"sum"`, a series that is absent from an update gets zeros and cannot
report those steps later.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Floats, find_run_offsets
from upweight.base.errors import (
    Arg,
    DataError,
    LimitError,
    ParameterError,
    format_count,
    format_value,
)
from upweight.base.stored import stored
from upweight.data.durations import DAY, Duration
from upweight.data.roles import GroupIndex
from upweight.data.time_axis import TimeAxis
from upweight.forecast.frequency import WEEK, Frequency
from upweight.forecast.frequency_inference import count_step_months
from upweight.forecast.panel import (
    Panel,
    concat_rows,
    load_table,
    make_old_rows_error,
    read_targets,
)
from upweight.forecast.spec import ForecasterSpec
from upweight.pipeline.dataset import SortedTable

_MAX_MISSING_FRACTION = 0.05  # of a typical step's rows, in a step that counts as complete
_LEADING_STEP_COUNT, _TRAILING_STEP_COUNT = 8, 100  # that the first and last are compared with


@stored
@dataclass(frozen=True)
class AggregationState:
    """What an update needs to continue an aggregation."""

    max_remaining_ticks: float  # from a complete step's last row to the step's end
    dropped_row_count: int  # of an incomplete first step
    pending: pl.DataFrame  # the partial aggregates of an incomplete last step
    pending_row_count: int
    last_rows: pl.DataFrame | None = None  # each series' latest aggregated row, for "sum"

    @property
    def notes(self) -> list[str]:
        """Notes on the rows of incomplete steps."""
        counts = {"first": self.dropped_row_count, "last": self.pending_row_count}
        return [
            f"Left out: the {position} step ({format_count(count, 'row')}), which looks incomplete."
            for position, count in counts.items()
            if count
        ]


def aggregate_table(
    table: SortedTable,
    spec: ForecasterSpec,
    state: AggregationState | None = None,
    *,
    keeps_incomplete_steps: bool = False,
) -> tuple[SortedTable | None, AggregationState]:
    """Combine the rows of each series and step, leaving out an incomplete first or last step.

    Parameters
    ----------
    table : the user's rows.
    spec : a forecaster with `aggregate`. Without `step`, rows with equal times are combined.
    state : the state after the earlier rows, in an update.
    keeps_incomplete_steps : whether to treat a fit's first and last steps as complete.

    Returns
    -------
    The aggregated table, labelled by the start of each step, and the new state. The table is None
    if no step is complete, which only an update can cause.

    Raises
    ------
    DataError
        If a row is no later than those already counted in its series' incomplete step, or a fit's
        rows are all in one step.
    """
    time_axis, time, target = table.time_axis, spec.time, spec.target
    counts = _get_count_names(table.frame, spec)
    rows = _to_partial_aggregates(table, spec, counts)
    if state:
        rows = _append_to_pending(state.pending, rows, spec, time_axis)
    else:
        state = AggregationState(np.inf, 0, rows.clear(), 0)
        if spec.step is not None and not keeps_incomplete_steps:
            state = _measure_steps(state, rows.drop_nulls(target)[time], spec.step, time_axis)
            if state.dropped_row_count:
                starts = _truncate_times(rows[time], spec.step, time_axis)
                first_start = starts.filter(rows[target].is_not_null())[:1]
                rows = rows.filter(starts > first_start)
    starts = _truncate_times(rows[time], spec.step, time_axis)
    is_labelled = rows[target].is_not_null()
    is_pending = pl.repeat(False, rows.height, eager=True)
    if spec.step is not None and is_labelled.any():
        last_time = rows[time].filter(is_labelled).sort()[-1:]
        if _locate_in_step(last_time, spec.step, time_axis)[2][0] > state.max_remaining_ticks:
            is_pending = starts == _truncate_times(last_time, spec.step, time_axis)
    is_held = is_pending & is_labelled
    pending = _merge_rows(rows.filter(is_held), starts.filter(is_held), spec, counts)
    state = replace(state, pending=pending, pending_row_count=int(pending[counts[target]].sum()))
    merged = _merge_rows(rows.filter(~is_pending), starts.filter(~is_pending), spec, counts)
    means = [name for name in _get_summed_names(merged, spec, counts) if name != target]
    means += [target] * (spec.aggregate == "mean")
    merged = merged.with_columns(
        _truncate_times(merged[time], spec.step, time_axis),
        *(merged[name] / merged[counts[name]] for name in means),
    ).drop(counts.values())
    return load_table(spec, merged, time_axis) if merged.height else None, state


def fill_empty_steps(
    panel: Panel,
    frequency: Frequency,
    state: AggregationState,
    end: tuple[float, int] | None = None,
) -> tuple[Panel, AggregationState]:
    """Add a zero for each step with no row, from a series' first row to the panel's last label.

    A zero row repeats the features of the row before it. For a shard, `end` is the whole table's
    last labelled tick, and the step after it.

    Raises
    ------
    LimitError
        If that would make too many rows.
    """
    spec, time_axis, frame = panel.spec, panel.time_axis, panel.table.frame
    rows = frame if state.last_rows is None else concat_rows(state.last_rows, frame, time_axis)
    ticks, series = time_axis.to_ticks(rows[spec.time]), panel.groups.get_indices(rows)
    last_tick, end_step = end or (ticks[rows[spec.target].is_not_null().to_numpy()].max(), 0)
    indices = np.flatnonzero((ticks <= last_tick) & (series >= 0))
    steps = frequency.to_steps(rows[spec.time][indices], ticks[indices], series[indices])
    order = np.lexsort((steps, series[indices]))
    indices, steps = indices[order], steps[order].astype(np.int64)
    next_steps = np.append(steps[1:], 0)
    next_steps[find_run_offsets(series[indices])[1:] - 1] = max(steps.max() + 1, end_step)
    gaps = np.maximum(next_steps - steps - 1, 0)
    if (zero_count := int(gaps.sum())) > limits.MAX_FORECAST_ELEMENTS:
        raise LimitError(
            t"{Arg('aggregate', 'sum')} would add {zero_count:,} zeros for steps with no row, and "
            t"the limit is {limits.MAX_FORECAST_ELEMENTS:,}.",
            hint=t"Pass a longer {Arg('step')}, or forecast the series in several parts.",
        )
    sources = indices.repeat(gaps)
    zero_steps = (steps + 1 - (gaps.cumsum() - gaps)).repeat(gaps) + np.arange(zero_count)
    zero_ticks = frequency.to_ticks(zero_steps, series[sources])
    zeros = rows[sources].with_columns(
        time_axis.to_times(zero_ticks, rows.schema[spec.time]), pl.lit(0.0).alias(spec.target)
    )
    zeros = zeros.filter(zero_ticks <= last_tick + frequency.jitter_tolerance)
    filled = pl.concat([rows, zeros])
    past = filled.filter(np.append(ticks <= last_tick, np.ones(zeros.height, bool)))
    past = past.sort(spec.time)
    last_rows = past.unique(spec.roles.group, keep="last") if spec.roles.group else past[-1:]
    table = load_table(spec, filled[rows.height - frame.height :], time_axis)
    return Panel.from_table(table, spec, panel.groups), replace(state, last_rows=last_rows)


def _get_count_names(frame: pl.DataFrame, spec: ForecasterSpec) -> dict[str, str]:
    """Map each value column to an unused name for its count."""
    prefix = "#" * max(map(len, frame.columns))
    return {name: prefix + name for name in frame.columns if name not in spec.roles.key_columns}


def _get_summed_names(
    rows: pl.DataFrame, spec: ForecasterSpec, counts: dict[str, str]
) -> list[str]:
    is_last = spec.aggregate == "last"
    numeric_names = (name for name in counts if rows.schema[name].is_numeric())
    return [name for name in numeric_names if not (is_last and name == spec.target)]


def _to_partial_aggregates(
    table: SortedTable, spec: ForecasterSpec, counts: dict[str, str]
) -> pl.DataFrame:
    """Return each row as a partial aggregate of itself.

    That has the table's columns, with the latest time and with sums in place of means, and a count
    of each value column. Rows and partial aggregates merge by the same operation.
    """
    frame = table.frame
    numeric_names = [n for n in counts if frame[n].dtype.is_numeric() or frame[n].dtype == pl.Null]
    rows = frame.with_columns(frame[n].cast(pl.Float64).fill_nan(None) for n in numeric_names)
    rows = rows.with_columns(
        table.time_axis.to_local_zone(frame[spec.time]),
        pl.Series(spec.target, read_targets(table, spec.target), nan_to_null=True),
    )
    return rows.with_columns(
        rows[name].is_not_null().cast(pl.Int64).alias(count) for name, count in counts.items()
    )


def _append_to_pending(
    pending: pl.DataFrame, rows: pl.DataFrame, spec: ForecasterSpec, time_axis: TimeAxis
) -> pl.DataFrame:
    """Concatenate them, after checking that no row may already be counted in `pending`."""
    groups = GroupIndex.from_frame(pending, spec.roles.group)
    counted_until = np.full(len(groups) + 1, -np.inf)  # the last entry is for other groups
    counted_until[groups.get_indices(pending)] = time_axis.to_ticks(pending[spec.time])
    is_old = time_axis.to_ticks(rows[spec.time]) <= counted_until[groups.get_indices(rows)]
    if (old_rows := rows.filter(is_old).drop_nulls(spec.target)).height:
        raise make_old_rows_error(old_rows, spec.roles)
    return concat_rows(pending, rows, time_axis)


def _merge_rows(
    rows: pl.DataFrame, starts: pl.Series, spec: ForecasterSpec, counts: dict[str, str]
) -> pl.DataFrame:
    """Merge the partial aggregates of each series and step. They are in time order per series."""
    summed_names, time = _get_summed_names(rows, spec, counts), pl.col(spec.time)
    expressions = [time.max(), *(pl.col(count).sum() for count in counts.values())]
    for name in counts:
        column = pl.col(name)
        if name in summed_names:
            expressions.append(pl.when(column.count() > 0).then(column.sum()).alias(name))
        elif name == spec.target:
            expressions.append(column.drop_nulls().last())
        else:  # ties are broken by value, so that row order does not matter
            keys = [column.is_not_null(), time, column.cast(pl.String)]
            expressions.append(column.sort_by(keys).last())
    start = starts.alias("#" * (1 + max(map(len, rows.columns))))
    groups = rows.with_columns(start).group_by(start.name, *spec.roles.group, maintain_order=True)
    return groups.agg(expressions).select(rows.columns)


def _measure_steps(
    state: AggregationState, times: pl.Series, step: Duration, time_axis: TimeAxis
) -> AggregationState:
    """Learn how early a complete step's rows can end, and whether the first step starts late.

    A step is incomplete if its rows end earlier than those of 95% of the previous steps, and those
    steps had over 5% of their rows later than that. The first step is tested in mirror image.
    """
    if times.is_empty():
        return state
    starts, elapsed, remaining = _locate_in_step(times, step, time_axis)
    offsets = find_run_offsets(starts)
    if len(offsets) == 2:
        raise DataError(
            t"The rows from {times[0]} to {times[-1]} are all in one step of {Arg('step', step)}, "
            t"so there is no other step to show whether it is complete.",
            column=times.name,
            hint="Add rows from another step, or shorten the step.",
        )
    if len(trailing := offsets[-_TRAILING_STEP_COUNT - 2 : -1]) > 1:
        limit = _compute_limit(remaining[trailing[0] : trailing[-1]], remaining[trailing[1:] - 1])
        state = replace(state, max_remaining_ticks=limit)
    if len(leading := offsets[1:-1][: _LEADING_STEP_COUNT + 1]) > 1:
        limit = _compute_limit(elapsed[leading[0] : leading[-1]], elapsed[leading[:-1]])
        state = replace(state, dropped_row_count=int(offsets[1]) * bool(elapsed[0] > limit))
    return state


def _compute_limit(row_distances: Floats, step_distances: Floats) -> float:
    """Return the largest normal distance from a step's boundary to its nearest row."""
    by_step = np.quantile(step_distances, 1 - _MAX_MISSING_FRACTION, method="higher")
    return float(max(by_step, np.quantile(row_distances, _MAX_MISSING_FRACTION, method="higher")))


def _locate_in_step(
    times: pl.Series, step: Duration, time_axis: TimeAxis
) -> tuple[Floats, Floats, Floats]:
    """Return the tick at which each sorted time's step starts, and the ticks since and until."""
    starts = _truncate_times(times, step, time_axis)
    ticks, start_ticks = time_axis.to_ticks(times), time_axis.to_ticks(starts)
    offsets = find_run_offsets(start_ticks)
    length = step if time_axis.is_numeric else _format_polars_step(step, time_axis)
    ends = time_axis.add_duration(starts.gather(offsets[:-1]), length).repeat(np.diff(offsets))
    return start_ticks, ticks - start_ticks, ends - ticks


def _truncate_times(times: pl.Series, step: Duration | None, time_axis: TimeAxis) -> pl.Series:
    """Return the start of each time's step. Weeks start on Monday, and days at local midnight."""
    if step is None:
        return times
    length = time_axis.parse_duration(step, "step")
    unit = DAY if times.dtype == pl.Date else 1 if times.dtype.is_integer() else 0
    if unit and length % unit and not count_step_months(step):
        raise ParameterError(
            t"{Arg('step', step)} is not a whole number of {'days' if unit == DAY else 'units'}, "
            t"as the times in {format_value(times.name)} are.",
            hint="Pass a whole number of them.",
        )
    if times.dtype.is_integer():
        return times // int(length) * int(length)
    if time_axis.is_numeric:
        return (times.cast(pl.Float64) / length + 1e-9).floor() * length
    every = _format_polars_step(step, time_axis)
    if time_axis.time_zone and every.endswith("us") and DAY % length:
        # A step that does not divide the day has no local meaning.
        return time_axis.to_local_zone(times.dt.convert_time_zone("UTC").dt.truncate(every))
    return times.dt.truncate(every)


def _format_polars_step(step: Duration, time_axis: TimeAxis) -> str:
    """Write a step in its largest calendar unit, which decides where polars starts it."""
    length = time_axis.parse_duration(step, "step")
    if months := count_step_months(step):
        return f"{months}mo"
    unit, unit_length = next(
        pair for pair in (("w", WEEK), ("d", DAY), ("us", 1)) if round(length) % pair[1] == 0
    )
    return f"{round(length / unit_length)}{unit}"
