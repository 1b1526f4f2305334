"""Split a per-group linear model into shards of groups that train independently.

The groups share only the aggregator, which learns from a timestamp only through sums of products
of the label and the experts' predictions. So a shard sends it just a QR factor of those columns.
The rows of young groups are also sent whole, with no weight, to learn their shrinkage. A log-link
family has no such sums, so its shards send every row.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.ensemble.aggregator import Aggregator
from upweight.ensemble.ensemble import Ensemble
from upweight.experts.linear.half_life_grid import LinearExperts
from upweight.experts.linear.irls import ReplaySchedule
from upweight.experts.linear.state import HalfLifeBlock
from upweight.families.base import Family
from upweight.models.complete_case import CompleteCaseModel
from upweight.models.composite import ConvergedGlm, PooledFallbackModel
from upweight.models.group_shrinkage import (
    ShrunkGroupModel,
    YoungRows,
    compute_evidence,
)
from upweight.models.linear import LinearModel
from upweight.models.rollback import RollbackModel
from upweight.online.base import BatchOutput, OnlineModel, QueryBatch, TrainingBatch
from upweight.online.blocks import ExpertBlock
from upweight.online.timeline import BatchTimes


class _AggregatorRows(NamedTuple):
    time_index: Ints  # into the batch's times
    y: Floats
    weight: Floats
    frequency: Floats
    prequential: Floats  # (rows, lead buckets, experts)


@dataclass(frozen=True)
class ShardPredictions:
    """The aggregator's input from one shard and one batch."""

    times: BatchTimes
    rows: _AggregatorRows
    young_rows: _AggregatorRows
    young: YoungRows  # describes `young_rows`
    needs_copy: bool  # for nulls or a run of extreme values; shards cannot copy the model


@dataclass
class SharedState:
    """What the groups of a model with a learned decay share."""

    aggregator: Aggregator
    evidence: Floats  # that of `ShrunkGroupModel`


@dataclass
class _ShardExperts(LinearExperts):
    """A view of a shard's experts. Their replays depend on the row count of all shards."""

    replay_schedule: ReplaySchedule | None = None

    def schedule_replays(self, batch: TrainingBatch) -> ReplaySchedule | None:
        return self.replay_schedule


@dataclass
class GroupShard(OnlineModel):
    """Trains the groups whose index is `index` modulo `shard_count`. It answers no queries."""

    experts: LinearExperts  # its replay buffer has the rows of every shard
    pooled: OnlineModel | None  # with an explicit decay, only shard 0 trains it
    shrunk: ShrunkGroupModel | None  # the untrained model, but for its row counts and sums
    wrapper: CompleteCaseModel | None  # the same, around it
    baseline_index: int | None  # the aggregator's baseline expert; None with no aggregator
    index: int
    shard_count: int
    predictions: list[ShardPredictions] = field(default_factory=list)

    @classmethod
    def from_model(cls, model: OnlineModel, index: int, shard_count: int) -> Self:
        """Create a shard from a copy of an untrained `model` that supports group shards."""
        wrapper = deepcopy(model) if isinstance(model, CompleteCaseModel) else None
        model = _unwrap_model(model)
        assert isinstance(model, PooledFallbackModel)
        linear = _get_per_group_model(model)
        baseline_index = linear.aggregator.baseline_index if linear.aggregator else None
        shrunk = deepcopy(model) if isinstance(model, ShrunkGroupModel) else None
        pooled = None if index and not shrunk else deepcopy(model.pooled)
        experts = deepcopy(linear.experts)
        return cls(experts, pooled, shrunk, wrapper, baseline_index, index, shard_count)

    def process_batch(self, batch: TrainingBatch, queries: QueryBatch) -> BatchOutput:
        """Train on this shard's rows, and record their prequential predictions."""
        if self.shrunk and self.pooled:
            young = self.shrunk.young_groups.process_batch(self.pooled, batch, queries)[0]
            is_own = batch.group % self.shard_count == self.index
            young = YoungRows._make(column[is_own[young.indices]] for column in young)
            young_indices = np.cumsum(is_own)[young.indices] - 1  # into the shard's rows
            if self.wrapper and len(batch):
                self.wrapper.count_complete_batch(batch)
                self.wrapper.main.current.record_sizes(batch)
        elif self.pooled and len(batch):
            self.pooled.process_batch(batch, queries)
        shard_batch = self._select_rows(batch)
        bucket_count = batch.times.snapshot_generations.shape[1]
        empty, no_predictions = np.empty(0), np.empty((0, bucket_count, self._expert_count))
        parts = [_AggregatorRows(batch.group[:0], empty, empty, empty, no_predictions)]
        young_parts = parts.copy()
        for block in self._iterate_blocks(batch, shard_batch, queries) if len(batch) else ():
            if self.baseline_index is not None:
                parts += _compress_block(
                    shard_batch, block, self.baseline_index, self.experts.family
                )
                young_parts.append(_select_block_rows(shard_batch, block, young_indices))
        if self.baseline_index is not None:
            rows, young_rows = _concatenate_rows(parts), _concatenate_rows(young_parts)
            needs_copy = batch.is_imputed is not None or batch.run_verdicts is not None
            self.predictions.append(
                ShardPredictions(batch.times, rows, young_rows, young, needs_copy)
            )
        return BatchOutput(empty, empty, np.empty((len(batch), 0)))

    def pop_predictions(self) -> list[ShardPredictions]:
        """Return the predictions recorded since the last call, one item per batch."""
        predictions, self.predictions = self.predictions, []
        return predictions

    @property
    def _expert_count(self) -> int:
        return len(self.experts.get_expert_grid()[0])

    def _iterate_blocks(
        self, batch: TrainingBatch, shard_batch: TrainingBatch, queries: QueryBatch
    ) -> Iterator[ExpertBlock]:
        schedule = self.experts.schedule_replays(batch)
        schedule = schedule and schedule.select_shard(self.index, self.shard_count)
        experts = _ShardExperts(**vars(self.experts), replay_schedule=schedule)
        bucket_count = experts.count_lead_buckets(batch)
        return Ensemble([experts], None).iterate_blocks(shard_batch, queries, None, bucket_count)

    def _select_rows(self, batch: TrainingBatch) -> TrainingBatch:
        rows = np.flatnonzero(batch.group % self.shard_count == self.index)
        return replace(
            batch,
            x=batch.x.T.take(rows, axis=1).T,
            y=batch.y[rows],
            weight=batch.weight[rows],
            frequency=batch.frequency[rows],
            group=batch.group[rows] // self.shard_count,
            times=batch.times._replace(row_offsets=np.searchsorted(rows, batch.times.row_offsets)),
        )


