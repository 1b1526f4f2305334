"""The successive trainings of a retrained model. Each runs only if a prediction needs it."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import StorageError, UpweightError
from upweight.base.parallel import get_thread_count, map_parallel
from upweight.base.stored import stored
from upweight.decay import Decay
from upweight.models.retraining.history import HistoryRows, TrainingHistory
from upweight.models.retraining.remote import train_on_cluster
from upweight.models.retraining.schedule import NO_CHECKPOINT, RetrainingSchedule
from upweight.models.retraining.trainer import ModelTrainer, TrainedModels
from upweight.online.base import FeatureProjection, QueryBatch, TrainingBatch

_RECENT_ROW_COUNT = 256
_MAX_AGE_IN_HALF_LIVES = 0.25


@stored
@dataclass
class Checkpoint:
    """A training on the first `row_count` rows of the history."""

    row_count: int
    projection: Floats | None
    models: TrainedModels | None = None  # None before it is needed, and after it is released


class RecentPredictions(NamedTuple):
    """A checkpoint's in-sample predictions for its most recent training rows."""

    rows: HistoryRows
    predictions: Floats


class CheckpointPredictions(NamedTuple):
    """Predictions with trailing axes (outputs, half-lives). NaN where no checkpoint was usable."""

    queries: Floats  # (queries, ...)
    prequential: Floats  # (rows, lead buckets, ...)
    latest: Floats  # (rows, ...): from the latest checkpoint before each row, ignoring any delay
    recent: dict[int, RecentPredictions | None]  # by the timestamp count at each new checkpoint


