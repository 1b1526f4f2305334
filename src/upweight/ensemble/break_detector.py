"""Detect a structural break, and override the aggregate with the expert that follows it best.

Clipped regrets need dozens of timestamps to leave the baseline. In regression, a break is declared
when three timestamps in a row have over 9 times the usual loss, and some expert had under a quarter
of that loss on the last two. The expert with the least loss since then gets all the weight, at
leads of up to twice the break's age. This ends once the baseline does as well. It also ends after
40 timestamps, or at a long lead after 8 times that lead, when the weights have adapted.
"""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Records
from upweight.base.jit import inline_helper, kernel_helper
from upweight.base.stored import ShapeChecker, stored

_SURPRISE_RATIO = 9.0
_MAX_LOSS_FRACTION = 0.25
_TIE_RATIO = 1 - 1e-6  # losses with a ratio closer to 1 are equal up to rounding
_MIN_TIME_COUNT = 8  # these timestamps only estimate `mean_loss`
_MEAN_RATE = 1 / 32
_FORGETTING_FACTOR = 0.8
CONFIRMATION_AGE = 3  # in timestamps
_COUNTERS = np.dtype(
    [
        ("time_count", float),
        ("mean_loss", float),  # of the prediction, per unit of weight
        ("age", float),  # timestamps since the suspected break began; 0 without one
        ("prediction_loss", float),  # summed as `BreakDetector.expert_losses` are
    ]
)


@stored
class BreakDetector(NamedTuple):
    expert_losses: Floats  # (experts,), discounted, since the break's first timestamp
    counters: Records  # one record of `_COUNTERS`

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(create_break_detector(shapes["expert_count"]))


def create_break_detector(expert_count: int) -> BreakDetector:
    """Return a detector that has seen no timestamp."""
    return BreakDetector(np.zeros(expert_count), np.zeros(1, _COUNTERS))


@inline_helper
def detect_break(
    detector: BreakDetector,
    y: Floats,
    weight: Floats,
    predictions: Floats,
    expert_predictions: Floats,
    baseline_index: int,
) -> int:
    """Add one timestamp, and return the expert that overrides the aggregate, or -1.

    `y` and `weight` are (rows,), `predictions` is (rows, lead buckets), and `expert_predictions`
    is (rows, lead buckets, experts). Only lead bucket 0 is read.
    """
    counters, loss, weight_sum = detector.counters[0], 0.0, 0.0
    for i in range(len(y)):
        if not np.isnan(predictions[i, 0]):
            loss += weight[i] * (predictions[i, 0] - y[i]) ** 2
            weight_sum += weight[i]
    if weight_sum > 0:
        loss /= weight_sum
        limit = _SURPRISE_RATIO * counters.mean_loss
        is_surprise = loss > limit > 0 and counters.time_count >= _MIN_TIME_COUNT
        if counters.age:
            rows = y, weight, weight_sum, expert_predictions
            _evaluate_break(detector, rows, loss, is_surprise, baseline_index)
        elif is_surprise:
            counters.age, counters.prediction_loss = 1, 0.0
        if not 0 < counters.age < CONFIRMATION_AGE:
            counters.time_count += 1
            rate = max(1 / counters.time_count, _MEAN_RATE)
            counters.mean_loss += rate * ((limit if is_surprise else loss) - counters.mean_loss)
    return _find_best_expert(detector) if counters.age >= CONFIRMATION_AGE else -1


@kernel_helper
def _evaluate_break(
    detector: BreakDetector,
    rows: tuple[Floats, Floats, float, Floats],
    loss: float,
    is_surprise: bool,
    baseline_index: int,
) -> None:
    """Score the experts. End the break if it is not confirmed, or once the baseline is as good."""
    y, weight, weight_sum, expert_predictions = rows
    counters, losses, baseline_loss = detector.counters[0], detector.expert_losses, 0.0
    for k in range(len(losses)):
        losses[k] = _FORGETTING_FACTOR * losses[k] if counters.age > 1 else 0.0
    for i in range(len(y)):
        experts, fraction = expert_predictions[i, 0], weight[i] / weight_sum
        if not np.isnan(experts[0]):
            baseline_loss += fraction * (experts[baseline_index] - y[i]) ** 2
            for k in range(len(losses)):
                losses[k] += fraction * (experts[k] - y[i]) ** 2
    counters.prediction_loss = _FORGETTING_FACTOR * counters.prediction_loss + loss
    counters.age += 1
    if counters.age > CONFIRMATION_AGE:
        # An override by the baseline itself must end, whichever way its loss was rounded.
        is_active = loss < _TIE_RATIO * baseline_loss
    else:
        best_loss = losses[_find_best_expert(detector)]
        is_active = is_surprise and best_loss < _MAX_LOSS_FRACTION * counters.prediction_loss
    counters.age = counters.age if is_active else 0


@kernel_helper
def _find_best_expert(detector: BreakDetector) -> int:
    """Return the first expert whose loss is the least, up to rounding."""
    best = 0
    for k in range(len(detector.expert_losses)):
        if detector.expert_losses[k] < _TIE_RATIO * detector.expert_losses[best]:
            best = k
    return best
