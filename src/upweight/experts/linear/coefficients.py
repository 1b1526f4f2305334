"""Kernels that solve for a model's coefficients, and predict with them.

`coefficients` is (shrinkage_count, 1 + feature_count, lanes), `point` is its reference point
(feature_count,), and `x` is (feature_count, row_count). An expert's linear predictor is

    coefficients[0] + (x - point) @ coefficients[1:]

Indices are cast to unsigned where that removes numba's check for negative ones from an inner loop.
"""

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.jit import inline_helper, kernel_helper
from upweight.experts.linear.state import (
    MAX_NARROW_FEATURES,
    KernelScratch,
    KernelSettings,
    KernelState,
)
from upweight.families.base import Family
from upweight.numerics.ldl import (
    MIN_PIVOT,
    PIVOT_TOLERANCE,
    build_normal_equations,
    compute_ridge_scale,
    project_moments,
    solve_ldl,
    substitute_backward,
    update_ldl,
)
from upweight.numerics.moments import FIRST_FEATURE, TARGET, get_row_offset
from upweight.numerics.schur import IndicatorBlock, count_skippable_columns, solve_schur
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    Vector,
    broadcast,
    broadcast_last_lane,
    load,
    make_pair,
    prefetch,
    select_greater,
    store,
    sum_lanes,
)
from upweight.online.snapshots import LIVE

_PREFETCH_ROWS = 32
_PREFETCH_OUTPUT_ROWS = 9


@inline_helper
def compute_linear_predictor(
    coefficients: Floats, point: Floats, x: Floats, row: int, shrinkage_index: int
) -> Vector:
    """Return one row's linear predictor for the eight experts of one shrinkage."""
    offset = shrinkage_index * (1 + len(point))
    value = load(coefficients, offset)
    for j in range(len(point)):
        centered = x[np.uintp(j), np.uintp(row)] - point[np.uintp(j)]
        value = value + centered * load(coefficients, offset + 1 + j)
    return value


@inline_helper
def write_linear_predictors(
    coefficients: Floats,
    point: Floats,
    x: Floats,
    start: int,
    stop: int,
    out: Floats,
    out_offset: int,
    out_stride: int,
) -> None:
    """Write the linear predictor of row `start + i` and shrinkage k to a vector of `out`.

    That vector's index is out_offset + i * out_stride + k. There is one shrinkage, or there are
    three, of which the last has the slopes of the first one's undecayed lane.
    """
    size = 1 + len(point)
    second_offset = size if len(coefficients) == 3 else 0
    if (stop - start) & 1:
        a = b = broadcast(0.0)
        for j in range(1, size):
            centered = x[np.uintp(j - 1), np.uintp(start)] - point[np.uintp(j - 1)]
            a = a + centered * load(coefficients, j)
            b = b + centered * load(coefficients, second_offset + j)
        _store_predictors(coefficients, second_offset, a, b, out, out_offset, out_stride)
        start, out_offset = start + 1, out_offset + out_stride
    if start < stop:
        _predict_row_pairs(coefficients, point, x, start, stop, out, out_offset, out_stride)


@inline_helper
def convert_rows_to_means(
    family: Family, out: Floats, offset: int, stride: int, row_count: int, shrinkage_count: int
) -> None:
    """Apply the inverse link, in place, to the output of `write_linear_predictors`."""
    if not family.is_quadratic:
        for index in range(offset, offset + row_count * stride, stride):
            for k in range(shrinkage_count):
                store(out, index + k, family.apply_inverse_link(load(out, index + k)))


@kernel_helper
def _predict_row_pairs(
    coefficients: Floats,
    point: Floats,
    x: Floats,
    start: int,
    stop: int,
    out: Floats,
    offset: int,
    stride: int,
) -> None:
    """Predict two rows at a time: four independent sums hide the multiply-add latency."""
    size = 1 + len(point)
    second_offset = size if len(coefficients) == 3 else 0
    for row in range(start, stop, 2):
        a0 = a1 = b0 = b1 = broadcast(0.0)
        for j in range(1, size):
            values, origin = x[np.uintp(j - 1)], point[np.uintp(j - 1)]
            x0, x1 = load(values, row) - origin, load(values, row + 1) - origin
            prefetch(values, row + _PREFETCH_ROWS)  # the hardware prefetcher tracks too few columns
            a, b = load(coefficients, j), load(coefficients, second_offset + j)
            a0, a1, b0, b1 = a0 + x0 * a, a1 + x1 * a, b0 + x0 * b, b1 + x1 * b
        _store_predictors(coefficients, second_offset, a0, b0, out, offset, stride)
        _store_predictors(coefficients, second_offset, a1, b1, out, offset + stride, stride)
        offset += 2 * stride


