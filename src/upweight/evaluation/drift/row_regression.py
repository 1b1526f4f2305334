"""The robust GLM of a table's rows, with given changes in its coefficients."""

from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.parallel import map_parallel
from upweight.evaluation.drift.bin_regression import BinMoments, Change
from upweight.evaluation.drift.candidates import compute_profiles
from upweight.evaluation.drift.design import DriftDesign
from upweight.families.base import Family
from upweight.models.glm_solver import compute_gram

_MAX_ITERATION_COUNT = 10
_MIN_PARALLEL_SIZE = 1_000_000  # elements
_TOLERANCE = 0.5  # a step's squared size, over that of the fit's sampling error
_SCALE_WINDOW_ROWS = 40
_SCALE_WINDOW_FRACTION = 1 / 25
_MAX_RESIDUAL = 5.0  # in local mean absolute residuals


class _Segment(NamedTuple):
    """Rows on which every profile is linear in time. Their regressors are `loadings.T @ basis`.

    The basis does not grow with the number of changes.
    """

    rows: slice
    basis: Floats  # (columns, rows): the terms, the controls and, on a ramp, terms * time
    loadings: Floats  # (columns, coefficients)


@dataclass
class RowRegression:
    """A robust GLM fit with fixed effects, by iteratively reweighted least squares."""

    design: DriftDesign
    y: Floats
    case_weights: Floats
    family: Family

    def __post_init__(self) -> None:
        mean = np.average(self.y, weights=self.case_weights)
        self.predictor = np.full(len(self.y), self.family.compute_initial_predictor(mean))
        self.effects = np.zeros((len(self.design.factors), len(self.y)))
        self.offset = np.zeros(len(self.y))  # the controls' and fixed effects' part of `predictor`
        self.coefficients = np.empty(0)
        self._columns = np.vstack([self.design.x.T, self.design.controls.T])
        self._linearize(is_robust=False)

    def fit(self, changes: list[Change]) -> None:
        """Fit with `changes`, whose times are indices of timestamps."""
        design, segments = self.design, self._split_rows(changes)
        control_count = design.controls.shape[1]
        for _ in range(_MAX_ITERATION_COUNT):
            previous = self.predictor
            response = self.predictor + self.residuals
            solution = self._solve(segments, response - self.effects[1:].sum(axis=0))
            fitted = np.concatenate([(s.loadings @ solution) @ s.basis for s in segments])
            self.predictor = fitted + self.effects.sum(axis=0)
            for levels, effect in zip(design.factors, self.effects, strict=True):
                step = self._compute_means(levels, response - self.predictor)
                effect += step
                self.predictor += step
            self._linearize(is_robust=self.family.is_quadratic)
            step_size, size = (
                self.weights @ v**2 for v in (self.predictor - previous, self.residuals)
            )
            if step_size * len(fitted) <= _TOLERANCE * size * len(solution):
                break
        self.coefficients, controls = np.split(solution, [len(solution) - control_count])
        self.offset = self.effects.sum(axis=0) + design.controls @ controls

    def get_profile(self, change: Change) -> Floats:
        """Return the profile of `change` at each row."""
        counts = np.diff(self.design.time_offsets)
        edges = np.array([change.start]), np.array([change.stop])
        return np.asarray(compute_profiles(*edges, len(counts))[0].repeat(counts))

    def compute_moments(self, edges: Ints) -> BinMoments:
        """Sum the working regression over the bins between the timestamp indices `edges`."""
        x, offsets = self.design.x, self.design.time_offsets[edges]
        weighted = x * self.weights[:, None]
        gram = np.array([weighted[a:b].T.dot(x[a:b]) for a, b in pairwise(offsets.tolist())])
        response = self.predictor - self.offset + self.residuals
        cross = np.add.reduceat(weighted * response[:, None], offsets[:-1])
        row_counts = np.add.reduceat((x != 0) * self.information[:, None], offsets[:-1])
        noise = (
            np.diff(self.residuals, prepend=0) / np.sqrt(2)
            if self.family.is_quadratic
            else self.residuals
        )
        squares = np.add.reduceat((weighted * noise[:, None]) ** 2, offsets[:-1])
        return BinMoments(gram, cross, squares, row_counts, len(self.design.names))

    def _split_rows(self, changes: list[Change]) -> list[_Segment]:
        """Split the rows at each start and stop of `changes`."""
        offsets, term_count = self.design.time_offsets, self.design.x.shape[1]
        column_count = len(self._columns)
        parts = [range(term_count), *(c.terms for c in changes), range(term_count, column_count)]
        columns, sizes = [*part for part in parts], list(map(len, parts))
        starts, stops = np.array([(-1, -1), *((c.start, c.stop) for c in changes), (-1, -1)]).T
        edges = sorted({0, *starts[1:-1].tolist(), *stops[1:-1].tolist(), len(offsets) - 1})
        selection, segments = np.eye(column_count)[:, columns], []
        for first, stop in pairwise(edges):
            rows = slice(offsets[first], offsets[stop])
            values = compute_profiles(starts - first, stops - first, 1)[:, 0]
            basis, loadings = self._columns[:, rows], selection * values.repeat(sizes)
            if (is_rising := (starts <= first) & (first < stops)).any():
                steps = np.arange(stop - first).repeat(np.diff(offsets[first : stop + 1]))
                slopes = is_rising / np.maximum(stops - starts, 1)
                basis = np.vstack([basis, basis[:term_count] * steps])
                loadings = np.vstack([loadings, selection[:term_count] * slopes.repeat(sizes)])
            segments.append(_Segment(rows, basis, loadings))
        return segments

    def _solve(self, segments: list[_Segment], response: Floats) -> Floats:
        """Return the coefficients of the design, then of each change, then of the controls."""
        weights, weighted_response = self.weights, self.weights * response
        size = segments[0].loadings.shape[1]

        def sum_products(segment: _Segment) -> Floats:
            rows, basis, loadings = segment
            gram = loadings.T @ compute_gram(basis, weights[rows])
            return np.asarray(np.vstack([gram, basis @ weighted_response[rows]]) @ loadings)

        sums = reduce(
            np.add, map_parallel(sum_products, segments, self._columns.size > _MIN_PARALLEL_SIZE)
        )
        gram, cross = sums[:-1], sums[-1]
        ridge = np.diag(1e-9 * gram.diagonal() + 1e-200)
        for levels in self.design.factors[:1]:
            # Removing the first factor's means solves for it exactly (Frisch-Waugh-Lovell).
            totals = np.bincount(levels, weights) + 1e-300
            sums = np.zeros((len(totals), size))
            for rows, basis, loadings in segments:
                present = np.flatnonzero(np.bincount(levels[rows]))
                by_level = [np.bincount(levels[rows], weights[rows] * x)[present] for x in basis]
                sums[present] += np.transpose(by_level) @ loadings
            means, weight_sum = sums / totals[:, None], gram[0, 0]
            gram -= means.T @ sums
            cross[1:] -= np.bincount(levels, weighted_response) @ means[:, 1:]
            gram[0], gram[:, 0], gram[0, 0] = 0.0, 0.0, weight_sum  # the intercept is not centred
        return np.linalg.solve(gram + ridge, cross)

    def _compute_means(self, levels: Ints, values: Floats) -> Floats:
        totals = np.bincount(levels, self.weights) + 1e-300
        return np.asarray((np.bincount(levels, self.weights * values) / totals)[levels])

    def _linearize(self, is_robust: bool) -> None:
        """Set the working residuals and weights at `predictor`."""
        family = self.family
        gradient, hessian = family.compute_gradient_hessian(
            self.y, family.apply_inverse_link(self.predictor)
        )
        if not family.is_quadratic:
            # A class probability near 0 or 1, or a mean near 0, would give an unbounded residual.
            hessian = np.maximum(hessian, 1e-3 * np.abs(gradient) + 1e-12)
        self.residuals, self.weights = -gradient / hessian, self.case_weights * hessian
        self.information = np.minimum(hessian * np.ones(len(self.y)), 1)
        if not is_robust or not (floor := 1e-3 * _compute_median(np.abs(self.residuals))):
            return
        scales, sizes = np.ones(len(self.y)), np.abs(self.residuals) + floor
        if (group := self.design.group) is not None:
            scales = (np.bincount(group, sizes) + sizes.mean())[group] / (np.bincount(group) + 1)[
                group
            ]
        standardized = self.residuals / scales
        limits = _MAX_RESIDUAL * scales * _compute_local_means(sizes / scales)
        self.residuals = np.clip(self.residuals, -limits, limits)
        # Differences measure the noise without the level shifts that are being looked for.
        noise = _compute_local_means(np.abs(np.diff(standardized, prepend=standardized[1])))
        scales *= np.maximum(noise, 0.3 * _compute_median(noise) + floor * 1e-3)
        self.weights = self.case_weights * (_compute_median(scales) / scales) ** 2


def _compute_local_means(values: Floats) -> Floats:
    """Return the larger of the means over the windows that end and that start at each row."""
    width = min(max(_SCALE_WINDOW_ROWS, int(_SCALE_WINDOW_FRACTION * len(values))), len(values))
    sums = np.append(0, values.cumsum())
    means = (sums[width:] - sums[:-width]) / width
    maxima: Floats = np.maximum(
        np.append(means[:1].repeat(width - 1), means),
        np.append(means, means[-1:].repeat(width - 1)),
    )
    return maxima


def _compute_median(values: Floats) -> float:
    """Return `np.median` with one partition, which is several times faster."""
    middle = len(values) // 2
    values = np.partition(values, middle)
    return float(values[middle] + values[: len(values) - middle].max()) / 2
