"""The exact weighted maximum-likelihood fit of a GLM, by Newton's method with step halving."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.blas import limit_blas_threads
from upweight.base.parallel import map_parallel
from upweight.families.base import Family
from upweight.numerics.ldl import PIVOT_TOLERANCE
from upweight.numerics.sample_weights import compute_effective_sample_size

_MAX_STEPS, _MAX_WARM_STEPS = 60, 10
_STEP_TOLERANCE = 1e-9  # relative to the largest coefficient
_PREDICTOR_TOLERANCE = 1e-5  # in any row's linear predictor; the remaining error is its square
# Bounds on the Hessian's smallest eigenvalue, for trusting each of those two tolerances.
_MIN_EIGENVALUE_FOR_STEP, _MIN_EIGENVALUE_FOR_PREDICTOR = 1e-14, 1e-8
# No Hessian doubles over a smaller change of a linear predictor, so a full step lowers the loss.
MAX_SAFE_CHANGE = 0.25
_MAX_STALE_CHANGE = 0.02  # of any linear predictor, since the Hessian in use was computed
STEP_LENGTHS = 0.5 ** np.arange(30)
_MAX_STALLED_STEPS = 6
_SAMPLE_STRIDE, _SAMPLE_RIDGE = 13, 1e-5
_GRAM_CHUNK_ROWS, _BLOCK_ROWS = 4096, 16_384
SEPARATION_RIDGE = 0.25  # in rows, on standardized features: a normal prior with deviation 2


@dataclass(frozen=True)
class GlmFit:
    """A fitted GLM. It is stored about a center, so that features near 1e9 lose no precision."""

    family: Family
    center: Floats
    intercept_at_center: float
    slopes: Floats  # NaN for a feature that the weighted rows cannot identify
    is_separated: bool  # the likelihood has no finite maximum, so a small ridge was applied

    @property
    def coefficients(self) -> Floats:
        """The intercept at x = 0, then the slopes."""
        intercept = self.intercept_at_center - self.center @ np.nan_to_num(self.slopes)
        return np.append(intercept, self.slopes)

    @property
    def finite_coefficients(self) -> Floats:
        """`coefficients`, with zero for an unidentified slope."""
        return np.nan_to_num(self.coefficients)

    def predict_mean(self, x: Floats) -> Floats:
        """Return the expected target for each row of `x` (row_count, feature_count)."""
        linear_predictor = self.intercept_at_center + (x - self.center) @ np.nan_to_num(self.slopes)
        return np.asarray(self.family.apply_inverse_link(linear_predictor))


@dataclass(frozen=True)
class Design:
    """A column of ones and the independent features, standardized under weights that sum to 1."""

    values: Floats  # (term_count, row_count)
    weights: Floats
    effective_size: float
    center: Floats  # (feature_count,)
    identified: Ints  # the features in `values`
    scales: Floats  # of those features

    @classmethod
    def from_rows(cls, x: Floats, weights: Floats, frequency: Floats) -> Self:
        """Standardize `x` (row_count, feature_count) under positive weights and frequencies."""
        weights = weights * frequency
        effective_size = compute_effective_sample_size(weights, frequency)
        weights = weights / weights.sum()
        values, origin = np.empty((1 + x.shape[1], len(x))), x[weights.argmax()]
        values[0], centered = 1, values[1:]

        def subtract_point(point: Floats, rows: slice) -> Floats:
            block = np.subtract(x.T[:, rows], point[:, None], out=centered[:, rows])
            return np.asarray(block @ weights[rows])

        center = origin + sum_blocks(partial(subtract_point, origin), len(x))
        # The center is rounded, and the remaining mean must not count as variance.
        mean = sum_blocks(partial(subtract_point, center), len(x))[:, None]
        covariance = sum_blocks(
            lambda rows: compute_gram(centered[:, rows], weights[rows], mean), len(x)
        )
        identified = _find_independent_columns(covariance)
        scales = np.sqrt(np.diag(covariance)[identified])
        if len(identified) < len(covariance):
            values = values[np.append(0, 1 + identified)]
        values[1:] *= 1 / scales[:, None]
        return cls(values, weights, effective_size, center, identified, scales)

    @property
    def term_indices(self) -> Ints:
        """The index of each row of `values` among the intercept and all features."""
        return np.append(0, 1 + self.identified)

    @property
    def coefficient_map(self) -> Floats:
        """M, such that solution @ M is the intercept at x = 0 and the slopes in original units."""
        matrix = np.diag(np.append(1.0, 1 / self.scales))
        matrix[1:, 0] = -self.center[self.identified] / self.scales
        return matrix


class _Problem(NamedTuple):
    """Minimize weights @ loss(y, solution @ design) + ridge / 2 * |solution| ** 2."""

    family: Family
    design: Floats  # (term_count, row_count): ones, then standardized features
    y: Floats
    weights: Floats  # they sum to 1
    ridge: float

    def compute_objective(self, solution: Floats, linear_predictor: Floats) -> float:
        def sum_losses(rows: slice) -> Floats:
            losses = self.family.compute_loss(self.y[rows], linear_predictor[rows])
            return np.asarray(self.weights[rows] @ losses)

        return float(sum_blocks(sum_losses, len(self.y)) + self.ridge / 2 * (solution @ solution))

    def compute_derivatives(self, linear_predictor: Floats, include_hessian: bool) -> Floats:
        """Return the gradient of the loss, without the ridge, and then the rows of its Hessian."""

        def sum_derivatives(rows: slice) -> Floats:
            family, design, weights = self.family, self.design[:, rows], self.weights[rows]
            mean = family.apply_inverse_link(linear_predictor[rows])
            gradients, hessians = family.compute_gradient_hessian(self.y[rows], mean)
            gradient = design @ (weights * gradients)
            if not include_hessian:
                return np.asarray(gradient[None])
            hessians = family.compute_observed_hessian(gradients, hessians)
            return np.vstack([gradient, compute_gram(design, weights * hessians)])

        return sum_blocks(sum_derivatives, len(self.y))


def sum_blocks(compute_sum: Callable[[slice], Floats], row_count: int) -> Floats:
    """Add up blocks of rows, whose temporary arrays stay in cache, on several threads."""
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, row_count, _BLOCK_ROWS)]
    return reduce(np.add, map_parallel(compute_sum, blocks))


def limit_solver_threads(row_count: int) -> AbstractContextManager[None]:
    """Keep BLAS on one thread if `sum_blocks` has several blocks, which use the cores."""
    return limit_blas_threads(row_count > _BLOCK_ROWS)


def fit_glm(
    family: Family, x: Floats, y: Floats, weights: Floats, frequency: Floats | None = None
) -> GlmFit:
    """Fit a GLM with an intercept and no penalty.

    Parameters
    ----------
    family
        The GLM family.
    x : (row_count, feature_count)
    y : (row_count,)
    weights : (row_count,)
        Importance weights. At least one row must have a positive weight and frequency.
    frequency : (row_count,), optional
        Frequency weights.

    Returns
    -------
    GlmFit
    """
    frequency = np.ones(len(y)) if frequency is None else frequency
    if not (has_weight := weights * frequency > 0).all():
        x, y, frequency, weights = (values[has_weight] for values in (x, y, frequency, weights))
    with limit_solver_threads(len(y)):
        design = Design.from_rows(x, weights, frequency)
        problem = _Problem(family, design.values, y, design.weights, ridge=0.0)
        solution, converged = _minimize(problem)
        if not converged:
            ridge = SEPARATION_RIDGE / design.effective_size
            solution, _ = _minimize(problem._replace(ridge=ridge))
    slopes = np.full(x.shape[1], np.nan)
    slopes[design.identified] = solution[1:] / design.scales
    return GlmFit(family, design.center, float(solution[0]), slopes, is_separated=not converged)


def _find_independent_columns(gram: Floats) -> Ints:
    """Return the columns that are not linear combinations of earlier ones."""
    residual, independent = gram.copy(), []
    for j in range(len(gram)):
        if residual[j, j] > PIVOT_TOLERANCE * gram[j, j]:
            independent.append(j)
            residual[j:, j:] -= np.outer(residual[j:, j], residual[j, j:] / residual[j, j])
    return np.array(independent, dtype=np.int64)


def compute_gram(design: Floats, weights: Floats, mean: Floats | None = None) -> Floats:
    """Return (design - mean) diag(weights) (design - mean)', in cache-sized chunks of rows."""
    gram, root_weights = np.zeros((len(design), len(design))), np.sqrt(weights)
    for start in range(0, len(weights), _GRAM_CHUNK_ROWS):
        rows = slice(start, start + _GRAM_CHUNK_ROWS)
        scaled = (design[:, rows] if mean is None else design[:, rows] - mean) * root_weights[rows]
        gram += scaled @ scaled.T
    return gram


