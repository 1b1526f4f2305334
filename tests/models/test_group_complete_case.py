"""In a panel, runs of nulls bias neither coefficients nor later predictions."""

from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from tables import assert_close, solve_least_squares

import upweight as uw

pytestmark = pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")
TIME, GROUP = pl.col("t"), pl.col("g")
WORKFLOW = uw.Workflow("t", "y", group="g", per_group=True)


def make_panel(is_null):
    """Return 3 groups of 320 rows, where y = 2x + z + N(0, 1) and x is a random walk."""
    rng, (time, group) = np.random.default_rng(0), np.divmod(np.arange(960), 3)
    x, (z, noise) = 3 * rng.normal(size=(320, 3)).cumsum(0).ravel(), rng.normal(size=(2, 960))
    rows = pl.DataFrame({"t": time, "g": group, "x": x, "z": z, "y": 2 * x + z + noise})
    return rows.with_columns(x=pl.when(~is_null).then("x"))


@pytest.mark.parametrize(
    "is_null",
    [
        TIME.is_between(288, 299),
        TIME.is_between(100, 280),
        TIME.is_between(200, 299) & (GROUP == 1),
    ],
    ids=["final rows", "long run", "one group"],
)
def test_run_of_nulls_biases_neither_slopes_nor_predictions(is_null):
    rows = make_panel(is_null)

    fit = WORKFLOW.fit(rows[:900])

    assert ((fit.predict(rows[900:])["prediction"] - rows["y"][900:]) ** 2).mean() ** 0.5 < 1.3
    assert_allclose(fit.coefficients().filter(term="x")["estimate"], 2, atol=0.05)


@pytest.mark.parametrize("is_null", [TIME < 150, (TIME < 150) & (GROUP == 1)], ids=["all", "one"])
def test_late_feature_has_slopes_of_least_squares_on_complete_rows(is_null):
    rng, (time, group) = np.random.default_rng(0), np.divmod(np.arange(900), 3)
    z, change, noise = rng.normal(size=(3, 900))
    x = 5 + z + 0.5 * change
    rows = pl.DataFrame({"t": time, "g": group, "x": x, "z": z, "y": 2 * x + z + noise})
    rows = rows.with_columns(x=pl.when(~is_null).then("x"))

    actual = WORKFLOW.fit(rows).coefficients().filter(g=1)["estimate"]

    complete = rows.filter(g=1).drop_nulls()
    assert_allclose(
        actual[1:], solve_least_squares(complete["x", "z"], complete["y"])[1:], atol=0.05
    )


@pytest.mark.parametrize(("start", "stop"), [(145, 150), (130, 150), (50, 130)])
def test_run_of_nulls_in_one_group_of_pooled_model_keeps_its_predictions(start, stop):
    errors, (time, group) = [], np.divmod(np.arange(4800), 30)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x, level = rng.normal(size=(2, 160, 30)).cumsum(1).reshape(2, -1)
        rows = pl.DataFrame({"t": time, "g": group, "x": x, "y": rng.normal(2 * x + 0.1 * level)})
        train, test = rows.filter(TIME < 150), rows.filter(TIME >= 150, g=1)
        is_null = TIME.is_between(start, stop) & (GROUP == 1)
        fits = (
            uw.Workflow("t", "y", group="g").fit(table)
            for table in (train.with_columns(x=pl.when(~is_null).then("x")), train.filter(~is_null))
        )
        errors.append([((fit.predict(test)["prediction"] - test["y"]) ** 2).mean() for fit in fits])

    assert np.sqrt(np.divide(*np.mean(errors, axis=0))) < 1.05


def test_group_without_feature_keeps_its_coefficients():
    rows = make_panel((GROUP == 2) | TIME.is_between(100, 110))
    rows = rows.with_columns(y=pl.when(GROUP == 2).then(5 * pl.col("z")).otherwise("y"))

    estimate = WORKFLOW.fit(rows).coefficients().filter(g=2, term="z")["estimate"].item()

    assert estimate == pytest.approx(5, abs=0.05)


def test_fit_saved_during_run_of_nulls_equals_refit(tmp_path):
    kind = pl.when(TIME == 105).then(pl.lit("rare")).otherwise(pl.lit("usual"))
    rows = make_panel(TIME.is_between(100, 120)).with_columns(kind=kind)
    fit = WORKFLOW.fit(rows[:270])

    for start, stop in pairwise([270, 303, 330, 360, 450]):
        fit.update(rows[start:stop]).save(tmp_path / "a.fit")
        fit, expected = uw.load(tmp_path / "a.fit"), WORKFLOW.fit(rows[:stop])
        assert_close(fit.predict(rows[stop:480], 0.9), expected.predict(rows[stop:480], 0.9), 1e-7)
        assert_close(fit.coefficients(), expected.coefficients(), 1e-7)


@pytest.mark.parametrize("third_class_time", [0, 110, 150])
def test_class_added_during_run_of_nulls_equals_refit(third_class_time):
    is_third = (third_class_time <= TIME) & (pl.col("z") > 1)
    labels = pl.when(is_third).then(2).otherwise(pl.col("y") > 2 * pl.col("x").fill_null(0))
    rows = make_panel(TIME.is_between(100, 120)).with_columns(y=labels.cast(pl.String))
    workflow = uw.Workflow("t", "y", group="g", per_group=True, task="classification")

    fit = workflow.fit(rows[:315]).update(rows[315:345]).update(rows[345:600])

    assert_close(fit.predict(rows[600:630]), workflow.fit(rows[:600]).predict(rows[600:630]), 1e-6)


def test_scattered_nulls_keep_their_rows():
    rng, (time, group) = np.random.default_rng(0), np.divmod(np.arange(2400), 6)
    x = rng.normal(size=(2400, 5))
    y = x.sum(axis=1) + rng.normal(size=2400) + 0.15 * rng.normal(size=(400, 6)).cumsum(0).ravel()
    is_null = rng.random(x.shape) < 0.3
    rows = pl.DataFrame(np.where(is_null, np.nan, x)).with_columns(t=time, g=group, y=y)

    predictions = uw.backtest(WORKFLOW, rows.fill_nan(None), start=200).predictions["prediction"]

    errors = (predictions.to_numpy() - y[1200:])[~is_null[1200:].any(axis=1)]
    assert np.sqrt(np.mean(errors**2)) < 1.25
