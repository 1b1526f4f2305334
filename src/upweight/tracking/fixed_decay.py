"""The pairwise weighted covariance under an explicit decay."""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import kernel, kernel_helper
from upweight.data.time_axis import TimeAxis
from upweight.decay import Decay, Exponential
from upweight.tracking.estimator import CovarianceBatch, CovarianceEstimator, project_to_psd


class _PairMoments(NamedTuple):
    """Arrays of shape (asset, asset). Entry (i, j) describes i on the rows where j is observed.

    Moments are divided by the weight sum, so that they never underflow.
    """

    weight_sum: Floats
    bias_correction: Floats  # 1 - sum(w^2) / sum(w)^2
    mean: Floats  # relative to last_value
    variance: Floats
    covariance: Floats
    last_value: Floats


class FixedDecayEstimator(CovarianceEstimator):
    def __init__(
        self, values: Floats, ticks: Floats, decay: Decay | None, time_axis: TimeAxis
    ) -> None:
        super().__init__(values.shape[1])
        self._values, self._ticks = np.ascontiguousarray(values), ticks
        self._decay, self._time_axis = decay, time_axis
        self._has_missing_values = bool(np.isnan(values).any())
        self._ones = np.ones(len(ticks))
        self._decay_factors = self.compute_weights(np.diff(ticks, prepend=ticks[0]))

    def compute_weights(self, ages: Floats) -> Floats:
        if self._decay is None:
            return np.ones(len(ages))
        return np.exp(self._decay.compute_log_weights(ages, self._time_axis))

    def select_assets(self, columns: list[int]) -> FixedDecayEstimator:
        return FixedDecayEstimator(
            self._values[:, columns], self._ticks, self._decay, self._time_axis
        )

    def _create_state(self) -> Floats:
        return np.zeros((len(_PairMoments._fields), self._values.shape[1], self._values.shape[1]))

    def _process_rows(self, state: Floats, row_offset: int, row_counts: Ints) -> CovarianceBatch:
        shape = len(row_counts), self._values.shape[1]
        out = np.empty(shape), np.empty((*shape, shape[1])), np.empty(shape)
        if self._decay is None or isinstance(self._decay, Exponential):
            _estimate_covariances(
                _PairMoments(*state),
                self._values,
                self._decay_factors,
                self._ones,
                row_offset,
                row_counts,
                *out,
            )
        else:
            # Other decays change the rows' relative weights, so each query restarts.
            for i, stop in enumerate(row_counts):
                weights = np.zeros(len(self._ticks))
                weights[:stop] = self.compute_weights(self._ticks[stop - 1] - self._ticks[:stop])
                state[:] = 0
                first, query = int(np.argmax(weights > 0)), slice(i, i + 1)
                outputs = (array[query] for array in out)
                _estimate_covariances(
                    _PairMoments(*state),
                    self._values,
                    self._ones,
                    weights,
                    first,
                    row_counts[query],
                    *outputs,
                )
        volatility, correlation, coverage = out
        if self._has_missing_values:
            project_to_psd(correlation, coverage, np.zeros(len(row_counts)))
        return CovarianceBatch(volatility, correlation)


@kernel
def _estimate_covariances(
    state: _PairMoments,
    values: Floats,
    decay_factors: Floats,
    weights: Floats,
    row_offset: int,
    row_counts: Ints,
    volatility: Floats,
    correlation: Floats,
    coverage: Floats,
) -> None:
    """Advance `state` from `row_offset`, and write the estimates after each of `row_counts`.

    volatility_i = sqrt(variance_ii / bias_correction_ii), and
    correlation_ij = covariance_ij / sqrt(variance_ij * variance_ji). `values` has the shape
    (row, asset), `decay_factors` and `weights` (row,), `correlation` (query, asset, asset), and
    `volatility` and `coverage`, the weight sum, (query, asset).
    """
    asset_count = values.shape[1]
    for query in range(len(row_counts)):
        # Blocks of rows let one asset's row of the state stay in the cache.
        for start in range(row_offset, row_counts[query], 32):
            for i in range(asset_count):
                _update_moments(
                    state,
                    i,
                    values,
                    decay_factors,
                    weights,
                    start,
                    min(start + 32, row_counts[query]),
                )
        row_offset = row_counts[query]
        for i in range(asset_count):
            divisor = state.bias_correction[i, i]
            volatility[query, i] = (
                np.sqrt(state.variance[i, i] / divisor) if divisor > 0 else np.nan
            )
            coverage[query, i] = state.weight_sum[i, i]
            for j in range(i):
                scale = np.sqrt(state.variance[i, j]) * np.sqrt(state.variance[j, i])
                ratio = state.covariance[i, j] / scale if scale > 0 else 0.0
                correlation[query, i, j] = correlation[query, j, i] = min(max(ratio, -1.0), 1.0)
            correlation[query, i, i] = 1.0


@kernel_helper
def _update_moments(
    state: _PairMoments,
    i: int,
    values: Floats,
    decay_factors: Floats,
    weights: Floats,
    start: int,
    stop: int,
) -> None:
    """Merge rows `start:stop` into the moments of each pair (i, j), j <= i, by Welford's update."""
    for j in range(i + 1):
        weight, divisor = state.weight_sum[i, j], state.bias_correction[i, j]
        mean_i, square_i, latest_i = state.mean[i, j], state.variance[i, j], state.last_value[i, j]
        mean_j, square_j, latest_j = state.mean[j, i], state.variance[j, i], state.last_value[j, i]
        product = state.covariance[i, j]
        for t in range(start, stop):
            weight *= decay_factors[t]
            x, y = values[t, i], values[t, j]
            if np.isnan(x) or np.isnan(y) or weights[t] == 0:
                continue
            old_fraction = weight / (weight + weights[t])
            new_fraction = weights[t] / (weight + weights[t])
            deviation_i = _compute_deviation(x - latest_i, mean_i)
            deviation_j = _compute_deviation(y - latest_j, mean_j)
            square_i = old_fraction * (square_i + new_fraction * deviation_i * deviation_i)
            square_j = old_fraction * (square_j + new_fraction * deviation_j * deviation_j)
            product = old_fraction * (product + new_fraction * deviation_i * deviation_j)
            mean_i = -old_fraction * deviation_i
            mean_j = -old_fraction * deviation_j
            latest_i = x
            latest_j = y
            divisor = old_fraction * (old_fraction * divisor + 2 * new_fraction)
            weight += weights[t]
        state.weight_sum[i, j], state.bias_correction[i, j] = weight, divisor
        state.mean[i, j], state.variance[i, j], state.last_value[i, j] = mean_i, square_i, latest_i
        state.mean[j, i], state.variance[j, i], state.last_value[j, i] = mean_j, square_j, latest_j
        state.covariance[i, j] = product


@kernel_helper
def _compute_deviation(change: float, mean: float) -> float:
    """Return a value's deviation from the mean. The branch prevents reassociation."""
    return change - mean if change != 0 else -mean
