"""The Gaussian family with the identity link: least squares."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from upweight.base.arrays import Bools, Floats
from upweight.base.stored import stored
from upweight.families.base import Family, Values


@stored
@dataclass(frozen=True)
class Gaussian(Family):
    """mean = linear_predictor, with a constant variance."""

    name = "gaussian"
    target_domain = "a finite number"
    is_quadratic = True
    metric_names: ClassVar[tuple[str, ...]] = ("rmse", "nrmse", "mae", "r_squared", "mase")
    verdict_metric = "rmse"
    profile_metric = "rmse"

    def apply_inverse_link(self, linear_predictor: Values) -> Values:
        return linear_predictor

    def apply_link(self, mean: Values) -> Values:
        return mean

    def compute_initial_predictor(self, y: Values) -> Values:
        return y

    def compute_gradient_hessian(self, y: Values, mean: Values) -> tuple[Values, Values]:
        return mean - y, 1.0

    def compute_deviance(self, y: Values, mean: Values) -> Values:
        return (y - mean) * (y - mean)

    def compute_loss_weight(self, mean: Values) -> Values:
        return 1.0

    def find_invalid_targets(self, y: Floats) -> Bools:
        return np.isinf(y)
