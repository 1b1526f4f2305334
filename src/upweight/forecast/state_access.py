"""Kernel helpers that index per-series state: ring buffers and prefetching."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import inline_helper
from upweight.numerics.simd import VECTOR_WIDTH, prefetch

_PREFETCH_DISTANCE = 3  # rows
_MAX_PREFETCH_SIZE = 32 * VECTOR_WIDTH  # float64 values of one array


@inline_helper
def assume_nonnegative(index: int) -> int:
    """Return an `index` in [0, 2^32), in a form that compiles without negative-index handling."""
    return int(np.int64(np.uint32(index)))


@inline_helper
def find_ring_index(step: int, length: int) -> int:
    """Return step % length for a `step` that is not negative, with a faster, unsigned division."""
    return int(np.int64(np.uint32(step) % np.uint32(length)))


@inline_helper
def store_origin_state(ring: Floats, state: Floats, first_origin: int, step: int) -> int:
    """Copy `state` to the (horizon, value) `ring` for the origins in [first_origin, step).

    Return the index of the origin `step - 1`. Subtracting a lead gives that of the lead's origin.
    """
    newest = find_ring_index(step + len(ring) - 1, len(ring))
    for lead in range(min(step - max(first_origin, 0), len(ring))):
        entry = ring[newest - lead]
        for k in range(len(entry)):
            entry[k] = state[k]
    return newest


@inline_helper
def prefetch_upcoming_series(
    series: Ints, row: int, first: NDArray[Any], second: NDArray[Any], third: NDArray[Any]
) -> None:
    """Prefetch three arrays' entries for a series whose run starts a few rows after `row`."""
    later = assume_nonnegative(row) + _PREFETCH_DISTANCE
    if later < len(series) and series[later] != series[later - 1]:
        _prefetch_entry(first, series[later])
        _prefetch_entry(second, series[later])
        _prefetch_entry(third, series[later])


@inline_helper
def _prefetch_entry(array: NDArray[Any], index: int) -> None:
    """Prefetch the first 2 KB of `array[index]`, whose values have 8 bytes each."""
    size = array.strides[0] >> 3
    for line in range((min(size, _MAX_PREFETCH_SIZE) >> 3) + 1):
        prefetch(array, index * size + line * VECTOR_WIDTH)
