"""The exact weighted maximum-likelihood fit of a multinomial model.

Newton's equations are solved by conjugate gradients, preconditioned by each class's own block of
the Hessian, so memory is linear in the number of classes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse.linalg import LinearOperator, cg

from upweight.base.arrays import Bools, Floats
from upweight.families.multinomial import apply_softmax
from upweight.models.glm_solver import (
    MAX_SAFE_CHANGE,
    SEPARATION_RIDGE,
    STEP_LENGTHS,
    Design,
    compute_gram,
    limit_solver_threads,
    select_sample,
    sum_blocks,
)

ABSENT_CLASS_LOGIT = -700.0
_MIN_CLASS_SHARE = 1e-12
# Under separation each step adds about 1 to a logit, and after 35 the gradient is rounding error.
_MAX_STEPS, _MAX_WARM_STEPS = 25, 7
_PREDICTOR_TOLERANCE = 1e-6  # in any row's linear predictor
_MIN_RIDGE = 1e-15
_CG_TOLERANCE, _MAX_CG_STEPS = 1e-4, 200


class _Problem(NamedTuple):
    """Minimize -weights @ log(softmax(solution @ design))[labels] + ridge / 2 * |solution| ** 2."""

    design: Floats  # (term_count, row_count)
    labels: Floats  # (class_count, row_count), one-hot
    weights: Floats
    ridge: float

    def compute_objective(self, solution: Floats, logits: Floats) -> float:
        logits = logits - logits.max(axis=0)
        losses = np.log(np.exp(logits).sum(axis=0)) - (logits * self.labels).sum(axis=0)
        return float(self.weights @ losses + self.ridge / 2 * (solution**2).sum())

    def compute_step(self, solution: Floats, probabilities: Floats) -> Floats:
        """Return Newton's step, which sums to zero over the classes."""
        design, labels, weights, ridge = self
        weighted = probabilities * weights

        def sum_derivatives(rows: slice) -> Floats:
            """Return each class's gradient, and then the rows of its block of the Hessian."""
            x, own = design[:, rows], weighted[:, rows]
            gradients = (own - labels[:, rows] * weights[rows]) @ x.T
            blocks = [compute_gram(x, each) for each in own * (1 - probabilities[:, rows])]
            return np.concatenate([gradients[:, None], blocks], axis=1)

        sums = sum_blocks(sum_derivatives, len(weights))
        gradient, blocks = sums[:, 0] + ridge * solution, sums[:, 1:] + ridge * np.eye(len(design))
        inverses = np.linalg.pinv(blocks, rtol=0, hermitian=True)

        def center(values: Floats) -> Floats:
            values = values.reshape(solution.shape)
            return np.asarray(values - values.mean(axis=0))

        def multiply(vector: Floats) -> Floats:
            direction = vector.reshape(solution.shape)

            def multiply_rows(rows: slice) -> Floats:
                changes = direction @ design[:, rows]
                changes -= np.einsum("ki,ki->i", probabilities[:, rows], changes)
                changes *= weighted[:, rows]
                return np.asarray(changes @ design[:, rows].T)

            return np.asarray(sum_blocks(multiply_rows, len(weights)) + ridge * direction)

        shape = solution.size, solution.size
        step, _ = cg(
            LinearOperator(shape, multiply, dtype=float),
            -center(gradient).ravel(),
            rtol=_CG_TOLERANCE,
            maxiter=_MAX_CG_STEPS,
            M=LinearOperator(shape, lambda v: center(np.matvec(inverses, center(v))), dtype=float),
        )
        return center(step)


