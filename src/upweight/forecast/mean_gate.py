"""Move a forecast to the series' mean while the series is consistent with independent noise.

    log odds = 0.99 * log odds + (|forecast's error| - |mean's error|) / mean absolute error
    weight of the mean = 1 / (1 + exp(-log odds))

The errors are those of one-step walk-forward forecasts, so this is a Laplace likelihood ratio.
The weight is also zero while the latest values are all on one side of the mean, and far from it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints, Records, pad_array
from upweight.base.jit import kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.forecast.cases import Cases, CaseSampler
from upweight.forecast.panel import PanelRows

_FORGETTING_FACTOR = 0.99
_MAX_LOG_ODDS, _MAX_EVIDENCE = 5.0, 4.0  # in total, and from one row
_MIN_COUNT = 10
_BIAS_RATE = 0.25
# In mean absolute errors. The weight falls to zero between the two biases.
_MAX_RESIDUAL, _BIAS_RANGE = 6.0, (1.2, 1.7)
_STATE_DTYPE = np.dtype([(name, "f8") for name in ("count", "mean", "error", "bias", "log_odds")])


@stored
@dataclass
class MeanGate:
    """Each series' mean, net of effects, and the evidence that it is the best forecast."""

    states: Records  # (series,)

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.zeros(0, _STATE_DTYPE))

    def resize(self, series_count: int) -> None:
        """Allocate state for new series."""
        self.states = pad_array(self.states, series_count)

    def process_rows(
        self,
        rows: PanelRows,
        effects: Floats,
        cases: Cases,
        sampler: CaseSampler,
        forecasts: Floats,
    ) -> None:
        """Compare the mean with the walk-forward (case,) `forecasts`, and update it."""
        weights = sampler.rates[1, 0] / sampler.rates[:, 0]
        _process_rows(self.states, rows.series, rows.y, effects, cases, weights, forecasts)

    def adjust_forecasts(self, series: Ints, effects: Floats, forecasts: Floats) -> None:
        """Move the (lead, series) `forecasts` towards the mean plus `effects`, in place."""
        states = self.states[series]
        weights = 0.5 + 0.5 * np.tanh(states["log_odds"] / 2)
        weights *= (states["count"] >= _MIN_COUNT) & (states["error"] > 0)
        weights *= np.interp(abs(states["bias"]), _BIAS_RANGE, (1, 0))
        forecasts += weights * (states["mean"] + effects - forecasts)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(MeanGate(np.zeros(shapes["group_count"], _STATE_DTYPE)))


@kernel
def _process_rows(
    states: Records,
    series: Ints,
    y: Floats,
    effects: Floats,
    cases: Cases,
    weights: Floats,
    forecasts: Floats,
) -> None:
    """Update the log odds at each row that has a one-step case, and the mean at every row.

    `weights`, by `is_pooled`, make up for the rows that are not pooled having fewer cases.
    """
    for row in range(len(series)):
        state, case = states[series[row]], cases.row_offsets[row]
        residual = y[row] - effects[row] - state.mean
        state.count += 1
        limit = _MAX_RESIDUAL * state.error if state.count > 5 and state.error > 0 else np.inf
        clipped = min(max(residual, -limit), limit)
        state.mean += clipped / state.count
        if limit < np.inf:
            state.bias += _BIAS_RATE * (clipped / state.error - state.bias)
        if case == cases.row_offsets[row + 1] or cases.leads[case] > 0:
            continue
        error = abs(y[row] - forecasts[case])
        if state.count > 1 and not np.isnan(error):
            state.error += max(0.05, 1 / (state.count - 1)) * (min(error, limit) - state.error)
            if state.error > 0:
                evidence = (
                    weights[int(cases.is_pooled[row])] * (error - abs(residual)) / state.error
                )
                evidence = min(max(evidence, -_MAX_EVIDENCE), _MAX_EVIDENCE)
                state.log_odds = min(_FORGETTING_FACTOR * state.log_odds + evidence, _MAX_LOG_ODDS)
