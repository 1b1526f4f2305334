"""Least squares with one large categorical feature, in time linear in its number of categories.

A row has at most one of its indicators set, so the scatter among the indicators follows from their
means and is not accumulated. Their uncentered block of the normal equations is diagonal.
Eliminating it leaves a small system, the Schur complement, over the intercepts and the other
features.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import inline_helper, kernel_helper
from upweight.numerics.ldl import PIVOT_TOLERANCE, add_undecayed, compute_ridge_scale, solve_ldl
from upweight.numerics.moments import FIRST_FEATURE, TARGET, get_row_offset
from upweight.numerics.simd import Vector, broadcast_last_lane, load, select_greater, store

# One intercept for the lane's own rows, and one for the undecayed rows that it is shrunk towards.
_INTERCEPT_COUNT = 2
_LOOKAHEAD = 4  # `compute_block_moments` indexes `next_dense_column` this far past the last column


class IndicatorBlock(NamedTuple):
    """Which columns of the packed moments are indicators. Both arrays are empty if none is."""

    next_dense_column: Ints  # for each column, the first non-indicator column at or after it
    dense_columns: Ints  # the feature columns that are not indicators
    min_feature_count: int  # at earlier times, with fewer features, the dense solver is used

    @classmethod
    def from_features(
        cls, indicator_features: Sequence[int], feature_count: int, min_feature_count: int
    ) -> Self:
        """Create the block whose indicators have these indices among `feature_count` features."""
        columns = np.arange(FIRST_FEATURE + feature_count + _LOOKAHEAD)
        dense = np.delete(columns, FIRST_FEATURE + np.array(indicator_features))
        next_dense = dense[np.searchsorted(dense, columns)]
        return cls(next_dense, dense[FIRST_FEATURE:-_LOOKAHEAD], min_feature_count)


NO_INDICATOR_BLOCK = IndicatorBlock(np.empty(0, dtype=np.int64), np.empty(0, dtype=np.int64), 0)


@inline_helper
def count_skippable_columns(indicators: IndicatorBlock, feature_count: int) -> int:
    """Return how much of `next_dense_column` applies: none while the dense solver is in use."""
    return len(indicators.next_dense_column) if feature_count >= indicators.min_feature_count else 0


@inline_helper
def _load_shrunk_scatter(moments: Floats, j: int, k: int, undecayed_fraction: Vector) -> Vector:
    return add_undecayed(load(moments, get_row_offset(max(j, k)) + min(j, k)), undecayed_fraction)


@kernel_helper
def _build_indicator_row(
    moments: Floats,
    center: Floats,
    column: int,
    dense_columns: Ints,
    undecayed_fraction: Vector,
    ridge: Vector,
    out: Floats,
) -> Vector:
    """Write an indicator's equation (intercepts, dense columns, target); return 1 / diagonal."""
    weight_sum, mean = load(moments, 0), load(moments, get_row_offset(column)) + center[column]
    category_weight = weight_sum * mean
    store(out, 0, category_weight)
    store(out, 1, undecayed_fraction * broadcast_last_lane(category_weight))
    for a in range(len(dense_columns)):
        scatter = _load_shrunk_scatter(moments, column, dense_columns[a], undecayed_fraction)
        store(out, _INTERCEPT_COUNT + a, scatter)
    target_product = _load_shrunk_scatter(moments, column, TARGET, undecayed_fraction)
    store(out, _INTERCEPT_COUNT + len(dense_columns), target_product)
    ridge_scale = compute_ridge_scale(category_weight * (1.0 - mean), weight_sum)
    diagonal = category_weight + load(out, 1) + ridge * ridge_scale
    return select_greater(diagonal, 1e-280, 1.0 / diagonal, 0.0)


