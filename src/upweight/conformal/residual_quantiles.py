"""One lead bucket's absolute residuals, as a running scale and an exponentially weighted histogram.

Each residual is divided by the scale just before it. Then

    half_width = histogram quantile * current scale * correction

where `correction` follows the recent miss rate. The histogram serves every confidence level, and
does not depend on the order of the rows within a timestamp.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, Record
from upweight.base.jit import inline_helper, kernel_helper
from upweight.conformal.leads import WARM_UP_ROW_COUNT

# A bin index is a float's exponent and first five mantissa bits: 32 bins per doubling, 2^-32..2^64.
BIN_COUNT = 96 * 32
_BIN_SHIFT = 52 - 5
_FIRST_BIN = (1023 - 32) * 32
_UNIT_OFFSET = 1.0137  # keeps round multiples of the first residual away from the bin boundaries
_MAX_ENTRY_WEIGHT = 1e100

# Half-lives in timestamps, for one row per timestamp and a lead of one sampling interval.
_FAST_HALF_LIFE = 16.0
_SLOW_HALF_LIFE = 500.0
_SLOW_FRACTION = 0.2  # bounds how far a period of small residuals can shrink the scale
_CLIP_RATIO = 4.0

# Misses at this fixed level drive the correction, so no state depends on the requested levels.
MONITORED_LEVEL = 0.85
_CORRECTION_RATE = 0.7
_MAX_CORRECTION = 3.0

# The `*_mean` fields are means of sqrt(|residual|).
SCALE_STATE = np.dtype(
    [
        ("bin_unit", float),  # the residual that falls in the bin of 1.0
        ("reference_mean", float),  # the mean at the end of the warm-up; 0 until then
        ("fast_mean", float),
        ("fast_weight_sum", float),
        ("slow_mean", float),
        ("slow_weight_sum", float),
        ("last_mean", float),  # of the latest timestamp
        ("entry_weight", float),  # grows over time, which is equivalent to decaying old entries
        ("total_weight", float),  # of the histogram
        ("correction", float),
        ("correction_rate", float),
        ("row_count", float),
        ("time_count", float),
    ]
)


class Histogram(NamedTuple):
    """The bins of every lead bucket, with a cursor per confidence level on its quantile's bin."""

    bin_weights: Floats  # (lead buckets, bins)
    bin_maxima: Floats  # (lead buckets, bins): the largest entry of each bin
    cursor_bins: Ints  # (lead buckets, levels)
    cursor_weights: Floats  # (lead buckets, levels): the total weight below the cursor's bin


@inline_helper
def _get_mean(state: Record) -> float:
    return float((1 - _SLOW_FRACTION) * state.fast_mean + _SLOW_FRACTION * state.slow_mean)


@inline_helper
def _get_scale(state: Record) -> float:
    """Return the size of current residuals relative to those at the end of the warm-up."""
    reference = state.reference_mean
    return float(max(_get_mean(state) / reference, 1e-50) ** 2) if reference > 0 else 1.0


@inline_helper
def _get_frequency(frequency: Floats, row: int) -> float:
    """Return the frequency of `row`, which is 1 if the array is empty."""
    return float(frequency[row]) if len(frequency) else 1.0


@kernel_helper
def update_scale(
    state: Record, is_adaptive: bool, lead_steps: float, residuals: Floats, frequency: Floats
) -> float:
    """Add one timestamp's `residuals`, of shape (rows,), to the means of sqrt(|residual|).

    Returns the divisor for these residuals, or 0 if none is finite.
    """
    row_count, root_sum = 0.0, 0.0
    for row in range(len(residuals)):
        if np.isfinite(residuals[row]):
            row_count += _get_frequency(frequency, row)
            root_sum += _get_frequency(frequency, row) * np.sqrt(abs(residuals[row]))
    if row_count == 0:
        return 0.0
    mean, scale, previous_mean = root_sum / row_count, _get_scale(state), _get_mean(state)
    if state.bin_unit == 0:
        state.bin_unit = mean * mean * _UNIT_OFFSET
    state.row_count += row_count
    state.time_count += 1

    # More rows per timestamp shorten the half-lives. Long leads overlap, which lengthens them.
    rate = np.log(2) * np.sqrt(row_count) if is_adaptive else 0.0
    fast_decay = min(rate / (_FAST_HALF_LIFE * lead_steps), 0.5)
    slow_decay = min(rate / max(_SLOW_HALF_LIFE, 2 * _FAST_HALF_LIFE * lead_steps), 0.02)
    state.fast_weight_sum = (1 - fast_decay) * state.fast_weight_sum + row_count
    state.slow_weight_sum = (1 - slow_decay) * state.slow_weight_sum + row_count
    state.entry_weight /= 1 - slow_decay
    state.correction_rate = _CORRECTION_RATE * fast_decay / row_count
    # A single outlying timestamp is clipped. A second consecutive one is not.
    limit = _CLIP_RATIO * max(previous_mean, state.last_mean)
    clipped_mean = min(mean, limit) if limit > 0 else mean
    state.last_mean = mean
    fraction = row_count / state.fast_weight_sum
    state.fast_mean += fraction * (clipped_mean - state.fast_mean)
    state.slow_mean += row_count / state.slow_weight_sum * (clipped_mean - state.slow_mean)

    if state.reference_mean > 0:
        # A shock that increases the scale must not also enter the histogram's tail.
        ratio = (previous_mean + fraction * (mean - previous_mean)) / state.reference_mean
        return float(max(scale, ratio * ratio / 2))
    if is_adaptive and state.row_count >= WARM_UP_ROW_COUNT:
        state.reference_mean = _get_mean(state)
    return scale


