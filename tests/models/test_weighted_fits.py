"""Fits under a decay or case weights, against independent reference values."""

import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from tables import assert_close, get_estimates
from workflows import make_table, make_workflow, predict_next

import upweight as uw

REFERENCE = Path(__file__).parents[1] / "reference"
REFERENCE_ROWS = pl.read_csv(REFERENCE / "weights_small.csv").with_columns(
    w_times_10=10 * pl.col("w_importance")
)
EXPECTED = json.loads((REFERENCE / "weights_small_expected.json").read_text())["regression"]
WEIGHTINGS = [
    ("unweighted", {}),
    ("importance", {"importance": "w_importance"}),
    ("importance", {"decay": uw.Exponential(base=0.97, per=1)}),
    ("importance_times_10", {"importance": "w_times_10"}),
    ("frequency", {"importance": "w_frequency"}),
    ("rows_repeated", {"frequency": "w_frequency"}),
    ("zero_weight_rows_dropped", {"importance": "w_with_zeros"}),
]
ERROR_OPTIONS = {
    "se_hc0": {"errors": "HC0"},
    "se_hc1": {"errors": "HC1"},
    "se_hc2": {"errors": "HC2"},
    "se_hc3": {"errors": "HC3"},
    "se_newey_west_lag4": {"errors": "newey-west", "lag": 4},
    "se_cluster_hc1": {"errors": "cluster"},
}


@pytest.mark.parametrize(
    ("family", "target", "tolerance"), [("linear", "y", 1e-8), ("binomial", "y_binary", 1e-6)]
)
@pytest.mark.parametrize(("name", "options"), WEIGHTINGS)
def test_estimates_and_standard_errors_match_r(name, options, family, target, tolerance):
    fit = make_workflow(target=target, group="group", features=["x1", "x2", "x3"], **options).fit(
        REFERENCE_ROWS
    )
    expected = EXPECTED[name][family]

    assert fit.coefficients()["term"].to_list() == ["(Intercept)", "x1", "x2", "x3"]
    assert_allclose(get_estimates(fit), expected["coef"], rtol=tolerance)
    for key in sorted(ERROR_OPTIONS.keys() & expected.keys()):
        actual = get_estimates(fit, "std_error", **ERROR_OPTIONS[key])
        assert_allclose(actual, expected[key], rtol=tolerance, err_msg=key)
    if family == "linear":
        assert fit.summary()["r_squared"] == pytest.approx(expected["r2"], rel=1e-8)


def test_steep_decay_on_trading_days_matches_statsmodels():
    days = pd.bdate_range("2013-02-08", "2018-02-07")
    x, y = 100 + np.random.default_rng(0).normal(size=(2, len(days))).cumsum(axis=1)
    weights = 0.8 ** (days[-1] - days).days.to_numpy()
    expected = sm.WLS(y, sm.add_constant(x), weights).fit()
    prices = pd.DataFrame({"t": days, "x": x, "y": y})
    fit = make_workflow(decay=uw.Exponential(base=0.8, per="1d")).fit(prices)

    assert_allclose(get_estimates(fit), expected.params, rtol=1e-8)
    summary = fit.summary()
    assert summary["r_squared"] == pytest.approx(expected.rsquared, rel=1e-8)
    assert summary["effective_sample_size"] == pytest.approx(
        weights.sum() ** 2 / (weights @ weights)
    )
    assert summary["half_life"] / timedelta(days=1) == pytest.approx(3.1062837)


@pytest.mark.parametrize("role", ["importance", "frequency"])
@pytest.mark.filterwarnings("ignore:.*effective rows")
def test_case_weights_are_not_features(role):
    fit = make_workflow(**{role: "w"}).fit(make_table(x=[0, 1, 2], y=[0, 0, 6], w=[1, 1, 4]))

    assert fit.coefficients()["term"].to_list() == ["(Intercept)", "x"]
    assert predict_next(fit, x=[0, 1]) == pytest.approx([-8 / 7, 16 / 7])


@pytest.mark.parametrize("decay", [None, "auto", 5])
@pytest.mark.parametrize("role", ["importance", "frequency"])
def test_zero_weight_row_is_excluded(role, decay):
    rows = make_table(y=[1, 3, 5, 500], w=[1, 1, 1, 0])
    weighted, unweighted = (
        make_workflow(decay=decay, **{role: "w"}).fit(r) for r in (rows, rows[:3])
    )

    assert_close(weighted.coefficients(), unweighted.coefficients())
    assert_close(weighted.predict(rows[3:], level=0.5), unweighted.predict(rows[3:], level=0.5))
    assert weighted.summary()["rows_left_out"] == 1
    if decay is None:
        assert get_estimates(weighted) == pytest.approx([3])


def test_fractional_weights_are_valid_only_as_importance():
    rows = make_table(y=[2, 4, 9], w=[0.1, 0.2, 0.4])
    fit = make_workflow(importance="w").fit(rows)

    assert get_estimates(fit) == pytest.approx([6.571429])
    assert fit.summary()["effective_sample_size"] == pytest.approx(2.333333)
    with pytest.raises(uw.UpweightError, match=r"(?s)whole number.*importance"):
        make_workflow(frequency="w").fit(rows)


@pytest.mark.filterwarnings("ignore:.*effective rows")
def test_discontinued_series_ages_with_the_panel():
    rows = pl.DataFrame(
        {"t": [date(2018, 1, 1), date(2024, 1, 1)], "store": ["shut", "open"], "y": [650.0, 0.0]}
    )
    weight = 0.5 ** (2191 / 365.25)

    assert get_estimates(make_workflow(group="store", decay="1y").fit(rows)) == pytest.approx(
        [650 * weight / (1 + weight)]
    )


@pytest.mark.filterwarnings("ignore:.*effective rows")
def test_interleaved_groups_decay_by_elapsed_time():
    rows = pl.DataFrame({"t": [0, 0, 1, 2], "g": list("ABBA"), "y": [10, 10, 20, 20]})
    fit = make_workflow(group="g", per_group=True, decay=1).fit(rows)

    assert predict_next(fit, g=["A", "B"]) == pytest.approx([18, 16.666667])
    assert fit.coefficients()["g"].to_list() == ["A", "B"]


@pytest.mark.filterwarnings("ignore:.*effective rows")
def test_decayed_mean_is_a_normalized_weighted_mean():
    assert get_estimates(make_workflow(decay=1).fit(make_table(y=[2, 6]))) == pytest.approx(
        [4.666667]
    )


def test_small_effective_size_warns_with_the_counts():
    workflow = uw.Workflow(
        time="date", target="ridership", decay=uw.Exponential(base=0.8, per="1d")
    )

    with pytest.warns(uw.UpweightWarning, match="9 effective rows for 21 terms"):
        workflow.fit(uw.datasets.chicago())


def test_tied_rows_have_equal_weight():
    rows = pl.DataFrame({"t": [1, 1, 2], "g": "A", "y": [5, 7, 9]})

    assert get_estimates(make_workflow(group="g", decay=1).fit(rows)) == pytest.approx(
        [(2.5 + 3.5 + 9) / 2]
    )


@pytest.mark.filterwarnings("ignore:.*effective rows")
def test_expired_outlier_does_not_affect_a_window_fit():
    rows = make_table(x=[1e13, 1, 2, 3], y=[-1e13, 1, 3, 2])

    assert get_estimates(make_workflow(decay=uw.Window(3)).fit(rows)) == pytest.approx(
        [1, 0.5], abs=1e-10
    )
