"""Yes-or-no decisions from probabilities, at a threshold chosen walk-forward from their costs.

Of two classes, the event is `True` or the larger number. Of two text labels, it is the rarer.

The calibration table compares the mean predicted probability in each bin with the actual rate, and
gives Wilson's 95% interval for that rate, which takes rows as independent. Bins balance the rows
and the predicted events, so the few high probabilities get bins of their own.

For costs a of a false positive and b of a false negative, the threshold starts at a / (a + b),
which is optimal for calibrated probabilities. At each origin it can move by up to 4 in log odds, to
the value with the largest Σs - 2√(Σs²), if that is positive. The sums are over the savings s on the
decisions that the move would have changed, among scored rows whose labels were known by then.

The result has the `threshold` to use next, each row's decision, and the cost per row beside that of
simpler rules. It needs the table in memory. On the command line, pass `--calibration`,
`--false-positive-cost` or `--false-negative-cost` to `backtest`. A report includes both tables.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.errors import ParameterError, format_value
from upweight.base.jit import kernel
from upweight.data.formatting import format_table
from upweight.data.frames import Frame, FrameFormat, concat_columns

# The candidate thresholds, in log odds from the one that is optimal for calibrated probabilities.
_OFFSETS = np.linspace(-4.0, 4.0, 41)
_CENTER = len(_OFFSETS) // 2
_MIN_Z_SCORE = 2.0


class Costs(NamedTuple):
    """The cost of acting without an event, and of missing one."""

    false_positive: float
    false_negative: float

    @classmethod
    def from_arguments(cls, false_positive_cost: float, false_negative_cost: float) -> Self:
        """Raise `ParameterError` unless both costs are positive and finite."""
        costs = {
            "false_positive_cost": false_positive_cost,
            "false_negative_cost": false_negative_cost,
        }
        for name, value in costs.items():
            if not (isinstance(value, Real) and 0 < value < math.inf):
                hint = "Only the ratio of the two costs affects the threshold."
                raise ParameterError(
                    parameter=name, value=value, expected="a positive number", hint=hint
                )
        return cls(*map(float, costs.values()))

    def list_thresholds(self) -> Floats:
        """Return the candidate thresholds, ascending."""
        odds = np.exp(_OFFSETS) * self.false_positive
        return np.asarray(odds / (odds + self.false_negative))


class EventRows(NamedTuple):
    """Scored rows in time order."""

    probability: Floats
    is_event: Bools
    frequency: Floats
    arrival_ticks: Floats  # when each label became known
    cutoff_ticks: Floats  # each decision may use the labels that arrived by then


@dataclass(frozen=True, eq=False, repr=False)
class Decisions:
    """What `Result.choose_threshold` returns.

    Attributes
    ----------
    event
        The class that a positive decision predicts.
    costs
        The costs of a false positive and of a false negative.
    threshold
        The threshold to use next: act where the event's probability is above it.
    """

    event: Any
    costs: Costs
    threshold: float
    _rows: EventRows
    _row_thresholds: Floats
    _keys: pl.DataFrame
    _frame_format: FrameFormat

    @classmethod
    def from_rows(
        cls,
        event: Any,
        costs: Costs,
        rows: EventRows,
        keys: pl.DataFrame,
        frame_format: FrameFormat,
    ) -> Self:
        """Choose each row's threshold from the labels known at its origin."""
        thresholds, order = costs.list_thresholds(), np.argsort(rows.arrival_ticks, kind="stable")
        cutoffs = np.minimum.accumulate(rows.cutoff_ticks[::-1])[::-1]
        known_counts = np.searchsorted(rows.arrival_ticks[order], cutoffs, side="right")
        ratio = costs.false_positive / costs.false_negative
        indices = np.empty(len(order) + 1, dtype=np.int64)
        _choose_thresholds(
            np.searchsorted(thresholds, rows.probability[order]),
            np.where(rows.is_event[order], 1.0, -ratio),
            rows.frequency[order],
            np.append(known_counts, len(order)),
            np.zeros((2, len(thresholds) + 1)),
            indices,
        )
        chosen = thresholds[indices]
        return cls(event, costs, float(chosen[-1]), rows, chosen[:-1], keys, frame_format)

    @cached_property
    def predictions(self) -> Frame:
        """Each scored row in time order: "probability", "threshold", "decision", "is_event"."""
        rows, thresholds = self._rows, self._row_thresholds
        columns = {
            "probability": rows.probability,
            "threshold": thresholds,
            "decision": rows.probability > thresholds,
            "is_event": rows.is_event,
        }
        return self._frame_format.convert_table(concat_columns(self._keys, pl.DataFrame(columns)))

    @cached_property
    def scores(self) -> Frame:
        """The mean cost per row, precision and recall of these decisions and of simpler rules."""
        return self._frame_format.convert_table(self.compute_scores())

    def compute_scores(self) -> pl.DataFrame:
        """Return `scores` as a polars frame."""
        rows, costs = self._rows, self.costs
        rules: dict[str, Floats | float] = {
            "walk-forward": self._row_thresholds,
            "above 0.5": 0.5,
            "never": 1,
            "always": -1,
        }
        total, events, scores = rows.frequency.sum(), rows.frequency @ rows.is_event, []
        for name, threshold in rules.items():
            weights = rows.frequency * (rows.probability > threshold)
            positives, hits = weights.sum(), weights @ rows.is_event
            cost = costs.false_positive * (positives - hits) + costs.false_negative * (
                events - hits
            )
            with np.errstate(invalid="ignore"):
                scores.append(
                    (name, cost / total, positives / total, hits / positives, hits / events)
                )
        names = ["rule", "cost", "positive_rate", "precision", "recall"]
        return pl.DataFrame(scores, names, orient="row").fill_nan(None)

    def format_summary(self) -> str:
        """Return the recommendation, as one sentence per line."""
        return (
            f"Act where the probability of {format_value(self.event)} is above "
            f"{self.threshold:.3g}.\nA false positive costs {self.costs.false_positive:g}, and a "
            f"false negative {self.costs.false_negative:g}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the event, the threshold and the scores as plain values."""
        scores = self.compute_scores().to_dicts()
        return {"event": self.event, "threshold": self.threshold, "scores": scores}

    def __repr__(self) -> str:
        return "\n".join([self.format_summary(), "", *format_table(self.compute_scores())])


@kernel
def _choose_thresholds(
    bins: Ints, savings: Floats, frequency: Floats, known_counts: Ints, sums: Floats, out: Ints
) -> None:
    """Write the index of each origin's threshold, given its `known_counts` first labels.

    A label's bin is the number of thresholds below its probability, and `savings` is what acting on
    it saves. A threshold's score is sum(s) - z * sqrt(sum(s ** 2)), over the savings s of the
    decisions in which it differs from the central one. `sums` is zero, of shape (2, bins).
    """
    row, best = 0, _CENTER
    for origin in range(len(out)):
        if row < known_counts[origin]:
            for label in range(row, known_counts[origin]):
                sums[0, bins[label]] += frequency[label] * savings[label]
                sums[1, bins[label]] += frequency[label] * savings[label] ** 2
            row, best, best_score = known_counts[origin], _CENTER, 0.0
            for direction in -1, 1:
                saving = square_sum = 0.0
                for distance in range(1, _CENTER + 1):
                    index = _CENTER + direction * distance
                    saving -= direction * sums[0, index + (direction < 0)]
                    square_sum += sums[1, index + (direction < 0)]
                    score = saving - _MIN_Z_SCORE * np.sqrt(square_sum)
                    if score > best_score:
                        best, best_score = index, score
        out[origin] = best
