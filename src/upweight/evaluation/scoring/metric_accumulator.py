"""The sufficient statistics of every score and comparison. Those of chunks can be merged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.data.frames import concat_columns
from upweight.data.outputs import parse_quantile_name
from upweight.evaluation.scoring.mase_scale import MaseScales
from upweight.evaluation.scoring.metrics import (
    METRICS,
    Metric,
    RowStatistic,
    Segments,
    TargetMoments,
    divide_or_nan,
)
from upweight.evaluation.scoring.ranking import Ranking, compute_ranking_metrics, rank_classes
from upweight.evaluation.scoring.scorer import Candidate, Scorer
from upweight.families.base import Family


class SegmentKeys(NamedTuple):
    """The distinct values of the `by` columns in sorted order, and each row's index in them."""

    keys: pl.DataFrame
    indices: Ints

    @classmethod
    def from_columns(cls, columns: pl.DataFrame) -> Self:
        indices = columns.select(pl.struct(pl.all()).rank("dense") - 1).to_series()
        first_rows = indices.arg_unique()
        keys = columns[first_rows.gather(indices.gather(first_rows).arg_sort())]
        return cls(keys, indices.cast(pl.Int64).to_numpy())


class CandidateSums(NamedTuple):
    """One candidate's sums. Each is a weighted sum over its weight, with shape (2, cells)."""

    statistics: dict[RowStatistic, Floats]
    intervals: dict[str, Floats]  # by score column: "coverage", "width_90", ...
    rankings: list[Ranking]
    block_losses: Floats  # the comparison metric's sum in each time block
    is_hard_label: bool
    ablation_losses: dict[str, Floats]  # the `block_losses` of each of its ablations


