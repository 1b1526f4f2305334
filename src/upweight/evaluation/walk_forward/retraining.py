"""Backtests that train at each origin, as `fit` would have."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

from upweight.base.arrays import Ints, find_run_offsets
from upweight.pipeline.dataset import EMPTY_ROWS, TrainingRows
from upweight.pipeline.learner import Learner
from upweight.pipeline.predictions import BatchResult, QueryRows


class OriginRetrainer:
    """Predicts each origin with a finalized copy of the model, which `learner` never sees."""

    def __init__(self, learner: Learner) -> None:
        self.learner = self.trained = learner
        self._is_current = False  # whether `trained` has every row of `learner`

    def process_rows(
        self, rows: TrainingRows, group: Ints, queries: QueryRows, levels: tuple[float, ...]
    ) -> Iterator[BatchResult]:
        """As `Learner.process_rows`."""
        row_count = 0
        for start, stop in pairwise(find_run_offsets(queries.available_row_count).tolist()):
            known = slice(row_count, row_count := int(queries.available_row_count[start]))
            yield from self._train_rows(rows[known], group[known], queries, levels)
            if not self._is_current:
                self.trained = replace(self.learner, model=deepcopy(self.learner.model))
                self.trained.model.finalize_fit()
                self._is_current = True
            origin_queries = queries.select(slice(start, stop), row_count)
            for result in self.trained.process_rows(EMPTY_ROWS, group[:0], origin_queries, levels):
                part = result.query_slice
                yield replace(result, query_slice=slice(start + part.start, start + part.stop))
        yield from self._train_rows(rows[row_count:], group[row_count:], queries, levels)

    def _train_rows(
        self, rows: TrainingRows, group: Ints, queries: QueryRows, levels: tuple[float, ...]
    ) -> Iterator[BatchResult]:
        if len(rows):
            self._is_current = False
            yield from self.learner.process_rows(rows, group, queries.select(slice(0), 0), levels)
