"""Least-squares slopes from packed moments, one system per SIMD lane.

A `system` is a packed lower triangle of vectors: the matrix over the features, followed by the
right-hand side as one more row.
"""

from upweight.base.arrays import Floats
from upweight.base.jit import inline_helper, kernel_helper
from upweight.numerics.moments import FIRST_FEATURE, TARGET, get_row_offset
from upweight.numerics.simd import (
    ArrayOrPair,
    Vector,
    broadcast,
    broadcast_last_lane,
    load,
    select_greater,
    store,
)

# A column is dropped if earlier columns explain all but this fraction of its variance.
PIVOT_TOLERANCE = 1e-10
MIN_PIVOT = 1e-300
# An outlier stays in the undecayed variance permanently, so the ridge uses at most this multiple of
# the lane's own variance.
_MAX_VARIANCE_RATIO = 100.0


@inline_helper
def compute_ridge_scale(sum_of_squares: Vector, weight_sum: Vector) -> Vector:
    """Return min(S_inf, 100 * S * w_inf / w), where `inf` is the last lane, which is undecayed."""
    limit = sum_of_squares * (_MAX_VARIANCE_RATIO * broadcast_last_lane(weight_sum) / weight_sum)
    undecayed = broadcast_last_lane(sum_of_squares)
    return select_greater(undecayed, limit, limit, undecayed)


@inline_helper
def add_undecayed(value: Vector, fraction: Vector) -> Vector:
    """Add `fraction` times the last lane, which is undecayed, to each lane."""
    return value + fraction * broadcast_last_lane(value)


@kernel_helper
def build_normal_equations(
    moments: Floats, feature_count: int, shrinkage: Vector, ridge: Vector, system: ArrayOrPair
) -> None:
    """Write S + shrinkage * (w / w_inf) * S_inf + ridge * D to `system`, for each lane.

    S and w are the lane's scatter matrix and weight sum in `moments` (packed_size, lanes). S_inf
    and w_inf are those of the last lane, which must be undecayed. D is diagonal, from
    `compute_ridge_scale`. The right-hand side is shrunk in the same way. For a pair of systems,
    `shrinkage` and `ridge` are pairs.
    """
    weight_sum = load(moments, 0)
    fraction = shrinkage * (weight_sum / broadcast_last_lane(weight_sum))
    for j in range(feature_count):
        source, target = get_row_offset(FIRST_FEATURE + j) + FIRST_FEATURE, get_row_offset(j)
        for k in range(j):
            store(system, target + k, add_undecayed(load(moments, source + k), fraction))
        variance = load(moments, source + j)
        penalty = ridge * compute_ridge_scale(variance, weight_sum)
        store(system, target + j, add_undecayed(variance, fraction) + penalty)
        target_product = load(moments, source - FIRST_FEATURE + TARGET)
        store(system, get_row_offset(feature_count) + j, add_undecayed(target_product, fraction))


@kernel_helper
def solve_ldl(
    system: ArrayOrPair, feature_count: int, slopes: ArrayOrPair, scratch: ArrayOrPair
) -> None:
    """Factorize `system` as L D L' in place, and write its solution to `slopes`.

    `slopes` and `scratch` are (feature_count, lanes). A column whose pivot is below
    `PIVOT_TOLERANCE` times its diagonal gets a zero slope and a zero in D.

    Rows are factorized three at a time, so that each earlier row is read from memory once for all
    three. Until a row is complete it holds L D, and `scratch` holds 1 / D.
    """
    for first in range((feature_count + 1) % 3 - 3, feature_count + 1, 3):
        a, b, c = get_row_offset(first), get_row_offset(first + 1), get_row_offset(first + 2)
        for j in range(1, first):
            offset = get_row_offset(j)
            sum_a, sum_b, sum_c = load(system, a + j), load(system, b + j), load(system, c + j)
            for k in range(j):
                entry = load(system, offset + k)
                sum_a = sum_a - entry * load(system, a + k)
                sum_b = sum_b - entry * load(system, b + k)
                sum_c = sum_c - entry * load(system, c + k)
            store(system, a + j, sum_a)
            store(system, b + j, sum_b)
            store(system, c + j, sum_c)
        for i in range(max(first, 0), first + 3):
            a = get_row_offset(i)
            for j in range(max(first, 1), i):
                offset, total = get_row_offset(j), load(system, a + j)
                for k in range(j):
                    total = total - load(system, offset + k) * load(system, a + k)
                store(system, a + j, total)
            pivot = diagonal = load(system, a + i if i < feature_count else 0)
            for k in range(i):
                product = load(system, a + k)
                entry = product * load(scratch, k)
                store(system, a + k, entry)
                pivot = pivot - entry * product
            if i < feature_count:
                limit = PIVOT_TOLERANCE * diagonal + MIN_PIVOT
                store(system, a + i, select_greater(pivot, limit, pivot, 0.0))
                store(scratch, i, select_greater(pivot, limit, 1.0 / pivot, 0.0))
    substitute_backward(system, feature_count, slopes)


