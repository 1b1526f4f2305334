"""An estimator's own loss: its inference, and its effect on corrections and scores."""

import numpy as np
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor, VotingRegressor
from sklearn.linear_model import HuberRegressor, QuantileRegressor, Ridge, TweedieRegressor
from sklearn.metrics import mean_pinball_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import upweight as uw
from upweight.families.estimator_losses import PinballLoss, UnknownLoss
from upweight.families.gaussian import Gaussian
from upweight.families.log_link import Poisson, Tweedie
from upweight.models.estimators.losses import infer_loss


class ConstantRegressor(RegressorMixin, BaseEstimator):
    def fit(self, x, y, sample_weight=None):
        return self

    def predict(self, x):
        return np.full(len(x), 7.0)


def apply_log(regressor):
    return TransformedTargetRegressor(regressor, func=np.log, inverse_func=np.exp)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (Ridge(), Gaussian()),
        (LGBMRegressor(), Gaussian()),
        (LGBMRegressor(objective="quantile"), PinballLoss(0.9)),
        (LGBMRegressor(objective="quantile", alpha=0.2), PinballLoss(0.2)),
        (LGBMRegressor(objective=lambda y, p: (p - y, np.ones(len(y)))), UnknownLoss()),
        (HistGradientBoostingRegressor(loss="quantile", quantile=0.8), PinballLoss(0.8)),
        (RandomForestRegressor(), Gaussian()),
        (RandomForestRegressor(criterion="absolute_error"), PinballLoss(0.5)),
        (make_pipeline(StandardScaler(), QuantileRegressor(quantile=0.1)), PinballLoss(0.1)),
        (GridSearchCV(HuberRegressor(), {}), UnknownLoss()),
        (VotingRegressor([("a", Ridge()), ("b", QuantileRegressor())]), UnknownLoss()),
        (apply_log(Ridge()), UnknownLoss()),
        (apply_log(QuantileRegressor(quantile=0.7)), PinballLoss(0.7)),
        (LGBMRegressor(objective="poisson"), Poisson()),
        (LGBMRegressor(objective="tweedie", tweedie_variance_power=1.2), Tweedie(1.2)),
        (TweedieRegressor(), Gaussian()),
        (ConstantRegressor(), UnknownLoss()),
    ],
)
def test_infer_loss_reads_class_and_parameters(estimator, expected):
    assert infer_loss(estimator, Gaussian()) == expected


def make_level_shift(rows_per_time):
    rng, times = np.random.default_rng(0), np.arange(3000) // rows_per_time
    level = 4.0 * (times > 0.6 * times[-1])
    return pl.DataFrame(
        {"t": times, "g": np.arange(3000) % 5, "y": level + rng.gamma(2, size=3000)}
    )


@pytest.mark.parametrize(("level", "rows_per_time"), [(0.9, 1), (0.2, 10)])
def test_quantile_estimator_follows_level_shift_and_keeps_its_level(level, rows_per_time):
    workflow = uw.Workflow(
        "t", "y", group="g", features=[], model=DummyRegressor(strategy="quantile", quantile=level)
    )
    result = uw.backtest(workflow, make_level_shift(rows_per_time))
    actual, prediction = result.predictions["actual"], result.predictions["prediction"]
    losses = result.scores()["pinball_loss"]

    assert (actual <= prediction).mean() == pytest.approx(level, abs=0.04)
    assert losses[0] == pytest.approx(mean_pinball_loss(actual, prediction, alpha=level))
    assert losses[0] < 0.8 * losses[1]
    assert "pinball loss" in str(result)


def test_unknown_loss_is_not_recentred():
    result = uw.backtest(uw.Workflow("t", "y", model=ConstantRegressor()), make_level_shift(10))

    assert_allclose(result.predictions["prediction"], 7)


@pytest.mark.parametrize("model", ["trees", "blend"])
@pytest.mark.parametrize("family", ["poisson", "gamma", "tweedie"])
def test_trees_recover_nonlinear_rate_times_exposure(model, family):
    rng, row_count = np.random.default_rng(0), 5000
    x, exposure = rng.uniform(-1, 1, row_count), rng.uniform(1, 5, row_count)
    mean = exposure * np.where(np.abs(x) > 0.5, 8.0, 1.0)
    y = mean * rng.gamma(5, 0.2, row_count) if family == "gamma" else rng.poisson(mean)
    table = pl.DataFrame({"t": np.arange(row_count) // 10, "x": x, "years": exposure, "y": y})
    fit = uw.Workflow("t", "y", model=model, family=family, exposure="years").fit(table[:4500])
    ratio = fit.predict(table[4500:])["prediction"].to_numpy() / mean[4500:]

    assert np.median(np.abs(np.log(ratio))) < 0.1
