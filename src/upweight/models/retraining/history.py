"""The training rows that a retrained model keeps in memory."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.base.stored import stored
from upweight.data.encoder import FeatureEncoder
from upweight.online.base import TrainingBatch


class HistoryRows(NamedTuple):
    """Training rows, with each row's time."""

    x: Floats  # with one code column per categorical feature
    y: Floats
    weight: Floats
    frequency: Floats
    group: Ints
    ticks: Floats
    elapsed_steps: Floats

    @classmethod
    def from_batch(cls, batch: TrainingBatch) -> HistoryRows:
        times = batch.times
        ticks, elapsed_steps = map(times.repeat_per_row, (times.ticks, times.elapsed_steps))
        return cls(
            batch.x, batch.y, batch.weight, batch.frequency, batch.group, ticks, elapsed_steps
        )

    def select_rows(self, rows: slice | Ints) -> HistoryRows:
        # `x` is column-major, so it is gathered one column at a time.
        x = self.x[rows] if isinstance(rows, slice) else self.x.T.take(rows, axis=1).T
        return HistoryRows._make([x, *(column[rows] for column in self[1:])])


@stored
@dataclass
class TrainingHistory:
    """Every training batch so far. Copies share the batches, which are never modified."""

    encoder: FeatureEncoder | None = None
    class_labels: pl.Series | None = None
    batches: list[TrainingBatch] = field(default_factory=list)

    def append_batch(self, batch: TrainingBatch) -> None:
        """Add `batch`. Only the latest encoder is retained."""
        self.encoder, self.class_labels = batch.encoder, batch.class_labels
        self.batches.append(replace(batch, encoder=None, class_labels=None))

    def concatenate_rows(self) -> HistoryRows:
        """Return every row, in order of arrival."""
        parts = [HistoryRows.from_batch(batch) for batch in self.batches]
        if len(parts) == 1:
            return parts[0]
        return HistoryRows(*map(np.concatenate, zip(*parts, strict=True)))

    def __len__(self) -> int:
        return sum(map(len, self.batches))

    def __deepcopy__(self, memo: object) -> Self:
        return replace(self, batches=list(self.batches))
