"""Dates on which a daily series spikes or dips every year, found without being named."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints, Records, pad_array
from upweight.base.jit import inline_helper, kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.data.durations import DAY
from upweight.forecast.frequency import Frequency, count_days_before, to_months, to_timestamps
from upweight.forecast.panel import PanelRows

_DATE_COUNT = 12 * 31
_YEAR_COUNT = 3
_MIN_EFFECT = 3.0  # in mean absolute residuals
_MAX_RESIDUAL = 3.0  # likewise, in updates of the baseline
_STATE_DTYPE = np.dtype([("count", "f8"), ("level", "f8"), ("noise", "f8")])


@stored
@dataclass
class AnnualEvents:
    """A date's effect is the median of its last three residuals from a level and a weekly cycle.

    Unseen years count as zero, and so does a residual under three times the mean absolute one.
    """

    states: Records  # (series,)
    seasonal_indices: Floats  # (series, period)
    residuals: Floats  # (series, date, year)

    @classmethod
    def create_empty(cls, period: int) -> Self:
        residuals = np.zeros((0, _DATE_COUNT, _YEAR_COUNT))
        return cls(np.zeros(0, _STATE_DTYPE), np.zeros((0, period)), residuals)

    def resize(self, series_count: int) -> None:
        """Allocate state for new series."""
        self.states = pad_array(self.states, series_count)
        period = self.seasonal_indices.shape[1]
        self.seasonal_indices = pad_array(self.seasonal_indices, series_count, period)
        self.residuals = pad_array(self.residuals, series_count, _DATE_COUNT, _YEAR_COUNT)

    def process_rows(self, rows: PanelRows, dates: Ints, values: Floats) -> Floats:
        """Return each row's effect from earlier years, and learn from the non-NaN `values`."""
        effects, state = np.zeros(len(rows)), (self.states, self.seasonal_indices, self.residuals)
        _process_rows(*state, rows.series, rows.steps, dates, values, effects)
        return effects

    def compute_effects(self, series: Ints, dates: Ints) -> Floats:
        """Return the (lead, series) effects on the (lead,) `dates`."""
        return np.sort(self.residuals[series, dates[:, None]])[..., 1]

    def check_shapes(self, shapes: ShapeChecker) -> None:
        expected = self.create_empty(shapes["seasonal_periods"][0])
        expected.resize(shapes["group_count"])
        shapes.expect_like(expected)


def compute_date_indices(frequency: Frequency, step_count: int) -> Ints:
    """Return 31 * month + day of each step, both counted from 0."""
    if not step_count:
        return np.zeros(0, np.int64)
    ticks = frequency.to_ticks(np.arange(step_count))
    timestamps = to_timestamps(frequency.time_axis, ticks, frequency.uses_local_time)
    months = to_months(timestamps)
    return 31 * (months % 12) + (timestamps // DAY).astype(np.int64) - count_days_before(months)


@inline_helper
def _compute_median(values: Floats) -> float:
    return float(max(min(values[0], values[1]), min(max(values[0], values[1]), values[2])))


@kernel
def _process_rows(
    states: Records,
    seasonal_indices: Floats,
    residuals: Floats,
    series: Ints,
    steps: Ints,
    dates: Ints,
    values: Floats,
    effects: Floats,
) -> None:
    """Write (row,) effects, and update the baselines. `dates` has each step's date index."""
    period = seasonal_indices.shape[1]
    for row in range(len(series)):
        if np.isnan(values[row]):
            continue
        i, position = series[row], steps[row] % period
        state, years = states[i], residuals[i, dates[steps[row]]]
        state.count += 1
        effects[row] = _compute_median(years)
        residual = values[row] - state.level - seasonal_indices[i, position]
        if state.count > 2 * period + 8:
            is_event = abs(residual) > _MIN_EFFECT * state.noise
            years[2], years[1], years[0] = years[1], years[0], residual if is_event else 0.0
            limit = _MAX_RESIDUAL * state.noise if state.noise > 0 else np.inf
            residual = min(max(residual, -limit), limit)
        level_rate = max(0.2 if state.count > period else 0.0, 1 / state.count)
        state.level += level_rate * residual
        if period > 1:
            index_rate = max(0.15, 1 / ((state.count - 1) // period + 1))
            seasonal_indices[i, position] += index_rate * (1 - level_rate) * residual
        if state.count > period:
            state.noise += max(0.05, 1 / (state.count - period)) * (abs(residual) - state.noise)
