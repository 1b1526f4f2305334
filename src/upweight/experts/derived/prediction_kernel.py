"""The terms of the structure stage that read a query's features or predictions, in one pass."""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.experts.derived.assembly import ExpertTerms, compute_expert, compute_offset
from upweight.experts.derived.autoregressive import compute_scale_columns
from upweight.experts.derived.static import compute_powers
from upweight.families.base import Family
from upweight.numerics.simd import VECTOR_WIDTH, Vector, load, load_unaligned, select_greater, store
from upweight.numerics.tiles import TILE_ROWS, TILE_VECTORS, center_tiles, evaluate_tiles

POWER_COUNT, SCALE_COLUMN_COUNT = 3, 4
_BASE, _UNDECAYED, _TRENDING, _STATIONARY, _OFFSET, _OWN, _SUM, _CORRECTION = range(8)
SCRATCH_TILE_COUNT = _CORRECTION + 1
_compute_expert, _compute_offset = inline_helper(compute_expert), inline_helper(compute_offset)
_compute_powers = inline_helper(compute_powers)
_compute_scale_columns = inline_helper(compute_scale_columns)


class Coefficients(NamedTuple):
    """What every query shares. Each row of a matrix starts with an intercept.

    An output is the holiday effect, or else one of `experts`.
    """

    experts: Ints
    reference: float  # as in `Layout`
    feature_references: Floats  # (columns,); zero for a column that is not centred
    curve_range: Floats  # (2, features that have curves)
    wave_feature_count: int
    max_predictor: float
    max_deviation: float
    # One row, or two if the stationary prediction differs. The columns are the features, the block
    # "undecayed", and then "squares", "curves" and "hour:features" if they are in use.
    static: Floats
    # One row per output. The columns are the features, `compute_scale_columns`, and the labels.
    regressions: Floats
    changes: Floats  # (outputs, 1 + columns): the slopes of the features within the block "changes"
    term_counts: Ints  # (outputs,): 0 for neither of those two, 1 for `regressions`, or 2 for both


class QueryTerms(NamedTuple):
    """Arrays of shape (terms, queries), or (terms, `TILE_ROWS`) if all queries share the values."""

    prediction: Floats  # one row: the base model's mean
    undecayed: Floats  # the same without decay
    static: Floats  # the static terms of the time, per row of `Coefficients.static`
    waves: Floats  # of the hour
    labels: Floats
    # Per output: its mean level, or its regression's terms that are not in `Coefficients`.
    constants: Floats
    change_offsets: Floats  # per output; NaN for a new group, which has no changes
    weights: Floats  # per expert
    # One row each, as in `Components`:
    extrapolation: Floats
    latest: Floats
    correlation: Floats
    validity: Floats


def count_design_tiles(coefficients: Coefficients, terms: QueryTerms) -> int:
    """Return a bound on the tiles of `design` that `add_corrections` reads or writes."""
    static_count = POWER_COUNT * coefficients.curve_range.shape[1]
    static_count += len(terms.waves) * coefficients.wave_feature_count
    written_count = len(coefficients.feature_references) + SCALE_COLUMN_COUNT
    written_count += max(static_count, len(terms.labels))
    return max(written_count, coefficients.static.shape[1], coefficients.regressions.shape[1])


@kernel
def add_corrections(
    family: Family,
    origin: Floats,
    offsets: Ints,
    coefficients: Coefficients,
    terms: QueryTerms,
    design: Floats,
    tiles: Floats,
    out: Floats,
) -> None:
    """Write prediction + sum(weight * (inverse_link(expert) - prediction)) to `out` (queries,).

    `origin` and `offsets` are the features' `ColumnViews`. `design` and `tiles` are scratch
    memory, of `count_design_tiles` and `SCRATCH_TILE_COUNT` tiles.
    """
    for tile_start in range(0, len(out), TILE_ROWS):
        start = min(tile_start, len(out) - TILE_ROWS)
        center_tiles(origin, offsets, start, coefficients.feature_references, design)
        _predict_static(family, coefficients, terms, start, design, tiles)
        _write_regression_design(family, coefficients, terms, start, design, tiles)
        _predict_output(coefficients, terms, start, 0, design, tiles)
        for v in range(TILE_VECTORS):
            row = start + v * VECTOR_WIDTH
            latest, correlation = _read(terms.latest, 0, row), _read(terms.correlation, 0, row)
            store(tiles[_OFFSET], v, _compute_offset(load(tiles[_OWN], v), latest, correlation))
            store(tiles[_CORRECTION], v, _read(terms.prediction, 0, row))
        for k in range(len(coefficients.experts)):
            _predict_output(coefficients, terms, start, k + 1, design, tiles)
            for v in range(TILE_VECTORS):
                row = start + v * VECTOR_WIDTH
                predictor = _compute_expert(
                    coefficients.experts[k], _read_terms(terms, row, tiles, v), load(tiles[_OWN], v)
                )
                deviation = family.apply_inverse_link(predictor) - _read(terms.prediction, 0, row)
                correction = _read(terms.weights, k, row) * _zero_nonfinite(deviation)
                store(tiles[_CORRECTION], v, load(tiles[_CORRECTION], v) + correction)
        for v in range(TILE_VECTORS):
            store(out[start:], v, load(tiles[_CORRECTION], v))


