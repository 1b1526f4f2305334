"""Intervals for groups and category levels that have few labels, or none."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import upweight as uw

pytestmark = pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")
KNOWN_COUNT, TIME_COUNT = 30, 60
NORMAL_WIDTH = 3.29  # of a 90% interval, in standard deviations
OPTIONS = {
    "pooled": {"group": "g", "features": ["x"]},
    "per group": {"group": "g", "features": ["x"], "per_group": True},
    "exact per group": {"group": "g", "features": ["x"], "per_group": True, "decay": None},
    "category": {"features": ["x", "name"]},
    "exact category": {"features": ["x", "name"], "decay": 20},
    "trees": {"features": ["x", "name"], "model": "trees", "decay": None},
}


def make_panel(group_deviation=200.0, group_count=150):
    """Return a panel whose groups after the first 30 enter at times 20 to 55."""
    rng = np.random.default_rng(0)
    time, group = np.indices((TIME_COUNT, group_count)).reshape(2, -1)
    effects, (x, noise) = rng.normal(size=group_count), rng.normal(size=(2, len(time)))
    for part in effects[:KNOWN_COUNT], effects[KNOWN_COUNT:]:
        part[:] = (part - part.mean()) / part.std()
    y = 1000 + group_deviation * effects[group] + 10 * x + 5 * noise
    label_count = time - np.where(group < KNOWN_COUNT, 0, 20 + group % 36)
    frame = pl.DataFrame({"t": time, "g": group, "x": x, "y": y, "label_count": label_count})
    return frame.with_columns(name=pl.format("level {}", "g")).filter(pl.col("label_count") >= 0)


def score_intervals(bounds, actual):
    """Return the coverage and the median width."""
    coverage = actual.is_between(bounds["lower"], bounds["upper"]).mean()
    return coverage, (bounds["upper"] - bounds["lower"]).median()


@pytest.mark.parametrize("name", OPTIONS)
def test_backtest_intervals_cover_at_every_label_count(name):
    panel = make_panel()
    result = uw.backtest(uw.Workflow("t", "y", **OPTIONS[name]), panel, start=20, level=0.9)
    rows, counts = result.predictions, panel.filter(pl.col("t") >= 20)["label_count"]
    for low, high, deviation in (0, 0, 200), (1, 2, 5 * 1.75**0.5), (25, 60, 5):
        selected = rows.filter(counts.is_between(low, high))
        coverage, width = score_intervals(selected, selected["actual"])
        assert 0.84 < coverage < 0.97
        if low != 1 or name not in ("trees", "exact per group"):  # these learn more slowly
            assert 0.8 < width / (NORMAL_WIDTH * deviation) < (2 if name == "trees" else 1.3)


@pytest.mark.parametrize("group_deviation", [0, 200])
def test_held_out_groups_have_width_of_their_errors(group_deviation):
    panel, is_known = make_panel(group_deviation), pl.col("g") < KNOWN_COUNT
    workflow = uw.Workflow("t", "y", **OPTIONS["pooled"])
    result = uw.evaluate(workflow, panel.filter(is_known), panel.filter(~is_known), level=0.9)
    coverage, width = score_intervals(result.predictions, result.predictions["actual"])
    assert 0.86 < coverage < 0.96
    assert width == pytest.approx(NORMAL_WIDTH * np.hypot(group_deviation, 5), rel=0.2)


@pytest.mark.parametrize(("role", "old_count"), [("level", 1), ("level", 400), ("group", 200)])
def test_new_levels_that_differ_more_than_old_ones_are_learned_and_covered(role, old_count):
    rng = np.random.default_rng(0)
    effects = np.append(0.3 * rng.normal(size=old_count), 2 * rng.normal(size=100))
    time, level = np.indices((44, max(old_count, 20) + 100)).reshape(2, -1)
    level = (level - max(20 - old_count, 0)).clip(0)
    x, noise = rng.normal(size=(2, len(time)))
    rows = pl.DataFrame(
        {"t": time, "k": level.astype(str), "x": x, "y": x + effects[level] + noise}
    )
    rows = rows.with_columns(is_new=level >= old_count).filter(~pl.col("is_new") | (time >= 40))
    options = {"features": ["x", "k"]} if role == "level" else {"features": ["x"], "group": "k"}

    result = uw.backtest(uw.Workflow("t", "y", **options), rows, start=41, level=0.9)

    actual = result.predictions.filter(rows.filter(pl.col("t") >= 41)["is_new"])
    posterior_variance = np.mean(1 / (np.arange(1, 4) + 1 / 2**2))  # after 1 to 3 labels
    assert ((actual["actual"] - actual["prediction"]) ** 2).mean() < 1.2 * (1 + posterior_variance)
    assert 0.84 < score_intervals(actual, actual["actual"])[0] < 0.95


def test_new_participants_add_variance_of_each():
    rng = np.random.default_rng(0)
    strength, home = rng.normal(size=24), rng.integers(24, size=3000)
    away = (home + rng.integers(1, 24, size=3000)) % 24
    y = (strength[home] - strength[away]) * 50 / strength.std() + rng.normal(size=3000)
    games = pl.DataFrame({"t": np.arange(3000) // 10, "a": home.astype(str), "b": away.astype(str)})
    workflow = uw.Workflow("t", "y", steps=[uw.steps.Matchup("a", "b")])
    new = pl.DataFrame({"t": 300, "a": ["0", "0", "new"], "b": ["1", "new", "other"]})
    bounds = workflow.fit(games.with_columns(y=y)).predict(new, level=0.9)
    expected = NORMAL_WIDTH * np.array([1, 50, 50 * 2**0.5])
    assert_allclose(bounds["upper"] - bounds["lower"], expected, rtol=0.3)


def test_new_group_of_counts_is_covered_at_its_exposure():
    panel, is_known = make_panel(), pl.col("g") < KNOWN_COUNT
    rng = np.random.default_rng(1)
    exposure = rng.uniform(1, 10, len(panel))
    counts = rng.poisson(exposure * np.exp(panel["y"].to_numpy() / 400))
    panel = panel.with_columns(y=counts, years=exposure)
    fit = uw.Workflow("t", "y", family="poisson", exposure="years", **OPTIONS["pooled"]).fit(
        panel.filter(is_known)
    )
    new = panel.filter(~is_known, t=TIME_COUNT - 1).with_columns(t=TIME_COUNT)
    assert 0.85 < score_intervals(fit.predict(new.drop("y"), level=0.9), new["y"])[0] < 0.98


@pytest.mark.parametrize("name", ["pooled", "exact per group", "exact category"])
def test_backtest_quantiles_equal_those_of_loaded_and_updated_fit(name, tmp_path):
    panel, workflow = make_panel(group_count=70), uw.Workflow("t", "y", **OPTIONS[name])
    quantiles, time = [0.05, 0.45, 0.5, 0.55, 0.99], pl.col("t")
    workflow.fit(panel.filter(time < 25)).save(tmp_path / "model.fit")
    fit = uw.load(tmp_path / "model.fit").update(panel.filter(time.is_between(25, 29)))
    columns = pl.selectors.starts_with("quantile")
    actual = fit.predict(panel.filter(t=30).drop("y"), quantiles=quantiles).select(columns)
    result = uw.backtest(workflow, panel, start=20, quantiles=quantiles)
    assert_allclose(actual, result.predictions.filter(t=30).select(columns), rtol=1e-7)
    assert (np.diff(actual.to_numpy()) >= 0).all()


def test_intervals_change_no_score():
    panel, workflow = make_panel(group_count=70), uw.Workflow("t", "y", **OPTIONS["pooled"])
    plain, with_intervals = (uw.backtest(workflow, panel, level=level) for level in (None, 0.9))
    assert_allclose(with_intervals.scores()["rmse"], plain.scores()["rmse"], rtol=1e-9)
    assert_allclose(with_intervals.half_lives["rmse"], plain.half_lives["rmse"], rtol=1e-9)
