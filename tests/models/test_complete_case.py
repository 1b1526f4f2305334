"""Late starts, early ends and runs of nulls bias neither coefficients nor predictions."""

from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from invariants import BATCH_SIZES, override_constants, save_and_load
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from tables import assert_close, get_estimates, solve_least_squares

import upweight as uw

pytestmark = pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")
WORKFLOW = uw.Workflow("t", "y", features=["x", "other"])
# The training rows in which x is null, from each row's relative time and a uniform number.
NULL_PATTERNS = {
    "late start": lambda time, _: time < 0.5,
    "very late start": lambda time, _: time < 0.8,
    "early end": lambda time, _: time >= 0.5,
    "long run": lambda time, _: (time >= 0.3) & (time < 0.7),
    "early gaps": lambda time, uniform: (time < 0.4) & (uniform < 0.7),
}


def make_table(seed, kind, pattern, row_count=200, family="gaussian"):
    """Return training rows with nulls in x, and 50 complete later rows. The mean is 2x + other."""
    rng, size = np.random.default_rng(seed), row_count + 50
    index, (other, noise) = np.arange(size), rng.normal(size=(2, size))
    x = {
        "correlated": other + 0.3 * noise,
        "trend": 20 * index / row_count + noise,
        "panel": 3 * rng.normal(size=10)[index % 10] + noise,
        "independent": noise,
    }[kind]
    mean = 2 * x + other
    y = {
        "gaussian": lambda: mean + 0.5 * rng.normal(size=size),
        "poisson": lambda: rng.poisson(np.exp(3 + mean / 5)),
        "binomial": lambda: rng.logistic(size=size) < mean / 2,
        "multinomial": lambda: (
            (np.outer(mean / 4, [-1, 0, 1]) + rng.gumbel(size=(size, 3))).argmax(1).astype(str)
        ),
    }[family]()
    is_null = NULL_PATTERNS[pattern](index / row_count, rng.random(size)) & (index < row_count)
    time = index // 10 if kind == "panel" else index
    columns = {"t": time, "g": index % 10, "x": np.where(is_null, np.nan, x), "other": other}
    table = pl.DataFrame(columns | {"y": y}, nan_to_null=True)
    return table[:row_count], table[row_count:]


@pytest.mark.parametrize("pattern", NULL_PATTERNS)
@pytest.mark.parametrize("kind", ["correlated", "trend", "panel"])
def test_slopes_and_predictions_match_least_squares_on_complete_rows(kind, pattern):
    workflow = uw.Workflow(
        "t", "y", features=["x", "other"], group="g" if kind == "panel" else None
    )
    differences, errors = [], []
    for seed in range(6):
        train, test = make_table(seed, kind, pattern)
        fit, complete = workflow.fit(train), train.drop_nulls()
        expected = solve_least_squares(complete["x", "other"], complete["y"])
        differences.append(get_estimates(fit)[1:] - expected[1:])
        predictions = expected[0] + test["x", "other"].to_numpy() @ expected[1:]
        predictions = np.array([fit.predict(test)["prediction"], predictions])
        errors.append(((predictions - test["y"].to_numpy()) ** 2).mean(axis=1))

    assert_allclose(np.mean(differences, axis=0), 0, atol=0.06)
    assert np.sqrt(np.divide(*np.mean(errors, axis=0))) < 1.05


@pytest.mark.parametrize("pattern", ["late start", "early end", "long run"])
@pytest.mark.parametrize("family", ["poisson", "binomial", "multinomial"])
def test_glm_slopes_match_maximum_likelihood_on_complete_rows(family, pattern):
    train, _ = make_table(0, "correlated", pattern, 2000, family)
    workflows = (
        uw.Workflow("t", "y", features=["x", "other"], family=family, decay=decay)
        for decay in ("auto", None)
    )
    actual, expected = (
        workflow.fit(rows).coefficients().filter(term="x")
        for workflow, rows in zip(workflows, (train, train.drop_nulls()), strict=True)
    )

    assert ((actual["estimate"] - expected["estimate"]).abs() < expected["std_error"]).all()
    assert_allclose(actual["std_error"], expected["std_error"], rtol=0.5)


