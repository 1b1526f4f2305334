"""Features that are known only up to the origin, such as a leading indicator.

`past_features` are numeric columns whose future is unknown, such as web visits or orders. They need
no `future`, and a backtest reads them only before each origin.

For each step ahead, one ridge regression over all series predicts the forecast's error from each
feature's last `clip(horizon, 8, 24)` standardized values, with at most 96 columns in all. Its
penalties, and no effect at all, are averaged by marginal likelihood. A missing value repeats the
one before. Rows without a target are not read.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.jit import inline_helper, kernel
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.forecast.cases import Cases, CaseSampler
from upweight.forecast.design import SCALE
from upweight.forecast.grouping import KeyGroups
from upweight.forecast.panel import PanelRows

_MIN_LAG_COUNT, _MAX_LAG_COUNT, _MAX_COLUMN_COUNT = 8, 24, 96
_MAX_VALUE = 8.0  # of a standardized feature or error
_MEAN_RATE = 0.02
_MIN_COUNT = 5  # of a feature's values, before it is used
_PENALTIES = np.geomspace(0.3, 3e4, 11)
_NULL_LOG_PRIOR = 5.0  # relative to that of each penalty
_VALUE, _MEAN, _DEVIATION, _COUNT = range(4)


@stored
@dataclass
class PastFeatureModel:
    """Corrects forecasts by the recent values of `past_features`."""

    last_steps: Ints  # (series,)
    # (series, step modulo horizon + lags, feature, value or running statistic)
    history: Floats = field(metadata=private_rows(lambda self: np.zeros_like(self.history)))
    moments: Floats  # (lead, column + error, column + error); a column is a feature at a lag
    counts: Floats  # (lead,)
    coefficients: Floats  # (lead, column), as of the last refit

    @classmethod
    def create_empty(cls, horizon: int, feature_count: int) -> Self:
        lag_count = min(max(horizon, _MIN_LAG_COUNT), _MAX_LAG_COUNT)
        lag_count = min(lag_count, _MAX_COLUMN_COUNT // feature_count)
        column_count = lag_count * feature_count
        return cls(
            np.zeros(0, np.int64),
            np.zeros((0, horizon + lag_count, feature_count, 4)),
            np.zeros((horizon, column_count + 1, column_count + 1)),
            np.zeros(horizon),
            np.zeros((horizon, column_count)),
        )

    def resize(self, series_count: int) -> None:
        """Allocate state for new series."""
        self.last_steps = pad_array(self.last_steps, series_count)
        self.history = pad_array(self.history, series_count, *self.history.shape[1:])

    def process_rows(
        self, rows: PanelRows, cases: Cases, design: Floats, forecasts: Floats, sampler: CaseSampler
    ) -> Floats:
        """Return the (case,) corrections of walk-forward `forecasts`, then learn from the rows."""
        assert rows.past is not None
        columns, scales = np.zeros((len(forecasts), self.moments.shape[1])), design[:, SCALE]
        inputs = rows.series, rows.steps, rows.past, cases
        _process_rows(self.history, self.last_steps, *inputs, columns)
        corrections = scales * np.einsum(
            "ck,ck->c", columns[:, :-1], self.coefficients[cases.leads]
        )
        is_scored = (scales > 0) & ~np.isnan(forecasts) & columns.any(axis=1)
        errors = (rows.y[cases.rows] - forecasts) / np.where(is_scored, scales, np.inf)
        columns[:, -1] = errors.clip(-_MAX_VALUE, _MAX_VALUE)
        leads: Any = np.where(is_scored & cases.is_pooled[cases.rows], cases.leads, -1)
        order, counts, ends = KeyGroups.from_keys(leads.astype(np.int32), len(self.counts))
        for lead, rate in enumerate(sampler.rates[1]):
            block = columns[order[ends[lead] - counts[lead] : ends[lead]]]
            weight = 1 / max(rate * (lead + 1) / 2, 1)  # overlapping errors are correlated
            self.moments[lead] += weight * (block.T @ block)
            self.counts[lead] += weight * len(block)
        return np.asarray(corrections)

    def refit(self, end_step: int, elapsed_steps: int) -> None:
        """Solve the regressions, then decay them with a half-life of half their age."""
        self.coefficients = self.solve_coefficients()
        decay = 0.5 ** (elapsed_steps / max(end_step / 2, 50))
        self.moments *= decay
        self.counts *= decay

    def solve_coefficients(self) -> Floats:
        """Return the (lead, column) posterior means, given every row so far."""
        eigenvalues, vectors = np.linalg.eigh(self.moments[:, :-1, :-1])
        products = np.einsum("lck,lc->lk", vectors, self.moments[:, :-1, -1])
        penalized = eigenvalues.clip(0) + _PENALTIES[:, None, None]
        explained = (products**2 / penalized).sum(axis=2) / (self.moments[:, -1, -1] + 1e-300)
        log_odds = -0.5 * np.log(penalized / _PENALTIES[:, None, None]).sum(axis=2)
        log_odds -= 0.5 * self.counts * np.log(np.maximum(1 - explained, 1e-12))
        weights = np.exp(log_odds - np.logaddexp(np.logaddexp.reduce(log_odds), _NULL_LOG_PRIOR))
        components = (weights[:, :, None] / penalized).sum(axis=0) * products
        return np.ascontiguousarray(np.einsum("lck,lk->lc", vectors, components))

    def compute_corrections(self, series: Ints, origin: int, design: Floats) -> Floats:
        """Return the (case,) corrections of every lead after `origin`, for each of `series`."""
        columns = np.zeros((len(series), self.moments.shape[1]))
        _write_columns(self.history, self.last_steps, series, origin, columns)
        scales = design[:, SCALE].reshape(len(series), -1)
        return np.asarray(scales * (columns[:, :-1] @ self.solve_coefficients().T)).ravel()

    def check_shapes(self, shapes: ShapeChecker) -> None:
        expected = self.create_empty(shapes["lead_count"], shapes["past_feature_count"])
        expected.resize(shapes["group_count"])
        shapes.expect_like(expected)


@inline_helper
def _write_lags(ring: Floats, last_step: int, origin: int, out: Floats) -> None:
    """Write (value[origin - lag] - mean[origin]) / deviation[origin] for each feature and lag."""
    feature_count = ring.shape[1]
    lag_count = (len(out) - 1) // feature_count
    for j in range(feature_count):
        known = ring[min(origin, last_step) % len(ring), j]
        if known[_COUNT] >= _MIN_COUNT and known[_DEVIATION] > 0:
            for lag in range(min(lag_count, int(known[_COUNT]))):
                value = ring[min(origin - lag, last_step) % len(ring), j, _VALUE]
                value = (value - known[_MEAN]) / known[_DEVIATION]
                out[j * lag_count + lag] = min(max(value, -_MAX_VALUE), _MAX_VALUE)


@kernel
def _write_columns(
    history: Floats, last_steps: Ints, series: Ints, origin: int, out: Floats
) -> None:
    """Write the (series, column + 1) `out` at one origin, except its last column."""
    for row in range(len(series)):
        _write_lags(history[series[row]], last_steps[series[row]], origin, out[row])


@kernel
def _process_rows(
    history: Floats,
    last_steps: Ints,
    series: Ints,
    steps: Ints,
    values: Floats,
    cases: Cases,
    out: Floats,
) -> None:
    """Write each case's row of `out`, then store the row. A missing value repeats the last."""
    for row in range(len(series)):
        ring, step, last_step = history[series[row]], steps[row], last_steps[series[row]]
        for case in range(cases.row_offsets[row], cases.row_offsets[row + 1]):
            _write_lags(ring, last_step, step - cases.leads[case] - 1, out[case])
        for j in range(values.shape[1]):
            for later in range(max(last_step, step - len(ring)) + 1, step + 1):
                for k in range(4):
                    ring[later % len(ring), j, k] = ring[last_step % len(ring), j, k]
            state, value = ring[step % len(ring), j], values[row, j]
            if not np.isnan(value):
                state[_VALUE], state[_COUNT] = value, state[_COUNT] + 1
                rate, deviation = max(1 / state[_COUNT], _MEAN_RATE), value - state[_MEAN]
                if state[_COUNT] > _MIN_COUNT and state[_DEVIATION] > 0:
                    limit = 3 * _MAX_VALUE * state[_DEVIATION]
                    deviation = min(max(deviation, -limit), limit)
                state[_MEAN] += rate * deviation
                if state[_COUNT] > 1:
                    state[_DEVIATION] += rate * (abs(deviation) - state[_DEVIATION])
        last_steps[series[row]] = step
