"""One series' smoothing recursions: levels, drifts, scales and seasonal indices.

A series has one `STATE_DTYPE` record, and ring buffers of the other records, indexed by
`step % length`. Values are stored relative to `state.offset`. An exponential mean with rate r is
updated at max(r, 1 / count), so it starts as an arithmetic mean.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Ints, Record, Records
from upweight.base.jit import inline_helper, kernel_helper
from upweight.forecast.experts import smoother_ensemble
from upweight.forecast.experts.smoother_ensemble import ENSEMBLE_FIELDS, Drifts
from upweight.forecast.state_access import find_ring_index

FAST, MEDIUM, SLOW = range(3)  # positions in `indices`, `drifts` and `levels`
LONG_FAST, LONG_SLOW = range(2)
_INDEX_RATES = (0.6, 0.3, 0.08)  # per cycle
_LONG_INDEX_RATES = (0.3, 0.08)
_DRIFT_RATES = (0.3, 0.1, 0.03)
_LEVEL_LANES = (2, 5, 7)  # the ensemble's lanes whose levels are features
_LONG_LEVEL_RATE = 0.03
_MIN_OUTLIER_RATIO, _MAX_OUTLIER_RATIO = 5.0, 15.0  # in scales
_TAIL_FORGETTING_FACTOR = 0.998

STATE_DTYPE = np.dtype(
    [
        ("age", "f8"),  # steps from the first observation through `last_step`
        ("first_step", "f8"),
        ("last_step", "f8"),
        ("offset", "f8"),  # the first value, plus any level shifts
        ("max_magnitude", "f8"),  # 0 while the series is constant
        ("scale", "f8"),  # the mean absolute seasonal difference, at rate 0.1
        ("mean_scale", "f8"),  # the same, undecayed
        ("scale_count", "f8"),
        ("index_residual_scale", "f8"),
        ("cycle_sum", "f8"),  # of the latest `period` values
        ("mean", "f8"),  # of the seasonally adjusted values, undecayed
        ("long_level", "f8"),
        ("long_index_sum", "f8"),
        ("slow_scale", "f8"),  # `scale` at rate 0.01
        ("outlier_residual", "f8"),  # the last residual if it was an outlier, otherwise 0
        ("drift_noise", "f8"),
        ("drift_confidence", "f8"),  # in [0, 1]
        ("drift_weight", "f8"),
        ("drifts", "f8", (3,)),
        *ENSEMBLE_FIELDS,
        ("tail_ratio", "f8"),  # a decayed maximum of |residual| / scale
    ]
)
# What a forecast from one of the latest steps starts from.
ORIGIN_DTYPE = np.dtype(
    [
        ("scale", "f8"),
        ("staleness", "f8"),
        ("adjusted", "f8"),  # the seasonally adjusted value
        ("lag_1", "f8"),
        ("lag_2", "f8"),
        ("ensemble_level", "f8"),
        ("ensemble_seasonal_weight", "f8"),
        ("ensemble_drift", "f8"),
        ("error_scale", "f8"),
        ("drift_confidence", "f8"),
        ("offset", "f8"),
        ("levels", "f8", (3,)),
        ("mean", "f8"),
        ("drifts", "f8", (3,)),
    ]
)
SEASONAL_DTYPE = np.dtype([("indices", "f8", (3,)), ("value", "f8")])
LONG_SEASONAL_DTYPE = np.dtype([("indices", "f8", (2,)), ("index_sum", "f8"), ("value", "f8")])
# Sums over the panel's established series at one step, relative to each series' level.
PROFILE_DTYPE = np.dtype(
    [("step", "f8"), ("series_count", "f8"), ("index_sum", "f8"), ("scale_sum", "f8")]
)


class SeasonalCalendar(NamedTuple):
    """The periods, and for each, the (2, step) map from a step to the same one a cycle earlier."""

    period: int
    long_period: int
    previous_steps: Ints


@kernel_helper
def initialize_series(
    state: Record,
    seasonal: Records,
    profile: Records,
    period: int,
    step: int,
    value: float,
    is_log: bool,
) -> None:
    """Start a series, with the panel's seasonal indices and scale if it has a full cycle."""
    state.first_step, state.last_step, state.offset = step, step - 1, value
    for earlier in range(step - period, step):
        if earlier < 0 or profile[earlier % len(profile)].step != earlier:
            return
    level = 1.0
    if not is_log:
        entry = profile[(step - period) % len(profile)]
        level = max(value, 0.0) / max(1 + entry.index_sum / entry.series_count, 0.1)
    for earlier in range(step - period, step):
        entry, indices = profile[earlier % len(profile)], seasonal[earlier % len(seasonal)].indices
        for k in range(3):
            indices[k] = level * entry.index_sum / entry.series_count
    entry = profile[(step - 1) % len(profile)]
    state.scale = state.slow_scale = state.mean_scale = level * entry.scale_sum / entry.series_count
    state.scale_count = 2.0 if state.scale > 0 else 0.0
    if period > 1:  # the panel's indices are already shrunk
        smoother_ensemble.set_seasonal_prior(state)


