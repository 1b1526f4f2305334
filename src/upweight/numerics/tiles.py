"""Kernel helpers for tiles: `TILE_ROWS` consecutive rows of a column, with one lane per row."""

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import inline_helper
from upweight.numerics.column_views import MIN_PADDED_COUNT
from upweight.numerics.simd import VECTOR_WIDTH, broadcast, load, load_unaligned, prefetch, store

TILE_ROWS = MIN_PADDED_COUNT
TILE_VECTORS = TILE_ROWS // VECTOR_WIDTH  # four sums hide the latency of a multiply-add
_PREFETCH_ROWS = 2 * TILE_ROWS


@inline_helper
def center_tiles(origin: Floats, offsets: Ints, start: int, point: Floats, out: Floats) -> None:
    """Write x - point to `out` (columns, vectors, lanes), for `ColumnViews` rows from `start`.

    In place, the columns can be unaligned and share cache sets, so a copy is faster to reread.
    """
    for j in range(np.uintp(0), np.uintp(len(point))):
        first, center = offsets[j] + start, point[j]
        for v in range(TILE_VECTORS):
            prefetch(origin, first + _PREFETCH_ROWS + v * VECTOR_WIDTH)
            centered = load_unaligned(origin, first + v * VECTOR_WIDTH) - center
            store(out, np.intp(j) * TILE_VECTORS + v, centered)


@inline_helper
def evaluate_tiles(x: Floats, coefficients: Floats, out: Floats) -> None:
    """Write coefficients[0] + coefficients[1:] @ x to the tile `out`."""
    a = b = c = d = broadcast(coefficients[0])
    for j in range(np.uintp(0), np.uintp(len(coefficients) - 1)):
        first, slope = np.intp(j) * TILE_VECTORS, coefficients[j + np.uintp(1)]
        a = a + load(x, first) * slope
        b = b + load(x, first + 1) * slope
        c = c + load(x, first + 2) * slope
        d = d + load(x, first + 3) * slope
    store(out, 0, a)
    store(out, 1, b)
    store(out, 2, c)
    store(out, 3, d)
