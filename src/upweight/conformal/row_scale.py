"""An online model of how the size of a residual depends on its row's group and features.

    E[sqrt(|residual|)] = pooled mean * group factor * exp(slopes @ z)

z holds the prediction, its log magnitude and the features, each standardized and clipped. A row's
scale is the square of the last two factors. Every update uses the state from before its timestamp,
so the order of the rows within a timestamp is irrelevant.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, Record, Records, pad_array
from upweight.base.buffers import allocate_reusable
from upweight.base.jit import inline_helper, kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.conformal.leads import WARM_UP_ROW_COUNT
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    broadcast,
    load_vector,
    select_greater,
    store,
    sum_lanes,
)

_PREDICTION_TERM_COUNT = 2
_MAX_Z_SCORE = 3.0
_MAX_DEVIATION = 1e100  # its square is finite
_MIN_RELATIVE_VARIANCE = 1e-14  # below this, a term varies only by rounding
_MAX_RATIO = 4.0  # bounds one row's influence: a residual counts as at most 16 times its scale
_MAX_LOG_FACTOR = 2.5
_PRIOR_ROWS_PER_TERM = 10.0
_STEP_FACTOR = 2.0
# Forgetting factors: per timestamp, and for a group, per timestamp at which it has rows.
_SLOPE_FORGETTING = 0.5 ** (1 / 1000)
_MEAN_FORGETTING = 0.5 ** (1 / 32)
_GROUP_FORGETTING = 0.5 ** (1 / 20)
_MIN_GROUP_PRIOR_ROWS, _MAX_GROUP_PRIOR_ROWS = 0.2, 200.0
_GROUP_PRIOR_DECAY_ROWS = 8.0

POOLED_STATE = np.dtype(
    [
        ("mean", float),  # of sqrt(|residual|) / exp(slopes @ z)
        ("mean_weight", float),
        ("last_mean", float),  # of the latest timestamp, unclipped
        ("term_weight", float),  # of the terms' moments
        ("active_term_count", float),
        # Sums of d * (the group's mean of earlier d), and of d ** 2, where d = group ratio - 1.
        ("between_sum", float),
        ("total_sum", float),
        ("time_count", float),
        ("new_group_offset", float),  # the latest timestamp's mean group factor, less 1
    ]
)
GROUP_STATE = np.dtype([("ratio_sum", float), ("weight_sum", float), ("time_count", float)])
_MEAN, _VARIANCE, _INVERSE_DEVIATION, _SLOPE = range(4)  # the rows of `RowScaleModel.terms`
_VALUES, _Z_SCORES, _SUM, _SQUARE_SUM, _GRADIENT = range(5)  # the rows of the scratch array


class ScaleInputs(NamedTuple):
    """What a row's scale depends on."""

    prediction: Floats
    group: Ints
    x: Floats  # (features, rows)


