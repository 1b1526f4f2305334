"""Experts that give each group of a panel its own exponentially weighted intercept.

In a pooled panel, a second ensemble takes the model's prediction b as its baseline. It adds four
experts at each of eight half-lives, from 0.2 steps to no decay:

| Expert | Prediction |
| --- | --- |
| group's error | b + e, where e is the group's decayed mean of y - b |
| group's error, shrunk | b + e · n / (n + 1), where n is the group's decayed row count |
| group's level | m, the group's decayed mean of y |
| group's level, with drift | m + the recent mean of y - m over all groups |

Its gate splits the groups into eight folds, each one observation, so that many groups give evidence
sooner; the term 2 / n becomes 16 / n. A fold gets only the gain net of each timestamp's mean. The
gain of the mean counts once, so a common shock cannot count eight times. A lead bucket with fewer
than four observations uses the next shorter one. `coefficients()` shows the first ensemble alone.

The "no decay" row of such a panel's scores has the same ensemble, restricted to the first three
experts without decay. Constant differences between groups are thus not attributed to forgetting. A
workflow with `decay=None` has no group effects, unless the group is among its features.
"""

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.jit import inline_helper, kernel, kernel_helper
from upweight.base.stored import ShapeChecker, private_rows, stored
from upweight.ensemble.expert_set import BlockWriter, ExpertInfo
from upweight.experts.base import ExpertContext, StackedExpertSet
from upweight.families.base import Family
from upweight.numerics.moments import compute_decay_factors
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    Vector,
    allocate_vectors,
    broadcast,
    grow_vectors,
    load_vector,
    select_greater,
    store,
)
from upweight.online.base import BatchOutput, QueryBatch, TrainingBatch
from upweight.online.blocks import BlockRange, ExpertBlock
from upweight.online.snapshots import (
    SnapshotRing,
    clear_snapshots,
    count_snapshots,
    select_snapshot,
)
from upweight.online.timeline import LEAD_BUCKET_COUNT, BatchTimes

HALF_LIVES = np.array([0.2, 1, 2, 4, 16, 64, 512, np.inf])  # in sampling intervals
_DECAY_RATES = 1 / HALF_LIVES
_DRIFT_FORGETTING_FACTOR = 2 ** (-1 / 4)
_KINDS = ("group's error", "group's error, shrunk", "group's level", "group's level, with drift")
_KIND_COUNT = len(_KINDS)
_BASELINE_COLUMN = VECTOR_WIDTH  # the base model replaces the shrunk expert of half-life 0.2


class _GroupMoments(NamedTuple):
    """One group's state. Each field is a vector with one lane per half-life."""

    weight_sum: Floats
    row_count: Floats
    mean_residual: Floats
    mean_target: Floats


class _Drift(NamedTuple):
    """One lead bucket's discounted sums of y - mean_target, and those of its current generation."""

    weight_sum: Floats
    change_sum: Floats
    pending_weight_sum: Floats
    pending_change_sum: Floats
    generation: Floats  # equal in all lanes


class _KernelState(NamedTuple):
    moments: Floats  # (1 + snapshots, groups, fields of `_GroupMoments`, half-lives)
    drift: Floats  # (lead buckets, fields of `_Drift`, half-lives)
    last_steps: Floats  # (groups,): each group's latest time, in sampling intervals
    decay_rates: Floats  # (half-lives,)


class _KernelInput(NamedTuple):
    y: Floats  # (batch rows,), as are the next three
    weight: Floats
    frequency: Floats
    group: Ints
    base_prequential: Floats  # (batch rows, lead buckets)
    available_row_count: Ints  # (queries,), as are the next three
    query_group: Ints
    lead_bucket: Ints
    base_prediction: Floats