def supports_group_shards(model: OnlineModel) -> bool:
    """Return whether `model` is a per-group regression with exponential decay and no errors."""
    linear = _find_per_group_model(_unwrap_model(model))
    return bool(linear and not linear.sandwich and not linear.experts.family.is_classification)


def copy_shared_state(model: OnlineModel) -> SharedState | None:
    """Return a copy of the state that the groups share, or None for an explicit decay."""
    model = _unwrap_model(model)
    aggregator = _get_per_group_model(model).aggregator
    if aggregator is None or not isinstance(model, ShrunkGroupModel):
        return None
    return deepcopy(SharedState(aggregator, model.evidence))


def update_shared_state(shared: SharedState, parts: Sequence[ShardPredictions]) -> None:
    """Train `shared` on one batch, given every shard's predictions for it."""
    young_rows = _concatenate_rows([part.young_rows for part in parts])
    zeros = np.zeros(len(young_rows.y))
    weightless = young_rows._replace(weight=zeros, frequency=zeros)
    rows = _concatenate_rows([*(part.rows for part in parts), weightless])
    order = np.argsort(rows.time_index, kind="stable")
    y, weight, frequency = rows.y[order], rows.weight[order], rows.frequency[order]
    time_index, prequential = rows.time_index[order], rows.prequential[order]
    time_count = len(parts[0].times.ticks)
    times = deepcopy(parts[0].times)._replace(  # arrays from a worker are read-only
        row_offsets=np.searchsorted(time_index, np.arange(time_count + 1))
    )
    x, group = np.empty((len(y), 0)), np.zeros_like(order)
    batch = TrainingBatch(x, y, weight, frequency, group, times, group[:0])
    block = ExpertBlock((0, time_count, 0, 0), prequential, np.empty((0, prequential.shape[2])))
    queries = batch.create_empty_queries()
    aggregated = np.empty(prequential.shape[:2])
    shared.aggregator.process_block(batch, queries, block, aggregated, y[:0])
    own = aggregated[np.argsort(order)[len(y) - len(zeros) :], 0]
    young = YoungRows(*map(np.concatenate, zip(*(part.young for part in parts), strict=True)))
    evidence = compute_evidence(young, own, young_rows.y, young_rows.weight, young_rows.frequency)
    np.add.at(shared.evidence, young.bins, evidence)


