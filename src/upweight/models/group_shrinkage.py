"""Learned shrinkage of a young group's own model toward the pooled model, under decay="auto".

With `per_group=True` and `"auto"`, a linear model's group is young until it has 8 rows per
coefficient. It then predicts c + B·(q - c), where c = p + A·m. Here p is the pooled prediction, m
the group's mean of y - p, and q its own model's prediction. A is n·τ² / (n·τ² + σ²) for n rows,
with the variances between and within groups estimated from all young rows. B, in [0, 1], is fitted
on the walk-forward errors of groups with about as many rows, and is 0 up to one row per
coefficient. `coefficients()` shows the group's own model.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints, factorize_indices, find_run_offsets, pad_array
from upweight.base.parallel import run_pair
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.outputs import encode_labels
from upweight.families.base import Family
from upweight.models.composite import PooledFallbackModel
from upweight.numerics.running_totals import sum_earlier_rows
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, TrainingBatch

_YOUNG_ROWS_PER_COEFFICIENT = 8
_COEFFICIENTS_PER_CATEGORY = 4  # a guess, since the level count is not known in advance
_BINS_PER_OCTAVE, _BIN_COUNT = 2, 32  # of a group's row count
_PRIOR_ROW_COUNT = 4.0  # the weight of a prior, in rows of residual variance
_PRIOR_BETWEEN_FRACTION = 0.2  # τ² / (τ² + σ²), with the weight of one row
_MAX_BOUND_FRACTION = 0.95  # of the distance from p to a bound of the mean, that a * m may cover
_OUTLIER_WEIGHT_FACTOR = 1e-20
_MIN_PARALLEL_ROW_COUNT = 10_000
_EVIDENCE_SIZE = 7  # the row count, then the weighted products mm, mr, dm, dd, dr and rr


class YoungRows(NamedTuple):
    """The training rows or queries of young groups."""

    indices: Ints
    available_row_count: Ints
    row_count: Floats  # of the group, at that point
    pooled: Floats
    mean_residual: Floats

    @property
    def bins(self) -> Ints:
        return _assign_bins(self.row_count)


@stored
@dataclass
class YoungGroups:
    """Each group's row count, and its residuals from the pooled model while it is young."""

    row_counts: Floats = field(default_factory=lambda: np.zeros((0, 1)))
    residual_sums: Floats = field(default_factory=lambda: np.zeros((0, 2)))  # w and w * residual

    def process_batch(
        self, pooled: OnlineModel, batch: TrainingBatch, queries: QueryBatch
    ) -> tuple[YoungRows, YoungRows]:
        """Train `pooled` and this object on `batch`. Return the young rows and young queries."""
        if len(batch):
            group_count = max(len(self.row_counts), int(batch.group.max()) + 1)
            self.row_counts = pad_array(self.row_counts, group_count, 1)
            self.residual_sums = pad_array(self.residual_sums, group_count, 2)
        time_starts = batch.times.row_offsets[:-1].repeat(np.diff(batch.times.row_offsets))
        group = np.concatenate([batch.group, queries.group])
        available = np.concatenate([time_starts, queries.available_row_count])
        counts = sum_earlier_rows(
            self.row_counts, batch.group, batch.frequency[:, None], group, available, len(batch)
        )[:, 0]
        young = np.flatnonzero(counts < _YOUNG_ROWS_PER_COEFFICIENT * count_coefficients(batch))
        split = int(np.searchsorted(young, len(batch)))
        rows, query_rows = young[:split], young[split:] - len(batch)
        group, available, counts = group[young], available[young], counts[young]

        predictions, order = np.empty(len(young)), np.argsort(available, kind="stable")
        if len(batch) or len(young):
            versions = queries.projection_version
            if batch.projection is not None and versions is not None:
                times = np.searchsorted(batch.times.row_offsets, available[:split])
                row_versions = np.append(0, batch.projection.version_by_time)[times]
                versions = np.concatenate([row_versions, versions[query_rows]])[order]
            x = np.hstack([batch.x.T.take(rows, 1), queries.x.T.take(query_rows, 1)]).take(order, 1)
            pooled_queries = QueryBatch(x.T, group[order], available[order], 0 * order, versions)
            output = pooled.process_batch(_suppress_outliers(batch), pooled_queries)
            predictions = output.prediction[order.argsort()]

        # A multiclass model has no mean residual.
        residuals = np.zeros(split) if predictions.ndim > 1 else batch.y[rows] - predictions[:split]
        weight = np.where(np.isnan(residuals), 0.0, batch.weight[rows])
        values = np.column_stack([weight, weight * np.nan_to_num(residuals)])
        limits = np.searchsorted(rows, available)
        sums = sum_earlier_rows(self.residual_sums, group[:split], values, group, limits, split)
        columns: tuple[Any, ...] = available, counts, predictions, _compute_means(sums)
        return (
            YoungRows(rows, *(column[:split] for column in columns)),
            YoungRows(query_rows, *(column[split:] for column in columns)),
        )

    def look_up(self, groups: Ints) -> YoungRows:
        """Return one point for each of `groups`, without a pooled prediction."""
        zeros, none = np.zeros_like(groups), groups[:0]
        counts, sums = (
            sum_earlier_rows(totals, none, totals[:0], groups, zeros, 0)
            for totals in (self.row_counts, self.residual_sums)
        )
        return YoungRows(none, zeros, counts[:, 0], np.empty(0), _compute_means(sums))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.row_counts, shapes["group_count"], 1)
        shapes.expect(self.residual_sums, shapes["group_count"], 2)


