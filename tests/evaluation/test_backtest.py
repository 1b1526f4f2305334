"""Origins, known labels, and what a backtest reports, on tables small enough to check by eye."""

import gc
import tracemalloc
from dataclasses import replace
from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from tables import (
    assert_close,
    convert_to_dates,
    make_drifting_data,
    make_scenario,
    solve_least_squares,
)

import upweight as uw


def make_workflow(**options):
    return uw.Workflow(**{"time": "t", "target": "y", "decay": None} | options)


def count_known_labels(times, label_delay=None, **arguments):
    """How many labels each prediction knew: the mean of 2, 4, ..., 2n is n + 1."""
    rows = pl.DataFrame({"t": times}).with_columns(y=2 * pl.int_range(1, pl.len() + 1))
    actual = uw.backtest(make_workflow(label_delay=label_delay), rows, **arguments).predictions
    return (actual["prediction"] - 1).round(9).to_list()


def compute_rmse(errors):
    return np.sqrt(np.mean(np.square(np.asarray(errors))))


def test_backtest_defaults_to_every_timestamp_from_middle():
    assert count_known_labels([1, 2, 3, 4, 9]) == [2, 3, 4]


def test_backtest_never_splits_timestamp_at_origin():
    assert count_known_labels([1, 1, 1, 2, 3, 3], start=2) == [3, 4, 4]


def test_backtest_predicts_from_latest_origin():
    assert count_known_labels([1, 2, 3, 4, 5, 6, 7, 8, 20, 21], start=3, every=3) == [
        2,
        2,
        2,
        5,
        5,
        5,
        8,
        9,
    ]
    assert count_known_labels([1, 2, 4, 5, 6], start=2.5, every=2) == [2, 3, 3]


def test_backtest_withholds_label_until_delay_elapses():
    assert count_known_labels([1, 2, 3, 4, 5, 9], start=4, label_delay=2) == [2, 3, 5]
    assert count_known_labels([1, 2, 3, 4, 5, 9], start=4, label_delay=2.5) == [1, 2, 5]
    assert count_known_labels([1, 2, 3], start=2, label_delay=0) == [1, 2]
    assert count_known_labels([0.1, 0.2, 0.3, 0.4], start=0.3, label_delay=0.2) == [1, 2]


@pytest.mark.filterwarnings("ignore:.*effective rows:upweight.UpweightWarning")
def test_origins_follow_local_calendar():
    days = [date(2024, 1, 5), date(2024, 2, 1), date(2024, 2, 29), date(2024, 3, 1)]
    assert count_known_labels(days, start="2024-02-01", every="1mo") == [1, 1, 3]

    hours = [datetime(2024, 3, d, h) for d, h in ((30, 12), (31, 0), (31, 23))]
    hours = pl.Series([*hours, datetime(2024, 4, 1)]).dt.replace_time_zone("Europe/Berlin")
    assert count_known_labels(hours, start="2024-03-31", every="1d") == [1, 1, 3]
    assert count_known_labels(hours, start="2024-03-31", every="24h") == [1, 1, 1]


def test_decay_is_relative_to_each_origin():
    rows = pl.DataFrame({"t": [1, 2, 3, 4, 5], "y": [8.0, 0, 7, 2, 0]})
    halving, window = (
        uw.backtest(make_workflow(decay=decay), rows, start=4).predictions["prediction"].to_list()
        for decay in (1, uw.Window(2))
    )

    assert halving == pytest.approx([9 / 1.75, 6.5 / 1.875])
    assert window == pytest.approx([3.5, 4.5])


def test_predictions_keep_input_order_and_pandas_index():
    rows = (
        convert_to_dates(make_drifting_data())
        .to_pandas()
        .set_axis(np.arange(200) * 7)
        .sample(frac=1, random_state=0)
    )
    before = rows.copy(deep=True)
    actual = uw.backtest(make_workflow(), rows, start="2024-06-01").predictions
    scored = rows[rows["t"] >= "2024-06-01"]

    pd.testing.assert_frame_equal(rows, before)
    pd.testing.assert_series_equal(actual["actual"], scored["y"], check_names=False)
    pd.testing.assert_series_equal(actual["t"], scored["t"])


def test_scores_include_no_decay_and_last_value():
    rows = make_drifting_data()
    x, y = rows["x0", "x1"].to_numpy(), rows["y"].to_numpy()
    expected = []
    for half_life in 10, np.inf:
        fits = [
            solve_least_squares(x[: t - 2], y[: t - 2], 0.5 ** (-np.arange(t - 2) / half_life))
            for t in range(100, 200)
        ]
        expected.append(compute_rmse([f[0] + x[t] @ f[1:] - y[t] for t, f in enumerate(fits, 100)]))
    scores = uw.backtest(make_workflow(decay=10, label_delay=3), rows).scores()

    assert scores["model"].to_list() == ["linear", "no decay", "last value"]
    assert_allclose(scores["rmse"], [*expected, compute_rmse(y[100:] - y[97:-3])], rtol=1e-8)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.filterwarnings("ignore:.*effective rows:upweight.UpweightWarning")
@pytest.mark.usefixtures("without_structure")
def test_no_decay_score_equals_backtest_without_decay(seed):
    # The baseline shares the default's screen, imputation, shrinkage and group effects.
    excluded = {"outliers", "missing", "late feature", "wide", "many levels", "groups"}
    case = make_scenario(seed, "auto", traits=make_scenario(seed, "auto").traits - excluded)
    scores, expected = (
        uw.backtest(replace(case.workflow, decay=decay), case.data, case.start, case.every).scores()
        for decay in ("auto", None)
    )

    actual = scores.filter(model="no decay")["rmse"].item()
    assert actual == pytest.approx(expected["rmse"][0], rel=1e-8)


