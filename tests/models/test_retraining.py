"""Retrained models (trees, blends and estimators): causality, invariance and accuracy."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from sklearn.linear_model import LogisticRegression, Ridge

import upweight as uw
from upweight.pipeline import learner


def make_panel(target_kind="regression", times=60, seed=0):
    """Return three groups with a drifting slope. One category and one class appear late."""
    rng = np.random.default_rng(seed)
    t, shop = np.arange(times).repeat(3), np.tile(["a", "b", "c"], times)
    x, z = rng.normal(size=(2, len(t)))
    y = np.abs(x) + z * (t / times - 0.5) * 4 + (shop == "a") + 0.3 * rng.normal(size=len(t))
    labels = {
        "regression": y,
        "binary": y > 1,
        "multiclass": np.where((y > 2) & (t > 0.8 * times), "boom", np.where(y > 1, "up", "down")),
    }
    sky = np.where(t > 0.85 * times, "fog", rng.choice(["sun", "rain"], len(t)))
    return pl.DataFrame(
        {"t": t, "shop": shop, "x": x, "z": z, "sky": sky, "y": labels[target_kind]}
    )


def make_workflow(model, target_kind, decay, **options):
    if model == "estimator":
        model = Ridge() if target_kind == "regression" else LogisticRegression()
    return uw.Workflow("t", "y", group="shop", model=model, decay=decay, **options)


def run_backtest(workflow, rows, target_kind, start=30):
    level = 0.8 if target_kind == "regression" else None
    return uw.backtest(workflow, rows, start=start, level=level).predictions


def assert_frames_close(first, second):
    assert_frame_equal(first, second, rel_tol=1e-6, abs_tol=1e-7)


CASES = [
    ("estimator", "regression", "auto", {"label_delay": 3}),
    ("estimator", "regression", uw.Window(20), {"steps": [uw.steps.PCA(components=1)]}),
    ("estimator", "regression", "auto", {"per_group": True}),
    ("estimator", "multiclass", "auto", {}),
    ("estimator", "binary", 10, {}),
    ("trees", "regression", "auto", {"steps": [uw.steps.Normalize()]}),
    ("trees", "multiclass", None, {}),
    ("trees", "binary", "auto", {}),
    ("blend", "regression", "auto", {}),
    ("blend", "regression", uw.LinearDecay(40), {}),
    ("blend", "binary", 10, {"per_group": True}),
    ("blend", "multiclass", "auto", {}),
]
parametrize_models = pytest.mark.parametrize(
    ("model", "target_kind", "decay", "options"), CASES, ids=str
)


@parametrize_models
def test_backtest_has_no_look_ahead(model, target_kind, decay, options):
    workflow, rows = make_workflow(model, target_kind, decay, **options), make_panel(target_kind)
    expected = run_backtest(workflow, rows, target_kind).filter(pl.col("t").is_between(35, 45))
    other = make_panel(target_kind, seed=1)["y"]
    altered = rows.with_columns(y=pl.when(pl.col("t") < 45).then("y").otherwise(other))
    actual = run_backtest(workflow, altered.filter(pl.col("t") <= 45), target_kind, start=35).drop(
        "actual"
    )
    assert_frames_close(expected.select(actual.columns), actual)
    if target_kind == "multiclass":
        assert expected["probability_boom"].max() < 1e-9


@parametrize_models
def test_backtest_is_independent_of_row_order_time_unit_threads_and_batches(
    model, target_kind, decay, options, monkeypatch
):
    rows = make_panel(target_kind).with_columns(w=1.0 + pl.col("t") % 2)
    first = run_backtest(
        make_workflow(model, target_kind, decay, importance="w", **options), rows, target_kind
    )
    monkeypatch.setenv("UPWEIGHT_THREADS", "1")
    monkeypatch.setattr(learner, "_BATCH_ELEMENTS", 400)
    unit = 8 if decay in ("auto", None) and "label_delay" not in options else 1
    other = rows.sample(fraction=1, shuffle=True, seed=2).with_columns(
        pl.col("t") * unit, pl.col("w") / 1024
    )
    second = run_backtest(
        make_workflow(model, target_kind, decay, importance="w", **options),
        other,
        target_kind,
        30 * unit,
    )
    assert_frames_close(first.drop("t"), second.sort("t", "shop").drop("t"))


@parametrize_models
def test_loaded_fit_predicts_identically(model, target_kind, decay, options, tmp_path):
    rows, level = make_panel(target_kind), 0.8 if target_kind == "regression" else None
    fit = make_workflow(model, target_kind, decay, **options).fit(rows[:165])
    fit.save(tmp_path / "fit")
    loaded = uw.load(tmp_path / "fit")
    predicted = fit.predict(rows[165:], level)
    assert_frame_equal(predicted, loaded.predict(rows[165:], level))
    assert predicted.null_count().sum_horizontal().item() == 0
    assert str(loaded) == str(fit)
    if target_kind != "regression":
        assert_allclose(predicted.select("^probability_.*$").sum_horizontal(), 1)


@pytest.mark.parametrize("model", ["estimator", "trees"])
@pytest.mark.parametrize("target_kind", ["regression", "binary"])
def test_backtest_matches_exactly_one_earlier_fit(model, target_kind):
    workflow, rows = (
        make_workflow(model, target_kind, 40, features=["x", "z"]),
        make_panel(target_kind),
    )
    column = "prediction" if target_kind == "regression" else "probability_true"
    actual = run_backtest(workflow, rows, target_kind).filter(t=45)[column]
    matches = [
        stop
        for stop in range(34, 49)
        if np.allclose(
            workflow.fit(rows.filter(pl.col("t") < stop)).predict(rows.filter(t=45))[column], actual
        )
    ]
    assert len(matches) == 1
    assert matches[0] <= 45


@pytest.mark.parametrize("model", ["estimator", "trees", "blend"])
@pytest.mark.parametrize("decay", ["auto", 10])
def test_undecayed_baseline_matches_model_without_decay(model, decay):
    workflows = [
        replace(make_workflow(model, "regression", each), group=None) for each in (decay, None)
    ]
    every = None if decay == "auto" else 10  # an explicit decay shortens the shared schedule
    decayed, undecayed = (
        dict(uw.backtest(f, make_panel(), every=every).scores()["model", "rmse"].rows())
        for f in workflows
    )
    # Under "auto", the blend's baseline has the derived features, and its own trees.
    tolerance = 0.03 if (model, decay) == ("blend", "auto") else 1e-6
    assert decayed["no decay"] == pytest.approx(next(iter(undecayed.values())), rel=tolerance)
    assert next(iter(decayed.values())) < decayed["no decay"]


def make_stationary_data(size, seed, is_class=False):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(size, 2))
    y = x[:, 0] + np.abs(x[:, 1]) + rng.normal(size=size)
    return pl.DataFrame(
        {"t": np.arange(size), "a": x[:, 0], "b": x[:, 1], "y": y > 1 if is_class else y}
    )


@pytest.mark.parametrize("model", ["estimator", "trees", "blend"])
@pytest.mark.parametrize("target_kind", ["regression", "binary"])
def test_auto_decay_does_no_harm_on_stationary_data(model, target_kind):
    model, ratios = make_workflow(model, target_kind, None).model, []
    for seed in range(12):
        rows = make_stationary_data((30, 80, 200)[seed % 3], seed, target_kind != "regression")
        scores = uw.backtest(uw.Workflow("t", "y", model=model), rows).scores()
        loss = scores["rmse"] if target_kind == "regression" else scores["brier"].sqrt()
        ratios.append(loss[0] / loss.filter(scores["model"] == "no decay")[0])
    assert np.mean(ratios) < 1.005
    assert np.quantile(ratios, 0.95) < 1.03


@pytest.fixture(scope="module")
def nonlinear_data():
    """A cosine of the feature, plus a random walk."""
    rng = np.random.default_rng(0)
    x, level = rng.uniform(-2, 2, 1200), np.cumsum(0.1 * rng.normal(size=1200))
    y = 3 * np.cos(2 * x) + level + 0.2 * rng.normal(size=1200)
    return pl.DataFrame({"t": np.arange(1200), "x": x, "y": y})


def test_recalibration_follows_level_between_trainings(nonlinear_data):
    workflows = {name: uw.Workflow("t", "y", model=name) for name in ("linear", "trees", "blend")}
    workflows["undecayed"] = uw.Workflow("t", "y", model="trees", decay=None)
    rmse = dict(uw.backtest(workflows, nonlinear_data).scores()["model", "rmse"].rows())
    assert rmse["trees"] < 0.5 * rmse["undecayed"]
    assert rmse["blend"] < min(0.9 * rmse["linear"], 0.35 * rmse["undecayed"])


def test_blend_reports_expert_weights(nonlinear_data):
    experts = uw.Workflow("t", "y", model="blend").fit(nonlinear_data).experts().filter(lead=1)
    assert experts.filter(pl.col("expert").str.ends_with("trees"))["share"].sum() > 0.8
    assert_allclose(experts.group_by("stage").agg(pl.col("share").sum())["share"], 1)


def test_fit_loaded_without_rows_recalibrates(nonlinear_data, tmp_path):
    uw.Workflow("t", "y", model="blend").fit(nonlinear_data[:600]).save(tmp_path / "fit")
    (tmp_path / "fit.rows").unlink()
    loaded = uw.load(tmp_path / "fit")
    before = loaded.predict(nonlinear_data[650:655])["prediction"]
    updated = loaded.update(nonlinear_data[600:650].with_columns(pl.col("y") + 10))
    after = updated.predict(nonlinear_data[650:651])["prediction"]
    assert after[0] == pytest.approx(nonlinear_data["y"][650] + 10, abs=2)
    assert loaded.predict(nonlinear_data[650:655])["prediction"].equals(before)


def test_update_with_explicit_decay_retrains(nonlinear_data):
    workflow = uw.Workflow("t", "y", model=Ridge(), decay=50)
    fit, new = workflow.fit(nonlinear_data[:600]), nonlinear_data[700:720]
    before = fit.predict(new, 0.9)
    assert_frames_close(
        fit.update(nonlinear_data[600:700]).predict(new, 0.9),
        workflow.fit(nonlinear_data[:700]).predict(new, 0.9),
    )
    assert_frame_equal(fit.predict(new, 0.9), before)


class RecordingRidge(Ridge):
    sizes: list

    def fit(self, X, y, sample_weight=None):
        RecordingRidge.sizes.append(len(y))
        return super().fit(X, y, sample_weight)


def test_explicit_decay_trains_once_until_intervals_are_requested():
    rows, RecordingRidge.sizes = make_stationary_data(3000, 0), []
    fit = uw.Workflow("t", "y", model=RecordingRidge(), decay=2000).fit(rows[:2000])
    fit.predict(rows[2000:])
    assert RecordingRidge.sizes == [2000]
    bounds = fit.predict(rows[2000:], 0.9)
    assert 0.85 < rows[2000:]["y"].is_between(bounds["lower"], bounds["upper"]).mean() < 0.95
    training_count = len(RecordingRidge.sizes)
    fit.predict(rows[2000:], 0.5)
    assert 5 < training_count == len(RecordingRidge.sizes) < 30


def test_auto_decay_ends_with_training_on_all_rows():
    rows, RecordingRidge.sizes = make_stationary_data(500, 0), []
    fit = uw.Workflow("t", "y", model=RecordingRidge()).fit(rows)
    with pytest.warns(uw.UpweightWarning, match="no decay"):
        earlier = fit.predict(rows[:5])["prediction"]
    assert_allclose(earlier, Ridge().fit(rows["a", "b"], rows["y"]).predict(rows[:5]["a", "b"]))


def test_trees_predict_from_few_rows_without_features():
    rows, new = pl.DataFrame({"t": [1, 2, 3], "y": [2.0, 3.0, 7.0]}), pl.DataFrame({"t": [4]})
    trees, blend, linear = (
        uw.Workflow("t", "y", model=model).fit(rows).predict(new)["prediction"][0]
        for model in ("trees", "blend", "linear")
    )
    assert trees == pytest.approx(4)
    assert blend == pytest.approx(linear) and 4 <= linear < 4.1  # a warm start favours late rows
