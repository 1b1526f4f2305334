"""A filter's current effects and their posterior variances, on the scale of the link."""

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.experts.random_effects.filter import MAX_SLOPE_LEVEL_COUNT, RandomEffectsFilter
from upweight.experts.random_effects.kernel import BASE_COLUMN, COMMON_TERM

_FIRST_FEATURE = BASE_COLUMN + 1


def estimate_level_effects(
    effects: RandomEffectsFilter, factor_index: int, level_count: int
) -> tuple[Floats, Floats]:
    """Return each level's effect with its drift, and the variance of its static part."""
    parameters = effects.build_parameters()
    terms = pad_array(effects.factors[factor_index].first_terms, level_count)
    penalty, weights = effects.penalties[factor_index], effects.lane_coefficients[factor_index]
    limits = effects.terms["max_penalty"][terms]
    penalty = np.where(limits > 0, np.minimum(limits, penalty), penalty)
    gain = 1 / (effects.terms["precision"][terms] + penalty)
    static = gain * (effects.sums[terms] @ np.append(-effects.coefficients, 1.0))
    correction = weights[-2] * static + weights[-1] * parameters.prior_scales[factor_index]
    drift = _compute_drift(effects, terms, factor_index)
    return static + penalty * gain * correction + drift, effects.dispersion * gain


def estimate_pooled_effects(
    effects: RandomEffectsFilter, base_coefficients: Floats
) -> tuple[Floats, Floats]:
    """Return the coefficients that all levels share, and their covariance.

    They and `base_coefficients` are those of (1, design columns). A slope includes the average of
    the levels' own slopes.
    """
    center, regressor_count = effects.center, len(effects.center)
    feature_count = regressor_count - _FIRST_FEATURE
    loadings = np.zeros((len(base_coefficients), regressor_count))  # on the filter's coefficients
    loadings[:, BASE_COLUMN] = base_coefficients
    loadings[1 : 1 + feature_count, _FIRST_FEATURE:] = np.eye(feature_count)
    loadings[0] += np.eye(regressor_count)[0] - center
    values = loadings @ effects.coefficients
    values[0] += center[BASE_COLUMN] + _compute_drift(effects, np.array([COMMON_TERM]), -1)[0]
    block = len(effects.factors)
    for factor in effects.factors:
        for k in range(factor.slope_count):
            terms = factor.first_terms[:MAX_SLOPE_LEVEL_COUNT] + 1 + k
            if (weights := effects.lanes[terms, 1, -1]).any():
                slope = np.average(_compute_drift(effects, terms, block), weights=weights)
                values[1 + k] += slope
            block += 1
    matrix, scale = effects.build_normal_matrix()
    inverse = (np.linalg.inv(matrix) * scale * scale[:, None])[:regressor_count, :regressor_count]
    return values, effects.dispersion * loadings @ inverse @ loadings.T


def _compute_drift(effects: RandomEffectsFilter, terms: Ints, block: int) -> Floats:
    """Return each term's decayed lanes times their coefficients, as the kernel computes them."""
    parameters = effects.build_parameters()
    ages = effects.last_step - effects.terms["last_step"][terms]
    factors = np.exp2(-ages[:, None] * parameters.decay_rates[block])
    residual_sums, weight_sums = factors * effects.lanes[terms].swapaxes(0, 1)
    lanes = residual_sums / (weight_sums + parameters.lane_penalties[block])
    return np.asarray(lanes @ effects.lane_coefficients[block])
