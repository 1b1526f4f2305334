"""The supported intervals between rows, and their seasons.

| Step | Supported times | Seasons |
| --- | --- | --- |
| Months, quarters | Any fixed day, month ends, first or last weekdays, third Fridays | A year |
| Half months | Twice a month | A year |
| Weeks | A holiday may move a row by up to three days | 52 steps |
| Days | Every day, weekdays, or any other open days | A week and a year |
| Hours, minutes | All day or opening hours, on the local clock | A day and a week |
| Numbers | Any constant step | Detected from the values |

Each series keeps its own day of the month, weekday or time of day, and is forecast at its own next
timestamps after the panel's newest label. A timestamp that is off by at most a minute, and at most
a tenth of a step, is rounded, in results too.

Future dates skip closed weekdays and hours, and the [holidays that never have
rows][upweight.forecast.fiscal_calendar].

`season="auto"` tests the seasons above on up to 16 series. It keeps them if there is even weak
evidence, or if the history is under four cycles. Another length needs strong evidence.
`season=24` on hourly rows also adds the week, and `season=7` on daily rows the year. For one season
only, pass a list: `season=[24]`. The longer season takes effect after one full cycle.
"""

import calendar
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.base.errors import (
    Arg,
    DataError,
    LimitError,
    format_count,
    format_list,
    format_value,
)
from upweight.base.stored import ShapeChecker, stored
from upweight.data.durations import DAY, MICROSECONDS
from upweight.data.time_axis import TimeAxis

WEEK = MICROSECONDS["w"]
EVERY_DAY, WEEKDAYS = "1111111", "1111100"
MONTH_END = 31  # as a day of the month
_MAX_JITTER = MICROSECONDS["m"]
_MAX_HOLIDAY_SHIFT = 3 * DAY