@stored
@dataclass
class GroupLevelExperts(StackedExpertSet):
    """The group-level expert set. The arrays are described in `_KernelState`."""

    stage: ClassVar[str] = "panel"
    uses_second_moments_only: ClassVar[bool] = True

    family: Family
    moments: Floats = field(
        default_factory=lambda: allocate_vectors(1, 0, len(_GroupMoments._fields)),
        metadata=private_rows(lambda self: clear_snapshots(self.moments)),
    )
    drift: Floats = field(
        default_factory=lambda: allocate_vectors(LEAD_BUCKET_COUNT, len(_Drift._fields))
    )
    last_steps: Floats = field(default_factory=lambda: np.zeros(0))
    generations: Ints = field(default_factory=lambda: np.zeros((0, 0), dtype=np.int64))

    @classmethod
    def create(cls, context: ExpertContext) -> Self | None:
        return cls(context.family) if context.has_groups else None

    @property
    def expert_count(self) -> int:
        return _KIND_COUNT * VECTOR_WIDTH

    def describe_experts(self) -> list[ExpertInfo]:
        infos = [ExpertInfo(kind, half_life) for kind in _KINDS for half_life in HALF_LIVES]
        infos[_BASELINE_COLUMN] = ExpertInfo("uncorrected", np.inf, is_baseline=True)
        return infos

    def prepare_batch(
        self, batch: TrainingBatch, queries: QueryBatch, source: BatchOutput
    ) -> BlockWriter:
        if len(batch):
            bucket_count = source.prequential.shape[1]
            group_count = max(int(batch.group.max()) + 1, len(self.last_steps))
            snapshot_count = count_snapshots(bucket_count, batch.times.is_undelayed)
            self.moments = grow_vectors(
                self.moments, 1 + snapshot_count, group_count, len(_GroupMoments._fields)
            )
            self.last_steps = pad_array(self.last_steps, group_count)
            self.generations = pad_array(self.generations, group_count, bucket_count)
        state = _KernelState(self.moments, self.drift, self.last_steps, _DECAY_RATES)
        ring = SnapshotRing.from_arrays(self.generations, self.moments)
        inputs = _KernelInput(
            batch.y,
            batch.weight,
            batch.frequency,
            batch.group,
            source.prequential,
            queries.available_row_count,
            queries.group,
            queries.lead_bucket,
            source.prediction,
        )

        def fill_block(block: ExpertBlock, first_column: int) -> None:
            out = block.prequential_predictions, block.query_predictions
            _fill_block(
                self.family, state, ring, inputs, batch.times, block.block_range, *out, first_column
            )

        return BlockWriter(fill_block)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        group_count, state_count = shapes["group_count"], max(len(self.moments), 1)
        shapes.expect(
            self.moments, state_count, group_count, len(_GroupMoments._fields), VECTOR_WIDTH
        )
        shapes.expect(self.drift, LEAD_BUCKET_COUNT, len(_Drift._fields), VECTOR_WIDTH)
        shapes.expect(self.last_steps, group_count)
        shapes.expect(self.generations, group_count, self.generations.shape[-1])


@kernel
def _fill_block(
    family: Family,
    state: _KernelState,
    ring: SnapshotRing,
    inputs: _KernelInput,
    times: BatchTimes,
    block_range: BlockRange,
    prequential_predictions: Floats,
    query_predictions: Floats,
    first_column: int,
) -> None:
    """Write the experts of the module docstring for one block, and update the state.

    The outputs have shape (block rows, lead buckets, experts) and (block queries, experts).
    """
    first_time, stop_time, first_query, stop_query = block_range
    query, first_row = first_query, times.row_offsets[first_time]
    last_elapsed, old_factor, new_factor = 0.0, broadcast(1.0), broadcast(1.0)
    for t in range(first_time, stop_time + 1):
        while query < stop_query and inputs.available_row_count[query] <= times.row_offsets[t]:
            group, bucket = inputs.query_group[query], max(inputs.lead_bucket[query], 0)
            base = inputs.base_prediction[query]
            out = query_predictions[query - first_query, first_column:]
            while bucket > 0 and _view_drift(state.drift[bucket]).weight_sum[0] == 0:
                bucket -= 1
            if 0 <= group < len(state.last_steps):
                _write_experts(family, state.moments[0, group], state.drift[bucket], base, out)
            else:
                for v in range(_KIND_COUNT):
                    store(out, v, base)
            query += 1
        if t == stop_time:
            break
        start, stop = times.row_offsets[t], times.row_offsets[t + 1]
        for bucket in range(prequential_predictions.shape[1]):
            drift, change_sum, weight_sum = state.drift[bucket], broadcast(0.0), 0.0
            for i in range(start, stop):
                group, weight = inputs.group[i], inputs.weight[i]
                snapshot = state.moments[select_snapshot(ring, group, times, t, bucket), group]
                out = prequential_predictions[i - first_row, bucket, first_column:]
                _write_experts(family, snapshot, drift, inputs.base_prequential[i, bucket], out)
                moments = _view_moments(snapshot)
                if moments.weight_sum[-1] > 0 and not times.is_late[t]:
                    change = inputs.y[i] - load_vector(moments.mean_target, 0)
                    change_sum, weight_sum = change_sum + weight * change, weight_sum + weight
            is_live = bucket == 0 and times.is_undelayed
            generation = times.snapshot_generations[t, bucket]
            _update_drift(_view_drift(drift), change_sum, weight_sum, generation, is_live)
        for i in range(start, stop):
            group, now = inputs.group[i], times.elapsed_steps[t]
            moments = _view_moments(state.moments[0, group])
            is_new = moments.weight_sum[-1] == 0
            elapsed = 0.0 if is_new else now - state.last_steps[group]
            state.last_steps[group] = now if is_new else max(now, state.last_steps[group])
            if elapsed != last_elapsed:
                rates, last_elapsed = load_vector(state.decay_rates, 0), elapsed
                old_factor, new_factor = compute_decay_factors(rates, elapsed)
            _update_moments(moments, inputs, i, old_factor, new_factor)


