"""Replace a long run of rows by a few, on which any affine function can be learned and evaluated.

With p features, a compressed run has `2 * p + 3` rows:

- An origin: the point of the run's bounding box that is nearest to zero.
- p probes, each of which moves one feature from the origin to the far side of the box. With the
  origin, they determine an affine function's value at every row of the run. They have no weight.
- p + 2 surrogates with the run's weight sum, mean and scatter matrix, and so the same weighted sum
  of any quadratic function of the target and the features.

A run that has as many rows in the output as in the input is copied.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import kernel, kernel_helper
from upweight.numerics.moments import FIRST_FEATURE, TARGET, compute_block_moments, get_row_offset
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    broadcast,
    load_unaligned,
    prefetch,
    store,
)

MIN_RUN_ROWS = _TILE_ROWS = 4 * VECTOR_WIDTH  # four independent sums hide the multiply-add latency
_PIVOT_TOLERANCE = 1e-13  # relative to the diagonal; a smaller pivot is rounding error


class Runs(NamedTuple):
    """Rows, partitioned into runs."""

    x: Floats  # (feature_count, row_count)
    y: Floats
    weight: Floats
    offsets: Ints  # the first row of each run, then the row count


def count_compressed_rows(feature_count: int) -> int:
    """Return the number of rows in a compressed run."""
    return 2 * feature_count + 3


@kernel
def compress_runs(
    rows: Runs,
    first_run: int,
    stop_run: int,
    out: Runs,
    moments: Floats,
    tile: Floats,
    root: Floats,
) -> None:
    """Write the runs from `first_run` to `stop_run` to `out`, whose weights must be zero.

    Row r of `moments` (run_count, packed_size + column_count) receives the packed moments of run r,
    and then their center. `tile` is that of `MomentScratch`, and `root` (packed_size,) is scratch.
    """
    feature_count = len(rows.x)
    for run in range(first_run, stop_run):
        start, stop, out_start = rows.offsets[run], rows.offsets[run + 1], out.offsets[run]
        is_copied = out.offsets[run + 1] - out_start == stop - start
        for j in range(feature_count):
            values, out_values = rows.x[j, start:stop], out.x[j, out_start:]
            origin, probe = (0.0, 0.0) if is_copied else _find_probe_values(values, tile[0])
            for i in range(stop - start if is_copied else 1 + feature_count):
                out_values[i] = values[i] if is_copied else probe if i == 1 + j else origin
        for i in range(stop - start if is_copied else 0):
            out.y[out_start + i], out.weight[out_start + i] = (
                rows.y[start + i],
                rows.weight[start + i],
            )
        while stop > start + 1 and rows.weight[stop - 1] == 0:  # the last row becomes the center
            stop -= 1
        block, center = moments[run], moments[run, len(root) :]
        compute_block_moments(
            rows.x, rows.y, rows.weight, start, stop, feature_count, block, center, tile
        )
        if not is_copied:
            _write_surrogates(block, center, root, out, out_start + 1 + feature_count)


@kernel_helper
def _find_probe_values(values: Floats, scratch: Floats) -> tuple[float, float]:
    """Return the points of [min(values), max(values)] that are nearest to and farthest from 0."""
    last = len(values) - 2 * VECTOR_WIDTH
    lows = highs = second_lows = second_highs = broadcast(values[0])
    for start in range(0, len(values), 2 * VECTOR_WIDTH):
        first = load_unaligned(values, min(start, last))
        second = load_unaligned(values, min(start, last) + VECTOR_WIDTH)
        lows, second_lows = np.minimum(lows, first), np.minimum(second_lows, second)
        highs, second_highs = np.maximum(highs, first), np.maximum(second_highs, second)
    store(scratch, 0, np.minimum(lows, second_lows))
    store(scratch, 1, np.maximum(highs, second_highs))
    low = high = values[0]
    for lane in range(VECTOR_WIDTH):
        low, high = min(low, scratch[lane]), max(high, scratch[VECTOR_WIDTH + lane])
    return min(max(0.0, low), high), high if high > -low else low


@kernel_helper
def _write_surrogates(block: Floats, center: Floats, root: Floats, out: Runs, start: int) -> None:
    """Write the rows mean + sqrt(n / weight_sum) * L v, each with 1 / n of the weight.

    L L' is the scatter matrix of the n - 1 columns. The n vectors v are the vertices of a regular
    simplex with a zero mean and an identity scatter: e_i - (1 - s) / (n - 1), and -s, for
    s = 1 / sqrt(n).
    """
    count = len(center)
    scale = np.sqrt(count / block[0]) if block[0] > 0 else 0.0
    last_shift = 1 / np.sqrt(count)
    shift = (1 - last_shift) / (count - 1)
    for j in range(TARGET, count):
        row, row_sum = root[get_row_offset(j) :], 0.0
        for k in range(TARGET, j + 1):
            other, entry = root[get_row_offset(k) :], block[get_row_offset(j) + k]
            value = entry
            for i in range(np.uintp(TARGET), np.uintp(k)):
                value -= row[i] * other[i]
            if k < j:
                row[k] = value / other[k] if other[k] > 0 else 0.0
            else:
                row[k] = np.sqrt(value) if value > _PIVOT_TOLERANCE * entry else 0.0
            row_sum += row[k]
        values = out.y[start:] if j == TARGET else out.x[j - FIRST_FEATURE, start:]
        for i in range(count):
            vertex = (row[i] if TARGET <= i <= j else 0.0) - (shift if i else last_shift) * row_sum
            values[i] = center[j] + (block[get_row_offset(j)] + scale * vertex)
    for i in range(count):
        out.weight[start + i] = block[0] / count


@kernel
def expand_runs(
    rows: Runs,
    first_run: int,
    stop_run: int,
    compressed: Runs,
    values: Floats,
    slopes: Floats,
    out: Floats,
) -> None:
    """Evaluate affine functions at the rows of the runs from `first_run` to `stop_run`.

    `values` (function_count, compressed rows) holds them at `compressed`, and `out`
    (function_count, rows) receives them. `slopes` (function_count, feature_count) is scratch.
    """
    feature_count = len(rows.x)
    for run in range(first_run, stop_run):
        start, stop, first = rows.offsets[run], rows.offsets[run + 1], compressed.offsets[run]
        if compressed.offsets[run + 1] - first == stop - start:
            for k in range(len(values)):
                for i in range(stop - start):
                    out[k, start + i] = values[k, first + i]
            continue
        for j in range(feature_count):
            step = compressed.x[j, first + 1 + j] - compressed.x[j, first]
            for k in range(len(values)):
                slopes[k, j] = (values[k, first + 1 + j] - values[k, first]) / step if step else 0.0
        for tile_start in range(start, stop, _TILE_ROWS):
            row = min(tile_start, stop - _TILE_ROWS)
            for k in range(len(values)):
                a = b = c = d = broadcast(0.0)
                for j in range(np.uintp(0), np.uintp(feature_count)):
                    x, origin, slope = rows.x[j], compressed.x[j, np.uintp(first)], slopes[k, j]
                    prefetch(x, row + _TILE_ROWS + k % 2 * 2 * VECTOR_WIDTH)
                    prefetch(x, row + _TILE_ROWS + (k % 2 * 2 + 1) * VECTOR_WIDTH)
                    a = a + (load_unaligned(x, row) - origin) * slope
                    b = b + (load_unaligned(x, row + VECTOR_WIDTH) - origin) * slope
                    c = c + (load_unaligned(x, row + 2 * VECTOR_WIDTH) - origin) * slope
                    d = d + (load_unaligned(x, row + 3 * VECTOR_WIDTH) - origin) * slope
                tile, intercept = out[k, row:], values[k, first]
                store(tile, 0, a + intercept)
                store(tile, 1, b + intercept)
                store(tile, 2, c + intercept)
                store(tile, 3, d + intercept)
