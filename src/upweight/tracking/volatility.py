"""Each asset's variance through time: an online ensemble of half-lives, with shared weights.

The experts are the asset's decayed variance at each half-life, and its slow and undecayed
variances multiplied by the recent ratio of realised to expected variance over all assets.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.jit import kernel, kernel_helper
from upweight.ensemble.mlpol import (
    FORGETTING_FACTOR,
    compute_weights,
    create_regret_state,
    update_regrets,
)

HALF_LIVES = np.array([1.0, 4.0, 16.0, 64.0, 256.0, np.inf])  # in sampling intervals
_HALF_LIFE_COUNT, _SLOW_INDEX, _UNDECAYED_INDEX = 6, 3, 5
_COMMON_COUNT = 4  # the number of half-lives, from the shortest, that track the common ratio
_EXPERT_COUNT = _HALF_LIFE_COUNT + 2 * _COMMON_COUNT
EXPERT_HALF_LIVES = np.concatenate([HALF_LIVES, *[HALF_LIVES[:_COMMON_COUNT]] * 2])
WARM_UP_ROWS = 10  # rows before an asset contributes regrets
_MAX_STANDARD_SCORE = 20.0  # deviations are clipped at this many volatilities
_MAX_VARIANCE_RATIO = 100.0
_MIN_REGRET = 1e-9  # a smaller regret is rounding error, and must not decide the weights


class VolatilityPath(NamedTuple):
    volatility: Floats  # (row + 1, asset): row k is the estimate from the first k rows
    standardised: Floats  # (row, asset): deviation from the past mean over predicted volatility
    expert_weights: Floats  # (expert,), after the last row


class _VolatilityState(NamedTuple):
    squares: Floats  # (asset, half-life): decayed sums of squared deviations
    weights: Floats  # (asset, half-life): decayed row counts
    means: Floats  # (asset,)
    counts: Floats  # (asset,)
    # (3, common half-life): decayed means over assets of the squared deviation over the slow
    # variance, of the same over the undecayed variance, and of 1
    common_ratios: Floats
    variances: Floats  # (asset, expert)
    regrets: Floats  # (expert,), scratch
    regret_state: Floats


def normalize_gaps(ticks: Floats) -> tuple[Floats, float]:
    """Return each gap over the geometric mean of the gaps so far, and the last such mean."""
    gaps = np.diff(ticks)
    steps = np.exp(np.cumsum(np.log(gaps)) / np.arange(1, len(ticks)))
    return np.append(0.0, gaps / steps), float(steps[-1])


def estimate_volatilities(
    values: Floats, decay_factors: Floats, smoothing: Floats
) -> VolatilityPath:
    """Estimate each asset's volatility after each row of `values`, of shape (row, asset).

    `decay_factors[t, h]` multiplies the past weights of half-life h on reaching row t, and
    `smoothing[t]` is the fraction of the experts' previous weights that is kept.
    """
    row_count, asset_count = values.shape
    path = VolatilityPath(
        np.full((row_count + 1, asset_count), np.nan),
        np.full((row_count, asset_count), np.nan),
        np.zeros(_EXPERT_COUNT),
    )
    state = _VolatilityState(
        squares=np.zeros((asset_count, _HALF_LIFE_COUNT)),
        weights=np.zeros((asset_count, _HALF_LIFE_COUNT)),
        means=np.zeros(asset_count),
        counts=np.zeros(asset_count),
        common_ratios=np.zeros((3, _COMMON_COUNT)),
        variances=np.zeros((asset_count, _EXPERT_COUNT)),
        regrets=np.zeros(_EXPERT_COUNT),
        regret_state=create_regret_state(_EXPERT_COUNT),
    )
    _filter_volatilities(np.ascontiguousarray(values), decay_factors, smoothing, state, path)
    return path


@kernel
def _filter_volatilities(
    values: Floats,
    decay_factors: Floats,
    smoothing: Floats,
    state: _VolatilityState,
    path: VolatilityPath,
) -> None:
    """Fill `path` with volatility = sqrt(sum_k weight_k * variance_k).

    Expert k's regret is the Gaussian log-likelihood's derivative towards it, summed over assets:
    (deviation^2 / variance - 1) * (variance_k / variance - 1).
    """
    squares, weights, means, counts, common_ratios, variances, regrets, regret_state = state
    volatility, standardised, expert_weights = path
    for t in range(len(values)):
        active_count, slow_ratio, undecayed_ratio = 0, 0.0, 0.0
        for k in range(_EXPERT_COUNT):
            regrets[k] = 0.0
        for i in range(values.shape[1]):
            for index in range(_HALF_LIFE_COUNT):
                squares[i, index] *= decay_factors[t, index]
                weights[i, index] *= decay_factors[t, index]
            if np.isnan(values[t, i]):
                continue
            previous_count, scale = counts[i], volatility[t, i]
            counts[i] += 1
            deviation = values[t, i] - means[i]
            if previous_count >= 3 and scale > 0:
                limit = (_MAX_STANDARD_SCORE + 1000 / previous_count**2) * max(
                    scale, np.sqrt(variances[i, _UNDECAYED_INDEX])
                )
                deviation = min(max(deviation, -limit), limit)
            means[i] += deviation / (previous_count + 1)
            if previous_count == 0:
                continue
            deviation *= np.sqrt(previous_count / (previous_count + 1))
            square = deviation * deviation
            for index in range(_HALF_LIFE_COUNT):
                squares[i, index] += square
                weights[i, index] += 1.0
            if previous_count >= WARM_UP_ROWS and scale > 0:
                active_count += 1
                precision = 1 / (scale * scale)
                gradient = min(square * precision, _MAX_VARIANCE_RATIO) - 1
                for k in range(_EXPERT_COUNT):
                    regrets[k] += gradient * (
                        min(variances[i, k] * precision, _MAX_VARIANCE_RATIO) - 1
                    )
                slow_ratio += min(square / variances[i, _SLOW_INDEX], _MAX_VARIANCE_RATIO)
                undecayed_ratio += min(square / variances[i, _UNDECAYED_INDEX], _MAX_VARIANCE_RATIO)
                standardised[t, i] = deviation / scale
            elif squares[i, _UNDECAYED_INDEX] > 0:
                standardised[t, i] = deviation / np.sqrt(
                    squares[i, _UNDECAYED_INDEX] / previous_count
                )
        for index in range(_COMMON_COUNT):
            for row, increment in enumerate((slow_ratio, undecayed_ratio, float(active_count))):
                common_ratios[row, index] = common_ratios[row, index] * decay_factors[
                    t, index
                ] + increment / max(active_count, 1)
        if active_count:
            record_regrets(regret_state, regrets)
        smooth_weights(regret_state, expert_weights, smoothing[t], regrets, expert_weights)
        for i in range(values.shape[1]):
            if counts[i] >= 2:
                _predict_variances(squares[i], weights[i], common_ratios, variances[i])
                variance = 0.0
                for k in range(_EXPERT_COUNT):
                    variance += expert_weights[k] * variances[i, k]
                volatility[t + 1, i] = np.sqrt(variance)


@kernel_helper
def smooth_weights(
    regret_state: Floats, previous: Floats, smoothing: float, scratch: Floats, out: Floats
) -> None:
    """Write smoothing * previous + (1 - smoothing) * MLpol's weights to `out`."""
    compute_weights(regret_state, scratch)
    for k in range(len(out)):
        out[k] = smoothing * previous[k] + (1 - smoothing) * scratch[k]