def test_late_feature_without_effect_does_not_discard_earlier_rows():
    errors = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(1200, 10))
        table = pl.DataFrame(x).with_columns(t=np.arange(1200), y=x.sum(1) + rng.normal(size=1200))
        late = pl.when(pl.col("t") >= 960).then(rng.normal(size=1200))
        fits = (
            uw.Workflow("t", "y").fit(rows[:1000])
            for rows in (table.with_columns(late=late), table)
        )
        test = table.with_columns(late=late)[1000:]
        errors.append([((fit.predict(test)["prediction"] - test["y"]) ** 2).mean() for fit in fits])

    assert np.sqrt(np.divide(*np.mean(errors, axis=0))) < 1.02


@pytest.mark.parametrize("gap_length", [4, 10, 30])
@pytest.mark.parametrize("row_count", [400, 2500])
def test_short_final_gap_in_persistent_feature_does_not_change_predictions(row_count, gap_length):
    errors, time = [], np.arange(row_count + 10)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = lfilter([1], [1, -0.95], rng.normal(size=len(time)))
        is_null = (time >= row_count - gap_length) & (time < row_count)
        columns = {"t": time, "x": np.where(is_null, np.nan, x), "y": rng.normal(3 * x)}
        table = pl.DataFrame(columns, nan_to_null=True)
        fit = uw.Workflow("t", "y").fit(table[:row_count])
        errors.append(fit.predict(table[row_count:])["prediction"].to_numpy() - 3 * x[row_count:])

    assert np.sqrt(np.mean(np.square(errors))) < 0.5  # the noise has a standard deviation of 1


def make_changing_table():
    """Complete-case models start, restart and end. Columns and a group appear while x is null."""
    rng, time = np.random.default_rng(0), np.arange(700)
    x, other = rng.normal(size=(2, 700)) + 5
    is_null = (time < 6) | ((time >= 300) & (time < 400)) | (time >= 650)
    columns = {
        "t": time,
        "g": np.where(time > 660, 2, time % 2),
        "x": np.where(is_null, np.nan, x),
        "other": np.where(time < 2, np.nan, other),
        "kind": np.where(time % 3, "a", np.where(time < 330, "b", np.where(time < 670, "c", "d"))),
        "y": 2 * x + other + rng.normal(size=700),
    }
    return pl.DataFrame(columns, nan_to_null=True)


def test_updates_and_saved_files_equal_refit_and_backtest():
    table, workflow = make_changing_table(), uw.Workflow("t", "y", group="g")
    predictions = uw.backtest(workflow, table, start=20).predictions
    fit = workflow.fit(table[:4])
    for start, stop in pairwise([4, 6, 7, 140, 320, 350, 420, 680]):
        fit = (
            save_and_load(fit.update(table[start:stop]))
            if stop > 24
            else fit.update(table[start:stop])
        )
        if stop > 24:
            expected = predictions.filter(t=stop)["prediction"]
            assert_allclose(fit.predict(table[stop])["prediction"], expected, rtol=1e-8)

    refit, new = workflow.fit(table[:680]), table[680:].with_columns(x=pl.Series([5.0, None] * 10))
    assert_close(fit.coefficients(), refit.coefficients(), 1e-7)
    assert_close(fit.predict(new, level=0.9), refit.predict(new, level=0.9), 1e-7)
    totals = fit.explain_predictions(new).group_by("row").agg(pl.sum("contribution")).sort("row")
    assert_allclose(totals["contribution"], fit.predict(new)["prediction"], rtol=1e-8)
    assert "omitting those with a missing feature" in fit.summary()["notes"][0]


def test_coefficient_path_equals_fit_at_each_origin():
    table, workflow = make_changing_table(), uw.Workflow("t", "y", features=["x", "other", "kind"])
    path = uw.backtest(workflow, table, start=10).coefficients()
    with override_constants(BATCH_SIZES, 5_000):
        assert_close(
            uw.backtest(workflow, table, start=10).coefficients().drop_nulls(),
            path.drop_nulls(),
            1e-7,
        )

    for time in 30, 200, 360, 690:
        expected = workflow.fit(table[:time]).coefficients().select("term", "estimate").drop_nulls()
        assert_close(path.filter(t=time).select("term", "estimate").drop_nulls(), expected, 1e-7)
