"""One training: category effects, linear terms, and trees that are boosted from them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.stored import ShapeChecker, stored
from upweight.families.base import Family
from upweight.models.boosting.adaptation import sum_tree_stages
from upweight.models.boosting.kernel import (
    BIN_COUNT,
    MAX_SINGLE,
    NODE_COUNT,
    SPLIT_COUNT,
    BoostingInput,
    Singles,
    TreeArrays,
    assign_bins,
    boost_trees,
    create_workspace,
)
from upweight.models.boosting.rows import TreeRows
from upweight.numerics.sample_weights import SEED

STAGE_COUNT = 8  # the number of trees is a multiple of it
INITIAL_LENGTH = 3.0
_MIN_LENGTH, _MAX_LENGTH = 0.4, 20.0
_LENGTH_MARGIN, _LENGTH_GROWTH = 1.3, 1.6
_LEARNING_RATE = 0.05  # exceeded only at `_MAX_TREE_COUNT`
_MIN_TREE_COUNT, _MAX_TREE_COUNT = 16, 160
_MIN_LEAF_SIZE, _PENALTY = 5.0, 8.0
_ROW_FRACTION, _MAX_SAMPLE_SIZE, _MAX_POOL_SIZE = 0.7, 8192, 100_000
_COLUMN_FRACTION, _MIN_COLUMN_COUNT, _MAX_COLUMN_COUNT = 0.4, 12, 40
_MAX_EDGE_ROWS, _MAX_LINEAR_ROWS, _MAX_VALIDATION_ROWS = 1024, 8192, 8192
_MAX_LINEAR_COLUMNS = 256
_MIN_LEVEL_ROWS, _LEVEL_PRIOR_ROWS = 10, 1.0
_STATIC_RIDGE_ROWS, _BOOSTED_RIDGE_ROWS, _NEWTON_STEP_COUNT = 10.0, 300.0, 5
_MIN_PIVOT = 1e-200
_UNIFORM = np.arange(1, BIN_COUNT - 1) / (BIN_COUNT - 1)
_EDGE_QUANTILES = 0.3 * _UNIFORM + 0.35 * (1 - np.cos(np.pi * _UNIFORM))  # finer in the tails


class TrainingPlan(NamedTuple):
    """The role of each column, and how far to boost."""

    categorical_columns: list[int]
    is_static: bool  # whether every offset is zero
    is_linear: Bools  # (columns,): the linear terms
    is_splittable: Bools  # (columns,)
    length: float  # the number of trees times the learning rate
    dependent_row_count: float = 1.0  # rows that are worth one independent row
    learning_rate: float = _LEARNING_RATE


@stored
class LinearTerms(NamedTuple):
    """intercept + slopes @ (clip(x[columns], low, high) - center), where NaN is the center."""

    columns: Ints
    low: Floats
    high: Floats
    center: Floats
    slopes: Floats
    intercept: float

    def predict(self, x: Singles) -> Floats:
        centered = np.nan_to_num(x[:, self.columns].clip(self.low, self.high) - self.center)
        return np.asarray(self.intercept + np.einsum("ij,j->i", centered, self.slopes))


@stored
@dataclass(frozen=True)
class TreeModel:
    """The immutable result of a training. Its linear predictor is a sum of these parts."""

    level_effects: dict[int, Singles]  # by column: the value of each code, and last of any other
    linear_terms: LinearTerms  # their sum replaces the last column
    trees: TreeArrays
    column_count: int
    length: float
    mean_hessian: float
    rows_per_time: float = 1.0

    def encode_rows(self, rows: TreeRows) -> TreeRows:
        """Return `rows` as the trees read them, with the linear terms added to the offset."""
        return _add_linear_terms(_encode_levels(rows, self.level_effects), self.linear_terms)

    def predict_stages(self, rows: TreeRows, stage_count: int = 1) -> Floats:
        """Return the (rows, stages) linear predictor after each equal part of the trees."""
        rows, scores = self.encode_rows(rows), np.zeros((len(rows.y), stage_count))
        sum_tree_stages(self.trees, rows.x, np.empty(len(self.trees.values), np.uint32), scores)
        return np.asarray(rows.offset[:, None] + scores.cumsum(axis=1))

    def select_length(self, family: Family, rows: TreeRows) -> float:
        """Return the next training's length, from the loss on later `rows` after each stage."""
        rows = rows.select_rows(np.flatnonzero(np.isfinite(rows.offset)))
        rows = rows.select_rows(_select_evenly(len(rows.y), _MAX_VALIDATION_ROWS))
        means = family.apply_inverse_link(self.predict_stages(rows, STAGE_COUNT))
        losses = rows.weight @ family.compute_deviance(rows.y[:, None], means)
        fraction = (1 + int(np.argmax(losses <= losses.min() * (1 + 1e-9)))) / STAGE_COUNT
        factor = _LENGTH_GROWTH if fraction == 1 else max(_LENGTH_MARGIN * fraction, 0.6)
        return float(np.clip(factor * self.length, _MIN_LENGTH, _MAX_LENGTH))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        columns, thresholds, values = self.trees
        shapes.expect(columns, len(values), SPLIT_COUNT)
        shapes.expect(thresholds, len(values), SPLIT_COUNT)
        shapes.expect(values, max(len(values), 1), NODE_COUNT)
        for extreme in columns.min(), columns.max():
            shapes.expect_index(int(extreme), self.column_count)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def train_model(family: Family, rows: TreeRows, plan: TrainingPlan) -> TreeModel | None:
    """Train on `rows`, which are sampled in proportion to their weights.

    Parameters
    ----------
    family
        Defines the loss.
    rows
        In canonical order. The last column is reserved for the sum of the linear terms.
    plan
        The columns' roles, and the length.

    Returns
    -------
    TreeModel or None
        None if the labels are constant, or too few rows have an offset.
    """
    is_usable = np.isfinite(rows.offset)
    if is_usable.sum() < 4 * _MIN_LEAF_SIZE or not np.ptp(rows.y):
        return None
    weights = rows.weight * is_usable / rows.weight.max()
    effects = {
        j: _compute_level_effects(family, rows, weights, j, plan) for j in plan.categorical_columns
    }
    effective_size = weights.sum() ** 2 / np.square(weights).sum() + 1e-6
    pool_size, totals = min(int(is_usable.sum()), _MAX_POOL_SIZE), weights.cumsum()
    draws = np.searchsorted(totals, (np.arange(pool_size) + 0.382) * (totals[-1] / pool_size))
    is_first = np.append(True, draws[1:] > draws[:-1])
    pool, mean_weight = is_first.cumsum() - 1, rows.weight[draws].mean()
    rows = _encode_levels(rows.select_rows(draws[is_first]), effects)
    sample = rows.select_rows(pool[_select_evenly(pool_size, _MAX_LINEAR_ROWS)])
    linear_terms = _fit_linear_terms(family, sample, plan)
    rows = _add_linear_terms(rows, linear_terms)

    edges = _compute_edges(rows.x[pool[_select_evenly(pool_size, _MAX_EDGE_ROWS)]])
    bins, scores = np.empty(rows.x.shape, np.uint8), rows.offset.copy()
    assign_bins(rows.x, edges, bins)
    stage_count = round(plan.length / plan.learning_rate / STAGE_COUNT)
    tree_count = min(max(stage_count * STAGE_COUNT, _MIN_TREE_COUNT), _MAX_TREE_COUNT)
    columns = _sample_columns(plan.is_splittable & (bins != bins[0]).any(axis=0), tree_count)
    sample_size = min(max(int(_ROW_FRACTION * effective_size), 1), _MAX_SAMPLE_SIZE)
    trees = TreeArrays(
        np.empty((tree_count, SPLIT_COUNT), np.uint16),
        np.empty((tree_count, SPLIT_COUNT), np.float32),
        np.empty((tree_count, NODE_COUNT)),
    )
    learning_rate = plan.length / tree_count
    limits = plan.dependent_row_count * _MIN_LEAF_SIZE, plan.dependent_row_count * _PENALTY
    boost_trees(
        family,
        BoostingInput(bins, edges, rows.y, scores, pool, columns, learning_rate, *limits),
        create_workspace(len(bins), sample_size, columns.shape[1]),
        trees,
    )
    hessian = family.compute_gradient_hessian(rows.y, family.apply_inverse_link(scores))[1]
    mean_hessian = float(mean_weight * np.mean(hessian))
    return TreeModel(effects, linear_terms, trees, bins.shape[1], plan.length, mean_hessian)


