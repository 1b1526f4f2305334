"""`model="blend"`: an ensemble of the linear model, which is the baseline, and boosted trees."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.ensemble import Ensemble, EnsembleOutput
from upweight.experts.submodels import SubmodelExperts
from upweight.families.base import Family
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, StageWeights, TrainingBatch
from upweight.online.timeline import PAST_LEAD_BUCKET

_EXPERTS = SubmodelExperts(("linear", "trees"))


@stored
@dataclass
class BlendModel(OnlineModel):
    """Aggregates `linear` and `trees`, and separately their undecayed versions."""

    linear: OnlineModel
    trees: OnlineModel
    undecayed_linear: OnlineModel | None  # None if `linear` has no decay
    is_auto: bool
    aggregator: Aggregator
    undecayed_aggregator: Aggregator

    @classmethod
    def create(
        cls,
        linear: OnlineModel,
        trees: OnlineModel,
        undecayed_linear: OnlineModel | None,
        is_auto: bool,
        family: Family,
    ) -> BlendModel:
        """Create a blend of untrained models that emit prequential predictions."""
        # The better model rarely depends on the lead, so long leads may use shorter ones' weights.
        aggregators = (
            Aggregator.create(_EXPERTS.expert_count, 0, borrows_evidence=True, family=family)
            for _ in range(2)
        )
        return cls(linear, trees, undecayed_linear, is_auto, *aggregators)

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        queries = replace(queries, include_undecayed_prequential=False)
        linear = self.linear.process_batch(batch, queries)
        if queries.include_terms:
            return linear
        queries = replace(queries, scoring=None)
        tree_queries = replace(queries, include_undecayed_prequential=True)
        trees = self.trees.process_batch(batch, tree_queries)
        output = undecayed = _aggregate(self.aggregator, batch, queries, linear, trees)
        if self.undecayed_linear:
            assert trees.undecayed_prequential is not None
            undecayed = _aggregate(
                self.undecayed_aggregator,
                batch,
                queries,
                self.undecayed_linear.process_batch(batch, queries),
                BatchOutput(trees.undecayed, trees.undecayed, trees.undecayed_prequential),
            )
        if self.is_auto:
            is_past = queries.lead_bucket == PAST_LEAD_BUCKET
            output.prediction[is_past] = undecayed.prediction[is_past]
        return BatchOutput(
            output.prediction,
            undecayed.prediction.copy(),
            output.prequential,
            undecayed_prequential=undecayed.prequential,
        )

    def get_children(self) -> Sequence[OnlineModel]:
        return (self.linear, self.trees)

    def get_expert_weights(self, lead_bucket: int) -> list[StageWeights]:
        return [Ensemble([_EXPERTS], self.aggregator).get_weights("blend", lead_bucket)]

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define(expert_count=_EXPERTS.expert_count)


def _aggregate(
    aggregator: Aggregator,
    batch: TrainingBatch,
    queries: QueryBatch,
    linear: BatchOutput,
    trees: BatchOutput,
) -> EnsembleOutput:
    """Combine both outputs. Queries from the past use the weights of lead bucket 0."""
    class_count = trees.prediction.shape[1] if trees.prediction.ndim > 1 else 0
    queries = replace(queries, lead_bucket=np.maximum(queries.lead_bucket, 0))
    return Ensemble([_EXPERTS], aggregator).process_batch(
        batch, queries, (linear, trees), trees.prequential.shape[1], class_count
    )