@pytest.mark.filterwarnings("ignore:.*effective rows:upweight.UpweightWarning")
def test_scores_use_only_frequency_weights():
    rows = pl.DataFrame({"t": [0, 1, 1], "y": [10, 11, 15], "w": [1, 3, 1]})
    actual = [
        uw.backtest(make_workflow(**{role: "w"}), rows).scores()["mae"][0]
        for role in ("importance", "frequency")
    ]

    assert actual == pytest.approx([3, 2])


def test_half_life_profile_approximates_separate_backtests():
    rows = make_drifting_data(row_count=600).with_columns(pl.col("t") * 3)
    profile = uw.backtest(make_workflow(decay="auto"), rows).half_lives
    for row in profile.filter(pl.col("half_life") >= 24)[::3].iter_rows(named=True):
        model_rmse = uw.backtest(make_workflow(decay=row["half_life"]), rows).scores()["rmse"][0]
        assert row["rmse"] == pytest.approx(model_rmse, rel=0.01)

    best = profile.sort("rmse").row(0, named=True)
    assert best["plausible"]
    assert not profile["plausible"].all()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("decay", ["auto", 25])
@pytest.mark.filterwarnings("ignore:.*effective rows:upweight.UpweightWarning")
def test_coefficients_equal_fit_at_each_origin(decay, seed):
    case = make_scenario(seed, decay)
    paths = uw.backtest(case.workflow, case.data, case.start, case.every).coefficients()
    names = [*["store"] * case.workflow.per_group, "term", "estimate"]
    # A later category can become the reference of a new fit, but not of a path.
    for origin, terms in (case.start, ""), (paths["t"].max(), "^(x|late|flag)"):
        fit = case.workflow.fit(case.get_known_rows(origin))
        actual, expected = (
            table.select(names).filter(pl.col("term").str.contains(terms)).drop_nulls()
            for table in (paths.filter(t=origin), fit.coefficients())
        )
        if case.workflow.per_group:
            predicted = case.data.filter(case.get_origin(pl.col("t")) == origin)["store"]
            expected = expected.filter(pl.col("store").is_in(predicted.implode()))

        assert_close(actual, expected, 1e-7)


def test_several_workflows_predict_as_they_do_alone():
    rows, workflows = (
        make_drifting_data(),
        {"short": make_workflow(decay=5), "lone": make_workflow(features=["x0"], decay="auto")},
    )
    together = uw.backtest(workflows, rows, every=4).predictions

    for name, workflow in workflows.items():
        expected = uw.backtest(workflow, rows, every=4).predictions.drop("model")
        assert together.filter(model=name).drop("model").equals(expected)


def test_default_decay_gains_only_on_drifting_data():
    drifting_result, stationary = (
        uw.backtest(make_workflow(decay="auto"), make_drifting_data(row_count=600, drift=drift))
        for drift in (0.1, 0)
    )
    model_rmse, undecayed, _ = drifting_result.scores()["rmse"]

    assert model_rmse < 0.8 * undecayed
    assert "does not help" in str(stationary)
    assert "does not help" not in str(drifting_result)


@pytest.mark.parametrize("name", ["y", "x0"])
def test_default_decay_recovers_from_outlier(name):
    rows = make_drifting_data(row_count=2000, drift=0.05)
    mistyped = rows.with_columns(pl.col(name) + 1e4 * (pl.col("t") == 300))
    clean, corrupted = (
        uw.backtest(make_workflow(decay="auto"), data, start=1300).scores()["rmse"][0]
        for data in (rows, mistyped)
    )

    assert corrupted < 1.5 * clean


def test_evaluate_fits_once_and_scores_test_rows():
    rows = make_drifting_data()
    result = uw.evaluate(make_workflow(decay=20), rows[:150], rows[150:])
    terms = solve_least_squares(rows[:150]["x0", "x1"], rows["y"][:150], uw.weights(range(150), 20))
    expected = terms[0] + rows[150:]["x0", "x1"].to_numpy() @ terms[1:]

    assert_allclose(result.predictions["prediction"], expected, rtol=1e-8)
    assert result.scores()["rmse"][0] == pytest.approx(
        compute_rmse(expected - rows["y"][150:].to_numpy())
    )


@pytest.mark.parametrize("name", ["model", "prediction", "actual", "lower"])
def test_backtest_never_overwrites_column_named_like_output(name):
    rows = make_drifting_data().with_columns(g=pl.col("t") % 2)
    expected = uw.backtest(make_workflow(group="g"), rows, level=0.9)
    actual = uw.backtest(make_workflow(group=name), rows.rename({"g": name}), level=0.9)

    assert actual.predictions.rows() == expected.predictions.rows()
    assert actual.scores().equals(expected.scores())
    assert actual.scores(by=name).rows() == expected.scores(by="g").rows()


def test_backtest_memory_does_not_grow_with_origin_count():
    rows, memory_usage = make_drifting_data(row_count=800, feature_count=40), []
    for every in 1, 100, 100, 1:  # the first two runs fill the pool of reusable buffers
        gc.collect()
        tracemalloc.start()
        result = uw.backtest(make_workflow(decay="auto"), rows, every=every)
        result.scores()
        gc.collect()
        memory_usage.append(tracemalloc.get_traced_memory())
        tracemalloc.stop()

    # Keeping just one 41 x 41 matrix for each of 400 origins would take 5 MB.
    assert np.all(np.subtract(memory_usage[3], memory_usage[2]) < 200_000)