@inline_helper
def update_profile(
    state: Record,
    origin: Record,
    index: float,
    profile: Records,
    period: int,
    step: int,
    is_log: bool,
) -> None:
    """Add an established series' latest seasonal index and scale to the panel's profile."""
    level = state.offset + origin.levels[FAST]
    entry = profile[find_ring_index(step, len(profile))]
    is_established = state.age > max(period, 3) and origin.scale > 0
    if not is_established or entry.step > step or not (is_log or level > 0):
        return
    if entry.step < step:
        entry.step, entry.series_count, entry.index_sum, entry.scale_sum = step, 0.0, 0.0, 0.0
    factor = 1.0 if is_log else 1 / max(level, origin.scale, abs(index) * (1 / 3))
    entry.series_count += 1
    entry.index_sum += origin.ensemble_seasonal_weight * index * factor
    entry.scale_sum += origin.scale * factor


@inline_helper
def update_series(
    state: Record,
    origins: Records,
    seasonal: Records,
    long_seasonal: Records,
    calendar: SeasonalCalendar,
    step: int,
    observation: float,
) -> None:
    """Advance a series to its next `step`. NaN is imputed, and updates no level or scale."""
    period = calendar.period
    state.last_step, state.age = step, state.age + 1
    age, is_missing = state.age, np.isnan(observation)
    # Earlier steps get negative indices, which avoids a modulo for each.
    newest, position = find_ring_index(step, len(origins)), find_ring_index(step, len(seasonal))
    previous, origin = origins[newest - 1], origins[newest]
    previous_step = calendar.previous_steps[0, step]
    last_cycle, entry = seasonal[position - step + previous_step], seasonal[position]
    for k in range(3):
        entry.indices[k] = last_cycle.indices[k]
    index = last_cycle.indices[MEDIUM]
    value = observation - state.offset
    expected = previous.ensemble_level + previous.ensemble_seasonal_weight * index
    if is_missing:
        value = expected
    elif age > 2 * period + 8:
        value = _clip_outlier(state, value, expected)
    entry.value = value
    state.cycle_sum += value - seasonal[position - period].value

    if not is_missing:
        state.max_magnitude = max(state.max_magnitude, abs(value))
        if age > 1:
            has_cycle = previous_step >= state.first_step
            change = value - (last_cycle.value if has_cycle else index + previous.adjusted)
            _update_scales(state, abs(change))
            scale = _get_scale(state)
            if scale > 0:
                weight = 0.3 if period > 1 and age <= 2 * period else 1.0  # the index is noisy
                drifts = _get_ensemble_drifts(state)
                smoother_ensemble.update_errors(state, drifts, value, index, weight / scale)
            if has_cycle:
                _update_drifts(state, change * (1 / period), max(age - period, 1))
        if age > period > 1:
            _update_indices(state, entry, period)
    if age == period > 1:
        _initialize_indices(state, seasonal, step, period)

    if is_missing:
        origins[newest] = previous
        origin.staleness += 1
    else:
        _update_levels(state, previous, origin, value, entry.indices[MEDIUM])
        if age == period > 1:
            origin.lag_1 = origin.lag_2 = origin.adjusted
    if calendar.long_period:
        _update_long_indices(state, long_seasonal, calendar, origin.adjusted, is_missing)


