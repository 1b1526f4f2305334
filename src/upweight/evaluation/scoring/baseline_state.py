"""What the baselines and the MASE scale carry from one chunk to the next."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints, pad_array
from upweight.data.roles import GroupIndex
from upweight.evaluation.scoring.baselines import LabelCells
from upweight.evaluation.walk_forward.origins import Origins
from upweight.evaluation.walk_forward.records import LabelHistory

_NO_LABELS = LabelHistory(np.empty(0), np.empty(0, dtype=np.int64), np.empty(0))


@dataclass
class BaselineState:
    """Each group's latest known labels, every label not yet known, and sums over the rest."""

    groups: GroupIndex
    class_count: int  # zero for a numeric target
    labels: LabelHistory = _NO_LABELS
    discarded_class_counts: Floats = field(default_factory=lambda: np.zeros(0))
    # The arguments and the running result of `LabelCells.sum_changes`.
    change_cutoffs: Floats = field(default_factory=lambda: np.zeros(0))
    change_sums: Floats = field(default_factory=lambda: np.zeros((2, 0)))

    def process_chunk(
        self,
        keys: pl.DataFrame,
        ticks: Floats,
        actual: Floats,
        frequency: Floats | None,
        origins: Origins,
        exposure: Floats | None = None,
    ) -> tuple[LabelHistory, Ints]:
        """Add a chunk's labels. Return the labels for its baselines, and its group indices."""
        self.groups = self.groups.add_groups(keys)
        group, group_count = self.groups.get_indices(keys), len(self.groups)
        self.change_sums = pad_array(self.change_sums, 2, group_count)
        new_cutoffs = np.full(group_count - len(self.change_cutoffs), np.inf)
        self.change_cutoffs = np.append(self.change_cutoffs, new_cutoffs)
        cutoffs = origins.broadcast_to_rows(origins.label_cutoffs)
        np.minimum.at(self.change_cutoffs, group[origins.first_row :], cutoffs)
        labels = self.labels + LabelHistory.from_rows(
            ticks, group, actual, frequency, exposure=exposure
        )
        history = self._summarize_discarded(group_count) + labels if self.class_count else labels
        self._discard_superseded(labels, origins.final_cutoff)
        return history, group

    def sum_changes(self) -> Floats:
        """Return `LabelCells.sum_changes` for the whole table, after its last chunk."""
        return self._add_changes(self.labels)

    def _add_changes(self, labels: LabelHistory) -> Floats:
        if self.class_count or not len(labels.y):
            return self.change_sums
        cells = LabelCells(labels, labels.group)
        return self.change_sums + cells.sum_changes(self.change_cutoffs, season=1)

    def _discard_superseded(self, labels: LabelHistory, cutoff: float) -> None:
        known = labels[: int(np.searchsorted(labels.ticks, cutoff, side="right"))]
        self.change_sums = self._add_changes(known)
        latest_ticks = np.full(len(self.groups), -np.inf)
        np.maximum.at(latest_ticks, known.group, known.ticks)
        is_kept = labels.ticks >= latest_ticks[labels.group]
        if self.class_count:
            discarded = labels[~is_kept]
            counts = np.bincount(
                discarded.y.astype(np.int64), discarded.frequency, self.class_count
            )
            self.discarded_class_counts = counts + pad_array(
                self.discarded_class_counts, self.class_count
            )
        self.labels = labels[np.flatnonzero(is_kept)]

    def _summarize_discarded(self, unused_group: int) -> LabelHistory:
        """Return one weighted label per class, which only the majority baseline reads."""
        classes = np.flatnonzero(self.discarded_class_counts)
        ticks, group = np.full(len(classes), -np.inf), np.full(len(classes), unused_group)
        counts = self.discarded_class_counts[classes]
        return LabelHistory(ticks, group, classes.astype(np.float64), counts)
