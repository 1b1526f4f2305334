"""Independent trainings as tasks on the current cluster, if there is one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from upweight.base.arrays import Floats
from upweight.base.errors import UpweightError
from upweight.base.executor import current_client, resolve_future, submit_task
from upweight.base.parallel import get_thread_count
from upweight.models.retraining.history import HistoryRows, TrainingHistory
from upweight.models.retraining.trainer import ModelTrainer, TrainedModels

type _SharedInputs = tuple[ModelTrainer, HistoryRows, TrainingHistory]


def train_on_cluster(
    trainer: ModelTrainer,
    rows: HistoryRows,
    history: TrainingHistory,
    jobs: Sequence[tuple[int, Floats | None]],
) -> list[TrainedModels | None]:
    """Train each (row count, projection) of `jobs`. None leaves a job to the calling process."""
    if (client := current_client.get()) is None or not jobs:
        return [None] * len(jobs)
    # Unlike scattered data, a task's result is recomputed if its worker is lost.
    shared = submit_task(client, _pack_inputs, trainer, rows, replace(history, batches=[]))
    # The longest jobs have priority, so that the workers finish together.
    futures = [submit_task(client, _train, shared, *job, priority=job[0]) for job in jobs]
    return [resolve_future(future) for future in futures]


def _pack_inputs(
    trainer: ModelTrainer, rows: HistoryRows, history: TrainingHistory
) -> _SharedInputs:
    return trainer, rows, history


def _train(
    shared: _SharedInputs, row_count: int, projection: Floats | None
) -> TrainedModels | None:
    """Return None on failure: the caller retries, and raises only if it needs this training."""
    trainer, rows, history = shared
    with suppress(UpweightError):
        training_rows = rows.select_rows(slice(row_count))
        return trainer.train_models(training_rows, history, projection, get_thread_count())
    return None