@inline_helper
def _store_predictors(
    coefficients: Floats,
    second_offset: int,
    a: Vector,
    b: Vector,
    out: Floats,
    offset: int,
    stride: int,
) -> None:
    """Store each shrinkage's predictor, given the slope terms `a` and `b` of the first two."""
    store(out, offset, load(coefficients, 0) + a)
    if second_offset:
        store(out, offset + 1, load(coefficients, second_offset) + b)
        store(out, offset + 2, load(coefficients, 2 * second_offset) + broadcast_last_lane(a))
        for k in range(3):
            prefetch(out, VECTOR_WIDTH * (offset + _PREFETCH_OUTPUT_ROWS * stride + k))


@inline_helper
def solve_slopes(
    settings: KernelSettings,
    state: KernelState,
    model: int,
    feature_count: int,
    projection: Floats,
    indicators: IndicatorBlock,
    scratch: KernelScratch,
) -> None:
    """Write every expert's slopes to a model's live coefficients.

    The equations are those of `build_normal_equations`, with ridge / row_count as the penalty. If
    `projection` (component_count, feature_count) has rows, they are solved on the components, and
    the slopes are `projection.T @ component_slopes`.
    """
    moments, coefficients = state.moments[model], state.coefficients[LIVE, model]
    shrinkages, row_count = settings.shrinkages, state.counters[model].row_count
    use_schur = count_skippable_columns(indicators, feature_count) > 0
    if (
        len(shrinkages) > 1
        and feature_count <= MAX_NARROW_FEATURES
        and not (use_schur or len(projection))
    ):
        # Inlined, because passing every array to a function costs as much as a small solve.
        # A small factorization is latency-bound, so two of them run interleaved.
        systems = scratch.factors[0], scratch.factors[1]
        ridges = make_pair(load(settings.ridge, 0), load(settings.ridge, 1)) * (1 / row_count)
        shrinkage_pair = make_pair(0.0, shrinkages[1])
        build_normal_equations(moments, feature_count, shrinkage_pair, ridges, systems)
        slopes = coefficients[0, 1:], coefficients[1, 1:]
        solve_ldl(systems, feature_count, slopes, (scratch.merging.deltas, scratch.slopes))
        _copy_undecayed_slopes(coefficients)
    else:
        solve_separately(
            settings,
            moments,
            state.centers[model],
            row_count,
            feature_count,
            projection,
            indicators,
            coefficients,
            scratch,
        )


@inline_helper
def _copy_undecayed_slopes(coefficients: Floats) -> None:
    """Write the slopes of the third shrinkage, which is infinite, if there is one."""
    size = coefficients.shape[1]
    for j in range(1, size if len(coefficients) == 3 else 0):
        store(coefficients, 2 * size + j, broadcast_last_lane(load(coefficients, j)))