def merge_shards(shards: Sequence[OnlineModel], shared: SharedState | None) -> OnlineModel:
    """Return the model of all groups, from every `GroupShard` in order and their shared state."""
    group_shards = [shard for shard in shards if isinstance(shard, GroupShard)]
    first = group_shards[0]
    merged_blocks = [
        HalfLifeBlock.interleave(blocks)
        for blocks in zip(*(shard.experts.half_life_blocks for shard in group_shards), strict=True)
    ]
    experts = replace(first.experts, half_life_blocks=merged_blocks)
    assert first.pooled is not None
    if not (shared and first.shrunk and first.wrapper):
        family, linear = experts.family, LinearModel(experts, None, None)
        online = linear if family.is_quadratic else ConvergedGlm(linear, family)
        return PooledFallbackModel(online, first.pooled)
    per_group = LinearModel(experts, shared.aggregator, None)
    model = replace(
        first.shrunk, per_group=per_group, pooled=first.pooled, evidence=shared.evidence
    )
    return replace(
        first.wrapper, main=RollbackModel(replace(first.wrapper.main.current, model=model))
    )


def _unwrap_model(model: OnlineModel) -> OnlineModel:
    return model.main.model if isinstance(model, CompleteCaseModel) else model


def _find_per_group_model(model: OnlineModel) -> LinearModel | None:
    per_group = model.per_group if isinstance(model, PooledFallbackModel) else None
    online = per_group.online if isinstance(per_group, ConvergedGlm) else per_group
    return online if isinstance(online, LinearModel) else None


def _get_per_group_model(model: OnlineModel) -> LinearModel:
    linear = _find_per_group_model(model)
    assert linear is not None
    return linear


def _concatenate_rows(parts: Sequence[_AggregatorRows]) -> _AggregatorRows:
    columns: list[Any] = [np.concatenate(column) for column in zip(*parts, strict=True)]
    return _AggregatorRows(*columns)


def _select_block_rows(batch: TrainingBatch, block: ExpertBlock, rows: Ints) -> _AggregatorRows:
    """Return those of the batch's `rows` that are in `block`."""
    offsets = batch.times.row_offsets
    start, stop = offsets[list(block.block_range[:2])]
    rows = rows[(start <= rows) & (rows < stop)]
    return _AggregatorRows(
        np.searchsorted(offsets, rows, side="right") - 1,
        batch.y[rows],
        batch.weight[rows],
        batch.frequency[rows],
        block.prequential_predictions[rows - start],
    )


def _compress_block(
    batch: TrainingBatch, block: ExpertBlock, baseline_index: int, family: Family
) -> list[_AggregatorRows]:
    """Return the block's rows, with those of each large timestamp replaced by QR factors."""
    first_time, stop_time = block.block_range[:2]
    offsets = batch.times.row_offsets[first_time : stop_time + 1]
    y, weight, frequency = (
        values[offsets[0] : offsets[-1]] for values in (batch.y, batch.weight, batch.frequency)
    )
    prequential, row_counts = block.prequential_predictions, np.diff(offsets)
    _, bucket_count, expert_count = prequential.shape
    is_large = (row_counts > 2 * bucket_count * expert_count) & family.is_quadratic
    kept = np.flatnonzero(~is_large.repeat(row_counts))
    time_index = np.arange(first_time, stop_time).repeat(row_counts)
    parts = [
        _AggregatorRows(time_index[kept], y[kept], weight[kept], frequency[kept], prequential[kept])
    ]
    for time in np.flatnonzero(is_large):
        time_rows = np.arange(offsets[time], offsets[time + 1]) - offsets[0]
        for bucket in range(bucket_count):
            rows = time_rows[~np.isnan(prequential[time_rows, bucket, 0])]
            predictions, labels = prequential[rows, bucket], y[rows, None]
            # Factoring differences keeps exactly equal experts exactly equal.
            baseline = predictions[:, baseline_index : baseline_index + 1]
            columns = np.hstack([labels, baseline - labels, predictions - baseline])
            size = min(columns.shape)
            weights, frequencies = (
                np.full(size, a[rows].sum()) / size for a in (weight, frequency)
            )
            factor = np.asarray(np.linalg.qr(columns * np.sqrt(weight[rows, None]), mode="r"))
            factor /= np.sqrt(weights)[:, None]
            compressed = np.full((size, bucket_count, expert_count), np.nan)
            compressed[:, bucket] = (factor[:, :1] + factor[:, 1:2]) + factor[:, 2:]
            times = np.full(size, first_time + time)
            parts.append(_AggregatorRows(times, factor[:, 0], weights, frequencies, compressed))
    return parts
