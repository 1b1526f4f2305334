"""Search for a linear formula that gives the target, or its log, from features or their logs."""

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints
from upweight.data.leakage.sample import LabelledSample, is_numeric

_MAX_TERM_COUNT = 40
_MAX_PAIRED_TERM_COUNT = 200
_MIN_RESIDUAL_DEGREES = 5
# Bounds on the RMS residual of a formula, relative to the target's median change between rows.
_EXACT_TOLERANCE = 1e-6
_MAX_ROUNDING_TOLERANCE = 5e-3
_MAX_UNEXPLAINED_VARIANCE = 1e-4
_DECIMAL_STEPS = 10.0 ** -np.arange(7)


def find_formula(sample: LabelledSample) -> tuple[str, ...]:
    """Return the fewest features found that give the target up to rounding.

    The group's previous label is always a candidate term, and is never reported.
    """
    names = list(sample.numeric_columns)
    if not names or not is_numeric(sample.labels):
        return ()
    indices = sample.indices[:-2]
    previous = sample.shift_within_group(sample.y)[indices]
    x, y = np.column_stack([sample.x[:-2], previous]), sample.y[indices]
    if len(indices) < len(sample.y):  # the first row has no previous label, and is not needed
        x, y, previous = x[1:], y[1:], previous[1:]
    columns = np.arange(x.shape[1])
    if not np.isfinite(x.sum() + y.sum()):
        columns = _select_populated_columns(x)
        is_complete = np.isfinite(x[:, columns]).all(axis=1) & np.isfinite(y)
        x, y, previous = x[is_complete][:, columns], y[is_complete], previous[is_complete]
    if len(y) <= _MIN_RESIDUAL_DEGREES:
        return ()
    is_positive = (x > 0).all(axis=0)
    terms = np.hstack([x, np.log(x[:, is_positive])])
    term_columns = np.concatenate([columns, columns[is_positive]])
    formulas = []
    with np.errstate(all="ignore"):
        for is_log, response, change in (
            (False, y, y - previous),
            (True, np.log(y), np.log(y / previous)),
        ):
            if not (np.isfinite(response).all() and _has_close_fit(terms, response)):
                continue
            # An integer feature is taken as exact: it is far more often a count than a rounding.
            x_errors = _find_decimal_steps(x) % 1 / 2
            term_errors = np.append(x_errors, (x_errors / x).mean(axis=0)[is_positive])
            y_error = _find_decimal_steps(y[:, None])[0] / 2 * (np.mean(1 / y) if is_log else 1)
            dtypes = [column.dtype for column in (*sample.numeric_columns.values(), sample.labels)]
            epsilon = 2.0**-23 if pl.Float32 in dtypes else 2.0**-52
            search = _SubsetSearch(terms, response, change, epsilon, term_errors, y_error)
            selected = search.find_smallest(is_implicit=term_columns == len(names))
            formulas.append(sorted({*term_columns[selected].tolist()} - {len(names)}))
    return tuple(names[index] for index in min(filter(None, formulas), key=len, default=[]))


def _has_close_fit(terms: Floats, y: Floats) -> bool:
    """Return False if least squares on all terms leaves a large residual: a cheap screen."""
    if 2 * terms.shape[1] > len(y):
        return True
    terms, y = terms - terms.mean(axis=0), y - y.mean()
    # Unscaled, the rounding residue of a constant column would make the system singular.
    terms /= np.sqrt(np.einsum("ij,ij->j", terms, terms)) + 1e-150
    gram = terms.T @ terms
    gram.flat[:: len(gram) + 1] += 1e-13
    residual = y - terms @ np.linalg.solve(gram, y @ terms)
    return not residual @ residual > _MAX_UNEXPLAINED_VARIANCE * (y @ y)


def _select_populated_columns(x: Floats) -> Ints:
    """Select columns, fewest missing values first, while a quarter of the rows stay complete."""
    is_missing = ~np.isfinite(x)
    order = np.argsort(is_missing.sum(axis=0), kind="stable")
    incomplete_fraction = np.logical_or.accumulate(is_missing[:, order], axis=1).mean(axis=0)
    return np.sort(order[incomplete_fraction <= 0.75])


def _find_decimal_steps(x: Floats) -> Floats:
    """Return each column's largest step in 1, 0.1, ..., 1e-6 that divides its values, or 0."""
    multiples = x[:32, :, None] / _DECIMAL_STEPS
    is_divisor = (np.abs(multiples - np.rint(multiples)) < 0.01).all(axis=0)
    return np.asarray((is_divisor * _DECIMAL_STEPS).max(axis=1))


