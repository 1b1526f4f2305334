"""Weighted moments under exponential decays, readable at any time of a batch."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.base.jit import kernel
from upweight.base.stored import ShapeChecker, stored
from upweight.numerics.moments import (
    FIRST_FEATURE,
    MIN_BLOCK_ROWS,
    MomentScratch,
    allocate_moment_scratch,
    compute_block_moments,
    compute_decay_factors,
    find_run_end,
    get_packed_size,
    load_row,
    merge_moments,
)
from upweight.numerics.schur import NO_INDICATOR_BLOCK, IndicatorBlock, fill_indicator_scatter
from upweight.numerics.simd import VECTOR_WIDTH, allocate_vectors, broadcast, grow_vectors, load


@stored
@dataclass(frozen=True)
class Moments:
    """Unpacked moments over (target, features), one set per request."""

    weight_sum: Floats  # (request_count,)
    mean: Floats  # (request_count, 1 + feature_count)
    scatter: Floats  # (request_count, 1 + feature_count, 1 + feature_count), centered

    @classmethod
    def from_packed(
        cls, packed: Floats, centers: Floats, indicators: IndicatorBlock = NO_INDICATOR_BLOCK
    ) -> Self:
        """Unpack `packed` (request_count, packed_size) about `centers` (request_count, columns)."""
        size = centers.shape[1]
        if not len(packed):  # avoids a (size, size) index array for a wide design
            return cls(np.empty(0), centers[:, 1:], np.empty((0, size - 1, size - 1)))
        index = np.arange(size)
        row, column = np.maximum.outer(index, index), np.minimum.outer(index, index)
        matrix = packed[:, row * (row + 1) // 2 + column]
        moments = cls(matrix[:, 0, 0], matrix[:, 1:, 0] + centers[:, 1:], matrix[:, 1:, 1:])
        if len(indicators.next_dense_column):
            fill_indicator_scatter(indicators, moments.weight_sum, moments.mean, moments.scatter)
        return moments

    def __getitem__(self, requests: slice | Ints) -> Moments:
        return Moments(self.weight_sum[requests], self.mean[requests], self.scatter[requests])


class DecayedMoments(NamedTuple):
    """The kernel state of exponentially decayed moments. A block is one vector of decay rates."""

    decay_rates: Floats  # (block_count, lanes): 1 / half-life
    moments: Floats  # (model_count, block_count, packed_size, lanes)
    centers: Floats  # (model_count, block_count, column_count)
    last_times: Floats  # (model_count,)

    def check_shapes(self, shapes: ShapeChecker) -> None:
        model_count, feature_count = shapes["model_count"], shapes["feature_count"]
        block_count = max(len(self.decay_rates), 1)
        packed_size = get_packed_size(feature_count)
        shapes.expect(self.decay_rates, block_count, VECTOR_WIDTH)
        shapes.expect(self.moments, model_count, block_count, packed_size, VECTOR_WIDTH)
        shapes.expect(self.centers, model_count, block_count, FIRST_FEATURE + feature_count)
        shapes.expect(self.last_times, model_count)


class _Rows(NamedTuple):
    x: Floats  # (feature_count, row_count)
    y: Floats
    weight: Floats
    model_index: Ints
    row_offsets: Ints  # (time_count + 1,)
    times: Floats  # (time_count,)


class _LaneRequests(NamedTuple):
    available_row_count: Ints
    model_index: Ints
    lane: Ints


@stored
@dataclass
class ExponentialAccumulator:
    """Moments of each model under one or two blocks of decay rates.

    The last rate must be zero or small enough never to underflow: a zero weight sum in that lane
    marks a model with no rows. `DecayedMoments` gives the shapes.
    """

    decay_rates: Floats
    moments: Floats = field(default_factory=lambda: allocate_vectors(0, 0, 0))
    centers: Floats = field(default_factory=lambda: np.zeros((0, 0, 0)))
    last_times: Floats = field(default_factory=lambda: np.zeros(0))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        if shapes["model_count"]:
            self._get_kernel_state().check_shapes(shapes)
        else:  # untrained
            shapes.expect_like(ExponentialAccumulator(self.decay_rates))

    def update_moments(
        self,
        rows: tuple[Floats, Floats, Floats, Ints],
        times: tuple[Ints, Floats],
        requests: tuple[Ints, Ints, Ints],
        indicators: IndicatorBlock = NO_INDICATOR_BLOCK,
        feature_capacity: int = 0,
    ) -> Moments:
        """Merge a batch of rows, and read the moments at requested points of it.

        Parameters
        ----------
        rows
            x (row_count, feature_count) in column-major order, y, weight and model index.
        times
            The row offsets of the distinct times, and those times in the unit of `decay_rates`.
        requests
            For each request: the available row count (ascending), the model index, and the lane,
            counted across blocks.
        indicators
            The indicator columns, whose mutual scatter is derived instead of accumulated.
        feature_capacity
            The feature count to allocate for, so that later batches need no reallocation.

        Returns
        -------
        Moments
            One set per request, which is zero for a model with no rows.
        """
        x, y, weight, model_index = rows
        feature_count, request_count = x.shape[1], len(requests[0])
        if len(y):
            model_count = max(int(model_index.max()) + 1, len(self.last_times))
            self._grow(model_count, feature_count, feature_capacity)
        packed = np.zeros((request_count, get_packed_size(feature_count)))
        centers = np.zeros((request_count, FIRST_FEATURE + feature_count))
        _accumulate(
            self._get_kernel_state(),
            _Rows(x.T, y, weight, model_index, *times),
            _LaneRequests(*requests),
            indicators.next_dense_column,
            packed,
            centers,
            allocate_moment_scratch(feature_count),
        )
        return Moments.from_packed(packed, centers, indicators)

    def merge_accumulator(self, other: ExponentialAccumulator) -> None:
        """Add the rows of an accumulator with the same rates. Both have at most one model."""
        if not len(other.last_times):
            return
        column_count = other.centers.shape[2]
        self._grow(1, column_count - FIRST_FEATURE, 0)
        last_time = self.last_times[0] if self.moments[0, -1, 0, -1] else other.last_times[0]
        self.last_times = np.maximum(last_time, other.last_times)
        _merge_states(
            self._get_kernel_state(),
            other._get_kernel_state(),
            other.last_times[0] - last_time,
            allocate_vectors(column_count),
        )

    def _grow(self, model_count: int, feature_count: int, feature_capacity: int) -> None:
        shape = model_count, len(self.decay_rates)
        packed_size = get_packed_size(max(feature_count, feature_capacity))
        self.moments = grow_vectors(self.moments, *shape, packed_size)
        self.centers = pad_array(self.centers, *shape, FIRST_FEATURE + feature_count)
        self.last_times = pad_array(self.last_times, model_count)

    def _get_kernel_state(self) -> DecayedMoments:
        return DecayedMoments(self.decay_rates, self.moments, self.centers, self.last_times)


@kernel
def _merge_states(
    state: DecayedMoments, other: DecayedMoments, elapsed: float, deltas: Floats
) -> None:
    """Merge model 0 of `other`, whose last time is `elapsed` later, into model 0 of `state`."""
    for block in range(len(state.decay_rates)):
        forgetting_factor, scale = compute_decay_factors(load(state.decay_rates, block), elapsed)
        merge_moments(
            state.moments[0, block],
            state.centers[0, block],
            forgetting_factor,
            other.moments[0, block],
            other.centers[0, block],
            scale,
            False,
            len(deltas) - FIRST_FEATURE,
            deltas,
        )


@kernel
def _accumulate(
    state: DecayedMoments,
    rows: _Rows,
    requests: _LaneRequests,
    next_dense_column: Ints,
    out_moments: Floats,
    out_centers: Floats,
    scratch: MomentScratch,
) -> None:
    """Apply M = 2 ** (-rate * elapsed) * M + M_rows at each time, copying out the requests.

    `out_moments` is (request_count, packed_size) and `out_centers` (request_count, column_count).
    """
    x, y, weight, offsets = rows.x, rows.y, rows.weight, rows.row_offsets
    rates, moments, centers = state.decay_rates, state.moments, state.centers
    feature_count, request, cached_elapsed = len(x), 0, 0.0
    first_factor = first_scale = last_factor = last_scale = broadcast(1.0)
    for t in range(len(offsets)):
        while request < len(out_moments) and requests.available_row_count[request] <= offsets[t]:
            model = requests.model_index[request]
            block, lane = divmod(requests.lane[request], VECTOR_WIDTH)
            if 0 <= model < len(state.last_times):
                for i in range(min(moments.shape[2], out_moments.shape[1])):
                    out_moments[request, i] = moments[model, block, i, lane]
                for j in range(centers.shape[2]):
                    out_centers[request, j] = centers[model, block, j]
            request += 1
        start = offsets[t]
        while t + 1 < len(offsets) and start < offsets[t + 1]:
            model, time = rows.model_index[start], rows.times[t]
            stop = find_run_end(rows.model_index, start, offsets[t + 1])
            is_empty = moments[model, -1, 0, -1] == 0
            elapsed = 0.0 if is_empty else time - state.last_times[model]
            state.last_times[model] = time if is_empty else max(time, state.last_times[model])
            if elapsed != cached_elapsed:
                first_factor, first_scale = compute_decay_factors(load(rates, 0), elapsed)
                last_factor, last_scale = compute_decay_factors(
                    load(rates, len(rates) - 1), elapsed
                )
                cached_elapsed = elapsed
            is_row_wise = stop - start < MIN_BLOCK_ROWS
            for i in range(start, stop if is_row_wise else start + 1):
                if is_row_wise:
                    load_row(x, y, i, feature_count, scratch.center)
                else:
                    compute_block_moments(
                        x,
                        y,
                        weight,
                        start,
                        stop,
                        feature_count,
                        scratch.block,
                        scratch.center,
                        scratch.tile,
                        next_dense_column,
                    )
                for block in range(len(rates)):
                    merge_moments(
                        moments[model, block],
                        centers[model, block],
                        broadcast(1.0) if i > start else last_factor if block else first_factor,
                        scratch.unit_row if is_row_wise else scratch.block,
                        scratch.center,
                        (last_scale if block else first_scale)
                        * (weight[i] if is_row_wise else 1.0),
                        is_row_wise,
                        feature_count,
                        scratch.deltas,
                        next_dense_column,
                    )
            start = stop
