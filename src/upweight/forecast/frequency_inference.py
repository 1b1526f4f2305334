"""Infer a panel's frequency, and each series' phase within it, from the times."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints, find_run_offsets, pad_array
from upweight.base.errors import Arg, Call, DataError, format_list, format_value
from upweight.data import durations
from upweight.data.durations import DAY, MICROSECONDS, Duration
from upweight.data.time_axis import TimeAxis
from upweight.forecast.closures import add_closed_steps
from upweight.forecast.fiscal_calendar import iterate_fiscal_frequencies
from upweight.forecast.frequency import (
    EVERY_DAY,
    MONTH_END,
    WEEK,
    WEEKDAYS,
    Frequency,
    count_days_before,
    get_jitter_tolerance,
    to_months,
    to_timestamps,
)
from upweight.forecast.panel import Panel
from upweight.forecast.spec import ForecasterSpec

_SECOND, _MINUTE, _HOUR, _MONTH = (MICROSECONDS[unit] for unit in ("s", "m", "h", "mo"))
_FIRST_MONDAY = 4 * DAY  # 5 January 1970
_MIN_ADJACENT_FRACTION = 0.4  # of the gaps must be one step long
_MIN_EXACT_FRACTION = 0.75  # of the times must not be moved by a holiday
_MIN_PHASE_ROW_COUNT = 3
_ROUND_LENGTHS = (_HOUR, 5 * _MINUTE, _MINUTE, 10 * _SECOND, 5 * _SECOND, _SECOND, 1e5, 1e4, 1e3, 1)


def infer_frequency(panel: Panel, rows: slice | Ints) -> Frequency:
    """Return the simplest frequency that contains some rows of a panel.

    Parameters
    ----------
    panel : the rows. Its forecaster's `step` is used, if it has one.
    rows : an index of labelled rows. A series with none of them gets phase 0.

    Raises
    ------
    DataError
        If the times follow no regular step.
    LimitError
        If they span too many of the given steps.
    """
    time_axis, step = panel.time_axis, panel.spec.step
    times, ticks, series = panel.times[rows], panel.table.ticks[rows], panel.series[rows]
    offsets = find_run_offsets(ticks)
    times, distinct = times.gather(offsets[:-1]), ticks[offsets[:-1]]
    if step is None and len(distinct) < 2:
        raise DataError(
            f"{format_value(time_axis.name)} holds one time with a target, which does not show "
            "the step.",
            column=time_axis.name,
            hint=t"Add rows, or pass it, such as {_get_example_step(time_axis)}.",
        )
    if not time_axis.is_numeric:
        is_longest = series == np.bincount(series).argmax()
        longest = _drop_repeats(ticks[is_longest])
        if (rounded := _remove_jitter(time_axis, distinct, longest, step)) is not distinct:
            ticks = rounded.repeat(np.diff(offsets))
            distinct, longest = _drop_repeats(rounded), _drop_repeats(ticks[is_longest])
        if (_MIN_PHASE_ROW_COUNT if step is None else 1) <= len(longest) < len(distinct):
            base = _select_frequency(time_axis, times, longest, step)
            if base and (staggered := _fit_phases(base, ticks, series, len(panel.groups), step)):
                return staggered
    if frequency := _select_frequency(time_axis, times, distinct, step):
        return add_closed_steps(frequency, distinct, panel.spec.steps)
    raise _make_irregular_error(time_axis, times, panel.spec)


def assign_phases(frequency: Frequency, ticks: Floats, series: Ints, is_new: Bools) -> Frequency:
    """Give each new series the weekday, day of the month or time of day that its rows have.

    Parameters
    ----------
    frequency : the frequency of the other series.
    ticks, series : each row's tick and series, in time order.
    is_new : for each series, whether its phase is still unknown.

    Returns
    -------
    `frequency` with a phase for every series, or with none if they are all zero.
    """
    has_one_offset = len(frequency.offsets) == 1 and frequency.weekmask == EVERY_DAY
    if frequency.time_axis.is_numeric or not has_one_offset or not is_new.any():
        return frequency
    phases = pad_array(frequency.phases, len(is_new))
    offsets, base = find_run_offsets(ticks), replace(frequency, phases=np.zeros(0))
    distinct = ticks[offsets[:-1]]
    is_off_step = np.abs(base.find_nearest_steps(distinct)[1]) > base.jitter_tolerance
    if is_off_step.any():
        columns = {"phase": _compute_row_phases(base, distinct), "is_off_step": is_off_step}
        rows = pl.DataFrame({name: x.repeat(np.diff(offsets)) for name, x in columns.items()})
        rows = rows.with_columns(tick=ticks, series=series)
        phases = _estimate_phases(base, rows, phases, is_new)
    return replace(frequency, phases=phases if phases.any() else np.zeros(0))


def _drop_repeats(ticks: Floats) -> Floats:
    """Return `np.unique` of sorted `ticks`."""
    return ticks[find_run_offsets(ticks)[:-1]]


def _compute_row_phases(frequency: Frequency, ticks: Floats) -> Floats:
    """Return each time's position in its period. For months it is the day, or 0 at a month end."""
    timestamps = to_timestamps(frequency.time_axis, ticks, frequency.uses_local_time)
    tolerance = frequency.jitter_tolerance
    if frequency.months:
        months = to_months(timestamps + tolerance)
        days = (timestamps + tolerance) // DAY + 1
        return np.where(days == count_days_before(months + 1), 0, days - count_days_before(months))
    resolution = next(length for length in (_MINUTE, _SECOND, 1) if length <= max(2 * tolerance, 1))
    elapsed = timestamps - frequency.origin
    return np.asarray(np.rint(elapsed / resolution) * resolution % frequency.period)