@inline_helper
def substitute_backward(system: ArrayOrPair, feature_count: int, slopes: ArrayOrPair) -> None:
    """Write the solution of a factorized `system` to `slopes` (feature_count, lanes)."""
    for j in range(feature_count):
        store(slopes, j, load(system, get_row_offset(feature_count) + j))
    # Two rows at a time, which halves the stores.
    for j in range(feature_count - 1, 0, -2):
        offset, previous_offset, slope = get_row_offset(j), get_row_offset(j - 1), load(slopes, j)
        previous_slope = load(slopes, j - 1) - slope * load(system, offset + j - 1)
        store(slopes, j - 1, previous_slope)
        for k in range(j - 1):
            value = load(slopes, k) - slope * load(system, offset + k)
            store(slopes, k, value - previous_slope * load(system, previous_offset + k))


@inline_helper
def update_ldl(
    system: ArrayOrPair, feature_count: int, weight: Vector, row: ArrayOrPair, gains: ArrayOrPair
) -> None:
    """Add weight * z z' to a factorized `system`, by method C1 of Gill et al. (1974).

    `row` (feature_count + 1, lanes) holds z, the features and then the target, and is overwritten
    by inverse(L) z. `gains` (feature_count, lanes) is scratch. A zero in D stays zero.
    """
    for i in range(feature_count + 1):
        offset, value = get_row_offset(i), load(row, i)
        for j in range(i):
            entry = load(system, offset + j)
            value = value - load(row, j) * entry
            store(system, offset + j, entry + load(gains, j) * value)
        store(row, i, value)
        if i < feature_count:
            pivot = load(system, offset + i)
            gain = select_greater(pivot, 0.0, weight * value, 0.0)
            updated_pivot = pivot + gain * value
            inverse = 1.0 / select_greater(pivot, 0.0, updated_pivot, 1.0)
            store(system, offset + i, updated_pivot)
            store(gains, i, gain * inverse)
            weight = select_greater(pivot, 0.0, weight * pivot * inverse, weight)


@kernel_helper
def project_moments(
    moments: Floats, feature_count: int, projection: Floats, out: Floats, scratch: Floats
) -> None:
    """Write the weight sum and scatter of the features `projection @ x` to the moments `out`.

    With P = `projection` (component_count, feature_count), that scatter is P S P', and P s with
    the target. Means are not written. `scratch` is (feature_count, lanes).
    """
    store(out, 0, load(moments, 0))
    for a in range(len(projection)):
        out_offset = get_row_offset(FIRST_FEATURE + a)
        target_product = broadcast(0.0)
        for k in range(feature_count):
            store(scratch, k, 0.0)
        for j in range(feature_count):
            loading, offset = projection[a, j], get_row_offset(FIRST_FEATURE + j)
            if loading == 0:
                continue
            target_product = target_product + loading * load(moments, offset + TARGET)
            for k in range(feature_count):
                index = offset + k if k <= j else get_row_offset(FIRST_FEATURE + k) + j
                store(scratch, k, load(scratch, k) + loading * load(moments, FIRST_FEATURE + index))
        store(out, out_offset + TARGET, target_product)
        for b in range(a + 1):
            total = broadcast(0.0)
            for k in range(feature_count):
                if projection[b, k] != 0:
                    total = total + projection[b, k] * load(scratch, k)
            store(out, out_offset + FIRST_FEATURE + b, total)
