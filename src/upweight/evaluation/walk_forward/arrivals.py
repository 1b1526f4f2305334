"""Backtests under `label_time`, where labels become known out of time order.

The learner trains only on closed timestamps: those before every label that is still to arrive. At
each origin, a copy of it also trains on the later labels that are known, and predicts.
"""

from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from upweight.base.arrays import Ints, find_run_offsets
from upweight.data.roles import GroupIndex
from upweight.evaluation.walk_forward.label_queue import (
    GroupedRows,
    ReleasedRows,
    concatenate_grouped_rows,
)
from upweight.evaluation.walk_forward.retraining import OriginRetrainer
from upweight.pipeline.learner import Learner
from upweight.pipeline.open_rows import MAX_OPEN_ROWS
from upweight.pipeline.predictions import BatchResult, QueryRows


@dataclass
class ArrivalReplayer:
    """Predicts each origin as a fit on the labels that are known there would."""

    learner: Learner
    trained: Learner  # the one that made the latest prediction
    open_rows: GroupedRows | None = None  # known, but not yet passed to `learner`
    group_count: int = 0  # of the rows passed to `learner`

    def process_rows(
        self,
        released: ReleasedRows,
        queries: QueryRows,
        probabilities: tuple[float, ...],
        retrains: bool,
    ) -> Iterator[BatchResult]:
        """As `Learner.process_rows`, for rows in order of arrival.

        Without `retrains`, a model that trains on a schedule takes each label as it arrives,
        because a replay would train it again at every origin.
        """
        ticks, available = released.rows.ticks, queries.available_row_count
        is_retrained = self.learner.model.capabilities.is_retrained
        # By the number of known rows: the earliest tick still to arrive, and the latest known.
        earliest = np.minimum.accumulate(np.append(ticks, released.earliest_pending_tick)[::-1])[
            ::-1
        ]
        previous_tick = self.open_rows[0].ticks[-1] if self.open_rows else -np.inf
        is_closed = np.maximum.accumulate(np.append(previous_tick, ticks)) < earliest
        # Consecutive origins with no open rows share one pass.
        offsets = find_run_offsets(np.where(is_closed[available], -1, available)).tolist()
        runs = list(pairwise(offsets)) if len(available) else []
        row_count = 0
        for start, stop in [*runs, (len(available), len(available))]:
            new = slice(
                row_count, row_count := int(available[stop - 1]) if stop > start else len(ticks)
            )
            parts = [*filter(None, [self.open_rows]), (released.rows[new], released.group[new])]
            rows, group = concatenate_grouped_rows(parts)
            order = np.argsort(rows.ticks, kind="stable")
            rows, group = rows[order], group[order]
            run_queries = queries.select(slice(start, stop), row_count - len(rows))
            closed_count = len(rows)
            if retrains or not is_retrained:
                excess_tick = rows.ticks[-MAX_OPEN_ROWS:][:1].max(initial=-np.inf)
                closed_count = int(
                    np.searchsorted(rows.ticks, max(earliest[row_count], excess_tick))
                )
            self.group_count = max(self.group_count, int(group[:closed_count].max(initial=-1)) + 1)
            learner, self.open_rows = self.learner, None
            if closed_count < len(rows):
                if closed_count:
                    deque(learner.train(rows[:closed_count], group[:closed_count]), maxlen=0)
                rows, group = self.open_rows = rows[closed_count:], group[closed_count:]
                if start == stop:
                    continue
                learner, indices = self._copy_learner(self.open_rows)
                group, run_queries = indices[group], run_queries.select(slice(None), closed_count)
                run_queries = replace(run_queries, group=indices[run_queries.group])
            retrainer = OriginRetrainer(learner) if retrains and is_retrained else None
            unreported_count = new.stop - new.start
            for result in (retrainer or learner).process_rows(
                rows, group, run_queries, probabilities
            ):
                if stop > start:
                    self.trained = retrainer.trained if retrainer else learner
                part = result.query_slice
                yield replace(
                    result,
                    query_slice=slice(start + part.start, start + part.stop),
                    training_row_count=unreported_count,
                )
                unreported_count = 0

    def _copy_learner(self, open_rows: GroupedRows) -> tuple[Learner, Ints]:
        """Return a copy that numbers new groups as a fit would, and each group's index in it."""
        learner, groups = deepcopy(self.learner), self.learner.groups
        indices = np.arange(len(groups))
        if groups.keys.width and open_rows[1].max() >= self.group_count:
            learner.groups = GroupIndex(groups.keys[: self.group_count])
            learner.register_groups(open_rows[0])
            indices = learner.groups.get_indices(groups.keys)
        return learner, np.append(indices, -1)
