"""Every step satisfies the invariants of fit, predict, update and backtest."""

from dataclasses import dataclass, replace
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import upweight as uw
from upweight import steps

START = date(2024, 1, 20)
# The small unbalanced panel triggers warnings about short histories and few effective rows.
ignore_warnings = pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")


@dataclass(frozen=True, repr=False)
class AboveMedian(steps.Step):
    columns: steps.Columns
    median: float = 0.0

    def learn(self, rows, frequency):
        return self.changed(median=rows[self.names[0]].median())

    def apply(self, rows):
        return rows.select(above=(pl.col(self.names[0]) - self.median).clip(0))


FIXED = {
    "Calendar": [steps.Calendar(["weekday", "weekend"])],
    "Calendar by default": [steps.Calendar()],
    "Holidays": [steps.Holidays("US")],
    "Seasonal": [steps.Seasonal("7d", order=2)],
    "Log": [steps.Log("a")],
    "Lag by time": [steps.Lag(["y", "a"], ago=["2d", "7d"])],
    "Lag by rows": [steps.Lag("y", rows=[2, 3])],
    "Diff": [steps.Diff(["y", "b"], rows=2)],
    "Rolling": [steps.Rolling("y", over="5d"), steps.Rolling("a", rows=3, statistic="std")],
    "DecayedMean": [steps.DecayedMean(["y", "a"], half_life="3d")],
}
LEARNED = {
    "DropConstant": [steps.DropConstant()],
    "Normalize": [steps.Normalize()],
    "PCA": [steps.Normalize(), steps.PCA(variance=0.8)],
    "PCA of lags": [steps.Lag("y", rows=[2, 3]), steps.PCA(components=2)],
    "Lag of a component": [steps.PCA(components=2), steps.Lag("PC1", rows=1)],
    "user-defined": [AboveMedian("a")],
}
every_step = pytest.mark.parametrize("name", [*FIXED, *LEARNED])
every_decay = pytest.mark.parametrize("decay", ["auto", "20d"])


@pytest.fixture(scope="module")
def data():
    """Three stores with staggered starts and gaps. `late` is constant until after the start."""
    rng = np.random.default_rng(0)
    rows = pl.DataFrame(
        [
            {"t": START + timedelta(day), "store": store}
            for day in range(-90, 12)
            for store, first in {"A": -90, "B": -70, "C": -20}.items()
            if day >= first and rng.random() < 0.93
        ]
    )
    a, b, noise = rng.normal(size=(3, rows.height))
    slope = np.linspace(0, 4, rows.height)
    return rows.with_columns(
        a=np.exp(a / 2),
        b=a + b,
        late=(pl.col("t") > START + timedelta(3)) * pl.Series(b),
        y=slope * a + slope**2 + noise / 2,
    )


def make_workflow(name, decay, **options):
    recipe = (FIXED | LEARNED)[name]
    return uw.Workflow(time="t", target="y", group="store", steps=recipe, decay=decay, **options)


def run_backtest(workflow, rows, **options):
    actual = uw.backtest(workflow, rows, start=START, **options).predictions
    actual = pl.DataFrame(actual).with_columns(pl.col("t").cast(pl.Date)).sort("t", "store")
    assert actual["prediction"].count() > 10
    return actual.drop("actual", "model")


@every_decay
@every_step
@ignore_warnings
def test_later_rows_do_not_change_earlier_predictions(data, name, decay):
    workflow, cutoff = make_workflow(name, decay), START + timedelta(6)
    is_later = pl.col("t") > cutoff
    altered = data.with_columns(
        pl.col("a", "b") * (1 + 50 * is_later), pl.col("y") + 1000 * (pl.col("t") >= cutoff)
    )
    before, after = (
        run_backtest(workflow, data, level=0.8),
        run_backtest(workflow, altered, level=0.8),
    )
    shorter = run_backtest(workflow, data.filter(~is_later), level=0.8)

    assert_frame_equal(before.filter(~is_later), after.filter(~is_later), rel_tol=1e-9)
    assert_frame_equal(before.filter(~is_later), shorter, rel_tol=1e-9)
    assert not before.equals(after)


@pytest.mark.parametrize("delay", [None, "2d"])
@every_decay
@every_step
@ignore_warnings
def test_backtest_equals_refit_at_each_origin(data, name, decay, delay):
    workflow = make_workflow(name, decay, label_delay=delay)
    actual = run_backtest(workflow, data)
    for origin in (START, START + timedelta(4), START + timedelta(9)):
        newest = origin - timedelta(2 if delay else 1)
        unlabelled = data.filter(pl.col("t") > newest, pl.col("t") <= origin).drop("y")
        refit = workflow.fit(data.filter(pl.col("t") <= newest)).predict(unlabelled)
        assert_frame_equal(refit.filter(t=origin), actual.filter(t=origin), rel_tol=1e-7)