@stored
@dataclass
class CheckpointSequence:
    """Plans, trains, uses and releases checkpoints."""

    trainer: ModelTrainer
    schedule: RetrainingSchedule
    emit_prequential: bool
    min_row_count: int  # checkpoints with fewer rows are trained only for queries
    checkpoints: list[Checkpoint] = field(default_factory=list)
    last_projection: Floats | None = None

    @classmethod
    def create(
        cls, trainer: ModelTrainer, emit_prequential: bool, min_row_count: int
    ) -> CheckpointSequence:
        """Create an empty sequence. An explicit decay limits the age of a checkpoint."""
        decay = trainer.decay
        half_life = (
            decay.get_half_life_ticks(trainer.time_axis) if isinstance(decay, Decay) else np.inf
        )
        schedule = RetrainingSchedule(_MAX_AGE_IN_HALF_LIVES * half_life)
        return cls(trainer, schedule, emit_prequential, min_row_count)

    @property
    def latest_models(self) -> TrainedModels | None:
        return self.checkpoints[-1].models

    def process_batch(
        self,
        batch: TrainingBatch,
        queries: QueryBatch,
        history: TrainingHistory | None,
        output_count: int,
    ) -> CheckpointPredictions:
        """Predict each query and row with the checkpoint that was current for it.

        Parameters
        ----------
        batch, queries
            With compact features.
        history
            Already includes `batch`. With None, no new checkpoint is planned.
        output_count
            The number of classes so far, or 1 for regression.

        Returns
        -------
        CheckpointPredictions

        Raises
        ------
        UpweightError
            If a checkpoint that a query needs cannot be trained.
        """
        previous, row_offsets = len(self.checkpoints) - 1, batch.times.row_offsets
        has_new_rows = history is not None and len(batch) > 0
        training_times = self._plan_checkpoints(batch) if has_new_rows else row_offsets[:0]
        query_checkpoints = previous + np.searchsorted(
            row_offsets[training_times + 1], queries.available_row_count, side="right"
        )
        row_checkpoints = self._assign_rows(batch, previous, training_times)
        shape = output_count, self.trainer.model_count
        query_predictions = np.empty((len(queries), *shape))
        row_predictions = np.full((*row_checkpoints.shape, *shape), np.nan)
        recent: dict[int, RecentPredictions | None] = {int(t) + 1: None for t in training_times}
        start_times = dict(enumerate(recent, previous + 1)) if self.trainer.decay == "auto" else {}
        row_indices = np.flatnonzero(np.bincount(row_checkpoints.ravel() - NO_CHECKPOINT)[1:])
        needed = sorted(
            {*np.unique(query_checkpoints).tolist(), *row_indices.tolist(), *start_times}
        )
        all_rows = None
        if history is not None and any(self.checkpoints[i].models is None for i in needed):
            all_rows = history.concatenate_rows()
            self._train_remotely([self.checkpoints[i] for i in needed], all_rows, history)
        thread_count = get_thread_count() if len(needed) == 1 else 1

        def predict_with(index: int) -> None:
            checkpoint = self.checkpoints[index]
            span = slice(*np.searchsorted(query_checkpoints, [index, index + 1]))
            if span.stop > span.start:
                models = self._get_models(checkpoint, all_rows, history, thread_count)
                x, group = queries.x[span], queries.group[span]
                query_predictions[span] = models.predict(x, group, output_count)
            # An estimator may need more rows than an early checkpoint has. Its rows then stay NaN.
            with suppress(UpweightError):
                if row_checkpoints.size and checkpoint.row_count >= self.min_row_count:
                    models = self._get_models(checkpoint, all_rows, history, thread_count)
                    rows, columns = np.nonzero(row_checkpoints == index)
                    unique_rows, inverse = np.unique(rows, return_inverse=True)
                    x, group = batch.x[unique_rows], batch.group[unique_rows]
                    row_predictions[rows, columns] = models.predict(x, group, output_count)[inverse]
                    if index in start_times and all_rows is not None:
                        recent[start_times[index]] = _predict_recent(
                            checkpoint, all_rows, output_count
                        )
            self._release_checkpoints(index)

        # A user's estimator may not be thread-safe.
        map_parallel(predict_with, needed, use_threads=self.trainer.estimator is None)
        if len(batch):
            self._release_checkpoints(*range(len(self.checkpoints)))
        latest = row_predictions[:, 0] if row_checkpoints.size else np.empty((0, *shape))
        return CheckpointPredictions(query_predictions, row_predictions[:, 1:], latest, recent)

    def train_on_all_rows(
        self, history: TrainingHistory, output_count: int
    ) -> RecentPredictions | None:
        """Add an unscheduled checkpoint. Under decay="auto", return its recent predictions."""
        rows, checkpoint = history.concatenate_rows(), self.checkpoints[-1]
        if checkpoint.row_count < len(rows.y) or self.last_projection is not None:
            self.checkpoints.append(checkpoint := Checkpoint(len(rows.y), self.last_projection))
            self._release_checkpoints(len(self.checkpoints) - 2)
        self._get_models(checkpoint, rows, history, get_thread_count())
        is_auto = self.trainer.decay == "auto"
        return _predict_recent(checkpoint, rows, output_count) if is_auto else None

    def restart_history(self, history: TrainingHistory) -> None:
        """Continue with a `history` that lacks the rows of every existing checkpoint."""
        for checkpoint in self.checkpoints:
            checkpoint.row_count = checkpoint.row_count if checkpoint.models else 0
        self.schedule.row_count = self.schedule.trained_row_count = len(history)
        projection = history.batches[-1].projection
        self.last_projection = _get_matrix(projection, -1) if projection else None
        self.checkpoints.append(Checkpoint(len(history), self.last_projection))

    def _plan_checkpoints(self, batch: TrainingBatch) -> Ints:
        """Append the batch's checkpoints, and return the index of the timestamp before each."""
        previous_row_count = self.schedule.row_count
        time_indices = self.schedule.plan_trainings(batch.times)
        projection = batch.projection
        for t in time_indices:
            row_count = previous_row_count + int(batch.times.row_offsets[t + 1])
            matrix = _get_matrix(projection, projection.version_by_time[t]) if projection else None
            self.checkpoints.append(Checkpoint(row_count, matrix))
        self.last_projection = _get_matrix(projection, -1) if projection else None
        return time_indices

    def _assign_rows(self, batch: TrainingBatch, previous: int, training_times: Ints) -> Ints:
        """Return each row's latest checkpoint index, followed by the index for each lead bucket."""
        if not (self.emit_prequential and len(batch)):
            return np.empty((len(batch), 0), dtype=np.int64)
        times = batch.times
        latest = previous + np.searchsorted(training_times, np.arange(len(times.ticks)))
        indices = np.column_stack([latest, self.schedule.select_checkpoints(times, latest)])
        return indices.repeat(np.diff(times.row_offsets), axis=0)

    def _train_remotely(
        self, checkpoints: list[Checkpoint], rows: HistoryRows, history: TrainingHistory
    ) -> None:
        """Train the `checkpoints` with at least `min_row_count` rows on the cluster, if any."""
        pending = [c for c in checkpoints if c.models is None and c.row_count >= self.min_row_count]
        jobs = [(checkpoint.row_count, checkpoint.projection) for checkpoint in pending]
        results = train_on_cluster(self.trainer, rows, history, jobs)
        for checkpoint, models in zip(pending, results, strict=True):
            checkpoint.models = models

    def _get_models(
        self,
        checkpoint: Checkpoint,
        rows: HistoryRows | None,
        history: TrainingHistory | None,
        thread_count: int,
    ) -> TrainedModels:
        """Return the checkpoint's models, training them first if necessary."""
        if checkpoint.models is None:
            if rows is None or history is None:
                raise StorageError(
                    "The training rows that this model needs were not saved with it."
                )
            rows = rows.select_rows(slice(checkpoint.row_count))
            checkpoint.models = self.trainer.train_models(
                rows, history, checkpoint.projection, thread_count
            )
        return checkpoint.models

    def _release_checkpoints(self, *indices: int) -> None:
        """Free the models of those of `indices` that no later prediction can use."""
        retained = {len(self.checkpoints) - 1, *self.schedule.get_retained_checkpoints()}
        for index in set(indices) - retained:
            self.checkpoints[index].models = self.checkpoints[index].projection = None


def _get_matrix(projection: FeatureProjection, version: int) -> Floats:
    """Return one version as a single matrix, with the shift as its first column."""
    return np.column_stack([projection.shifts[version], projection.matrices[version]])


def _predict_recent(
    checkpoint: Checkpoint, all_rows: HistoryRows, output_count: int
) -> RecentPredictions:
    """Predict the last `_RECENT_ROW_COUNT` training rows, extended to whole timestamps."""
    assert checkpoint.models is not None
    ticks = all_rows.ticks[: checkpoint.row_count]
    order = np.argsort(ticks, kind="stable")
    first_tick = ticks[order[-_RECENT_ROW_COUNT:][0]]
    rows = all_rows.select_rows(order[np.searchsorted(ticks[order], first_tick) :])
    return RecentPredictions(rows, checkpoint.models.predict(rows.x, rows.group, output_count))
