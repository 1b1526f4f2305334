"""The Poisson, gamma and Tweedie families: the log link, with the variance mean ** power."""

from dataclasses import dataclass

import numpy as np

from upweight.base.arrays import Bools, Floats
from upweight.base.stored import stored
from upweight.families.base import Family, Values

DEFAULT_TWEEDIE_POWER = 1.5
_MAX_LOG_MEAN = 100.0  # in absolute value; the fourth power of a mean is still finite
_MIN_MEAN = float(np.exp(-_MAX_LOG_MEAN))
_MIN_RELATIVE_MEAN = 1e-6  # mean / y in the deviance, so that a prediction of zero has a finite one
_INITIAL_MEAN_FOR_ZERO = 0.1
_MIN_CORRECTION_RATIO = 0.05
# Bounds on a row's linearization, in units of the linear predictor. See `linearize_row`.
_MAX_EXCESS, _MAX_LOG_WEIGHT, _MAX_SHORTFALL, _STEP_MARGIN = 4.0, 5.0, 12.0, 3.0


@dataclass(frozen=True)
class LogLinkFamily(Family):
    """mean = exp(linear_predictor), with a variance proportional to mean ** power.

    Its subclasses share one set of compiled kernels, so they must not override a kernel member.
    """

    power: float

    min_mean = 0.0

    @property
    def kernel_class(self) -> type:
        """The class whose compiled kernels this one shares."""
        return LogLinkFamily

    def apply_inverse_link(self, linear_predictor: Values) -> Values:
        return np.exp(np.minimum(np.maximum(linear_predictor, -_MAX_LOG_MEAN), _MAX_LOG_MEAN))

    def apply_link(self, mean: Values) -> Values:
        return np.log(np.maximum(mean, _MIN_MEAN))

    def compute_initial_predictor(self, y: Values) -> Values:
        return np.log(y + _INITIAL_MEAN_FOR_ZERO * (y == 0))

    def compute_gradient_hessian(self, y: Values, mean: Values) -> tuple[Values, Values]:
        if self.power == 1:
            return mean - y, mean
        scale = mean * self.compute_loss_weight(mean)
        return (mean - y) * scale, mean * scale

    def compute_deviance(self, y: Values, mean: Values) -> Values:
        mean = np.maximum(np.maximum(mean, _MIN_RELATIVE_MEAN * y), _MIN_MEAN)
        if self.power == 1:
            return 2 * (y * np.log(np.maximum(y, _MIN_MEAN) / mean) - y + mean)
        if self.power == 2:
            return 2 * (y / mean - np.log(y / mean) - 1)
        a, b = 1 - self.power, 2 - self.power
        return 2 * (y**b / (a * b) + mean**a * (mean / b - y / a))

    def compute_loss_weight(self, mean: Values) -> Values:
        mean = np.maximum(mean, _MIN_MEAN)
        if self.power == 1:
            return 1.0 / mean
        if self.power == 2:
            return 1.0 / (mean * mean)
        return np.exp(-self.power * np.log(mean))

    def compute_loss(self, y: Floats, linear_predictor: Floats) -> Floats:
        """Compute half the deviance, with no floor on the mean."""
        eta = np.clip(linear_predictor, -_MAX_LOG_MEAN, _MAX_LOG_MEAN)
        log_ratio = eta - self.apply_link(y)
        if self.power == 1:
            return np.asarray(np.exp(eta) - y - y * log_ratio)
        if self.power == 2:
            return np.asarray(np.expm1(-log_ratio) + log_ratio)
        a, b = 1 - self.power, 2 - self.power
        return np.asarray(y**b / (a * b) + np.exp(a * eta) * (np.exp(eta) / b - y / a))

    def compute_min_correction(self, mean: float) -> float:
        """Keep a corrected mean positive, since zero has an infinite deviance."""
        return _MIN_CORRECTION_RATIO * mean

    def compute_observed_hessian(self, gradient: Floats, hessian: Floats) -> Floats:
        return hessian - (self.power - 1) * gradient

    def limit_hessian(self, gradient: Values, hessian: Values, linear_predictor: Values) -> Values:
        """Return hessian * (1 + y / mean) / 2, which has the Hessian's expectation.

        The step is then 2 * (y - mean) / (y + mean), a bounded approximation of log(y / mean).
        """
        return hessian - 0.5 * gradient

    def linearize_row(
        self, y: float, linear_predictor: Values, mean_predictor: Values
    ) -> tuple[Values, Values]:
        """Move a linear predictor that is far from log(y) towards it first.

        The working weight is exponential in their distance, so one extrapolated row would otherwise
        dominate the fit permanently. After a run of zeros, the step is long enough to end within
        `_STEP_MARGIN` of log(y).
        """
        log_y = self.apply_link(y)
        max_shortfall = _MAX_LOG_WEIGHT / max(self.power - 1, _MAX_LOG_WEIGHT / _MAX_SHORTFALL)
        point = np.minimum(linear_predictor, np.maximum(mean_predictor, log_y) + _MAX_EXCESS)
        point = np.maximum(point, max(log_y - max_shortfall, -_MAX_LOG_MEAN))
        gradient, hessian = self.compute_gradient_hessian(y, self.apply_inverse_link(point))
        min_step = np.maximum(log_y - _STEP_MARGIN - point, 1e-9)
        weight = self.limit_hessian(gradient, hessian, point)
        weight = np.minimum(weight, (np.abs(gradient) + 1e-9 * weight) / min_step)
        return weight, point - gradient / weight

    def find_invalid_targets(self, y: Floats) -> Bools:
        return y <= 0 if self.power >= 2 else y < 0

    def compute_exposure_weights(self, exposure: Floats) -> Floats:
        """Return exposure ** (2 - power).

        A fit of y / exposure with these weights equals a fit of y with the offset log(exposure).
        """
        return np.asarray(exposure ** (2 - self.power))


@stored
@dataclass(frozen=True)
class Poisson(LogLinkFamily):
    """Counts. They need not be integers, and may be overdispersed."""

    power: float = 1.0

    name = "poisson"
    target_domain = "zero or more"
    invalid_target_description = "negative"


@stored
@dataclass(frozen=True)
class Gamma(LogLinkFamily):
    """Positive amounts whose standard deviation is proportional to their mean."""

    power: float = 2.0

    name = "gamma"
    target_domain = 'values above zero; "tweedie" also allows zeros'
    invalid_target_description = "zero or negative"


@stored
@dataclass(frozen=True)
class Tweedie(LogLinkFamily):
    """Sums of a Poisson number of gamma amounts, with a `power` between 1 and 2."""

    power: float = DEFAULT_TWEEDIE_POWER

    name = "tweedie"
    target_domain = "zero or more"
    invalid_target_description = "negative"
