"""Weighted moments of the rows in a window, with weights (1 - age / window_length) ** degree.

Degree 0 is a window, 1 is a linear decay, and 2 gives a linear decay's squared weights. This module
buffers the rows, and seals chunks of them into checkpoints so that a batch does not reread the
whole window. `upweight.numerics.accumulators.two_stacks` computes the moments.
"""

from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np

from upweight.base.arrays import Floats, argsort_indices
from upweight.base.stored import private_rows, stored
from upweight.numerics.accumulators.base import (
    MomentRequests,
    PackedMoments,
    RowBlock,
)
from upweight.numerics.accumulators.exponential import Moments
from upweight.numerics.accumulators.two_stacks import (
    Windows,
    aggregate_windows,
    allocate_stack_scratch,
    find_window_rows,
)
from upweight.numerics.moments import FIRST_FEATURE

MIN_CHUNK_ROWS = 4096
_SURROGATE_AGES = (np.arange(8)[::-1] + 0.5) / 8  # as fractions of the window


@stored
@dataclass(frozen=True)
class ChunkCheckpoint:
    """Each model's moments of some chunks, under a ramp that is zero at `oldest_tick`."""

    oldest_tick: float
    moments: Floats  # (model_count, degree + 1, packed_size)
    centers: Floats

    def __deepcopy__(self, _: object) -> Self:
        return self


@stored
@dataclass
class WindowBuffer:
    """The rows in the window, oldest first: `expiring`, `older`, `newer` and `recent`.

    `older` and `newer` hold sealed chunks, which are read only through their checkpoints.
    """

    expiring: RowBlock
    recent: RowBlock
    # The next chunk to expire is last. Each checkpoint covers the list up to its chunk.
    older: list[tuple[RowBlock, ChunkCheckpoint]] = field(default_factory=list)
    newer: list[RowBlock] = field(default_factory=list)
    newer_checkpoint: ChunkCheckpoint | None = None

    def get_checkpoints(self) -> list[ChunkCheckpoint]:
        """Return the one or two checkpoints that cover every sealed chunk."""
        candidates = self.get_older_checkpoint(), self.newer_checkpoint
        return [checkpoint for checkpoint in candidates if checkpoint]

    def get_older_checkpoint(self) -> ChunkCheckpoint | None:
        """Return the checkpoint of all the `older` chunks."""
        return self.older[-1][1] if self.older else None


