"""Each series' own weights on the series experts.

    forecast = pooled + sum_k weight[k] * (expert[k] - pooled)

The weights are a robust ridge regression on the series' walk-forward errors. They are nonnegative,
sum to at most 1, and are shrunk towards those of the whole panel.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints, Records, pad_array
from upweight.base.jit import inline_helper, kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.forecast.cases import Cases, CaseSampler
from upweight.forecast.design import ERROR_SCALE
from upweight.forecast.panel import PanelRows
from upweight.forecast.state_access import store_origin_state

_PRIOR_WEIGHT = 0.25
_RIDGE = 1.2  # per step of the horizon
_HALF_LIFE = 20  # in horizons or cycles, whichever is longer
# Weights also grow as this power of the step, since the pooled forecast starts untrained.
_AGE_EXPONENT = 4
_MAX_DEVIATION = 6.0  # in error scales, times the root of the lead
_MIN_ERROR = 1e-290  # the reciprocal of a smaller one could overflow
_STATE_DTYPE = np.dtype([("last_step", "i8"), ("count", "f8"), ("error", "f8")])


@stored
@dataclass
class ExpertCombiner:
    """The regressions that give each series' weights."""

    half_life: float  # in steps
    states: Records  # (series,)
    moments: Floats  # (series, expert, expert + target)
    origin_weights: Floats  # (series, ring, expert)
    panel_weights: Floats  # (expert,), as of the last refit

    @classmethod
    def create_empty(cls, horizon: int, period: int, expert_count: int) -> Self:
        return cls(
            _HALF_LIFE * max(horizon, period, 10),
            np.zeros(0, _STATE_DTYPE),
            np.zeros((0, expert_count, expert_count + 1)),
            np.zeros((0, horizon, expert_count)),
            np.full(expert_count, _PRIOR_WEIGHT),
        )

    def resize(self, series_count: int) -> None:
        """Allocate state for new series."""
        self.states, self.moments, self.origin_weights = (
            pad_array(array, series_count, *array.shape[1:])
            for array in (self.states, self.moments, self.origin_weights)
        )

    def process_rows(
        self,
        rows: PanelRows,
        cases: Cases,
        sampler: CaseSampler,
        pooled: Floats,
        deviations: Floats,
    ) -> Floats:
        """Return the (case,) forecasts with the weights known at their origins, and learn.

        `deviations` is from `compute_deviations`.
        """
        forecasts, decay = pooled.copy(), 0.5 ** (1 / self.half_life)
        state = self.states, self.moments, self.origin_weights, self.panel_weights
        constants = (
            self._ridge,
            decay,
            1 / np.maximum(sampler.rates.sum(axis=1), 1),
            np.empty(len(deviations)),
        )
        _process_rows(
            *state, *constants, rows.series, rows.steps, rows.y, cases, deviations, forecasts
        )
        return forecasts

    def refit(self) -> None:
        """Update the panel's weights. Series share shocks, so the panel counts as one of them."""
        prior = np.full(len(self.panel_weights), _PRIOR_WEIGHT)
        moments = self.moments.sum(axis=0) / max(int(np.count_nonzero(self.states["count"])), 1)
        self.panel_weights = self._solve(moments[None], prior)[0]

    def combine_deviations(self, series: Ints, cases: Cases, deviations: Floats) -> Floats:
        """Return the (case,) sums of (expert, case) `deviations`, under the current weights."""
        weights = self._solve(self.moments[series], self.panel_weights)[cases.rows].T
        totals = (weights * (deviations != 0)).sum(axis=0)  # over the experts with a forecast
        return np.asarray((weights * deviations).sum(axis=0) / np.maximum(totals, 1))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        expected = self.create_empty(shapes["lead_count"], 1, shapes["expert_count"])
        expected.resize(shapes["group_count"])
        shapes.expect_like(expected)

    @property
    def _ridge(self) -> float:
        return float(_RIDGE * (self.origin_weights.shape[1] + 10))

    def _solve(self, moments: Floats, prior: Floats) -> Floats:
        weights = np.empty(moments.shape[:2])
        _solve_all(moments, prior, self._ridge, weights)
        return weights