def _estimate_phases(
    frequency: Frequency, rows: pl.DataFrame, known_phases: Floats, is_new: Bools
) -> Floats:
    """Return `known_phases`, with the new series' estimated from their rows' phases."""
    phase = pl.col("phase")
    if frequency.months:
        estimate = phase.max().replace(0, MONTH_END) - frequency.offsets[0]
    else:
        estimate = phase.mode().min()
    summary = rows.group_by("series").agg(
        phase=pl.when(pl.col("is_off_step").any()).then(estimate).otherwise(0.0),
        first_tick=pl.col("tick").min(),
        row_count=pl.len(),
    )
    series, estimates, first_ticks, row_counts = (column.to_numpy() for column in summary)
    phases = known_phases.copy()
    phases[series] = np.where(is_new[series], estimates, phases[series])
    # A very short series may have started on a holiday, so it follows a longer one that has a row
    # at the same time.
    is_short = is_new[series] & (row_counts < _MIN_PHASE_ROW_COUNT)
    others = rows.filter(pl.col("series").is_in(series[~is_short].tolist()))
    if others.height:
        other_ticks = others["tick"].to_numpy()
        indices = np.searchsorted(other_ticks, first_ticks).clip(max=others.height - 1)
        follows = is_short & (other_ticks[indices] == first_ticks)
        phases[series[follows]] = phases[others["series"].to_numpy()[indices[follows]]]
    return phases


def _fit_phases(
    base: Frequency, ticks: Floats, series: Ints, series_count: int, step: Duration | None
) -> Frequency | None:
    """Return `base` with phases if the series differ in phase and each follows it."""
    frequency = assign_phases(base, ticks, series, np.ones(series_count, dtype=bool))
    if not len(frequency.phases):
        return None
    if not frequency.months:  # periods start at the phase of the earliest row
        shift = float(frequency.phases[series[0]])
        phases = (frequency.phases - shift) % frequency.period
        frequency = replace(frequency, origin=frequency.origin + shift, phases=phases)
    order = np.argsort(series, kind="stable")
    ticks, series = ticks[order], series[order]
    steps, deviations = frequency.find_nearest_steps(ticks, series)
    gaps = np.diff(steps)[(np.diff(series) == 0) & (np.diff(ticks) != 0)]
    if not _is_consistent(frequency, gaps, deviations, step):
        return None
    return replace(frequency, first_index=frequency.first_index + int(steps.min()))


