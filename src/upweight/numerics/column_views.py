"""Columns that kernels read where they are, without copying them into a matrix.

A kernel reads rows i to i + 7 of column j as `load_unaligned(origin, offsets[j] + i)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.jit import kernel
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    broadcast,
    load_unaligned,
    select_greater,
    sum_lanes,
)

MIN_PADDED_COUNT = 4 * VECTOR_WIDTH
ORIGIN = np.zeros(1)
_ORIGIN_ADDRESS = ORIGIN.ctypes.data


@dataclass(frozen=True)
class ColumnViews:
    """Float64 columns of `row_count` rows, each of which has `padded_count` readable values."""

    offsets: Ints  # (columns,): from `ORIGIN`, in elements
    row_count: int
    owners: object  # keeps the memory alive

    @classmethod
    def from_matrix(cls, x: Floats) -> Self:
        """View `x`, of shape (rows, columns). It is copied only if short or not column-major."""
        columns = pad_array(x.T, x.shape[1], max(len(x), MIN_PADDED_COUNT))
        columns = np.ascontiguousarray(columns, np.float64)
        offsets = _get_offset(columns) + columns.shape[1] * np.arange(len(columns))
        return cls(offsets, len(x), columns)

    @classmethod
    def from_arrays(cls, arrays: Sequence[Floats], row_count: int) -> Self:
        """View `arrays`, which each have `row_count` values."""
        if row_count < MIN_PADDED_COUNT or not all(_is_viewable(a, row_count) for a in arrays):
            return cls.from_matrix(np.array(arrays).reshape(len(arrays), row_count).T)
        return cls(np.array(list(map(_get_offset, arrays)), np.int64), row_count, arrays)

    @property
    def padded_count(self) -> int:
        return max(self.row_count, MIN_PADDED_COUNT)

    def is_inside(self, lower: Floats, upper: Floats) -> bool:
        """Return whether each column is strictly between its bounds, which excludes NaN."""
        return _is_inside(ORIGIN, self.offsets, self.row_count, lower, upper)


def _get_offset(array: Floats) -> int:
    return (array.ctypes.data - _ORIGIN_ADDRESS) // ORIGIN.itemsize


def _is_viewable(array: Floats, row_count: int) -> bool:
    flags, is_float = array.flags, array.dtype == ORIGIN.dtype
    return bool(is_float and flags.c_contiguous and flags.aligned and len(array) == row_count)


@kernel
def _is_inside(origin: Floats, offsets: Ints, row_count: int, lower: Floats, upper: Floats) -> bool:
    for j in range(len(offsets)):
        low, high, counts = lower[j], upper[j], broadcast(0.0)
        vector_count = row_count // VECTOR_WIDTH
        for v in range(vector_count):
            values = load_unaligned(origin, offsets[j] + v * VECTOR_WIDTH)
            is_below = select_greater(high, values, 1.0, 0.0)
            counts = counts + select_greater(values, low, is_below, 0.0)
        if sum_lanes(counts) < vector_count * VECTOR_WIDTH:
            return False
        # The last vector overlaps the others, or else has padding in its last lanes.
        values = load_unaligned(origin, offsets[j] + max(row_count - VECTOR_WIDTH, 0))
        is_below = select_greater(high, values, 1.0, 0.0)
        padding_count = max(VECTOR_WIDTH - row_count, 0) * (low < 0 < high)
        inside_count = sum_lanes(select_greater(values, low, is_below, 0.0)) - padding_count
        if inside_count < min(row_count, VECTOR_WIDTH):
            return False
    return True