def _compute_min_eigenvalue(matrix: Floats) -> float:
    return float(np.linalg.eigvalsh(matrix)[0])


def select_sample(
    design: Floats, y: Floats, weights: Floats
) -> tuple[Floats, Floats, Floats, float] | None:
    """Return a subsample along the last axes and its ridge, or None if there are too few rows."""
    if len(weights) <= 100 * _SAMPLE_STRIDE * len(design):
        return None
    design, y, weights = (each[..., ::_SAMPLE_STRIDE].copy() for each in (design, y, weights))
    return design, y, weights * _SAMPLE_STRIDE, _SAMPLE_RIDGE


def _minimize(problem: _Problem) -> tuple[Floats, bool]:
    """Return the minimizer, and whether it converged.

    A warm start from a subsample saves most steps over all the rows. It can also put a rare
    category where the loss is flat, so a cold start is the fallback.
    """
    family, design, y, weights, _ = problem
    if sample := select_sample(design, y, weights):
        start, converged = _minimize(_Problem(family, *sample))
        if converged:
            solution, converged = _run_newton(problem, start, is_warm=True)
            if converged:
                return solution, True
    start = np.zeros(len(design))
    start[0] = family.compute_initial_predictor(weights @ y)
    return _run_newton(problem, start, is_warm=False)