def _remove_jitter(
    time_axis: TimeAxis, ticks: Floats, series_ticks: Floats, step: Duration | None
) -> Floats:
    """Round distinct `ticks` if all are within clock error of a lattice; else return them."""
    if step is None and len(series_ticks) < 2:
        return ticks
    if step is None:
        gap = float(np.median(np.diff(series_ticks)))
    else:
        gap = time_axis.parse_duration(step, "step")
    tolerance = get_jitter_tolerance(gap)
    if gap < 1e3 or not 0 < _find_common_gap(ticks) <= 2 * tolerance:
        return ticks
    gap = next(g for n in _ROUND_LENGTHS if abs((g := round(gap / n) * n) - gap) <= tolerance)
    unit = math.gcd(int(gap), int(5 * _MINUTE))
    unit = unit if unit >= 4 * tolerance else int(gap)
    residuals = (ticks - ticks[0] + unit / 2) % unit - unit / 2
    centre = time_axis.epoch + ticks[0] + np.median(residuals)
    for resolution in (unit, _MINUTE, _SECOND, 1):
        anchor = round(centre / resolution) * resolution - time_axis.epoch
        rounded = anchor + np.rint((ticks - anchor) / unit) * unit
        is_distinct = np.diff(rounded[np.searchsorted(ticks, series_ticks)]).all()
        if is_distinct and np.abs(rounded - ticks).max() <= tolerance:
            return np.asarray(rounded)
    return ticks


def _select_frequency(
    time_axis: TimeAxis, times: pl.Series, ticks: Floats, step: Duration | None
) -> Frequency | None:
    """Return the first candidate that fits distinct `ticks`, unless a later halves the gaps."""
    best, min_missing_count = None, np.inf
    for frequency in _iterate_candidates(time_axis, ticks, step):
        if step is not None:
            frequency.check_span(times, ticks)
        elif frequency.is_too_long(ticks):
            continue
        steps, deviations = frequency.find_nearest_steps(ticks)
        if not _is_consistent(frequency, np.diff(steps), deviations, step):
            continue
        missing_count = steps[-1] - steps[0] + 1 - len(steps)
        if 2 * missing_count <= min_missing_count:
            best, min_missing_count = replace(frequency, first_index=int(steps[0])), missing_count
        if not min_missing_count:
            break
    return best


def _is_consistent(
    frequency: Frequency, step_gaps: Ints, deviations: Floats, step: Duration | None
) -> bool:
    """Return whether times with these deviations, and gaps in steps, follow `frequency`."""
    if (np.abs(deviations) > frequency.tolerance).any() or (step_gaps < 1).any():
        return False
    exact_fraction = np.mean(np.abs(deviations) <= frequency.jitter_tolerance)
    if exact_fraction < _MIN_EXACT_FRACTION:
        return False
    return step is not None or bool(np.mean(step_gaps == 1) >= _MIN_ADJACENT_FRACTION)


def _find_common_gap(timestamps: Floats) -> float:
    return float(np.gcd.reduce(np.diff(timestamps).astype(np.int64)))


def _iterate_candidates(
    time_axis: TimeAxis, ticks: Floats, step: Duration | None
) -> Iterator[Frequency]:
    """Yield the frequencies that distinct `ticks` may follow, simplest first."""
    local, one_offset = to_timestamps(time_axis, ticks, True), np.zeros(1)
    length = None if step is None else time_axis.parse_duration(step, "step")
    if time_axis.is_numeric:
        yield Frequency(time_axis, float(ticks[0]), length or _find_numeric_step(ticks), one_offset)
        return
    if months := count_step_months(step):
        yield from _iterate_monthly(time_axis, local, months)
        return
    if not length and np.diff(local).min() >= 12 * DAY:
        months = int(_find_common_gap(to_months(local).astype(np.float64)))
        yield from _iterate_monthly(time_axis, local, max(months, 1))
        yield from iterate_fiscal_frequencies(time_axis, local)
    for is_local in (False, True) if time_axis.time_zone else (True,):
        timestamps = to_timestamps(time_axis, ticks, is_local)
        gap = length or _find_common_gap(timestamps)
        # A step of several hours that divides the day follows local time if the data allow it.
        if gap > 0 and (is_local or gap <= _HOUR or DAY % gap or (np.diff(local) % gap).any()):
            yield Frequency(time_axis, float(timestamps[0]), gap, one_offset, is_local)
    if length in (None, WEEK):
        positions, counts = np.unique((local - local[0]) % WEEK, return_counts=True)
        origin = float(local[0] + positions[counts.argmax()])
        yield Frequency(time_axis, origin, WEEK, one_offset, True)
    if not length:
        yield from _iterate_opening_hours(time_axis, local)


def count_step_months(step: Duration | None) -> int:
    """Return the months in a step written in months, quarters or years; otherwise 0."""
    parts = durations.split_duration(step) if isinstance(step, str) else []
    if not any(unit in ("mo", "q", "y") for _, unit in parts):
        return 0
    return max(round(sum(amount * MICROSECONDS[unit] for amount, unit in parts) / _MONTH), 1)


