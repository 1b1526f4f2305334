"""Convex combinations of outside forecasts by MLpol, with one half-life per SIMD lane.

For forecasts x, a label y and a loss weight w, each lane predicts p = sum(weights * x). With the
forgetting factor d, and the regrets r = sum(w * (p - y) * (p - x)) over one timestamp's rows:

    total = d * total + r,  sum_squares = d ** 2 * sum_squares + r ** 2
    weights ~ max(total, 0) / (sum_squares + max_square)

`max_square` is the largest discounted r ** 2. The weights are equal until a total is positive.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.jit import inline_helper, kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.ensemble.expert_set import BlockWriter, ExpertInfo, ExpertSet
from upweight.families.base import Family
from upweight.numerics.moments import find_run_end
from upweight.numerics.simd import (
    VECTOR_WIDTH,
    Vector,
    allocate_vectors,
    broadcast,
    exp2,
    grow_vectors,
    load,
    load_vector,
    select_greater,
    store,
)
from upweight.online.base import QueryBatch, TrainingBatch
from upweight.online.blocks import BlockRange, ExpertBlock
from upweight.online.snapshots import LIVE, SnapshotRing, count_snapshots, select_snapshot
from upweight.online.timeline import BatchTimes

_TOTAL, _SUM_SQUARES, _MAX_SQUARE, _PENDING = range(4)  # the statistics of each forecast's regrets
_NEVER = -1e300  # finite, so that the elapsed time since then is, too
_EPSILON = 1e-14  # a smaller relative difference between a forecast and p is rounding error


class _State(NamedTuple):
    decay_rates: Floats  # (lanes,)
    regrets: Floats  # (model_count, 4, forecast_count, lanes)
    # (version_count, model_count, forecast_count, lanes), less 1 / forecast_count, so that zeros
    # are the equal weights
    excess_weights: Floats
    last_times: Floats  # (model_count,)


class _Rows(NamedTuple):
    x: Floats  # (forecast_count, row_count)
    y: Floats
    weight: Floats
    model_index: Ints
    times: Floats  # (time_count,), in the unit of the half-lives
    query_x: Floats
    query_model_index: Ints  # -1 for a group without a model
    available_row_count: Ints


@stored
@dataclass
class ConvexExperts(ExpertSet[None]):
    """One combination per half-life. The arrays are described in `_State`."""

    half_lives: Floats  # (lanes,): in sampling intervals if `is_adaptive`, else ticks
    is_adaptive: bool
    family: Family
    per_group: bool
    regrets: Floats = field(default_factory=lambda: allocate_vectors(0, 0, 0))
    excess_weights: Floats = field(default_factory=lambda: allocate_vectors(0, 0, 0))
    last_times: Floats = field(default_factory=lambda: np.zeros(0))
    generations: Ints = field(default_factory=lambda: np.zeros((0, 0), dtype=np.int64))

    @property
    def expert_count(self) -> int:
        return VECTOR_WIDTH

    def check_shapes(self, shapes: ShapeChecker) -> None:
        model_count, lane_shape = shapes["model_count"], (shapes["feature_count"], VECTOR_WIDTH)
        shapes.expect(self.half_lives, VECTOR_WIDTH)
        shapes.expect(self.regrets, model_count, _PENDING + 1, *lane_shape)
        shapes.expect(
            self.excess_weights, max(len(self.excess_weights), 1), model_count, *lane_shape
        )
        shapes.expect(self.last_times, model_count)
        shapes.expect(self.generations, model_count, self.generations.shape[1])

    def describe_experts(self) -> list[ExpertInfo]:
        return [
            ExpertInfo(
                "plain" if np.isfinite(half_life) else "no decay",
                half_life,
                lane == VECTOR_WIDTH - 1,
            )
            for lane, half_life in enumerate(self.half_lives.tolist())
        ]

    def get_forecast_weights(self) -> Floats:
        """Return the current weights, (forecast_count, lanes), averaged over any groups."""
        return np.asarray(self.excess_weights[LIVE].mean(axis=0) + 1 / self.regrets.shape[2])

    def prepare_batch(
        self, batch: TrainingBatch, queries: QueryBatch, source: None = None
    ) -> BlockWriter:
        group, query_group = batch.group * self.per_group, queries.group * self.per_group
        if len(batch):
            self._grow(batch, max(int(group.max()) + 1, len(self.last_times)))
        state = _State(1 / self.half_lives, self.regrets, self.excess_weights, self.last_times)
        ring = SnapshotRing.from_arrays(self.generations, self.excess_weights)
        rows = _Rows(
            np.ascontiguousarray(batch.x.T),
            batch.y,
            batch.weight,
            group,
            batch.times.elapsed_steps if self.is_adaptive else batch.times.ticks,
            np.ascontiguousarray(queries.x.T),
            np.where(query_group < len(self.last_times), query_group, -1),
            queries.available_row_count,
        )

        def fill_block(block: ExpertBlock, first_column: int) -> None:
            out = block.prequential_predictions, block.query_predictions
            _combine_forecasts(self.family, state, ring, rows, batch.times, block.block_range, *out)

        return BlockWriter(fill_block)

    def _grow(self, batch: TrainingBatch, model_count: int) -> None:
        bucket_count, forecast_count = batch.times.snapshot_generations.shape[1], batch.x.shape[1]
        version_count = 1 + count_snapshots(bucket_count, batch.times.is_undelayed)
        self.regrets = grow_vectors(self.regrets, model_count, _PENDING + 1, forecast_count)
        self.excess_weights = grow_vectors(
            self.excess_weights, version_count, model_count, forecast_count
        )
        new_count = model_count - len(self.last_times)
        self.last_times = np.append(self.last_times, np.full(new_count, _NEVER))
        self.generations = pad_array(self.generations, model_count, bucket_count)


@kernel
def _combine_forecasts(
    family: Family,
    state: _State,
    ring: SnapshotRing,
    rows: _Rows,
    times: BatchTimes,
    block_range: BlockRange,
    prequential: Floats,
    predictions: Floats,
) -> None:
    """Fill a block's (rows, lead buckets, lanes) and (queries, lanes), and learn from its rows."""
    first_time, stop_time, first_query, stop_query = block_range
    offsets, query = times.row_offsets, first_query
    for t in range(first_time, stop_time + 1):
        while query < stop_query and rows.available_row_count[query] <= offsets[t]:
            model = rows.query_model_index[query]
            value = _predict_row(state, LIVE, model, rows.query_x, query)
            store(predictions, query - first_query, _clip_mean(family, value))
            query += 1
        start = offsets[t]
        while t < stop_time and start < offsets[t + 1]:
            model, stop = (
                rows.model_index[start],
                find_run_end(rows.model_index, start, offsets[t + 1]),
            )
            for bucket in range(prequential.shape[1]):
                version = select_snapshot(ring, model, times, t, bucket)
                for i in range(start, stop):
                    value = _clip_mean(family, _predict_row(state, version, model, rows.x, i))
                    scale = np.nan if times.is_late[t] else 1.0
                    store(prequential[i - offsets[first_time]], bucket, scale * value)
            for i in range(start, stop):
                _add_regrets(family, state, rows, model, i)
            _update_weights(state, model, rows.times[t])
            start = stop


