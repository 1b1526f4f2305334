"""How a fit encodes targets, features and groups, and what it returns."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from tables import (
    assert_close,
    convert_to_dates,
    get_estimates,
    make_drifting_data,
    make_scenario,
    solve_least_squares,
)
from workflows import make_table, make_workflow, predict_next

import upweight as uw


@pytest.mark.parametrize("decay", ["auto", None, 2])
def test_predict_inverts_log_transform(decay):
    fit = make_workflow(target_transform="log", decay=decay).fit(make_table(y=[50, 50, 50]))

    assert fit.predict(pl.DataFrame({"t": [4]}), level=0.9).row(0) == pytest.approx((4, 50, 50, 50))


def test_predict_returns_median_of_log_target():
    assert predict_next(
        make_workflow(target_transform="log").fit(make_table(y=[2, 8]))
    ) == pytest.approx([4])


@pytest.mark.parametrize("missing", [None, np.nan])
@pytest.mark.filterwarnings("ignore:The weights leave")
def test_fit_excludes_and_counts_missing_labels(missing):
    rows = make_table(y=[4.0, 6.0, missing, 10.0, 12.0])
    baseline, lagged = (
        make_workflow().fit(rows),
        make_workflow(steps=[uw.steps.Lag("y", rows=1)]).fit(rows),
    )

    assert get_estimates(baseline) == pytest.approx([8])
    assert baseline.summary()["left_out"] == {"no label": 1}
    assert get_estimates(lagged) == pytest.approx([2, 1])
    assert lagged.summary()["rows"] + lagged.summary()["rows_left_out"] == 5


def test_coefficients_use_first_sorted_category_as_reference():
    rng = np.random.default_rng(0)
    kind, flag = np.array(["z", *rng.choice(list("amz"), 199)]), rng.random(200) < 0.5
    rows = make_drifting_data(feature_count=1).with_columns(kind=kind, flag=flag)
    x = np.column_stack([rows["x0"], kind == "m", kind == "z", flag]).astype(float)
    expected = sm.WLS(rows["y"].to_numpy(), sm.add_constant(x), uw.weights(rows["t"], 40))
    expected = expected.fit(cov_type="HC3")

    for dtype in pl.String, pl.Categorical, pl.Enum(["a", "unused", "m", "z"]):
        fit = make_workflow(decay=40).fit(rows.cast({"kind": dtype}))
        assert_allclose(get_estimates(fit), expected.params, rtol=1e-8)
        assert_allclose(get_estimates(fit, "std_error", errors="HC3"), expected.bse, rtol=1e-8)


def test_predict_imputes_unseen_category_and_missing_value_with_mean():
    fit = make_workflow().fit(make_table(kind=list("aaab"), y=[1, 2, 3, 10]))
    with pytest.warns(uw.UpweightWarning, match="'kind'.*'new'"):
        assert predict_next(fit, kind=["new", "a"]) == pytest.approx([4, 2])

    fit = make_workflow().fit(make_table(x=[1, 2, 3, 6], y=[2, 4, 7, 11]))
    with pytest.warns(uw.UpweightWarning, match="1 missing value of 'x'"):
        assert predict_next(fit, x=[None, 3]) == pytest.approx([6, 6])


@pytest.mark.filterwarnings("ignore:In the rows to predict")
def test_coefficients_are_null_for_unidentified_terms():
    rows = make_drifting_data(feature_count=2)
    extended = rows.with_columns(twice=2 * pl.col("x0"), stuck=1e9, empty=pl.lit(None, pl.Float64))
    fit, baseline = make_workflow(decay=30).fit(extended), make_workflow(decay=30).fit(rows)

    assert fit.coefficients()["estimate"].is_null().to_list() == [False] * 3 + [True] * 3
    assert_allclose(get_estimates(fit)[:3], get_estimates(baseline), rtol=1e-8)
    assert_close(fit.predict(extended), baseline.predict(rows))


def test_fit_accepts_time_and_group_as_features():
    rows = convert_to_dates(
        make_table(g=list("ab") * 5, y=[3.0 * t + 10 * (t % 2) for t in range(10)])
    )
    fit = make_workflow(group="g", features=["t", "g"]).fit(rows)

    assert get_estimates(fit)[1:] == pytest.approx([3, 10])
    assert fit.predict(convert_to_dates(pl.DataFrame({"t": 21, "g": "b"})))["prediction"][
        0
    ] == pytest.approx(70)


def test_auto_decay_follows_break_and_coefficients_match_predictions():
    rows = make_drifting_data(row_count=400, drift=0).with_columns(
        pl.col("y") + (pl.col("t") >= 300) * (4 + 3 * pl.col("x0"))
    )
    fit = make_workflow(decay="auto").fit(rows)
    terms = get_estimates(fit)

    assert_allclose(terms, [5, 4, 1], atol=0.6)
    assert fit.summary()["half_life"] < 100
    new = rows[:20].with_columns(t=399)
    assert_allclose(
        fit.predict(new)["prediction"], terms[0] + new["x0", "x1"].to_numpy() @ terms[1:]
    )


def test_auto_decay_predicts_backdated_rows_without_decay():
    rows = make_drifting_data(drift=0.3)
    terms = solve_least_squares(rows["x0", "x1"], rows["y"])

    with pytest.warns(uw.UpweightWarning, match="50 rows came before"):
        actual = make_workflow(decay="auto").fit(rows).predict(rows[:50])["prediction"]
    assert_allclose(actual, terms[0] + rows[:50]["x0", "x1"].to_numpy() @ terms[1:], rtol=1e-8)


def test_predict_uses_pooled_fit_for_unseen_group():
    rows = make_drifting_data().with_columns(g=pl.col("t") % 3)
    new = rows[-2:].with_columns(t=200, g=7)
    with pytest.warns(uw.UpweightWarning, match=r"1 group.*7"):
        actual = make_workflow(group="g", per_group=True, decay=50).fit(rows).predict(new)

    assert_close(actual, make_workflow(group="g", decay=50).fit(rows).predict(new))


def test_predict_preserves_pandas_index_and_input():
    rows = (
        convert_to_dates(make_drifting_data())
        .to_pandas()
        .assign(kind=pd.Categorical(list("ab") * 100))
    )
    rows = rows.set_axis([f"row {i // 2}" for i in range(200)]).sample(frac=1, random_state=0)
    before = rows.copy(deep=True)
    fit = make_workflow(decay="30d").fit(rows)
    actual = fit.predict(rows, level=0.9)

    pd.testing.assert_frame_equal(rows, before)
    pd.testing.assert_series_equal(actual["t"], rows["t"])
    assert list(actual) == ["t", "prediction", "lower", "upper"]
    assert isinstance(fit.coefficients(), pd.DataFrame)
    assert_allclose(actual["prediction"], fit.predict(pl.from_pandas(rows))["prediction"])


def test_fit_and_backtest_ignore_later_mutation_of_pandas_frame():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"t": np.arange(30_000), "x": rng.normal(size=30_000)})
    rows["y"] = rows["x"] + rng.normal(size=30_000)
    new, original = rows[-3:].assign(t=30_000), rows.copy(deep=True)
    fit, result = make_workflow(decay=500).fit(rows), uw.backtest(make_workflow(decay=500), rows)
    rows.loc[:, "y"] = 0.0
    rows.iloc[:, 1] *= 2

    expected = make_workflow(decay=500).fit(original)
    pd.testing.assert_frame_equal(fit.coefficients(), expected.coefficients())
    pd.testing.assert_frame_equal(fit.predict(new, level=0.9), expected.predict(new, level=0.9))
    pd.testing.assert_frame_equal(
        result.scores(), uw.backtest(make_workflow(decay=500), original).scores()
    )


def make_arrays(size=300):
    x, noise = np.random.default_rng(0).normal(size=(2, size))
    return {"t": np.arange(size), "x": x.copy(), "y": x + noise}


def test_fit_ignores_later_mutation_of_polars_frame():
    rows, new = pl.DataFrame(make_arrays()), pl.DataFrame({"t": [300], "x": [1.0]})
    fit, expected = (
        make_workflow(decay=50).fit(rows),
        make_workflow(decay=50).fit(pl.DataFrame(make_arrays())),
    )
    rows[298, "x"] = 500.0
    rows.extend(rows.clone()).drop_in_place("y")

    assert fit.coefficients().equals(expected.coefficients())
    assert fit.predict(new, level=0.9).equals(expected.predict(new, level=0.9))


def test_fit_shares_no_nullable_column_or_index_with_pandas_frame():
    rows = pd.DataFrame(make_arrays()).convert_dtypes()
    fit, expected = (
        make_workflow(decay=50).fit(rows),
        make_workflow(decay=50).fit(rows.copy()).coefficients(),
    )
    fit.predict(rows).index.name = "renamed"
    rows.iloc[200:, 1] = 0.5

    assert rows.index.name is None
    pd.testing.assert_frame_equal(fit.coefficients(), expected)


@pytest.mark.parametrize("name", ["x", "y"])
def test_fit_rejects_retained_rows_after_array_mutation(name, tmp_path):
    arrays = make_arrays()
    rows = pl.DataFrame(arrays)
    fit = make_workflow(decay=50).fit(rows)
    updated = make_workflow(decay=50).fit(pl.DataFrame(make_arrays())[:100]).update(rows[100:])
    arrays[name] *= 2

    for call in (fit.coefficients, updated.coefficients, lambda: fit.save(tmp_path / "a.fit")):
        with pytest.raises(uw.UpweightError, match="overwritten"):
            call()


@pytest.mark.parametrize(
    "decay", [None, 40, uw.Window(70), uw.LinearDecay(90), uw.PowerDecay(1, 9)]
)
def test_predict_with_level_changes_no_prediction_or_summary(decay, tmp_path):
    rows = make_drifting_data()
    fit = make_workflow(decay=decay).fit(rows[:190])
    before, summary = fit.predict(rows[190:]), fit.summary()
    fit.save(tmp_path / "fit.uw")

    for candidate in fit, uw.load(tmp_path / "fit.uw"):
        assert candidate.predict(rows[190:], level=0.9).drop("lower", "upper").equals(before)
        for name in "effective_sample_size", "r_squared":
            assert candidate.summary()[name] == pytest.approx(summary[name], rel=1e-8)


@pytest.mark.parametrize("labels", [(False, True), ("up", "down")])
def test_deferred_logistic_fit_saves_and_updates_like_streamed_fit(labels, tmp_path):
    rows = make_drifting_data().with_columns(
        y=pl.Series(labels)[(make_drifting_data()["y"] > 0).cast(int)]
    )
    fit = make_workflow(decay=60).fit(rows[:180])
    before, summary = fit.predict(rows[190:]), fit.summary()
    fit.save(tmp_path / "fit.uw")
    loaded = uw.load(tmp_path / "fit.uw")
    with pytest.warns(uw.UpweightWarning, match="online steps"):
        streamed = make_workflow(decay=60).fit(rows[:190], chunk_rows=50).predict(rows[190:])

    assert loaded.predict(rows[190:]).equals(before)
    assert loaded.summary() == summary
    assert_allclose(loaded.coefficients()["estimate"], fit.coefficients()["estimate"])
    assert loaded.coefficients()["std_error"].is_finite().all()
    for initial_fit in loaded, make_workflow(decay=60).fit(rows[:180]):
        assert_allclose(
            initial_fit.update(rows[180:190]).predict(rows[190:])[:, -1], streamed[:, -1]
        )


def test_predict_returns_empty_frame_for_empty_input():
    scenario = make_scenario(0, "auto", traits={"groups", "category"})
    actual = scenario.workflow.fit(scenario.data).predict(scenario.data.clear(), level=0.9)

    assert (actual.height, actual.columns) == (0, ["t", "store", "prediction", "lower", "upper"])


def test_repr_shows_roles_steps_model_and_decay():
    workflow = make_workflow(group="g", decay="30d", steps=[uw.steps.Calendar("weekday")])
    fit = workflow.fit(convert_to_dates(make_drifting_data()).with_columns(g=1))

    for text in repr(workflow), repr(fit):
        assert all(word in text for word in ("'t'", "'y'", "'g'", "Calendar", "linear", "30d"))
        assert text.count("\n") < 15


@pytest.mark.parametrize("half_life", [None, 40])
def test_fit_is_exact_with_high_cardinality_category(half_life):
    shop = np.random.default_rng(0).integers(60, size=1500)
    rows = make_drifting_data(row_count=1500).with_columns(
        pl.col("t") // 3, pl.col("y") + np.sin(shop), shop=pl.Series(shop).cast(pl.String)
    )
    train, new = rows[:1400], rows[1400:].with_columns(t=500)
    x = np.column_stack([rows["x0", "x1"].to_numpy(), shop[:, None] == np.arange(1, 60)])
    terms = solve_least_squares(x[:1400], train["y"], uw.weights(train["t"], half_life))
    workflow = uw.Workflow(time="t", target="y", decay=half_life)
    backtest = uw.backtest(workflow, pl.concat([train, new], how="vertical_relaxed"), start=300)

    for actual in workflow.fit(train).predict(new), backtest.predictions.tail(100):
        assert_allclose(actual["prediction"], terms[0] + x[1400:] @ terms[1:], atol=1e-8)


def test_fit_encodes_integer_group_feature_as_categorical():
    rows = make_drifting_data(row_count=90, drift=0).with_columns(
        pl.col("t") // 3, store=pl.col("t") % 3
    )
    rows = rows.with_columns(pl.col("y") + 50 * (pl.col("store") == 1))
    workflow = uw.Workflow("t", "y", group="store", features=["store", "x0", "x1"], decay=None)
    actual = dict(workflow.fit(rows).coefficients()["term", "estimate"].iter_rows())

    assert [actual["store_1"], actual["store_2"]] == pytest.approx([50, 0], abs=0.5)


@pytest.mark.parametrize(
    ("family", "task", "expected"),
    [("auto", "classification", 1.0), ("gaussian", "regression", 0.75)],
)
def test_family_overrides_task_inferred_from_target(family, task, expected):
    fit = make_workflow(family=family).fit(make_table(y=[1.0, 0.0, 1.0, 1.0]))

    assert fit.summary()["task"] == task
    assert predict_next(fit) == pytest.approx([expected])


def test_binomial_family_treats_numbers_as_classes():
    fit = make_workflow(family="binomial").fit(make_table(y=[5, 7, 7, 7]))

    assert fit.predict(pl.DataFrame({"t": [9]})).row(0) == pytest.approx((9, 7, 0.25, 0.75))
