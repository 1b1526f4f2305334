"""Scores, baselines and comparisons agree with independent answers."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats
from scipy.signal import lfilter
from sklearn import metrics

import upweight as uw
from upweight.evaluation.scoring.diebold_mariano import (
    compare_loss_series,
    compute_diebold_mariano,
    select_bandwidth,
)
from upweight.families.gaussian import Gaussian

WORKFLOW = uw.Workflow(time="t", target="y", group="store", features=["x"])


def make_ragged_panel(seed=0):
    """Three stores with gaps and tied rows, shuffled. One opens after the backtest starts."""
    rng = np.random.default_rng(seed)
    rows = pl.DataFrame(
        {
            "t": rng.integers(0, 60, 400),
            "store": rng.choice(["a", "b", "late"], 400),
            "x": rng.normal(size=400),
            "shift": rng.choice(["day", "night"], 400),
            "times": rng.integers(1, 4, 400),
        }
    )
    y = 10 + pl.col("x") + pl.col("t") / 10 + rng.normal(size=400)
    return rows.with_columns(y=y).filter((pl.col("store") != "late") | (pl.col("t") > 40))


def get_model_row(scores, model):
    return scores.row(by_predicate=pl.col("model") == model, named=True)


def compute_reference_baseline(data, row, baseline, delay):
    known = data.filter(pl.col("t") <= row["t"] - delay)
    group_rows = known.filter(pl.col("store") == row["store"])
    cells = (
        (group_rows if group_rows.height else known).group_by("t").agg(pl.col("y").mean()).sort("t")
    )
    t, y = cells["t"].to_list(), cells["y"].to_list()
    if not group_rows.height or baseline == "last value":
        return y[-1]
    if baseline == "first value":
        return y[0]
    if baseline == "drift":
        return y[-1] + (y[-1] - y[-2]) / (t[-1] - t[-2]) * (row["t"] - t[-1]) if t[1:] else y[-1]
    earlier = [row["t"] - 2 * k for k in range(1, 9) if 2 * k >= delay][:4]
    return next((y[t.index(time)] for time in earlier if time in t), y[-1])


@pytest.mark.parametrize("delay", [1, 3])
def test_baselines_read_only_labels_known_at_origin(delay):
    data = make_ragged_panel()
    assert data["t"].n_unique() == 60
    workflow = uw.Workflow(time="t", target="y", group="store", features=["x"], label_delay=delay)
    scores = uw.backtest(workflow, data, start=30).scores(
        baselines=["first value", "drift"], season=2
    )
    rows = data.filter(pl.col("t") >= 30)
    for baseline in ("last value", "first value", "drift", "seasonal"):
        expected = [
            compute_reference_baseline(data, row, baseline, delay)
            for row in rows.iter_rows(named=True)
        ]
        assert get_model_row(scores, baseline)["mae"] == pytest.approx(
            metrics.mean_absolute_error(rows["y"], expected)
        )


def test_scores_by_columns_match_scikit_learn():
    data = make_ragged_panel()
    result = uw.backtest(WORKFLOW, data, start=30)
    rows = data.filter(pl.col("t") >= 30).with_columns(result.predictions["prediction"])
    scores = result.scores(by=["shift", "group"]).filter(pl.col("model") == "linear")
    assert scores.select("shift", "store").equals(rows["shift", "store"].unique().sort(pl.all()))
    for actual in scores.iter_rows(named=True):
        part = rows.filter(shift=actual["shift"], store=actual["store"])
        pair = part["y"], part["prediction"]
        assert actual["rows"] == part.height
        assert actual["rmse"] == pytest.approx(metrics.root_mean_squared_error(*pair))
        assert actual["nrmse"] == pytest.approx(actual["rmse"] / part["y"].mean())
        assert actual["mae"] == pytest.approx(metrics.mean_absolute_error(*pair))
        assert actual["r_squared"] == pytest.approx(metrics.r2_score(*pair))


def test_mase_is_scaled_by_earlier_changes_of_each_group():
    t = np.tile(np.arange(40), 2)
    data = pl.DataFrame({"t": t, "store": np.repeat(["a", "b"], 40), "x": np.sin(t)})
    slope = pl.when(store="a").then(1).otherwise(100)
    data = data.with_columns(y=slope * (pl.col("t") + 2 * (pl.col("t") - 19).clip(0)))
    assert get_model_row(uw.backtest(WORKFLOW, data, start=20).scores(), "last value")["mase"] == 3


def test_scores_by_time_and_by_lead():
    result = uw.backtest(WORKFLOW, make_ragged_panel(), start=30, every=3)
    assert result.scores(by="time")["t"].unique().to_list() == list(range(30, 60))
    assert result.scores(by="lead")["lead"].unique().to_list() == [1, 2, 3]


@pytest.mark.parametrize(("role", "mae"), [("importance", 3), ("frequency", 2)])
def test_holdout_scores_use_only_frequency_weights(role, mae):
    train = pl.DataFrame({"t": range(30), "y": 10.0, "w": 1})
    test = pl.DataFrame({"t": [30, 31], "y": [11.0, 5.0], "w": [3, 1]})
    workflow = uw.Workflow(time="t", target="y", decay=50, **{role: "w"})
    assert uw.evaluate(workflow, train, test).scores()["mae"][0] == pytest.approx(mae)


def test_frequency_weights_score_as_repeated_rows():
    data = make_ragged_panel()
    roles = {"time": "t", "target": "y", "group": "store", "features": ["x"], "decay": 20}
    repeated = data[np.repeat(np.arange(data.height), data["times"])]
    actual = uw.backtest(uw.Workflow(**roles, frequency="times"), data, start=30)
    expected = uw.backtest(uw.Workflow(**roles), repeated, start=30)
    assert_frame_equal(actual.scores(), expected.scores())
    assert_frame_equal(actual.comparisons(), expected.comparisons())


def test_models_are_scored_on_identical_rows():
    rng = np.random.default_rng(1)
    data = pl.DataFrame({"t": range(80), "store": ["a"] * 50 + ["b"] * 30, "y": rng.random(80)})
    workflows = {
        f"lag {rows}": uw.Workflow(
            time="t", target="y", group="store", steps=[uw.steps.Lag("y", rows=rows)]
        )
        for rows in (1, 5)
    }
    result = uw.backtest(workflows, data, start=40)
    assert result.scores()["rows"].unique().to_list() == [35]
    assert result.predictions["model"].unique(maintain_order=True).to_list() == list(workflows)
    unpredicted = [note for note in result.verdict().notes if "history" in note and "pred" in note]
    assert unpredicted == ["Not scored: 5 rows with too little history for a prediction."]


@pytest.mark.parametrize("cuts", [[13], [12, 14]])
def test_class_scores_match_scikit_learn(cuts):
    names = [f"class {k}" for k in range(len(cuts) + 1)]
    data = make_ragged_panel()
    data = data.with_columns(y=pl.Series(names).gather(np.searchsorted(cuts, data["y"])))
    result = uw.backtest(WORKFLOW, data, start=30)
    for (store,), rows in result.predictions.partition_by("store", as_dict=True).items():
        if rows["actual"].n_unique() < len(names):
            continue
        actual = get_model_row(result.scores(by="store").filter(store=store), "linear")
        labels, probabilities = rows["actual"], rows.select(f"probability_{name}" for name in names)
        ranked = probabilities[:, 1] if len(names) == 2 else probabilities
        assert actual["log_loss"] == pytest.approx(metrics.log_loss(labels, probabilities))
        assert actual["brier"] == pytest.approx(metrics.brier_score_loss(labels, probabilities))
        assert actual["accuracy"] == pytest.approx((labels == rows["prediction"]).mean())
        assert actual["auc"] == pytest.approx(
            metrics.roc_auc_score(labels, ranked, multi_class="ovr")
        )
        return
    pytest.fail("No store holds every class.")


def test_class_baselines_are_known_frequencies_and_last_label():
    y = np.random.default_rng(2).random(100) < 0.3
    data = pl.DataFrame({"t": range(100), "x": np.sin(np.arange(100)), "y": y})
    scores = uw.backtest(uw.Workflow(time="t", target="y"), data, start=50).scores()
    frequencies = [y[:t].mean() for t in range(50, 100)]
    assert get_model_row(scores, "majority")["log_loss"] == pytest.approx(
        metrics.log_loss(y[50:], frequencies)
    )
    last = get_model_row(scores, "last label")
    assert last["accuracy"] == pytest.approx(np.mean(y[50:] == y[49:-1]))
    assert last["auc"] == pytest.approx(metrics.roc_auc_score(y[50:], y[49:-1]))
    assert last["log_loss"] is None


@pytest.mark.parametrize("times", [4, 5, 6, 31, 200])
def test_diebold_mariano_matches_statsmodels(times):
    import statsmodels.api as sm

    noise = np.random.default_rng(times).normal(size=times + 2)
    differences = np.convolve(noise, np.ones(3), "valid") + 0.4
    bandwidth = select_bandwidth(differences - differences.mean(), 3)
    options = {"maxlags": bandwidth - 1, "use_correction": False}
    fit = sm.OLS(differences, np.ones(times)).fit(cov_type="HAC", cov_kwds=options)
    expected = fit.tvalues[0] * np.sqrt(1 - bandwidth / times)
    degrees = min(times - 1, round(1.5 * times / bandwidth))
    assert compute_diebold_mariano(differences, 3) == pytest.approx(
        (expected, 2 * stats.t.sf(abs(expected), degrees))
    )


@pytest.mark.parametrize("overlap", [1, 8])
def test_diebold_mariano_keeps_size_with_overlapping_errors(overlap):
    rng = np.random.default_rng(3)
    draws = (np.convolve(rng.normal(size=400), np.ones(overlap), "valid") for _ in range(1000))
    assert (
        0.03 < np.mean([compute_diebold_mariano(draw, overlap)[1] < 0.05 for draw in draws]) < 0.08
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "shfit"}, "Did you mean 'shift'"),
        ({"baselines": "drfit"}, "Did you mean 'drift'"),
        ({"baselines": "seasonal"}, "season=7"),
        ({"season": "7d"}, "whole number"),
    ],
)
def test_scores_rejects_invalid_arguments(arguments, message):
    with pytest.raises(uw.UpweightError, match=message):
        uw.backtest(WORKFLOW, make_ragged_panel()).scores(**arguments)


@pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")
@pytest.mark.parametrize("name", ["x", "other"])
def test_scores_by_treats_nan_as_null(name):
    rows = make_ragged_panel()[:300].with_columns(pl.Series(name, [1.0, 2.0, np.nan, None] * 75))
    expected = uw.backtest(WORKFLOW, rows.fill_nan(None)).scores(by=name)

    assert_frame_equal(uw.backtest(WORKFLOW, rows).scores(by=name), expected)
    assert_frame_equal(
        pl.from_pandas(uw.backtest(WORKFLOW, rows.to_pandas()).scores(by=name)), expected
    )


def make_random_walks(series_count=20):
    return 1000 + np.random.default_rng(0).normal(0, 10, (series_count, 100)).cumsum(axis=1)


def to_panel(values):
    group, t = np.indices(values.shape).reshape(2, -1)
    return pl.DataFrame({"g": group, "t": t, "y": values.ravel()})


def test_panel_mase_is_not_set_by_one_formerly_constant_series():
    values = make_random_walks()
    forecaster = uw.Forecaster("t", "y", group="g", horizon=5)
    expected = uw.backtest(forecaster, to_panel(values[1:])).scores()["mase"]
    values[0, :50] = 0
    values[0, 49] = 0.01

    actual = uw.backtest(forecaster, to_panel(values)).scores()["mase"]
    assert actual.to_list() == pytest.approx(expected.to_list(), rel=0.2)


@pytest.mark.parametrize("chunk_rows", [None, 300])
def test_panel_mase_is_not_set_by_one_series_that_changes_unit(chunk_rows):
    values = make_random_walks(9)
    values[4, 70:] *= 1000
    changes = np.abs(np.diff(values))
    by_series = changes[:, 49:].mean(axis=1) / changes[:, :49].mean(axis=1)
    by_series[4] = max(np.median(by_series), 1)
    result = uw.backtest(uw.Workflow("t", "y", group="g"), to_panel(values), chunk_rows=chunk_rows)

    assert get_model_row(result.scores(), "last value")["mase"] == pytest.approx(by_series.mean())
    assert any("rescaled for 1 group" in note for note in result.verdict().notes)


def test_scores_follow_family_metric_names():
    class DevianceFamily(Gaussian):
        metric_names = ("deviance", "mae")
        verdict_metric = "deviance"

    result = uw.backtest(WORKFLOW, make_ragged_panel())
    actual = replace(result, family=DevianceFamily())

    assert actual.scores().columns == ["model", "rows", "deviance", "mae"]
    assert actual.scores()["deviance"].to_list() == pytest.approx(result.scores()["rmse"] ** 2)
    assert "deviance is" in str(actual)


@pytest.mark.parametrize("correlations", [(0.9, 0.9), (0.99, 0.99), (0, 0.95), (0.9, 0.98)])
def test_loss_comparison_keeps_size_with_persistent_errors(correlations):
    noise = np.random.default_rng(0).normal(size=(2, 400, 1500))
    first, second = (
        (1 - rho**2) * lfilter([1], [1, -rho], each)[:, 500:] ** 2
        for rho, each in zip(correlations, noise, strict=True)
    )
    pairs = list(zip(first, second, strict=True))
    size = np.mean([compare_loss_series(*pair, 1)[1] < 0.05 for pair in pairs])
    plain_size = np.mean([compute_diebold_mariano(a - b)[1] < 0.05 for a, b in pairs])
    assert size < max(plain_size, 0.05) + 0.02