@kernel_helper
def update_slopes(
    settings: KernelSettings,
    moments: Floats,
    row_count: float,
    forgetting_factor: Vector,
    feature_count: int,
    coefficients: Floats,
    deltas: Floats,
    factors: Floats,
    update_rows: Floats,
) -> bool:
    """Add the row that was just merged to the factors of `solve_slopes`, and write the slopes.

    `deltas` is the output of `merge_moments`. The scatter's update is exact. The shrinkage and the
    ridge must not decay with it, so each pivot becomes

        f * pivot + (1 - f) * (shrinkage * (w / w_inf) * undecayed pivot + ridge * D)

    with f = `forgetting_factor`. That pulls toward the current slopes, until the next factorization
    restores the exact equations. Return False if a dropped column has gained variance, in which
    case a factorization must follow.
    """
    systems = factors[0], factors[1]
    rows, gains = (update_rows[0], update_rows[1]), (update_rows[2], update_rows[3])
    weight_sum, cross_weight = load(moments, 0), load(deltas, 0)
    fraction = settings.shrinkages[1] * weight_sum / broadcast_last_lane(weight_sum)
    min_pivot, is_gained = broadcast(1.0), broadcast(0.0)
    for j in range(feature_count):
        index, variance = (
            _get_diagonal_index(j),
            load(moments, _get_diagonal_index(FIRST_FEATURE + j)),
        )
        scale = compute_ridge_scale(variance, weight_sum) * (1 / row_count)
        undecayed_pivot = broadcast_last_lane(load(factors[0], index))
        for k in range(2):
            pivot, prior = load(factors[k], index), load(settings.ridge, k) * scale
            prior = prior + fraction * undecayed_pivot if k else prior
            decayed = forgetting_factor * pivot + (1.0 - forgetting_factor) * prior
            decayed = select_greater(np.minimum(pivot, decayed), MIN_PIVOT, decayed, 0.0)
            store(factors[k], index, decayed)
            min_pivot = np.minimum(min_pivot, decayed)
            store(rows[k], j, load(deltas, FIRST_FEATURE + j))
    store(rows, feature_count, load((deltas, deltas), TARGET))
    store(gains[0], 0, cross_weight)
    store(gains[1], 0, cross_weight * (1.0 + fraction))
    update_ldl(systems, feature_count, load(gains, 0), rows, gains)
    substitute_backward(systems, feature_count, (coefficients[0, 1:], coefficients[1, 1:]))
    _copy_undecayed_slopes(coefficients)
    has_dropped_column = sum_lanes(select_greater(min_pivot, 0.0, 0.0, 1.0)) > 0
    for j in range(feature_count if has_dropped_column else 0):
        limit = PIVOT_TOLERANCE * load(moments, _get_diagonal_index(FIRST_FEATURE + j)) + MIN_PIVOT
        for k in range(2):
            value, pivot = load(rows[k], j), load(factors[k], _get_diagonal_index(j))
            variance = select_greater(pivot, 0.0, 0.0, cross_weight * value * value)
            is_gained = select_greater(variance, limit, 1.0, is_gained)
    return bool(sum_lanes(is_gained) == 0)


@inline_helper
def _get_diagonal_index(row: int) -> int:
    return get_row_offset(row) + row


@kernel_helper
def solve_separately(
    settings: KernelSettings,
    moments: Floats,
    center: Floats,
    row_count: float,
    feature_count: int,
    projection: Floats,
    indicators: IndicatorBlock,
    coefficients: Floats,
    scratch: KernelScratch,
) -> None:
    """Write the slopes of `solve_slopes` to `coefficients`, one factorization at a time."""
    system, slopes, work = scratch.system, scratch.slopes, scratch.merging.deltas
    size, component_count = coefficients.shape[1], len(projection)
    if component_count:
        project_moments(moments, size - 1, projection, scratch.second_system, work)
    for k in range(len(settings.shrinkages)):
        shrinkage, ridge = settings.shrinkages[k], load(settings.ridge, k) * (1 / row_count)
        if shrinkage == np.inf:
            continue
        if count_skippable_columns(indicators, feature_count):
            solve_schur(
                moments,
                center,
                feature_count,
                indicators,
                shrinkage,
                ridge,
                slopes,
                system,
                work,
                scratch.second_system,
            )
        else:
            source = scratch.second_system if component_count else moments
            unknown_count = component_count or feature_count
            build_normal_equations(source, unknown_count, shrinkage, ridge, system)
            solve_ldl(system, unknown_count, slopes, work)
        for j in range(size - 1 if component_count else feature_count):
            slope = broadcast(0.0) if component_count else load(slopes, j)
            for component in range(component_count):
                slope = slope + projection[component, j] * load(slopes, component)
            store(coefficients, k * size + 1 + j, slope)
    _copy_undecayed_slopes(coefficients)


@inline_helper
def update_intercepts(
    moments: Floats, center: Floats, feature_count: int, coefficients: Floats, point: Floats
) -> None:
    """Move `point` to the moments' center, and make each expert pass through its lane's mean."""
    size = 1 + len(point)
    second_offset = size if len(coefficients) == 3 else 0
    a = b = c = load(moments, get_row_offset(TARGET))
    for j in range(feature_count):
        point[j] = center[FIRST_FEATURE + j]
        mean = load(moments, get_row_offset(FIRST_FEATURE + j))
        a = a - load(coefficients, 1 + j) * mean
        b = b - load(coefficients, second_offset + 1 + j) * mean
        c = c - load(coefficients, 2 * second_offset + 1 + j) * mean
    store(coefficients, 0, a + center[TARGET])
    store(coefficients, second_offset, b + center[TARGET])
    store(coefficients, 2 * second_offset, c + center[TARGET])
