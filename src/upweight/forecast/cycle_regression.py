"""A direct regression of the whole horizon on earlier cycles, for long hourly and similar series.

It is solved for each forecast, on one sample per cycle: the past origins at the same position. So
it can read the features at every lead, which a recursive model cannot. Values are on the scale
asinh((y - median) / (1.3 * mean deviation)), relative to the latest cycle's mean. Regressors are:

- the cosine transform of the values 1, 2 and 7 cycles earlier,
- the same of each feature, and of the features' total effect, now and 1 and 7 cycles earlier,
- the position in the long cycle, such as the weekday.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from upweight.base.arrays import Bools, Floats, Ints, pad_array
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.forecast.experts.base import SeriesContext
from upweight.forecast.panel import PanelRows

_PERIODS = range(20, 100)
_MAX_HORIZON_CYCLES = 2
_START_CYCLES = 48  # a shorter panel stores nothing
_STORED_CYCLES, _LAG_CYCLES, _SCALE_CYCLES = 372, 7, 60
_MAX_FEATURE_COUNT = 3
_MIN_SAMPLE_COUNT, _PRIOR_SAMPLE_COUNT = 30, 50
_MAX_WEIGHT = 0.5
_MIN_OBSERVED_FRACTION = 0.8  # of a sample's target, and of the cycle before it
_COMPONENT_COUNT = 8
_HALF_LIVES = (60, 400)  # in cycles
_RIDGE = 6.0  # in variances of the target
_MAX_SCORE = 6.0  # of a transformed value or feature


@stored
@dataclass
class CycleRegression:
    """Each series' recent rows. Its forecast has a weight that grows with their number."""

    period: int
    cycle_count: int  # in the long cycle
    feature_columns: tuple[int, ...]
    # Indexed by step modulo the ring's length. An entry is current if `steps` holds its step + 1.
    steps: Ints = field(metadata=private_rows(lambda self: 0 * self.steps))  # (series, ring)
    # (series, ring, target + effect + feature)
    values: Floats = field(metadata=private_rows(lambda self: np.zeros_like(self.values)))

    @classmethod
    def create(cls, context: SeriesContext) -> Self | None:
        """Return a stage with no series, or None if it does not apply to `context`."""
        horizon, period, long_period, columns = context
        if period not in _PERIODS or horizon > _MAX_HORIZON_CYCLES * period:
            return None
        columns, cycle_count = columns[:_MAX_FEATURE_COUNT], long_period // period
        arrays = np.zeros((0, 0), np.int64), np.zeros((0, 0, 2 + len(columns)))
        return cls(period, min(max(cycle_count, 1), _LAG_CYCLES), columns, *arrays)

    @property
    def is_active(self) -> bool:
        """Whether the panel is long enough for rows to be stored."""
        return bool(self.steps.shape[1])

    def resize(self, series_count: int, length: int = 0) -> None:
        """Allocate state for new series, and rings of at least `length` steps."""
        shape = series_count, max(length, self.steps.shape[1])
        self.steps = pad_array(self.steps, *shape)
        self.values = pad_array(self.values, *shape, self.values.shape[2])

    def refit(self, end_step: int) -> None:
        """Lengthen the rings to twice the history, which the next block of steps fits in."""
        if (cycle_count := end_step // self.period) >= _START_CYCLES:
            self.resize(len(self.steps), min(2 * cycle_count, _STORED_CYCLES) * self.period)

    def add_rows(self, rows: PanelRows, effects: Floats) -> None:
        """Store rows, which are in step order, and their (row,) effects."""
        if self.is_active:
            length = self.steps.shape[1]
            cells = rows.series * np.int64(length) + rows.steps % length
            np.put(self.steps, cells, rows.steps + 1)
            columns = rows.y, effects, *(rows.x[:, column] for column in self.feature_columns)
            for k, values in enumerate(columns):
                np.put(self.values, cells * len(columns) + k, values)

    def adjust_forecasts(
        self, series: Ints, origin: int, x: Floats, effects: Floats, limits: Floats, out: Floats
    ) -> None:
        """Move the (lead, series) `out` towards the regression's, as seen from `origin`.

        `x` is (lead, series, feature). `effects` and `limits`, the largest differences that count,
        are (lead, series).
        """
        if not self.is_active:
            return
        steps = np.arange(origin + 1 - self.steps.shape[1], origin + 1)
        cells = steps % self.steps.shape[1]
        for column, i in enumerate(series):
            is_observed = (self.steps[i, cells] == steps + 1) & (steps >= 0)
            future = np.column_stack([effects[:, column], x[:, column, self.feature_columns]])
            if result := self._forecast_series(self.values[i].take(cells, 0), is_observed, future):
                forecasts, weight = result
                limit = limits[:, column]
                out[:, column] += weight * (forecasts - out[:, column]).clip(-limit, limit)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        for column in self.feature_columns:
            shapes.expect_index(column, shapes["feature_count"])
        shape = shapes["group_count"], self.steps.shape[1] // self.period * self.period
        shapes.expect(self.steps, *shape)
        shapes.expect(self.values, *shape, 2 + len(self.feature_columns))

    def _forecast_series(
        self, history: Floats, is_observed: Bools, future: Floats
    ) -> tuple[Floats, float] | None:
        """Return the (lead,) forecasts and their weight, or None with too little `history`."""
        period, horizon = self.period, len(future)
        start = -(-int(is_observed.argmax()) // period) * period
        history, is_observed = history[start:].T.copy(), is_observed[start:]
        is_complete = is_observed.reshape(-1, period).mean(axis=1) >= _MIN_OBSERVED_FRACTION
        span = -(-horizon // period)
        if len(is_complete) < _LAG_CYCLES + span + _MIN_SAMPLE_COUNT or not is_complete[-1]:
            return None
        is_sample = sliding_window_view(is_complete[_LAG_CYCLES - 1 :], span + 1).all(axis=1)
        if not is_observed.all():
            observed = np.flatnonzero(is_observed)
            history = np.array([np.interp(range(len(v)), observed, v[observed]) for v in history])
        centres, widths = _compute_robust_scales(history[:, -_SCALE_CYCLES * period :])
        if is_sample.sum() < _MIN_SAMPLE_COUNT or not widths[0]:
            return None
        values = np.hstack([history, np.vstack([np.zeros(horizon), future.T])])
        values = (values - centres[:, None])[widths > 0] / widths[widths > 0, None]
        values[0] = np.arcsinh(values[0])
        design, targets, anchors = _build_design(
            values.clip(-_MAX_SCORE, _MAX_SCORE), period, horizon, self.cycle_count
        )
        samples = np.flatnonzero(is_sample)
        scores = _solve_ridge(design[samples], targets[samples], len(design) - samples, design[-1])
        weight = _MAX_WEIGHT * len(samples) / (len(samples) + _PRIOR_SAMPLE_COUNT)
        return centres[0] + widths[0] * np.sinh(
            (scores + anchors[-1]).clip(-_MAX_SCORE, _MAX_SCORE)
        ), weight


def _compute_robust_scales(values: Floats) -> tuple[Floats, Floats]:
    """Return each row's median, and 1.3 times its mean deviation without the largest 1%."""
    centres = np.median(values, axis=1)
    count = values.shape[1] * 99 // 100
    deviations = np.partition(np.abs(values - centres[:, None]), count, axis=1)[:, :count]
    widths = 1.3 * deviations.mean(axis=1)
    return centres, widths * (widths > 1e-12 * np.abs(centres))


@cache
def _compute_cosine_basis(length: int, count: int) -> Floats:
    """Return the first `count` orthonormal DCT-II vectors, as (length, count) columns."""
    basis = np.cos(np.pi / length * np.outer(np.arange(length) + 0.5, range(min(count, length))))
    return np.asarray(basis / np.linalg.norm(basis, axis=0))


def _build_design(
    values: Floats, period: int, horizon: int, cycle_count: int
) -> tuple[Floats, Floats, Floats]:
    """Return each origin's regressors, (lead,) targets and anchor. The last is the one to forecast.

    `values` is (target + feature, step): whole cycles, then the horizon.
    """
    cycles = values[:, :-horizon].reshape(len(values), -1, period)
    ahead = sliding_window_view(values, horizon, axis=1)[:, _LAG_CYCLES * period :: period]
    last, second, seventh = (
        cycles[:, _LAG_CYCLES - lag : cycles.shape[1] + 1 - lag] for lag in (1, 2, _LAG_CYCLES)
    )
    means = sliding_window_view(cycles[0].mean(axis=1), _LAG_CYCLES)
    anchors, basis = means[:, -1:], _compute_cosine_basis(period, _COMPONENT_COUNT)
    changes = ahead[1:] - last[1:, :, np.arange(horizon) % period]
    factor = np.sqrt(24 / period)  # the ridge then shrinks alike at every resolution
    columns = [
        factor * (last[0] - anchors) @ _compute_cosine_basis(period, 3 * _COMPONENT_COUNT),
        *(factor * (earlier[0] - anchors) @ basis for earlier in (second, seventh)),
        anchors,
        2 * (last[0, :, -1:] - anchors),
        2 * (means.mean(axis=1, keepdims=True) - anchors),
        *changes
        @ _compute_cosine_basis(horizon, _COMPONENT_COUNT * -(-horizon // period))
        * factor
        * 0.7,
        *last[1:] @ basis * factor * 0.7,
        *(seventh[1:] - last[1:]) @ basis * factor * 0.7,
        1.5 * np.eye(cycle_count)[np.arange(len(anchors)) % cycle_count],
        np.full(anchors.shape, 4.0),
    ]
    return np.hstack(columns), ahead[0] - anchors, anchors[:, 0]


def _solve_ridge(x: Floats, y: Floats, ages: Ints, query: Floats) -> Floats:
    """Return the (lead,) prediction at `query`, averaged over the half-lives.

    A sample's weight is inverse to its mean absolute residual under the previous solution.
    """
    predictions, residuals = [], y
    ridge = (_RIDGE * y.var() + 1e-9) * np.eye(x.shape[1])
    for half_life in _HALF_LIVES[-1], *_HALF_LIVES[::-1]:
        decay, errors = 0.5 ** (ages / half_life), np.abs(residuals).mean(axis=1)
        weights = decay / np.maximum(errors, 0.6 * np.median(errors) + 1e-9)
        roots = np.sqrt(weights * decay.sum() / weights.sum())[:, None]
        weighted = x * roots
        coefficients = np.linalg.solve(weighted.T @ weighted + ridge, weighted.T @ (y * roots))
        residuals = y - x @ coefficients
        predictions.append(query @ coefficients)
    return np.asarray(np.mean(predictions[1:], axis=0))
