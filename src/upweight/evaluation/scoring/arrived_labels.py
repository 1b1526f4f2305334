"""The naive baselines under `label_time`, from the labels that have arrived at each origin."""

from dataclasses import dataclass, replace

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints, find_run_offsets
from upweight.evaluation.walk_forward.records import LabelHistory, PredictedRows


@dataclass
class ArrivedLabels:
    """The labels that a later chunk's baselines may read, and the class counts of the others."""

    labels: LabelHistory | None = None
    discarded_class_counts: Floats | float = 0.0

    def add_labels(self, labels: LabelHistory) -> LabelHistory:
        """Append a chunk's labels, and return all the retained ones."""
        self.labels = labels if self.labels is None else self.labels + labels
        return self.labels

    def attach_baselines(
        self, rows: PredictedRows, row_origins: Ints, label_origins: Ints, class_count: int
    ) -> PredictedRows:
        """Return `rows` with their baselines and leads.

        Parameters
        ----------
        rows, row_origins
            The predicted rows, and the index of each one's origin.
        label_origins
            For each retained label, the index of the first origin that knows it.
        class_count
            Zero for a numeric target.

        Returns
        -------
        PredictedRows
        """
        labels = self.labels
        assert labels is not None
        if not (len(row_origins) and len(labels.y)):
            return rows
        origin_count = int(max(row_origins.max(), label_origins.max())) + 1
        values = _encode_values(labels, class_count)
        latest = _find_latest_means(labels, values, label_origins, rows.group, row_origins)
        if (is_unknown := np.isnan(latest[:, 0])).any():
            pooled, origins = replace(labels, group=0 * labels.group), row_origins[is_unknown]
            latest[is_unknown] = _find_latest_means(
                pooled, values, label_origins, 0 * origins, origins
            )
        baselines = {"last value": latest[:, 0]}
        if class_count:
            counts = np.zeros((origin_count, class_count))
            np.add.at(counts, label_origins, values * _get_weights(labels))
            totals = (self.discarded_class_counts + counts.cumsum(axis=0))[row_origins]
            with np.errstate(invalid="ignore"):
                baselines = {"last label": latest, "majority": totals / totals.sum(axis=1)[:, None]}
        latest_ticks = np.full(origin_count, -np.inf)
        np.maximum.at(latest_ticks, label_origins, labels.ticks)
        lead = rows.ticks - np.maximum.accumulate(latest_ticks)[row_origins]
        return replace(rows, lead=np.where(np.isinf(lead), 0.0, lead), baselines=baselines)

    def discard_superseded(self, is_known: Bools, class_count: int) -> None:
        """Drop the labels that `is_known` marks, except those at their group's latest time."""
        labels = self.labels
        assert labels is not None
        latest_ticks = np.full(int(labels.group.max(initial=0)) + 1, -np.inf)
        np.maximum.at(latest_ticks, labels.group[is_known], labels.ticks[is_known])
        is_discarded = is_known & (labels.ticks < latest_ticks[labels.group])
        if class_count:
            discarded = labels[is_discarded]
            counts = _encode_values(discarded, class_count) * _get_weights(discarded)
            self.discarded_class_counts = self.discarded_class_counts + counts.sum(axis=0)
        self.labels = labels[~is_discarded]


def _encode_values(labels: LabelHistory, class_count: int) -> Floats:
    """Return one column of numbers, or one indicator column per class."""
    y = labels.compute_rates()[0][:, None]
    return (y == np.arange(class_count)).astype(np.float64) if class_count else y


def _get_weights(labels: LabelHistory) -> Floats:
    return labels.compute_rates()[1][:, None]


def _find_latest_means(
    labels: LabelHistory, values: Floats, label_origins: Ints, group: Ints, origins: Ints
) -> Floats:
    """Return the mean of the known `values` at each group's latest known time, or NaN."""
    order = np.lexsort((label_origins, labels.ticks, labels.group))
    labels, values, stride = (
        labels[order],
        values[order],
        max(label_origins.max(), origins.max()) + 1,
    )
    offsets = find_run_offsets(labels.group, labels.ticks)
    starts, weights = offsets[:-1].repeat(np.diff(offsets)), _get_weights(labels)
    # The running mean within each group and time, whose first value is subtracted for precision.
    sums, weight_sums = (weights * (values - values[starts])).cumsum(axis=0), weights.cumsum(axis=0)
    means = values[starts] + (sums - sums[starts]) / (weight_sums - (weight_sums - weights)[starts])
    # The minimum over each suffix is sorted, and locates the last label that an origin knows.
    keys = np.minimum.accumulate((labels.group * stride + label_origins[order])[::-1])[::-1]
    index = np.searchsorted(keys, group * stride + origins, side="right") - 1
    return np.where(((index >= 0) & (labels.group[index] == group))[:, None], means[index], np.nan)
