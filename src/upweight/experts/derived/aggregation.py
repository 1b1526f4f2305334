"""Combine the experts of the structure stage, and those of its baselines."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.mlpol import RegretState
from upweight.experts.base import ExpertContext
from upweight.experts.derived.assembly import EXPERTS, assemble_experts
from upweight.experts.derived.cells import Cells
from upweight.experts.derived.learner import Components, compute_predictor
from upweight.experts.registry import create_stage_aggregator
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.online.base import Ablation, BatchOutput, QueryBatch, TrainingBatch
from upweight.online.blocks import BlockRange, ExpertBlock

# Long leads have few observations, and the stage runs only if a derived feature is significant.
_LONG_LEAD_ALLOWANCE = 2.0
_ROUNDING_ERROR = 1e-13  # relative; the gate would count smaller deviations as evidence
_MIN_UNUSED_OBSERVATIONS = 400  # discounted; the count approaches 721


class _Outputs(NamedTuple):
    """One model's predictions for a whole batch."""

    prequential: Floats  # (rows, lead buckets)
    prediction: Floats  # (queries,)

    def flatten_block(self, rows: slice, queries: slice) -> Floats:
        """Return one value per (lead bucket, row), and then one per query."""
        return np.append(self.prequential[rows].T, self.prediction[queries])


@stored
@dataclass
class StructureAggregators:
    """The aggregator of the model, and those of its baselines at the shortest lead.

    `derived` adds derived features to the undecayed model, and `errors` adds autoregressive errors
    to that. `drift` combines the model's experts that are not autoregressive.
    """

    model: Aggregator
    derived: Aggregator
    errors: Aggregator
    drift: Aggregator

    @classmethod
    def create(cls, context: ExpertContext) -> Self:
        model, *baselines = (
            create_stage_aggregator(expert_count, 0, context.family, context.has_groups)
            for expert_count in (len(EXPERTS), VECTOR_WIDTH, VECTOR_WIDTH, VECTOR_WIDTH)
        )
        return cls(replace(model, long_lead_allowance=_LONG_LEAD_ALLOWANCE), *baselines)

    @property
    def is_unused(self) -> bool:
        """Whether many observations have left every gate closed at the shortest lead."""
        observation_count = RegretState(*self.model.gate_state[0]).weight_sum[0]
        gate_values = (each.gate_values[0] for each in (self.model, self.derived, self.errors))
        return bool(observation_count >= _MIN_UNUSED_OBSERVATIONS) and not any(gate_values)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.define(expert_count=VECTOR_WIDTH)
        shapes.define_for(self.model, expert_count=len(EXPERTS))

    def process_block(
        self,
        batch: TrainingBatch,
        queries: QueryBatch,
        block_range: BlockRange,
        cells: Cells,
        components: Components,
        output: BatchOutput,
    ) -> None:
        """Replace the base model's `output` for one block by the aggregates, and learn from it."""
        assert output.undecayed_prequential is not None
        family, rows, query_slice = self.model.family, cells.rows, slice(*block_range[2:])
        model = _Outputs(output.prequential, output.prediction)
        undecayed = _Outputs(output.undecayed_prequential, output.undecayed)
        bucket_count = output.prequential.shape[1]
        undecayed_rows = np.tile(undecayed.prequential[rows, 0], bucket_count)
        experts = assemble_experts(
            components,
            cells.row_cell,
            bucket_count,
            compute_predictor(family, np.append(undecayed_rows, output.undecayed[query_slice])),
            compute_predictor(family, model.flatten_block(rows, query_slice)),
        )

        def aggregate(aggregator: Aggregator, predictors: Floats, outputs: _Outputs) -> None:
            _aggregate(aggregator, batch, first_bucket_queries, block_range, predictors, outputs)

        def start_ablation(name: Ablation, baseline: _Outputs) -> _Outputs:
            outputs = _Outputs(np.empty((len(batch), 1)), output.ablations[name])
            outputs.prequential[rows] = baseline.prequential[rows, :1]
            outputs.prediction[query_slice] = baseline.prediction[query_slice]
            return outputs

        if output.ablations:
            lead_bucket = np.minimum(queries.lead_bucket, 0)
            first_bucket_queries = replace(queries, lead_bucket=lead_bucket)
            aggregate(self.drift, experts.drift, start_ablation(Ablation.NO_AUTOREGRESSION, model))
            aggregate(self.derived, experts.derived, undecayed)
            aggregate(self.errors, experts.errors, start_ablation(Ablation.NO_DRIFT, undecayed))
        _aggregate(self.model, batch, queries, block_range, experts.model[1:], model)


def _aggregate(
    aggregator: Aggregator,
    batch: TrainingBatch,
    queries: QueryBatch,
    block_range: BlockRange,
    predictors: Floats,
    outputs: _Outputs,
) -> None:
    """Replace the baseline in `outputs` by its combination with the linear `predictors`."""
    first_row, stop_row = (int(batch.times.row_offsets[time]) for time in block_range[:2])
    baseline = outputs.flatten_block(slice(first_row, stop_row), slice(*block_range[2:]))
    means = aggregator.family.apply_inverse_link(predictors)
    is_distinct = np.abs(means - baseline) > _ROUNDING_ERROR * np.abs(baseline)
    means = np.where(np.isfinite(means) & is_distinct, means, baseline)
    expert_count = aggregator.expert_weights.shape[1]
    columns = np.empty((expert_count, len(baseline)))
    columns[0] = baseline
    means.take(np.arange(expert_count - 1), axis=0, out=columns[1:], mode="wrap")
    shape = stop_row - first_row, outputs.prequential.shape[1], expert_count
    row_point_count = shape[0] * shape[1]
    block = ExpertBlock(
        block_range,
        np.ascontiguousarray(columns[:, :row_point_count].reshape(shape[::-1]).T),
        np.ascontiguousarray(columns[:, row_point_count:].T),
    )
    aggregator.process_block(batch, queries, block, *outputs)
