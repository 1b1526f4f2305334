"""A cycle's total times its shape: each position's ratio to the mean of the cycle.

    ratio = value / (mean of the latest cycle + drift * (period - 1) / 2)
    factor = 1 + reliability * (the position's mean ratio - 1)

The reliability, in [0, 1], is the slope of each new ratio on the mean ratio before it. The total is
forecast by the Theta method, from value / factor.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints, Records, pad_array
from upweight.base.jit import kernel
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.forecast.cases import Cases
from upweight.forecast.experts.base import SeriesContext
from upweight.forecast.experts.theta import ThetaExpert
from upweight.forecast.panel import PanelRows

_PERIODS = (4, *range(20, 100))  # other cycles gained too little for the time it takes
_MIN_SHAPE_RATE = 0.1  # per cycle
_MIN_FACTOR = 0.1
_MAX_RESIDUAL = 5.0  # in mean absolute residuals
_STATE_DTYPE = np.dtype(
    [
        ("last_step", "i8"),
        ("count", "i8"),  # consecutive steps; 0 after a gap of a cycle
        ("total", "f8"),
        ("drift", "f8"),
        ("noise", "f8"),  # the mean absolute residual of a ratio
        ("cross_sum", "f8"),
        ("square_sum", "f8"),
    ]
)
_VALUE, _RATIO = range(2)


@stored
@dataclass
class CycleShapeExpert:
    """A `SeriesExpert` for series with a positive total."""

    states: Records  # (series,)
    # (series, position, latest value or mean ratio)
    cycles: Floats = field(metadata=private_rows(lambda self: self.cycles * np.nan))
    factors: Floats  # (series, ring), by step; NaN where there is none
    totals: ThetaExpert

    @classmethod
    def create(cls, context: SeriesContext) -> Self | None:
        is_used = context.period in _PERIODS
        return cls.create_empty(context.horizon, context.period) if is_used else None

    @classmethod
    def create_empty(cls, horizon: int, period: int) -> Self:
        factors = np.zeros((0, 1 << (horizon + period).bit_length()))
        states, totals = np.zeros(0, _STATE_DTYPE), ThetaExpert.create_empty(horizon)
        return cls(states, np.zeros((0, period, 2)), factors, totals)

    def resize(self, series_count: int, feature_count: int) -> None:
        self.states, self.cycles, self.factors = (
            pad_array(array, series_count, *array.shape[1:])
            for array in (self.states, self.cycles, self.factors)
        )
        self.totals.resize(series_count, feature_count)

    def process_rows(self, rows: PanelRows, effects: Floats, cases: Cases) -> Floats:
        values, factors = rows.y - effects, np.empty(len(cases.rows))
        state, lags = (self.states, self.cycles, self.factors), self._compute_lags()
        _process_rows(*state, lags, rows.series, rows.steps, values, cases, factors)
        levels = self.totals.process_rows(replace(rows, y=values), np.zeros(len(rows)), cases)
        return np.asarray(levels * factors + effects[cases.rows])

    def refit(self, end_step: int, elapsed_steps: int) -> None:
        """Series share nothing."""

    def compute_forecasts(self, series: Ints, origin: int, x: Floats, effects: Floats) -> Floats:
        steps = (origin + 1 + np.arange(len(effects)))[:, None]
        last_steps = self.states["last_step"][series]
        steps = last_steps - (last_steps - steps) % self.cycles.shape[1]
        levels = self.totals.compute_forecasts(series, origin, x, np.zeros(effects.shape))
        return np.asarray(levels * self.factors[series, steps % self.factors.shape[1]] + effects)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        expected = self.create_empty(shapes["lead_count"], shapes["seasonal_periods"][0])
        expected.resize(shapes["group_count"], 0)
        shapes.expect_like(expected)

    def _compute_lags(self) -> Ints:
        """Return, for each lead, the fewest steps in whole cycles that reach its origin."""
        period = self.cycles.shape[1]
        return np.asarray((np.arange(self.totals.origin_lines.shape[1]) // period + 1) * period)


@kernel
def _process_rows(
    states: Records,
    cycles: Floats,
    all_factors: Floats,
    lags: Ints,
    series: Ints,
    steps: Ints,
    values: Floats,
    cases: Cases,
    out: Floats,
) -> None:
    """Write each case's factor to the (case,) `out`, and divide the (row,) `values` by theirs."""
    period, mask = cycles.shape[1], all_factors.shape[1] - 1
    for row in range(len(series)):
        i, step = series[row], steps[row]
        state, cycle, factors = states[i], cycles[i], all_factors[i]
        gap = step - state.last_step - 1
        if (
            state.count == 0
            or gap > (mask if state.count >= period else 0)
            or np.isnan(cycle[0, 0])
        ):
            state.count, state.total, gap = 0, 0.0, 0
            for k in range(len(factors)):
                factors[k] = np.nan
            for k in range(period):
                cycle[k, _VALUE] = 0.0
        for missing in range(step - gap, step):
            factors[missing & mask] = factors[(missing - period) & mask]
        for case in range(cases.row_offsets[row], cases.row_offsets[row + 1]):
            out[case] = factors[(step - lags[cases.leads[case]]) & mask]
        state.last_step, state.count = step, state.count + 1
        entry, value, count = cycle[step % period], values[row], state.count - period
        factor = factors[(step - period) & mask]
        values[row] = value / factor
        level = max(state.total / period + state.drift * (period + 1) / 2, 0.0)
        if count > max(period, 8) and level > 0 and state.noise > 0:
            limit = _MAX_RESIDUAL * state.noise * level
            value = min(max(value, entry[_RATIO] * level - limit), entry[_RATIO] * level + limit)
        change, entry[_VALUE] = value - entry[_VALUE], value
        state.total += change
        if count == 0:
            mean = state.total / period
            for earlier in range(step - period + 1, step + 1):
                first = cycle[earlier % period]
                first[_RATIO] = min(first[_VALUE] / mean, period) if mean > 0 else 1.0
                factors[earlier & mask] = max((1 + first[_RATIO]) / 2, _MIN_FACTOR)
            values[row] = mean
        elif count > 0:
            state.drift += max(0.05, 1 / count) * (change / period - state.drift)
            level = state.total / period + state.drift * (period - 1) / 2
            factors[step & mask] = np.nan
            if level > 0:
                residual = min(max(value / level, 0.0), period) - entry[_RATIO]
                state.noise += max(0.1, 1 / count) * (abs(residual) - state.noise)
                deviation = entry[_RATIO] - 1
                state.cross_sum += 0.02 * (deviation * (deviation + residual) - state.cross_sum)
                state.square_sum += 0.02 * (deviation**2 - state.square_sum)
                entry[_RATIO] += max(_MIN_SHAPE_RATE, 1 / ((count - 1) // period + 2)) * residual
                reliability = min(
                    max(1.1 * state.cross_sum / (state.square_sum + 1e-300), 0.0), 1.0
                )
                factors[step & mask] = max(1 + reliability * (entry[_RATIO] - 1), _MIN_FACTOR)