@stored
@dataclass
class RowScaleModel:
    """The slopes follow a normalized gradient, and group factors are shrunk by empirical Bayes."""

    has_groups: bool
    pooled: Records = field(default_factory=lambda: np.zeros(1, POOLED_STATE))
    groups: Records = field(default_factory=lambda: np.zeros(0, GROUP_STATE))
    terms: Floats = field(default_factory=lambda: np.zeros((4, 1, VECTOR_WIDTH)))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        terms = np.zeros((4, max(1, self.terms.size // (4 * VECTOR_WIDTH)), VECTOR_WIDTH))
        groups = np.zeros(self.groups.size, GROUP_STATE)
        shapes.expect_like(RowScaleModel(self.has_groups, groups=groups, terms=terms))

    def process_rows(
        self,
        rows: ScaleInputs,
        residuals: Floats,
        frequency: Floats,
        row_offsets: Ints,
        queries: ScaleInputs,
        available_row_count: Ints,
    ) -> tuple[Floats, Floats]:
        """Predict the scale of each row and query, and learn from each timestamp afterwards.

        Parameters
        ----------
        rows, residuals, frequency, row_offsets
            The labelled rows, and the offsets of their timestamps. A residual may be NaN.
        queries, available_row_count
            The other rows, and how many labelled rows each may use.

        Returns
        -------
        The positive scales of `rows` and of `queries`.
        """
        term_count = _PREDICTION_TERM_COUNT + max(len(rows.x), len(queries.x))
        vector_count = max(-(-term_count // VECTOR_WIDTH), self.terms.shape[1])
        terms = pad_array(self.terms, 4, vector_count, VECTOR_WIDTH)
        if len(residuals):
            group_count = int(rows.group.max()) + 1 if self.has_groups else 0
            self.terms = terms
            self.groups = pad_array(self.groups, max(group_count, len(self.groups)))
        row_scales, query_scales = np.empty(len(residuals)), np.empty(len(available_row_count))
        if not len(residuals):
            return row_scales, self._predict_constant_state(terms, queries)
        _predict_scales(
            self.pooled,
            self.groups,
            terms,
            rows,
            residuals,
            frequency,
            row_offsets,
            queries,
            available_row_count,
            row_scales,
            query_scales,
            np.empty(np.diff(row_offsets).max(initial=0)),
            np.zeros((5, vector_count * VECTOR_WIDTH)),
        )
        return row_scales, query_scales

    def _predict_constant_state(self, terms: Floats, queries: ScaleInputs) -> Floats:
        """Return the scales of `queries`, one term at a time, which is faster than row by row."""
        count = len(queries.group)
        buffer = allocate_reusable(_PREDICTION_TERM_COUNT + 1, count + -count % VECTOR_WIDTH)
        buffer[0, :count], buffer[0, count:] = queries.prediction, 1.0
        flat_terms = terms.reshape(len(terms), -1)
        _predict_query_scales(self.pooled, self.groups, flat_terms, queries, buffer)
        return buffer[-1, :count]


@kernel
def _predict_query_scales(
    pooled_state: Records, groups: Records, terms: Floats, queries: ScaleInputs, buffer: Floats
) -> None:
    """Write each query's scale to `buffer[2]`. `terms` is (4, terms).

    `buffer` is (3, whole vectors), and its first row holds the predictions.
    """
    count, vector_count, out = len(queries.group), buffer.shape[1] // VECTOR_WIDTH, buffer[2]
    for v in range(vector_count):
        store(buffer[1], v, np.log(np.abs(load_vector(buffer[0], v))))
        store(out, v, 0.0)
    for j in range(_PREDICTION_TERM_COUNT + len(queries.x)):
        is_feature = j >= _PREDICTION_TERM_COUNT
        values = queries.x[j - _PREDICTION_TERM_COUNT] if is_feature else buffer[j]
        mean, inverse, slope = terms[_MEAN, j], terms[_INVERSE_DEVIATION, j], terms[_SLOPE, j]
        for i in range(np.uintp(0), np.uintp(count)):
            z_score = (values[i] - mean) * inverse if abs(values[i]) < np.inf else 0.0
            out[i] += slope * min(max(z_score, -_MAX_Z_SCORE), _MAX_Z_SCORE)
    for v in range(vector_count):
        total = np.minimum(np.maximum(load_vector(out, v), -_MAX_LOG_FACTOR), _MAX_LOG_FACTOR)
        store(out, v, np.exp(total))
    pooled = pooled_state[0]
    prior_rows = _get_group_prior_rows(pooled)
    for i in range(count):
        out[i] = (out[i] * _get_group_factor(pooled, groups, queries.group[i], prior_rows)) ** 2


@kernel
def _predict_scales(
    pooled_state: Records,
    groups: Records,
    terms: Floats,
    rows: ScaleInputs,
    residuals: Floats,
    frequency: Floats,
    row_offsets: Ints,
    queries: ScaleInputs,
    available_row_count: Ints,
    row_scales: Floats,
    query_scales: Floats,
    ratios: Floats,
    scratch: Floats,
) -> None:
    """Write `row_scales` and `query_scales`, and update the first three arguments.

    `terms` is (4, vectors, lanes), and `scratch` (5, vectors * lanes). `ratios` has room for one
    timestamp's values of sqrt(|residual|) / (pooled mean * exp(slopes @ z)).
    """
    pooled, query = pooled_state[0], 0
    for t in range(len(row_offsets)):
        is_end, prior_rows = t == len(row_offsets) - 1, _get_group_prior_rows(pooled)
        while query < len(query_scales) and (
            is_end or available_row_count[query] < row_offsets[t + 1]
        ):
            factor = _compute_feature_factor(terms, queries, query, scratch)
            factor *= _get_group_factor(pooled, groups, queries.group[query], prior_rows)
            query_scales[query] = factor * factor
            query += 1
        if is_end:
            break

        start, stop = row_offsets[t], row_offsets[t + 1]
        # A single outlying timestamp is clipped. A second consecutive one is not.
        limit = _MAX_RATIO * max(pooled.mean, pooled.last_mean)
        row_count = root_sum = clipped_sum = between_sum = total_sum = factor_sum = 0.0
        z_square_sum = broadcast(0.0)
        for row in range(start, stop):
            group, weight = rows.group[row], frequency[row]
            feature_factor = _compute_feature_factor(terms, rows, row, scratch)
            group_factor = _get_group_factor(pooled, groups, group, prior_rows)
            row_scales[row] = (feature_factor * group_factor) ** 2
            root, ratios[row - start] = np.sqrt(abs(residuals[row])) / feature_factor, np.nan
            if not (np.isfinite(root) and weight > 0):
                continue
            clipped = min(root, limit * max(group_factor, 1.0)) if limit > 0 else root
            row_count, root_sum = row_count + weight, root_sum + weight * root
            clipped_sum, error = clipped_sum + weight * clipped, 0.0
            factor_sum += weight * group_factor
            if pooled.mean > 0:
                ratio = min(root / pooled.mean, _MAX_RATIO * max(group_factor, 1.0))
                ratios[row - start], error = ratio, min(ratio / group_factor, _MAX_RATIO) - 1
                if 0 <= group < len(groups) and groups[group].weight_sum > 0:
                    group_mean = groups[group].ratio_sum / groups[group].weight_sum
                    between_sum += weight * (ratio - 1) * (group_mean - 1)
                    total_sum += weight * (ratio - 1) ** 2
            for k in range(terms.shape[1]):
                deviation = load_vector(scratch[_VALUES], k)
                z_score = load_vector(scratch[_Z_SCORES], k)
                z_square_sum = z_square_sum + weight * z_score * z_score
                _add_vector(scratch[_SUM], k, weight * deviation)
                _add_vector(scratch[_SQUARE_SUM], k, weight * deviation * deviation)
                _add_vector(scratch[_GRADIENT], k, weight * error * z_score)
        if row_count == 0:
            continue
        pooled.time_count += 1
        pooled.new_group_offset = factor_sum / row_count - 1
        for row in range(start, stop if len(groups) else start):
            if not np.isnan(ratios[row - start]):
                state = groups[rows.group[row]]
                _update_group(state, pooled.time_count, ratios[row - start], frequency[row])
        pooled.between_sum = _SLOPE_FORGETTING * pooled.between_sum + between_sum
        pooled.total_sum = _SLOPE_FORGETTING * pooled.total_sum + total_sum
        pooled.mean_weight = _MEAN_FORGETTING * pooled.mean_weight + row_count
        pooled.mean += (clipped_sum - row_count * pooled.mean) / pooled.mean_weight
        pooled.last_mean = root_sum / row_count
        _update_terms(pooled, terms, row_count, sum_lanes(z_square_sum), scratch)


@inline_helper
def _add_vector(array: Floats, index: int, value: Floats) -> None:
    store(array, index, load_vector(array, index) + value)


@inline_helper
def _compute_feature_factor(terms: Floats, rows: ScaleInputs, row: int, scratch: Floats) -> float:
    """Return exp(slopes @ z). Leave z, and the terms' deviations from their means, in `scratch`."""
    values, prediction, means = scratch[_VALUES], rows.prediction[row], terms[_MEAN]
    has_prediction = np.isfinite(prediction)
    values[0] = prediction if has_prediction else means[0, 0]
    values[1] = np.log(abs(prediction)) if has_prediction and prediction else means[0, 1]
    for j in range(len(values) - _PREDICTION_TERM_COUNT):
        values[_PREDICTION_TERM_COUNT + j] = rows.x[j, row] if j < len(rows.x) else 0.0
    total = broadcast(0.0)
    for k in range(terms.shape[1]):
        deviation = load_vector(values, k) - load_vector(means, k)
        deviation = np.minimum(np.maximum(deviation, -_MAX_DEVIATION), _MAX_DEVIATION)
        z_score = deviation * load_vector(terms[_INVERSE_DEVIATION], k)
        z_score = np.minimum(np.maximum(z_score, -_MAX_Z_SCORE), _MAX_Z_SCORE)
        store(values, k, deviation)
        store(scratch[_Z_SCORES], k, z_score)
        total = total + z_score * load_vector(terms[_SLOPE], k)
    return float(np.exp(min(max(sum_lanes(total), -_MAX_LOG_FACTOR), _MAX_LOG_FACTOR)))


@inline_helper
def _update_terms(
    pooled: Record, terms: Floats, row_count: float, z_square_sum: float, scratch: Floats
) -> None:
    """Apply one timestamp's sums to the slopes and moments, and clear them.

    The step is at most 1 / sum(z ** 2), which bounds the Hessian, so it cannot overshoot.
    """
    pooled.term_weight = _SLOPE_FORGETTING * pooled.term_weight + row_count
    prior_rows = _PRIOR_ROWS_PER_TERM * pooled.active_term_count
    step = 1 / ((pooled.term_weight + prior_rows) / _STEP_FACTOR + z_square_sum)
    inverse_weight, active_count = 1 / pooled.term_weight, broadcast(0.0)
    is_warm = 1.0 if pooled.term_weight >= WARM_UP_ROW_COUNT else 0.0
    for k in range(terms.shape[1]):
        _add_vector(terms[_SLOPE], k, step * load_vector(scratch[_GRADIENT], k))
        shift = inverse_weight * load_vector(scratch[_SUM], k)
        mean = load_vector(terms[_MEAN], k) + shift
        variance = (1 - row_count * inverse_weight) * load_vector(terms[_VARIANCE], k)
        variance = variance + inverse_weight * load_vector(scratch[_SQUARE_SUM], k) - shift * shift
        min_variance = _MIN_RELATIVE_VARIANCE * mean * mean + 1e-200
        precision = select_greater(variance, min_variance, is_warm / variance, 0.0)
        store(terms[_MEAN], k, mean)
        store(terms[_VARIANCE], k, variance)
        store(terms[_INVERSE_DEVIATION], k, precision)
        for lane in range(VECTOR_WIDTH):
            terms[_INVERSE_DEVIATION, k, lane] = np.sqrt(terms[_INVERSE_DEVIATION, k, lane])
        active_count = active_count + select_greater(variance, min_variance, 1.0, 0.0)
        for index in _SUM, _SQUARE_SUM, _GRADIENT:
            store(scratch[index], k, 0.0)
    pooled.active_term_count = sum_lanes(active_count)


@inline_helper
def _get_group_prior_rows(pooled: Record) -> float:
    """Return the within-group variance of the ratios over their between-group variance."""
    if pooled.between_sum <= 0:
        return _MAX_GROUP_PRIOR_ROWS
    prior_rows = pooled.total_sum / pooled.between_sum - 1
    return float(min(max(prior_rows, _MIN_GROUP_PRIOR_ROWS), _MAX_GROUP_PRIOR_ROWS))


@inline_helper
def _get_group_factor(pooled: Record, groups: Records, group: int, prior_rows: float) -> float:
    """Shrink the group's mean ratio to 1. The prior decays, as group scales are heavy-tailed."""
    if not (0 <= group < len(groups) and groups[group].weight_sum > 0):
        return float(1 + pooled.new_group_offset)
    state = groups[group]
    prior_weight = prior_rows / (1 + state.weight_sum / _GROUP_PRIOR_DECAY_ROWS)
    return float((state.ratio_sum + prior_weight) / (state.weight_sum + prior_weight))


@inline_helper
def _update_group(state: Record, time_count: float, ratio: float, weight: float) -> None:
    forgetting_factor = 1.0 if state.time_count == time_count else _GROUP_FORGETTING
    state.ratio_sum = forgetting_factor * state.ratio_sum + weight * ratio
    state.weight_sum = forgetting_factor * state.weight_sum + weight
    state.time_count = time_count
