"""Sandwich covariances against R, statsmodels and simulated coverage."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from upweight import UpweightError
from upweight.families.binomial import Binomial
from upweight.inference.sandwich import (
    ERROR_METHODS,
    compute_critical_values,
    compute_interval_columns,
    compute_sandwich,
)
from upweight.models.glm_solver import fit_glm

REFERENCE = Path(__file__).parents[1] / "reference"
EXPECTED = json.loads((REFERENCE / "weights_small_expected.json").read_text())["regression"]
ROWS = pl.read_csv(REFERENCE / "weights_small.csv")
X, Y, BINARY = ROWS["x1", "x2", "x3"].to_numpy(), ROWS["y"].to_numpy(), ROWS["y_binary"].to_numpy()
TICKS, GROUPS = ROWS["t"].to_numpy().astype(float), ROWS["group"].to_numpy()
DECAYED, COUNTS = ROWS["w_importance"].to_numpy(), ROWS["w_frequency"].to_numpy().astype(float)
WEIGHT_CASES = {
    "unweighted": (np.ones(80), None),
    "importance": (DECAYED, None),
    "importance_times_10": (10 * DECAYED, None),
    "zero_weight_rows_dropped": (ROWS["w_with_zeros"].to_numpy(), None),
    "rows_repeated": (np.ones(80), COUNTS),
}
METHOD_OPTIONS = {
    **{f"se_hc{kind}": {"method": f"HC{kind}"} for kind in range(4)},
    "se_newey_west_lag4": {"method": "newey-west", "lag": 4},
    "se_cluster_hc1": {"method": "cluster"},
}


def fit_least_squares(x, y, weights):
    design = np.column_stack([np.ones(len(y)), x])
    estimates = np.linalg.solve(design.T * weights @ design, design.T * weights @ y)
    return estimates, y - design @ estimates


@pytest.mark.parametrize("case", WEIGHT_CASES)
@pytest.mark.parametrize("family", ["linear", "binomial"])
def test_estimates_and_errors_match_r_reference(case, family):
    (weights, counts), expected = WEIGHT_CASES[case], EXPECTED[case][family]
    if family == "linear":
        estimates, residuals = fit_least_squares(X, Y, weights if counts is None else counts)
        variances = None
    else:
        fit = fit_glm(Binomial(), X, BINARY, weights, counts)
        probabilities = fit.predict_mean(X)
        estimates, residuals, variances = (
            fit.coefficients,
            BINARY - probabilities,
            probabilities * (1 - probabilities),
        )
    assert_allclose(estimates, expected["coef"], atol=1e-8)
    rows = {"ticks": TICKS, "clusters": GROUPS, "counts": counts, "variances": variances}
    for key in METHOD_OPTIONS.keys() & expected.keys():
        actual = compute_sandwich(X, residuals, weights, **rows, **METHOD_OPTIONS[key])
        assert_allclose(actual.std_errors, expected[key], atol=1e-8, err_msg=key)


def test_sandwich_matches_statsmodels_with_tied_times():
    rng = np.random.default_rng(0)
    x, y, times = rng.normal(size=(5000, 2)), rng.normal(size=5000), np.arange(5000) // 7
    model, rows = sm.OLS(y, sm.add_constant(x)), (x, fit_least_squares(x, y, 1.0)[1], np.ones(5000))
    hc3 = compute_sandwich(*rows, ticks=times, method="HC3")
    assert_allclose(hc3.covariance, model.fit(cov_type="HC3").cov_params(), rtol=1e-8)
    options = {"time": times, "maxlags": 3, "use_correction": False}
    expected = model.fit(cov_type="hac-groupsum", cov_kwds=options).bse
    assert_allclose(
        compute_sandwich(*rows, ticks=times, method="newey-west", lag=3).std_errors, expected
    )


@pytest.mark.parametrize("method", ERROR_METHODS)
def test_sandwich_is_invariant_to_counts_row_order_and_offsets(method):
    residuals, ticks = fit_least_squares(X, Y, DECAYED * COUNTS)[1], TICKS // 3
    options = {"ticks": ticks, "clusters": GROUPS, "counts": COUNTS, "method": method}
    weighted = compute_sandwich(X, residuals, DECAYED, **options)
    rows = np.random.default_rng(0).permutation(np.repeat(np.arange(80), COUNTS.astype(int)))
    rows = rows[np.argsort(ticks[rows], kind="stable")]
    options = {"ticks": ticks[rows], "clusters": GROUPS[rows], "method": method}
    repeated = compute_sandwich(X[rows] + 1e9, residuals[rows], DECAYED[rows] * 1e-200, **options)
    assert_allclose(repeated.std_errors[1:], weighted.std_errors[1:], rtol=1e-6)
    assert_allclose(repeated.degrees_of_freedom[1:], weighted.degrees_of_freedom[1:], rtol=1e-6)


def test_sandwich_ignores_zero_weight_rows():
    y, weights = np.array([1.0, 3, 5, 500]), np.array([1.0, 1, 1, 0])
    actual = compute_sandwich(np.empty((4, 0)), y - 3, weights, ticks=np.arange(4.0), method="HC1")
    columns = compute_interval_columns(
        np.array([3.0]), actual.std_errors, actual.degrees_of_freedom
    )
    expected = sm.OLS(y[:3], np.ones(3)).fit()
    assert_allclose([columns["lower"], columns["upper"]], expected.conf_int().T)
    assert_allclose(columns["p_value"], expected.pvalues)


def test_sandwich_is_wide_for_term_supported_by_one_row():
    x = np.column_stack([X, TICKS == 40])
    residuals = fit_least_squares(x, Y, 1.0)[1]
    actual = compute_sandwich(x, residuals, np.ones(80), ticks=TICKS)
    assert actual.std_errors[-1] > residuals.std()
    assert actual.degrees_of_freedom[-1] < 2


def simulate_coverage(
    base, times, groups=1, autocorrelation=0.0, shared_shock=0.0, group_effect=0.0, run_count=500
):
    rng = np.random.default_rng(1)
    ticks, clusters = np.repeat(np.arange(times), groups), np.tile(np.arange(groups), times)
    weights, is_covered = base ** (times - 1.0 - ticks), []
    for _ in range(run_count):
        draws = lfilter([1], [1, -autocorrelation], rng.normal(size=(times, groups, 3)), axis=0)
        draws += shared_shock * rng.normal(size=(times, 1, 3)) + group_effect * rng.normal(
            size=(groups, 3)
        )
        x, y = draws.reshape(-1, 3)[:, :2], draws.reshape(-1, 3)[:, 2]
        estimates, residuals = fit_least_squares(x, y, weights)
        actual = compute_sandwich(x, residuals, weights, ticks=ticks, clusters=clusters)
        is_covered.append(
            abs(estimates)
            < compute_critical_values(actual.degrees_of_freedom, 0.95) * actual.std_errors
        )
    return np.mean(is_covered)


@pytest.mark.parametrize("base", [0.95, 0.99, 1.0])
def test_default_intervals_reach_nominal_coverage(base):
    assert 0.93 <= simulate_coverage(base, 300, run_count=800) <= 0.97


@pytest.mark.parametrize(
    "shape",
    [
        {"times": 400, "autocorrelation": 0.8},
        {"times": 60, "groups": 20, "shared_shock": 1},
        {"times": 60, "groups": 20, "group_effect": 1},
    ],
    ids=str,
)
def test_default_intervals_cover_under_dependence(shape):
    assert 0.91 <= simulate_coverage(0.99, **shape, run_count=250) <= 0.99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "hc3"}, "Did you mean 'HC3'"),
        ({"method": "cluster"}, "needs groups"),
        ({"method": "cluster", "clusters": GROUPS * 0}, "at least 2 groups"),
        ({"method": "newey-west", "lag": -1}, "lag=-1 is invalid"),
        ({"method": "HC3", "lag": 2}, "lag=2 cannot be used"),
        ({"method": "newey-west", "lag": 10**12}, "not below the number of distinct times"),
    ],
)
def test_sandwich_rejects_invalid_options(options, message):
    with pytest.raises(UpweightError, match=message):
        compute_sandwich(X, Y, DECAYED, ticks=TICKS, **options)
