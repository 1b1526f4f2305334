"""The Theta method: exponential smoothing that drifts at half the least-squares slope.

With V and A the exponential means of the values and of their ages, and b the slope, the forecast
h steps after the latest value is

    V + b / 2 * (A + h)

Eight smoothing rates, the SIMD lanes, are averaged with weights (sum of one-step errors) ** -16.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints, Record, Records, pad_array
from upweight.base.jit import inline_helper, kernel
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.forecast.cases import Cases
from upweight.forecast.experts.base import SeriesContext
from upweight.forecast.experts.outliers import OUTLIER_FIELDS, clip_outlier
from upweight.forecast.panel import PanelRows
from upweight.forecast.state_access import store_origin_state
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    absolute,
    load_vector,
    store,
    sum_lanes,
)

_SMOOTHING_RATES = np.array([0.99, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1, 0.04])
_MIN_SLOPE_RATE = 0.005
_ERROR_FORGETTING_FACTOR = 0.99
_MIN_SAMPLE_COUNT = 3
_VALUE_MEAN = VECTOR_WIDTH  # the index in `means` of the regression's mean
_STATE_DTYPE = np.dtype(
    [
        ("last_step", "i8"),
        ("line", "f8", (2,)),  # the forecast at step 0, and its change per step
        ("means", "f8", (VECTOR_WIDTH + 1,)),
        ("ages", "f8", (VECTOR_WIDTH,)),
        ("errors", "f8", (VECTOR_WIDTH,)),
        ("step_mean", "f8"),
        ("step_variance", "f8"),
        ("covariance", "f8"),
        *OUTLIER_FIELDS,
    ]
)


@stored
@dataclass
class ThetaExpert:
    """A `SeriesExpert` for series without a cycle."""

    states: Records  # (series,)
    # (series, ring, 2): `line` at each recent origin
    origin_lines: Floats = field(metadata=private_rows(lambda self: self.origin_lines * np.nan))

    @classmethod
    def create(cls, context: SeriesContext) -> Self | None:
        return cls.create_empty(context.horizon) if context.period == 1 else None

    @classmethod
    def create_empty(cls, horizon: int) -> Self:
        return cls(np.zeros(0, _STATE_DTYPE), np.zeros((0, horizon, 2)))

    def resize(self, series_count: int, feature_count: int) -> None:
        self.states = pad_array(self.states, series_count)
        self.origin_lines = pad_array(self.origin_lines, series_count, *self.origin_lines.shape[1:])

    def process_rows(self, rows: PanelRows, effects: Floats, cases: Cases) -> Floats:
        forecasts, inputs = effects[cases.rows], (rows.series, rows.steps, rows.y - effects)
        _process_rows(self.states, self.origin_lines, *inputs, cases, forecasts)
        return forecasts

    def refit(self, end_step: int, elapsed_steps: int) -> None:
        """Series share nothing."""

    def compute_forecasts(self, series: Ints, origin: int, x: Floats, effects: Floats) -> Floats:
        intercepts, slopes = self.states["line"][series].T
        intercepts[self.states["sample_count"][series] < _MIN_SAMPLE_COUNT] = np.nan
        steps = origin + 1 + np.arange(len(effects))
        return np.asarray(intercepts + np.outer(steps, slopes) + effects)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        expected = self.create_empty(shapes["lead_count"])
        expected.resize(shapes["group_count"], 0)
        shapes.expect_like(expected)


@kernel
def _process_rows(
    states: Records,
    origin_lines: Floats,
    series: Ints,
    steps: Ints,
    values: Floats,
    cases: Cases,
    out: Floats,
) -> None:
    """Add each case's forecast to the (case,) `out`, and learn from the non-NaN (row,) `values`."""
    for row in range(len(series)):
        state, ring, step = states[series[row]], origin_lines[series[row]], steps[row]
        if state.sample_count == 0:
            state.line[0] = np.nan
        newest = store_origin_state(ring, state.line, state.last_step, step)
        for case in range(cases.row_offsets[row], cases.row_offsets[row + 1]):
            line = ring[newest - cases.leads[case]]
            out[case] += line[0] + line[1] * step
        if not np.isnan(values[row]):
            _add_value(state, step, values[row])


@inline_helper
def _add_value(state: Record, step: int, value: float) -> None:
    """Update the errors, the smoothers, the regression and then `line`."""
    expected = state.line[0] + state.line[1] * step
    if state.sample_count >= _MIN_SAMPLE_COUNT:
        value = expected + clip_outlier(state, state.means, value - expected)
    levels = load_vector(state.means, 0)
    ages, errors = (
        load_vector(state.ages, 0) + (step - state.last_step),
        load_vector(state.errors, 0),
    )
    if state.sample_count:
        errors = _ERROR_FORGETTING_FACTOR * errors + absolute(value - levels - state.line[1] * ages)
        change = abs(value - state.means[0])
        state.change += max(0.01, 1 / state.sample_count) * (change - state.change)
    state.sample_count, state.last_step = state.sample_count + 1, step
    rate = 1 / state.sample_count
    rates = np.maximum(load_vector(_SMOOTHING_RATES, 0), rate)
    levels, ages = levels + rates * (value - levels), (1.0 - rates) * ages
    store(state.means, 0, levels)
    store(state.ages, 0, ages)
    store(state.errors, 0, errors)

    rate = max(rate, _MIN_SLOPE_RATE)
    step_change, value_change = step - state.step_mean, value - state.means[_VALUE_MEAN]
    state.step_mean += rate * step_change
    state.means[_VALUE_MEAN] += rate * value_change
    state.step_variance = (1 - rate) * (state.step_variance + rate * step_change**2)
    state.covariance = (1 - rate) * (state.covariance + rate * step_change * value_change)
    is_ready = state.sample_count >= _MIN_SAMPLE_COUNT
    drift = state.covariance / state.step_variance / 2 if is_ready else 0.0

    floor = 1e-3 * sum_lanes(errors) + 1e-300
    weights = floor / (errors + floor)
    for _ in range(4):
        weights = weights * weights
    level = sum_lanes(weights / sum_lanes(weights) * (levels + drift * ages))
    state.line[0], state.line[1] = level - drift * step if is_ready else np.nan, drift
