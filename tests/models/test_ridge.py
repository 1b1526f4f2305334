"""Ridge experts on designs with few rows per column."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, RidgeCV
from tables import get_estimates

import upweight as uw
from upweight.experts.linear import half_life_grid

pytestmark = pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")


def make_wide_data(seed, row_count, slopes):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, len(slopes)))
    return pl.DataFrame(x).with_columns(
        t=np.arange(row_count), y=x @ slopes + rng.normal(size=row_count)
    )


def compute_rmse(prediction, rows):
    return float(((rows["y"] - prediction) ** 2).mean()) ** 0.5


@pytest.mark.parametrize("slopes", [3 * np.eye(100)[-1], np.zeros(60)], ids=["one slope", "noise"])
def test_more_features_than_rows_is_no_worse_than_the_mean(slopes):
    data = make_wide_data(0, 100, slopes)
    prediction = uw.Workflow("t", "y").fit(data[:50]).predict(data[50:])["prediction"]

    assert compute_rmse(prediction, data[50:]) < 1.02 * compute_rmse(
        data["y"][:50].mean(), data[50:]
    )


@pytest.mark.parametrize(
    ("row_count", "slope"), [(40, 0.3), (80, 0.1), (80, 2), (300, 0.1), (300, 2)]
)
def test_rmse_is_close_to_cross_validated_ridge(row_count, slope):
    ratios = []
    for seed in range(6):
        data = make_wide_data(seed, row_count + 500, np.full(30, slope))
        train, test = data[:row_count], data[row_count:]
        ridge = RidgeCV(np.logspace(-2, 4, 20)).fit(train[:, :30].to_numpy(), train["y"])
        actual = uw.Workflow("t", "y").fit(train).predict(test)["prediction"]
        ratios.append(
            compute_rmse(actual, test) / compute_rmse(ridge.predict(test[:, :30].to_numpy()), test)
        )

    assert np.mean(ratios) < 1.05


def test_coefficients_reproduce_the_predictions():
    data = make_wide_data(0, 60, np.full(20, 0.2))
    fit, new = uw.Workflow("t", "y").fit(data[:35]), data[35:].with_columns(t=35)
    estimates = get_estimates(fit)

    assert_allclose(
        fit.predict(new)["prediction"], estimates[0] + new[:, :20].to_numpy() @ estimates[1:]
    )
    assert "ridge" in fit.experts()["stage"]


def test_experts_retire_on_a_long_table():
    fit = uw.Workflow("t", "y").fit(make_wide_data(0, 300, np.ones(10)))

    assert "ridge" not in fit.experts()["stage"]


@pytest.mark.parametrize("seed", [0, 1])
def test_team_names_are_no_worse_than_penalized_logistic_regression(seed):
    rng = np.random.default_rng(seed)
    home, away = rng.integers(0, 20, (2, 200))
    strength = rng.normal(0, 0.5, 20)
    labels = np.digitize(strength[home] - strength[away] + rng.logistic(0.3, 1, 200), [-0.5, 0.5])
    data = pl.DataFrame({"t": np.arange(200) // 10, "home": home, "away": away, "y": labels})
    design, losses = np.hstack([np.eye(20)[home], np.eye(20)[away]]), []
    for start in range(100, 200, 10):
        model, rows = (
            LogisticRegression().fit(design[:start], labels[:start]),
            slice(start, start + 10),
        )
        losses.extend(-np.log(model.predict_proba(design[rows])[range(10), labels[rows]]))
    result = uw.backtest(
        uw.Workflow("t", "y"), data.with_columns(pl.exclude("t").cast(str)), start=10
    )

    assert result.scores()["log_loss"][0] < 1.02 * np.mean(losses)


def test_backtest_equals_fit_once_ridge_slopes_lag(monkeypatch):
    data, workflow = make_wide_data(0, 230, np.full(100, 0.1)), uw.Workflow("t", "y")
    exact = uw.backtest(workflow, data, 225).predictions["prediction"]

    monkeypatch.setattr(half_life_grid, "_MAX_EXACT_RIDGE_COST", 1e8)
    actual = uw.backtest(workflow, data, 225).predictions["prediction"]

    expected = [workflow.fit(data[:t]).predict(data[t])["prediction"][0] for t in range(225, 230)]
    assert_allclose(actual, expected, rtol=1e-8)
    assert 1e-6 < (actual - exact).abs().max() < 0.5
