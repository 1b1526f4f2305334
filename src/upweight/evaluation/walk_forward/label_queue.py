"""Training rows that wait until their labels are known."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.evaluation.walk_forward.origins import Origins
from upweight.pipeline.dataset import TrainingRows

_MIN_ROWS_PER_SEGMENT = 32  # with fewer, `reduceat` is slower than a pass over all rows

type GroupedRows = tuple[TrainingRows, Ints]  # rows and their group indices


class ReleasedRows(NamedTuple):
    """The training rows whose labels become known during one chunk, in that order."""

    rows: TrainingRows
    group: Ints
    # For each origin: how many of the rows it knows, and the latest tick and group that it knows.
    known_counts: Ints
    latest_ticks: Floats
    latest_groups: Ints
    earliest_pending_tick: float = np.inf  # under `label_time`, of the rows that a later chunk adds


@dataclass
class LabelQueue:
    pending: list[GroupedRows] = field(default_factory=list)
    released_count: int = 0
    latest_tick: float = -np.inf
    latest_group: int = -1

    def release_rows(self, rows: TrainingRows, group: Ints, origins: Origins) -> ReleasedRows:
        """Enqueue a chunk's `rows`, and dequeue all that its last origin knows."""
        queued, self.pending = [*self.pending, (rows, group)], []
        dequeue = self._dequeue_by_time if rows.arrivals is None else self._dequeue_by_arrival
        rows, group, known_counts = dequeue(queued, origins)
        counts = np.append(known_counts, len(rows))
        ticks = _compute_prefix_maxima(rows.ticks, counts, self.latest_tick)
        groups = _compute_prefix_maxima(group, counts, self.latest_group)
        self.latest_tick, self.latest_group = float(ticks[-1]), int(groups[-1])
        self.released_count += len(rows)
        pending_tick = (
            self.pending[0][0].ticks[0] if self.pending and not origins.is_last else np.inf
        )
        return ReleasedRows(rows, group, known_counts, ticks[:-1], groups[:-1], pending_tick)

    def _dequeue_by_time(
        self, queued: list[GroupedRows], origins: Origins
    ) -> tuple[TrainingRows, Ints, Ints]:
        released = []
        for part, part_group in queued:
            stop = int(np.searchsorted(part.ticks, origins.final_cutoff, side="right"))
            released.append((part[:stop], part_group[:stop]))
            if stop < len(part):
                self.pending.append((part[stop:], part_group[stop:]))
        rows, group = concatenate_grouped_rows(released)
        return rows, group, origins.count_known_rows(rows.ticks)

    def _dequeue_by_arrival(
        self, queued: list[GroupedRows], origins: Origins
    ) -> tuple[TrainingRows, Ints, Ints]:
        rows, group = concatenate_grouped_rows(queued)
        assert rows.arrivals is not None
        first_origins = origins.find_first_origins(rows.ticks, rows.arrivals)
        order = np.argsort(first_origins, kind="stable")
        counts = np.bincount(first_origins, minlength=len(origins.arrival_cutoffs) + 1).cumsum()
        released, pending = np.split(order, [counts[-2]])
        if len(pending):
            self.pending.append((rows[pending], group[pending]))
        return rows[released], group[released], counts[: len(origins.ticks)]


def _compute_prefix_maxima[Array: (Floats, Ints)](
    values: Array, counts: Ints, initial: float
) -> Array:
    """Return max(initial, *values[:count]) for the ascending `counts`. The last is all values."""
    if len(counts) * _MIN_ROWS_PER_SEGMENT < len(values):
        bounds = np.unique(np.append(0, counts))
        values, counts = np.maximum.reduceat(values, bounds[:-1]), bounds.searchsorted(counts)
    return np.maximum.accumulate(np.append(values.dtype.type(initial), values))[counts]


def concatenate_grouped_rows(parts: Sequence[GroupedRows]) -> GroupedRows:
    rows, groups = zip(*parts, strict=True)
    return TrainingRows.concatenate(rows), np.concatenate(groups) if groups[1:] else groups[0]