@inline_helper
def _count_cycles(state: Record, period: int) -> int:
    """Return the number of whole cycles before `last_step`."""
    return int((state.age - 0.5) * (1 / period))


@inline_helper
def _clip_outlier(state: Record, value: float, expected: float) -> float:
    """Shrink an outlier to limit^3 / residual^2. Two similar, extreme ones move `offset` instead.

    The limit is twice the largest recent residual, so a series that often spikes keeps its spikes.
    """
    scale, last_outlier = max(state.scale, state.mean_scale), state.outlier_residual
    if state.max_magnitude == 0 or scale == 0:
        return value
    residual = value - expected
    ratio = abs(residual) / scale
    limit = min(max(2 * state.tail_ratio, _MIN_OUTLIER_RATIO), _MAX_OUTLIER_RATIO)
    state.tail_ratio = max(_TAIL_FORGETTING_FACTOR * state.tail_ratio, min(ratio, limit))
    state.outlier_residual = residual if ratio > limit else 0.0
    if abs(last_outlier) > _MAX_OUTLIER_RATIO * scale and 0.5 < residual / last_outlier < 2:
        state.offset, state.outlier_residual = state.offset + residual, 0.0
        return expected
    if ratio <= limit:
        return value
    limit = max(limit, 2 * abs(last_outlier) / scale)
    return float(value if ratio <= limit else expected + (limit / ratio) ** 3 * residual)


@inline_helper
def _update_drifts(state: Record, change: float, count: float) -> None:
    """Update the drifts, and confidence = (1 - 2^(1 - count)) slow^2 / (slow^2 + 25 noise^2)."""
    drifts = state.drifts
    if count > 1:
        deviation = abs(change - drifts[SLOW])
        state.drift_noise += max(0.1, 1 / (count - 1)) * (deviation - state.drift_noise)
    for k in range(3):
        drifts[k] += max(_DRIFT_RATES[k], 1 / count) * (change - drifts[k])
    signal = drifts[SLOW] ** 2 * (1 - 1 / (1 << min(int(count) - 1, 60)))
    total = drifts[SLOW] ** 2 + 25 * state.drift_noise**2
    state.drift_confidence = signal / total if signal else 0.0
    state.drift_weight = max(count / (count + 3), state.drift_confidence)


@inline_helper
def _update_scales(state: Record, magnitude: float) -> None:
    state.scale_count += 1
    rate = 1 / state.scale_count
    state.scale += max(0.1, rate) * (magnitude - state.scale)
    state.slow_scale += max(0.01, rate) * (magnitude - state.slow_scale)
    state.mean_scale += rate * (magnitude - state.mean_scale)


@inline_helper
def _get_scale(state: Record) -> float:
    """Return the recent scale, floored at a fifth of the undecayed one; 0 for a constant series."""
    if state.max_magnitude == 0 and state.scale_count > 0 and state.age > 1:
        return 0.0
    return float(max(state.scale, 0.2 * state.mean_scale))


