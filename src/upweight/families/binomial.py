"""The binomial family with the logit link: logistic regression on 0/1 targets."""

from dataclasses import dataclass

import numpy as np

from upweight.base.arrays import Bools, Floats
from upweight.base.stored import stored
from upweight.families.base import Family, Values

MIN_PROBABILITY = 1e-15  # keeps the deviance finite
_MIN_LOGIT = -700.0  # exp overflows near 709
_MAX_LOGIT_OVERSHOOT = 6.0
_MIN_HESSIAN = 1e-3  # at a logit of zero


@stored
@dataclass(frozen=True)
class Binomial(Family):
    """mean = 1 / (1 + exp(-linear_predictor)), with the variance mean * (1 - mean)."""

    name = "binomial"
    target_domain = "0 or 1"
    invalid_target_description = "neither 0 nor 1"
    min_mean = 0.0
    max_mean = 1.0
    is_bounded = True
    is_classification = True
    metric_names = ("log_loss", "brier", "accuracy", "auc")
    verdict_metric = "brier"
    profile_metric = "log_loss"

    def apply_inverse_link(self, linear_predictor: Values) -> Values:
        return 1.0 / (1.0 + np.exp(-np.maximum(linear_predictor, _MIN_LOGIT)))

    def apply_link(self, mean: Values) -> Values:
        return np.log(np.maximum(mean, MIN_PROBABILITY) / np.maximum(1.0 - mean, MIN_PROBABILITY))

    def compute_initial_predictor(self, y: Values) -> Values:
        return 0.0

    def compute_gradient_hessian(self, y: Values, mean: Values) -> tuple[Values, Values]:
        return mean - y, mean * (1.0 - mean)

    def compute_deviance(self, y: Values, mean: Values) -> Values:
        return -2.0 * np.log(np.maximum(1.0 - np.abs(y - mean), MIN_PROBABILITY))

    def compute_loss_weight(self, mean: Values) -> Values:
        """Use the Brier score, which stays bounded when a confident expert is wrong."""
        return 1.0

    def find_invalid_targets(self, y: Floats) -> Bools:
        return np.asarray((y != 0) & (y != 1) & ~np.isnan(y))

    def compute_loss(self, y: Floats, linear_predictor: Floats) -> Floats:
        """Compute log(1 + exp(z)), where z is the logit of the class that was not observed."""
        logit = (1 - 2 * y) * linear_predictor
        return np.asarray(np.log1p(np.exp(-np.abs(logit))) + np.maximum(logit, 0))

    def limit_hessian(self, gradient: Values, hessian: Values, linear_predictor: Values) -> Values:
        """Stop a misclassified row's working response `_MAX_LOGIT_OVERSHOOT` past a zero logit.

        A larger working weight would let one outlier dominate the fit permanently.
        """
        lower_bound = np.abs(gradient) / (_MAX_LOGIT_OVERSHOOT + np.abs(linear_predictor))
        lower_bound = lower_bound + _MIN_HESSIAN / (1.0 + linear_predictor * linear_predictor)
        return np.maximum(hessian, lower_bound)
