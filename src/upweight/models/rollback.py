"""Undo the training on a run of extreme values, once the run has ended.

While it lasts, a run of wrong values looks like a level shift, and the model must follow it. So the
model is copied at the run's second timestamp, and that copy replaces it once the column is back in
its earlier range. The [outlier screen][upweight.screening] finds the runs: those of the whole
table, whose first value is over 3 times its bound.

After 32 timestamps the screen accepts the new level. The run is then undone only if the column
jumps back and stays for 3 timestamps, before the run is as long as the history that precedes it.
"""

from copy import deepcopy
from dataclasses import dataclass, field, replace

import numpy as np

from upweight.base.stored import ShapeChecker, stored
from upweight.models.linear import LinearModel
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, TrainingBatch, iterate_models
from upweight.online.slicing import concatenate_outputs, select_head, select_tail
from upweight.screening.envelope import SHIFT, SUSPECT
from upweight.screening.long_runs import RETURN


@stored
@dataclass
class SizedModel:
    """A model that may have seen fewer columns and groups than its learner has."""

    model: OnlineModel
    column_count: int = 0
    group_count: int = 0

    def record_sizes(self, batch: TrainingBatch) -> None:
        """Set the counts to those of a model that has been trained on `batch`."""
        self.column_count = batch.x.shape[1]
        self.group_count = max(self.group_count, int(batch.group.max()) + 1)

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        if len(batch):
            self.record_sizes(batch)
        elif self.group_count and self.column_count < batch.x.shape[1]:
            batch = replace(batch, x=batch.x[:, : self.column_count])
            queries = replace(queries, x=queries.x[:, : self.column_count])
        return self.model.process_batch(batch, queries)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_index(self.column_count, shapes["feature_count"] + 1)
        shapes.define(feature_count=self.column_count, group_count=self.group_count)
        shapes.define(model_count=min(shapes["model_count"], self.group_count))


@stored
@dataclass
class RollbackModel:
    """A model, and during a run its earlier copy.

    The sums behind least-squares standard errors are not copied, because a cluster's workers add to
    them later. They skip the rows of a run instead.
    """

    current: SizedModel
    checkpoint: SizedModel | None = None
    rollback_count: int = 0
    # During a long run: its checkpoint, and the model at its `SHIFT`, whose sums are still clean.
    long_run_copies: list[SizedModel] = field(default_factory=list)

    @property
    def model(self) -> OnlineModel:
        return self.current.model

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        """As `OnlineModel.process_batch`."""
        if not len(batch) or (batch.run_verdicts is None and not self.checkpoint):
            return self.current.process_batch(batch, queries)
        verdicts, outputs = np.zeros(len(batch.times.ticks), np.int8), []
        if batch.run_verdicts is not None:
            verdicts = np.maximum.reduceat(batch.run_verdicts, batch.times.row_offsets[:-1])
        first_time = 0
        is_change = np.diff(verdicts == SUSPECT, prepend=bool(self.checkpoint))
        for time in np.flatnonzero(is_change | (verdicts >= SHIFT)).tolist():
            head = select_head(batch, queries, time - first_time)
            if len(head[0]) or len(head[1]):
                outputs.append(self.current.process_batch(*head))
            (batch, queries), first_time = select_tail(batch, queries, time - first_time), time
            self._apply_verdict(verdicts[time])
        return concatenate_outputs(*outputs, self.current.process_batch(batch, queries))

    def _apply_verdict(self, verdict: int) -> None:
        checkpoint, self.checkpoint = self.checkpoint, None
        if verdict == SUSPECT:
            self._save_checkpoint()
        elif verdict == SHIFT:
            self.long_run_copies = [checkpoint, deepcopy(self.current)] if checkpoint else []
        elif verdict:
            if verdict == RETURN and self.long_run_copies:
                self._restore_checkpoint(*self.long_run_copies)
            self.long_run_copies = []
        elif checkpoint:
            self._restore_checkpoint(checkpoint, self.current)

    def _save_checkpoint(self) -> None:
        models = _find_least_squares_models(self.model)
        omitted = {id(sums): None for each in models for sums in (each.sandwich, each.score_sums)}
        self.checkpoint = deepcopy(self.current, omitted)

    def _restore_checkpoint(self, checkpoint: SizedModel, source: SizedModel) -> None:
        """Continue from `checkpoint`, with the sums of `source`."""
        models = map(_find_least_squares_models, (checkpoint.model, source.model))
        for restored, discarded in zip(*models, strict=True):
            restored.sandwich, restored.score_sums = discarded.sandwich, discarded.score_sums
        self.current = checkpoint
        self.rollback_count += 1


def _find_least_squares_models(model: OnlineModel) -> list[LinearModel]:
    parts = iterate_models(model)
    return [
        each for each in parts if isinstance(each, LinearModel) and each.experts.family.is_quadratic
    ]
