"""The terms of the features' effects, and the seasonal filter of them and of the target.

The terms are, for each flexible column with standard score z: three hinges of z, at -1, 0 and 1,
and z times the first two harmonics of the cycle. A 0-or-1 column has no hinges, and is its own z.
The features themselves follow.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, Record, Records
from upweight.base.jit import inline_helper, kernel
from upweight.forecast.effect_regression import FLEXIBLE_TERM_COUNT, HARMONIC_COUNT, HINGE_COUNT

_LEVEL_RATE, _INDEX_RATE = 0.3, 0.05
_MEAN_CYCLES, _GAIN_CYCLES = 50, 200
_OUTLIER_THRESHOLD = 8.0  # in mean absolute residuals
_MAX_SCORE = 4.0

STATISTICS_DTYPE = np.dtype(
    [
        ("count", "f8"),
        ("noise", "f8"),  # the mean absolute residual
        ("cross_sum", "f8"),  # of the target's innovation times the predicted one
        ("square_sum", "f8"),  # of the predicted innovation
        ("gain", "f8"),  # the series' factor on the shared slopes
        ("outlier_count", "f8"),  # consecutive
        ("innovation_count", "f8"),  # rows whose position had an earlier row
    ]
)


class TermBasis(NamedTuple):
    """What the terms are computed from."""

    flexible_columns: Ints
    harmonics: Floats  # (period, harmonic)
    means: Floats
    deviations: Floats
    is_numeric: Bools


class FilterState(NamedTuple):
    """The seasonal filter's state."""

    statistics: Records
    levels: Floats
    seasonal_indices: Floats
    position_counts: Floats
    gain_prior: Floats


@cache
def compute_harmonics(period: int) -> Floats:
    angles = 2 * np.pi / period * np.outer(np.arange(period), [1, 1, 2, 2])
    harmonics = np.cos(angles - [0, np.pi / 2, 0, np.pi / 2]).round(12)
    harmonics[:, period - 1 :] = 0  # a shorter cycle has fewer distinct harmonics
    return np.asarray(harmonics)


@inline_helper
def _write_terms(basis: TermBasis, i: int, position: int, x: Floats, terms: Floats) -> None:
    """Write the terms of series `i`'s (feature,) values to `terms[1:]`."""
    first_feature = len(terms) - len(x)
    for k, column in enumerate(basis.flexible_columns):
        deviation, offset = 1.25 * basis.deviations[i, k], 1 + k * FLEXIBLE_TERM_COUNT
        score = (x[column] - basis.means[i, first_feature + column]) / deviation
        score = min(max(score, -_MAX_SCORE), _MAX_SCORE) if deviation > 0 else 0.0
        terms[offset], terms[offset + 1] = max(-score - 1, 0.0), abs(score)
        terms[offset + 2] = max(score - 1, 0.0)
        if not basis.is_numeric[i, k]:
            score = min(max(x[column], 0.0), 1.0)
            terms[offset] = terms[offset + 1] = terms[offset + 2] = 0.0
        for j in range(HARMONIC_COUNT):
            terms[offset + HINGE_COUNT + j] = score * basis.harmonics[position, j]
    for j in range(len(x)):
        terms[first_feature + j] = x[j]


@kernel
def add_shared_effects(
    basis: TermBasis,
    slopes: Floats,
    series: Ints,
    origin: int,
    x: Floats,
    terms: Floats,
    out: Floats,
) -> None:
    """Add slopes . (terms - means) to the (lead, series) `out`."""
    for lead in range(len(out)):
        position = (origin + lead + 1) % len(basis.harmonics)
        for column, i in enumerate(series):
            _write_terms(basis, i, position, x[lead, column], terms)
            for j in range(1, len(terms)):
                out[lead, column] += slopes[j - 1] * (terms[j] - basis.means[i, j])