@dataclass(frozen=True)
class MetricAccumulator:
    """Sums over cells. A cell is one group within one segment, since MASE is scaled by group."""

    family: Family
    metric: str  # by which candidates are compared
    keys: pl.DataFrame | None  # one row per segment; None if there is a single segment
    cell_segments: Ints
    cell_groups: Ints
    target_sums: Floats  # (3, cells): the weight, and the actual values' sum and scatter
    candidates: dict[str, CandidateSums]
    block_ticks: Floats  # the first tick of each time block
    block_leads: Floats  # and its longest lead
    row_count: int
    mase_scales: MaseScales | None  # for chunks, known only after the last one
    has_text_classes: bool = False

    @classmethod
    def from_scorer(
        cls,
        scorer: Scorer,
        candidates: Sequence[Candidate],
        by: SegmentKeys | None = None,
        *,
        mase_scales: MaseScales | None = None,
        times_per_block: int = 1,
        bins_scores: bool = False,
        includes_auc: bool = True,
    ) -> Self:
        """Sum the statistics of one chunk.

        Parameters
        ----------
        scorer : the chunk's rows, of which there must be at least one.
        candidates : the predictors to score.
        by : the segments, if any.
        mase_scales : each group's MASE denominator, if known yet.
        times_per_block : the number of timestamps that a significance test treats as one.
        bins_scores, includes_auc : bound the memory of AUC, by binning it or by omitting it.

        Returns
        -------
        The chunk's accumulator.
        """
        actual, family, metric = scorer.actual, scorer.family, METRICS[scorer.metric]
        cell_segments, cell_groups, cell_indices = _index_cells(by, scorer.group)
        cells = Segments(cell_indices, len(cell_groups), scorer.frequency)
        segments = scorer.make_segments(by.indices if by else np.broadcast_to(0, len(actual)))
        block_starts = find_run_offsets(scorer.ticks)[:-1:times_per_block]
        metrics = [metric, *(METRICS[name] for name in family.metric_names if name != "auc")]
        loss_weights = scorer.frequency
        if metric.is_scaled:
            inverse_scales = np.nan_to_num(1 / scorer.get_mase_scales().values)[scorer.group]
            loss_weights = inverse_scales * (1 if loss_weights is None else loss_weights)

        def sum_blocks(losses: Floats) -> Floats:
            weighted = losses if loss_weights is None else losses * loss_weights
            return np.add.reduceat(weighted, block_starts)

        def sum_candidate(candidate: Candidate) -> CandidateSums:
            statistics, prediction = {}, candidate.prediction
            for statistic in dict.fromkeys(each.statistic for each in metrics):
                values = statistic(actual, prediction, family)
                statistics[statistic] = np.array(cells.sum_present(values))
                if statistic is metric.statistic:
                    block_losses = sum_blocks(values)
            has_auc = includes_auc and "auc" in family.metric_names
            return CandidateSums(
                statistics,
                _sum_intervals(actual, candidate.bounds, cells),
                rank_classes(actual, prediction, segments, bins_scores) if has_auc else [],
                block_losses,
                candidate.is_hard_label,
                {
                    name: sum_blocks(metric.statistic(actual, values, family))
                    for name, values in candidate.ablations.items()
                },
            )

        totals = cells.sum_values(actual)
        means = np.nan_to_num(divide_or_nan(totals, cells.weights))
        scatter = cells.sum_values(np.square(actual - means[cell_indices]))
        return cls(
            family,
            scorer.metric,
            by.keys if by else None,
            cell_segments,
            cell_groups,
            np.array([cells.weights, totals, scatter]),
            {candidate.name: sum_candidate(candidate) for candidate in candidates},
            scorer.ticks[block_starts],
            np.maximum.reduceat(np.nan_to_num(scorer.lead, posinf=0), block_starts),
            len(actual),
            mase_scales,
        )

    def merge(self, later: Self) -> Self:
        """Return the accumulator of this one's rows followed by those of `later`."""
        by = None
        if self.keys is not None and later.keys is not None:
            keys = pl.concat([self.keys[self.cell_segments], later.keys[later.cell_segments]])
            by = SegmentKeys.from_columns(keys)
        groups = np.append(self.cell_groups, later.cell_groups)
        cell_segments, cell_groups, cell_indices = _index_cells(by, groups)
        cells = Segments(cell_indices, len(cell_groups))

        def merge_sums[Key](left: dict[Key, Floats], right: dict[Key, Floats]) -> dict[Key, Floats]:
            return {key: _sum_rows(np.hstack([left[key], right[key]]), cells) for key in left}

        candidates = {}
        for name, left in self.candidates.items():
            right = later.candidates[name]
            candidates[name] = left._replace(
                statistics=merge_sums(left.statistics, right.statistics),
                intervals=merge_sums(left.intervals, right.intervals),
                rankings=list(map(Ranking.merge, left.rankings, right.rankings, strict=True)),
                block_losses=np.append(left.block_losses, right.block_losses),
                ablation_losses={
                    key: np.append(losses, right.ablation_losses[key])
                    for key, losses in left.ablation_losses.items()
                },
            )
        return replace(
            self,
            keys=by.keys if by else None,
            cell_segments=cell_segments,
            cell_groups=cell_groups,
            target_sums=_pool_moments(np.hstack([self.target_sums, later.target_sums]), cells),
            candidates=candidates,
            block_ticks=np.append(self.block_ticks, later.block_ticks),
            block_leads=np.append(self.block_leads, later.block_leads),
            row_count=self.row_count + later.row_count,
        )

    @cached_property
    def scores(self) -> pl.DataFrame:
        """One row per segment and candidate, with the family's metrics and interval scores."""
        segments = Segments(self.cell_segments, 1 if self.keys is None else self.keys.height)
        weights, totals, scatter = _pool_moments(self.target_sums, segments)
        moments = TargetMoments(totals / weights, scatter / weights)
        scores = [
            self._score_candidate(sums, segments, moments) for sums in self.candidates.values()
        ]
        missing = np.full(segments.count, np.nan)
        columns = {
            name: np.column_stack([each.get(name, missing) for each in scores]).ravel()
            for name in dict.fromkeys(name for each in scores for name in each)
        }
        segment_indices, candidate_indices = np.indices((segments.count, len(scores))).reshape(
            2, -1
        )
        names = pl.Series(list(self.candidates)).gather(candidate_indices)
        row_counts = np.rint(weights).astype(np.int64)[segment_indices]
        table = pl.DataFrame({"model": names, "rows": row_counts, **columns}, nan_to_null=True)
        return table if self.keys is None else concat_columns(self.keys[segment_indices], table)

    @cached_property
    def overlap(self) -> int:
        """The median lead, in time blocks."""
        if len(self.block_ticks) < 2:
            return 1
        spacing = np.median(np.diff(self.block_ticks))
        return max(round(float(np.median(self.block_leads) / spacing)), 1)

    @cached_property
    def event_index(self) -> int:
        """Of two classes, the event is the rarer if they are text, and otherwise the second."""
        weight, second_class_weight, _ = self.target_sums.sum(axis=1)
        return 0 if self.has_text_classes and 2 * second_class_weight > weight else 1

    def get_event_rankings(self, sums: CandidateSums) -> list[Ranking]:
        """Return the ranking of each class or, of two classes, that of the event."""
        if len(sums.rankings) == 1 and not self.event_index:
            return [sums.rankings[0].swap_classes()]
        return sums.rankings

    def sum_by_cell(self, candidate: str, metric: str) -> Floats:
        """Return each cell's sum of the metric's statistic, and its weight, as (2, cells)."""
        return self._get_sums(self.candidates[candidate], METRICS[metric])

    def _get_sums(self, sums: CandidateSums, metric: Metric) -> Floats:
        totals, weights = sums.statistics[metric.statistic]
        if metric.needs_probabilities and sums.is_hard_label:
            return np.zeros((2, len(totals)))
        if not metric.is_scaled:
            return np.array([totals, weights])
        assert self.mase_scales is not None
        scales = self.mase_scales.values[self.cell_groups]
        return np.where(np.isnan(scales), 0, [totals / scales, weights])

    def _score_candidate(
        self, sums: CandidateSums, segments: Segments, moments: TargetMoments
    ) -> dict[str, Floats]:
        scores: dict[str, Floats] = {}
        for name in self.family.metric_names:
            if name == "auc":
                scores |= compute_ranking_metrics(self.get_event_rankings(sums), segments.count)
            else:
                metric = METRICS[name]
                mean = divide_or_nan(*_sum_rows(self._get_sums(sums, metric), segments))
                scores[name] = metric.normalize(mean**metric.exponent, moments)
        for name, interval_sums in sums.intervals.items():
            # A quantile estimator has a pinball loss of its own.
            column = f"quantile_{name}" if name in self.family.metric_names else name
            scores[column] = divide_or_nan(*_sum_rows(interval_sums, segments))
        return scores