@kernel_helper
def update_correction(
    state: Record, residuals: Floats, frequency: Floats, half_width: float
) -> None:
    """Multiply `correction` by 1 + correction_rate * (0.85 * misses - 0.15 * hits).

    A residual equal to `half_width`, up to rounding, counts as neither.
    """
    excess = 0.0
    for row in range(len(residuals)):
        size, count = abs(residuals[row]), _get_frequency(frequency, row)
        excess += count * MONITORED_LEVEL * (size > half_width * (1 + 1e-9))
        excess -= count * (1 - MONITORED_LEVEL) * (size < half_width * (1 - 1e-9))
    correction = state.correction * (1 + state.correction_rate * excess)
    state.correction = min(max(correction, 1 / _MAX_CORRECTION), _MAX_CORRECTION)


@inline_helper
def add_residuals(
    state: Record,
    histogram: Histogram,
    bucket: int,
    residuals: Floats,
    frequency: Floats,
    scale: float,
) -> None:
    """Add |residuals| / scale to the histogram, each with weight entry_weight * frequency."""
    weights, maxima = histogram.bin_weights[bucket], histogram.bin_maxima[bucket]
    cursor_bins, cursor_weights = histogram.cursor_bins[bucket], histogram.cursor_weights[bucket]
    if state.entry_weight > _MAX_ENTRY_WEIGHT:
        for index in range(BIN_COUNT):
            weights[index] /= state.entry_weight
        for k in range(len(cursor_weights)):
            cursor_weights[k] /= state.entry_weight
        state.total_weight /= state.entry_weight
        state.entry_weight = 1.0
    inverse_scale, inverse_unit = 1 / scale, 1 / state.bin_unit if state.bin_unit > 0 else 0.0
    entry_weight, weight_sum = state.entry_weight, 0.0
    for row in range(len(residuals)):
        entry = abs(residuals[row]) * inverse_scale
        weight = entry_weight * _get_frequency(frequency, row)
        if not (np.isfinite(entry) and weight > 0):
            continue
        bits = int(np.float64(entry * inverse_unit).view(np.int64))
        index = min(max((bits >> _BIN_SHIFT) - _FIRST_BIN, 0), BIN_COUNT - 1)
        weights[index] += weight
        maxima[index] = max(maxima[index], entry)
        weight_sum += weight
        for k in range(len(cursor_weights)):
            cursor_weights[k] += weight if index < cursor_bins[k] else 0.0
    state.total_weight += weight_sum


@inline_helper
def compute_half_width(
    state: Record, histogram: Histogram, bucket: int, cursor: int, level: float
) -> float:
    """Return the half-width at `level`, or NaN without residuals. Moves the cursor at `cursor`.

    The quantile is at cumulative weight level * (total_weight + entry_weight): the row to predict
    counts as a residual larger than all others.
    """
    total, entry_weight = state.total_weight, state.entry_weight
    if total == 0:
        return np.nan
    weights, rank = histogram.bin_weights[bucket], level * (total + entry_weight)
    target_weight = min(rank, total) * (1 - 1e-10)
    index, below = histogram.cursor_bins[bucket, cursor], histogram.cursor_weights[bucket, cursor]
    while index > 0 and below >= target_weight:
        index -= 1
        below -= weights[index]
    while index < BIN_COUNT - 1 and below + weights[index] < target_weight:
        below += weights[index]
        index += 1
    histogram.cursor_bins[bucket, cursor], histogram.cursor_weights[bucket, cursor] = index, below
    half_width = histogram.bin_maxima[bucket, index] * _get_scale(state) * state.correction
    if rank > total * (1 + 1e-10):
        # Too few residuals for `level`: extrapolate from the largest along an exponential tail.
        half_width *= np.log(1 - level) / np.log(entry_weight / (total + entry_weight))
    return float(half_width)
