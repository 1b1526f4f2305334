"""Predict with weighted combinations of a trained model's experts."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.buffers import allocate_reusable
from upweight.base.jit import inline_helper, kernel
from upweight.base.parallel import get_thread_count, map_parallel
from upweight.families.base import Family
from upweight.families.binomial import Binomial
from upweight.numerics.column_views import ORIGIN, ColumnViews
from upweight.numerics.simd import VECTOR_WIDTH, allocate_vectors, compute_exp2_ratio, load, store
from upweight.numerics.tiles import TILE_ROWS, TILE_VECTORS, center_tiles, evaluate_tiles

_MIN_BOUNDED_WEIGHT = 1e-13  # a smaller weight changes a probability by about its rounding error
_MIN_TASK_SIZE = 800_000  # in multiply-adds, approximately
_LOG2_E = math.log2(math.e)
_MAX_SHARED_SHIFT = 2.0  # between the intercepts of neighbors that share an exponential


class _Members(NamedTuple):
    """The linear predictors of each combination: its weighted experts, or its classes."""

    offsets: Ints  # (combination_count + 1,)
    weights: Floats  # (member_count,)
    coefficients: Floats  # (member_count, 1 + feature_count)
    # Under the logit link, a member with the previous one's slopes reuses its exp(-predictor), and
    # multiplies it by this factor. The factor is 0 otherwise. Under other links, this is empty.
    factors: Floats


class _Tiles(NamedTuple):
    """Scratch memory."""

    x: Floats  # one tile per feature, centered
    predictors: Floats
    denominators: Floats
    means: Floats  # one tile per output


def predict_combinations(
    family: Family,
    x: Floats | ColumnViews,
    point: Floats,
    coefficients: Floats,
    expert_weights: Floats,
    combination_index: Ints,
    include_last: bool = False,
) -> Floats:
    """Return sum(weight * inverse_link(intercept + (x - point) @ slopes)) over the experts.

    With classes, return the softmax of the weighted sums of the linear predictors.

    Parameters
    ----------
    family
        Gives the inverse link.
    x : (row_count, feature_count), in column-major order
    point : (feature_count,)
    coefficients : ([class_count,] 1 + feature_count, expert_count)
    expert_weights : (combination_count, expert_count), with at most 63 combinations
    combination_index : (row_count,)
        -1 selects the last combination.
    include_last
        Whether to also predict every row with the last combination.

    Returns
    -------
    (1 + include_last, row_count[, class_count])
        Each row's prediction by its own combination comes first. It is finite only if every
        feature is.
    """
    columns = x if isinstance(x, ColumnViews) else ColumnViews.from_matrix(x)
    padded_count, has_classes = columns.padded_count, coefficients.ndim > 2
    output_count = len(coefficients) if has_classes else 1
    out = allocate_reusable(1 + include_last, output_count, padded_count)
    members = _list_members(family, coefficients, expert_weights)
    combination_index = pad_array(combination_index, padded_count)

    def predict_range(rows: tuple[int, int]) -> None:
        tiles = allocate_vectors(len(point) + 2 + output_count, TILE_VECTORS)
        features, others = tiles[: len(point)], tiles[len(point) :]
        scratch = _Tiles(features, others[0], others[1], others[2:])
        _predict_tiles(
            family, ORIGIN, columns.offsets, point, members, combination_index, rows, scratch, out
        )

    # A matrix is one batch of a part of the rows, and the parts already use the cores.
    size = padded_count * np.diff(members.offsets).max() * (len(point) + 10) * (columns is x)
    count = min(get_thread_count(), max(int(size) // _MIN_TASK_SIZE, 1), padded_count // TILE_ROWS)
    map_parallel(predict_range, [*pairwise(padded_count * k // count for k in range(count + 1))])
    out = out[..., : columns.row_count]
    return out.mT if has_classes else out[:, 0]


def _list_members(family: Family, coefficients: Floats, expert_weights: Floats) -> _Members:
    count, factors = len(expert_weights), np.empty(0)
    if family.is_quadratic or coefficients.ndim > 2:  # the combination is itself linear
        rows = np.einsum("...je,ce->c...j", coefficients, expert_weights, order="C")
        rows = rows.reshape(-1, rows.shape[-1])
        offsets = np.arange(0, len(rows) + 1, len(rows) // count)
        return _Members(offsets, np.ones(len(rows)), rows, factors)
    combinations, experts = (expert_weights > _MIN_BOUNDED_WEIGHT * family.is_bounded).nonzero()
    rows = np.ascontiguousarray(coefficients.T[experts])
    if isinstance(family, Binomial):
        changes, factors = rows[:-1] - rows[1:], np.zeros(len(rows))
        is_shared = ~changes[:, 1:].any(axis=1) & (np.abs(changes[:, 0]) < _MAX_SHARED_SHIFT)
        np.exp(changes[:, 0], out=factors[1:], where=is_shared)
        rows *= -_LOG2_E
    offsets = combinations.searchsorted(np.arange(count + 1))
    return _Members(offsets, expert_weights[combinations, experts], rows, factors)


@kernel
def _predict_tiles(
    family: Family,
    x: Floats,
    offsets: Ints,
    point: Floats,
    members: _Members,
    combination_index: Ints,
    rows: tuple[int, int],
    tiles: _Tiles,
    out: Floats,
) -> None:
    """See `predict_combinations`. `x` and `offsets` are `ColumnViews` of at least one tile.

    `out` is (1 + include_last, outputs, all rows), and `rows` is the range to write.
    """
    last, means = len(members.offsets) - 2, tiles.means
    for tile_start in range(rows[0], rows[1], TILE_ROWS):
        start = min(tile_start, rows[1] - TILE_ROWS)
        center_tiles(x, offsets, start, point, tiles.x)
        indices, query_bits = combination_index[start:], 0  # one bit per combination in the tile
        for i in range(TILE_ROWS):
            query_bits |= 1 << (indices[i] & 63)
        query_bits = query_bits & ((1 << 63) - 1) | (query_bits < 0) << last
        selected_bits = query_bits | (len(out) > 1) << last
        for combination in range(last, -1, -1):
            if not selected_bits >> combination & 1:
                continue
            first, stop = members.offsets[combination], members.offsets[combination + 1]
            if family.is_bounded and len(means) > 1:
                _compute_softmax(members, first, tiles)
            else:
                _sum_means(family, members, first, stop, tiles)
            # The first combination of a tile fills it, and each later one replaces its own rows.
            is_first = query_bits >> combination == 1
            for k in range(len(means)):
                selected = out[0, k, start:]
                for v in range(TILE_VECTORS):
                    mean = load(means, k * TILE_VECTORS + v)
                    if combination == last and len(out) > 1:
                        store(out[1, k, start:], v, mean)
                    if is_first:
                        store(selected, v, mean)
                for i in range(TILE_ROWS if query_bits >> combination > 1 else 0):
                    if indices[i] == combination:
                        selected[i] = means[k, i // VECTOR_WIDTH, i % VECTOR_WIDTH]


@inline_helper
def _sum_means(family: Family, members: _Members, first: int, stop: int, tiles: _Tiles) -> None:
    """Write the weighted sum of the means of the members `first` to `stop` to `tiles.means`."""
    x, predictors, denominators, sums = tiles
    is_logistic = family.is_bounded and len(members.factors) > 0
    for v in range(TILE_VECTORS):
        store(sums, v, 0.0)
    scale = 1.0
    for k in range(first, stop):
        weight, factor = members.weights[k], members.factors[k] if is_logistic else 0.0
        if k == first or not factor:
            evaluate_tiles(x, members.coefficients[k], predictors)
            scale = factor = 1.0
            for v in range(TILE_VECTORS if k == first and not family.is_quadratic else 0):
                store(sums, v, 0.0 * load(predictors, v))  # NaN if that is not finite
            for v in range(TILE_VECTORS if is_logistic else 0):
                odds, denominator = compute_exp2_ratio(load(predictors, v))
                store(predictors, v, odds)
                store(denominators, v, denominator)
        scale *= factor
        for v in range(TILE_VECTORS):
            if is_logistic:  # 1 / (1 + odds / denominator)
                denominator = load(denominators, v)
                mean = denominator / (denominator + scale * load(predictors, v))
            else:
                mean = family.apply_inverse_link(load(predictors, v))
            store(sums, v, load(sums, v) + weight * mean)
    for v in range(TILE_VECTORS):
        store(sums, v, np.minimum(load(sums, v), family.max_mean))


@inline_helper
def _compute_softmax(members: _Members, first: int, tiles: _Tiles) -> None:
    """Write the probabilities of the classes, which are the members from `first` on."""
    x, maxima, totals, means = tiles
    for v in range(TILE_VECTORS):
        store(maxima, v, -np.inf)
        store(totals, v, 0.0)
    for k in range(len(means)):
        evaluate_tiles(x, members.coefficients[first + k], means[k])
        for v in range(TILE_VECTORS):
            store(maxima, v, np.maximum(load(means[k], v), load(maxima, v)))
    for k in range(len(means)):
        for v in range(TILE_VECTORS):
            logit = load(means[k], v) - load(maxima, v)
            odds = np.exp(logit)
            store(means[k], v, odds)
            store(totals, v, load(totals, v) + (odds + 0.0 * logit))  # NaN unless finite
    for v in range(TILE_VECTORS):
        inverse = 1.0 / load(totals, v)
        for k in range(len(means)):
            store(means[k], v, load(means[k], v) * inverse)
