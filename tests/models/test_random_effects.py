from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import upweight as uw
from upweight.families.registry import create_family

pytestmark = pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")
WORKFLOW = uw.Workflow("t", "y")
TIME = pl.col("t")


def make_levels(level_count=200, row_count=4000, scale=1.0, confounding=0.0, seed=0):
    """Return a table whose label is 0.5 * x + a level's effect, its predictor and the effects."""
    rng = np.random.default_rng(seed)
    effects, codes = scale * rng.normal(size=level_count), rng.integers(0, level_count, row_count)
    x = rng.normal(size=row_count) + confounding * effects[codes]
    predictor = 0.5 * x + effects[codes]
    columns = {"t": np.arange(row_count) // (row_count // 400), "shop": codes.astype(str), "x": x}
    return pl.DataFrame(columns | {"y": predictor + rng.normal(size=row_count)}), predictor, effects


def compute_backtest_rmse(workflow, frame):
    predictions = uw.backtest(workflow, frame).predictions
    return ((predictions["prediction"] - predictions["actual"]) ** 2).mean() ** 0.5


def compute_bayes_rmse(frame, scale):
    """Score the second half by the posterior mean, given the true slope and variances."""
    residual = pl.col("y") - 0.5 * pl.col("x")
    earlier_sum, earlier_count = residual.cum_sum() - residual, pl.int_range(pl.len())
    estimate = (scale**2 * earlier_sum / (1 + scale**2 * earlier_count)).over("shop")
    return (frame.select(residual - estimate)[len(frame) // 2 :, 0] ** 2).mean() ** 0.5


@pytest.mark.parametrize("scale", [0, 0.3, 1, 100])
@pytest.mark.parametrize("group", [None, "shop"])
def test_learned_prior_is_close_to_bayes(scale, group):
    frame = make_levels(scale=scale)[0]
    actual = compute_backtest_rmse(replace(WORKFLOW, group=group), frame)
    assert actual < 1.02 * compute_bayes_rmse(frame, scale)


def test_category_of_fifty_thousand_levels_is_learned():
    frame = make_levels(50_000, 600_000)[0]
    assert compute_backtest_rmse(WORKFLOW, frame) < 1.01 * compute_bayes_rmse(frame, 1)


@pytest.mark.parametrize("model", ["trees", "blend"])
def test_trees_accept_more_levels_than_they_split_on(model):
    frame = make_levels(3_000, 12_000)[0]
    actual = compute_backtest_rmse(replace(WORKFLOW, model=model), frame)
    assert actual < 1.03 * compute_bayes_rmse(frame, 1)


@pytest.mark.parametrize(
    ("name", "scale"), [("poisson", 1), ("poisson", 3), ("gamma", 3), ("binomial", 1)]
)
def test_effects_under_nonlinear_link_approach_true_deviance(name, scale):
    frame, predictor, _ = make_levels(100, scale=scale)
    family, rng = create_family(name), np.random.default_rng(1)
    mean = family.apply_inverse_link(predictor)
    samples = {
        "poisson": rng.poisson(mean),
        "gamma": rng.gamma(2, mean / 2),
        "binomial": rng.random(4000) < mean,
    }
    y = samples[name]

    result = uw.backtest(replace(WORKFLOW, family=name), frame.with_columns(y=y))

    predicted = result.predictions["probability_true" if name == "binomial" else "prediction"]
    actual, expected = (
        family.compute_deviance(y[2000:].astype(float), values).mean()
        for values in (predicted.to_numpy(), mean[2000:])
    )
    assert actual < 1.15 * expected


@pytest.mark.parametrize("model", ["linear", "trees"])
def test_three_classes_learn_large_category(model):
    frame = make_levels(100, scale=2)[0]
    frame = frame.with_columns(y=np.array(["low", "mid", "high"])[np.digitize(frame["y"], [-1, 1])])
    # The true probabilities score about 0.55, and ignoring the category about 1.05.
    assert uw.backtest(replace(WORKFLOW, model=model), frame).scores()["log_loss"][0] < 0.7


def test_three_classes_list_every_level():
    frame, _, effects = make_levels(100, scale=2)
    frame = frame.with_columns(y=np.array(["low", "mid", "high"])[np.digitize(frame["y"], [-1, 1])])
    terms = dict(
        WORKFLOW.fit(frame)
        .coefficients()
        .filter(pl.col("class") == "high")["term", "estimate"]
        .rows()
    )
    assert np.corrcoef([terms[f"shop_{code}"] for code in range(100)], effects)[0, 1] > 0.9


def test_drifting_effects_approach_kalman_filter():
    rng = np.random.default_rng(0)
    y = 0.3 * rng.normal(size=(200, 60)).cumsum(axis=0) + rng.normal(size=(200, 60))
    shop = np.tile(np.arange(60).astype(str), 200)
    frame = pl.DataFrame({"t": np.arange(200).repeat(60), "shop": shop, "y": y.ravel()})
    steady_variance = (0.09 + (0.09**2 + 4 * 0.09) ** 0.5) / 2
    assert compute_backtest_rmse(WORKFLOW, frame) < 1.03 * (1 + steady_variance) ** 0.5


def test_pooled_model_learns_each_groups_slope():
    frame, _, effects = make_levels(40, scale=0.5)
    frame = frame.with_columns(pl.col("y") + pl.col("x") * effects[::-1][frame["shop"].cast(int)])
    assert compute_backtest_rmse(replace(WORKFLOW, group="shop"), frame) < 1.05


def test_no_decay_baseline_has_static_effects():
    scores = uw.backtest(WORKFLOW, make_levels()[0]).scores()
    assert_allclose(scores["rmse"][1], scores["rmse"][0], rtol=0.01)


@pytest.mark.parametrize("steps", [(), uw.steps.Normalize()], ids=str)
def test_coefficients_adjust_slope_for_levels_and_list_every_level(steps):
    frame, _, effects = make_levels(confounding=1)
    table = replace(WORKFLOW, steps=steps).fit(frame).coefficients()

    rows = table.rows_by_key("term", named=True, unique=True)
    estimates, errors = np.array(
        [
            (rows[f"shop_{code}"]["estimate"], rows[f"shop_{code}"]["std_error"])
            for code in range(200)
        ]
    ).T
    assert len(table) == 202
    # Without the category, the slope would be 1.
    assert_allclose(rows["x"]["estimate"] / (frame["x"].std() if steps else 1), 0.5, atol=0.08)
    assert 0.9 <= np.mean(np.abs(estimates - effects + effects.mean()) < 1.96 * errors) <= 0.99


def test_coefficients_reproduce_predictions_beside_small_category():
    frame = make_levels()[0].with_columns(
        kind=np.random.default_rng(1).choice(["c", "a", "b"], 4000)
    )
    frame = frame.with_columns(pl.col("y") + 10 + 2 * (pl.col("kind") == "c"))
    fit, new = WORKFLOW.fit(frame), frame[:200].with_columns(t=400)

    terms = dict(fit.coefficients().select("term", "estimate").iter_rows())
    expected = [
        terms["(Intercept)"] + terms["x"] * x + terms[f"shop_{shop}"] + terms.get(f"kind_{kind}", 0)
        for x, shop, kind in new.select("x", "shop", "kind").iter_rows()
    ]
    assert_allclose([terms["kind_b"], terms["kind_c"]], [0, 2], atol=0.15)
    assert (fit.predict(new)["prediction"] - pl.Series(expected)).abs().mean() < 0.1


def test_update_after_loading_equals_refit(tmp_path):
    frame = make_levels(1_000)[0]
    WORKFLOW.fit(frame.filter(TIME < 200)).save(tmp_path / "levels.fit")
    updated = uw.load(tmp_path / "levels.fit").update(frame.filter(TIME >= 200))
    new = frame[:100].with_columns(t=400)
    assert_allclose(
        updated.predict(new, 0.9)[:, 1:], WORKFLOW.fit(frame).predict(new, 0.9)[:, 1:], atol=1e-7
    )


def test_identifier_is_rejected():
    frame = make_levels()[0].with_columns(shop=np.arange(4000).astype(str))
    with pytest.raises(uw.LimitError, match="fit each row by itself"):
        WORKFLOW.fit(frame)


def test_many_teams_on_few_rows_match_base_rate():
    ratios, row_count = [], 120
    for seed in range(50, 70):
        rng = np.random.default_rng(seed)
        (home, away), strength = rng.integers(0, 40, (2, row_count)), rng.normal(0, 0.4, 40)
        y = strength[home] - strength[away] + rng.logistic(size=row_count) > 0
        columns = {"home": home.astype(str), "away": away.astype(str), "y": y}
        rows = pl.DataFrame({"t": np.arange(row_count) // 4} | columns)
        known_counts = np.arange(60, row_count) // 4 * 4
        rates = (y.cumsum()[known_counts - 1] + 0.5) / (known_counts + 1)
        actual = uw.backtest(uw.Workflow("t", "y"), rows, start=15).scores()["log_loss"][0]
        ratios.append(actual / -np.log(np.where(y[60:], rates, 1 - rates)).mean())

    assert np.mean(ratios) < 1.015
