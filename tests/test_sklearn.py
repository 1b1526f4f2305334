"""The scikit-learn estimators."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import upweight as uw
from upweight.sklearn import RecencyClassifier, RecencyRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 2))
Y = X[:, 0] * np.where(np.arange(600) < 400, 2, -2) + 0.3 * RNG.normal(size=600)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", [RecencyRegressor(), RecencyClassifier()], ids=repr)
def test_estimators_pass_sklearn_checks(model):
    check_estimator(model)


def test_fit_is_independent_of_later_array_edits():
    arrays = X.copy(order="F"), Y.copy(), np.ones(600)
    fit = RecencyRegressor(decay=50).fit(*arrays).fit_
    for array in arrays:
        array[300:] = 7
    expected = RecencyRegressor(decay=50).fit(X, Y, np.ones(600)).fit_
    assert fit.coefficients().equals(expected.coefficients())


def test_half_life_counts_rows_without_time():
    importance = 1.0 + np.arange(600) % 2
    weights = importance * 0.5 ** (np.arange(600)[::-1] / 50)
    actual = RecencyRegressor(decay=50).fit(X, Y, importance).predict(X[:5])
    assert_allclose(actual, LinearRegression().fit(X, Y, weights).predict(X[:5]))


def test_estimators_follow_structural_break():
    undecayed_score = LinearRegression().fit(X[:550], Y[:550]).score(X[550:], Y[550:])
    assert RecencyRegressor().fit(X[:550], Y[:550]).score(X[550:], Y[550:]) > 0.5 > undecayed_score
    labels = np.where(Y > 0, "up", "down")
    assert RecencyClassifier().fit(X[:550], labels[:550]).score(X[550:], labels[550:]) > 0.8


def test_regressor_matches_workflow_on_mixed_frame():
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=600), "y": X[:, 0]})
    frame["shop"] = ["a", "b", "c"] * 200
    train = frame[:550].sample(frac=1, random_state=0)
    model = RecencyRegressor(Ridge(), time="day").fit(train, Y[train.index])
    fit = uw.Workflow("day", "sales", model=Ridge()).fit(frame.assign(sales=Y)[:550])
    assert_allclose(model.predict(frame[550:]), fit.predict(frame[550:])["prediction"])


def test_time_accepts_column_index():
    timed = np.column_stack([X, np.arange(600)])[::-1]
    actual = RecencyRegressor(time=-1, decay=50).fit(timed, Y[::-1]).predict(timed[:1])
    assert_allclose(actual, RecencyRegressor(decay=50).fit(X, Y).predict(X[-1:]))
    with pytest.raises(uw.UpweightError, match="not one of the 3 columns"):
        RecencyRegressor(time=3).fit(timed, Y)


def test_grid_search_tunes_decay_and_inner_estimator():
    pipeline = make_pipeline(StandardScaler(), RecencyClassifier(LogisticRegression()))
    grid = {"recencyclassifier__decay": [None, 20], "recencyclassifier__estimator__alpha": [1e9, 1]}
    search = GridSearchCV(pipeline, grid, cv=TimeSeriesSplit(2, test_size=50)).fit(X, Y > 0)
    assert list(search.best_params_.values()) == [20, 1]
