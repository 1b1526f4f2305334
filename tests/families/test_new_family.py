"""A family that is defined here, and registered with one line, works throughout the library."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from invariants import check_invariants
from numpy.testing import assert_allclose
from tables import get_estimates, ignore_data_warnings, make_scenario

import upweight as uw
from upweight.base.stored import stored
from upweight.families.base import Family
from upweight.families.registry import FAMILIES


@stored
@dataclass(frozen=True)
class LogLinearCounts(Family):
    """The Poisson family with the log link."""

    name = "counts"
    target_domain = "zero or more"
    min_mean = 0.0

    def apply_inverse_link(self, linear_predictor):
        return np.exp(np.minimum(linear_predictor, 100.0))

    def apply_link(self, mean):
        return np.log(np.maximum(mean, 1e-12))

    def compute_initial_predictor(self, y):
        return np.log(y + 0.1)

    def compute_gradient_hessian(self, y, mean):
        return mean - y, mean

    def compute_deviance(self, y, mean):
        return 2 * (y * np.log(np.maximum(y, 1e-12) / np.maximum(mean, 1e-12)) - y + mean)

    def compute_loss_weight(self, mean):
        return 1 / np.maximum(mean, 1e-3)

    def find_invalid_targets(self, y):
        return y < 0


@pytest.fixture(autouse=True)
def register_family(monkeypatch):
    monkeypatch.setitem(FAMILIES, LogLinearCounts.name, LogLinearCounts)


def make_counts(row_count=1500, intercept=1.0, break_time=np.inf, seed=0):
    """Return counts with a log mean of intercept + 0.5 x, whose slope changes sign at one time."""
    rng, t = np.random.default_rng(seed), np.arange(row_count)
    x = rng.normal(size=row_count)
    y = rng.poisson(np.exp(intercept + np.where(t < break_time, 0.5, -0.5) * x))
    return pl.DataFrame({"t": t, "x": x, "y": y})


def fit_statsmodels(data, decay):
    weights = np.ones(len(data)) if decay is None else uw.weights(data["t"], decay)
    x, y = sm.add_constant(data["x"].to_numpy())[weights > 0], data["y"].to_numpy()[weights > 0]
    model = sm.GLM(y, x, sm.families.Poisson(), var_weights=weights[weights > 0])
    return model.fit(tol=1e-13, cov_type="HC0")


def make_workflow(decay):
    return uw.Workflow("t", "y", family="counts", decay=decay)


@pytest.mark.parametrize("decay", [None, 200, uw.Window(400), uw.PowerDecay(1, 100)], ids=str)
@pytest.mark.parametrize("intercept", [-1, 9])
def test_new_family_fit_matches_statsmodels(decay, intercept):
    data = make_counts(intercept=intercept)
    expected, fit = fit_statsmodels(data, decay), make_workflow(decay).fit(data)
    expected_means = np.exp(expected.params[0] + expected.params[1] * data["x"].to_numpy())

    assert_allclose(get_estimates(fit), expected.params, rtol=1e-8)
    assert_allclose(get_estimates(fit, "std_error", errors="HC0"), expected.bse, rtol=1e-6)
    assert_allclose(fit.predict(data)["prediction"], expected_means, rtol=1e-8)


@pytest.mark.parametrize("decay", [None, 200, uw.Window(400)], ids=str)
@pytest.mark.parametrize("intercept", [-1, 3, 9])
def test_new_family_online_fit_approximates_statsmodels(decay, intercept):
    """The test for dependent rows can only widen errors, so the smallest ratio is compared."""
    differences, error_ratios = [], []
    for seed in range(9):
        data = make_counts(intercept=intercept, seed=seed)
        expected = fit_statsmodels(data, decay)
        fit = make_workflow(decay).fit(data[:500]).update(data[500:])
        differences.append(np.abs(get_estimates(fit) - expected.params))
        error_ratios.append(get_estimates(fit, "std_error") / expected.bse)

    assert np.mean(differences, axis=0).max() < 0.03
    assert_allclose(np.min(error_ratios, axis=0), 1, atol=0.15)


def test_new_family_learns_its_decay_and_is_scored_by_deviance():
    data = make_counts(break_time=700)
    result = uw.backtest(make_workflow("auto"), data, start=900)
    actual, undecayed = result.scores()["deviance"][:2]
    y, mean = result.predictions["actual", "prediction"].to_numpy().T
    oracle_mean = np.exp(1 - 0.5 * data["x"][900:].to_numpy())

    assert actual == pytest.approx(sm.families.Poisson().deviance(y, mean) / len(y))
    assert actual < 1.1 * sm.families.Poisson().deviance(y, oracle_mean) / len(y)
    assert actual < 0.7 * undecayed


def test_new_family_rejects_targets_outside_its_domain():
    data = make_counts(50).with_columns(pl.col("y") - 1)

    with pytest.raises(uw.DataError, match="zero or more"):
        make_workflow("auto").fit(data)


@pytest.mark.parametrize("decay", ["auto", 25])
def test_new_family_satisfies_the_invariants(decay):
    """The scenario has no groups, whose kernels would each be compiled again for this family."""
    traits = {"delay", "irregular", "missing", "intervals"}
    with ignore_data_warnings():
        check_invariants(make_scenario(1, decay, traits=traits, family="counts"))