@kernel
def filter_rows(
    basis: TermBasis,
    filters: FilterState,
    slopes: Floats,
    series: Ints,
    steps: Ints,
    values: Floats,
    x: Floats,
    terms: Floats,
    innovations: Floats,
    weights: Floats,
    effects: Floats,
) -> None:
    """Write (row, target + term) innovations, their (row,) weights, and (row,) effects.

    innovation = value - level - seasonal index, and the target's is divided by the prior gain.
    A constant series has gain 0. An outlier is a sample with a low weight, and changes no state
    unless it persists.
    """
    period, first_feature = len(basis.harmonics), len(terms) - x.shape[1]
    for row in range(len(series)):
        if np.isnan(values[row]):
            continue
        i, position, out = series[row], steps[row] % period, innovations[row]
        state, means = filters.statistics[i], basis.means[i]
        levels, indices = filters.levels[i], filters.seasonal_indices[i, position]
        count, terms[0] = state.count + 1, values[row]
        _write_terms(basis, i, position, x[row], terms)
        for j in range(len(terms)):
            out[j] = terms[j] - levels[1 + j] - indices[1 + j]
            if abs(out[j]) < 1e-12 * (abs(terms[j]) + abs(indices[1 + j])):  # rounding error
                out[j] = 0.0
        for k, column in enumerate(basis.flexible_columns):
            if out[first_feature + column] == 0 and filters.position_counts[i, position]:
                for j in range(FLEXIBLE_TERM_COUNT):  # only the standardization has changed
                    out[1 + k * FLEXIBLE_TERM_COUNT + j] = 0.0
        shared_effect = predicted = 0.0
        for j in range(1, len(terms)):
            shared_effect += slopes[j - 1] * (terms[j] - means[j])
            predicted += slopes[j - 1] * out[j]
        effects[row] = state.gain * shared_effect
        actual, is_sample = out[0], filters.position_counts[i, position] > 0
        is_sample &= state.innovation_count > 0
        error = abs(actual - state.gain * predicted)
        is_outlier = count > 2 * period + 8 and 0 < _OUTLIER_THRESHOLD * state.noise < error
        is_outlier &= is_sample
        state.outlier_count = state.outlier_count + 1 if is_outlier else 0.0
        if not is_outlier or state.outlier_count > max(period, 3):
            state.count = count
            _update_filter(filters, i, position, effects[row] - levels[0] - indices[0], out)
            mean_rate = max(1 / (_MEAN_CYCLES * max(period, 4)), 1 / count)
            for j in range(len(terms)):
                means[j] += mean_rate * (terms[j] - means[j])
            for k, column in enumerate(basis.flexible_columns):
                deviation = abs(x[row, column] - means[first_feature + column])
                basis.deviations[i, k] += mean_rate * (deviation - basis.deviations[i, k])
                basis.is_numeric[i, k] |= x[row, column] != 0 and x[row, column] != 1
            if is_sample:
                state.noise += max(0.05, 1 / (state.innovation_count - 1)) * (error - state.noise)
        prior_gain = filters.gain_prior[0] + filters.gain_prior[1] * abs(means[0])
        if state.noise == 0:
            is_constant = state.gain == 0 and values[row] == means[0]
            state.gain = 0.0 if is_constant or state.innovation_count > 1 else prior_gain
        elif is_sample:
            # Huber weights, and a limit on the leverage of one row.
            weight = min(
                2 * state.noise / max(error, 2 * state.noise),
                (15 * state.noise) ** 2 / (predicted**2 + 1e-300),
            )
            decay = 1 - 1 / (_GAIN_CYCLES * max(period, 4))
            state.cross_sum = decay * state.cross_sum + weight * predicted * actual
            state.square_sum = decay * state.square_sum + weight * predicted**2
            state.gain = _compute_gain(state, prior_gain)
            if state.innovation_count > 2:
                noise = max(state.noise, 1e-6 * abs(actual), 1e-6 * abs(predicted))
                # A residual that is large because of the features has high leverage.
                scale = error / 2 * max(1.0, error / (4 * abs(actual) + _OUTLIER_THRESHOLD * noise))
                weights[row] = prior_gain**2 / (noise * max(noise, scale))
                out[0] /= prior_gain