@stored
@dataclass(frozen=True)
class Frequency:
    """Steps at the same `offsets` within every `period`. Step 0 holds the first time of the fit.

    With `months`, the offsets are days of the month, rolled to a day in `weekmask`. Each series'
    times are later by its entry in `phases`, which is in days with `months`, and in ticks
    otherwise. `phases` is empty if they are all zero. More than two offsets in `months` are the
    periods of a fiscal year, and run on past the end of its first month.

    `closed_steps` are holidays. They keep their numbers, so that a cycle keeps its length, but are
    not forecast. A step's rank counts only the open steps before it.
    """

    time_axis: TimeAxis
    origin: float
    period: float
    offsets: Floats
    uses_local_time: bool = False
    months: int = 0
    weekmask: str = EVERY_DAY
    first_index: int = 0
    phases: Floats = field(default_factory=lambda: np.zeros(0))
    closed_steps: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    @property
    def step_length(self) -> float:
        """The mean length of a step, in ticks."""
        return self.period / len(self.offsets)

    @property
    def jitter_tolerance(self) -> float:
        """The largest deviation from a step's time that is treated as clock error."""
        if self.time_axis.is_numeric:
            return 0.05 * self.period if self.period % 1 else 1e-6 * self.period
        min_gap = DAY if self.months else np.diff(self.offsets).min(initial=self.period)
        return get_jitter_tolerance(float(min_gap))

    @property
    def tolerance(self) -> float:
        """The largest valid deviation. A holiday may move a weekly or a business-day row."""
        is_weekly = self.step_length == WEEK and self.uses_local_time
        is_movable = is_weekly or self.weekmask == WEEKDAYS
        return _MAX_HOLIDAY_SHIFT if is_movable else self.jitter_tolerance

    def to_steps(self, times: pl.Series, ticks: Floats, series: Ints) -> Ints:
        """Return each row's step, as int32.

        Parameters
        ----------
        times, ticks, series : each row's time, tick and series. Sorted ticks are much faster.

        Raises
        ------
        DataError
            If a time lies between steps.
        LimitError
            If the times span too many steps.
        """
        self.check_span(times, ticks)
        steps, deviations, counts = self._locate_runs(ticks, series)
        if (is_between := np.abs(deviations) > self.tolerance).any():
            between = times.filter(is_between.repeat(counts)).unique(maintain_order=True)
            raise DataError(
                f"{format_value(self.time_axis.name)} moves in steps of {self}, but has "
                f"{format_count(len(between), 'time')} between them.",
                f"It holds {format_list(between.head(3))}.",
                column=self.time_axis.name,
                hint=t"Correct or drop those rows, or fit again with a shorter {Arg('step')}.",
            )
        return np.asarray(steps.astype(np.int32).repeat(counts))

    def to_ticks(self, steps: Ints, series: Ints | None = None) -> Floats:
        """Return the time of each step in each series; without `series`, the earliest."""
        timestamps = self._compute_timestamps(steps, self._get_phases(series))
        if self.time_axis.is_numeric:
            return timestamps
        if not self.uses_local_time:
            return timestamps - self.time_axis.epoch
        local_times = pl.Series(timestamps.astype(np.int64)).cast(pl.Datetime("us"))
        return self.time_axis.to_ticks(self.time_axis.localize(local_times))

    def to_ranks(self, steps: Ints) -> Ints:
        """Return the number of open steps before each step."""
        if not len(self.closed_steps):
            return steps
        return np.asarray(steps - np.searchsorted(self.closed_steps, steps))

    def from_ranks(self, ranks: Ints) -> Ints:
        """Return the open step that has each rank."""
        if not len(self.closed_steps):
            return ranks
        closed_ranks = self.to_ranks(self.closed_steps)
        return np.asarray(ranks + np.searchsorted(closed_ranks, ranks, side="right"))

    def find_future_steps(self, origins: Ints, horizon: int) -> Ints:
        """Return the (origin, lead) open steps that follow `origins`."""
        return self.from_ranks(np.add.outer(self.to_ranks(origins + 1), np.arange(horizon)))

    def count_spanned_steps(self, horizon: int) -> int:
        """Return the most steps that it can take to pass `horizon` open ones."""
        last_steps = self.from_ranks(self.to_ranks(self.closed_steps) + horizon - 1)
        return int((last_steps - self.closed_steps + 1).max(initial=horizon))

    def find_nearest_steps(self, ticks: Floats, series: Ints | None = None) -> tuple[Ints, Floats]:
        """Return each tick's nearest step, and its signed deviation from that step's time."""
        timestamps = to_timestamps(self.time_axis, ticks, self.uses_local_time)
        phases, offset_count = self._get_phases(series), len(self.offsets)
        if offset_count == 1 and not self.months:  # equal steps; a tie goes to the earlier
            elapsed = timestamps - phases - self.origin - self.offsets[0]
            indices = np.ceil(elapsed / self.period - 0.5)
            deviations = timestamps - (
                self.origin + indices * self.period + (self.offsets + phases)
            )
            return indices.astype(np.int64) - self.first_index, deviations
        if self.months:
            indices = (timestamps - self.origin) // self.step_length
            shifts = range(-offset_count - 1, offset_count + 1)
        else:
            periods, remainders = np.divmod(timestamps - phases - self.origin, self.period)
            indices = periods * offset_count + np.searchsorted(self.offsets, remainders)
            shifts = range(-1, 1)
        candidates = np.add.outer(shifts, indices.astype(np.int64) - self.first_index)
        deviations = timestamps - self._compute_timestamps(candidates, phases)
        nearest = np.abs(deviations).argmin(axis=0), np.arange(len(ticks))
        return candidates[nearest], deviations[nearest]

    def snap_ticks(self, ticks: Floats, series: Ints) -> Floats | None:
        """Move times with clock error onto their steps. Return None if there are none.

        With `phases`, rows moved by a holiday are snapped too, so that time order is step order.
        """
        if self.time_axis.is_numeric:
            return None
        steps, deviations, counts = self._locate_runs(ticks, series)
        tolerance = self.tolerance if len(self.phases) else self.jitter_tolerance
        if not (is_moved := (deviations != 0) & (np.abs(deviations) <= tolerance)).any():
            return None
        rows, snapped = np.flatnonzero(is_moved.repeat(counts)), ticks.copy()
        snapped[rows] = self.to_ticks(steps.repeat(counts)[rows], series[rows])
        return snapped

    def count_steps_per(self, unit: str) -> int:
        """Return the steps in a day, week or year ("d", "w", "y"); 0 if that is not integral."""
        length = MICROSECONDS[unit]
        if self.time_axis.is_numeric:
            return 0
        if unit == "d" and self.period == WEEK:
            daily_counts = np.unique(np.unique(self.offsets // DAY, return_counts=True)[1])
            return int(daily_counts[0]) if len(daily_counts) == 1 else 0
        is_integral = (unit == "y" and not self.months) or length % self.period == 0
        return round(length / self.step_length) if is_integral else 0

    def find_previous_steps(self, period: int, step_count: int) -> Ints:
        """Return, for each step, the step at the same position of the previous seasonal cycle.

        A day follows local time across a daylight saving change, and a year follows the date.
        """
        steps, time_axis = np.arange(step_count), self.time_axis
        if time_axis.time_zone and not self.uses_local_time:
            units = [unit for unit in "dw" if period == self.count_steps_per(unit)]
        else:
            units = ["y"] if self.step_length < WEEK and period == self.count_steps_per("y") else []
        if not units:
            return steps - period
        times = time_axis.to_times(self.to_ticks(steps), pl.Datetime("us", time_axis.time_zone))
        previous, _ = self.find_nearest_steps(time_axis.add_duration(times, f"1{units[0]}", -1))
        margin = get_cycle_margin(period)
        lengths = np.clip(steps - previous, max(period - margin, 1), period + margin)
        return np.asarray(steps - lengths)

    def is_too_long(self, ticks: Floats) -> bool:
        """Return whether any tick is more than the maximum number of steps from the origin."""
        ends = np.array([ticks.min(), ticks.max()]) + self.time_axis.epoch * (
            not self.time_axis.is_numeric
        )
        step_count = np.abs(ends - self.origin).max() / self.step_length
        return bool(step_count > limits.MAX_FORECAST_PERIODS)

    def check_span(self, times: pl.Series, ticks: Floats) -> None:
        """Raise `LimitError` if the times span too many steps."""
        if self.is_too_long(ticks):
            raise LimitError(
                f"{format_value(self.time_axis.name)} reaches {format_value(times.max())}, more "
                f"than {limits.MAX_FORECAST_PERIODS:,} steps of {self} from its first time.",
                column=self.time_axis.name,
                hint=t"Correct that time, or aggregate the rows to a longer {Arg('step')}.",
            )

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.phases, shapes["group_count"] if len(self.phases) else 0)

    def __str__(self) -> str:
        if len(self.closed_steps):
            return f"{replace(self, closed_steps=self.closed_steps[:0])}, except holidays"
        if len(self.offsets) > 2 and self.step_length > 3 * WEEK:
            return "1 fiscal period"
        if self.months:
            if len(self.offsets) > 1:
                return "half a month"
            names = {3: "1 quarter", 12: "1 year"}
            is_month_end = self.offsets[0] == MONTH_END and not len(self.phases)
            length = names.get(self.months, format_count(self.months, "month"))
            return f"{length} (month ends)" if is_month_end else length
        if len(self.offsets) == 1:
            return "1 week" if self.period == WEEK else self.time_axis.format_duration(self.period)
        days = np.unique(self.offsets // DAY).astype(int).tolist()
        details = (
            [] if len(days) == 7 else [", ".join(calendar.Day(d).name[:3].title() for d in days)]
        )
        if days == [0, 1, 2, 3, 4]:
            details = ["weekdays only"]
        times_of_day = np.unique(self.offsets % DAY)
        gap = float(np.diff(times_of_day).min(initial=DAY))
        if len(times_of_day) * gap < DAY:
            details.append(f"{len(times_of_day)} times a day")
        return f"{self.time_axis.format_duration(gap)} ({'; '.join(details)})"

    def _get_phases(self, series: Ints | None) -> Floats | float:
        """Return each series' phase (0 for the unknown series -1), or the smallest phase."""
        if series is None or not len(self.phases):
            return float(self.phases.min(initial=0))
        return np.append(self.phases, 0.0)[series]

    def _locate_runs(self, ticks: Floats, series: Ints) -> tuple[Ints, Floats, Ints | int]:
        """Return the step, deviation and length of each run of rows that share them."""
        if len(self.phases):
            return *self.find_nearest_steps(ticks, series), 1
        offsets = find_run_offsets(ticks)
        return *self.find_nearest_steps(ticks[offsets[:-1]]), np.diff(offsets)

    def _compute_timestamps(self, steps: Ints, phases: Floats | float) -> Floats:
        periods, positions = np.divmod(steps + self.first_index, len(self.offsets))
        offsets = self.offsets[positions] + phases
        if not self.months:
            return np.asarray(self.origin + periods * self.period + offsets)
        months = to_months(np.array(self.origin)) + periods * self.months
        day_counts = count_days_before(months) + offsets.astype(np.int64) - 1
        if len(self.offsets) <= 2:
            day_counts = np.minimum(day_counts, count_days_before(months + 1) - 1)
        days = day_counts.astype("M8[D]")
        if self.offsets[-1] == MONTH_END:
            days = np.busday_offset(days, 0, roll="backward", weekmask=self.weekmask)
        else:
            days = np.busday_offset(days, 0, roll="forward", weekmask=self.weekmask)
        return np.asarray(days.astype(np.int64) * DAY + self.origin % DAY)


def get_jitter_tolerance(step_length: float) -> float:
    """Return the clock error tolerated on dates: a tenth of the step, and at most a minute."""
    return min(0.1 * step_length, _MAX_JITTER)


def get_cycle_margin(period: int) -> int:
    """Return the steps by which daylight saving or a leap day can lengthen a cycle."""
    return period // 24 + 2


def to_timestamps(time_axis: TimeAxis, ticks: Floats, in_local_time: bool) -> Floats:
    """Convert ticks to microseconds since 1970, local or UTC. Numeric ticks are unchanged."""
    if time_axis.is_numeric:
        return ticks
    if in_local_time and time_axis.time_zone:
        times = time_axis.to_times(ticks, pl.Datetime("us", time_axis.time_zone))
        return times.dt.replace_time_zone(None).dt.epoch("us").to_numpy().astype(np.float64)
    return ticks + time_axis.epoch


def to_months(timestamps: Floats) -> Ints:
    """Return each timestamp's month, counted from January 1970."""
    return (timestamps // DAY).astype(np.int64).astype("M8[D]").astype("M8[M]").astype(np.int64)


def count_days_before(months: Ints) -> Ints:
    """Return the days from 1 January 1970 to the start of each month."""
    return np.asarray(months).astype("M8[M]").astype("M8[D]").astype(np.int64)
