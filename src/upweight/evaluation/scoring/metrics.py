"""The metrics that a `Family` can name. All but AUC derive from the mean of a row statistic.

`Result.scores(by=)` takes any columns of your table, and "time", "group" and "lead". All models are
scored on identical rows: those with a target and a prediction from every model. The verdict counts
the rest. Frequency weights count as repeated rows. Decay and importance weights train but never
score, since scores under different weights could not be compared.

- **`rmse`, `mae`**: Root mean squared and mean absolute error.
- **`nrmse`**: `rmse` / abs(mean actual value).
- **`r_squared`**: 1 - MSE / variance of the scored actual values. It can be negative.
- **`mase`**: Mean of abs(error) / scale, with one scale per group (below).
- **`coverage`, `width`**: The share of outcomes inside the [interval][upweight.conformal], and its
  mean width.
- **`coverage_quantile_95`, ...**: The share of outcomes at or below that quantile.
- **`pinball_loss`**: The mean of max(p(y - q), (p - 1)(y - q)) over the rows and the `quantiles`.
  It is `quantile_pinball_loss` for an estimator that has a pinball loss of its own.
- **`deviance`**: Mean unit deviance of a Poisson, gamma or Tweedie [family][upweight.families].
- **`log_loss`**: Mean of -log(probability of the actual class), with probabilities floored at
  1e-15.
- **`brier`**: Squared error of the probabilities, summed over classes, and halved if there are two.
- **`accuracy`**: The share of rows whose likeliest class was right.
- **`auc`**: Area under the ROC curve. With more than two classes, the mean of each against the
  rest.
- **`average_precision`**: The mean, over events, of the precision at each one's probability.
  Several classes are averaged as for `auc`.
- **`precision`, `recall`**: Those of predicting the [event][upweight.evaluation.decisions] where
  its probability is above 0.5.

A group's MASE scale is the mean of abs(y[t] - y[t - season]) before the group was first scored,
where `season` defaults to one timestamp. A group with no such history takes the table's mean, and
one that never changed is left out. A history can also be far calmer than the scored period, as
before a product's launch, and that one series would set the panel's score. So let m be the naive
baseline's MASE in the median group, or 1 if that is larger. A group whose naive MASE exceeds 10 m
is rescaled to make it m, for every model alike, and the verdict notes it. A single series is never
rescaled.

A score that is undefined, such as `auc` where only one class occurred, is null.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints
from upweight.families.base import Family

MIN_PROBABILITY = 1e-15

# (actual, prediction, family) -> one value per row. For classes, `actual` holds class indices and
# `prediction` has shape (rows, classes). NaN marks a row that is left out of the mean.
type RowStatistic = Callable[[Floats, Floats, Family], Floats]


class TargetMoments(NamedTuple):
    """The mean and variance of the actual values in each segment."""

    mean: Floats
    variance: Floats


@dataclass(frozen=True)
class Metric:
    """`normalize(mean(statistic) ** exponent, target moments)`."""

    label: str
    statistic: RowStatistic
    exponent: float = 1.0
    normalize: Callable[[Floats, TargetMoments], Floats] = lambda values, _: values
    is_scaled: bool = False  # the statistic is divided by its group's MASE scale
    needs_probabilities: bool = False  # undefined for a predictor of hard labels


@dataclass(frozen=True)
class Segments:
    """A partition of rows, with their frequency weights."""

    indices: Ints  # each row's segment
    count: int
    frequency: Floats | None = None

    def sum_values(self, values: Floats | Bools) -> Floats:
        weighted = values if self.frequency is None else values * self.frequency
        if self.count == 1:
            return np.array([weighted.sum()], dtype=np.float64)
        return np.asarray(np.bincount(self.indices, weighted, self.count), dtype=np.float64)

    @cached_property
    def weights(self) -> Floats:
        return self.sum_values(np.ones(len(self.indices)))

    def sum_present(self, values: Floats) -> tuple[Floats, Floats]:
        """Return each segment's weighted sum of the non-NaN values, and their total weight."""
        if not np.isnan(sums := self.sum_values(values)).any():
            return sums, self.weights
        is_present = ~np.isnan(values)
        return self.sum_values(np.where(is_present, values, 0)), self.sum_values(is_present)

    def compute_mean(self, values: Floats) -> Floats:
        return divide_or_nan(*self.sum_present(values))


def divide_or_nan(numerator: Floats, denominator: Floats) -> Floats:
    return numerator / np.where(denominator != 0, denominator, np.nan)


def _compute_squared_error(actual: Floats, prediction: Floats, _: Family) -> Floats:
    return np.square(actual - prediction)


def _compute_absolute_error(actual: Floats, prediction: Floats, _: Family) -> Floats:
    return np.abs(actual - prediction)


def _compute_deviance(actual: Floats, prediction: Floats, family: Family) -> Floats:
    return np.asarray(family.compute_deviance(actual, prediction))


def _compute_brier_loss(actual: Floats, probabilities: Floats, _: Family) -> Floats:
    class_count = probabilities.shape[1]
    errors = probabilities - (actual[:, None] == np.arange(class_count))
    return np.asarray(np.einsum("ij,ij->i", errors, errors) / (2 if class_count == 2 else 1))


def _compute_log_loss(actual: Floats, probabilities: Floats, _: Family) -> Floats:
    assigned = np.take_along_axis(probabilities, actual.astype(np.int64)[:, None], axis=1)[:, 0]
    return -np.log(np.maximum(assigned, MIN_PROBABILITY))


def _compute_correctness(actual: Floats, probabilities: Floats, _: Family) -> Floats:
    return np.where(np.isnan(probabilities[:, 0]), np.nan, probabilities.argmax(axis=1) == actual)


def _divide_by_mean(rmse: Floats, target: TargetMoments) -> Floats:
    return divide_or_nan(rmse, np.abs(target.mean))


def _compute_r_squared(mse: Floats, target: TargetMoments) -> Floats:
    is_constant = target.variance <= (1e-14 * target.mean) ** 2
    return 1 - mse / np.where(is_constant, np.nan, target.variance)


METRICS = frozendict(
    rmse=Metric("RMSE", _compute_squared_error, exponent=0.5),
    nrmse=Metric("normalized RMSE", _compute_squared_error, 0.5, _divide_by_mean),
    mae=Metric("MAE", _compute_absolute_error),
    r_squared=Metric("R-squared", _compute_squared_error, normalize=_compute_r_squared),
    mase=Metric("MASE", _compute_absolute_error, is_scaled=True),
    deviance=Metric("deviance", _compute_deviance),
    pinball_loss=Metric("pinball loss", _compute_deviance),
    log_loss=Metric("log loss", _compute_log_loss, needs_probabilities=True),
    brier=Metric("Brier score", _compute_brier_loss),
    accuracy=Metric("accuracy", _compute_correctness),
)


def has_scaled_metric(family: Family) -> bool:
    return any(METRICS[name].is_scaled for name in family.metric_names if name in METRICS)