def _index_cells(by: SegmentKeys | None, group: Ints) -> tuple[Ints, Ints, Ints]:
    """Return each cell's segment and group, and each row's cell."""
    group_count = int(group.max()) + 1
    if by is None:
        return np.zeros(group_count, dtype=np.int64), np.arange(group_count), group
    cells, cell_indices = np.unique(by.indices * group_count + group, return_inverse=True)
    return cells // group_count, cells % group_count, cell_indices


def _sum_intervals(actual: Floats, bounds: dict[str, Floats], cells: Segments) -> dict[str, Floats]:
    sums = {}
    for suffix in (name.removeprefix("lower") for name in bounds if name.startswith("lower")):
        lower, upper = bounds[f"lower{suffix}"], bounds[f"upper{suffix}"]
        is_covered = np.where(np.isnan(lower), np.nan, (lower <= actual) & (actual <= upper))
        sums[f"coverage{suffix}"] = np.array(cells.sum_present(is_covered))
        sums[f"width{suffix}"] = np.array(cells.sum_present(upper - lower))
    losses = []
    for name, quantile in bounds.items():
        if (probability := parse_quantile_name(name)) is not None:
            excess = actual - quantile
            losses.append(excess * (probability - (excess < 0)))
            sums[f"coverage_{name}"] = np.array(cells.sum_present(np.heaviside(-excess, 1)))
    if losses:
        sums["pinball_loss"] = np.array(cells.sum_present(np.mean(losses, axis=0)))
    return sums


def _sum_rows(sums: Floats, segments: Segments) -> Floats:
    return np.array([segments.sum_values(row) for row in sums])


def _pool_moments(target_sums: Floats, segments: Segments) -> Floats:
    """Pool (weight, sum, scatter) columns by segment, adding the scatter between their means."""
    pooled, (weights, totals, _) = _sum_rows(target_sums, segments), target_sums
    pooled_means = divide_or_nan(pooled[1], pooled[0])[segments.indices]
    deviations = np.nan_to_num(divide_or_nan(totals, weights) - pooled_means)
    pooled[2] += segments.sum_values(weights * deviations**2)
    return pooled
