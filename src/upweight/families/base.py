"""The interface of a GLM family."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from upweight.base.arrays import Bools, Floats

type Values = Any  # a NumPy array; inside a kernel, a float or a SIMD vector

_MAX_ONLINE_STEP = 2.0  # in units of the linear predictor


@dataclass(frozen=True)
class Family(ABC):
    """A response distribution with its link function.

    A subclass is a `@stored` frozen dataclass whose fields are float parameters. Its methods are
    elementwise NumPy expressions, and a constant result may be a scalar.

    Kernels take a family as an argument and are compiled once per subclass. There, they can read
    the fields and constants and call the link, derivative, deviance, weight and correction methods.
    Those may use only `self`, arithmetic without `**`, `np.abs`, `np.exp`, `np.log`, `np.maximum`
    and `np.minimum`, so that they also run on SIMD vectors. `compute_deviance` is never given one.

    Attributes
    ----------
    name : str
        The key in `upweight.families.registry.FAMILIES`.
    target_domain : str
        The valid targets, for error messages.
    invalid_target_description : str
        What an invalid target is, for error messages.
    is_quadratic : bool
        Whether the link is the identity and the loss is squared error. Second moments are then
        sufficient statistics, and fitting needs no iteration.
    min_mean, max_mean : float
        The range of a prediction.
    is_bounded : bool
        Whether that range is finite, so that no residual can be arbitrarily large.
    is_classification : bool
        Whether a prediction is the probability of a class.
    predicts_mean, predicts_quantile : bool
        What a prediction estimates. Only a mean may be recentred on residuals, or trained on
        clipped labels.
    metric_names : tuple of str
        The scores of a result, in display order.
    verdict_metric, profile_metric : str
        The scores by which the verdict compares models, and by which half-lives are ranked.
    """

    name: ClassVar[str]
    target_domain: ClassVar[str]
    invalid_target_description: ClassVar[str] = "outside the family's domain"
    is_quadratic: ClassVar[bool] = False
    min_mean: ClassVar[float] = -math.inf
    max_mean: ClassVar[float] = math.inf
    is_bounded: ClassVar[bool] = False
    is_classification: ClassVar[bool] = False
    predicts_mean: ClassVar[bool] = True
    predicts_quantile: ClassVar[bool] = False
    metric_names: ClassVar[tuple[str, ...]] = (
        "deviance",
        "rmse",
        "nrmse",
        "mae",
        "r_squared",
        "mase",
    )
    verdict_metric: ClassVar[str] = "deviance"
    profile_metric: ClassVar[str] = "deviance"

    @abstractmethod
    def apply_inverse_link(self, linear_predictor: Values) -> Values:
        """Convert linear predictors to means.

        Parameters
        ----------
        linear_predictor
            The intercept plus the features times their slopes.

        Returns
        -------
        The expected target. NaN stays NaN, and extreme values must not overflow.
        """

    @abstractmethod
    def apply_link(self, mean: Values) -> Values:
        """Convert means to linear predictors.

        Parameters
        ----------
        mean
            Values from `min_mean` to `max_mean`.

        Returns
        -------
        The inverse of `apply_inverse_link`, which is finite at both ends of that range.
        """

    @abstractmethod
    def compute_initial_predictor(self, y: Values) -> Values:
        """Choose where Newton's method starts.

        Parameters
        ----------
        y
            Targets, or their mean.

        Returns
        -------
        A finite linear predictor from which Newton steps towards `y` converge quickly.
        """

    @abstractmethod
    def compute_gradient_hessian(self, y: Values, mean: Values) -> tuple[Values, Values]:
        """Differentiate half the unit deviance with respect to the linear predictor.

        Parameters
        ----------
        y
            Targets.
        mean
            Predictions, from `apply_inverse_link`.

        Returns
        -------
        gradient
            (mean - y) * m / V, where m = d mean / d linear_predictor and V is the variance
            function.
        hessian
            The expected second derivative, m ** 2 / V.
        """

    @abstractmethod
    def compute_deviance(self, y: Values, mean: Values) -> Values:
        """Compute the unit deviance, which scores predictions.

        Parameters
        ----------
        y
            Targets.
        mean
            Predictions.

        Returns
        -------
        2 * (log_likelihood(y, y) - log_likelihood(y, mean)) at unit dispersion.
        """

    @abstractmethod
    def compute_loss_weight(self, mean: Values) -> Values:
        """Weight a row's squared error in the aggregator's loss.

        Parameters
        ----------
        mean
            The baseline expert's prediction.

        Returns
        -------
        A finite, positive weight w, for the loss w * (prediction - y) ** 2. With w = 1 / V(mean),
        this is the quadratic approximation of the deviance at the baseline.
        """

    @abstractmethod
    def find_invalid_targets(self, y: Floats) -> Bools:
        """Find the targets outside `target_domain`.

        Parameters
        ----------
        y
            Targets, with NaN for missing ones.

        Returns
        -------
        True for each invalid target, and False for NaN.
        """

    def compute_error_gradient(self, error: Values) -> Values:
        """Return the derivative of the aggregator's unweighted loss at prediction - y = `error`."""
        return 2 * error

    def compute_error_gain(self, error: Values, deviation: Values) -> Values:
        """Return the decrease of that loss when the prediction increases by `deviation`."""
        return -deviation * (2 * error + deviation)

    def compute_loss(self, y: Floats, linear_predictor: Floats) -> Floats:
        """Compute the objective of the exact solver. Override it if the mean can saturate.

        Parameters
        ----------
        y
            Targets.
        linear_predictor
            Predictions before the inverse link.

        Returns
        -------
        Half the unit deviance.
        """
        return np.asarray(self.compute_deviance(y, self.apply_inverse_link(linear_predictor)) / 2)

    def compute_observed_hessian(self, gradient: Floats, hessian: Floats) -> Floats:
        """Compute the actual second derivative, for the exact solver and its standard errors.

        Parameters
        ----------
        gradient, hessian
            The results of `compute_gradient_hessian`.

        Returns
        -------
        A positive value per row. It equals `hessian` under a canonical link.
        """
        return hessian

    def limit_hessian(self, gradient: Values, hessian: Values, linear_predictor: Values) -> Values:
        """Raise a row's Hessian so that its online Newton step, -gradient / hessian, is bounded.

        The gradient is unchanged, and so is the point at which the steps converge.

        Parameters
        ----------
        gradient, hessian
            The results of `compute_gradient_hessian`.
        linear_predictor
            The point at which they were evaluated.

        Returns
        -------
        The row's working weight, which is positive.
        """
        return np.maximum(hessian, np.abs(gradient) / _MAX_ONLINE_STEP + 1e-300)

    def linearize_row(
        self, y: float, linear_predictor: Values, mean_predictor: Values
    ) -> tuple[Values, Values]:
        """Convert a row to the weighted least-squares row of one online Newton step.

        Parameters
        ----------
        y
            The row's target.
        linear_predictor
            The row's linear predictor under the current fit.
        mean_predictor
            The weighted mean working response of the rows at earlier times.

        Returns
        -------
        working_weight
            The result of `limit_hessian`.
        working_response
            linear_predictor - gradient / working_weight.
        """
        mean = self.apply_inverse_link(linear_predictor)
        gradient, hessian = self.compute_gradient_hessian(y, mean)
        weight = self.limit_hessian(gradient, hessian, linear_predictor)
        return weight, linear_predictor - gradient / weight

    def compute_min_correction(self, mean: float) -> float:
        """Bound an additive correction of a prediction.

        Parameters
        ----------
        mean
            The uncorrected prediction.

        Returns
        -------
        The smallest corrected prediction.
        """
        return self.min_mean
