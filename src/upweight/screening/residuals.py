"""Standardized residuals of a small Kalman filter per group, on the numeric features.

Where features explain most of the target, a label inside the target's range can still be far from
its prediction. The filter exists only to expose such labels. Its coefficients b, with covariance P
in units of the noise variance, follow a random walk. For a cell's means z = (1, x) and y:

    s = 1 + z' P z,  error = y - z' b,  residual = error / sqrt(max(s / 2, 1))
    b = b + P z * clip(error) / s,  P = P - P z z' P / s + Q

Only s above 2 shrinks a residual, because an outlier's influence grows with its leverage.

In a timestamp with over 32 groups, where each has little influence, a mature group takes this step
at every 11th cell and at large errors. Its other cells only move the intercept, in linear time.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, Records, pad_array
from upweight.base.jit import kernel, kernel_helper
from upweight.base.stored import ShapeChecker, stored
from upweight.numerics.simd import VECTOR_WIDTH, broadcast, load_vector, store

MAX_FEATURE_COUNT = 64
_MAX_ELEMENT_COUNT = 2_000_000  # of `covariance`; later groups get no filter
_MAX_ROW_COUNT = 16.5  # the mean of a larger cell dilutes an outlier
_PRIOR_VARIANCE = 1e5
_LEVEL_DRIFT, _TOTAL_SLOPE_DRIFT = 0.02, 0.003  # Q, for features of unit mean square
_MAX_UNSCALED_VARIANCE = 2.0  # of s
_CLIP_RATIO = 4.0  # times the residuals' root mean square
_MEAN_RATE = 1 / 32
_BURN_IN_COUNT = 4  # cells beyond the number of coefficients
_ORIGIN_CELL_COUNT = 8
_MIN_RELATIVE_SQUARE = 1e-24
MAX_UNTHINNED_CELL_COUNT = 32  # per timestamp
_THINNING_PERIOD = 11  # coprime with calendar cycles
_MIN_THINNING_AGE, _MAX_THINNING_RATIO = 64, 3.0  # the ratio is to the root mean square
_LEVEL_GAIN = 0.13  # the steady-state Kalman gain under `_LEVEL_DRIFT`


_COUNTERS = np.dtype([("count", float), ("mean_square", float)])


@stored
class ResidualFilter(NamedTuple):
    """Column 0 is the intercept. Features are measured from their mean in the first 8 cells."""

    coefficients: Floats  # (series, 1 + features), as are `origins` and `square_sums`
    covariance: Floats  # (series, 1 + features, 1 + features), with zero columns to whole vectors
    origins: Floats
    square_sums: Floats
    counters: Records  # (series,)

    @property
    def max_series_count(self) -> int:
        return int(_MAX_ELEMENT_COUNT // np.prod(self.covariance.shape[1:]))

    def pad_series(self, series_count: int) -> ResidualFilter:
        """Return a filter with at least `series_count` series, up to `max_series_count`."""
        count = max(min(series_count, self.max_series_count), len(self.counters))
        return ResidualFilter(*(pad_array(array, count, *array.shape[1:]) for array in self))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        template = create_residual_filter(shapes["numeric_count"])
        shapes.expect_like(template.pad_series(len(self.counters)))


def create_residual_filter(feature_count: int) -> ResidualFilter:
    """Return a filter with no series."""
    size = 1 + feature_count
    coefficients, origins, square_sums = (np.zeros((0, size)) for _ in range(3))
    covariance = np.zeros((0, size, -(-size // VECTOR_WIDTH) * VECTOR_WIDTH))
    return ResidualFilter(coefficients, covariance, origins, square_sums, np.zeros(0, _COUNTERS))


@kernel
def filter_residuals(
    state: ResidualFilter,
    rows: tuple[Floats, Floats, Floats, Floats],
    cells: tuple[Ints, Ints],
    masks: tuple[Bools, Bools, Bools],
    scratch: Floats,
    out: Floats,
) -> None:
    """Write each cell's residual, or NaN, and its prediction to `out` (2, cells).

    `rows` is x (features, rows), y, weight and frequency. `cells` is their row offsets and series.
    `masks` marks the cells to skip, those to predict but not learn from, and those whose updates
    may be thinned. `scratch` is (2, padded width).
    """
    (x, y, weight, frequency), (offsets, cell_series) = rows, cells
    is_skipped, is_frozen, is_thinned = masks
    coefficients, covariance, origins, square_sums, all_counters = state
    z, gain = scratch[0], scratch[1]
    z[0] = 1.0
    size, vector_count = np.uint64(1 + len(x)), np.uint64(len(z) // VECTOR_WIDTH)
    one, slope_drift = np.uint64(1), _TOTAL_SLOPE_DRIFT / max(1 + len(x), 4)
    for t in range(np.uint64(len(cell_series))):  # unsigned indices need no wraparound check
        start, stop = np.uint64(offsets[t]), np.uint64(offsets[t + one])
        out[0, t], series = np.nan, np.uint64(cell_series[t])
        weight_sum, row_count, label = weight[start], frequency[start], y[start]
        for i in range(start + one, stop):
            weight_sum += weight[i]
            row_count += frequency[i]
            label += weight[i] / weight_sum * (y[i] - label)
        if is_skipped[t] or row_count > _MAX_ROW_COUNT or series >= len(all_counters):
            continue
        counters, prediction = all_counters[series], coefficients[series, 0]
        for j in range(one, size):
            first = mean = x[j - one, start]
            for i in range(start + one, stop):
                mean += weight[i] / weight_sum * (x[j - one, i] - first)
            if not counters.count:
                origins[series, j] = mean
            z[j] = mean - origins[series, j]
            prediction += z[j] * coefficients[series, j]
        if np.isnan(prediction) or (is_frozen[t] and not counters.count):
            continue
        if not counters.count:
            coefficients[series, 0] = prediction = label
            covariance[series, 0, 0] = _PRIOR_VARIANCE
        counters.count += 1
        error, age = label - prediction, counters.count - (1 + len(x)) - _BURN_IN_COUNT
        if age > 0:
            out[0, t], out[1, t] = error, prediction
        if (
            is_thinned[t]
            and age > _MIN_THINNING_AGE
            and int(age) % _THINNING_PERIOD
            and error * error < _MAX_THINNING_RATIO**2 * counters.mean_square
        ):
            coefficients[series, 0] += 0.0 if is_frozen[t] else _LEVEL_GAIN * error
            continue
        for j in range(one, size):
            square = z[j] * z[j]
            if square_sums[series, j]:
                square_sums[series, j] += square
            elif square > _MIN_RELATIVE_SQUARE * origins[series, j] ** 2:
                square_sums[series, j], covariance[series, j, j] = square, _PRIOR_VARIANCE / square
        base = series * size * vector_count
        for v in range(vector_count):
            total = broadcast(0.0)
            for j in range(size):
                total = total + load_vector(covariance, base + j * vector_count + v) * z[j]
            store(gain, v, total)
        variance = 0.0
        for j in range(size):
            variance += gain[j] * z[j]
        inverse_variance = 1 / (1 + max(variance, 0.0))
        if _MAX_UNSCALED_VARIANCE * inverse_variance < 1:
            out[0, t] *= np.sqrt(_MAX_UNSCALED_VARIANCE * inverse_variance)
        if is_frozen[t]:
            continue
        square, limit = error * error * inverse_variance, _CLIP_RATIO**2 * counters.mean_square
        if age > _BURN_IN_COUNT and 0 < limit < square:
            error, square = error * np.sqrt(limit / square), limit
        rate = _MEAN_RATE if age * _MEAN_RATE > 1 else 1 / max(age, 1.0)
        counters.mean_square += rate * (square - counters.mean_square)
        for j in range(size):
            step = gain[j] * inverse_variance
            coefficients[series, j] += step * error
            for v in range(vector_count):
                index = base + j * vector_count + v
                store(
                    covariance, index, load_vector(covariance, index) - load_vector(gain, v) * step
                )
            if square_sums[series, j]:
                covariance[series, j, j] += slope_drift * counters.count / square_sums[series, j]
        covariance[series, 0, 0] += _LEVEL_DRIFT
        if counters.count <= _ORIGIN_CELL_COUNT:
            _shift_origins(state, cell_series[t], z, 1 / counters.count)


@kernel_helper
def _shift_origins(state: ResidualFilter, series: int, z: Floats, fraction: float) -> None:
    """Add `fraction` * z to the origins, and transform b and P so that no prediction changes.

    A saved fit would otherwise hold each group's first features and label.
    """
    coefficients, covariance = state.coefficients[series], state.covariance[series]
    for j in range(1, len(coefficients)):
        shift = fraction * z[j]
        state.origins[series, j] += shift
        coefficients[0] += shift * coefficients[j]
        for k in range(len(coefficients)):
            covariance[0, k] += shift * covariance[j, k]
        for k in range(len(coefficients)):
            covariance[k, 0] += shift * covariance[k, j]
