"""Quantiles of workflows, against the true quantiles of simulated targets."""

from copy import deepcopy

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import stats

import upweight as uw

PROBABILITIES = np.array([0.05, 0.5, 0.95])
NAMES = ["quantile_5", "quantile_50", "quantile_95"]
WORKFLOW = uw.Workflow("t", "y")


def make_series(y, rows_per_time=1, **columns):
    return pl.DataFrame({"t": np.arange(len(y)) // rows_per_time, "y": y, **columns})


def compute_pinball_loss(y, quantiles):
    excess = y[:, None] - quantiles
    return np.maximum(PROBABILITIES * excess, (PROBABILITIES - 1) * excess).mean()


def compute_group_coverage(workflow, panel):
    rows = uw.backtest(workflow, panel, level=0.9).predictions
    return rows.group_by("g").agg(pl.col("actual").is_between("lower", "upper").mean())["actual"]


@pytest.mark.parametrize("model", ["linear", "blend"])
def test_quantiles_are_skewed_and_follow_features(model):
    rng = np.random.default_rng(0)
    is_promoted = rng.random(12_000) < 0.2
    y = 100 + 50 * is_promoted + np.where(is_promoted, 40, 5) * rng.exponential(size=12_000)
    frame, workflow = (
        make_series(y, 10, is_promoted=is_promoted),
        uw.Workflow("t", "y", model=model),
    )
    predictions = uw.backtest(workflow, frame, quantiles=[0.1, 0.95]).predictions
    for rows in predictions.with_columns(is_promoted=is_promoted[6000:]).partition_by(
        "is_promoted"
    ):
        assert_allclose((rows["actual"] <= rows["quantile_10"]).mean(), 0.1, atol=0.035)
        assert_allclose((rows["actual"] <= rows["quantile_95"]).mean(), 0.95, atol=0.025)


DISTRIBUTIONS = {
    "spread without a change in the mean": ("gaussian", lambda x: stats.norm(0, np.exp(0.7 * x))),
    "overdispersed counts": ("poisson", lambda x: stats.nbinom(3, 3 / (3 + np.exp(1 + x)))),
    "rare counts": ("poisson", lambda x: stats.poisson(0.3 * np.exp(x))),
    "positive amounts": ("gamma", lambda x: stats.gamma(2, scale=np.exp(x))),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_pinball_loss_is_close_to_that_of_true_quantiles(name):
    (family, make_distribution), rng = DISTRIBUTIONS[name], np.random.default_rng(1)
    x = rng.normal(size=8000)
    y = make_distribution(x).rvs(random_state=rng)
    workflow = uw.Workflow("t", "y", family=family)
    result = uw.backtest(workflow, make_series(y, 10, x=x), quantiles=PROBABILITIES)
    actual = result.predictions[NAMES].to_numpy()
    expected = make_distribution(x[4000:, None]).ppf(PROBABILITIES)
    loss = compute_pinball_loss(y[4000:], actual)
    assert loss < 1.05 * compute_pinball_loss(y[4000:], expected)
    assert (np.diff(actual) >= 0).all()
    assert family == "gaussian" or actual.min() >= 0
    scores = result.scores().row(0, named=True)
    assert scores["pinball_loss"] == pytest.approx(loss)
    assert scores["coverage_quantile_95"] == pytest.approx(np.mean(y[4000:] <= actual[:, 2]))


def test_count_quantiles_are_whole_numbers_that_follow_exposure():
    rng = np.random.default_rng(2)
    exposure = np.exp(rng.uniform(-1, 4, 4000))
    frame = make_series(rng.poisson(2 * exposure), 10, exposure=exposure)
    fit = uw.Workflow("t", "y", family="poisson", exposure="exposure").fit(frame)
    new = pl.DataFrame({"t": 400, "exposure": [0.5, 5.0, 40.0]})
    actual = fit.predict(new, quantiles=PROBABILITIES)[NAMES].to_numpy()
    assert (actual % 1 == 0).all()
    expected = stats.poisson(2 * new["exposure"].to_numpy()[:, None]).ppf(PROBABILITIES)
    assert_allclose(actual, expected, atol=1, rtol=0.03)


def test_poisson_quantiles_are_not_rounded_after_fractional_label():
    y = np.random.default_rng(3).poisson(5, 400).astype(float)
    y[300] += 0.5
    workflow = uw.Workflow("t", "y", family="poisson")
    actual = uw.backtest(workflow, make_series(y), quantiles=0.9).predictions["quantile_90"]
    assert (actual % 1 == 0).to_list() == [True] * 101 + [False] * 99


def test_tweedie_quantiles_within_mass_at_zero_are_zero():
    rng = np.random.default_rng(4)
    y = (rng.random(4000) < 0.3) * rng.exponential(100, 4000)
    fit = uw.Workflow("t", "y", family="tweedie").fit(make_series(y, 10))
    actual = fit.predict(pl.DataFrame({"t": [400]}), quantiles=PROBABILITIES)[NAMES].row(0)
    assert actual == pytest.approx((0, 0, 100 * np.log(6)), rel=0.25)


@pytest.mark.parametrize("per_group", [False, True])
@pytest.mark.parametrize("mean_per_scale", [10, 0])
def test_intervals_cover_each_group_of_unequal_scale(per_group, mean_per_scale):
    rng = np.random.default_rng(0)
    scale, x = np.exp(np.sort(rng.normal(size=50))), rng.normal(size=(400, 50))
    y = scale * (mean_per_scale + rng.normal(size=x.shape)) + x
    panel = make_series(y.ravel(), 50, x=x.ravel(), g=np.tile(np.arange(50), 400))
    workflow = uw.Workflow("t", "y", group="g", per_group=per_group)
    assert compute_group_coverage(workflow, panel).is_between(0.8, 0.98).all()


@pytest.mark.parametrize("rows_per_time", [1, 20])
@pytest.mark.parametrize("change", ["jump", "fall", "growth"])
def test_coverage_holds_when_scale_changes(change, rows_per_time):
    age = np.linspace(0, 1, 6000)
    size = {"jump": 1 + 4 * (age > 0.55), "fall": 5 - 4 * (age > 0.55), "growth": np.exp(4 * age)}
    frame = make_series(np.random.default_rng(5).normal(size=6000) * size[change], rows_per_time)
    coverage = uw.backtest(WORKFLOW, frame, level=0.9).scores()["coverage"][0]
    assert coverage == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("row_count", [3, 8, 30, 500])
def test_quantiles_never_cross_at_any_lead(row_count):
    y = np.random.default_rng(row_count).exponential(size=row_count).cumsum()
    new = pl.DataFrame({"t": row_count + np.array([-2, 0, 5, 40, 3000])})
    probabilities = [1e-6, *np.linspace(0.01, 0.99, 99), 1 - 1e-6]
    with pytest.warns(uw.UpweightWarning, match="before the last label"):
        actual = WORKFLOW.fit(make_series(y)).predict(new, quantiles=probabilities)
    assert (np.diff(actual.drop("t", "prediction").to_numpy()) >= 0).all()


def test_level_equals_pair_of_quantiles_and_prediction_changes_no_state():
    fit = WORKFLOW.fit(make_series(np.random.default_rng(6).exponential(size=300)))
    new, before = pl.DataFrame({"t": [300, 320]}), deepcopy(fit.learner.calibrator)
    expected = fit.predict(new, quantiles=[0.9, 0.3, 0.1])["quantile_10", "quantile_90"]
    assert_allclose(fit.predict(new, level=0.8)["lower", "upper"], expected)
    assert_allclose(fit.learner.calibrator.bin_weights, before.bin_weights, rtol=0)
    assert fit.learner.calibrator.row_scale.pooled == before.row_scale.pooled


def test_interval_is_bounded_after_single_outlier():
    y, widths = np.random.default_rng(7).normal(size=4000), []
    for outlier in 0, 300:
        y[2999] = outlier
        fit = uw.Workflow("t", "y", decay=None).fit(make_series(y[:3020], 20))
        row = fit.predict(pl.DataFrame({"t": [151]}), level=0.9)
        widths.append((row["upper"] - row["lower"]).item())
    assert widths[1] < 1.3 * widths[0]


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_quantiles_are_equal_in_chunks_after_updates_and_after_loading(family, tmp_path):
    rng = np.random.default_rng(8)
    x, group = rng.normal(size=1500), np.tile(np.arange(5), 300)
    frame = make_series(rng.poisson(np.exp(x / 2 + group / 2)), 5, x=x, g=group)
    workflow, options = uw.Workflow("t", "y", group="g", family=family), {"quantiles": [0.2, 0.9]}
    expected = uw.backtest(workflow, frame, **options).predictions
    uw.backtest(workflow, frame, chunk_rows=170, output=tmp_path / "rows.parquet", **options)
    assert_frame_equal(pl.read_parquet(tmp_path / "rows.parquet"), expected)
    workflow.fit(frame[:700]).save(tmp_path / "model.fit")
    fit = uw.load(tmp_path / "model.fit").update(frame[700:-5])
    assert_frame_equal(fit.predict(frame[-5:], **options), expected[-5:].drop("model", "actual"))


@pytest.mark.parametrize("quantiles", [0, 1, [0.5, 95], -0.1, float("nan"), "0.9"])
def test_quantile_outside_unit_interval_is_rejected(quantiles):
    message = "pass quantiles=0.95" if quantiles == [0.5, 95] else "quantiles.*between 0 and 1"
    with pytest.raises(uw.UpweightError, match=message):
        uw.backtest(WORKFLOW, make_series(np.arange(50.0)), quantiles=quantiles)


def test_coverage_holds_when_label_delay_makes_residuals_overlap():
    noise = np.random.default_rng(9).normal(size=20_000)
    frame = make_series(np.convolve(noise, np.ones(24), "valid"))
    result = uw.backtest(uw.Workflow("t", "y", decay=None, label_delay=24), frame, level=0.9)
    assert result.scores()["coverage"][0] == pytest.approx(0.9, abs=0.025)