@every_step
@ignore_warnings
def test_backtest_ignores_row_order_time_unit_and_frame_library(data, name):
    workflow = make_workflow(name, "auto")
    shuffled = data.sample(fraction=1, shuffle=True, seed=1)
    other = shuffled.with_columns(pl.col("t").cast(pl.Datetime("ns"))).to_pandas()
    assert_frame_equal(run_backtest(workflow, other), run_backtest(workflow, data), rel_tol=1e-7)


@every_decay
@pytest.mark.parametrize("name", FIXED)
@ignore_warnings
def test_update_equals_refit(data, name, decay):
    workflow = make_workflow(name, decay)
    past, new = uw.splits.by_time(data, "t", at=START + timedelta(8))
    first, second = uw.splits.by_time(past, "t", at=START)
    updated = workflow.fit(first).update(second)
    assert_frame_equal(updated.predict(new), workflow.fit(past).predict(new), rel_tol=1e-7)


@every_step
@ignore_warnings
def test_loaded_fit_predicts_identically(data, name, tmp_path):
    past, new = uw.splits.by_time(data, "t", at=START)
    fit = make_workflow(name, "auto").fit(past)
    fit.save(tmp_path / "fit.upw")
    loaded = uw.load(tmp_path / "fit.upw", trusted=[AboveMedian])
    assert_frame_equal(loaded.predict(new), fit.predict(new))


def test_frequency_weights_equal_repeated_rows(data):
    counts = np.random.default_rng(1).integers(1, 5, data.height)
    workflow = make_workflow("PCA", "20d")
    weighted = replace(workflow, frequency="n").fit(data.with_columns(n=counts))
    repeated = workflow.fit(data[np.repeat(np.arange(data.height), counts)])
    assert_frame_equal(weighted.coefficients(), repeated.coefficients(), rel_tol=1e-8)


@ignore_warnings
def test_normalize_ignores_test_rows():
    train = pl.DataFrame({"t": [1, 2, 3], "x": [2, 4, 6], "y": [1.0, 2.0, 4.0]})
    workflow = uw.Workflow(time="t", target="y", steps=[steps.Normalize()], decay=None)
    for x in (100, 1e6):
        rows = pl.concat([train, pl.DataFrame({"t": 4, "x": x, "y": 0.0})], how="vertical_relaxed")
        path = uw.backtest(workflow, rows, start=4).coefficients()
        assert path["estimate"].to_list() == pytest.approx([7 / 3, 1.5])


def test_duplicate_times_are_rejected_only_with_lag():
    rows = pl.DataFrame({"g": "A", "t": [1, 1, 2], "y": [5.0, 7.0, 9.0]})
    workflow = uw.Workflow(time="t", target="y", group="g", decay=1)
    assert workflow.fit(rows).coefficients()["estimate"][0] == pytest.approx((2.5 + 3.5 + 9) / 2)
    with pytest.raises(uw.UpweightError, match="t=1, g='A'"):
        replace(workflow, steps=[steps.Lag("y", rows=1)]).fit(rows)


@ignore_warnings
def test_short_group_is_reported_without_error():
    rows = pl.DataFrame(
        {"g": list("AAAAABB"), "t": [1, 2, 3, 4, 5, 4, 5], "y": [1.0, 2, 5, 3, 5, 7, 8]}
    )
    workflow = uw.Workflow(
        time="t", target="y", group="g", steps=[steps.Lag("y", rows=3)], decay=None
    )
    fit = workflow.fit(rows)
    with pytest.warns(uw.UpweightWarning, match="too little history"):
        actual = fit.predict(pl.DataFrame({"g": ["A", "B"], "t": 6}))["prediction"]

    assert actual.to_list() == pytest.approx([11, None])
    assert "'B'" in str(fit.summary())


@ignore_warnings
def test_null_label_is_excluded_from_lags():
    rows = pl.DataFrame({"t": range(5), "y": [4, 6, None, 10, 12]})
    workflow = uw.Workflow(time="t", target="y", steps=[steps.Lag("y", rows=1)], decay=None)
    assert workflow.fit(rows).coefficients()["estimate"].to_list() == pytest.approx([2, 1])
    with pytest.raises(uw.UpweightError):
        workflow.fit(rows.with_columns(y=pl.lit(None, pl.Float64)))


def test_log_target_predicts_median_on_original_scale():
    workflow = uw.Workflow(time="t", target="y", target_transform="log", decay=None)
    new = pl.DataFrame({"t": [9]})
    flat = workflow.fit(pl.DataFrame({"t": [1, 2, 3], "y": 50})).predict(new, level=0.9)
    assert flat.row(0)[1:] == pytest.approx((50, 50, 50))
    two = workflow.fit(pl.DataFrame({"t": [1, 2], "y": [2, 8]})).predict(new)
    assert two["prediction"][0] == pytest.approx(4)


def test_lag_shorter_than_horizon_is_rejected(data):
    workflow = make_workflow("Lag by time", "auto")
    past, new = uw.splits.by_time(data, "t", at=START)
    with pytest.raises(uw.UpweightError, match="shorter than the horizon"):
        workflow.fit(past).predict(new.drop("y"))
    with pytest.raises(uw.UpweightError, match="shorter than the horizon"):
        uw.backtest(workflow, data, start=START, every="5d")
