"""Losses of estimators that do not predict the mean. They steer ensembles and scores only."""

from dataclasses import dataclass

import numpy as np

from upweight.base.stored import stored
from upweight.families.base import Values
from upweight.families.gaussian import Gaussian


@stored
@dataclass(frozen=True)
class PinballLoss(Gaussian):
    """The loss that the quantile at `level` minimizes. Its methods take scalars in kernels."""

    level: float

    predicts_mean = False
    predicts_quantile = True
    metric_names = ("pinball_loss", *Gaussian.metric_names)
    verdict_metric = "pinball_loss"

    def compute_deviance(self, y: Values, mean: Values) -> Values:
        return np.maximum(self.level * (y - mean), (self.level - 1) * (y - mean))

    def compute_error_gradient(self, error: Values) -> Values:
        return (error >= 0) - self.level

    def compute_error_gain(self, error: Values, deviation: Values) -> Values:
        return np.maximum(error, 0.0) - np.maximum(error + deviation, 0.0) + self.level * deviation


@stored
@dataclass(frozen=True)
class UnknownLoss(Gaussian):
    """Half-lives are compared by squared error, but no prediction is recentred."""

    predicts_mean = False