@inline_helper
def _predict_static(
    family: Family,
    coefficients: Coefficients,
    terms: QueryTerms,
    start: int,
    design: Floats,
    tiles: Floats,
) -> None:
    """Write the tiles `_BASE` to `_STATIONARY`. `design` starts with the centred features."""
    column, curve_count = len(coefficients.feature_references), coefficients.curve_range.shape[1]
    for k in range(_BASE, _UNDECAYED + 1):
        means = terms.prediction if k == _BASE else terms.undecayed
        for v in range(TILE_VECTORS):
            predictor = family.apply_link(_read(means, 0, start + v * VECTOR_WIDTH))
            store(tiles[k], v, _clip(predictor, coefficients.max_predictor))
    for v in range(TILE_VECTORS):
        difference = coefficients.reference - load(tiles[_UNDECAYED], v)
        store(design[column], v, _zero_nonfinite(difference))
    for j in range(curve_count):
        low, high = coefficients.curve_range[0, j], coefficients.curve_range[1, j]
        for v in range(TILE_VECTORS):
            x, first = load(design[j], v), column + 1 + j
            square, cube, fourth = _compute_powers(x, np.minimum(np.maximum(x, low), high))
            store(design[first], v, square)
            store(design[first + curve_count], v, cube)
            store(design[first + 2 * curve_count], v, fourth)
    column += 1 + POWER_COUNT * curve_count
    for k in range(len(terms.waves)):
        for j in range(coefficients.wave_feature_count):
            for v in range(TILE_VECTORS):
                wave = _read(terms.waves, k, start + v * VECTOR_WIDTH)
                store(design[column], v, wave * load(design[j], v))
            column += 1
    for k in range(len(coefficients.static)):
        evaluate_tiles(design, coefficients.static[k], tiles[_SUM])
        for v in range(TILE_VECTORS):
            deviation = load(tiles[_SUM], v) + _read(terms.static, k, start + v * VECTOR_WIDTH)
            static = load(tiles[_UNDECAYED], v) + _clip(deviation, coefficients.max_deviation)
            store(tiles[_TRENDING + k], v, static)
            store(tiles[_STATIONARY], v, static)


@inline_helper
def _write_regression_design(
    family: Family,
    coefficients: Coefficients,
    terms: QueryTerms,
    start: int,
    design: Floats,
    tiles: Floats,
) -> None:
    """Write the columns of `coefficients.regressions` that follow the features."""
    first = len(coefficients.feature_references)
    for v in range(TILE_VECTORS):
        trending = load(tiles[_TRENDING], v)
        columns = _compute_scale_columns(
            trending,
            load(tiles[_STATIONARY], v),
            load(tiles[_UNDECAYED], v),
            load(tiles[_BASE], v),
            coefficients.reference,
        )
        for j in range(SCALE_COLUMN_COUNT):
            store(design[first + j], v, _zero_nonfinite(columns[j]))
        if len(terms.labels):
            store(tiles[_SUM], v, family.apply_inverse_link(trending))
    for j in range(len(terms.labels)):
        for v in range(TILE_VECTORS):  # as `compare_labels`
            label = _read(terms.labels, j, start + v * VECTOR_WIDTH)
            midpoint = family.apply_link(0.5 * (label + load(tiles[_SUM], v)))
            difference = 2.0 * (midpoint - load(tiles[_TRENDING], v))
            store(design[first + SCALE_COLUMN_COUNT + j], v, _zero_nonfinite(difference))


@kernel_helper
def _predict_output(
    coefficients: Coefficients,
    terms: QueryTerms,
    start: int,
    output: int,
    design: Floats,
    tiles: Floats,
) -> None:
    """Write the mean level or the autoregression's deviation of `output` to the tile `_OWN`."""
    own, sums, term_count = tiles[_OWN], tiles[_SUM], coefficients.term_counts[output]
    for v in range(TILE_VECTORS):
        store(own, v, _read(terms.constants, output, start + v * VECTOR_WIDTH))
    if term_count > 1:
        evaluate_tiles(design, coefficients.changes[output], sums)
        for v in range(TILE_VECTORS):
            change = load(sums, v) - _read(terms.change_offsets, output, start + v * VECTOR_WIDTH)
            store(own, v, load(own, v) + _zero_nonfinite(change))
    if term_count:
        evaluate_tiles(design, coefficients.regressions[output], sums)
        for v in range(TILE_VECTORS):
            store(own, v, _clip(load(own, v) + load(sums, v), coefficients.max_deviation))


@inline_helper
def _read_terms(terms: QueryTerms, row: int, tiles: Floats, v: int) -> ExpertTerms:
    trending, stationary = load(tiles[_TRENDING], v), load(tiles[_STATIONARY], v)
    return ExpertTerms(
        load(tiles[_BASE], v),
        load(tiles[_UNDECAYED], v),
        trending,
        stationary,
        trending - _read(terms.extrapolation, 0, row),
        select_greater(np.abs(trending - stationary), 0.0, 1.0, 0.0),
        load(tiles[_OFFSET], v),
        _read(terms.latest, 0, row),
        _read(terms.correlation, 0, row),
        _read(terms.validity, 0, row),
    )


@inline_helper
def _read(values: Floats, term: int, row: int) -> Vector:
    """Return a term of `QueryTerms` for the queries from `row`."""
    width = values.shape[1]
    return load_unaligned(values, term * width + min(row, width - VECTOR_WIDTH))


@inline_helper
def _clip(values: Vector, limit: float) -> Vector:
    return np.minimum(np.maximum(values, -limit), limit)


@inline_helper
def _zero_nonfinite(values: Vector) -> Vector:
    return select_greater(np.inf, np.abs(values), values, 0.0)