@kernel_helper
def record_regrets(regret_state: Floats, regrets: Floats) -> None:
    for k in range(len(regrets)):
        if abs(regrets[k]) < _MIN_REGRET:
            regrets[k] = 0.0
    update_regrets(regret_state, regrets, FORGETTING_FACTOR)


@kernel_helper
def _predict_variances(
    squares: Floats, weights: Floats, common_ratios: Floats, variances: Floats
) -> None:
    """Write one asset's expert variances, each shrunk to a slower one so that none is zero."""
    undecayed = squares[_UNDECAYED_INDEX] / weights[_UNDECAYED_INDEX]
    for index in range(_SLOW_INDEX, _HALF_LIFE_COUNT):
        variances[index] = (squares[index] + 1e-3 * undecayed) / (weights[index] + 1e-3)
    slow = variances[_SLOW_INDEX]
    for index in range(_SLOW_INDEX):
        variances[index] = (squares[index] + slow) / (weights[index] + 1)
    for index in range(_COMMON_COUNT):
        variances[_HALF_LIFE_COUNT + index] = (
            slow * (common_ratios[0, index] + 1) / (common_ratios[2, index] + 1)
        )
        variances[_HALF_LIFE_COUNT + _COMMON_COUNT + index] = (
            undecayed * (common_ratios[1, index] + 1) / (common_ratios[2, index] + 1)
        )
