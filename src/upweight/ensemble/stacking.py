"""A model whose predictions are the input of a further ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.ensemble import Ensemble
from upweight.ensemble.expert_set import ExpertSet
from upweight.online.base import (
    BatchOutput,
    Capabilities,
    OnlineModel,
    QueryBatch,
    StageWeights,
    TrainingBatch,
)


@stored
@dataclass
class StackedModel(OnlineModel):
    """Aggregates expert sets that read the output of `base_model`, which is their baseline.

    Coefficients and undecayed predictions are those of `base_model`.
    """

    stage: str
    base_model: OnlineModel
    expert_sets: list[ExpertSet[BatchOutput]]
    aggregator: Aggregator

    @property
    def capabilities(self) -> Capabilities:
        base = self.base_model.capabilities
        if all(experts.uses_second_moments_only for experts in self.expert_sets):
            return base
        return replace(base, uses_second_moments_only=False)

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        base = self.base_model.process_batch(batch, queries)
        queries = replace(queries, include_terms=False, include_undecayed_prequential=False)
        ensemble = Ensemble(self.expert_sets, self.aggregator)
        output = ensemble.process_batch(batch, queries, base, base.prequential.shape[1])
        return replace(base, prediction=output.prediction, prequential=output.prequential)

    def get_children(self) -> Sequence[OnlineModel]:
        return (self.base_model,)

    def get_expert_weights(self, lead_bucket: int) -> list[StageWeights]:
        return [Ensemble(self.expert_sets, self.aggregator).get_weights(self.stage, lead_bucket)]

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define(expert_count=sum(experts.expert_count for experts in self.expert_sets))
