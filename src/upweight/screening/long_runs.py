"""Find the end of a run of extreme values that the online test has accepted as a level shift."""

from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from upweight.base.arrays import Floats
from upweight.base.stored import ShapeChecker, stored
from upweight.screening.envelope import SHIFT

# Further verdicts, for all rows of a timestamp.
RETURN = SHIFT + 1  # the column has jumped back to its earlier level
EXPIRY = SHIFT + 2  # it came back gradually, or the run has outlasted the history before it

_MAX_NEAR_FRACTION, _MIN_FAR_FRACTION = 0.2, 0.5  # of the shift
_CONFIRMATION_COUNT = 3  # timestamps, so that one wrong value cannot end a real shift


@stored
@dataclass
class LongRun:
    """One column's shift away from `center`, in the means of the table's timestamps."""

    column: int
    center: float
    shift: float
    remaining_time_count: int
    # Of the latest means: 0 near `center`, 1 far from it, else 0.5. A saved fit holds no label.
    recent_distances: Floats = field(default_factory=lambda: np.ones(_CONFIRMATION_COUNT))

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.recent_distances, _CONFIRMATION_COUNT)
        shapes.expect_index(self.column + 1, shapes["numeric_count"] + 1)

    def find_end(self, means: Floats) -> tuple[int, int] | None:
        """Add the next timestamps' `means`. Return the one that ends the run, and its verdict."""
        if not len(means):
            return None
        fractions = np.nan_to_num(np.abs((means - self.center) / self.shift), nan=1.0)
        distances = np.digitize(fractions, [_MAX_NEAR_FRACTION, _MIN_FAR_FRACTION]) / 2
        distances = np.append(self.recent_distances, distances)
        windows = sliding_window_view(distances, 1 + _CONFIRMATION_COUNT)
        is_end = ~windows[:, 1:].any(axis=1)
        time = int(is_end.argmax()) if is_end.any() else len(means)
        if self.remaining_time_count < min(time + 1, len(means)):
            return self.remaining_time_count, EXPIRY
        if time < len(means):
            return time, RETURN if windows[time, 0] == 1 else EXPIRY
        self.remaining_time_count -= len(means)
        self.recent_distances = distances[-_CONFIRMATION_COUNT:].copy()
        return None
