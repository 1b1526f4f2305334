"""The paths that make large predictions fast give the results of the general ones."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import upweight as uw
from upweight.models import group_prediction
from upweight.models.linear import LinearModel
from upweight.numerics.column_views import ColumnViews
from upweight.pipeline import direct_prediction, explanation, explanation_table, querying

TARGETS = {
    "gaussian": pl.col("y"),
    "binomial": pl.col("y") > 0,
    "multinomial": (pl.col("y").round() % 3).cast(pl.String),
    "poisson": (pl.col("y") / 3).exp().round(),
}


def simulate_table(row_count, first_time=0):
    rng = np.random.default_rng(first_time)
    x, time = rng.normal(size=(row_count, 3)), first_time + np.arange(row_count)
    y = x[:, 0] * (1 + time / 100) - x[:, 1] + rng.normal(size=row_count)
    return pl.DataFrame(x, list("abc")).with_columns(t=time, y=y.clip(-8, 8))


@pytest.mark.filterwarnings("ignore:In the rows to predict")
@pytest.mark.parametrize("family", TARGETS)
@pytest.mark.parametrize(("row_count", "decay"), [(1, "auto"), (9, 50), (77, "auto")])
def test_direct_prediction_equals_encoded_prediction(family, row_count, decay, monkeypatch):
    fit = uw.Workflow("t", "y", family=family, decay=decay).fit(
        simulate_table(200).with_columns(TARGETS[family])
    )
    new = simulate_table(row_count, 200)
    extreme = new.with_columns(new["a"].clone().scatter(row_count - 1, 1e4))
    missing = new.with_columns(new["b"].clone().scatter(0, None))
    assert direct_prediction.find_direct_model(fit.learner)

    actual = [fit.predict(rows) for rows in (new, extreme, missing)]
    with pytest.raises(uw.UpweightError, match="infinite"):
        fit.predict(new.with_columns(new["c"].clone().scatter(0, np.inf)))

    monkeypatch.setattr(direct_prediction, "find_direct_model", lambda _: None)
    for table, rows in zip(actual, (new, extreme, missing), strict=True):
        assert_frame_equal(table, fit.predict(rows), rel_tol=1e-12, abs_tol=0)


@pytest.mark.parametrize("row_count", [1, 7, 8, 31, 32, 45])
@pytest.mark.parametrize("lower", [-1.0, 0.5])
def test_column_views_find_any_value_outside_the_bounds(row_count, lower):
    bounds = np.full(2, lower), np.full(2, 2.0)
    assert ColumnViews.from_arrays(list(np.ones((2, row_count))), row_count).is_inside(*bounds)
    for row in range(row_count):
        for value in np.nan, -3.0, np.inf:
            columns = np.ones((2, row_count))
            columns[1, row] = value
            assert not ColumnViews.from_arrays(list(columns), row_count).is_inside(*bounds)


@pytest.mark.filterwarnings("ignore:In the rows to predict")
def test_parts_and_blocks_change_no_result(monkeypatch):
    fit = uw.Workflow("t", "y").fit(simulate_table(200))
    new = simulate_table(100, 200).with_columns(b=pl.when(pl.col("t") != 270).then("b"))
    expected = fit.predict(new, 0.9), fit.explain_predictions(new)

    monkeypatch.setattr(querying, "_MIN_PART_ROWS", 16)
    monkeypatch.setattr(explanation_table, "_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(explanation_table, "_MIN_BLOCK_ROWS", 30)

    with pytest.warns(uw.UpweightWarning, match="1 missing value"):
        assert_frame_equal(fit.predict(new, 0.9), expected[0], rel_tol=1e-12)
    assert_frame_equal(fit.explain_predictions(new), expected[1], rel_tol=1e-9)
    assert fit.explain_predictions(new.to_pandas()).dtypes.equals(expected[1].to_pandas().dtypes)


@pytest.mark.filterwarnings("ignore:1 group had no label")
def test_sorting_by_group_changes_no_result(monkeypatch):
    workflow = uw.Workflow("t", "y", group="g", per_group=True)
    fit = workflow.fit(simulate_table(200).with_columns(g=pl.col("t") % 4))
    new = simulate_table(70, 200).with_columns(g=pl.col("t") % 5)
    expected = fit.predict(new, 0.9)

    monkeypatch.setattr(querying, "_MIN_SORTED_GROUP_COUNT", 1)
    monkeypatch.setattr(querying, "_MIN_PART_ROWS", 16)

    assert_frame_equal(fit.predict(new, 0.9), expected, rel_tol=1e-12)


@pytest.mark.filterwarnings("ignore:.*(had no label|came before the last label)")
@pytest.mark.parametrize("first_time", [150, 200])
def test_combined_group_coefficients_equal_block_loop(first_time, monkeypatch):
    group = pl.when(pl.col("t") < 190).then(pl.col("t") % 2).otherwise(2)  # the last is young
    fit = uw.Workflow("t", "y", group="g", per_group=True).fit(
        simulate_table(200).with_columns(g=group)
    )
    new = simulate_table(90, first_time).with_columns(g=pl.col("t") % 4)
    expected = fit.predict(new)

    monkeypatch.setattr(group_prediction, "_MIN_QUERY_COUNT", 1)
    monkeypatch.setattr(LinearModel, "_run_ensemble", None)

    assert_frame_equal(fit.predict(new), expected, rel_tol=1e-11, abs_tol=0)


def test_infinite_value_is_reported_with_its_index_in_the_frame():
    fit, new = uw.Workflow("t", "y").fit(simulate_table(200)), simulate_table(300_000, 200)

    with pytest.raises(uw.UpweightError, match="row 299,000"):
        fit.predict(new.with_columns(new["b"].clone().scatter(299_000, np.inf)))


@pytest.mark.parametrize("options", [{}, {"group": "g", "per_group": True}, {"decay": 30}])
def test_contributions_from_slopes_equal_shapley_values(options, monkeypatch):
    columns = {"g": pl.col("t") % 2, "k": (pl.col("t") % 3).cast(pl.String)}
    fit = uw.Workflow("t", "y", **options).fit(simulate_table(300).with_columns(**columns))
    new = simulate_table(60, 300).with_columns(**columns)
    actual = fit.explain_predictions(new)["contribution"]

    monkeypatch.setattr(explanation, "_SUM_TOLERANCE", -1.0)

    assert_allclose(actual, fit.explain_predictions(new)["contribution"], atol=1e-9)
