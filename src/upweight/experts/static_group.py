"""The group-level experts without decay, for the no-decay baseline of a panel.

For a base prediction p and a group's means over all its rows, the experts are p and

    p + mean_residual
    p + mean_residual * row_count / (row_count + 1)
    mean_target

They do not depend on the lead, so only lead bucket 0 is evaluated.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, Record, Records, pad_array
from upweight.base.jit import inline_helper, kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.expert_set import BlockWriter, ExpertInfo, ExpertSet
from upweight.families.base import Family
from upweight.numerics.simd import VECTOR_WIDTH
from upweight.online.base import QueryBatch, TrainingBatch
from upweight.online.blocks import BlockRange, ExpertBlock
from upweight.online.snapshots import LIVE, SnapshotRing, select_snapshot
from upweight.online.timeline import BatchTimes

_KINDS = ("uncorrected", "group's error", "group's error, shrunk", "group's level")
_KIND_COUNT = len(_KINDS)
_VERSION_COUNT = 3  # the live state and the two snapshots of lead bucket 0
_MOMENTS = np.dtype(
    [("weight_sum", float), ("row_count", float), ("mean_residual", float), ("mean_target", float)]
)


class StaticGroupSource(NamedTuple):
    """The labels and the base model's predictions for one batch."""

    labels: Floats  # (rows, outputs)
    prequential: Floats  # (rows, outputs), at lead bucket 0
    query_predictions: Floats  # (queries, outputs)


class _KernelInput(NamedTuple):
    weight: Floats  # (batch rows,), as are the next two
    frequency: Floats
    group: Ints
    available_row_count: Ints  # (queries,)
    query_group: Ints  # (queries,)


@stored
@dataclass
class StaticGroupExperts(ExpertSet[StaticGroupSource]):
    """The four experts, repeated to fill a SIMD vector."""

    family: Family
    # (versions, groups, outputs) of `_MOMENTS`
    moments: Records = field(default_factory=lambda: np.zeros((_VERSION_COUNT, 0, 0), _MOMENTS))
    generations: Ints = field(default_factory=lambda: np.zeros((0, 1), dtype=np.int64))

    @property
    def expert_count(self) -> int:
        return VECTOR_WIDTH

    def describe_experts(self) -> list[ExpertInfo]:
        return [ExpertInfo(_KINDS[k % _KIND_COUNT], np.inf, k == 0) for k in range(VECTOR_WIDTH)]

    def prepare_batch(
        self, batch: TrainingBatch, queries: QueryBatch, source: StaticGroupSource
    ) -> BlockWriter:
        if len(batch):
            self._grow_state(int(batch.group.max()) + 1, source.labels.shape[1])
        ring = SnapshotRing.from_arrays(self.generations, self.moments.view(np.float64))
        inputs = _KernelInput(
            batch.weight, batch.frequency, batch.group, queries.available_row_count, queries.group
        )

        def fill_block(block: ExpertBlock, first_column: int) -> None:
            _fill_block(
                self.family,
                self.moments,
                ring,
                source,
                inputs,
                batch.times,
                block.block_range,
                block.prequential_predictions,
                block.query_predictions,
                first_column,
            )

        return BlockWriter(fill_block)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.moments, _VERSION_COUNT, shapes["group_count"], self.moments.shape[-1])
        shapes.expect(self.generations, shapes["group_count"], 1)

    def _grow_state(self, group_count: int, output_count: int) -> None:
        _, old_group_count, old_output_count = self.moments.shape
        group_count = max(group_count, old_group_count)
        self.moments = pad_array(self.moments, _VERSION_COUNT, group_count, output_count)
        self.generations = pad_array(self.generations, group_count, 1)
        # Every earlier row had label 0 and probability 0 for a new class.
        for name in ("weight_sum", "row_count") if output_count > old_output_count else ():
            self.moments[name][..., old_output_count:] = self.moments[name][..., :1]


@kernel
def _fill_block(
    family: Family,
    moments: Records,
    ring: SnapshotRing,
    source: StaticGroupSource,
    inputs: _KernelInput,
    times: BatchTimes,
    block_range: BlockRange,
    prequential_predictions: Floats,
    query_predictions: Floats,
    first_column: int,
) -> None:
    """Write the experts of the module docstring for one block, and update `moments`.

    Output shapes are (block rows * outputs, 1, experts) and (block queries * outputs, experts).
    """
    first_time, stop_time, first_query, stop_query = block_range
    query, first_row = first_query, times.row_offsets[first_time]
    output_count = source.query_predictions.shape[1]
    for t in range(first_time, stop_time + 1):
        while query < stop_query and inputs.available_row_count[query] <= times.row_offsets[t]:
            group = inputs.query_group[query]
            for c in range(output_count):
                base = source.query_predictions[query, c]
                out = query_predictions[(query - first_query) * output_count + c, first_column:]
                if 0 <= group < moments.shape[1] and c < moments.shape[2]:
                    _write_experts(family, moments[LIVE, group, c], base, out)
                else:
                    for lane in range(VECTOR_WIDTH):
                        out[lane] = base
            query += 1
        if t == stop_time:
            break
        start, stop = times.row_offsets[t], times.row_offsets[t + 1]
        for i in range(start, stop):
            group = inputs.group[i]
            version = select_snapshot(ring, group, times, t, 0)
            for c in range(output_count):
                base = source.prequential[i, c]
                out = prequential_predictions[(i - first_row) * output_count + c, 0, first_column:]
                _write_experts(family, moments[version, group, c], base, out)
                # A class that has not appeared yet has an output only if it is in this batch.
                if c > 0 and base == 0:
                    out[0] = np.nan
        for i in range(start, stop):
            for c in range(output_count):
                _update_moments(
                    moments[LIVE, inputs.group[i], c],
                    source.labels[i, c],
                    source.prequential[i, c],
                    inputs.weight[i],
                    inputs.frequency[i],
                )


@inline_helper
def _write_experts(family: Family, moments: Record, base: float, out: Floats) -> None:
    """Write every expert's prediction for one row and output, clipped to the range of `family`."""
    residual, row_count = moments.mean_residual, moments.row_count
    shrunk_residual = residual * row_count / (row_count + 1.0)
    target = moments.mean_target if row_count > 0 else base
    values = base, base + residual, base + shrunk_residual, target
    low = family.compute_min_correction(base)
    for lane in range(VECTOR_WIDTH):
        out[lane] = min(max(values[lane % _KIND_COUNT], low), family.max_mean)
    out[0] = base


@inline_helper
def _update_moments(
    moments: Record, y: float, base: float, weight: float, frequency: float
) -> None:
    """Add one row. Without a base prediction, it leaves the mean residual unchanged."""
    moments.weight_sum += weight
    moments.row_count += frequency
    fraction = weight / moments.weight_sum
    moments.mean_target += fraction * (y - moments.mean_target)
    if not np.isnan(base):
        moments.mean_residual += fraction * (y - base - moments.mean_residual)
