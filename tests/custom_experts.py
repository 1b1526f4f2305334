"""A complete expert set outside the package. `register_custom_experts` is its registration."""

from dataclasses import dataclass, field

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.stored import stored
from upweight.ensemble.expert_set import BlockWriter, ExpertInfo
from upweight.experts import registry
from upweight.experts.base import StackedExpertSet
from upweight.families.base import Family
from upweight.online.snapshots import SnapshotRing, select_delayed_values
from upweight.online.timeline import LEAD_BUCKET_COUNT

COEFFICIENTS = np.linspace(-0.9, 0.9, 8)


@stored
@dataclass
class LastResidualExperts(StackedExpertSet):
    """The base prediction plus each of `COEFFICIENTS` times the last timestamp's mean residual."""

    stage = "last residual"

    family: Family
    last_residual: float = 0.0
    snapshots: Floats = field(default_factory=lambda: np.zeros((1 + 2 * LEAD_BUCKET_COUNT, 1)))
    generations: Ints = field(default_factory=lambda: np.zeros((1, LEAD_BUCKET_COUNT), np.int64))

    @classmethod
    def create(cls, context):
        return cls(context.family)

    @property
    def expert_count(self):
        return len(COEFFICIENTS)

    def describe_experts(self):
        return [ExpertInfo(f"{value:+.2f} * last residual", 0.0) for value in COEFFICIENTS]

    def prepare_batch(self, batch, queries, source):
        offsets = batch.times.row_offsets
        residuals = [self.last_residual]  # before each timestamp, and after the last
        for rows in map(slice, offsets[:-1], offsets[1:], strict=True):
            errors = batch.y[rows] - source.prequential[rows, 0]
            mean = np.average(errors, weights=batch.weight[rows])
            residuals.append(residuals[-1] if np.isnan(mean) else float(mean))
        self.last_residual, residuals = residuals[-1], np.array(residuals)
        ring = SnapshotRing.from_arrays(self.generations, self.snapshots)
        delayed = select_delayed_values(ring, batch.times, residuals[:-1])
        row_residuals = delayed.repeat(np.diff(offsets), axis=0)
        query_residuals = residuals[np.searchsorted(offsets, queries.available_row_count)]

        def predict(base, residual):
            values = base[..., None] + residual[..., None] * COEFFICIENTS
            return values.clip(self.family.min_mean, self.family.max_mean)

        def fill_block(block, first_column):
            columns = slice(first_column, first_column + self.expert_count)
            rows, span = slice(*offsets[list(block.block_range[:2])]), block.query_slice
            if block.prequential_predictions.size:
                predictions = predict(source.prequential[rows], row_residuals[rows])
                block.prequential_predictions[..., columns] = predictions
            predictions = predict(source.prediction[span], query_residuals[span])
            block.query_predictions[:, columns] = predictions

        return BlockWriter(fill_block)


def register_custom_experts(monkeypatch):
    monkeypatch.setattr(registry, "EXPERT_SETS", [*registry.EXPERT_SETS, LastResidualExperts])
