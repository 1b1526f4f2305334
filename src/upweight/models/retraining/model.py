"""Trees and estimators as an `OnlineModel`, with an explicit decay or an ensemble of decays."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.decay import Decay
from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.ensemble import Ensemble
from upweight.ensemble.outputs import encode_labels, normalize_outputs
from upweight.experts.recalibration import (
    CalibrationRestart,
    CalibrationRows,
    RecalibrationExperts,
    RecalibrationSource,
)
from upweight.families.base import Family
from upweight.models.estimators.adapter import get_estimator_notes
from upweight.models.retraining.checkpoints import (
    CheckpointPredictions,
    CheckpointSequence,
    RecentPredictions,
)
from upweight.models.retraining.feature_view import compact_features, expand_features
from upweight.models.retraining.history import TrainingHistory
from upweight.models.retraining.trainer import MIN_GROUP_ROWS, ModelTrainer
from upweight.online.base import (
    BatchOutput,
    Capabilities,
    EffectiveWindow,
    OnlineModel,
    QueryBatch,
    StageWeights,
    TrainingBatch,
)
from upweight.online.timeline import Timeline

# Training rows before the first prequential prediction. An aggregator overfits on fewer.
_MIN_ROWS_FOR_INTERVALS, _MIN_ROWS_FOR_AGGREGATION = 10, 30
_SCHEDULE_NOTE = (
    "Trees and estimators were trained on a schedule, so a fresh fit may do a little better. Give "
    "an interval between origins to train at each one."
)
# Of the effective sample size of a model that was loaded without its rows.
_RESUME_FRACTION = 0.5


@stored
class ScheduledState(NamedTuple):
    """The fields of a `RetrainedModel` that its final training changes."""

    checkpoints: CheckpointSequence
    undecayed_checkpoints: CheckpointSequence | None
    recalibration: RecalibrationExperts | None


@stored
@dataclass
class RetrainedModel(OnlineModel):
    """A batch learner that is retrained on a schedule, and recalibrated under decay="auto"."""

    checkpoints: CheckpointSequence
    undecayed_checkpoints: CheckpointSequence | None  # the baseline of an explicit decay
    recalibration: RecalibrationExperts | None
    aggregator: Aggregator | None
    is_multiclass: bool  # has one output per class
    stored_notes: list[str]
    class_count: int = 0  # 0 unless `is_multiclass`
    is_finalized: bool = False
    history: TrainingHistory | None = field(default=None, metadata=private_rows())
    # The rows of updates since a load without `history`, until they are enough to train on.
    collected: TrainingHistory | None = field(default=None, metadata=private_rows())
    # From before the final training. An update continues from it, and so equals a refit.
    scheduled: ScheduledState | None = field(default=None, metadata=private_rows())

    @classmethod
    def create(
        cls,
        trainer: ModelTrainer,
        family: Family,
        *,
        emit_prequential: bool,
        include_undecayed: bool,
        is_blended: bool,
    ) -> RetrainedModel:
        """Create an untrained model.

        Parameters
        ----------
        trainer
            The estimator and its decay.
        family
            `Binomial` for any classification.
        emit_prequential
            Whether to predict each row before training on it. decay="auto" always does.
        include_undecayed
            Whether an explicit decay also trains a baseline without decay.
        is_blended
            Whether a `BlendModel` aggregates the prequential predictions.

        Returns
        -------
        RetrainedModel
        """
        is_auto, is_classification = trainer.decay == "auto", family.is_classification
        min_rows = _MIN_ROWS_FOR_AGGREGATION if is_auto or is_blended else _MIN_ROWS_FOR_INTERVALS
        checkpoints = CheckpointSequence.create(trainer, emit_prequential or is_auto, min_rows)
        undecayed = None
        if include_undecayed and isinstance(trainer.decay, Decay):
            undecayed = CheckpointSequence(
                replace(trainer, decay=None), deepcopy(checkpoints.schedule), is_blended, min_rows
            )
        experts = RecalibrationExperts(trainer.model_count, family) if is_auto else None
        notes = []
        if trainer.estimator is not None:
            notes += get_estimator_notes(trainer.estimator, is_classification)
        if trainer.per_group:
            notes.append(f"A group with under {MIN_GROUP_ROWS} rows gets the pooled fit.")
        return cls(
            checkpoints,
            undecayed,
            experts,
            Aggregator.create(experts.expert_count, 0, family=family) if experts else None,
            is_classification and not trainer.is_binary,
            notes,
            history=TrainingHistory(),
        )

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            retains_rows=True,
            is_retrained=True,
            defers_training=not self.checkpoints.emit_prequential,
        )

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        if queries.include_terms:
            missing = np.full(len(queries), np.nan)
            return BatchOutput(missing, missing.copy(), np.empty((0, 0)))
        encoder = batch.encoder
        assert encoder is not None
        batch = replace(batch, x=compact_features(batch.x, batch.codes, encoder))
        queries = replace(queries, x=compact_features(queries.x, queries.codes, encoder))
        if len(batch):
            self._append_batch(batch)
        decayed = undecayed = self._predict(self.checkpoints, batch, queries)
        if self.undecayed_checkpoints:
            undecayed = self._predict(self.undecayed_checkpoints, batch, queries)
        if self.recalibration:
            prediction, prequential = self._aggregate(decayed, batch, queries)
        else:
            prediction = self._select_first_model(decayed.queries)
            prequential = self._select_first_model(decayed.prequential)
        output = BatchOutput(prediction, self._select_first_model(undecayed.queries), prequential)
        if isinstance(self.checkpoints.trainer.decay, Decay) and not self.undecayed_checkpoints:
            output.undecayed[:] = np.nan
        elif queries.include_undecayed_prequential:
            output.undecayed_prequential = self._select_first_model(undecayed.prequential)
        return output

    def finalize_fit(self) -> None:
        """Train on every row."""
        self._resume_training()
        if self.history is not None:
            self.scheduled = self.scheduled or deepcopy(
                ScheduledState(self.checkpoints, self.undecayed_checkpoints, self.recalibration)
            )
            recent = self.checkpoints.train_on_all_rows(self.history, self._output_count)
            if self.recalibration:
                self.recalibration.restart_calibration(self._create_restart(recent))
            if self.undecayed_checkpoints:
                self.undecayed_checkpoints.train_on_all_rows(self.history, self._output_count)
        self.is_finalized = True

    def replay_prequential(self, label_delay: float) -> Iterator[tuple[TrainingBatch, Floats]]:
        if self.history is None or self.checkpoints.emit_prequential:
            return
        checkpoints = CheckpointSequence.create(
            self.checkpoints.trainer, True, _MIN_ROWS_FOR_INTERVALS
        )
        # The buffered batches have the snapshot generations of lead bucket 0 only.
        history, timeline = replace(self.history, batches=[]), Timeline(label_delay)
        assert history.encoder is not None
        for buffered in self.history.batches:
            ticks = buffered.times.repeat_per_row(buffered.times.ticks)
            times, _ = timeline.process_ticks(ticks, buffered.group[:0], ticks[:0])
            history.batches.append(batch := replace(buffered, times=times, encoder=history.encoder))
            predictions = checkpoints.process_batch(batch, batch.create_empty_queries(), history, 1)
            x = expand_features(batch.x, batch.codes, history.encoder)
            yield replace(batch, x=x), predictions.prequential[:, :, 0, 0]

    def get_notes(self) -> list[str]:
        if self.history is None:
            note = (
                "This fit was loaded without its rows file. Its model is trained again once "
                f"updates have added {self._count_rows_to_resume():,} rows, of which it has "
                f"{len(self.collected or ()):,}."
            )
            return [*self.stored_notes, note]
        return self.stored_notes if self.is_finalized else [*self.stored_notes, _SCHEDULE_NOTE]

    def get_expert_weights(self, lead_bucket: int) -> list[StageWeights]:
        """Report each expert with the half-life of the model that it recalibrates."""
        if not (self.recalibration and (models := self.checkpoints.latest_models)):
            return []
        estimator = self.checkpoints.trainer.estimator
        stage = "trees" if estimator is None else type(estimator).__name__
        weights = Ensemble([self.recalibration], self.aggregator).get_weights(stage, lead_bucket)
        half_lives = models.half_lives[self.recalibration.get_model_indices()]
        return [weights._replace(half_lives=half_lives)]

    def get_effective_window(self) -> EffectiveWindow:
        """Return the window of the weighted median half-life."""
        models, index = self.checkpoints.latest_models, 0
        assert models is not None
        for stage in self.get_expert_weights(0):
            cumulative_weights = stage.weights @ (stage.half_lives[:, None] >= models.half_lives)
            index = int(np.argmax(cumulative_weights >= 0.5))
        sample_size = float(models.effective_sample_sizes[index])
        return EffectiveWindow(float(models.half_lives[index]), sample_size)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        if self.recalibration:
            shapes.define(
                expert_count=self.recalibration.expert_count,
                output_count=max(self.class_count, 1),
                recalibrated_model_count=self.checkpoints.trainer.model_count,
            )

    @property
    def _output_count(self) -> int:
        """The number of outputs of a checkpoint, which has both classes of a binary target."""
        return 2 if self.checkpoints.trainer.is_binary else max(self.class_count, 1)

    def _append_batch(self, batch: TrainingBatch) -> None:
        if self.scheduled:
            self.checkpoints, self.undecayed_checkpoints, self.recalibration = self.scheduled
            self.scheduled = None
        if self.is_multiclass:
            self.class_count = max(self.class_count, int(batch.y.max()) + 1)
        if self.history is None:
            self.collected = TrainingHistory() if self.collected is None else self.collected
            self.collected.append_batch(batch)
        else:
            self.history.append_batch(batch)

    def _count_rows_to_resume(self) -> int:
        """Return how many collected rows make a training that can replace the loaded one."""
        sample_size = self.get_effective_window().effective_sample_size
        row_count = min(sample_size, self.checkpoints.checkpoints[-1].row_count)
        return max(_MIN_ROWS_FOR_AGGREGATION, int(_RESUME_FRACTION * row_count))

    def _resume_training(self) -> None:
        """Make the collected rows the history, if there are enough of them."""
        if self.collected is not None and len(self.collected) >= self._count_rows_to_resume():
            self.history, self.collected = self.collected, None
            for checkpoints in filter(None, (self.checkpoints, self.undecayed_checkpoints)):
                checkpoints.restart_history(self.history)

    def _predict(
        self, checkpoints: CheckpointSequence, batch: TrainingBatch, queries: QueryBatch
    ) -> CheckpointPredictions:
        *arrays, recent = checkpoints.process_batch(
            batch, queries, self.history, self._output_count
        )
        return CheckpointPredictions._make([*map(self._select_outputs, arrays), recent])

    def _select_outputs(self, predictions: Floats) -> Floats:
        """Drop the negative class of a binary target from (..., outputs, half-lives)."""
        return np.ascontiguousarray(predictions[..., int(self.checkpoints.trainer.is_binary) :, :])

    def _select_first_model(self, predictions: Floats) -> Floats:
        """Return the predictions of the longest half-life, shaped as in `BatchOutput`."""
        return normalize_outputs(predictions[..., 0], self.class_count).copy()

    def _aggregate(
        self, predictions: CheckpointPredictions, batch: TrainingBatch, queries: QueryBatch
    ) -> tuple[Floats, Floats]:
        """Return the recalibration ensemble's query and prequential predictions."""
        assert self.recalibration
        labels = encode_labels(batch.y, self.class_count)
        source = RecalibrationSource(
            CalibrationRows(predictions.latest, labels, batch.weight, batch.frequency),
            predictions.prequential,
            predictions.queries,
            {time: self._create_restart(recent) for time, recent in predictions.recent.items()},
        )
        output = Ensemble([self.recalibration], self.aggregator).process_batch(
            batch,
            replace(queries, include_undecayed_prequential=False),
            source,
            predictions.prequential.shape[1],
            self.class_count,
        )
        return output.prediction, output.prequential

    def _create_restart(self, recent: RecentPredictions | None) -> CalibrationRestart | None:
        if recent is None:
            return None
        rows, predictions = recent.rows, self._select_outputs(recent.predictions)
        labels = encode_labels(rows.y, self.class_count)
        calibration_rows = CalibrationRows(predictions, labels, rows.weight, rows.frequency)
        return CalibrationRestart(calibration_rows, rows.elapsed_steps)
