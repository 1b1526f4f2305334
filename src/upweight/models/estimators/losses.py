"""Infer the loss that a regressor minimizes, from its class and parameters.

The loss is read from its class and its `objective`, `loss` or `criterion`, in
scikit-learn, LightGBM, XGBoost and CatBoost, and through pipelines, searches and ensembles.

It determines the [recalibration][upweight.models.retraining], and the score of the expert weights
and the verdict.

| Loss | Recalibration | Score |
| --- | --- | --- |
| Squared error | Of the mean | RMSE |
| Poisson, gamma, Tweedie | Of the mean, which stays positive | Deviance |
| Quantile, absolute error | Of that quantile, with no group levels | `pinball_loss` |
| Unknown | None | RMSE |

Unknown losses include Huber, epsilon-insensitive, a custom objective, a mean on a transformed
scale, and any other library's class.

Workflows with different losses are compared by RMSE.
"""

from typing import Any

from upweight.families.base import Family
from upweight.families.estimator_losses import PinballLoss, UnknownLoss
from upweight.families.gaussian import Gaussian
from upweight.families.registry import create_family

_KNOWN_PACKAGES = ("sklearn", "lightgbm", "xgboost", "catboost")
_LOSS_PARAMETERS = ("objective", "loss_function", "loss", "criterion", "strategy")
_LEVEL_PARAMETERS = ("quantile", "quantile_alpha", "alpha")
_DEFAULT_LEVELS = frozendict(lightgbm=0.9, catboost=0.5)
# Each library's names for a loss, in lower case and without XGBoost's "reg:" or "count:".
_LOSS_NAMES = frozendict(
    gaussian="squared_error friedman_mse mean regression regression_l2 l2 mean_squared_error mse "
    "l2_root root_mean_squared_error rmse squarederror linear",
    median="absolute_error median regression_l1 l1 mean_absolute_error mae absoluteerror",
    quantile="quantile quantileerror",
    poisson="poisson",
    gamma="gamma",
    tweedie="tweedie",
)
_LOSS_BY_NAME = frozendict(
    (name, loss) for loss, names in _LOSS_NAMES.items() for name in names.split()
)
# The scikit-learn regressors without a loss parameter that do not minimize squared error.
_LOSS_BY_CLASS = frozendict(
    QuantileRegressor="quantile",
    PoissonRegressor="poisson",
    GammaRegressor="gamma",
    TweedieRegressor="tweedie",
    **dict.fromkeys(
        ("HuberRegressor", "RANSACRegressor", "TheilSenRegressor", "AdaBoostRegressor"), "unknown"
    ),
    **dict.fromkeys(("SVR", "NuSVR"), "unknown"),
)


def infer_loss(model: Any, family: Family) -> Family:
    """Return the loss by which `model` is recalibrated, aggregated and judged.

    Parameters
    ----------
    model
        A model name or an estimator.
    family
        The target's family. Any but the Gaussian takes precedence over the estimator's loss.

    Returns
    -------
    Family
        `UnknownLoss` for a custom objective, a robust loss or a class of another library.
    """
    if isinstance(model, str) or not isinstance(family, Gaussian):
        return family
    return _infer_regressor_loss(model)


def _infer_regressor_loss(estimator: Any) -> Family:
    package, name = type(estimator).__module__.partition(".")[0], type(estimator).__name__
    if package not in _KNOWN_PACKAGES:
        return UnknownLoss()
    parameters = estimator.get_params(deep=False)
    if name not in _LOSS_BY_CLASS and (members := _get_members(name, parameters)):
        losses = set(map(_infer_regressor_loss, members))
        loss = losses.pop() if len(losses) == 1 else UnknownLoss()
        return loss if _preserves_loss(name, parameters, loss) else UnknownLoss()
    if name == "TransformedTargetRegressor" and not _preserves_loss(name, parameters, Gaussian()):
        return UnknownLoss()
    specification = next(filter(None, map(parameters.get, _LOSS_PARAMETERS)), "mean")
    if not isinstance(specification, str):
        return UnknownLoss()
    specification = specification.lower().removeprefix("reg:").removeprefix("count:")
    loss_name, _, options = specification.partition(":")  # CatBoost: "Quantile:alpha=0.9"
    parameters |= dict(option.partition("=")[::2] for option in options.split(";"))
    return _create_loss(
        _LOSS_BY_CLASS.get(name) or _LOSS_BY_NAME.get(loss_name), parameters, package
    )


def _create_loss(name: str | None, parameters: dict[str, Any], package: str) -> Family:
    if name == "median":
        return PinballLoss(0.5)
    if name == "quantile":
        level = next(filter(None, map(parameters.get, _LEVEL_PARAMETERS)), None)
        return PinballLoss(float(level or _DEFAULT_LEVELS.get(package, 0.5)))
    if name == "tweedie":
        keys = "power", "tweedie_variance_power", "variance_power"
        power = float(next((parameters[key] for key in keys if key in parameters), 1.5))
        if 1 < power < 2:
            return create_family(name, power=power)
        name = {1.0: "poisson", 2.0: "gamma"}.get(power, "gaussian")
    if name is not None and name in _LOSS_NAMES:
        return create_family(name)
    return UnknownLoss()


def _get_members(name: str, parameters: dict[str, Any]) -> list[Any]:
    """Return the estimators that make a meta-estimator's predictions."""
    if name == "Pipeline":
        return [parameters["steps"][-1][1]]
    if name == "VotingRegressor":
        return [member for _, member in parameters["estimators"] if member != "drop"]
    keys = "final_estimator", "regressor", "estimator"
    return [parameters[key] for key in keys if parameters.get(key) is not None]


def _preserves_loss(name: str, parameters: dict[str, Any], loss: Family) -> bool:
    """Return False for a mean on a nonlinear scale. Quantiles survive an increasing transform."""
    if name != "TransformedTargetRegressor" or loss.predicts_quantile:
        return True
    transformer = type(parameters["transformer"]).__name__
    return parameters["func"] is None and (
        transformer == "NoneType" or transformer.endswith("Scaler")
    )
