"""Models, their undecayed baselines and the naive baselines, aligned on identical rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import DataError
from upweight.data.frames import make_unique_name
from upweight.evaluation.scoring.baselines import BaselinePredictor
from upweight.evaluation.scoring.mase_scale import MaseScales, compute_mase_scales
from upweight.evaluation.scoring.metrics import METRICS, Segments
from upweight.evaluation.walk_forward.records import ModelRun, PredictedRows
from upweight.families.base import Family


@dataclass(frozen=True, eq=False)
class Candidate:
    """One predictor's output on the scored rows."""

    name: str
    prediction: Floats
    bounds: dict[str, Floats] = field(default_factory=dict)
    is_hard_label: bool = False  # its probabilities are 0 or 1, so it has no log loss
    ablations: dict[str, Floats] = field(default_factory=dict)  # as in `ModelRun`


class UnscoredCounts(NamedTuple):
    unlabelled: int = 0
    unpredicted: int = 0  # labelled, but some model made no prediction


class NoScorableRowsError(DataError):
    """No row has both a label and a prediction."""

    unscored_counts: UnscoredCounts

    @classmethod
    def from_counts(cls, counts: UnscoredCounts) -> Self:
        error = cls(
            "No row can be scored.",
            f"Of the predicted rows, {counts.unlabelled:,} have no target and "
            f"{counts.unpredicted:,} have too little history for a prediction.",
            hint="Score rows that have a target and a positive weight, or use shorter lags.",
        )
        error.unscored_counts = counts
        return error


class Scorer:
    """The rows of one chunk that have a label and a prediction from every model.

    Parameters
    ----------
    rows, runs : the predicted rows, and each model's predictions for them.
    baselines : the source of naive predictions for the same rows.
    family : determines the metrics.
    metric : the name of the metric by which candidates are compared.
    season : the default seasonal period, in timestamps.

    Raises
    ------
    NoScorableRowsError
        If there is no such row.
    """

    def __init__(
        self,
        rows: PredictedRows,
        runs: Sequence[ModelRun],
        baselines: BaselinePredictor,
        family: Family,
        metric: str,
        season: int,
    ) -> None:
        self.family, self.metric, self.season = family, metric, season
        self._rows, self._baselines = rows, baselines
        self._baseline_cache: dict[tuple[str, int], Candidate] = {}
        self._scale_cache: dict[int, MaseScales] = {}
        is_scored = ~np.isnan(rows.actual)
        labelled_count = int(is_scored.sum())
        for run in runs:
            for values in (run.prediction, run.undecayed):
                if values is not None:
                    is_scored &= ~np.isnan(values if values.ndim == 1 else values[:, 0])
        self.unscored_counts = UnscoredCounts(
            len(is_scored) - labelled_count, labelled_count - int(is_scored.sum())
        )
        if rows.frequency is not None:
            is_scored &= rows.frequency > 0
        if not is_scored.any():
            raise NoScorableRowsError.from_counts(self.unscored_counts)
        selection: slice | Ints = slice(None) if is_scored.all() else np.flatnonzero(is_scored)
        self.row_indices = selection
        self.actual, self.ticks = rows.actual[selection], rows.ticks[selection]
        self.group = rows.group[selection]
        self.frequency = None if rows.frequency is None else rows.frequency[selection]
        self.models = [
            Candidate(
                run.name,
                run.prediction[selection],
                {name: bound[selection] for name, bound in run.bounds.items()},
                ablations={name: values[selection] for name, values in run.ablations.items()},
            )
            for run in runs
        ]
        self.undecayed = {
            run.name: Candidate(
                self._make_name(f"{run.name}, no decay" if len(runs) > 1 else "no decay"),
                run.undecayed[selection],
            )
            for run in runs
            if run.undecayed is not None and run.decay_kind != "none"
        }

    @cached_property
    def lead(self) -> Floats:
        return round_leads(self._rows)[self.row_indices]

    def get_baseline(self, name: str, season: int | None = None) -> Candidate:
        key = name, season or self.season
        if key not in self._baseline_cache:
            prediction = self._baselines.predict(*key)[self.row_indices]
            self._baseline_cache[key] = Candidate(
                self._make_name(name), prediction, is_hard_label=name == "last label"
            )
        return self._baseline_cache[key]

    def get_candidates(
        self, baselines: Sequence[str], season: int | None = None
    ) -> list[Candidate]:
        """Return each model followed by its undecayed baseline, then the naive `baselines`."""
        pairs = ((model, self.undecayed.get(model.name)) for model in self.models)
        return [
            *(candidate for pair in pairs for candidate in pair if candidate),
            *(self.get_baseline(name, season) for name in baselines),
        ]

    def make_segments(self, indices: Ints) -> Segments:
        """Partition the scored rows by `indices`, which count from 0."""
        return Segments(indices, int(indices.max(initial=0)) + 1, self.frequency)

    def compute_metric(self, candidate: Candidate, segments: Segments) -> Floats:
        """Return `metric` in each segment, for plots. Reported scores use `MetricAccumulator`."""
        metric = METRICS[self.metric]
        losses = metric.statistic(self.actual, candidate.prediction, self.family)
        if metric.is_scaled:
            losses /= self.get_mase_scales().values[self.group]
        return np.asarray(segments.compute_mean(losses) ** metric.exponent)

    def get_mase_scales(self, season: int | None = None) -> MaseScales:
        """Return the MASE denominator of each group."""
        if (season := season or self.season) not in self._scale_cache:
            change_sums = self._baselines.sum_changes(season)
            naive = self.get_baseline("seasonal" if season > 1 else "last value", season)
            by_group = Segments(self.group, change_sums.shape[1], self.frequency)
            naive_errors = by_group.compute_mean(np.abs(self.actual - naive.prediction))
            self._scale_cache[season] = compute_mase_scales(change_sums, naive_errors)
        return self._scale_cache[season]

    def _make_name(self, name: str) -> str:
        return make_unique_name(name, [model.name for model in self.models])


def round_leads(rows: PredictedRows) -> Floats:
    """Return the leads, rounded so that 0.3 - 0.2 equals 0.2 - 0.1."""
    largest = max(abs(rows.ticks[0]), abs(rows.ticks[-1]), 1e-100)
    decimals = 13 - math.ceil(math.log10(largest))
    return rows.lead.round(decimals) if decimals > 0 else rows.lead
