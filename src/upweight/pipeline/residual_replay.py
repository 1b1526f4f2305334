"""Compute the walk-forward residuals that a fit deferred, when intervals first need them."""

from collections import deque
from dataclasses import replace

from upweight.conformal.base import Calibrator, ObservedRows
from upweight.models.deferred import DeferredModel
from upweight.pipeline.learner import Learner
from upweight.pipeline.live_scores import LiveScores
from upweight.pipeline.model_factory import ModelRequirements


def build_calibrated_learner(learner: Learner) -> Learner:
    """Return a learner that has every walk-forward residual, without changing `learner`.

    The result shares state with `learner`, so it must be copied before further training.
    """
    if learner.deferred_rows and isinstance(learner.model, DeferredModel):
        deferred = learner.deferred_rows
        no_rows = deferred.parts[0][0][:0]
        online = Learner.from_spec(
            deferred.spec, deferred.recipe, learner.target, no_rows, ModelRequirements()
        )
        for rows, group in deferred.parts:
            rows.check_unchanged()
            deque(online.train(rows, group), maxlen=0)
        return replace(
            learner,
            timeline=online.timeline,
            model=replace(learner.model, online_model=online.model),
            calibrator=online.calibrator,
            live_scores=online.live_scores,
            level_counts=online.level_counts,
            deferred_rows=None,
        )
    if learner.calibrator and learner.model.capabilities.defers_training:
        return _replay_residuals(learner, learner.calibrator.create_empty_copy()) or learner
    return learner


def _replay_residuals(learner: Learner, calibrator: Calibrator) -> Learner | None:
    """Return a learner that has observed `model.replay_prequential`, unless that is empty."""
    replayed, scores = None, LiveScores(0.0)
    counts = learner.level_counts and learner.level_counts.create_empty_copy()
    for batch, prequential in learner.model.replay_prequential(learner.timeline.label_delay):
        replayed = replayed or replace(learner, calibrator=calibrator, live_scores=scores)
        scores.add_rows(rows := ObservedRows.from_batch(batch, prequential), learner.target)
        if counts:
            has_rare_level, _ = counts.process_batch(batch, batch.create_empty_queries())
            rows = rows.without_residuals(has_rare_level)
        calibrator.process_rows(rows)
    return replayed
