"""Running means of a fit's walk-forward errors at the shortest lead: recent, and of all history."""

from dataclasses import dataclass, field

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.stored import ShapeChecker, stored
from upweight.conformal.base import ObservedRows
from upweight.conformal.signed_residuals import RECENT_HALF_LIFE
from upweight.data.target import Target

_MIN_PROBABILITY = 1e-15


@stored
@dataclass
class LiveScores:
    """Rows count from the first timestamp after `warm_up_count` rows, whose errors are erratic."""

    warm_up_count: float
    # (recent and all, 4): sums of the frequency, and of it times each of three losses.
    sums: Floats = field(default_factory=lambda: np.zeros((2, 4)))

    def add_rows(self, rows: ObservedRows, target: Target) -> None:
        """Add the errors of `rows`, which are the next timestamps, except those of outliers."""
        if not len(rows.y):
            return
        starts, prediction = rows.row_offsets[:-1], rows.prequential[:, 0]
        with np.errstate(all="ignore"):
            losses = _compute_losses(rows.y, prediction, target)
            is_valid = np.isfinite(losses[0]) & ~rows.is_outlier
            weight = rows.frequency * is_valid
            terms = np.vstack([weight, np.where(is_valid, losses, 0) * weight])
        totals = np.add.reduceat(terms, starts, axis=1)
        if self.warm_up_count > 0:
            counts = totals[0].cumsum()
            totals[:, counts - totals[0] < self.warm_up_count] = 0
            self.warm_up_count -= float(counts[-1])
        factors = np.exp2(-np.arange(len(starts), -1, -1).clip(max=10_000) / RECENT_HALF_LIFE)
        recent = factors[0] * self.sums[0] + np.einsum("ij,j", totals, factors[1:])
        self.sums = np.array([recent, self.sums[1] + totals.sum(axis=1)])

    def compute_scores(self, target: Target) -> dict[str, Floats]:
        """Return each metric's recent and overall value, which are NaN without any row."""
        with np.errstate(invalid="ignore"):
            first, second, third = (self.sums[:, 1:] / self.sums[:, :1]).T
        if target.classes is None:
            return {"rmse": np.sqrt(first), "mae": second, "bias": third}
        return {"log_loss": first, "accuracy": second}

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect(self.sums, 2, 4)


def _compute_losses(y: Floats, prediction: Floats, target: Target) -> Floats:
    """Return (3, rows), in the order of `compute_scores`."""
    if target.classes is None:
        error = np.exp(prediction) - np.exp(y) if target.is_log else prediction - y
        return np.array([error * error, np.abs(error), error])
    probabilities = (
        prediction if prediction.ndim > 1 else np.column_stack([1 - prediction, prediction])
    )
    is_label = np.arange(probabilities.shape[1]) == y[:, None]
    log_loss = -np.log(np.maximum((probabilities * is_label).sum(axis=1), _MIN_PROBABILITY))
    return np.array([log_loss, probabilities.argmax(axis=1) == y, np.zeros(len(y))])