def _select_evenly(count: int, max_count: int) -> Ints:
    """Return at most `max_count` ascending indices below `count`, one at random per stratum."""
    if count <= max_count:
        return np.arange(count)
    points = np.arange(max_count) + np.random.default_rng(SEED).random(max_count)
    return (points * (count / max_count)).astype(np.int64)


def _compute_level_effects(
    family: Family, rows: TreeRows, weights: Floats, column: int, plan: TrainingPlan
) -> Singles:
    """Return the link of each level's mean label, or its mean offset if the rows have one.

    Offsets are walk-forward predictions, so unlike labels they reveal no row's own residual.
    """
    codes, uses_labels = (
        np.nan_to_num(rows.x[:, column], nan=-1).astype(np.int64),
        plan.is_static,
    )
    codes[codes < 0] = (size := int(codes.max()) + 2) - 1
    values = rows.y if uses_labels else np.nan_to_num(rows.offset)
    mean, prior = np.average(values, weights=weights), _LEVEL_PRIOR_ROWS * weights.mean()
    sums = np.bincount(codes, weights * (values - mean), size)
    is_frequent = np.bincount(codes, minlength=size) >= _MIN_LEVEL_ROWS
    effects = is_frequent * sums / (np.bincount(codes, weights, size) + prior)
    if uses_labels and not family.is_quadratic:
        effects = family.apply_link(mean + effects) - family.apply_link(mean)
    return np.asarray(effects.clip(-MAX_SINGLE, MAX_SINGLE), dtype=np.float32)