@stored
@dataclass
class SlidingWindowAccumulator:
    """A `MomentAccumulator` for a window or a linear decay."""

    retains_rows: ClassVar[bool] = True

    window_length: float  # in ticks
    degree: int
    latest_tick: float | None = None
    buffer: WindowBuffer | None = field(default=None, metadata=private_rows())

    def restore_rows(self, moments: Moments) -> None:
        """Spread the substitutes evenly over the window, so that they expire as rows would."""
        if self.buffer is not None or self.latest_tick is None:
            return
        models = np.flatnonzero((moments.weight_sum > 0) & np.isfinite(moments.scatter).all((1, 2)))
        points, age_count = _compute_sigma_points(moments[models]), len(_SURROGATE_AGES)
        point_count = points.shape[1]
        decayed_count = point_count * ((1 - _SURROGATE_AGES) ** self.degree).sum()
        columns = np.tile(points.reshape(-1, points.shape[2]).T, age_count)
        models = np.tile(models.repeat(point_count), age_count)
        ticks = self.latest_tick - self.window_length * _SURROGATE_AGES
        rows = RowBlock(
            columns[1:],
            columns[0],
            moments.weight_sum[models] / decayed_count,
            models,
            ticks.repeat(len(models) // age_count),
        )
        self.buffer = WindowBuffer(rows, rows[:0])

    def update_moments(
        self, rows: RowBlock, model_count: int, requests: MomentRequests
    ) -> PackedMoments:
        """See `MomentAccumulator.update_moments`."""
        buffer = self.buffer = self.buffer or WindowBuffer(rows[:0], rows[:0])
        feature_count = len(rows.x)
        if len(rows):
            previous_tick = -np.inf if self.latest_tick is None else self.latest_tick
            self.latest_tick = max(float(rows.ticks[-1]), previous_tick)
        if self.latest_tick is None:
            return PackedMoments.allocate(feature_count, len(requests.model_index))
        self._unseal_expiring(buffer, self.latest_tick, model_count, feature_count)
        buffer.recent = RowBlock.concatenate([buffer.recent, rows], feature_count)
        moments = self._compute_requests(buffer, model_count, requests)
        buffer.expiring = self._drop_expired(buffer.expiring, self.latest_tick)
        buffer.recent = self._drop_expired(buffer.recent, self.latest_tick)
        self._seal_large_chunks(buffer, model_count, feature_count, len(rows))
        return moments

    def _drop_expired(self, rows: RowBlock, tick: float) -> RowBlock:
        is_in_window = tick - rows.ticks < self.window_length
        return rows if is_in_window.all() else rows[np.flatnonzero(is_in_window)]

    def _seal_large_chunks(
        self, buffer: WindowBuffer, model_count: int, feature_count: int, batch_row_count: int
    ) -> None:
        # A checkpoint must be smaller than the rows that it replaces.
        break_even_rows = model_count * (self.degree + 1) * (FIRST_FEATURE + feature_count) // 2
        min_rows = max(MIN_CHUNK_ROWS, break_even_rows)
        if len(buffer.recent) >= min_rows:
            buffer.newer_checkpoint = self._build_checkpoint(
                buffer.recent, buffer.newer_checkpoint, model_count, feature_count
            )
            buffer.newer.append(buffer.recent)
            buffer.recent = buffer.recent[:0]
        # Every batch reads all of `expiring`, so seal its newer half while it is large.
        while (half := len(buffer.expiring) // 2) > max(min_rows, batch_row_count):
            chunk, buffer.expiring = buffer.expiring[half:], buffer.expiring[:half]
            self._push_older(buffer, chunk, model_count, feature_count)

    def _unseal_expiring(
        self, buffer: WindowBuffer, tick: float, model_count: int, feature_count: int
    ) -> None:
        """Move every chunk with a row that has expired at `tick` to `buffer.expiring`."""
        chunks = [buffer.expiring]
        while any(
            tick - checkpoint.oldest_tick >= self.window_length
            for checkpoint in buffer.get_checkpoints()
        ):
            if not buffer.older:
                for chunk in reversed(buffer.newer):
                    self._push_older(buffer, chunk, model_count, feature_count)
                buffer.newer, buffer.newer_checkpoint = [], None
            chunks.append(buffer.older.pop()[0])
        buffer.expiring = RowBlock.concatenate(chunks, feature_count)

    def _push_older(
        self, buffer: WindowBuffer, chunk: RowBlock, model_count: int, feature_count: int
    ) -> None:
        previous = buffer.get_older_checkpoint()
        checkpoint = self._build_checkpoint(chunk, previous, model_count, feature_count)
        buffer.older.append((chunk, checkpoint))

    def _compute_requests(
        self, buffer: WindowBuffer, model_count: int, requests: MomentRequests
    ) -> PackedMoments:
        feature_count, request_count = len(buffer.recent.x), len(requests.model_index)
        out = PackedMoments.allocate(feature_count, request_count, 1)
        if request_count:
            rows = _sort_rows(RowBlock.concatenate([buffer.expiring, buffer.recent], feature_count))
            order = argsort_indices(requests.model_index)
            windows = Windows(
                output_index=order,
                model_index=requests.model_index[order],
                reference_tick=requests.reference_tick[order],
                start=np.empty_like(order),
                stop=np.empty_like(order),
            )
            model_offsets = np.searchsorted(rows.model_index, np.arange(model_count + 1))
            find_window_rows(rows.ticks, model_offsets, self.window_length, windows)
            self._aggregate(rows, buffer.get_checkpoints(), model_count, windows, 1.0, out)
        return PackedMoments(out.moments[:, 0], out.centers[:, 0])

    def _build_checkpoint(
        self,
        chunk: RowBlock,
        previous: ChunkCheckpoint | None,
        model_count: int,
        feature_count: int,
    ) -> ChunkCheckpoint:
        """Return the checkpoint of `chunk` together with the chunks of `previous`."""
        rows = _sort_rows(RowBlock.concatenate([chunk], feature_count))
        oldest_tick = min(float(rows.ticks.min()), previous.oldest_tick if previous else np.inf)
        models = np.arange(model_count)
        offsets = np.searchsorted(rows.model_index, np.arange(model_count + 1))
        windows = Windows(
            models, models, np.full(model_count, oldest_tick), offsets[:-1], offsets[1:]
        )
        out = PackedMoments.allocate(feature_count, model_count, self.degree + 1)
        self._aggregate(rows, [previous] if previous else [], model_count, windows, 0.0, out)
        return ChunkCheckpoint(oldest_tick, *out)

    def _aggregate(
        self,
        rows: RowBlock,
        checkpoints: list[ChunkCheckpoint],
        model_count: int,
        windows: Windows,
        ramp_height: float,
        out: PackedMoments,
    ) -> None:
        feature_count, order_count = len(rows.x), self.degree + 1
        sealed = PackedMoments.allocate(feature_count, len(checkpoints), model_count, order_count)
        for index, checkpoint in enumerate(checkpoints):
            for padded, values in zip(
                sealed, (checkpoint.moments, checkpoint.centers), strict=True
            ):
                padded[index][tuple(map(slice, values.shape))] = values
        aggregate_windows(
            rows.to_kernel_arrays(),
            sealed,
            np.array([checkpoint.oldest_tick for checkpoint in checkpoints], dtype=np.float64),
            windows,
            ramp_height,
            float(self.window_length),
            out,
            allocate_stack_scratch(feature_count, order_count, len(rows)),
        )


def _compute_sigma_points(moments: Moments) -> Floats:
    """Return 2 d equally weighted points per model, with its d means and their covariance."""
    covariance = moments.scatter / moments.weight_sum[:, None, None]
    scale = np.sqrt(np.einsum("mii->mi", covariance).clip(0))[:, :, None]
    divisor = np.where(scale > 0, scale, 1.0)
    values, vectors = np.linalg.eigh(covariance / divisor / divisor.mT)
    offsets = (scale * vectors * np.sqrt(values.clip(0) * values.shape[1])[:, None]).mT
    return np.asarray(moments.mean[:, None] + np.concatenate([offsets, -offsets], axis=1))


def _sort_rows(rows: RowBlock) -> RowBlock:
    """Sort by model, then by time."""
    if (rows.ticks[1:] < rows.ticks[:-1]).any():
        return rows[np.lexsort((rows.ticks, rows.model_index))]
    return rows[argsort_indices(rows.model_index)] if rows.model_index.any() else rows
