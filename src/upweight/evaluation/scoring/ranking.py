"""Ranking metrics and calibration tables, from sorted probabilities that merge across chunks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.evaluation.scoring.metrics import MIN_PROBABILITY, Segments, divide_or_nan

_BINS_PER_LOG_ODDS = 1024
_NORMAL_QUANTILE = 1.959964  # of 95% intervals


class Ranking(NamedTuple):
    """The weight of one class and of the rest at each distinct score, by segment, then score."""

    segments: Ints
    scores: Floats
    positive_weights: Floats
    negative_weights: Floats

    @classmethod
    def from_entries(
        cls, segments: Ints, scores: Floats, positive_weights: Floats, negative_weights: Floats
    ) -> Self:
        """Sort the entries, and sum the weights of ties."""
        order = np.argsort(scores)
        if segments.any():
            order = order[np.argsort(segments[order], kind="stable")]
        starts = find_run_offsets(segments[order], scores[order])[:-1]
        return cls(
            segments[order[starts]],
            scores[order[starts]],
            np.add.reduceat(positive_weights[order], starts),
            np.add.reduceat(negative_weights[order], starts),
        )

    def merge(self, other: Self) -> Self:
        columns: list[Any] = [np.concatenate(pair) for pair in zip(self, other, strict=True)]
        return self.from_entries(*columns)

    def compute_auc(self, segment_count: int) -> Floats:
        """Return P(a positive outranks a negative) + P(they tie) / 2 in each segment."""
        sum_values = Segments(self.segments, segment_count).sum_values
        negatives = sum_values(self.negative_weights)
        in_earlier_segments = (np.cumsum(negatives) - negatives)[self.segments]
        outranked = np.cumsum(self.negative_weights) - self.negative_weights / 2
        return divide_or_nan(
            sum_values(self.positive_weights * (outranked - in_earlier_segments)),
            sum_values(self.positive_weights) * negatives,
        )

    def swap_classes(self) -> Self:
        """Return the ranking of the other of two classes."""
        weights = self.negative_weights, self.positive_weights
        return self.from_entries(self.segments, 1 - self.scores, *weights)

    def compute_precision_recall(self, segment_count: int) -> Floats:
        """Return the average precision, then the precision and recall above 0.5: (3, segments)."""
        sum_values = Segments(self.segments, segment_count).sum_values
        hits, weights = self.positive_weights, self.positive_weights + self.negative_weights

        def sum_from_each_score(values: Floats) -> Floats:
            cumulative = np.cumsum(values)
            last_indices = np.searchsorted(self.segments, self.segments, side="right") - 1
            return np.asarray(cumulative[last_indices] - cumulative + values)

        precisions = divide_or_nan(sum_from_each_score(hits), sum_from_each_score(weights))
        is_predicted, events = self.scores > 0.5, sum_values(hits)
        true_positives = sum_values(hits * is_predicted)
        return divide_or_nan(
            np.array(
                [sum_values(hits * np.nan_to_num(precisions)), true_positives, true_positives]
            ),
            np.array([events, sum_values(weights * is_predicted), events]),
        )

    def build_calibration_table(self, bin_count: int) -> pl.DataFrame:
        """Compare predicted and actual event rates in bins of a single segment's probabilities.

        A bin's size is the mean of its fractions of the rows and of the predicted events, so that
        the few rows with a high probability of a rare event get bins of their own.
        """
        weights = self.positive_weights + self.negative_weights
        expected = weights * self.scores
        sizes = (weights / weights.sum() + expected / max(expected.sum(), 1e-300)) / 2
        bins = np.floor((np.cumsum(sizes) - sizes / 2) * bin_count).clip(max=bin_count - 1)
        offsets = find_run_offsets(bins)
        rows, predicted, events = (
            np.add.reduceat(values, offsets[:-1])
            for values in (weights, expected, self.positive_weights)
        )
        square = _NORMAL_QUANTILE**2  # Wilson's score interval
        half_width = np.sqrt(square * (events * (1 - events / rows) + square / 4))
        columns = {
            "min_probability": self.scores[offsets[:-1]],
            "max_probability": self.scores[offsets[1:] - 1],
            "rows": np.rint(rows).astype(np.int64),
            "predicted": predicted / rows,
            "actual": events / rows,
            "lower": np.maximum(events + square / 2 - half_width, 0) / (rows + square),
            "upper": (events + square / 2 + half_width) / (rows + square),
        }
        return pl.DataFrame(columns)


def rank_classes(
    actual: Floats, probabilities: Floats, segments: Segments, is_binned: bool
) -> list[Ranking]:
    """Rank each class against the rest; of two classes, only the second.

    With `is_binned`, probabilities are rounded in log odds, so that a ranking's size is bounded.
    """
    class_count, rankings = probabilities.shape[1], []
    frequency = 1.0 if segments.frequency is None else segments.frequency
    for class_index in range(class_count == 2, class_count):
        scores, is_positive = probabilities[:, class_index], actual == class_index
        weights = np.isfinite(scores) * frequency
        if is_binned:
            scores = scores.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
            bins = np.ceil(np.log(scores / (1 - scores)) * _BINS_PER_LOG_ODDS)
            scores = 1 / (1 + np.exp((0.5 - bins) / _BINS_PER_LOG_ODDS))
        sides = weights * is_positive, weights * ~is_positive
        rankings.append(Ranking.from_entries(segments.indices, scores, *sides))
    return rankings


def compute_ranking_metrics(rankings: Sequence[Ranking], segment_count: int) -> dict[str, Floats]:
    """Return each segment's metrics, as means over the classes for which they are defined."""
    names = "auc", "average_precision", "precision", "recall"
    values = np.reshape(
        [
            [each.compute_auc(segment_count), *each.compute_precision_recall(segment_count)]
            for each in rankings
        ],
        (-1, len(names), segment_count),
    )
    means = divide_or_nan(np.nansum(values, axis=0), np.isfinite(values).sum(axis=0))
    return dict(zip(names, means, strict=True))