def _encode_levels(rows: TreeRows, level_effects: dict[int, Singles]) -> TreeRows:
    x = rows.x.copy() if level_effects else rows.x
    for column, effects in level_effects.items():
        x[:, column] = effects[np.fmin(x[:, column], len(effects) - 1).astype(np.int64)]
    return rows._replace(x=x)


def _add_linear_terms(rows: TreeRows, terms: LinearTerms) -> TreeRows:
    x, values = rows.x.copy(), terms.predict(rows.x)
    x[:, -1] = (values - terms.intercept).clip(-MAX_SINGLE, MAX_SINGLE)
    return rows._replace(x=x, offset=rows.offset + values)


def _fit_linear_terms(family: Family, rows: TreeRows, plan: TrainingPlan) -> LinearTerms:
    """Fit a ridge GLM on standardized columns, which is constant outside their range."""
    columns = np.flatnonzero(plan.is_linear)[:_MAX_LINEAR_COLUMNS]
    ridge = _STATIC_RIDGE_ROWS if plan.is_static else _BOOSTED_RIDGE_ROWS
    x = rows.x[:, columns].astype(np.float64)
    low, high = np.fmin.reduce(x), np.fmax.reduce(x)
    varies = low < high
    columns, x, low, high = columns[varies], x[:, varies], low[varies], high[varies]
    center = np.nanmean(x, axis=0)
    x = np.nan_to_num(x - center)
    scale = np.sqrt(np.square(x).mean(axis=0))
    design = np.column_stack([x / scale, np.ones(len(x))])
    intercept = family.apply_link(rows.y.mean()) if plan.is_static else 0.0
    coefficients = np.append(np.zeros(len(scale)), intercept)
    for _ in range(1 if family.is_quadratic else _NEWTON_STEP_COUNT):
        scores = rows.offset + design @ coefficients
        gradient, hessian = family.compute_gradient_hessian(
            rows.y, family.apply_inverse_link(scores)
        )
        if not family.is_quadratic:
            hessian = family.limit_hessian(gradient, hessian, scores)
        penalty = ridge * np.mean(hessian) * np.append(np.ones(len(scale)), 0)
        weighted = design * np.sqrt(np.reshape(hessian, (-1, 1)))
        coefficients -= np.linalg.solve(
            weighted.T @ weighted + np.diag(penalty + _MIN_PIVOT),
            gradient @ design + penalty * coefficients,
        )
    return LinearTerms(
        columns, low, high, center, coefficients[:-1] / scale, float(coefficients[-1])
    )


def _compute_edges(x: Singles) -> Singles:
    """Return (columns, BIN_COUNT) upper bounds between adjacent values. Bin 0 holds NaN."""
    values = np.sort(x.T, axis=1)
    gap_counts = np.maximum((~np.isnan(values)).sum(axis=1, keepdims=True) - 1, 0)
    indices = (_EDGE_QUANTILES * gap_counts).astype(np.int64)
    below = np.take_along_axis(values, indices, axis=1)
    above = np.take_along_axis(values, np.minimum(indices + 1, gap_counts), axis=1)
    edges = np.full((len(values), BIN_COUNT), np.inf, np.float32)
    edges[:, 0], edges[:, 1:-1] = -np.inf, below + np.float32(0.493) * (above - below)
    return edges


def _sample_columns(is_usable: Bools, tree_count: int) -> NDArray[np.uint16]:
    """Return a random subset of the usable columns for each tree."""
    usable = np.flatnonzero(is_usable) if is_usable.any() else np.array([len(is_usable) - 1])
    count = min(max(round(_COLUMN_FRACTION * len(usable)), _MIN_COLUMN_COUNT), _MAX_COLUMN_COUNT)
    order = np.random.default_rng(SEED).random((tree_count, len(usable))).argsort(axis=1)
    return usable.astype(np.uint16)[np.ascontiguousarray(order[:, :count])]
