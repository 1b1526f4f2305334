"""Impute missing numbers from their recent values and from the other features of their row.

Under `"auto"`, a missing x becomes c + E[x - c | the row's other numeric features], where c is the
feature's center in the [outlier screen][upweight.screening], in the row's group if that has one.
The expectation is a linear regression on the other features' deviations, and on each center's
distance from a slower one (rate 1/256). Its error is uncorrelated with what the model sees, and so
does not bias a slope. That takes about 30 rows to learn, so earlier incomplete rows keep as little
as 1% of their weight, unless complete rows are rare. With over 100 numeric features, x becomes c.

An explicit decay uses the unweighted mean of the rows so far, which any other tool can reproduce.
That biases the slope of a trending feature, so fill such a feature yourself or drop its rows.
"""

from dataclasses import dataclass, field

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.jit import kernel
from upweight.base.stored import ShapeChecker, stored

_MAX_FEATURE_COUNT = 100  # wider rows get c alone, since each solve costs the cube of this
_INITIAL_ROW_COUNT = 200.5  # these are learned from even if no value has been missing
_SOLVE_TIME_COUNTS = np.array(sorted({*np.rint(1.5 ** np.arange(80))}))
_MIN_RIDGE = 1e-4
_INCOMPLETE_WEIGHT = 0.02
_SWEEP_COUNT = 16
_MIN_ROW_COUNT, _MIN_WEIGHT_FACTOR = 30.0, 0.01


@stored
@dataclass
class Imputer:
    """The second moments of v. They are solved whenever the timestamps have grown by half."""

    moments: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    solved_moments: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    row_count: float = 0.0
    solved_row_count: float = 0.0
    complete_row_count: float = 0.0
    solved_complete_count: float = 0.0
    time_count: int = 0
    has_seen_missing: bool = False

    def check_shapes(self, shapes: ShapeChecker) -> None:
        size = 2 * shapes["numeric_count"] if len(self.moments) else 0
        shapes.expect(self.moments, size, size)
        shapes.expect(self.solved_moments, size, size)

    def select_times(self, row_offsets: Ints, frequency: Floats, first_missing_row: int) -> Bools:
        """Mark the timestamps to learn from: the initial ones, and all from the first gap on."""
        is_selected = (row_offsets[1:] > first_missing_row) | self.has_seen_missing
        if self.row_count < _INITIAL_ROW_COUNT:
            offsets = row_offsets[: int(_INITIAL_ROW_COUNT) + 2]
            counts = np.add.reduceat(frequency[: offsets[-1]], offsets[:-1])
            previous_counts = self.row_count + counts.cumsum() - counts
            is_selected[: len(counts)] |= previous_counts < _INITIAL_ROW_COUNT
        return is_selected

    def impute_rows(
        self,
        x: Floats,
        centers: Floats,
        weight: Floats,
        frequency: Floats,
        row_offsets: Ints,
        available_time_count: Ints,
    ) -> tuple[Floats, Floats]:
        """Learn from the training rows, and replace the NaN of `x`.

        Parameters
        ----------
        x : (training rows + queries, features)
        centers : (training rows + queries, 2, features)
            c and s. A missing value stays NaN where c is NaN.
        weight, frequency : (training rows,)
        row_offsets : (timestamps + 1,)
            The first training row of each timestamp, then their count.
        available_time_count : (queries,)
            The timestamps that precede each query, ascending.

        Returns
        -------
        x : (training rows + queries, features)
        weight_factors : (training rows,)
            Below 1 for a row that was imputed from few earlier rows.
        """
        center, feature_count, time_count = centers[:, 0], x.shape[1], len(row_offsets) - 1
        weight_factors = np.ones(len(weight))
        if feature_count > _MAX_FEATURE_COUNT:
            self.row_count += float(frequency.sum())
            return np.where(np.isnan(x), center, x), weight_factors
        v = np.hstack([x - center, center - centers[:, 1]])
        v[np.isnan(v)] = 0
        is_missing = np.isnan(x)
        # An imputed entry only repeats the estimate that produced it.
        is_incomplete = (is_missing & ~np.isnan(center))[: len(weight)].any(axis=1)
        weight = np.where(is_incomplete, _INCOMPLETE_WEIGHT * weight, weight)
        solves = _SOLVE_TIME_COUNTS - self.time_count
        solves = solves[(solves > 0) & (solves <= time_count)].astype(np.int64)
        if not is_missing.any():
            solves = solves[-1:]
        if time_count and not len(self.moments):
            self.moments, self.solved_moments = np.zeros((2, v.shape[1], v.shape[1]))
        row_stops = row_offsets[[0, *solves, -1]]
        query_stops = len(weight) + np.searchsorted(available_time_count, [0, *solves, np.inf])
        for index in range(len(solves) + 1):
            if index:
                self.solved_moments, self.solved_row_count = self.moments, self.row_count
                self.solved_complete_count = self.complete_row_count
            rows, queries = (slice(*stops[index : index + 2]) for stops in (row_stops, query_stops))
            if self.solved_row_count and (is_missing[rows].any() or is_missing[queries].any()):
                precision = self._compute_precision()
                for part in rows, queries:
                    _solve_missing_entries(precision, is_missing[part], v[part])
            if rows.stop > rows.start:
                weight_factors[rows][is_incomplete[rows]] = self._compute_weight_factor()
                self.complete_row_count += float(frequency[rows] @ ~is_incomplete[rows])
                self.moments = self.moments + (v[rows].T * weight[rows]) @ v[rows]
                self.row_count += float(frequency[rows].sum())
        self.time_count += time_count
        return np.where(is_missing, center + v[:, :feature_count], x), weight_factors

    def _compute_weight_factor(self) -> float:
        """Return an incomplete row's factor. It is near 1 if complete rows are too rare to fit."""
        row_count = self.solved_row_count + 1
        factor = 1 / (1 + (_MIN_ROW_COUNT / row_count) ** 4)
        exponent = min(2 * (self.solved_complete_count + 1) / row_count, 1.0)
        return float(max(factor, _MIN_WEIGHT_FACTOR) ** exponent)

    def _compute_precision(self) -> Floats:
        """Invert the moments, under a ridge that grows with the dimensions per row."""
        scale = np.sqrt(np.diagonal(self.solved_moments))
        scale = np.where(scale > 0, scale, 1)
        correlation = self.solved_moments / scale / scale[:, None]
        ratio = len(scale) / self.solved_row_count
        np.fill_diagonal(correlation, 1 + ratio / 4 + 2 * ratio**2 + _MIN_RIDGE)
        return np.asarray(np.linalg.inv(correlation) / scale / scale[:, None])


@kernel
def _solve_missing_entries(precision: Floats, is_missing: Bools, v: Floats) -> None:
    """Solve (precision @ v[i])[j] = 0 for the missing j of each row i, by Gauss-Seidel."""
    for i in range(len(v)):
        missing_count = 0
        for j in range(is_missing.shape[1]):
            missing_count += is_missing[i, j]
        for _ in range(missing_count if missing_count < 2 else _SWEEP_COUNT):
            for j in range(is_missing.shape[1]):
                if is_missing[i, j]:
                    total = 0.0
                    for k in range(len(precision)):
                        total += precision[j, k] * v[i, k]
                    v[i, j] -= total / precision[j, j]
