"""A batch's rows followed by its queries, and one booster's pass over them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.models.boosting.adaptation import OUTPUT_COUNT
from upweight.models.boosting.booster import OnlineBooster
from upweight.models.boosting.features import CATEGORY, NUMBER, Columns
from upweight.models.boosting.rows import TreeRows
from upweight.numerics.sample_weights import compute_canonical_order
from upweight.online.base import QueryBatch, TrainingBatch


@dataclass(frozen=True)
class Points:
    """Known counts are numbers of rows, from the start of the history."""

    batch: TrainingBatch
    queries: QueryBatch
    row_known_counts: Ints  # (rows, lead buckets)
    query_known_counts: Ints
    row_order: Ints  # orders each timestamp's rows by value, so their input order is irrelevant

    @classmethod
    def create(
        cls,
        batch: TrainingBatch,
        queries: QueryBatch,
        columns: Columns,
        known_counts: tuple[Ints, Ints],
    ) -> Self:
        """Describe one batch. `known_counts` are those of the rows and of the queries."""
        order = np.arange(len(batch))
        if len(batch) > len(batch.times.ticks):
            x = np.array(columns.select_values(NUMBER, CATEGORY))[:, : len(batch)].T
            ticks = batch.times.repeat_per_row(batch.times.ticks)
            order = order[compute_canonical_order(x, batch.y, batch.weight, ticks)]
        return cls(batch, queries, *known_counts, order)

    def run_booster(
        self, booster: OnlineBooster, columns: Columns, offset: Floats
    ) -> tuple[Floats, Floats]:
        """Train `booster` on the rows, and predict every point.

        Parameters
        ----------
        booster
            It has seen every earlier batch.
        columns, offset
            The points' features, and the linear predictor that the trees add to.

        Returns
        -------
        scores : (points, OUTPUT_COUNT)
            Linear predictors. Those of rows are at lead bucket 0.
        delayed_scores : (rows, later lead buckets, OUTPUT_COUNT)
            NaN unless the booster is static.
        """
        batch, queries, row_count = self.batch, self.queries, len(self.batch)
        padding = np.zeros(len(queries))
        points = TreeRows(
            columns.build_matrix(),
            offset,
            np.append(batch.group, queries.group),
            np.append(batch.y, padding),
            np.append(batch.weight, padding),
        )
        if row_count:
            rows = points.select_rows(self.row_order)
            booster.add_rows(rows, batch.times.row_offsets, columns.kinds)

        def predict_rows(bucket: int) -> Floats:
            rows = points.select_rows(slice(row_count))
            return booster.predict_points(1 + bucket, rows, self.row_known_counts[:, bucket])

        if batch.times.is_undelayed:  # rows and queries then share one pass of the live cursor
            counts = np.append(self.row_known_counts[:, 0], self.query_known_counts)
            order, scores = np.argsort(counts, kind="stable"), np.empty((len(counts), OUTPUT_COUNT))
            ordered = points.select_rows(order) if row_count and len(queries) else points
            scores[order] = booster.predict_points(0, ordered, counts[order], booster.row_count)
        else:
            rows, counts = points.select_rows(slice(row_count, None)), self.query_known_counts
            query_scores = booster.predict_points(0, rows, counts, booster.row_count)
            scores = np.concatenate([predict_rows(0), query_scores])
        delayed = np.full((row_count, self.row_known_counts.shape[1] - 1, OUTPUT_COUNT), np.nan)
        for index in range(delayed.shape[1] * booster.is_static):
            delayed[:, index] = predict_rows(1 + index)
        return scores, delayed