@inline_helper
def _update_filter(
    filters: FilterState, i: int, position: int, effect_innovation: float, innovations: Floats
) -> None:
    """Update series `i`'s levels and seasonal indices, from (target + term,) `innovations`.

    A position's first row sets its index alone. The first innovation after that is the change over
    one cycle, so it sets the level and detrends the indices.
    """
    state, counts, indices = (
        filters.statistics[i],
        filters.position_counts[i],
        filters.seasonal_indices[i],
    )
    period, level_rate, index_rate = len(counts), 0.0, 1.0
    counts[position] += 1
    if counts[position] > 1:
        state.innovation_count += 1
        level_rate = max(_LEVEL_RATE, 1 / state.innovation_count)
        index_rate = max(_INDEX_RATE, 1 / counts[position]) * (1 - level_rate) * (period > 1)
    _add_scaled(filters.levels[i], level_rate, effect_innovation, innovations)
    _add_scaled(indices[position], index_rate, effect_innovation, innovations)
    for distance in range(1, period if level_rate == 1 else 0):
        later_indices = indices[(position + distance) % period]
        _add_scaled(later_indices, -distance / period, effect_innovation, innovations)


@inline_helper
def _add_scaled(out: Floats, factor: float, first: float, others: Floats) -> None:
    """Add factor * [first, *others] to `out`."""
    out[0] += factor * first
    for j in range(len(others)):
        out[1 + j] += factor * others[j]


@kernel
def centre_gains(statistics: Records, means: Floats, gain_prior: Floats) -> None:
    """Remove the gains' shared factor over their priors, which new slopes include."""
    cross_total = square_total = 0.0
    for i in range(len(means)):
        state, prior = statistics[i], gain_prior[0] + gain_prior[1] * abs(means[i, 0])
        if state.noise > 0:
            cross_total += state.cross_sum * prior / state.noise**2
            square_total += state.square_sum * (prior / state.noise) ** 2
    for i in range(len(means) if square_total > 0 else 0):
        state, prior = statistics[i], gain_prior[0] + gain_prior[1] * abs(means[i, 0])
        if state.noise > 0:
            state.cross_sum -= (cross_total / square_total - 1) * prior * state.square_sum
            state.gain = _compute_gain(state, prior)


@inline_helper
def _compute_gain(state: Record, prior_gain: float) -> float:
    """Return (cross_sum + p g) / (square_sum + p) for the prior g: p = (4 noise / max(g, 1))^2."""
    weight = (4 * state.noise / max(prior_gain, 1.0)) ** 2
    return float((state.cross_sum + weight * prior_gain) / (state.square_sum + weight))


@kernel
def weight_rows(
    step_mean: Floats, steps: Ints, weights: Floats, innovations: Floats, deviations: Floats
) -> int:
    """Multiply the (row, target + term) `innovations` by the root of their weights.

    For each row after its step's first, write Welford's sqrt(w W / (w + W)) * (innovation - mean)
    to `deviations`, where W is the weight of the step's earlier rows. Return how many there are.
    """
    count, means = 0, step_mean[2:]
    for row in range(len(steps)):
        weight, values = weights[row], innovations[row]
        if weight > 0:
            earlier_weight = step_mean[1] if step_mean[0] == steps[row] else 0.0
            step_mean[0], step_mean[1] = steps[row], earlier_weight + weight
            rate = weight / step_mean[1]
            factor = np.sqrt(rate * earlier_weight)
            for j in range(len(values)):
                deviations[count, j] = factor * (values[j] - means[j])
                means[j] = (1 - rate) * means[j] + rate * values[j]
            count += earlier_weight > 0
        root_weight = np.sqrt(weight)
        for j in range(len(values)):
            values[j] = values[j] * root_weight if weight > 0 else 0.0
    return count
