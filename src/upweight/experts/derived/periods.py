"""Find the seasonal period of a numeric time column, in steps."""

from dataclasses import dataclass, field

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.jit import kernel
from upweight.base.stored import ShapeChecker, stored

_PERIODS = np.array([*range(2, 32), 48, 52, 60, 96, 144, 288])
_OFFSETS = np.cumsum(_PERIODS) - _PERIODS
_PENALTY_PER_PHASE = 2.5
_MIN_SCORE = 16.0
_MIN_SCORE_PER_TIME = 0.005


@stored
@dataclass
class PeriodDetector:
    """Discounted sums of residuals r by phase, for each candidate period P.

    With S the sum at each phase, P * sum((S - mean(S)) ** 2) / sum(r ** 2) is chi-squared on P - 1
    degrees of freedom for white noise. A period's score is that statistic minus 2.5 * (P - 1).
    """

    phase_sums: Floats = field(default_factory=lambda: np.zeros(_PERIODS.sum()))
    square_sum: float = 0.0

    def add_residuals(self, steps: Ints, residuals: Floats) -> None:
        """Add one residual per timestamp. `steps` ascend from 0 or later."""
        _add_by_phase(_PERIODS, steps, residuals, self.phase_sums)
        self.square_sum += float(residuals @ residuals)

    def discount_residuals(self, factor: float) -> None:
        self.phase_sums *= factor
        self.square_sum *= factor * factor

    def select_period(self, current_period: int, time_count: int) -> int:
        """Return the best period if it clearly beats `current_period`, which is 0 for none."""
        if not 0 < self.square_sum < np.inf:
            return current_period
        sums = self.phase_sums / np.sqrt(self.square_sum)
        totals, squares = np.add.reduceat([sums, sums * sums], _OFFSETS, axis=1)
        scores = _PERIODS * squares - totals * totals - _PENALTY_PER_PHASE * (_PERIODS - 1)
        margin = scores.max() - scores[current_period == _PERIODS].max(initial=0.0)
        is_better = margin > _MIN_SCORE + _MIN_SCORE_PER_TIME * time_count
        return int(_PERIODS[scores.argmax()]) if is_better else current_period

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_like(PeriodDetector())


@kernel
def _add_by_phase(periods: Ints, steps: Ints, values: Floats, sums: Floats) -> None:
    """Add each value to entry step % period of each period's range of `sums`."""
    offset = 0
    for period in periods:
        phase = previous_step = 0
        for t in range(len(steps)):
            phase, previous_step = phase + steps[t] - previous_step, steps[t]
            if not 0 <= phase < period:
                phase %= period
            sums[offset + phase] += values[t]
        offset += period
