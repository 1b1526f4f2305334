"""The exact logistic solver under collinearity, large offsets and separation."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

from upweight.families.binomial import Binomial
from upweight.models import multinomial_solver
from upweight.models.glm_solver import fit_glm

REFERENCE = Path(__file__).parents[1] / "reference"
EXPECTED = json.loads((REFERENCE / "weights_small_expected.json").read_text())["regression"]
ROWS = pl.read_csv(REFERENCE / "weights_small.csv")
X, BINARY = ROWS["x1", "x2", "x3"].to_numpy(), ROWS["y_binary"].to_numpy()
DECAYED = ROWS["w_importance"].to_numpy()


def test_fit_glm_drops_collinear_columns_and_is_accurate_near_1e9():
    x = np.column_stack([X + 1e9, X[:, 0] + 1e9, np.full(80, 0.1)])
    fit = fit_glm(Binomial(), x, BINARY, DECAYED)
    assert_allclose(
        fit.slopes, [*EXPECTED["importance"]["binomial"]["coef"][1:], np.nan, np.nan], atol=1e-6
    )
    assert not fit.is_separated


@pytest.mark.parametrize("y", [X[:, 0] > 2, np.zeros(80)], ids=["split", "one class"])
def test_fit_glm_is_finite_under_separation(y):
    fit = fit_glm(Binomial(), X, y.astype(float), DECAYED)
    probabilities = fit.predict_mean(X)
    assert fit.is_separated
    assert np.mean((probabilities > 0.5) == y) > 0.95
    assert probabilities.min() > 0 and probabilities.max() < 1


@pytest.mark.parametrize("rare_rows", [0, 5])
def test_fit_glm_reaches_optimum_from_subsample_start(rare_rows):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(30_000, 3)), 0.5 ** np.linspace(8, 0, 30_000)
    x[:, 2] = np.arange(30_000) >= 30_000 - rare_rows if rare_rows else x[:, 2]
    y = (x @ [1, -2, 0.5] > rng.logistic(size=30_000)).astype(float)
    y[-2:] = 0, 1
    fit = fit_glm(Binomial(), x, y, weights)
    gradient = (weights * (y - fit.predict_mean(x))) @ np.column_stack([np.ones(30_000), x])

    assert_allclose(gradient, 0, atol=1e-7)
    assert not fit.is_separated
    assert fit_glm(Binomial(), x, (x[:, 0] > 0).astype(float), weights).is_separated


def test_fit_glm_detects_quasi_separation():
    x = np.column_stack([X, (BINARY == 1) & (X[:, 0] > 3)])
    assert fit_glm(Binomial(), x, BINARY, DECAYED).is_separated


@pytest.mark.parametrize("slope", [10, 100])
def test_fit_glm_detects_separation_by_rare_category(slope):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = np.column_stack([rng.standard_cauchy((8000, 2)), rng.random(8000) < 0.004])
        y = (slope * x[:, 0] + x[:, 1] > rng.logistic(size=8000)) | (x[:, 2] == 1)
        fit = fit_glm(Binomial(), x, y.astype(float), np.ones(8000))
        assert fit.is_separated
        assert 0 < fit.coefficients[-1] < 1e4


@pytest.mark.parametrize("is_separated", [False, True])
def test_multinomial_warm_start_matches_cold_start(is_separated, monkeypatch):
    rng = np.random.default_rng(0)
    x, is_rare = rng.normal(size=6_000), np.arange(6_000) % 390 == 5  # absent from the subsample
    y = np.digitize(x + rng.logistic(size=len(x)), [-1, 1]).astype(np.float64)
    y[is_rare] = np.arange(is_rare.sum()) % (2 if is_separated else 3)
    arguments = np.column_stack([x, is_rare]), y, 3, np.ones(len(y)), np.ones(len(y))

    warm = multinomial_solver.fit_multinomial(*arguments)
    monkeypatch.setattr(multinomial_solver, "select_sample", lambda *_: None)
    cold = multinomial_solver.fit_multinomial(*arguments)

    assert warm.is_separated == cold.is_separated == is_separated
    np.testing.assert_allclose(warm.coefficients, cold.coefficients, atol=1e-8)
