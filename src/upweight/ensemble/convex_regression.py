"""Convex weights by penalized least squares on walk-forward predictions, per lead bucket.

With e the baseline's errors, D the other experts' deviations from it and s2 the mean of e ** 2,
the weights w >= 0 with sum(w) <= 1 minimize

    |e - D w| ** 2 + sum(penalty * w ** 2),  where penalty = 40 * s2 + 0.05 * sum(D ** 2, axis=0).

A gate needs many independent observations before it opens. This regression uses every row, so it
also works at long leads and on panels with few timestamps.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
lazy from scipy.optimize import nnls

from upweight.base.arrays import Floats, Ints
from upweight.base.stored import ShapeChecker, stored
from upweight.families.base import Family
from upweight.online.base import TrainingBatch
from upweight.online.timeline import LEAD_BUCKET_COUNT

_FIRST_SOLVE_ROWS = 60
_GROWTH, _DISCOUNT = 1.06, 0.9  # per solve: a half-life of about a third of the rows
_PRIOR_ROWS, _RELATIVE_PENALTY = 40.0, 0.05
_MIN_COVERAGE = 0.3  # of bucket 0's rows; a bucket with fewer uses the weights of a shorter one
_CONSTRAINT_SCALE = 1e3
_MIN_RELATIVE_LOSS = 1e-20  # of the squared deviations


@stored
@dataclass
class ConvexRegression:
    """Column 0 of the experts is the baseline."""

    family: Family
    scatter: Floats  # (lead buckets, experts, experts): of e, followed by D
    counts: Floats  # (lead buckets,): the discounted number of rows
    weights: Floats  # (solves, lead buckets, experts)
    solved_counts: list[int] = field(default_factory=lambda: [0])  # the rows at each solve
    row_count: int = 0

    @classmethod
    def create(cls, expert_count: int, family: Family) -> Self:
        """Create a regression that gives the baseline all the weight."""
        scatter = np.zeros((LEAD_BUCKET_COUNT, expert_count, expert_count))
        weights = np.tile(np.eye(1, expert_count), (1, LEAD_BUCKET_COUNT, 1))
        return cls(family, scatter, np.zeros(LEAD_BUCKET_COUNT), weights)

    def add_rows(self, batch: TrainingBatch, experts: Floats) -> None:
        """Learn from `experts`, of shape (rows, lead buckets, experts), and solve when due."""
        row_counts, start = self.row_count + batch.times.row_offsets, 0
        while start < len(batch):
            due_count = max(_GROWTH * self.solved_counts[-1], _FIRST_SOLVE_ROWS)
            index = min(int(np.searchsorted(row_counts, due_count)), len(row_counts) - 1)
            rows = slice(start, start := int(batch.times.row_offsets[index]))
            self._add_scatter(experts[rows], batch.y[rows], batch.weight[rows])
            if row_counts[index] >= due_count:
                self.solved_counts.append(int(row_counts[index]))
                self.weights = np.append(self.weights, [self._solve_buckets()], axis=0)
                self.scatter *= _DISCOUNT
                self.counts *= _DISCOUNT
        self.row_count += len(batch)

    def combine_experts(self, experts: Floats, known_counts: Ints, buckets: Ints) -> Floats:
        """Return each point's weighted mean of `experts`, with the weights that it could know."""
        versions = np.searchsorted(self.solved_counts, known_counts, side="right") - 1
        deviations = experts - experts[..., :1]
        return np.asarray(experts[..., 0] + np.vecdot(self.weights[versions, buckets], deviations))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.counts, len(self.scatter))
        shapes.expect(self.weights, len(self.solved_counts), *self.scatter.shape[:2])

    def _add_scatter(self, experts: Floats, y: Floats, weight: Floats) -> None:
        baseline, bucket_count = experts[:, :, :1], experts.shape[1]
        errors = y[:, None, None] - baseline
        columns = np.concatenate([errors, experts[:, :, 1:] - baseline], axis=2)
        # At the mean of the experts, since one prediction near 0 would give its row all the weight.
        loss_weight = self.family.compute_loss_weight(experts.mean(axis=2, keepdims=True))
        columns *= np.sqrt(weight[:, None, None] * loss_weight)
        is_known = np.isfinite(columns[:, :, 0])
        columns[~is_known] = 0.0
        self.scatter[:bucket_count] += columns.transpose(1, 2, 0) @ columns.transpose(1, 0, 2)
        self.counts[:bucket_count] += is_known.sum(axis=0)

    def _solve_buckets(self) -> Floats:
        weights: Floats = self.weights[0].copy()
        for bucket, count in enumerate(self.counts):
            if count > _MIN_COVERAGE * self.counts[0]:
                weights[bucket] = _solve_weights(self.scatter[bucket], count)
            elif bucket > 1:
                weights[bucket] = weights[bucket - 1]
        return weights


def _solve_weights(scatter: Floats, count: float) -> Floats:
    """Solve by non-negative least squares, with sum(w) = 1 as a heavily weighted row."""
    loss, size = scatter[0, 0], len(scatter)
    if not _MIN_RELATIVE_LOSS * scatter.max() < loss < np.inf:
        return np.eye(1, size).ravel()
    scatter = scatter / loss
    to_errors = np.vstack([np.ones(size), -np.eye(size)[1:]])
    penalty = _PRIOR_ROWS / count + _RELATIVE_PENALTY * scatter.diagonal()
    values, vectors = np.linalg.eigh(to_errors.T @ scatter @ to_errors + np.diag([0, *penalty[1:]]))
    root = np.sqrt(values.clip(0))[:, None] * vectors.T
    design = np.vstack([root, np.full(size, _CONSTRAINT_SCALE)])
    weights = nnls(design, np.append(np.zeros(size), _CONSTRAINT_SCALE))[0]
    return np.asarray(weights / weights.sum())