@inline_helper
def _view_moments(moments: Floats) -> _GroupMoments:
    return _GroupMoments(moments[0], moments[1], moments[2], moments[3])


@inline_helper
def _view_drift(drift: Floats) -> _Drift:
    return _Drift(drift[0], drift[1], drift[2], drift[3], drift[4])


@kernel_helper
def _write_experts(
    family: Family, group_moments: Floats, bucket_drift: Floats, base: float, out: Floats
) -> None:
    """Write every expert's prediction for one row, clipped to the range of `family`."""
    moments, drift = _view_moments(group_moments), _view_drift(bucket_drift)
    row_count, drift_weight = load_vector(moments.row_count, 0), load_vector(drift.weight_sum, 0)
    residual, target = load_vector(moments.mean_residual, 0), load_vector(moments.mean_target, 0)
    change = select_greater(drift_weight, 0.0, load_vector(drift.change_sum, 0) / drift_weight, 0.0)
    store(out, 0, base + residual)
    store(out, 1, base + residual * row_count / (row_count + 1.0))
    store(out, 2, select_greater(row_count, 0.0, target, base))
    store(out, 3, select_greater(row_count, 0.0, target + change, base))
    low, high = family.compute_min_correction(base), family.max_mean
    for v in range(_KIND_COUNT if np.isfinite(low) or np.isfinite(high) else 0):
        value = load_vector(out, v)
        store(out, v, select_greater(value, high, high, select_greater(low, value, low, value)))
    out[_BASELINE_COLUMN] = base


@inline_helper
def _update_drift(
    drift: _Drift, change_sum: Vector, weight_sum: float, generation: int, is_live: bool
) -> None:
    """Add one timestamp's sums. They take effect once per generation, to avoid look-ahead."""
    change_sum = load_vector(drift.pending_change_sum, 0) + change_sum
    pending_weight = load_vector(drift.pending_weight_sum, 0) + weight_sum
    if is_live or drift.generation[0] != generation:
        factor = _DRIFT_FORGETTING_FACTOR
        store(drift.generation, 0, generation)
        store(drift.weight_sum, 0, factor * load_vector(drift.weight_sum, 0) + pending_weight)
        store(drift.change_sum, 0, factor * load_vector(drift.change_sum, 0) + change_sum)
        change_sum = pending_weight = broadcast(0.0)
    store(drift.pending_change_sum, 0, change_sum)
    store(drift.pending_weight_sum, 0, pending_weight)


@inline_helper
def _update_moments(
    moments: _GroupMoments, inputs: _KernelInput, row: int, old_factor: Vector, new_factor: Vector
) -> None:
    """Scale the group's weights by `old_factor`, and add `row` scaled by `new_factor`."""
    y, base, weight = inputs.y[row], inputs.base_prequential[row, 0], inputs.weight[row]
    mean_residual = load_vector(moments.mean_residual, 0)
    mean_target = load_vector(moments.mean_target, 0)
    # A row without a base prediction leaves the mean residual unchanged.
    residual = mean_residual if np.isnan(base) else broadcast(y - base)
    weight_sum = old_factor * load_vector(moments.weight_sum, 0) + new_factor * weight
    row_count = old_factor * load_vector(moments.row_count, 0) + new_factor * inputs.frequency[row]
    fraction = new_factor * weight / weight_sum
    store(moments.weight_sum, 0, weight_sum)
    store(moments.row_count, 0, row_count)
    store(moments.mean_residual, 0, mean_residual + fraction * (residual - mean_residual))
    store(moments.mean_target, 0, mean_target + fraction * (y - mean_target))
