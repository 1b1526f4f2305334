"""Weighted moments of (target, features) in packed form, and the kernels that merge them.

Packed moments are a lower triangle, row by row, over the columns 0 (constant), `TARGET` and
`FIRST_FEATURE` onwards. With o = `get_row_offset(j)`:

    packed[0]     = sum(w)
    packed[o]     = mean_j - center[j]
    packed[o + k] = sum(w * (z_j - mean_j) * (z_k - mean_k)),  1 <= k <= j

New features append rows, so zero-padded moments stay valid. `center` is a row of the latest data,
which keeps the means exact for values near 1e9. An entry is a vector (one half-life per lane) or,
in 1-D moments, a scalar.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import inline_helper, kernel_helper
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    Vector,
    absolute,
    allocate_vectors,
    broadcast,
    exp2,
    load,
    load_vector,
    select_greater,
    store,
    sum_lanes,
)

TARGET, FIRST_FEATURE = 1, 2
TARGET_MEAN = 1  # the packed index of row TARGET, column 0
MIN_BLOCK_ROWS = 6  # fewer rows merge faster one by one than as a block
TILE_ROWS = 20 * VECTOR_WIDTH  # rows centered at a time, so that they stay in cache
_FLUSH_THRESHOLD = 1e-290  # smaller values become zero, because denormal arithmetic is slow


class MomentScratch(NamedTuple):
    """Scratch arrays for merging rows into moments."""

    block: Floats  # (packed_size,): the moments of a block of rows
    unit_row: Floats  # (packed_size,): the moments of one row of weight 1, about itself
    center: Floats  # (column_count,): the center of that block or row
    deltas: Floats  # (column_count, lanes)
    tile: Floats  # (column_count, TILE_ROWS)


def allocate_moment_scratch(feature_count: int) -> MomentScratch:
    """Allocate scratch arrays for up to `feature_count` features."""
    packed_size, column_count = get_packed_size(feature_count), FIRST_FEATURE + feature_count
    unit_row = np.zeros(packed_size)
    unit_row[0] = 1
    return MomentScratch(
        block=np.zeros(packed_size),
        unit_row=unit_row,
        center=np.zeros(column_count),
        deltas=allocate_vectors(column_count),
        tile=allocate_vectors(column_count, TILE_ROWS // VECTOR_WIDTH).reshape(-1, TILE_ROWS),
    )


def get_packed_size(feature_count: int) -> int:
    """Return the number of entries in the packed moments of a target and its features."""
    return (feature_count + 2) * (feature_count + 3) // 2


@kernel_helper
def get_row_offset(row: int) -> int:
    """Return the index at which a row of a packed lower triangle starts."""
    return row * (row + 1) >> 1


@inline_helper
def _is_indicator(next_dense_column: Ints | None, column: int) -> bool:
    if next_dense_column is None:
        return False
    return len(next_dense_column) > 0 and next_dense_column[column] != column


@inline_helper
def _skip_indicators(next_dense_column: Ints | None, column: int, is_indicator_row: bool) -> int:
    if next_dense_column is None:
        return column
    return next_dense_column[column] if is_indicator_row else column


@kernel_helper
def merge_moments(
    moments: Floats,
    center: Floats,
    forgetting_factor: Vector,
    block: Floats,
    block_center: Floats,
    block_scale: Vector,
    is_single_row: bool,
    feature_count: int,
    deltas: Floats,
    next_dense_column: Ints | None = None,
) -> None:
    """Merge `block` into `moments` (packed_size, lanes), and move `center` to `block_center`.

    With a = forgetting_factor * weight_sum, b = block_scale * block_weight_sum and
    d = block_mean - mean:

        weight_sum = a + b
        mean       = block_mean - d * a / (a + b)
        scatter    = forgetting_factor * scatter + block_scale * block_scatter
                     + d d' * a * b / (a + b)

    A 1-D `block` enters every lane. With `is_single_row`, its scatter is zero and is not read.
    `deltas` (column_count, lanes) receives a * b / (a + b) at index 0, and then d. Entries between
    two indicator columns are skipped: see `upweight.numerics.schur`.
    """
    old_weight, new_weight = forgetting_factor * load(moments, 0), block_scale * load(block, 0)
    weight_sum = old_weight + new_weight
    old_fraction = select_greater(weight_sum, 0.0, old_weight / weight_sum, 0.0)
    cross_weight = old_fraction * new_weight
    store(moments, 0, weight_sum)
    store(deltas, 0, cross_weight)
    for j in range(TARGET, FIRST_FEATURE + feature_count):
        offset = get_row_offset(j)
        delta = (load(block, offset) + (block_center[j] - center[j])) - load(moments, offset)
        delta = select_greater(absolute(delta), _FLUSH_THRESHOLD, delta, 0.0)
        center[j] = block_center[j]
        store(deltas, j, delta)
        store(moments, offset, load(block, offset) - delta * old_fraction)
        weighted_delta = delta * cross_weight
        k, is_indicator_row = TARGET, _is_indicator(next_dense_column, j)
        while k <= j:
            value = forgetting_factor * load(moments, offset + k) + weighted_delta * load(deltas, k)
            if not is_single_row:
                value = value + block_scale * load(block, offset + k)
            value = select_greater(absolute(value), _FLUSH_THRESHOLD, value, 0.0)
            store(moments, offset + k, value)
            k = _skip_indicators(next_dense_column, k + 1, is_indicator_row)


@inline_helper
def load_row(x: Floats, y: Floats, row: int, feature_count: int, center: Floats) -> None:
    """Copy a row of `x` (features, rows) and `y` to `center`, to merge it as a `unit_row`."""
    center[TARGET] = y[row]
    for j in range(feature_count):
        center[FIRST_FEATURE + j] = x[j, row]


@kernel_helper
def compute_decay_factors(decay_rates: Vector, elapsed: float) -> tuple[Vector, Vector]:
    """Return `forgetting_factor` and `block_scale` for `merge_moments`.

    The older side is scaled by 2 ** (-decay_rates * |elapsed|), and the other by 1. A negative
    `elapsed` means that the block is the older side.
    """
    factor = exp2(decay_rates * -abs(elapsed))
    return (factor, broadcast(1.0)) if elapsed >= 0 else (broadcast(1.0), factor)


@kernel_helper
def compute_block_moments(
    x: Floats,
    y: Floats,
    weight: Floats,
    start: int,
    stop: int,
    feature_count: int,
    block: Floats,
    center: Floats,
    tile: Floats,
    next_dense_column: Ints | None = None,
) -> None:
    """Write the 1-D packed moments of rows `start:stop` to `block`, centered on the last row.

    `x` is (features, rows), and `tile` (column_count, TILE_ROWS) is scratch.
    """
    column_count, weights = FIRST_FEATURE + feature_count, weight[start:stop]
    block[0] = weight_sum = sum_values(weights)
    for j in range(TARGET, column_count):
        values = y[start:stop] if j == TARGET else x[j - FIRST_FEATURE, start:stop]
        center[j] = values[-1]
        deviation_sum = _sum_weighted_deviations(weights, values, values[-1])
        block[get_row_offset(j)] = deviation_sum / weight_sum if weight_sum > 0 else 0.0
    for tile_start in range(start, stop, TILE_ROWS):
        row_count = min(TILE_ROWS, stop - tile_start)
        root_weights, weights = tile[0], weight[tile_start:]
        for i in range(row_count):
            root_weights[i] = np.sqrt(weights[i])
        for j in range(TARGET, column_count):
            values = y[tile_start:] if j == TARGET else x[j - FIRST_FEATURE, tile_start:]
            scaled, origin, mean = tile[j], center[j], block[get_row_offset(j)]
            for i in range(row_count):
                scaled[i] = root_weights[i] * ((values[i] - origin) - mean)
            for i in range(row_count, min(row_count + VECTOR_WIDTH, TILE_ROWS)):
                scaled[i] = 0.0
            k, is_indicator_row = TARGET, _is_indicator(next_dense_column, j)
            while k <= j:
                products, offset = _compute_four_dots(tile, j, k, row_count), get_row_offset(j) + k
                for i in range(min(4, j + 1 - k)):
                    previous = block[offset + i] if tile_start > start else 0
                    block[offset + i] = products[i] + previous
                k = _skip_indicators(next_dense_column, k + 4, is_indicator_row)


@kernel_helper
def find_run_end(keys: Ints, start: int, stop: int) -> int:
    """Return the end of the run of equal `keys` that begins at `start`, at most `stop`."""
    key, end = keys[start], start + 1
    if keys[stop - 1] == key:  # probably a single run, which a branchless loop confirms faster
        remaining, differences = keys[end:stop], 0
        for i in range(len(remaining)):
            differences |= remaining[i] ^ key
        if not differences:
            return stop
    while keys[end] == key:
        end += 1
    return end


@inline_helper
def sum_values(values: Floats) -> float:
    """Sum a contiguous 1-D array with vector instructions."""
    vector_count, partial_sums = len(values) // VECTOR_WIDTH, broadcast(0.0)
    for i in range(vector_count):
        partial_sums = partial_sums + load_vector(values, i)
    total: float = sum_lanes(partial_sums) if vector_count else 0.0
    for i in range(vector_count * VECTOR_WIDTH, len(values)):
        total += values[i]
    return total


@kernel_helper
def _sum_weighted_deviations(weights: Floats, values: Floats, origin: float) -> float:
    vector_count, partial_sums = len(values) // VECTOR_WIDTH, broadcast(0.0)
    for i in range(vector_count):
        partial_sums = partial_sums + load_vector(weights, i) * (load_vector(values, i) - origin)
    total: float = sum_lanes(partial_sums)
    for i in range(vector_count * VECTOR_WIDTH, len(values)):
        total += weights[i] * (values[i] - origin)
    return total


@kernel_helper
def _compute_four_dots(
    tile: Floats, j: int, k: int, length: int
) -> tuple[float, float, float, float]:
    """Multiply tile row j by rows k to k + 3, clamped to j. Rows are zero-padded past `length`."""
    a, b, c, d = tile[k], tile[min(k + 1, j)], tile[min(k + 2, j)], tile[min(k + 3, j)]
    row = tile[j]
    sum_a = sum_b = sum_c = sum_d = broadcast(0.0)
    for i in range((length + VECTOR_WIDTH - 1) // VECTOR_WIDTH):
        values = load_vector(row, i)
        sum_a, sum_b = sum_a + values * load_vector(a, i), sum_b + values * load_vector(b, i)
        sum_c, sum_d = sum_c + values * load_vector(c, i), sum_d + values * load_vector(d, i)
    return sum_lanes(sum_a), sum_lanes(sum_b), sum_lanes(sum_c), sum_lanes(sum_d)