@stored
@dataclass
class ShrunkGroupModel(PooledFallbackModel):
    """A model per group, whose predictions for young groups are shrunk toward `pooled`'s."""

    family: Family
    young_groups: YoungGroups
    evidence: Floats  # (bins, `_EVIDENCE_SIZE`)

    @classmethod
    def create(cls, per_group: OnlineModel, pooled: OnlineModel, family: Family) -> Self:
        return cls(per_group, pooled, family, YoungGroups(), np.zeros((_BIN_COUNT, _EVIDENCE_SIZE)))

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        process_groups = partial(self.per_group.process_batch, batch, queries)
        if queries.include_terms and not len(batch):
            return process_groups()
        if len(queries) and not len(batch):
            return self._shrink_queries(batch, queries, process_groups())
        output, young = run_pair(
            process_groups,
            partial(self.young_groups.process_batch, self.pooled, batch, queries),
            len(batch) > _MIN_PARALLEL_ROW_COUNT,
        )
        rows, young_queries = young
        if not (len(rows.indices) or len(young_queries.indices)):
            return output
        own = output.prequential[rows.indices]
        labels = (values[rows.indices] for values in (batch.y, batch.weight, batch.frequency))
        both = YoungRows._make(map(np.concatenate, zip(rows, young_queries, strict=True)))
        values = compute_evidence(rows, own[:, 0], *labels)
        reliability, weight = self._fit_weights(rows, both, values, count_coefficients(batch))
        center = self._shift_pooled(both.pooled.T, reliability * both.mean_residual)

        def shrink(predictions: Floats, part: slice) -> Floats:
            """Shrink `predictions`, whose last axis is `part` of `both`."""
            return _shrink_predictions(predictions, center[..., None, part], weight[part])

        row_part, query_part = slice(len(own)), slice(len(own), None)
        output.prequential[rows.indices] = np.where(np.isnan(own), own, shrink(own.T, row_part).T)
        for predictions in output.prediction, output.undecayed:
            values = predictions[young_queries.indices, None]
            predictions[young_queries.indices, None] = shrink(values.T, query_part).T
        return output

    def check_shapes(self, shapes: ShapeChecker) -> None:
        super().check_shapes(shapes)
        shapes.expect(self.evidence, _BIN_COUNT, _EVIDENCE_SIZE)

    def _shrink_queries(
        self, batch: TrainingBatch, queries: QueryBatch, output: BatchOutput
    ) -> BatchOutput:
        """Shrink the groups' own `output` for an empty batch, with weights found once per group."""
        groups, index = factorize_indices(queries.group)
        points, coefficient_count = self.young_groups.look_up(groups), count_coefficients(batch)
        is_young = points.row_count < _YOUNG_ROWS_PER_COEFFICIENT * coefficient_count
        if not is_young.any():
            return output
        no_evidence = np.empty((0, _EVIDENCE_SIZE))
        reliability, weight = self._fit_weights(points, points, no_evidence, coefficient_count)
        pooled_queries = replace(queries, lead_bucket=np.zeros_like(index), scoring=None)
        pooled = self.pooled.process_batch(batch, pooled_queries).prediction
        center = self._shift_pooled(pooled.T, (reliability * points.mean_residual)[index])
        weight, mask = weight[index], True if is_young.all() else is_young[index]
        for values in output.prediction, output.undecayed:
            np.copyto(values.T, _shrink_predictions(values.T, center, weight), where=mask)
        return output

    def _shift_pooled(self, pooled: Floats, shifts: Floats) -> Floats:
        """Return c of the module docstring, within the bounds of the mean."""
        if np.isfinite(low := self.family.min_mean):
            shifts = np.maximum(shifts, _MAX_BOUND_FRACTION * (low - pooled))
        if np.isfinite(high := self.family.max_mean):
            shifts = np.minimum(shifts, _MAX_BOUND_FRACTION * (high - pooled))
        return np.asarray(pooled + shifts)

    def _fit_weights(
        self, rows: YoungRows, points: YoungRows, values: Floats, coefficient_count: int
    ) -> tuple[Floats, Floats]:
        """Add the evidence `values` of `rows`, and return A and B of the module docstring.

        `points` are `rows` and then the queries.
        """
        size, row_count, split = points.row_count, len(values), 0
        if row_count:  # consecutive points with the same origin and size share their weights
            is_query = np.arange(len(size)) >= row_count
            offsets = find_run_offsets(points.available_row_count, size, is_query.astype(np.int64))
            starts, index = offsets[:-1], np.arange(len(offsets) - 1).repeat(np.diff(offsets))
            size, split = size[starts], int(np.searchsorted(starts, row_count))
            limits = np.searchsorted(rows.indices, points.available_row_count[starts])
        else:  # the evidence is constant, so only a group's row count matters
            size = np.unique(size)
            index, limits = size.searchsorted(points.row_count), np.zeros(len(size), np.int64)
        bins = _assign_bins(size)
        row_bins = bins[index[:row_count]]
        # Bin 0 is omitted, since its rows may have no mean residual yet.
        totals, keys = self.evidence[1:].sum(axis=0, keepdims=True), np.zeros_like(limits)
        later_values = values * (row_bins > 0)[:, None]
        totals = sum_earlier_rows(totals, 0 * row_bins, later_values, keys, limits, split)
        evidence = sum_earlier_rows(self.evidence, row_bins, values, bins, limits, split)
        count, mm, mr, dm, dd, dr, rr = evidence.T
        a = _compute_reliability(totals, size)
        # Least squares on as many rows as coefficients has an unbounded variance.
        prior = np.maximum(1 - 2 * coefficient_count / np.maximum(size, 1.0), 0.0)
        squares, products = dd - a * (2 * dm - a * mm), dr - a * (dm + mr - a * mm)
        b = _fit_weight(squares, products, rr - a * (2 * mr - a * mm), count, prior)
        b = np.minimum(b, np.maximum(size / coefficient_count - 1, 0.0))
        return a[index], b[index]