@kernel_helper
def solve_schur(
    moments: Floats,
    center: Floats,
    feature_count: int,
    indicators: IndicatorBlock,
    shrinkage: float,
    ridge: Vector,
    slopes: Floats,
    system: Floats,
    row: Floats,
    solution: Floats,
) -> None:
    """Write the `slopes` (feature_count, lanes) of `build_normal_equations` and `solve_ldl`.

    For the equations [[A, B'], [B, D]] [u, v] = [a, b], with D diagonal, it solves
    (A - B' D^-1 B) u = a - B' D^-1 b, and then v = D^-1 (b - B u). `system` (packed_size, lanes),
    `row` and `solution` (both feature_count + 2, lanes) are scratch.
    """
    dense_count, column_count = 0, FIRST_FEATURE + feature_count
    while (
        dense_count < len(indicators.dense_columns)
        and indicators.dense_columns[dense_count] < column_count
    ):
        dense_count += 1
    dense, size = indicators.dense_columns[:dense_count], _INTERCEPT_COUNT + dense_count
    weight_sum = load(moments, 0)
    fraction = shrinkage * weight_sum / broadcast_last_lane(weight_sum)

    for index in range(get_row_offset(size + 1)):
        store(system, index, 0.0)
    store(system, 0, weight_sum)
    store(system, get_row_offset(1) + 1, shrinkage * weight_sum)
    for a in range(dense_count):
        j, offset = dense[a], get_row_offset(_INTERCEPT_COUNT + a) + _INTERCEPT_COUNT
        for b in range(a + 1):
            store(system, offset + b, _load_shrunk_scatter(moments, j, dense[b], fraction))
        penalty = ridge * compute_ridge_scale(load(moments, get_row_offset(j) + j), weight_sum)
        store(system, offset + a, load(system, offset + a) + penalty)
        target_product = _load_shrunk_scatter(moments, j, TARGET, fraction)
        store(system, get_row_offset(size) + _INTERCEPT_COUNT + a, target_product)

    original_diagonal = solution
    for a in range(size):
        store(original_diagonal, a, load(system, get_row_offset(a) + a))
    for j in range(FIRST_FEATURE, column_count):
        if indicators.next_dense_column[j] != j:
            inverse = _build_indicator_row(moments, center, j, dense, fraction, ridge, row)
            for a in range(size + 1):
                scaled, offset = load(row, a) * inverse, get_row_offset(a)
                for b in range(a + 1):
                    store(system, offset + b, load(system, offset + b) - scaled * load(row, b))
    for a in range(size):  # a column that the indicators explain fully leaves only rounding error
        index = get_row_offset(a) + a
        diagonal, tolerance = load(system, index), PIVOT_TOLERANCE * load(original_diagonal, a)
        store(system, index, select_greater(diagonal, tolerance, diagonal, 0.0))

    solve_ldl(system, size, solution, row)
    for a in range(dense_count):
        store(slopes, dense[a] - FIRST_FEATURE, load(solution, _INTERCEPT_COUNT + a))
    for j in range(FIRST_FEATURE, column_count):
        if indicators.next_dense_column[j] != j:
            inverse = _build_indicator_row(moments, center, j, dense, fraction, ridge, row)
            remainder = load(row, size)
            for a in range(size):
                remainder = remainder - load(row, a) * load(solution, a)
            store(slopes, j - FIRST_FEATURE, remainder * inverse)


def fill_indicator_scatter(
    indicators: IndicatorBlock, weight_sum: Floats, mean: Floats, scatter: Floats
) -> None:
    """Write weight_sum * (diag(m) - m m') to the indicators' block of `scatter`.

    m is the indicators' part of `mean`. The arrays are those of `Moments`.
    """
    next_dense = indicators.next_dense_column
    indices = np.flatnonzero(next_dense != np.arange(len(next_dense))) - TARGET
    fractions = mean[:, indices]
    block = -(weight_sum[:, None] * fractions)[:, :, None] * fractions[:, None, :]
    diagonal = np.arange(len(indices))
    block[:, diagonal, diagonal] = weight_sum[:, None] * fractions * (1 - fractions)
    scatter[:, indices[:, None], indices] = block
