import json
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from sklearn.linear_model import Ridge

import upweight as uw

WORKFLOW = uw.Workflow("t", "y")
TIMES = np.arange(1000)
IS_AFTER = TIMES >= 600
NOISES = {
    "AR(0.9)": lambda rng: lfilter([0.44], [1, -0.9], rng.normal(size=1200))[200:],
    "AR(0.7)": lambda rng: lfilter([0.7], [1, -0.7], rng.normal(size=1000)),
    "heavy tails": lambda rng: rng.standard_t(2.5, 1000),
    "changing variance": lambda rng: rng.normal(size=1000) * np.where(TIMES > 800, 5, 1),
    "independent": lambda rng: rng.normal(size=1000),
}


def simulate_regression(seed, noise="independent", slope=0.0, level=0.0, feature_shift=0.0):
    """`slope` is added to b's coefficient, `level` to the intercept, and `feature_shift` to c."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1000, 5))
    x[:, 2] += feature_shift
    y = x.sum(axis=1) + slope * x[:, 1] + level + NOISES[noise](rng)
    return pl.DataFrame(x, list("abcde")).with_columns(t=TIMES, y=y)


def find_changes(data, workflow=WORKFLOW):
    return uw.detect_drift(workflow, data).change_points


@pytest.mark.parametrize("noise", ["AR(0.9)", "heavy tails", "changing variance"])
def test_false_alarms_are_at_most_five_percent(noise):
    assert (
        sum(find_changes(simulate_regression(seed, noise)).height > 0 for seed in range(100)) <= 5
    )


def test_slope_change_is_dated_named_and_bounded():
    tables = [
        find_changes(simulate_regression(seed, "AR(0.7)", 0.8 * IS_AFTER)) for seed in range(30)
    ]
    hits = pl.concat(table for table in tables if table["term"].to_list() == ["b"])

    assert ((hits["time"] - 600).abs() <= 20).sum() >= 26
    assert ((hits["time_lower"] <= 600) & (hits["time_upper"] >= 600)).mean() >= 0.85
    assert_allclose(hits["before", "after"].mean().row(0), [1, 1.8], atol=0.05)


def test_slope_change_of_offset_feature_does_not_name_intercept():
    data = simulate_regression(0, slope=IS_AFTER * 1.0)
    data = data.with_columns(pl.col("b") + 5, y=data["y"] + 5 * (1 + IS_AFTER))

    assert find_changes(data)["term"].to_list() == ["b"]
    centered = simulate_regression(0, slope=IS_AFTER * 1.0).with_columns(pl.col("b") + 1e6)
    assert find_changes(centered)["term"].to_list() == ["b"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"slope": 1.5 * TIMES / 1000}, [("b", "gradual")]),
        ({"level": 1.0 * IS_AFTER}, [("(Intercept)", "break")]),
        (
            {"level": 2.0 * (IS_AFTER & (TIMES < 660))},
            [("(Intercept)", "shock"), ("(Intercept)", "recovery")],
        ),
    ],
)
def test_change_kinds_are_distinguished(options, expected):
    actual = [
        find_changes(simulate_regression(seed, **options))["term", "kind"].rows()
        for seed in range(10)
    ]

    assert actual.count(expected) >= 9


def test_feature_shift_is_not_a_change_point_even_if_effect_is_curved():
    data = simulate_regression(1, feature_shift=2.0 * IS_AFTER)
    drift = uw.detect_drift(
        WORKFLOW, data.with_columns(pl.col("y") + 0.5 * (pl.col("c") - 1).abs())
    )

    assert drift.change_points.is_empty()
    assert drift.feature_shifts["feature"].to_list() == ["c"]
    assert_allclose(
        drift.feature_shifts["time", "before", "after"].row(0), [600, 0, 2], atol=0.15, rtol=0.01
    )


def test_single_outlier_is_not_a_change_and_hides_none():
    data = simulate_regression(2, slope=1.0 * IS_AFTER, level=1e5 * (TIMES == 200))

    assert find_changes(data)["term"].to_list() == ["b"]


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_panel_change_is_found_despite_group_effects_and_shared_shocks(family):
    rng = np.random.default_rng(0)
    time, group = np.divmod(np.arange(120 * 60), 60)
    x = rng.normal(size=len(time))
    predictor = (
        rng.normal(0, 0.5, 60)[group] + rng.normal(0, 0.3, 120)[time] + 0.6 * x * (time >= 70)
    )
    y = {
        "gaussian": rng.normal(predictor),
        "binomial": rng.logistic(predictor) > 0,
        "poisson": rng.poisson(np.exp(predictor)),
    }[family]
    data = pl.DataFrame({"t": time, "g": group, "x": x, "y": y})
    changes = find_changes(data, uw.Workflow("t", "y", group="g", family=family))

    assert changes["term"].to_list() == ["x"]
    assert_allclose(changes["time", "before", "after"].row(0), [70, 0, 0.6], atol=0.12, rtol=0.08)


def test_interpolated_values_are_reported():
    x = np.random.default_rng(0).normal(size=200)
    data = pl.DataFrame({"t": np.arange(200), "x": x, "y": x + np.roll(x, 50)})
    data = data.with_columns(x=pl.when(pl.col("t") % 50 != 7).then("x"))

    notes = uw.detect_drift(uw.Workflow("t", "y"), data).notes
    assert notes == ["The search interpolated 4 missing values of 'x'."]


def test_calendar_cycles_are_not_changes():
    days = np.arange(1500)
    y = (
        5 * np.sin(2 * np.pi * days / 365.25)
        + 3 * (days % 7 < 2)
        + np.random.default_rng(0).normal(size=1500)
    )
    data = pl.DataFrame({"t": np.datetime64("2020-01-01") + days, "y": y})

    assert find_changes(data).is_empty()
    changes = find_changes(data.with_columns(y=y + 8 * (days >= 1096)).to_pandas())
    assert list(changes["time"].dt.date) == [date(2023, 1, 1)]


@pytest.mark.parametrize("y", [np.full(1000, 7.0), 2.0 * np.sin(TIMES)], ids=["constant", "exact"])
def test_noiseless_table_has_no_change(y):
    assert find_changes(pl.DataFrame({"t": TIMES, "x": np.sin(TIMES), "y": y})).is_empty()


def simulate_random_walk_slope(step):
    rng = np.random.default_rng(0)
    x, steps = rng.normal(size=(2, 4000))
    return pl.DataFrame(
        {"t": np.arange(4000), "x": x, "y": x * step * steps.cumsum() + rng.normal(size=4000)}
    )


def test_refit_interval_matches_random_walk_formula():
    # A slope that is k rows stale adds k * step^2 to an MSE near 1: 2% in RMSE at k = 16.
    assert 8 <= uw.detect_drift(WORKFLOW, simulate_random_walk_slope(0.05)).refit_interval <= 32
    assert uw.detect_drift(WORKFLOW, simulate_random_walk_slope(0)).refit_interval is None


def test_refit_interval_is_none_on_short_stationary_tables():
    tables = (simulate_regression(seed)[:150] for seed in range(20))

    assert sum(uw.detect_drift(WORKFLOW, table).refit_interval is not None for table in tables) <= 1


def test_tune_decay_matches_kalman_gain_and_returns_none_without_drift():
    # The steady-state gain is about step / noise = 0.05, a half-life of 14 rows.
    assert 8 <= uw.tune_decay(WORKFLOW, simulate_random_walk_slope(0.05)).half_life <= 32
    assert uw.tune_decay(WORKFLOW, simulate_random_walk_slope(0)) is None


def test_tune_decay_returns_duration_for_estimator_on_dates():
    data = simulate_random_walk_slope(0.05).with_columns(pl.col("t").cast(pl.Date))
    decay = uw.tune_decay(uw.Workflow("t", "y", model=Ridge()), data, every="200d")

    assert timedelta(days=8) <= decay.half_life <= timedelta(days=256)


def test_detect_drift_rejects_short_table_and_forecaster():
    with pytest.raises(uw.DataError, match="5 timestamps"):
        uw.detect_drift(WORKFLOW, simulate_regression(0)[:5])
    with pytest.raises(uw.ParameterError, match="a Workflow"):
        uw.detect_drift(uw.Forecaster("t", "y", horizon=1), simulate_regression(0))


def test_drift_command_writes_json_and_report_for_classes(run, tmp_path):
    data = simulate_regression(0, slope=-3.0 * IS_AFTER).rename({"b": "<b>"})
    data.with_columns(
        y=np.array(["low", "mid", "high"])[np.digitize(data["y"], [-1, 1])]
    ).write_csv("rows.csv")
    output = json.loads(run("drift rows.csv --time t --target y --json --report drift.html").out)

    assert {row["term"] for row in output["change_points"]} >= {"<b> [low]", "<b> [high]"}
    assert output["staleness"]
    assert "&lt;b&gt; [low]" in (tmp_path / "drift.html").read_text()


@pytest.mark.parametrize("seed", range(5))
def test_short_stationary_table_has_no_refit_interval(seed):
    drift = uw.detect_drift(WORKFLOW, simulate_regression(seed).head(40))
    assert drift.refit_interval is None
    assert "too short" in drift.verdict


def test_constant_target_has_no_staleness_cost():
    drift = uw.detect_drift(WORKFLOW, pl.DataFrame({"t": range(200), "y": 3.5}))
    assert set(drift.staleness["rmse_increase"]) == {0}


def test_invalid_flow_is_described_by_its_type():
    with pytest.raises(uw.ParameterError, match="flow=<Forecaster> is invalid"):
        uw.detect_drift(uw.Forecaster("t", "y", horizon=2), simulate_regression(0))


@pytest.mark.parametrize(("lag", "age_count"), [(1, 0), (5, 2)])
def test_staleness_stops_at_lag_of_target(lag, age_count):
    workflow = uw.Workflow("t", "y", steps=[uw.steps.Lag("y", rows=lag)])
    drift = uw.detect_drift(workflow, simulate_regression(0))
    assert drift.staleness.height == age_count
    assert "within that step's lag" in drift.verdict


def test_monthly_random_walk_needs_refit_every_month():
    months = pl.date_range(date(2005, 1, 1), date(2024, 12, 1), "1mo", eager=True)
    data = pl.DataFrame({"t": months, "y": np.random.default_rng(0).normal(size=240).cumsum()})
    assert uw.detect_drift(WORKFLOW, data).refit_interval == timedelta(days=31)


def test_feature_that_is_constant_in_each_group_hides_no_change():
    data = simulate_regression(3, slope=1.0 * IS_AFTER).with_columns(g=TIMES % 5, t=TIMES // 5)
    data = data.with_columns(pl.col("y") + pl.col("g"), size=0.1 * pl.col("g") ** 2)

    changes = find_changes(data, uw.Workflow("t", "y", group="g"))

    assert changes["term"].to_list() == ["b"]
    assert_allclose(changes["time", "before", "after"].row(0), [120, 1, 2], atol=0.15, rtol=0.03)