@inline_helper
def _update_indices(state: Record, entry: Record, period: int) -> None:
    """Smooth the indices towards the detrended value, with its residual clipped at 3 scales."""
    count, drift, indices = state.age - period, state.drifts[SLOW], entry.indices
    if count <= period:  # the first cycle's indices still include the trend
        weight = max(count / (count + 2), state.drift_confidence)
        for k in range(3):
            indices[k] -= drift * (count - (period + 1) / 2) * weight
    trend = state.cycle_sum * (1 / period) + drift * ((period - 1) / 2)
    residual = entry.value - trend - indices[MEDIUM]
    rate = max(0.03, 1 / count)
    state.index_residual_scale += rate * (abs(residual) - state.index_residual_scale)
    limit = 3 * state.index_residual_scale
    target = indices[MEDIUM] + min(max(residual, -limit), limit)
    min_rate = 1 / (_count_cycles(state, period) + 1)
    for k in range(3):
        indices[k] += max(_INDEX_RATES[k], min_rate) * (target - indices[k])


@kernel_helper
def _initialize_indices(state: Record, seasonal: Records, step: int, period: int) -> None:
    """Set the indices to the centred first cycle, averaged with the panel's if it gave any."""
    mean, weight = state.cycle_sum / period, 1.0
    for earlier in range(step - period + 1, step + 1):
        if seasonal[earlier % len(seasonal)].indices[MEDIUM] != 0:
            weight = 0.5
    for earlier in range(step - period + 1, step + 1):
        entry = seasonal[earlier % len(seasonal)]
        for k in range(3):
            entry.indices[k] += weight * (entry.value - mean - entry.indices[k])
    smoother_ensemble.reset_levels(state, mean)
    state.mean = mean


@inline_helper
def _get_ensemble_drifts(state: Record) -> Drifts:
    """Return the ensemble's three drifts: zero, half the slow one, and a mix of slow and fast."""
    slow, fast = state.drift_weight * state.drifts[SLOW], state.drift_weight * state.drifts[FAST]
    return 0.0, 0.5 * slow, (0.45 + 0.05 * state.drift_confidence) * (slow + fast)


@inline_helper
def _update_levels(
    state: Record, previous: Record, origin: Record, value: float, index: float
) -> None:
    """Update the levels, and write this step's `origin` record."""
    adjusted, rate = value - index, 1 / state.age
    smoother_ensemble.update_means(state, value, index, rate)
    state.mean += rate * (adjusted - state.mean)
    averages = smoother_ensemble.average_smoothers(state, _get_ensemble_drifts(state))
    origin.ensemble_level, origin.ensemble_seasonal_weight, origin.ensemble_drift = averages
    origin.drift_confidence, origin.offset = state.drift_confidence, state.offset
    origin.scale, origin.staleness, origin.adjusted = _get_scale(state), 0.0, adjusted
    slow_scale = max(state.slow_scale, 0.2 * state.mean_scale)
    origin.error_scale = np.sqrt(origin.scale) * np.sqrt(slow_scale)
    origin.lag_1 = previous.adjusted if state.age > 1 else adjusted
    origin.lag_2 = previous.lag_1 if state.age > 1 else adjusted
    for k in range(3):
        origin.levels[k] = smoother_ensemble.get_adjusted_level(state, _LEVEL_LANES[k])
        origin.drifts[k] = state.drift_weight * state.drifts[k]
    origin.mean = state.mean


@inline_helper
def _update_long_indices(
    state: Record, ring: Records, calendar: SeasonalCalendar, adjusted: float, is_missing: bool
) -> None:
    """Update the long cycle's indices from the value adjusted for the short cycle."""
    step = int(state.last_step)
    position = find_ring_index(step, len(ring))
    last_cycle, entry = ring[position - step + calendar.previous_steps[1, step]], ring[position]
    min_rate = 1 / (_count_cycles(state, calendar.long_period) + 1)
    state.long_level += max(_LONG_LEVEL_RATE, 1 / state.age) * (adjusted - state.long_level)
    for k in range(2):
        rate, index = max(_LONG_INDEX_RATES[k], min_rate), last_cycle.indices[k]
        residual = 0.0 if is_missing else adjusted - state.long_level - index
        entry.indices[k] = index + rate * residual
    state.long_index_sum += entry.indices[LONG_SLOW]
    entry.index_sum, entry.value = state.long_index_sum, adjusted