class _SubsetSearch:
    """Search for a small subset of `terms`, with shape (rows, terms), that fits `y`.

    `change` is each row's change in `y` since its group's previous row. `epsilon` is the relative
    floating-point precision. `term_errors` and `y_error` bound the errors of decimal rounding.
    """

    def __init__(
        self,
        terms: Floats,
        y: Floats,
        change: Floats,
        epsilon: float,
        term_errors: Floats,
        y_error: float,
    ) -> None:
        float_errors = epsilon * np.abs(terms).max(axis=0)
        centered = terms - terms.mean(axis=0)
        norms = np.linalg.norm(centered, axis=0)
        norms = np.where(norms > 4 * float_errors * len(y) ** 0.5, norms, np.inf)
        self.terms, self.y = centered / norms, y - y.mean()
        self.term_errors = (float_errors + term_errors) / norms
        self.y_error = epsilon * np.abs(y).max() + y_error
        # A trend or an outlier inflates the variance, but not the median change.
        self.scale = min(_compute_median_change(np.diff(y)), _compute_median_change(change))
        non_modal_count = len(y) - int(np.unique(y, return_counts=True)[1].max())
        self.max_terms = min(_MAX_TERM_COUNT, (non_modal_count - _MIN_RESIDUAL_DEGREES + 2) // 2)

    def find_smallest(self, is_implicit: Bools) -> list[int]:
        """Return the indices of terms that fit, if any. Implicit terms are eliminated first."""
        selected = self._select_forward()
        if not selected or not self._is_fit(selected):
            return []
        for term in sorted(selected, key=lambda term: (is_implicit[term], term), reverse=True):
            remaining = [index for index in selected if index != term]
            if remaining and self._is_fit(remaining):
                selected = remaining
        subsets = self._list_small_subsets(np.flatnonzero(~is_implicit)[:_MAX_PAIRED_TERM_COUNT])
        fitting = (each for each in subsets if len(each) <= len(selected) and self._is_fit(each))
        return next(fitting, selected)

    def _select_forward(self) -> list[int]:
        """Run forward selection by a pivoted Cholesky factorization."""
        term_count, total = self.terms.shape[1], self.y @ self.y
        unexplained, covariances, variances = total, self.y @ self.terms, np.ones(term_count)
        factor = np.zeros((max(min(self.max_terms, term_count), 0), term_count))
        selected: list[int] = []
        for row in factor:
            gains = np.where(variances > 1e-10, covariances**2 / variances, 0)
            best = int(gains.argmax())
            if not gains[best] > 1e-14 * total:
                break
            selected.append(best)
            pivot = variances[best] ** 0.5
            row[:] = (self.terms[:, best] @ self.terms - factor[:, best] @ factor) / pivot
            unexplained -= gains[best]
            covariances -= row * (covariances[best] / pivot)
            variances -= row * row
        return selected if unexplained < _MAX_UNEXPLAINED_VARIANCE * total else []

    def _list_small_subsets(self, candidates: Ints) -> list[list[int]]:
        """List single terms and pairs that nearly fit, which forward selection can miss."""
        terms = self.terms[:, candidates]
        correlations, gram = self.y @ terms / np.linalg.norm(self.y), terms.T @ terms
        gains = (correlations - gram * correlations[:, None]) ** 2 / np.maximum(1 - gram**2, 1e-10)
        min_r_squared = 1 - 1e-8
        singles = np.argwhere(correlations**2 > min_r_squared)
        pairs = np.argwhere(np.triu(correlations[:, None] ** 2 + gains > min_r_squared, 1))
        return [*candidates[singles[:8]].tolist(), *candidates[pairs[:8]].tolist()]

    def _is_fit(self, selected: list[int]) -> bool:
        slopes = np.linalg.lstsq(self.terms[:, selected], self.y)[0]
        rms_residual = np.sqrt(np.mean((self.y - self.terms[:, selected] @ slopes) ** 2))
        rounding_error = self.y_error + np.abs(slopes) @ self.term_errors[selected]
        tolerance = _EXACT_TOLERANCE * self.scale + rounding_error
        return bool(rms_residual <= min(tolerance, _MAX_ROUNDING_TOLERANCE * self.scale))


def _compute_median_change(changes: Floats) -> float:
    sizes = np.abs(changes)
    sizes = sizes[sizes > 0]
    return float(np.median(sizes)) if len(sizes) else np.inf
