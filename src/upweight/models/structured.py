"""The structure stage: experts on derived features, stacked on a model with a learned decay.

While no derived feature is significant, the stage returns the base model's output unchanged.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.parallel import map_ahead
from upweight.base.stored import stored
from upweight.experts.base import ExpertContext
from upweight.experts.derived.aggregation import StructureAggregators
from upweight.experts.derived.assembly import EXPERTS
from upweight.experts.derived.cells import Cells
from upweight.experts.derived.layout import WarmUp
from upweight.experts.derived.learner import DerivedLearner
from upweight.families.vectorized import has_compiled_link
from upweight.models.group_effects import add_group_effects_baseline
from upweight.online.base import (
    Ablation,
    BatchOutput,
    Capabilities,
    OnlineModel,
    QueryBatch,
    StageWeights,
    TrainingBatch,
)
from upweight.online.blocks import BlockRange
from upweight.online.slicing import concatenate_outputs, select_times
lazy from upweight.experts.derived.prediction import correct_predictions

STAGE = "structure"
_MIN_SPLIT_SIZE = 4_000_000  # in multiply-adds of the base model, approximately
# Of a batch's timestamps. Nothing overlaps the first part's base model, or the last one's stage.
_PART_FRACTIONS = 0, 0.3, 0.85, 1
_MAX_BLOCK_ROWS = 8192
_MAX_BLOCK_QUERIES = 8_200  # not a power of two, whose strides would collide in the cache


@stored
@dataclass
class StructuredModel(OnlineModel):
    """Aggregates `base_model` with the experts of `upweight.experts.derived.assembly`.

    Coefficients are those of `base_model`. Its undecayed output gains the same derived features.
    """

    base_model: OnlineModel
    context: ExpertContext
    label_delay: float  # in ticks
    aggregators: StructureAggregators
    warm_up: WarmUp = field(default_factory=WarmUp)
    learner: DerivedLearner | None = None  # None during the warm-up

    @classmethod
    def create(cls, base_model: OnlineModel, context: ExpertContext, label_delay: float) -> Self:
        """Stack the stage on an untrained `base_model`. `label_delay` is in ticks."""
        base_model = add_group_effects_baseline(base_model, context.family)
        return cls(base_model, context, label_delay, StructureAggregators.create(context))

    @property
    def is_active(self) -> bool:
        """Whether a derived feature was significant at the last refit."""
        return self.learner is not None and self.learner.is_active

    def get_predicting_model(self) -> OnlineModel:
        is_used = self.is_active and self.aggregators.model.gate_values.any()
        return self if is_used else self.base_model.get_predicting_model()

    @property
    def capabilities(self) -> Capabilities:
        """An active stage splits each batch, so the base model reads only the runs of its parts."""
        combined = super().capabilities
        return replace(combined, reads_compressed_runs=False) if self.is_active else combined

    def get_children(self) -> Sequence[OnlineModel]:
        return (self.base_model,)

    def get_expert_weights(self, lead_bucket: int) -> list[StageWeights]:
        if not self.is_active:
            return []
        kinds, half_lives, _ = zip(*EXPERTS, strict=True)
        weights = self.aggregators.model.get_gated_weights(lead_bucket)
        return [StageWeights(STAGE, list(kinds), np.array(half_lives), weights)]

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        if not (len(batch) or self._changes_queries(queries)):
            output = self.base_model.process_batch(batch, queries)
            return _add_ablations(output) if queries.include_undecayed else output
        if not (len(batch) or queries.include_undecayed) and has_compiled_link(self.context.family):
            assert self.learner
            output, aggregator = self._run_base_model(batch, queries), self.aggregators.model
            with np.errstate(all="ignore"):
                prediction = correct_predictions(self.learner, aggregator, batch, queries, output)
            return replace(output, prediction=prediction)
        if not (bounds := self._find_part_bounds(batch, queries)):
            return self._apply_stage(batch, queries, self._run_base_model(batch, queries))

        def run_base_model(
            time_range: tuple[int, int],
        ) -> tuple[TrainingBatch, QueryBatch, BatchOutput]:
            part = select_times(batch, queries, time_range[0] or None, time_range[1])
            return *part, self._run_base_model(*part)

        # This stage is serial, so it processes one part while the base model processes the next.
        with closing(map_ahead(run_base_model, list(pairwise(bounds)))) as parts:
            return concatenate_outputs(*(self._apply_stage(*part) for part in parts))

    def _find_part_bounds(self, batch: TrainingBatch, queries: QueryBatch) -> list[int]:
        """Return where to split a batch that is costly for this stage and the base model, if so."""
        time_count, column_count = len(batch.times.ticks), batch.x.shape[1]
        bounds = sorted({int(fraction * time_count) for fraction in _PART_FRACTIONS})
        should_split = (
            len(bounds) > 2
            and len(batch) * (column_count + 10) ** 2 > _MIN_SPLIT_SIZE
            and (self.learner is None or self.is_active)  # most idle refits are early
            and batch.column_counts[bounds[1] - 1] == column_count
            and not (batch.projection or batch.times.is_late[0])
            and not (queries.include_terms or queries.base_output)
        )
        return bounds if should_split else []

    def _run_base_model(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        return self.base_model.process_batch(
            batch,
            replace(queries, include_undecayed=True, include_undecayed_prequential=len(batch) > 0),
        )

    def _apply_stage(
        self, batch: TrainingBatch, queries: QueryBatch, output: BatchOutput
    ) -> BatchOutput:
        """Train on `batch`, and return the base model's `output` with this stage's corrections."""
        output = _add_ablations(output)
        if not len(batch):
            output.prequential, output.undecayed_prequential = np.empty((2, 0, 1))
        queries = replace(queries, include_terms=False)
        if queries.ticks is None:
            queries = queries.select_no_rows()
        with np.errstate(all="ignore"):  # a non-finite expert is replaced by the base model
            for block_range in self._iterate_blocks(batch, queries):
                assert self.learner
                cells = Cells.from_batch(batch, *block_range[:2])
                components = self.learner.process_block(batch, queries, block_range, cells, output)
                if components:
                    self.aggregators.process_block(
                        batch, queries, block_range, cells, components, output
                    )
        return output

    def _changes_queries(self, queries: QueryBatch) -> bool:
        """Return whether a requested output can differ from the base model's."""
        if queries.ticks is None or not self.is_active:
            return False
        bucket_count = queries.lead_bucket.max(initial=-1) + 1
        gate_values = self.aggregators.model.gate_values[:bucket_count]
        return queries.include_undecayed or bool(gate_values.any())

    def _iterate_blocks(self, batch: TrainingBatch, queries: QueryBatch) -> Iterator[BlockRange]:
        """Yield the blocks that train or predict, and refit between them as scheduled."""
        offsets, available = batch.times.row_offsets, queries.available_row_count
        time, time_count, query = int(batch.times.is_late.sum()), len(offsets) - 1, 0
        if self.learner is None and time < time_count:
            time = self.warm_up.skip_times(batch, time)
            if time < time_count:
                layout = self.warm_up.create_layout(self.context, batch, time)
                cell_count = len(Cells.from_batch(batch, time, time + 1))
                self.learner = DerivedLearner.create(
                    self.context, self.label_delay, layout, cell_count
                )
        while self.learner and time < time_count:
            schedule = self.learner.schedule
            if (skipped := min(schedule.train_from - schedule.time_count, time_count - time)) > 0:
                schedule.time_count, time = schedule.time_count + skipped, time + skipped
                continue
            stop = min(time_count, time + schedule.refit_at - schedule.time_count)
            stop = min(stop, int(np.searchsorted(offsets, offsets[time] + _MAX_BLOCK_ROWS)))
            stop_query = int(np.searchsorted(available, offsets[stop]))
            if not self.is_active:
                query = stop_query
            elif stop_query > query + _MAX_BLOCK_QUERIES:
                stop_query = query + _MAX_BLOCK_QUERIES
                stop = max(time, int(np.searchsorted(offsets, available[stop_query])))
            previous_count = schedule.time_count
            yield time, stop, query, stop_query
            if stop > time and schedule.time_count == previous_count:
                continue  # the refit has moved into the block, which must be shortened
            time, query = stop, stop_query
            if schedule.time_count == schedule.refit_at:
                self.learner.refit(float(batch.times.ticks[stop - 1]), self.aggregators.is_unused)
        for first in range(query, len(queries) * self.is_active, _MAX_BLOCK_QUERIES):
            yield time_count, time_count, first, min(first + _MAX_BLOCK_QUERIES, len(queries))


def _add_ablations(output: BatchOutput) -> BatchOutput:
    """Return the base model's `output` with the ablations that an inactive stage has."""
    ablations: dict[str, Floats] = {
        Ablation.NO_DERIVED_FEATURES: output.undecayed.copy(),
        Ablation.NO_DRIFT: output.undecayed.copy(),
        Ablation.NO_AUTOREGRESSION: output.prediction.copy(),
    }
    return replace(output, ablations=ablations)
