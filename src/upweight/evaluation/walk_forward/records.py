"""The inputs of scoring, shared by backtests and holdout tests. Rows are in time order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints
from upweight.data.frames import to_float_array
from upweight.data.target import Target
from upweight.online.expert_losses import HalfLifeLosses
from upweight.pipeline.dataset import SortedTable
from upweight.pipeline.predictions import Predictions
from upweight.pipeline.spec import WorkflowSpec
from upweight.pipeline.summary import format_decay


@dataclass(frozen=True)
class LabelHistory:
    """The labels that the baselines may read."""

    ticks: Floats
    group: Ints
    y: Floats  # on the original scale; for classes, the index among the sorted classes
    frequency: Floats | None = None
    arrivals: Floats | None = None  # under `label_time`
    exposure: Floats | None = None

    @classmethod
    def from_rows(
        cls,
        ticks: Floats,
        group: Ints,
        actual: Floats,
        frequency: Floats | None,
        arrivals: Floats | None = None,
        exposure: Floats | None = None,
    ) -> Self:
        """Select the rows that have a label and a positive frequency."""
        is_label = ~np.isnan(actual) if frequency is None else ~np.isnan(actual) & (frequency > 0)
        labels = cls(ticks, group, actual, frequency, arrivals, exposure)
        return labels[slice(None) if is_label.all() else is_label]

    def __getitem__(self, rows: slice | Ints | Bools) -> Self:
        optional = self.frequency, self.arrivals, self.exposure
        selected = (None if values is None else values[rows] for values in optional)
        return type(self)(self.ticks[rows], self.group[rows], self.y[rows], *selected)

    def compute_rates(self) -> tuple[Floats, Floats]:
        """Return the labels per unit of exposure, and the weights by which to average them."""
        weights = np.ones(len(self.y)) if self.frequency is None else self.frequency
        if self.exposure is None:
            return self.y, weights
        return self.y / self.exposure, weights * self.exposure

    def __add__(self, later: Self) -> Self:
        def append_factors(first: Floats | None, second: Floats | None) -> Floats | None:
            if first is None and second is None:
                return None
            return np.append(
                np.ones(len(self.y)) if first is None else first,
                np.ones(len(later.y)) if second is None else second,
            )

        return type(self)(
            np.append(self.ticks, later.ticks),
            np.append(self.group, later.group),
            np.append(self.y, later.y),
            append_factors(self.frequency, later.frequency),
            None
            if self.arrivals is None or later.arrivals is None
            else np.append(self.arrivals, later.arrivals),
            append_factors(self.exposure, later.exposure),
        )


@dataclass(frozen=True)
class PredictedRows:
    """The rows that were predicted."""

    frame: pl.DataFrame  # the user's columns
    input_indices: Ints  # row indices in the user's frame
    ticks: Floats
    group: Ints
    actual: Floats  # as `LabelHistory.y`, and NaN if missing
    frequency: Floats | None
    known_label_count: Ints  # the length of the label history's prefix known at the row's origin
    lead: Floats  # ticks since the latest known label
    extra_columns: pl.DataFrame | None = None  # further output columns, such as a forecast's step
    baselines: dict[str, Floats] | None = None  # under `label_time`, all that can be computed
    exposure: Floats | None = None  # multiplies the baselines, which are rates


@dataclass(frozen=True)
class ModelRun:
    """One model's predictions, with shape (rows,) or (rows, classes), NaN where it made none."""

    name: str
    prediction: Floats
    undecayed: Floats | None = None  # the same model without decay
    bounds: dict[str, Floats] = field(default_factory=dict)
    ablations: dict[str, Floats] = field(default_factory=dict, kw_only=True)  # by `Ablation`
    description: str = ""
    decay: str = ""  # for display
    decay_kind: Literal["auto", "fixed", "none"] = "auto"
    has_group_effects: bool = False  # whether `undecayed` includes static group effects
    notes: Sequence[str] = ()
    leak: tuple[str, ...] = ()  # the leaking columns
    # Computed on demand, where the model offers them.
    get_expert_losses: Callable[[], HalfLifeLosses | None] | None = None
    get_coefficients: Callable[..., pl.DataFrame] | None = None
    get_half_life_path: Callable[[], pl.DataFrame] | None = None

    @classmethod
    def from_predictions(cls, name: str, workflow: WorkflowSpec, predictions: Predictions) -> Self:
        decay = workflow.decay
        return cls(
            name,
            predictions.prediction,
            None if np.isnan(predictions.undecayed).all() else predictions.undecayed,
            predictions.bounds,
            ablations=predictions.ablations,
            description=workflow.describe_fields()["model"],
            decay=format_decay(workflow),
            decay_kind="none" if decay is None else "auto" if decay == "auto" else "fixed",
            has_group_effects=decay == "auto" and bool(workflow.group) and not workflow.per_group,
        )


def get_exposure(table: SortedTable, target: Target) -> Floats | None:
    """Return each row's exposure, if the target has one. A row without a label may lack it."""
    return to_float_array(table.frame[target.exposure]) if target.exposure else None


def get_actual_values(table: SortedTable, target: Target) -> Floats:
    """Return the table's labels, encoded as `LabelHistory.y`."""
    values = table.encode_labels(target)
    if target.classes is None:
        return values
    sorted_indices = np.append(np.argsort(target.get_display_order()), np.nan)
    return sorted_indices[np.nan_to_num(values, nan=-1).astype(np.int64)]
