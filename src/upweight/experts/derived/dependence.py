"""How strongly residuals depend on each other, over time and within a timestamp."""

import math
from dataclasses import dataclass, field

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.stored import stored
from upweight.experts.derived.cells import Cells

_MAX_AUTOCORRELATION = 0.999
_MIN_INDEPENDENT_TIMES = 20  # a trend that is not yet modelled makes the autocorrelation near 1
_MAX_CURVE_INFLATION = 10.0
_MAX_WITHIN_RATIO = 0.1
_EPSILON = 1e-14
_TAIL_FACTOR = 15.0
_MIN_AGE_TOLERANCE = 0.2  # in log ticks; covers months of uneven length


@stored
@dataclass(frozen=True)
class Dependence:
    """Estimates as of the last refit. An age is the time since a group's latest known cell."""

    autocorrelation: float = 0.0  # at the typical age
    typical_age: float = 1.0  # the geometric mean, in ticks
    max_usual_age: float = math.inf
    sampling_interval: float = 1.0  # the mean, in ticks
    serial_inflation: float = 1.0  # the variance of a long mean over that of independent rows
    cluster_inflation: float = 1.0  # the same ratio for the mean of one timestamp
    tail_inflation: float = 1.0  # above 1 while a few large residuals can make a block significant
    residual_scale: float = math.inf  # the root mean square
    curve_inflation: float = 1.0  # for a function of the features, to which every group contributes

    def get_time_inflation(self, correlated_ticks: float) -> float:
        """Return the inflation for a function of time that is constant over `correlated_ticks`."""
        serial = min(self.serial_inflation, correlated_ticks / self.sampling_interval)
        return self.cluster_inflation * self.tail_inflation * max(serial, 1.0)

    def compute_autocorrelations(self, age: Floats) -> Floats:
        """Return autocorrelation ** (age / typical_age), and 0 for a NaN age."""
        exponent = np.maximum(age, 0.0) / self.typical_age
        return np.where(np.isnan(age), 0.0, self.autocorrelation**exponent)


@stored
@dataclass
class DependenceEstimator:
    """Discounted sums over cells, from which `estimate` computes a `Dependence`."""

    sums: Floats = field(default_factory=lambda: np.zeros(10))

    def add_cells(
        self, cells: Cells, residual: Floats, lagged: Floats, age: Floats, weight: Floats
    ) -> None:
        """Add each cell's `residual`, and the latest known one of its group, which has `age`."""
        is_known = (weight > 0) & ~np.isnan(lagged)
        weighted, lagged, log_age = weight * residual, lagged[is_known], np.log(age[is_known])
        time_sums = np.bincount(cells.time_index - cells.time_index[0], weighted)
        losses = weighted * residual
        self.sums += np.array(
            [
                weighted[is_known] @ lagged,
                (weight[is_known] * lagged) @ lagged,
                len(log_age),
                log_age.sum(),
                log_age @ log_age,
                time_sums @ time_sums,
                weighted @ weighted,
                losses.sum(),
                losses @ losses,
                weight.sum(),
            ]
        )

    def estimate(self, sampling_interval: float, time_count: int, cell_count: int) -> Dependence:
        product, square, count, log_sum, log_square, *other_sums = self.sums.tolist()
        time_square, cell_square, loss, loss_square, weight_sum = other_sums
        if not all(0 < value < math.inf for value in (square, cell_square, loss, loss_square)):
            return Dependence()
        autocorrelation = min(max(product / square, 0.0), _MAX_AUTOCORRELATION)
        log_age = log_sum / count
        tolerance = 2 * math.sqrt(max(log_square / count - log_age**2, 0.0))
        per_step = autocorrelation ** min(sampling_interval / math.exp(log_age), 1.0)
        serial = (1 + per_step) / (1 - per_step)
        return Dependence(
            autocorrelation,
            math.exp(log_age),
            math.exp(log_age + max(tolerance, _MIN_AGE_TOLERANCE)),
            sampling_interval,
            max(min(serial, time_count / _MIN_INDEPENDENT_TIMES), 1.0),
            max(time_square / cell_square, 1.0),
            1 + _TAIL_FACTOR * loss_square / loss / loss,  # kurtosis / cell count
            math.sqrt(loss / weight_sum),
            max(min(serial, cell_count / _MIN_INDEPENDENT_TIMES, _MAX_CURVE_INFLATION), 1.0),
        )


def _sum_known(values: Floats) -> float:
    """Return `np.nansum(values)`, without its copy if there is no NaN."""
    total = float(np.add.reduce(values))
    return float(np.nansum(values)) if math.isnan(total) else total


@stored
@dataclass
class CellVariation:
    """How much of the variation of predictions and of residuals lies within cells."""

    weight_sum: float = 0.0
    prediction_sum: float = 0.0  # weighted, of the cell means, as is the next
    prediction_squares: float = 0.0
    prediction_scatter: float = 0.0  # within cells
    cell_loss: float = 0.0
    row_loss: float = 0.0

    def add_cells(
        self, cells: Cells, predictions: tuple[Floats, Floats], residuals: tuple[Floats, Floats]
    ) -> None:
        """Add cells. Each pair holds the values of the rows, and then the means of the cells."""
        row_cell = cells.row_cell
        row_weight = cells.row_fraction * cells.weight[row_cell]
        self.weight_sum += float(cells.weight.sum())
        self.prediction_sum += _sum_known(cells.weight * predictions[1])
        self.prediction_squares += _sum_known(cells.weight * predictions[1] ** 2)
        deviations = predictions[0] - predictions[1][row_cell]
        self.prediction_scatter += _sum_known(row_weight * deviations**2)
        self.row_loss += _sum_known(row_weight * residuals[0] ** 2)
        self.cell_loss += _sum_known(cells.weight * residuals[1] ** 2)

    def has_distinct_rows(self) -> bool:
        """Return whether a notable fraction of the predictions' variance lies within cells."""
        between = (
            self.prediction_squares - self.prediction_sum * self.prediction_sum / self.weight_sum
        )
        return self.prediction_scatter > _MAX_WITHIN_RATIO * max(
            between, _EPSILON * self.prediction_squares
        )

    def compute_between_fraction(self) -> float:
        """Return the fraction of the rows' squared error that is that of the cell means."""
        return max(self.cell_loss / self.row_loss, _EPSILON) if self.row_loss > 0 else 1.0
