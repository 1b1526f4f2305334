"""Effective sample size, weighted resampling, and a canonical order for rows with tied times."""

import numpy as np
from numpy.typing import NDArray

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import kernel

SEED = 0
_MIN_DRAW_COUNT, _MAX_DRAW_COUNT = 32, 2_000_000


def compute_canonical_order(
    x: Floats, y: Floats, weights: Floats, ticks: Floats, order_ties: bool = True
) -> Ints | slice:
    """Sort rows by time, and tied rows by a hash of their values.

    Parameters
    ----------
    x, y, weights, ticks
        The features, of shape (rows, columns), and each row's label, weight and time.
    order_ties
        If False, rows that are already in time order are left as they are.

    Returns
    -------
    Ints or slice
        A row index whose result does not depend on the input order of the rows.
    """
    is_sorted, is_increasing = (ticks[1:] >= ticks[:-1]).all(), ticks[1:] > ticks[:-1]
    if is_sorted and (not order_ties or is_increasing.all()):
        return slice(None)
    keys = np.zeros(len(y), dtype=np.uint64)
    for column_index, column in enumerate([y, *x.T]):
        _add_column_hash(np.ascontiguousarray(column, dtype=np.float64), column_index, keys)
    ranks = np.append(0, is_increasing).cumsum() if is_sorted else np.unique_inverse(ticks)[1]
    time_ranks = ranks.astype(np.uint64)
    time_bits = np.uint64(int(time_ranks.max()).bit_length() + 1)
    keys = (time_ranks << (np.uint64(64) - time_bits)) | (keys >> time_bits)
    order = np.argsort(keys)
    is_duplicate = keys[order[1:]] == keys[order[:-1]]
    if (weights[order[1:][is_duplicate]] != weights[order[:-1][is_duplicate]]).any():
        return np.lexsort((weights, keys))
    return order


def resample_rows(weights: Floats, frequency: Floats) -> Ints:
    """Draw rows by systematic sampling, as many as the effective sample size.

    Parameters
    ----------
    weights
        Each row's weight, including its frequency.
    frequency
        Each row's frequency weight.

    Returns
    -------
    Ints
        Row indices. Each row's count is within 1 of its expectation.

    Examples
    --------
    >>> resample_rows(np.array([1.0, 1.0, 2.0]), np.array([1.0, 1.0, 2.0])).tolist()
    [0, 1, 2, 2]
    """
    min_draw_count = min(frequency.sum(), _MIN_DRAW_COUNT)
    sample_size = max(compute_effective_sample_size(weights, frequency), min_draw_count)
    draw_count = round(min(sample_size, max(len(weights), _MAX_DRAW_COUNT)))
    cumulative_weights = np.cumsum(weights)
    offsets = np.arange(draw_count) + np.random.default_rng(SEED).random()
    points = offsets * (cumulative_weights[-1] / draw_count)
    return np.asarray(np.searchsorted(cumulative_weights, points))


def compute_effective_sample_size(weights: Floats, frequency: Floats) -> float:
    """Return Kish's sum(weights) ** 2 / sum(weights ** 2 / frequency); `weights` include it."""
    scaled = weights / weights.max()
    return float(scaled.sum() ** 2 / np.einsum("i,i", scaled, scaled / frequency))


@kernel
def _add_column_hash(column: Floats, column_index: int, keys: NDArray[np.uint64]) -> None:
    """Add a hash of each nonzero value, rounded to 32 mantissa bits, to `keys`. Shapes: (rows,)."""
    bits = column.view(np.uint64)
    for i in range(len(column)):
        if column[i] != 0:
            key = (bits[i] + np.uint64(1 << 19)) >> np.uint64(20)
            key = (key + (np.uint64(column_index) << np.uint64(44))) * np.uint64(0x9E3779B97F4A7C15)
            keys[i] += (key ^ (key >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
