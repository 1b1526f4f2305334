"""Kernels over arrays of shape (row_count,), sorted by series and then by time.

`offsets` has shape (series_count + 1,): series s occupies rows offsets[s] to offsets[s + 1] - 1.
"""

import numpy as np

from upweight.base.arrays import Floats, Ints, view_read_only
from upweight.base.jit import kernel, kernel_helper

STATISTICS = ("mean", "sum", "min", "max", "std")
_MEAN, _SUM, _MIN, _MAX, _STD = range(len(STATISTICS))

# (count, value, M2). The value is a sum, an extremum or, for "std", a mean. M2 is the sum of
# squared deviations from that mean.
type _Aggregate = tuple[float, float, float]


@kernel
def sort_by_series(series: Ints, cursors: Ints, ranks: Ints, order: Ints) -> None:
    """Stable counting sort: write `order`, the argsort of `series`, and its inverse, `ranks`.

    `cursors` holds each series' first sorted index on entry, and is overwritten.
    """
    for row in range(len(series)):
        index = cursors[series[row]]
        cursors[series[row]] = index + 1
        ranks[row] = index
        order[index] = row


@kernel
def search_backward(keys: Floats, bounds: Floats, offsets: Ints, out: Ints) -> None:
    """out[i] = max {j <= i in the series of i: keys[j] <= bounds[i]}, or the series' start - 1."""
    for series in range(len(offsets) - 1):
        start = offsets[series]
        index = start - 1
        for row in range(start, offsets[series + 1]):
            while index >= start and keys[index] > bounds[row]:
                index -= 1
            while index < row and keys[index + 1] <= bounds[row]:
                index += 1
            out[row] = index


@kernel_helper
def _merge_aggregates(statistic: int, left: _Aggregate, right: _Aggregate) -> _Aggregate:
    """Combine the aggregates of two disjoint ranges, by Chan's formula for "std"."""
    left_count, left_value, left_m2 = left
    right_count, right_value, right_m2 = right
    if right_count == 0:
        return left
    if left_count == 0:
        return right
    count = left_count + right_count
    if statistic <= _SUM:
        return count, left_value + right_value, 0.0
    if statistic == _STD:
        fraction, delta = right_count / count, right_value - left_value
        m2 = left_m2 + right_m2 + delta * delta * left_count * fraction
        return count, left_value + delta * fraction, m2
    is_left = (left_value < right_value) == (statistic == _MIN)
    return count, (left_value if is_left else right_value), 0.0


@kernel
def _aggregate_windows(
    values: Floats, before: Ints, last: Ints, statistic: int, suffixes: Floats, out: Floats
) -> None:
    """out[i] = statistic(values[before[i] + 1 : last[i] + 1]), skipping NaN.

    This is the two-stack algorithm. A window merges a suffix aggregate of [start, split) with a
    running aggregate of [split, stop). Nothing is subtracted, so an outlier leaves no rounding
    error, and the amortized cost per row is constant. `suffixes` is scratch memory of shape
    (max_window_length, 3).
    """
    start = split = stop = 0
    running = (0.0, 0.0, 0.0)
    for row in range(len(out)):
        low, high = before[row] + 1, last[row] + 1
        if low >= high:
            out[row] = np.nan
            continue
        if low < start or low >= split or high < stop:
            start, split, stop = low, high, high
            running = (0.0, 0.0, 0.0)
            for index in range(high - 1, low - 1, -1):
                if not np.isnan(values[index]):
                    running = _merge_aggregates(statistic, running, (1.0, values[index], 0.0))
                offset = index - start
                suffixes[offset, 0], suffixes[offset, 1], suffixes[offset, 2] = running
            running = (0.0, 0.0, 0.0)
        while stop < high:
            if not np.isnan(values[stop]):
                running = _merge_aggregates(statistic, running, (1.0, values[stop], 0.0))
            stop += 1
        offset = low - start
        suffix = suffixes[offset, 0], suffixes[offset, 1], suffixes[offset, 2]
        count, value, m2 = _merge_aggregates(statistic, suffix, running)
        if statistic == _STD:
            out[row] = np.sqrt(m2 / (count - 1)) if count > 1 else np.nan
        elif count == 0:
            out[row] = np.nan
        else:
            out[row] = value / count if statistic == _MEAN else value


def compute_windows(values: Floats, before: Ints, last: Ints, statistic: str) -> Floats:
    """Return `statistic` of the values in each row's index range (before, last]."""
    out, suffixes = np.empty(len(values)), np.empty((np.max(last - before, initial=0), 3))
    code = STATISTICS.index(statistic)
    _aggregate_windows(view_read_only(values), before, last, code, suffixes, out)
    return out


def compute_fixed_windows(
    values: Floats, offsets: Ints, lag: int, length: int, statistic: str
) -> Floats:
    """Return the sum or mean of the `length` values that end `lag` rows before each row.

    The result is uninitialized where the series has too few rows.
    """
    out, (sums, counts) = np.empty(len(values)), np.zeros((2, length + 1))
    _sum_fixed_windows(view_read_only(values), offsets, lag, statistic == "mean", sums, counts, out)
    return out


@kernel
def _sum_fixed_windows(
    values: Floats,
    offsets: Ints,
    lag: int,
    is_mean: bool,
    suffix_sums: Floats,
    suffix_counts: Floats,
    out: Floats,
) -> None:
    """out[i] = sum or mean of values[i - lag - length + 1 : i - lag + 1], skipping NaN.

    This is `_aggregate_windows` in blocks of `length` rows, which makes the loops branch-free.
    The suffix arrays are zeroed scratch memory of shape (length + 1,).
    """
    length = len(suffix_sums) - 1
    for series in range(len(offsets) - 1):
        for start in range(offsets[series], offsets[series + 1] - lag - length + 1, length):
            block = values[start : start + length]
            total = count = 0.0
            for index in range(length - 1, -1, -1):
                total += 0.0 if np.isnan(block[index]) else block[index]
                count += 0.0 if np.isnan(block[index]) else 1.0
                suffix_sums[index], suffix_counts[index] = total, count
            last = start + length - 1
            following, block_out = values[last:], out[last + lag : offsets[series + 1]]
            total = count = 0.0
            for index in range(min(length, len(block_out))):
                is_valid = index > 0 and not np.isnan(following[index])
                total += following[index] if is_valid else 0.0
                count += 1.0 if is_valid else 0.0
                window_count = count + suffix_counts[index]
                divisor = window_count if is_mean or window_count == 0 else 1.0
                block_out[index] = (total + suffix_sums[index]) / divisor


@kernel
def accumulate_decayed_means(
    values: Floats, weights: Floats, ticks: Floats, offsets: Ints, half_life: float
) -> None:
    """Overwrite weights[i] with sum(w_j), and values[i] with sum(w_j * values[j]) / sum(w_j).

    w_j = weights[j] * 2 ** ((ticks[j] - ticks[i]) / half_life), over the rows j <= i of the
    series whose value is not NaN.
    """
    for series in range(len(offsets) - 1):
        mean, weight_sum = np.nan, 0.0
        for row in range(offsets[series], offsets[series + 1]):
            if weight_sum > 0:
                weight_sum *= np.exp2((ticks[row - 1] - ticks[row]) / half_life)
            if not np.isnan(values[row]):
                if weight_sum > 0:
                    mean += (values[row] - mean) * weights[row] / (weight_sum + weights[row])
                else:
                    mean = values[row]
                weight_sum += weights[row]
            values[row], weights[row] = mean, weight_sum
