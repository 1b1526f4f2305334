"""Dated changes in the coefficients of a GLM."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.blas import limit_blas_threads
from upweight.evaluation.drift.bin_regression import Change
from upweight.evaluation.drift.design import DriftDesign
from upweight.evaluation.drift.row_regression import RowRegression
from upweight.evaluation.drift.segmentation import find_intercept_shifts, select_changes
from upweight.families.base import Family

_MAX_BIN_COUNT = 200
_MAX_PASS_COUNT = 3
_DATING_CRITICAL_VALUE = 7.35  # 95% point of the likelihood ratio for a break date (Hansen, 2000)
_MAX_RECOVERY_REMAINDER = 0.5  # the fraction of a shock that may remain after it has ended


class ChangePoint(NamedTuple):
    """One term's change. Times are indices of distinct timestamps."""

    time: int
    term: str
    kind: str  # "break", "gradual", "shock" or "recovery"
    before: float
    after: float
    p_value: float
    time_lower: int
    time_upper: int


@limit_blas_threads()
def find_change_points(
    design: DriftDesign, y: Floats, weights: Floats, family: Family, significance: float
) -> list[ChangePoint]:
    """Return the changes in the regression of `y` on `design`, in time order."""
    regression, time_count = RowRegression(design, y, weights, family), len(design.time_offsets) - 1
    width = -(-time_count // _MAX_BIN_COUNT)  # equal, as the AR(1) model of the bins assumes
    uniform_edges = np.append(np.arange(0, time_count - width // 2, width), time_count)
    edges, changes, bounds, moves_intercept = (
        uniform_edges,
        list[Change](),
        list[tuple[int, int]](),
        [],
    )
    regression.fit(changes)
    # Each pass selects under the weights and controls that the previous selection implies.
    for _ in range(_MAX_PASS_COUNT):
        moments = regression.compute_moments(edges)
        if not (selected := select_changes(moments, significance)):
            return []
        origin = np.append(1, -design.centers[1:] / design.scales[1:])
        # A slope that pivots about zero or about the mean leaves the level alone.
        center = design.x[:, : len(origin)].mean(axis=0)
        flags = (find_intercept_shifts(moments, selected, point) for point in (origin, center))
        moves_intercept = [a and b for a, b in zip(*flags, strict=True)]
        previous = [(change.start, change.terms) for change in changes]
        changes = [replace(c, start=int(edges[c.start]), stop=int(edges[c.stop])) for c in selected]
        regression.fit(changes)
        changes, bounds = _date_changes(regression, changes)
        regression.fit(changes)
        if previous == [(change.start, change.terms) for change in changes]:
            break
        edges = uniform_edges.copy()
        for change in changes:
            edges[1 + np.abs(uniform_edges[1:-1] - change.start).argmin()] = change.start
        edges = np.unique(edges)
    return _describe_changes(regression, changes, bounds, moves_intercept)


def _date_changes(
    regression: RowRegression, changes: list[Change]
) -> tuple[list[Change], list[tuple[int, int]]]:
    """Move each step to its maximum-likelihood timestamp, and return confidence bounds."""
    x, offsets = regression.design.x, regression.design.time_offsets
    dated, bounds, column = list[Change](), [], x.shape[1]
    for index, change in enumerate(changes):
        coefficients = regression.coefficients[column : column + len(change.terms)]
        column += len(change.terms)
        lower = dated[-1].stop + 1 if dated else 1
        upper = changes[index + 1].start if index + 1 < len(changes) else len(offsets) - 1
        if change.stop > change.start or upper <= lower:
            dated.append(change)
            bounds.append((change.start, min(change.stop, len(offsets) - 2)))
            continue
        residuals, weights = regression.residuals, regression.weights
        shift = x[:, change.terms] @ coefficients
        # In one series, prewhitening the noise dates a change of slope much more precisely.
        is_whitened = change.terms[0] and len(offsets) > len(residuals)
        rho = (
            residuals[1:] @ residuals[:-1] / (residuals @ residuals + 1e-300) if is_whitened else 0
        )
        partial = _whiten(residuals + shift * regression.get_profile(change), rho)
        first_gains, row_gains = (
            weights * s * (2 * partial - s) for s in (shift, _whiten(shift, rho))
        )
        gains = (row_gains[::-1].cumsum()[::-1] - row_gains + first_gains)[offsets[lower:upper]]
        time = lower + int(gains.argmax())
        plausible = lower + np.flatnonzero(
            gains >= gains.max() - _DATING_CRITICAL_VALUE * change.dispersion
        )
        dated.append(replace(change, start=time, stop=time))
        bounds.append((int(plausible[0]), int(plausible[-1])))
    return dated, bounds


def _whiten(values: Floats, rho: float) -> Floats:
    return np.asarray(values - rho * np.append(0, values[:-1]))


def _describe_changes(
    regression: RowRegression,
    changes: list[Change],
    bounds: list[tuple[int, int]],
    moves_intercept: list[bool],
) -> list[ChangePoint]:
    design = regression.design
    standardized, column = regression.coefficients[: len(design.names)].copy(), design.x.shape[1]

    means = design.x[:, : len(design.names)].mean(axis=0)

    def get_raw_coefficients() -> Floats:
        """The intercept is the level at the features' means."""
        values = standardized / design.scales
        values[0] = regression.offset.mean() + standardized @ means
        return values

    points = []
    for change, (lower, upper), has_intercept in zip(changes, bounds, moves_intercept, strict=True):
        before = get_raw_coefficients()
        standardized[list(change.terms)] += regression.coefficients[
            column : column + len(change.terms)
        ]
        column += len(change.terms)
        after, kind = get_raw_coefficients(), "gradual" if change.stop > change.start else "break"
        time = (change.start + change.stop) // 2
        points += [
            ChangePoint(
                time, design.names[j], kind, before[j], after[j], change.p_value, lower, upper
            )
            for j in change.terms
            if j or has_intercept
        ]
    return _classify_changes(points)


def _classify_changes(points: list[ChangePoint]) -> list[ChangePoint]:
    """Pair each break with a next change that reverses it."""
    points = points.copy()
    for term in {point.term for point in points}:
        indices = [index for index, point in enumerate(points) if point.term == term]
        for first, second in pairwise(indices):
            start, end = points[first], points[second]
            remainder = abs(end.after - start.before)
            if start.kind == "break" and remainder < _MAX_RECOVERY_REMAINDER * abs(
                start.after - start.before
            ):
                points[first], points[second] = (
                    start._replace(kind="shock"),
                    end._replace(kind="recovery"),
                )
    return points
