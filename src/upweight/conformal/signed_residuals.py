"""The distribution of signed residuals in each lead bucket: a running scale and a histogram.

Each residual is divided by its bucket's scale just before it. Then

    quantile = histogram quantile * current scale * correction

where each tail has a `correction` that follows its recent miss rate. The histogram serves every
probability, and does not depend on the order of the rows within a timestamp.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, Record, Records
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.conformal.leads import (
    WARM_UP_ROW_COUNT,
    compute_lead_ratio,
    estimate_growth_exponent,
    find_source_bucket,
    update_gaps,
)

# A bin is a float's sign, exponent and first three mantissa bits: 8 per doubling, 2^-12 to 2^20.
# The middle bin holds zero.
_BIN_SHIFT = 52 - 3
_FIRST_BIN = (1023 - 12) * 8 - 1
_ZERO_BIN = 32 * 8
BIN_COUNT = 2 * _ZERO_BIN + 1
_BIN_UNIT = 1.0137  # keeps round multiples of the scale away from the bin boundaries
_MAX_ENTRY_WEIGHT = 1e100
_MAX_RUN_LENGTH = 2048  # queries that are answered together, in cache

# Half-lives in timestamps, for one row per timestamp and a lead of one sampling interval.
_FAST_HALF_LIFE = 16.0
_SLOW_HALF_LIFE = 500.0
_SLOW_FRACTION = 0.2  # bounds how far a period of small residuals can shrink the scale
_CLIP_RATIO = 4.0
# Until a bucket has this many independent residuals, each also enters with the opposite sign.
_SYMMETRIC_SAMPLE_SIZE = 16.0

# Misses of two fixed quantiles drive the corrections, so no state depends on the request.
_MONITORED_TAIL = 0.075
MONITORED_LEVEL = 1 - 2 * _MONITORED_TAIL
MONITOR_CURSOR_COUNT = 2
RECENT_HALF_LIFE = 20.0  # in timestamps, of the scores that `Fit.get_live_scores` calls recent
_RECENT_FACTOR = 2 ** (-1 / RECENT_HALF_LIFE)
_CORRECTION_RATE = 0.7
_MAX_CORRECTION = 3.0

# The `*_mean` fields are means of sqrt(|residual|).
BUCKET_STATE = np.dtype(
    [
        ("fast_mean", float),
        ("fast_weight_sum", float),
        ("slow_mean", float),
        ("slow_weight_sum", float),
        ("last_mean", float),  # of the latest timestamp, unclipped
        ("entry_weight", float),  # grows over time, which is equivalent to decaying old entries
        ("total_weight", float),  # of the histogram
        ("lower_correction", float),
        ("upper_correction", float),
        ("row_count", float),
        ("time_count", float),
        ("independent_count", float),  # of residuals, allowing for overlap and shared shocks
        ("monitored_count", float),  # of residuals that were compared with the monitored quantiles
        ("miss_count", float),
        ("recent_monitored_count", float),
        ("recent_miss_count", float),
    ]
)


class Buckets(NamedTuple):
    """The state of consecutive lead buckets, with a cursor on the bin of each quantile in use."""

    lead_steps: Floats  # (buckets,)
    states: Records  # (buckets,) of `BUCKET_STATE`
    bin_weights: Floats  # (buckets, bins)
    cursor_bins: Ints  # (buckets, 2 monitored quantiles + probabilities)
    cursor_weights: Floats  # the same shape: the total weight below the cursor's bin


class Residuals(NamedTuple):
    row_offsets: Ints  # (timestamps + 1,)
    ticks: Floats  # (timestamps,)
    values: Floats  # (the first buckets, rows); NaN if there was no prediction
    frequency: Floats  # (rows,)


class ResidualQueries(NamedTuple):
    probabilities: Floats
    available_row_count: Ints  # (queries,), as are the others
    lead_bucket: Ints
    leads: Floats
    scales: Floats


@kernel
def predict_residual_quantiles(
    buckets: Buckets,
    sampling_state: Records,
    residuals: Residuals,
    queries: ResidualQueries,
    scratch: Floats,
    out: Floats,
) -> None:
    """Add `residuals` to the state, and write `out`, of shape (probabilities, queries).

    out[k, query] = histogram quantile at probabilities[k] * scale * correction, in the query's
    lead bucket, times the query's own scale. `scratch` is (probabilities,), and the tuples' classes
    give their shapes.
    """
    sampling, offsets, query = sampling_state[0], residuals.row_offsets, 0
    query_count = out.shape[1] if len(out) else 0
    for t in range(len(offsets)):
        is_end, stop_query = t == len(residuals.ticks), query
        while stop_query < query_count and (
            is_end or queries.available_row_count[stop_query] < offsets[t + 1]
        ):
            stop_query += 1
        while query < stop_query:
            query = _write_run(buckets, sampling, queries, query, stop_query, scratch, out)
        if is_end:
            break
        update_gaps(sampling, residuals.ticks[t])
        start, stop = offsets[t], offsets[t + 1]
        # A label delay lengthens every lead, so that neighboring residuals overlap.
        lead_unit = max(sampling.label_delay / sampling.mean_gap, 1.0) if sampling.mean_gap else 1.0
        for bucket in range(min(len(buckets.states), len(residuals.values))):
            values = residuals.values[bucket, start:stop]
            _add_timestamp(buckets, bucket, lead_unit, values, residuals.frequency[start:stop])


@inline_helper
def _write_run(
    buckets: Buckets,
    sampling: Record,
    queries: ResidualQueries,
    first: int,
    max_stop: int,
    quantiles: Floats,
    out: Floats,
) -> int:
    """Answer the queries from `first` that share its lead bucket. Return the next query.

    The quantiles are the bucket's own or, if more extreme, a shorter bucket's extrapolated.
    """
    lead_steps, states, stop = buckets.lead_steps, buckets.states, first + 1
    max_stop = min(max_stop, first + _MAX_RUN_LENGTH)
    while stop < max_stop and queries.lead_bucket[stop] == queries.lead_bucket[first]:
        stop += 1
    bucket = min(queries.lead_bucket[first], len(states) - 1)
    if bucket < 0:
        bucket = find_source_bucket(lead_steps, states, len(states) - 1)
    source = find_source_bucket(lead_steps, states, bucket)
    exponent, source_factor = np.nan, 1.0
    if source < bucket:
        exponent = estimate_growth_exponent(lead_steps, states, bucket)
        source_factor = (lead_steps[bucket] / lead_steps[source]) ** exponent
    for k in range(len(quantiles)):
        probability, cursor = queries.probabilities[k], MONITOR_CURSOR_COUNT + k
        quantile = _compute_quantile(buckets, source, cursor, probability) * source_factor
        if source < bucket:
            direct = _compute_quantile(buckets, bucket, cursor, probability)
            quantile = direct if (direct - quantile) * (probability - 0.5) > 0 else quantile
        quantiles[k] = quantile
    factors, scales, lead_factor = out[0, first:stop], queries.scales[first:stop], 1.0
    for i in range(len(factors)):
        lead = queries.leads[first + i]
        if i == 0 or lead != queries.leads[first + i - 1]:
            lead_ratio = compute_lead_ratio(sampling, lead_steps[bucket], lead)
            if lead_ratio > 1 and np.isnan(exponent):
                exponent = estimate_growth_exponent(lead_steps, states, bucket)
            lead_factor = lead_ratio**exponent if lead_ratio > 1 else 1.0
        factors[i] = lead_factor * scales[i]
    for k in range(len(quantiles) - 1, 0, -1):
        values, quantile = out[k, first:stop], quantiles[k]
        for i in range(len(factors)):
            values[i] = quantile * factors[i]
    quantile = quantiles[0]
    for i in range(len(factors)):
        factors[i] *= quantile
    return stop


@inline_helper
def _get_mean(state: Record) -> float:
    return float((1 - _SLOW_FRACTION) * state.fast_mean + _SLOW_FRACTION * state.slow_mean)


@inline_helper
def _add_timestamp(
    buckets: Buckets, bucket: int, lead_unit: float, residuals: Floats, frequency: Floats
) -> None:
    """Update a bucket's scale, corrections and histogram with one timestamp's residuals."""
    state, lead_steps = buckets.states[bucket], lead_unit * buckets.lead_steps[bucket]
    previous_mean, is_warm = _get_mean(state), state.row_count >= WARM_UP_ROW_COUNT
    # A single outlying timestamp is clipped. A second consecutive one is not.
    limit = _CLIP_RATIO * max(previous_mean, state.last_mean) or np.inf
    lower = upper = np.nan
    if is_warm:
        lower = _compute_quantile(buckets, bucket, 0, _MONITORED_TAIL)
        upper = _compute_quantile(buckets, bucket, 1, 1 - _MONITORED_TAIL)
    row_count = root_sum = clipped_sum = below_count = above_count = 0.0
    for row in range(len(residuals)):
        if np.isfinite(residuals[row]):
            root, count = np.sqrt(abs(residuals[row])), frequency[row]
            row_count, root_sum = row_count + count, root_sum + count * root
            clipped_sum += count * min(root, limit)
            below_count += count * (residuals[row] < lower)
            above_count += count * (residuals[row] > upper)
    if row_count == 0:
        return

    # More rows per timestamp shorten the half-lives. Long leads overlap, which lengthens them.
    root_count = np.sqrt(row_count)
    rate = np.log(2) * root_count
    fast_decay = min(rate / (_FAST_HALF_LIFE * lead_steps), 0.5)
    slow_decay = min(rate / max(_SLOW_HALF_LIFE, 2 * _FAST_HALF_LIFE * lead_steps), 0.02)
    state.fast_weight_sum = (1 - fast_decay) * state.fast_weight_sum + row_count
    state.slow_weight_sum = (1 - slow_decay) * state.slow_weight_sum + row_count
    state.fast_mean += (clipped_sum - row_count * state.fast_mean) / state.fast_weight_sum
    state.slow_mean += (clipped_sum - row_count * state.slow_mean) / state.slow_weight_sum
    state.last_mean = root_sum / row_count
    state.entry_weight /= 1 - slow_decay
    state.row_count += row_count
    state.time_count += 1
    state.independent_count += min(root_count, 4.0) / lead_steps
    if is_warm:
        miss_count = below_count + above_count
        state.monitored_count += row_count
        state.miss_count += miss_count
        state.recent_monitored_count = _RECENT_FACTOR * state.recent_monitored_count + row_count
        state.recent_miss_count = _RECENT_FACTOR * state.recent_miss_count + miss_count
    if lower < 0:
        miss_rate = below_count / row_count
        state.lower_correction = _update_correction(state.lower_correction, fast_decay, miss_rate)
    if upper > 0:
        miss_rate = above_count / row_count
        state.upper_correction = _update_correction(state.upper_correction, fast_decay, miss_rate)

    mean = previous_mean if is_warm and previous_mean > 0 else _get_mean(state)
    # A shock that increases the scale must not also enter the histogram's far tail.
    scale = max(mean * mean, _get_mean(state) ** 2 / 2)
    _add_entries(buckets, bucket, residuals, frequency, _BIN_UNIT / scale if scale > 0 else 0.0)


@inline_helper
def _update_correction(correction: float, fast_decay: float, miss_rate: float) -> float:
    correction *= 1 + _CORRECTION_RATE * fast_decay * (miss_rate - _MONITORED_TAIL)
    return min(max(correction, 1 / _MAX_CORRECTION), _MAX_CORRECTION)


@inline_helper
def _add_entries(
    buckets: Buckets, bucket: int, residuals: Floats, frequency: Floats, multiplier: float
) -> None:
    """Add residuals * multiplier to the histogram, each with weight entry_weight * frequency."""
    state, weights = buckets.states[bucket], buckets.bin_weights[bucket]
    cursor_bins, cursor_weights = buckets.cursor_bins[bucket], buckets.cursor_weights[bucket]
    if state.entry_weight > _MAX_ENTRY_WEIGHT:
        for index in range(BIN_COUNT):
            weights[index] /= state.entry_weight
        for k in range(len(cursor_weights)):
            cursor_weights[k] /= state.entry_weight
        state.total_weight /= state.entry_weight
        state.entry_weight = 1.0
    mirrored = max(1 - state.independent_count / _SYMMETRIC_SAMPLE_SIZE, 0.0) / 2
    for side in range(2 if mirrored else 1):
        unit_weight, weight_sum = state.entry_weight * (mirrored if side else 1 - mirrored), 0.0
        for row in range(len(residuals)):
            if np.isfinite(residuals[row]):
                index = _find_bin(residuals[row] * (-multiplier if side else multiplier))
                weight = unit_weight * frequency[row]
                weights[index] += weight
                weight_sum += weight
                for k in range(len(cursor_bins)):
                    cursor_weights[k] += weight * (index < cursor_bins[k])
        state.total_weight += weight_sum


@inline_helper
def _find_bin(entry: float) -> int:
    bits = int(np.float64(abs(entry)).view(np.int64))
    distance = min(max((bits >> _BIN_SHIFT) - _FIRST_BIN, 0), _ZERO_BIN)
    return _ZERO_BIN + (distance if entry > 0 else -distance)


@inline_helper
def _interpolate_bin(index: int, fraction: float) -> float:
    """Return the entry at `fraction` of the way through a bin, in ascending order."""
    if index == _ZERO_BIN:
        return 0.0
    is_positive, bits = index > _ZERO_BIN, (abs(index - _ZERO_BIN) + _FIRST_BIN) << _BIN_SHIFT
    bits += int((fraction if is_positive else 1 - fraction) * 2.0**_BIN_SHIFT)
    size = float(np.int64(bits).view(np.float64))
    return size if is_positive else -size


@kernel_helper
def _compute_quantile(buckets: Buckets, bucket: int, cursor: int, probability: float) -> float:
    """Return a residual quantile, or NaN without residuals. Moves the cursor at `cursor`.

    Of n equally weighted residuals, it has the rank nearest to probability * (n + 1).
    """
    state, weights = buckets.states[bucket], buckets.bin_weights[bucket]
    total, entry_weight = state.total_weight, state.entry_weight
    if total == 0:
        return np.nan
    margin = min(entry_weight, total) / 2
    target = min(max(probability * (total + entry_weight) - margin, margin), total - margin)
    target *= 1 - 1e-10  # so that rounding does not break a tie
    index, below = buckets.cursor_bins[bucket, cursor], buckets.cursor_weights[bucket, cursor]
    while index > 0 and below >= target:
        index -= 1
        below -= weights[index]
    while index < BIN_COUNT - 1 and below + weights[index] < target:
        below += weights[index]
        index += 1
    buckets.cursor_bins[bucket, cursor], buckets.cursor_weights[bucket, cursor] = index, below
    entry = _interpolate_bin(index, min((target - below) / weights[index], 1.0))
    tail = min(probability, 1 - probability)
    if 2 * margin > tail * (total + 2 * margin):
        # Too few residuals for `probability`: extrapolate along an exponential tail.
        excess = np.log(tail) / np.log(2 * margin / (total + 2 * margin)) - 1
        entry += np.copysign(max(abs(entry), 1.0) * excess, probability - 0.5)
    correction = state.upper_correction if entry > 0 else state.lower_correction
    return float(entry * correction * _get_mean(state) ** 2 / _BIN_UNIT)
