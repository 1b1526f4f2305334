"""Count the predicted rows that needed a fallback. Counts of separate chunks can be added."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools
from upweight.base.errors import format_count, format_list
from upweight.pipeline.predictions import Predictions
from upweight.pipeline.spec import WorkflowSpec
from upweight.steps.base import get_valid_mask


@dataclass
class FallbackCounts:
    imputed_counts: Counter[str] = field(default_factory=Counter)  # by feature
    unseen_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    new_groups: Counter[str] = field(default_factory=Counter)
    short_history_count: int = 0
    backdated_count: int = 0
    null_bound_count: int = 0

    @classmethod
    def from_predictions(
        cls,
        spec: WorkflowSpec,
        predictions: Predictions,
        has_history: Bools,
        frame: pl.DataFrame,
        is_new_group: Bools,
    ) -> Self:
        """Count the fallbacks, and set `predictions` to NaN where `has_history` is False."""
        counts = cls(predictions.imputed_counts, predictions.unseen_counts)
        bounds = predictions.bounds.values()
        if not has_history.all():
            is_short = ~has_history
            counts.short_history_count = int(is_short.sum())
            for name in counts.imputed_counts:
                counts.imputed_counts[name] -= int((is_short & ~get_valid_mask(frame[name])).sum())
            for values in predictions.prediction, predictions.undecayed, *bounds:
                values[is_short[: len(values)]] = np.nan  # `undecayed` may have no rows
        if spec.decay == "auto":
            counts.backdated_count = predictions.backdated_count
        if (spec.per_group or spec.decay == "auto") and is_new_group.any():
            keys = frame.select(spec.roles.group).filter(is_new_group).unique(maintain_order=True)
            counts.new_groups.update(format_group_names(keys))
        counts.null_bound_count = sum(
            int(np.count_nonzero(np.isnan(b) & has_history)) for b in bounds
        )
        return counts

    def __add__(self, other: FallbackCounts) -> FallbackCounts:
        return FallbackCounts(
            self.imputed_counts + other.imputed_counts,
            self.unseen_counts + other.unseen_counts,
            self.new_groups + other.new_groups,
            self.short_history_count + other.short_history_count,
            self.backdated_count + other.backdated_count,
            self.null_bound_count + other.null_bound_count,
        )

    def format_warnings(self) -> list[str]:
        """Return one sentence for each kind of fallback that occurred."""
        messages = []
        if self.unseen_counts:
            features = sorted({feature for feature, _ in self.unseen_counts})
            categories = sorted(category for _, category in self.unseen_counts)
            messages.append(
                f"{format_count(self.unseen_counts.total(), 'value')} of {format_list(features)} "
                f"had not been seen in training ({format_list(categories, 4)}), and got the "
                "average effect."
            )
        messages += format_imputation_notes(self.imputed_counts, "rows to predict")
        if self.short_history_count:
            rows = format_count(self.short_history_count, "row")
            messages.append(f"{rows} had too little history for the steps, and got no prediction.")
        if self.backdated_count:
            rows = format_count(self.backdated_count, "row")
            messages.append(f"{rows} came before the last label, and got the fit with no decay.")
        if self.new_groups:
            messages.append(
                f"{format_count(len(self.new_groups), 'group')} had no label yet "
                f"({format_list(self.new_groups, 4)}), and got the pooled fit."
            )
        if self.null_bound_count:
            messages.append(
                "Some intervals are null: there were too few rows for any walk-forward error."
            )
        return messages


def format_group_names(keys: pl.DataFrame) -> list[str]:
    return [", ".join(map(str, key)) for key in keys.iter_rows()]


def format_imputation_notes(imputed_counts: dict[str, int], row_description: str) -> list[str]:
    """Return one sentence about the imputed values, or none if there were none."""
    features = sorted(name for name, count in imputed_counts.items() if count)
    if not features:
        return []
    values = format_count(sum(imputed_counts.values()), "missing value")
    return [
        f"In the {row_description}, {values} of {format_list(features)} got an estimate from "
        "the known values so far, if any."
    ]
