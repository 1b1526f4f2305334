"""Static group effects for the no-decay baseline of a model with group levels.

Without them, a backtest would attribute constant differences between groups to the decay. The
baseline learns its effects with the same aggregator as the model, so that only the decay differs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.ensemble import Ensemble
from upweight.ensemble.outputs import encode_labels
from upweight.ensemble.stacking import StackedModel
from upweight.experts.group_level import GroupLevelExperts
from upweight.experts.registry import create_stage_aggregator
from upweight.experts.static_group import StaticGroupExperts, StaticGroupSource
from upweight.families.base import Family
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, TrainingBatch, iterate_models


@stored
@dataclass
class GroupEffectsBaseline(OnlineModel):
    """Adds static group effects to the `undecayed` output of `model`, and changes nothing else."""

    model: OnlineModel
    experts: StaticGroupExperts
    aggregator: Aggregator

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        if len(batch):
            queries = replace(queries, include_undecayed_prequential=True)
        elif not queries.include_undecayed:
            return self.model.process_batch(batch, queries)
        output = self.model.process_batch(batch, queries)
        class_count = output.undecayed.shape[1] if output.undecayed.ndim > 1 else 0
        labels = prequential = encode_labels(batch.y, class_count)
        if len(batch):
            assert output.undecayed_prequential is not None
            prequential = output.undecayed_prequential[:, 0].reshape(labels.shape)
        source = StaticGroupSource(
            np.ascontiguousarray(labels),
            np.ascontiguousarray(prequential),
            np.ascontiguousarray(output.undecayed.reshape(len(queries), labels.shape[1])),
        )
        lead_bucket = np.minimum(queries.lead_bucket, 0)
        queries = QueryBatch(queries.x, queries.group, queries.available_row_count, lead_bucket)
        ensemble = Ensemble([self.experts], self.aggregator)
        combined = ensemble.process_batch(batch, queries, source, 1, class_count)
        output.undecayed = combined.prediction
        output.undecayed_prequential = np.ascontiguousarray(combined.prequential)
        return output

    def get_children(self) -> Sequence[OnlineModel]:
        return (self.model,)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define_for(self.aggregator, expert_count=self.experts.expert_count)


def add_group_effects_baseline(model: OnlineModel, family: Family) -> OnlineModel:
    """Return `model` inside a `GroupEffectsBaseline` if it has group levels, or else unchanged."""
    has_group_levels = any(
        isinstance(part, StackedModel) and part.stage == GroupLevelExperts.stage
        for part in iterate_models(model)
    )
    if not has_group_levels:
        return model
    experts = StaticGroupExperts(family)
    aggregator = create_stage_aggregator(experts.expert_count, 0, family, has_groups=True)
    return GroupEffectsBaseline(model, experts, aggregator)
