"""The `Calibrator` protocol: quantiles of the target, from a model's prequential predictions."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, get_leading_columns
from upweight.conformal.rare_levels import RareLevelQueries
from upweight.online.base import QueryBatch, TrainingBatch

MAX_SCALE_FEATURES = 62  # the encoder's first columns, which start with the numeric features


class ObservedRows(NamedTuple):
    """Labelled rows, in whole timestamps. Values are totals, not rates per unit of exposure."""

    row_offsets: Ints  # (timestamps + 1,)
    ticks: Floats  # (timestamps,)
    y: Floats
    prequential: Floats  # (rows, the first lead buckets)
    frequency: Floats
    group: Ints
    x: Floats  # (rows, features)
    is_outlier: Bools  # such a row's label may be the outlier screen's replacement

    @classmethod
    def from_batch(cls, batch: TrainingBatch, prequential: Floats) -> Self:
        times, x = batch.times, get_leading_columns(batch.x, MAX_SCALE_FEATURES)
        y, prequential = (
            batch.y,
            prequential if prequential.size else np.full((len(batch), 1), np.nan),
        )
        if batch.exposure is not None:
            y, prequential = y * batch.exposure, prequential * batch.exposure[:, None]
        return cls(
            times.row_offsets,
            times.ticks,
            y,
            prequential,
            batch.frequency,
            batch.group,
            x,
            np.zeros(len(y), dtype=bool) if batch.is_outlier is None else batch.is_outlier,
        )

    def without_residuals(self, is_omitted: Bools) -> Self:
        """Return these rows with no prequential prediction where `is_omitted`."""
        if not is_omitted.any():
            return self
        return self._replace(prequential=np.where(is_omitted[:, None], np.nan, self.prequential))


class QuantileQueries(NamedTuple):
    """Predicted rows. Each uses earlier calls, and `available_row_count` of the observed rows."""

    probabilities: Floats  # ascending
    prediction: Floats
    available_row_count: Ints  # ascending
    lead_bucket: Ints  # a negative value selects the longest bucket with enough residuals
    leads: Floats  # in ticks
    group: Ints  # -1 for a group without any label
    x: Floats  # (queries, features)
    rare_levels: RareLevelQueries | None = None

    @classmethod
    def from_batch(
        cls,
        queries: QueryBatch,
        probabilities: Sequence[float],
        prediction: Floats,
        leads: Floats,
        rare_levels: RareLevelQueries | None,
    ) -> Self:
        return cls(
            np.array(probabilities, dtype=np.float64),
            prediction,
            queries.available_row_count,
            queries.lead_bucket,
            leads,
            queries.group,
            get_leading_columns(queries.x, MAX_SCALE_FEATURES),
            rare_levels,
        )


_NO_FLOATS, _NO_INTS = np.empty(0), np.empty(0, dtype=np.int64)
NO_QUERIES = QuantileQueries(
    _NO_FLOATS, _NO_FLOATS, _NO_INTS, _NO_INTS, _NO_FLOATS, _NO_INTS, np.empty((0, 0))
)


class Calibrator(Protocol):
    """The distribution of a model's residuals. It affects no prediction, so it may lag."""

    @abstractmethod
    def process_rows(self, rows: ObservedRows, queries: QuantileQueries = NO_QUERIES) -> Floats:
        """Learn from `rows` and answer `queries`, interleaved in time order.

        Parameters
        ----------
        rows
            The next rows. If there are none, the state must not change.
        queries
            The rows whose quantiles to predict.

        Returns
        -------
        Floats
            Shape (queries, probabilities), ascending in each row. NaN without any residual.
        """

    @abstractmethod
    def create_empty_copy(self) -> Self:
        """Return a calibrator with the same settings and no residuals."""
