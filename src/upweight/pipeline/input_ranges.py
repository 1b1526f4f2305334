"""The range of each numeric input over a fit's history, and the limits of ordinary values.

With x(k) the k-th largest of n values and x(-k) the k-th smallest, the upper limit is

    x(3) + ((x(3) - x(-3)) / 2 + 4 * (x(3) - x(8))) * (1 + 50 / n)

and the lower one mirrors it. Two earlier outliers do not widen it, and a heavy tail does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, view_read_only
from upweight.base.jit import kernel, kernel_helper
from upweight.base.stored import ShapeChecker, stored
from upweight.numerics.simd import VECTOR_WIDTH, broadcast, load_vector, sum_lanes

_EXTREME_COUNT, _TRIMMED_COUNT = 8, 2
_RANGE_FACTOR, _TAIL_FACTOR = 0.5, 4.0
_MIN_VALUE_COUNT, _SMALL_SAMPLE_SIZE = 30, 50
_MANTISSA_STEPS = 2.0**11  # extremes are rounded outward, since a feature may be a lagged label
_BLOCK_SIZE, _TAIL_BLOCK_COUNT = 64, 16


@stored
@dataclass(frozen=True)
class InputRanges:
    """Merging is exact, so the result does not depend on chunks or updates."""

    names: list[str]
    extremes: Floats  # (2, columns, extremes): the smallest of x and of -x, ascending; NaN if none
    missing_counts: Floats  # (columns,)
    row_count: int

    @classmethod
    def from_frame(cls, frame: pl.DataFrame, names: Sequence[str]) -> Self:
        """Summarize the columns `names` of `frame`, except those that are not numeric."""
        columns = [frame.get_column(name) for name in names]
        columns = [each for each in columns if each.dtype.is_numeric() or each.dtype == pl.Null]
        arrays = [
            (each if isinstance(each.dtype, pl.Float64) else each.cast(pl.Float64)).to_numpy()
            for each in columns
        ]
        extremes = np.full((2, len(arrays), _EXTREME_COUNT), np.inf)
        missing_counts = [
            _find_extremes(view_read_only(np.ascontiguousarray(values)), *extremes[:, index])
            for index, values in enumerate(arrays)
        ]
        extremes[np.isinf(extremes)] = np.nan
        mantissa, exponent = np.frexp(extremes)
        return cls(
            [column.name for column in columns],
            np.ldexp(np.floor(mantissa * _MANTISSA_STEPS) / _MANTISSA_STEPS, exponent),
            np.array(missing_counts, dtype=np.float64),
            frame.height,
        )

    def merge_ranges(self, later: InputRanges) -> InputRanges:
        """Return the ranges of both sets of rows, for the columns of the first that has any."""
        if not self.row_count:
            return later
        extremes, counts = np.full(self.extremes.shape, np.nan), self.missing_counts.copy()
        positions = {name: index for index, name in enumerate(later.names)}
        shared = [index for index, name in enumerate(self.names) if name in positions]
        sources = [positions[self.names[index]] for index in shared]
        extremes[:, shared] = later.extremes[:, sources]
        counts[shared] += later.missing_counts[sources]
        extremes = np.sort(np.concatenate([self.extremes, extremes], axis=2))
        extremes = extremes[:, :, :_EXTREME_COUNT].copy()
        return InputRanges(self.names, extremes, counts, self.row_count + later.row_count)

    def compute_limits(self) -> tuple[Floats, Floats]:
        """Return the trimmed range and the limits, each (2, columns). NaN limits pass any value."""
        trimmed = self.extremes[:, :, _TRIMMED_COUNT]
        trimmed = np.where(trimmed.sum(axis=0) == 0, self.extremes[:, :, 0], trimmed)
        tail_widths, counts = (
            self.extremes[:, :, -1] - trimmed,
            self.row_count - self.missing_counts,
        )
        margins = _TAIL_FACTOR * tail_widths - _RANGE_FACTOR * trimmed.sum(axis=0)
        counts = np.where(counts < _MIN_VALUE_COUNT, np.nan, counts)
        limits = trimmed - margins * (1 + _SMALL_SAMPLE_SIZE / counts)
        return trimmed * [[1], [-1]], limits * [[1], [-1]]

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.extremes, 2, len(self.names), _EXTREME_COUNT)
        shapes.expect(self.missing_counts, len(self.names))


def create_empty_ranges() -> InputRanges:
    return InputRanges([], np.empty((2, 0, _EXTREME_COUNT)), np.empty(0), 0)


@kernel
def _find_extremes(values: Floats, smallest: Floats, negated_largest: Floats) -> int:
    """Merge `values` into two ascending arrays, and return how many are NaN.

    The last blocks come first, so that even under a trend few blocks hold an extreme.
    """
    block_count, missing_count = -(-len(values) // _BLOCK_SIZE), 0
    for k in range(block_count):
        index = k - min(_TAIL_BLOCK_COUNT, block_count)
        start = _BLOCK_SIZE * (index if index >= 0 else index + block_count)
        block, low, high = values[start : start + _BLOCK_SIZE], smallest[-1], -negated_largest[-1]
        if len(block) == _BLOCK_SIZE:
            excess = broadcast(0.0)  # NaN if any value is
            for v in range(_BLOCK_SIZE // VECTOR_WIDTH):
                vector = load_vector(block, v)
                excess = excess + np.maximum(np.maximum(low - vector, vector - high), 0.0)
            if sum_lanes(excess) == 0:
                continue
        for i in range(len(block)):
            missing_count += np.isnan(block[i])
            if block[i] < smallest[-1]:
                _insert_value(smallest, block[i])
            if -block[i] < negated_largest[-1]:
                _insert_value(negated_largest, -block[i])
    return missing_count


@kernel_helper
def _insert_value(ascending: Floats, value: float) -> None:
    """Insert `value` in order, dropping the last element."""
    index = len(ascending) - 1
    while index and ascending[index - 1] > value:
        ascending[index], index = ascending[index - 1], index - 1
    ascending[index] = value
