"""Predict with a least-squares model per group, by combining each group's experts only once."""

import numpy as np

from upweight.base.arrays import Floats, Ints, factorize_indices
from upweight.base.jit import kernel
from upweight.experts.linear.half_life_grid import LinearExperts
from upweight.numerics.simd import broadcast, load_vector, sum_lanes
from upweight.online.base import QueryBatch
from upweight.online.snapshots import LIVE

_MIN_QUERY_COUNT = 10_000  # fewer do not repay another compilation


def predict_groups(
    experts: LinearExperts, expert_weights: Floats, combination_index: Ints, queries: QueryBatch
) -> Floats | None:
    """Return each query's prediction by its own combination of `experts`, and by the last one.

    The parameters are those of `predict_combinations`. Return None if this would save no time, or
    if a combination of the experts is not a linear model with known coefficients.
    """
    is_linear = experts.family.is_quadratic and experts.is_adaptive and not experts.has_projection
    if not (is_linear and experts.model_count and len(queries) >= _MIN_QUERY_COUNT):
        return None
    models, model_index = factorize_indices(experts.get_model_indices(queries.group))
    combinations, combination_index = factorize_indices(combination_index)
    if len(models) * len(combinations) > len(queries):
        return None
    blocks, weights = experts.half_life_blocks, expert_weights[np.append(combinations, -1)]
    combined = np.zeros((len(models), len(weights), 1 + queries.x.shape[1]))
    for block, part in zip(blocks, np.hsplit(weights, len(blocks)), strict=True):
        _add_combinations(block.coefficients[LIVE], models, part.copy(), combined)
    combined[(models < 0) | (blocks[0].counters["row_count"][models] == 0)] = np.nan
    points, out = blocks[0].reference_points[LIVE, models], np.empty((2, len(queries)))
    _evaluate_combinations(combined, points, model_index, combination_index, queries.x.T, out)
    return out


@kernel
def _add_combinations(coefficients: Floats, models: Ints, weights: Floats, out: Floats) -> None:
    """Add weighted sums of the experts' `coefficients` (models, vectors, terms, lanes) to `out`.

    `weights` is (combinations, experts), and `out` is (len(models), combinations, terms).
    """
    _, vector_count, term_count, _ = coefficients.shape
    for i in range(len(models)):
        values = coefficients[models[i]]
        for k in range(len(weights)):
            for j in range(term_count):
                total = broadcast(0.0)
                for v in range(vector_count):
                    slopes = load_vector(values, v * term_count + j)
                    total = total + load_vector(weights[k], v) * slopes
                out[i, k, j] += sum_lanes(total)


@kernel
def _evaluate_combinations(
    combined: Floats,
    points: Floats,
    model_index: Ints,
    combination_index: Ints,
    x: Floats,
    out: Floats,
) -> None:
    """Write intercept + (x - point) @ slopes to `out` (2, queries). `x` is (features, queries)."""
    for i in range(len(model_index)):
        model = model_index[i]
        own, last = combined[model, combination_index[i]], combined[model, -1]
        own_sum, last_sum = own[0], last[0]
        for j in range(len(x)):
            centered = x[j, i] - points[model, j]
            own_sum += own[j + 1] * centered
            last_sum += last[j + 1] * centered
        out[0, i], out[1, i] = own_sum, last_sum