def compute_deviation_limits(design: Floats, leads: Ints) -> Floats:
    """Return how far from the pooled forecast each case's expert may count as being."""
    return np.asarray(_MAX_DEVIATION * design[:, ERROR_SCALE] * np.sqrt(leads + 1))


def compute_deviations(experts: Floats, pooled: Floats, design: Floats, leads: Ints) -> Floats:
    """Return (expert, case) forecasts minus `pooled`: clipped, and 0 where there is none."""
    limits, deviations = compute_deviation_limits(design, leads), experts - pooled
    deviations[np.isnan(deviations)] = 0.0
    return np.asarray(np.minimum(np.maximum(deviations, -limits), limits))


@inline_helper
def _solve_weights(moments: Floats, prior: Floats, ridge: float, out: Floats) -> None:
    """Minimize the squared error plus ridge * |out - prior|^2, by projected coordinate descent."""
    count, total = len(out), 0.0
    for k in range(count):
        out[k] = prior[k]
    for _ in range(2 * count - 1):
        total = 0.0
        for k in range(count):
            gradient = moments[k, count] + ridge * (prior[k] - out[k])
            for j in range(count):
                gradient -= moments[k, j] * out[j]
            out[k] = min(max(out[k] + gradient / (moments[k, k] + ridge), 0.0), 1.0)
            total += out[k] if moments[k, k] > 0 else 0.0
    for k in range(count):
        out[k] /= max(total, 1.0)


@kernel
def _solve_all(moments: Floats, prior: Floats, ridge: float, out: Floats) -> None:
    """Write the (series, expert) weights."""
    for i in range(len(moments)):
        _solve_weights(moments[i], prior, ridge, out[i])


@kernel
def _process_rows(
    states: Records,
    all_moments: Floats,
    origin_weights: Floats,
    prior: Floats,
    ridge: float,
    decay: float,
    case_weights: Floats,
    weights: Floats,
    series: Ints,
    steps: Ints,
    y: Floats,
    cases: Cases,
    deviations: Floats,
    forecasts: Floats,
) -> None:
    """Add the weighted (expert, case) `deviations` to the (case,) `forecasts`, and learn.

    A sample's weight is 1 / (e * max(|residual|, 0.8 e)), with e the mean absolute residual.
    """
    count = len(prior)
    for row in range(len(series)):
        i, step = series[row], steps[row]
        state, moments, ring = states[i], all_moments[i], origin_weights[i]
        if step % 4 == 0 or state.last_step < step - 1 or state.count == 0:
            _solve_weights(moments, prior, ridge, weights)
            newest = store_origin_state(ring, weights, state.last_step, step)
        else:
            newest = store_origin_state(ring, ring[(step - 2) % len(ring)], step - 1, step)
        state.last_step = step
        case_weight = case_weights[int(cases.is_pooled[row])]
        factor = min(decay, 1 - _AGE_EXPONENT / (state.count + 10))
        for k in range(count):
            for j in range(count + 1):
                moments[k, j] *= factor
        for case in range(cases.row_offsets[row], cases.row_offsets[row + 1]):
            target, known = y[row] - forecasts[case], ring[newest - cases.leads[case]]
            for k in range(count):
                forecasts[case] += known[k] * deviations[k, case]
            error = abs(y[row] - forecasts[case])
            if error > _MIN_ERROR:
                state.count += case_weight
                clipped = min(error, 8 * state.error) if state.error > 0 else error
                state.error += case_weight / min(state.count, 100) * (clipped - state.error)
                # The product of two tiny errors would underflow.
                weight, divisor = case_weight / state.error, max(error, 0.8 * state.error)
                for k in range(count):
                    weighted = weight * (deviations[k, case] / divisor)
                    moments[k, count] += weighted * target
                    for j in range(count):
                        moments[k, j] += weighted * deviations[j, case]
