"""Sums of outer products of short rows, blocked so that the partial sums stay in registers."""

from typing import NamedTuple, Self

from upweight.base.arrays import Floats
from upweight.base.jit import kernel_helper
from upweight.numerics.simd import VECTOR_WIDTH, allocate_vectors, broadcast, load_vector, store

TILE_SIZE = 7 * VECTOR_WIDTH  # rows; an odd number of cache lines, to avoid conflict misses
_BLOCK_HEIGHT = 6  # with AVX2, these vectors fill 12 of the 16 registers


class GramScratch(NamedTuple):
    """A tile of rows, and their Gram matrix. Both are zero-padded by at least one block."""

    tile: Floats  # (TILE_SIZE, padded column)
    gram: Floats  # (padded column, padded column); only the lower triangle is complete

    @classmethod
    def allocate(cls, column_count: int) -> Self:
        vector_count = -(-(column_count + _BLOCK_HEIGHT - 1) // VECTOR_WIDTH)
        width = vector_count * VECTOR_WIDTH
        rows = allocate_vectors(TILE_SIZE + width, vector_count).reshape(-1, width)
        return cls(rows[:TILE_SIZE], rows[TILE_SIZE:])


@kernel_helper
def add_outer_products(
    scratch: GramScratch, row_count: int, column_count: int, is_first: bool
) -> None:
    """Add z z' to `gram` for each of the tile's first rows z. `is_first` overwrites it instead."""
    tile, gram = scratch
    for k in range((column_count + VECTOR_WIDTH - 1) // VECTOR_WIDTH):
        for j in range(k * VECTOR_WIDTH, column_count, _BLOCK_HEIGHT):
            a = b = c = d = e = f = broadcast(0.0)
            for i in range(row_count):
                values, factors = load_vector(tile[i], k), tile[i, j:]
                a, b, c = a + factors[0] * values, b + factors[1] * values, c + factors[2] * values
                d, e, f = d + factors[3] * values, e + factors[4] * values, f + factors[5] * values
            for offset, total in enumerate((a, b, c, d, e, f)):
                out = gram[j + offset]
                store(out, k, total if is_first else total + load_vector(out, k))
