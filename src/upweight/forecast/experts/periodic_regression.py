"""An autoregression for each position in the cycle, for long series with spikes, such as prices.

It works on z = asinh((y - centre) / (1.3 * deviation)), where the centre and the mean absolute
deviation move slowly, and it estimates the features' effects on that scale.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints, Records, pad_array
from upweight.base.jit import kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.forecast.cases import Cases
from upweight.forecast.exogenous import ExogenousEffects
from upweight.forecast.experts.autoregression import AutoregressionExpert, select_lags
from upweight.forecast.experts.base import SeriesContext
from upweight.forecast.panel import PanelRows

_PERIODS = range(20, 100)
_START_CYCLES = 48  # the regressions take no memory or time in a shorter panel
_MEMORY_CYCLES = 45  # of the centre and the deviation
_WIDTH_RATIO = 1.3
_MAX_VALUE = 8.0  # of z, when it is transformed back
_STATE_DTYPE = np.dtype([("count", "f8"), ("centre", "f8"), ("deviation", "f8")])


@stored
@dataclass
class PeriodicRegressionExpert:
    """A `SeriesExpert` that starts once the panel spans 48 cycles."""

    period: int
    is_active: bool
    states: Records  # (series,)
    effects: ExogenousEffects
    regressions: AutoregressionExpert

    @classmethod
    def create(cls, context: SeriesContext) -> Self | None:
        if (period := context.period) not in _PERIODS:
            return None
        effects = ExogenousEffects.create_empty(period, context.flexible_columns)
        regressions = AutoregressionExpert.create_empty(
            select_lags(period), context.horizon, period
        )
        return cls(period, False, np.zeros(0, _STATE_DTYPE), effects, regressions)

    def resize(self, series_count: int, feature_count: int) -> None:
        self.states = pad_array(self.states, series_count)
        self.effects.resize(series_count * self.is_active, feature_count)
        self.regressions.resize(series_count * self.is_active, feature_count)

    def process_rows(self, rows: PanelRows, effects: Floats, cases: Cases) -> Floats:
        if not self.is_active:
            return np.full(len(cases.rows), np.nan)
        centres, widths = np.empty((2, len(rows)))
        min_rate = 1 / (_MEMORY_CYCLES * self.period)
        _track_centres(self.states, min_rate, rows.series, rows.y, centres, widths)
        values = np.arcsinh((rows.y - centres) / np.where(widths > 0, widths, np.inf))
        effects = self.effects.process_rows(rows, values)
        forecasts = self.regressions.process_rows(replace(rows, y=values), effects, cases)
        return _transform_back(forecasts, centres[cases.rows], widths[cases.rows])

    def refit(self, end_step: int, elapsed_steps: int) -> None:
        if self.is_active:
            self.effects.refit(end_step)
        elif end_step >= _START_CYCLES * self.period:
            self.is_active = True
            self.resize(len(self.states), self.effects.feature_count)

    def compute_forecasts(self, series: Ints, origin: int, x: Floats, effects: Floats) -> Floats:
        if not self.is_active:
            return np.full(effects.shape, np.nan)
        effects = self.effects.solve_latest().compute_effects(series, origin, x)
        forecasts = self.regressions.compute_forecasts(series, origin, x, effects)
        states = self.states[series]
        return _transform_back(forecasts, states["centre"], _WIDTH_RATIO * states["deviation"])

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(replace(self, states=np.zeros(shapes["group_count"], _STATE_DTYPE)))
        shapes.define(group_count=shapes["group_count"] * self.is_active)


def _transform_back(values: Floats, centres: Floats, widths: Floats) -> Floats:
    return centres + widths * np.sinh(values.clip(-_MAX_VALUE, _MAX_VALUE))


@kernel
def _track_centres(
    states: Records, min_rate: float, series: Ints, y: Floats, centres: Floats, widths: Floats
) -> None:
    """Update each series' clipped mean and mean deviation, and write them for each (row,)."""
    for row in range(len(y)):
        state = states[series[row]]
        state.count += 1
        rate, residual = max(min_rate, 1 / state.count), y[row] - state.centre
        if state.count > 50 and state.deviation > 0:
            residual = min(max(residual, -3 * state.deviation), 3 * state.deviation)
        state.centre += rate * residual
        if state.count > 1:
            state.deviation += rate * (abs(residual) - state.deviation)
        centres[row], widths[row] = state.centre, _WIDTH_RATIO * state.deviation