@dataclass(frozen=True)
class MultinomialFit:
    """A fitted multinomial model, whose coefficients sum to zero over the classes."""

    design: Design
    is_present: Bools  # (class_count,): whether a class has any weight
    labels: Floats  # (present classes, rows), one-hot
    solution: Floats  # (present classes, terms of `design`)
    is_separated: bool  # the likelihood has no finite maximum, so a small ridge was applied

    @property
    def coefficients(self) -> Floats:
        """(class_count, 1 + feature_count), with NaN for an absent class or unidentified slope."""
        coefficients = np.full((len(self.is_present), 1 + len(self.design.center)), np.nan)
        coefficients[np.ix_(np.flatnonzero(self.is_present), self.design.term_indices)] = (
            self.solution @ self.design.coefficient_map
        )
        return coefficients

    @property
    def finite_coefficients(self) -> Floats:
        """`coefficients` without NaN, under which an absent class has no probability."""
        coefficients = np.nan_to_num(self.coefficients)
        coefficients[~self.is_present, 0] = ABSENT_CLASS_LOGIT
        return coefficients

    def iterate_influences(self) -> Iterator[tuple[int, int, Floats]]:
        """Yield each estimated class and term, with each weighted row's influence on it.

        To first order, the error of a coefficient is the weighted mean of its influences.
        """
        values, weights = self.design.values, self.design.weights
        probabilities = apply_softmax(self.solution @ values, axis=0)
        class_count, term_count = self.solution.shape
        hessian = np.empty((class_count, term_count, class_count, term_count))
        for k, p in enumerate(probabilities):
            for j in range(k + 1):
                block = compute_gram(values, weights * p * (1 - p if j == k else probabilities[j]))
                hessian[k, :, j] = hessian[j, :, k] = block if j == k else -block
        # The Hessian is singular along a common shift of all classes, which no residual excites.
        hessian += np.eye(term_count)[None, :, None, :]
        inverse = np.linalg.inv(hessian.reshape(self.solution.size, -1)).reshape(hessian.shape)
        residuals = self.labels - probabilities
        for class_index, class_rows in zip(np.flatnonzero(self.is_present), inverse, strict=True):
            loadings = np.tensordot(self.design.coefficient_map.T, class_rows, 1)
            for term_index, loading in zip(self.design.term_indices, loadings, strict=True):
                yield int(class_index), int(term_index), (loading @ values * residuals).sum(axis=0)


def fit_multinomial(
    x: Floats, y: Floats, class_count: int, weights: Floats, frequency: Floats
) -> MultinomialFit:
    """Fit a multinomial logistic regression with intercepts and no penalty.

    Parameters
    ----------
    x : (row_count, feature_count)
    y : (row_count,)
        Class indices below `class_count`.
    class_count
        The number of classes, including any that `y` lacks.
    weights, frequency : (row_count,)
        Importance and frequency weights, all positive.

    Returns
    -------
    MultinomialFit
    """
    with limit_solver_threads(len(y)):
        design = Design.from_rows(x, weights, frequency)
    shares = np.bincount(y.astype(np.int64), design.weights, class_count)
    is_present = shares > _MIN_CLASS_SHARE
    labels = (y == np.flatnonzero(is_present)[:, None]).astype(np.float64)
    start = np.zeros((len(labels), len(design.values)))
    start[:, 0] = np.log(shares[is_present]) - np.log(shares[is_present]).mean()
    problem = _Problem(design.values, labels, design.weights * labels.sum(axis=0), _MIN_RIDGE)
    solution, converged = _minimize(problem, start)
    if not converged:
        ridge = 2 * SEPARATION_RIDGE / design.effective_size  # a log odds is shared by two classes
        solution, _ = _minimize(problem._replace(ridge=ridge), start)
    return MultinomialFit(design, is_present, labels, solution, is_separated=not converged)


def _minimize(problem: _Problem, start: Floats) -> tuple[Floats, bool]:
    """As `_run_newton`. A warm start from a subsample saves most steps over all the rows."""
    with limit_solver_threads(len(problem.weights)):
        if sample := select_sample(*problem[:3]):
            solution, converged = _run_newton(_Problem(*sample), start)
            if converged and (result := _run_newton(problem, solution, _MAX_WARM_STEPS))[1]:
                return result
        return _run_newton(problem, start)


def _run_newton(
    problem: _Problem, solution: Floats, max_steps: int = _MAX_STEPS
) -> tuple[Floats, bool]:
    """Iterate from `solution` with step halving. Return the result, and whether it converged."""
    logits, objective = solution @ problem.design, None
    for _ in range(max_steps):
        step = problem.compute_step(solution, apply_softmax(logits, axis=0))
        logit_step = step @ problem.design
        if (max_change := np.abs(logit_step).max()) < _PREDICTOR_TOLERANCE:
            return solution + step, True
        if max_change < MAX_SAFE_CHANGE:
            solution, logits, objective = solution + step, logits + logit_step, None
            continue
        if objective is None:
            objective = problem.compute_objective(solution, logits)
        for length in STEP_LENGTHS:
            new_solution, new_logits = solution + length * step, logits + length * logit_step
            new_objective = problem.compute_objective(new_solution, new_logits)
            if new_objective <= objective + 1e-14:
                break
        solution, logits, objective = new_solution, new_logits, new_objective
    return solution, False