def _run_newton(problem: _Problem, solution: Floats, is_warm: bool) -> tuple[Floats, bool]:
    """Iterate from `solution`. A warm start converges only at a well-conditioned minimum.

    Under separation, the objective stalls while the steps stay long.
    """
    _, design, _, weights, ridge = problem
    linear_predictor, stalled_steps = solution @ design, 0
    objective: float | None = None
    stale_change = np.inf
    penalty_hessian = (ridge + 1e-15) * np.eye(len(solution))
    for _ in range(_MAX_WARM_STEPS if is_warm else _MAX_STEPS):
        # Only a warm start is known to be well conditioned, as reusing a Hessian requires.
        is_stale = not is_warm or stale_change > _MAX_STALE_CHANGE
        derivatives = problem.compute_derivatives(linear_predictor, is_stale)
        if is_stale:
            hessian, stale_change = derivatives[1:] + penalty_hessian, 0.0
        gradient = derivatives[0] + ridge * solution
        step = -np.linalg.solve(hessian, gradient)
        predictor_step = step @ design
        max_change = np.abs(predictor_step).max()
        stale_change += max_change
        if (
            max_change * stale_change < _PREDICTOR_TOLERANCE**2
            and _compute_min_eigenvalue(hessian) > _MIN_EIGENVALUE_FOR_PREDICTOR
        ):
            return solution + step, True
        if np.abs(step).max() < _STEP_TOLERANCE * max(1.0, np.abs(solution).max()):
            # One long step can move a separated category to where its gradient vanishes.
            is_minimum = _compute_min_eigenvalue(hessian) > _MIN_EIGENVALUE_FOR_STEP
            return solution + step, is_minimum and not is_warm
        if max_change < MAX_SAFE_CHANGE:
            solution, linear_predictor = solution + step, linear_predictor + predictor_step
            objective, gain = None, -float(gradient @ step) / 2
        else:
            if objective is None:
                objective = problem.compute_objective(solution, linear_predictor)
            for length in STEP_LENGTHS:
                new_solution = solution + length * step
                new_predictor = linear_predictor + length * predictor_step
                new_objective = problem.compute_objective(new_solution, new_predictor)
                if new_objective <= objective + 1e-14:
                    break
            gain = objective - new_objective
            solution, linear_predictor, objective = new_solution, new_predictor, new_objective
        stalled_steps = stalled_steps + 1 if gain < 1e-10 else 0
        if stalled_steps == _MAX_STALLED_STEPS:
            return solution, bool(np.abs(predictor_step) @ weights < 1e-6 and max_change < 0.1)
    return solution, False
