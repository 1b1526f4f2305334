"""Residuals on the scale that stabilizes a family's variance, which also keeps its range."""

from dataclasses import dataclass

import numpy as np

from upweight.base.arrays import Bools, Floats
from upweight.base.stored import stored
from upweight.conformal.base import ObservedRows

_MIN_MEAN = 1e-100
_MAX_LOG_RATIO = 200.0
_COUNT_TOLERANCE = 1e-6
# Multipliers that make the jitter uniform over rows, and independent of their order.
_PREDICTION_MULTIPLIER, _GROUP_MULTIPLIER = 257.0, (5**0.5 - 1) / 2


@stored
@dataclass
class ResidualTransform:
    """residual = h(y) - h(mean), where h(y) = y ** (1 - variance_power / 2), or log(y) at power 2.

    An atom of the distribution is spread by a jitter u in [0, 1), so that calibration finds its
    exact quantiles. A count becomes y + u, with a mean of mean + 1 / 2, and its quantiles are
    rounded down. For other targets h(0) becomes -u * h(mean), and is mapped back to 0.
    """

    variance_power: float
    is_count: bool  # until a label is not a whole number

    def compute_residuals(self, rows: ObservedRows) -> tuple[Floats, int]:
        """Return residuals of shape (lead buckets, rows), and how many leading rows are counts.

        That number ends at a timestamp, and is -1 if an earlier call's labels were not counts.
        """
        y, means = rows.y, rows.prequential.T
        if not self.variance_power:
            return np.subtract(y, means, order="C"), -1
        count_row_limit = -1
        if self.is_count:
            is_fractional = np.abs(y - np.rint(y)) > _COUNT_TOLERANCE
            fractional_rows = np.flatnonzero(is_fractional & ~rows.is_outlier)
            first_row = fractional_rows[0] if len(fractional_rows) else len(y)
            count_row_limit = int(rows.row_offsets[rows.row_offsets <= first_row][-1])
            self.is_count = not len(fractional_rows)
        is_count, means = np.arange(len(y)) < count_row_limit, np.maximum(means, _MIN_MEAN)
        jitter = (_PREDICTION_MULTIPLIER * np.log(means[0]) + _GROUP_MULTIPLIER * rows.group) % 1
        centers = self._stabilize(means + is_count / 2)
        values = self._stabilize(np.where(is_count, y + jitter, np.maximum(y, _MIN_MEAN)))
        values = np.where((y <= 0) & ~is_count, -jitter * centers, values)
        return np.subtract(values, centers, order="C"), count_row_limit

    def add_residuals(self, means: Floats, residuals: Floats, is_count: Bools) -> Floats:
        """Return the targets that have `residuals`, (rows, probabilities), which is consumed."""
        if not self.variance_power:
            return np.add(residuals, means[:, None], out=residuals)
        means = np.maximum(means, _MIN_MEAN) + is_count / 2
        if not (exponent := 1 - self.variance_power / 2):
            return np.asarray(means[:, None] * np.exp(np.minimum(residuals, _MAX_LOG_RATIO)))
        targets = np.maximum(self._stabilize(means)[:, None] + residuals, 0) ** (1 / exponent)
        return np.where(is_count[:, None], np.floor(targets), targets)

    def subtract_means(self, first: Floats, second: Floats) -> Floats:
        """Return h(first) - h(second)."""
        if self.variance_power:
            first, second = self._stabilize(np.maximum([first, second], _MIN_MEAN))
        return first - second

    def _stabilize(self, values: Floats) -> Floats:
        exponent = 1 - self.variance_power / 2
        return np.asarray(values**exponent if exponent else np.log(values))