def _find_numeric_step(ticks: Floats) -> float:
    """Return the gaps' common divisor, allowing for rounding if they are fractional."""
    gaps = np.diff(ticks)
    if not (gaps % 1).any():
        return _find_common_gap(ticks)
    shortest = gaps[gaps < 1.5 * gaps.min()].mean()
    return float(gaps.sum() / np.rint(gaps / shortest).sum())


def _iterate_monthly(time_axis: TimeAxis, local: Floats, months: int) -> Iterator[Frequency]:
    """Yield month ends, a fixed day, two days a month, a business day, and an nth weekday."""
    month_starts = count_days_before(to_months(local))
    days = local // DAY - month_starts + 1
    weekday = int((local[0] - _FIRST_MONDAY) % WEEK // DAY)
    single_weekday = "".join("01"[day == weekday] for day in range(7))
    rules = [([MONTH_END], EVERY_DAY), ([days.max()], EVERY_DAY)]
    if len(local) > 3:
        rules += [([days.min(), last], EVERY_DAY) for last in (MONTH_END, days.max())]
        rules += [([day], WEEKDAYS) for day in (MONTH_END, days.min())]
        rules += [([day], single_weekday) for day in (MONTH_END, (days[0] - 1) // 7 * 7 + 1)]
    origin = float(month_starts[0] * DAY + local[0] % DAY)
    for rule_days, weekmask in rules:
        offsets = np.array(rule_days, float)
        yield Frequency(time_axis, origin, months * _MONTH, offsets, True, months, weekmask)


def _iterate_opening_hours(time_axis: TimeAxis, local: Floats) -> Iterator[Frequency]:
    """Yield weekly schedules that omit the days or hours with no rows: weekends, or nights."""
    gap, span = _find_common_gap(local), local[-1] - local[0]
    if gap < _SECOND or span < DAY or np.diff(local).min() >= WEEK:
        return
    positions = (local - _FIRST_MONDAY) % WEEK
    open_days = np.unique(positions // DAY)
    spanned_days = np.arange(local[0] // DAY, local[-1] // DAY + 1).astype(int)
    weekday_counts = np.bincount((spanned_days + 3) % 7, None, 7)
    is_closed = ~np.isin(np.arange(7), open_days) & (weekday_counts >= 3)
    if open_days.max() < 5 and weekday_counts[5:].all():
        is_closed[5:] = True
    days, times_of_day = np.flatnonzero(~is_closed) * DAY, np.unique(local % DAY)
    schedules = []
    if DAY % gap == 0:
        schedules.append(np.add.outer(days, np.arange(local[0] % gap, DAY, gap)).ravel())
    if len(local) >= 1.5 * len(times_of_day):
        schedules.append(np.add.outer(days, times_of_day).ravel())
    if len(local) >= 2.5 * len(offsets := np.unique(positions)):
        schedules.append(offsets)
    for offsets in schedules:
        # A few positions can be empty by chance.
        if len(offsets) > 1 and len(offsets) * gap < 0.95 * WEEK:
            yield Frequency(time_axis, float(local[0] - positions[0]), WEEK, offsets, True)


def _get_example_step(time_axis: TimeAxis) -> Arg:
    return Arg("step", 1 if time_axis.is_numeric else "1d")


def _make_irregular_error(time_axis: TimeAxis, times: pl.Series, spec: ForecasterSpec) -> DataError:
    gaps = dict.fromkeys(map(time_axis.format_duration, np.diff(time_axis.to_ticks(times[:200]))))
    aggregate, example = Arg("aggregate", "sum"), _get_example_step(time_axis)
    problem = "has no regular step"
    if spec.step is not None:
        problem = f"does not move in steps of {format_value(spec.step)}"
        hint = t"To add the rows up to that step, pass {aggregate}."
    elif spec.aggregate:
        hint = t"Pass the step to aggregate to, such as {example}."
    else:
        hint = (
            t"To add transactions up to a step, pass {example} and {aggregate}. If most steps "
            t"simply have no row, pass the step alone."
        )
    return DataError(
        t"{format_value(time_axis.name)} {problem}, which a forecast needs.",
        f"It starts {format_list(times.head(3))}, and its gaps are {', '.join(list(gaps)[:5])}.",
        column=time_axis.name,
        hint=t"{hint} To keep irregular times, use {Call('uw.Workflow')}.",
    )