def _shrink_predictions(predictions: Floats, center: Floats, weight: Floats) -> Floats:
    shrunk = center + weight * (predictions - center)
    is_missing = np.isnan(shrunk)
    return (
        np.where(is_missing, np.fmax(predictions, center), shrunk) if is_missing.any() else shrunk
    )


def _compute_means(sums: Floats) -> Floats:
    return np.divide(sums[:, 1], sums[:, 0], out=np.zeros(len(sums)), where=sums[:, 0] > 0)


def _suppress_outliers(batch: TrainingBatch) -> TrainingBatch:
    """Return `batch` with the weights of its outlier rows below the solver's pivot tolerance.

    In a rank-deficient system, a row of weight 1e-6 adds a pivot that amplifies rounding errors
    above that tolerance, and the pooled predictions become arbitrary.
    """
    if batch.is_outlier is None:
        return batch
    factors = np.where(batch.is_outlier, _OUTLIER_WEIGHT_FACTOR, 1.0)
    return replace(batch, weight=batch.weight * factors)


def _assign_bins(row_count: Floats) -> Ints:
    octaves = np.log2(np.maximum(row_count, 1.0))
    return np.asarray(np.minimum(_BINS_PER_OCTAVE * octaves + 1e-6, _BIN_COUNT - 1), np.int64)


def count_coefficients(batch: TrainingBatch) -> int:
    """Estimate a group's coefficient count, without looking at later rows."""
    assert batch.encoder is not None
    category_count = len(batch.encoder.categorical_features)
    return 1 + len(batch.encoder.numeric_features) + _COEFFICIENTS_PER_CATEGORY * category_count


def compute_evidence(
    rows: YoungRows, own: Floats, y: Floats, weight: Floats, frequency: Floats
) -> Floats:
    """Return each row's products of m, d = q - p and r = y - p, or zeros if p is unknown."""
    labels = encode_labels(y, own.shape[1] if own.ndim > 1 else 0)
    pooled = rows.pooled.reshape(labels.shape)
    m, d, r = rows.mean_residual[:, None], own.reshape(labels.shape) - pooled, labels - pooled
    d = np.where(np.isnan(d), m, d)  # a group has no q before it has a row per coefficient
    pairs = (m, m), (m, r), (d, m), (d, d), (d, r), (r, r)
    products = (weight * (u * v).sum(axis=1) for u, v in pairs)
    return np.where(np.isnan(r[:, :1]), 0.0, np.column_stack([frequency, *products]))


def _compute_reliability(totals: Floats, row_count: Floats) -> Floats:
    """Return n·τ² / (n·τ² + σ²). The products mr estimate τ², and rr estimate τ² + σ²."""
    count, _, mr, *_, rr = totals.T
    estimate = np.clip(mr / np.where(rr > 0, rr, np.inf), 0, 1)
    fraction = (count * estimate + _PRIOR_BETWEEN_FRACTION) / (count + 1)
    return np.asarray(row_count * fraction / (1 + (row_count - 1) * fraction))


def _fit_weight(xx: Floats, xy: Floats, yy: Floats, count: Floats, prior: Floats) -> Floats:
    """Return the posterior mean slope of y on x, clipped to [0, 1], from their sums of products."""
    with np.errstate(divide="ignore", invalid="ignore"):
        residual_sum = np.maximum(yy - xy * np.clip(xy / xx, 0, 1), 0.0)
        penalty = _PRIOR_ROW_COUNT * residual_sum / count
        slope = np.clip((xy + penalty * prior) / (xx + penalty), 0, 1)
    return np.where((count > 2) & (xx > 1e-12 * yy), slope, prior)
