"""Experts that are the unchanged predictions of other models, repeated to fill a SIMD vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.stored import stored
from upweight.ensemble.expert_set import BlockWriter, ExpertInfo, ExpertSet
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.online.base import BatchOutput, QueryBatch, TrainingBatch
from upweight.online.blocks import ExpertBlock


@dataclass(frozen=True)
class SubmodelExperts(ExpertSet[Sequence[BatchOutput]]):
    """One expert per named model. The first is the baseline, and replaces the others' NaNs."""

    names: tuple[str, ...]

    @property
    def expert_count(self) -> int:
        return VECTOR_WIDTH

    def describe_experts(self) -> list[ExpertInfo]:
        return [
            ExpertInfo(self.names[column % len(self.names)], np.inf, is_baseline=column == 0)
            for column in range(VECTOR_WIDTH)
        ]

    def combine_predictions(
        self, expert_weights: Floats, lead_bucket: Ints, source: Sequence[BatchOutput]
    ) -> Floats:
        """Return what an aggregator with constant `expert_weights` (buckets, experts) predicts."""
        prediction = source[0].prediction.copy()
        for index, output in enumerate(source[1:], 1):
            weights = expert_weights[:, index :: len(source)].sum(axis=1)
            deviations = output.prediction - source[0].prediction
            deviations[np.isnan(deviations)] = 0.0
            prediction += weights[lead_bucket] * deviations
        return prediction

    def prepare_batch(
        self, batch: TrainingBatch, queries: QueryBatch, source: Sequence[BatchOutput]
    ) -> BlockWriter:
        def fill_block(block: ExpertBlock, first_column: int) -> None:
            rows = slice(*batch.times.row_offsets[list(block.block_range[:2])])
            columns = slice(first_column, first_column + VECTOR_WIDTH)
            shape = block.prequential_predictions.shape[:2]
            # A multiclass block has the classes before the lead buckets.
            prequential = [
                np.moveaxis(output.prequential[rows, : shape[1]], 1, -1).reshape(shape)
                for output in source
            ]
            predictions = [output.prediction[block.query_slice].ravel() for output in source]
            _write_columns(prequential, block.prequential_predictions[:, :, columns])
            _write_columns(predictions, block.query_predictions[:, columns])

        return BlockWriter(fill_block)


@stored
@dataclass(frozen=True)
class BaseModelExperts(ExpertSet[BatchOutput]):
    """The base model of a `StackedModel`, as the baseline of expert sets that have none."""

    uses_second_moments_only: ClassVar[bool] = True

    @property
    def expert_count(self) -> int:
        return _BASE_MODEL.expert_count

    def describe_experts(self) -> list[ExpertInfo]:
        return _BASE_MODEL.describe_experts()

    def prepare_batch(
        self, batch: TrainingBatch, queries: QueryBatch, source: BatchOutput
    ) -> BlockWriter:
        return _BASE_MODEL.prepare_batch(batch, queries, [source])


_BASE_MODEL = SubmodelExperts(("uncorrected",))


def _write_columns(predictions: Sequence[Floats], out: Floats) -> None:
    """Write `predictions` cyclically along the last axis of `out`."""
    for index, values in enumerate(predictions):
        filled = np.where(np.isnan(values), predictions[0], values)
        for column in range(index, out.shape[-1], len(predictions)):  # a short inner loop is slow
            out[..., column] = filled