@inline_helper
def _clip_mean(family: Family, mean: Vector) -> Vector:
    return np.minimum(np.maximum(mean, family.min_mean), family.max_mean)


@inline_helper
def _predict_row(state: _State, version: int, model: int, x: Floats, row: int) -> Vector:
    mean, excess = x[:, row].mean(), broadcast(0.0)
    for j in range(len(x) if model >= 0 else 0):
        excess = excess + load(state.excess_weights[version, model], j) * (x[j, row] - mean)
    return mean + excess


@inline_helper
def _add_regrets(family: Family, state: _State, rows: _Rows, model: int, row: int) -> None:
    """Add a row to the pending regrets. Its variance is taken at the mean absolute forecast."""
    prediction, pending = (
        _predict_row(state, LIVE, model, rows.x, row),
        state.regrets[model, _PENDING],
    )
    scale = 0.0
    for j in range(len(rows.x)):
        scale += abs(rows.x[j, row]) / len(rows.x)
    weight = rows.weight[row] * family.compute_loss_weight(scale) if scale else 0.0
    for j in range(len(rows.x)):
        difference = prediction - rows.x[j, row]
        difference = select_greater(np.abs(difference), _EPSILON * scale, difference, 0.0)
        store(pending, j, load(pending, j) + weight * (prediction - rows.y[row]) * difference)


@inline_helper
def _update_weights(state: _State, model: int, time: float) -> None:
    """Discount a model's regrets to `time`, add the pending ones, and recompute its weights."""
    regrets, weights = state.regrets[model], state.excess_weights[LIVE, model]
    elapsed, count = max(time - state.last_times[model], 0.0), len(weights)
    state.last_times[model] = max(time, state.last_times[model])
    factor, weight_sum = exp2(-elapsed * load_vector(state.decay_rates, 0)), broadcast(0.0)
    for j in range(count):
        regret = load(regrets[_PENDING], j)
        total = factor * load(regrets[_TOTAL], j) + regret
        sum_squares = factor * factor * load(regrets[_SUM_SQUARES], j) + regret * regret
        max_square = np.maximum(factor * factor * load(regrets[_MAX_SQUARE], j), regret * regret)
        store(regrets[_PENDING], j, 0.0)
        store(regrets[_TOTAL], j, total)
        store(regrets[_SUM_SQUARES], j, sum_squares)
        store(regrets[_MAX_SQUARE], j, max_square)
        weight = np.maximum(total, 0.0) / (sum_squares + max_square + 1e-300)
        store(weights, j, weight)
        weight_sum = weight_sum + weight
    for j in range(count):
        store(
            weights,
            j,
            select_greater(weight_sum, 0.0, load(weights, j) / weight_sum - 1 / count, 0.0),
        )
