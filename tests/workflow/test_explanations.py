"""`explain_predictions`, coefficients at a lead, and `get_estimator`."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.linear_model import Ridge

import upweight as uw
from upweight.base.errors import ParameterError

pytestmark = pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")


def make_panel(time_count=150, group_count=4):
    rng = np.random.default_rng(0)
    size = time_count * group_count
    group, kind = np.arange(size) % group_count, rng.integers(3, size=size)
    (x, unused), promotion = rng.normal(size=(2, size)), rng.random(size) < 0.1
    signal = 2 * x + 3 * promotion + kind + 2 * group
    return pl.DataFrame(
        {
            "t": np.arange(size) // group_count,
            "store": [f"s{index}" for index in group],
            "x": x,
            "unused": unused,
            "promotion": promotion.astype(int),
            "kind": np.array(list("abc"))[kind],
            "y": signal + 0.3 * rng.normal(size=size),
        }
    )


def sum_contributions(table):
    keys = [name for name in ("row", "class") if name in table.columns]
    return table.group_by(keys).agg(pl.col("contribution").sum()).sort(keys)["contribution"]


def select_term(table, term):
    return table.filter(pl.col("term") == term)["contribution"].to_numpy()


@pytest.mark.parametrize("model", ["linear", "trees", "blend"])
def test_contributions_sum_to_prediction_at_every_lead(model):
    rides = uw.datasets.chicago().tail(600)
    fit = uw.Workflow("date", "ridership", model=model).fit(rides[:-30])
    totals = sum_contributions(fit.explain_predictions(rides[-30:]))
    assert_allclose(totals, fit.predict(rides[-30:])["prediction"], atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decay": 50},
        {"per_group": True},
        {"model": "trees"},
        {"model": "blend"},
        {"model": "blend", "decay": 50},
        {"model": Ridge()},
        {"steps": [uw.steps.Normalize(["x", "unused"])]},
    ],
    ids=str,
)
def test_contributions_recover_simulated_effects(options):
    frame = make_panel()
    fit, new = uw.Workflow("t", "y", group="store", **options).fit(frame[:-80]), frame[-80:]
    table = fit.explain_predictions(new)
    assert_allclose(sum_contributions(table), fit.predict(new)["prediction"], atol=1e-8)
    assert np.abs(select_term(table, "x") - 2 * (new["x"] - frame["x"].mean())).mean() < 0.7
    assert np.abs(select_term(table, "unused")).mean() < 0.4
    promotion = select_term(table, "promotion")
    assert_allclose(promotion[new["promotion"] == 0], 0, atol=1e-9)
    assert 1.5 < promotion[new["promotion"] == 1].mean() < 4


def test_explicit_decay_contribution_is_slope_times_deviation_from_mean():
    frame = make_panel().select("t", "x", "unused", "y")
    fit, new = uw.Workflow("t", "y", decay=30).fit(frame[:-8]), frame[-8:]
    slope = fit.coefficients().filter(term="x")["estimate"].item()
    expected = slope * (new["x"] - frame[:-8]["x"].mean())
    assert_allclose(select_term(fit.explain_predictions(new), "x"), expected)


def test_group_term_carries_level_of_each_group():
    frame = make_panel()
    fit = uw.Workflow("t", "y", group="store", features=["x", "promotion", "kind"]).fit(frame[:-4])
    assert_allclose(
        np.diff(select_term(fit.explain_predictions(frame[-4:]), "(group)")), 2, atol=0.4
    )


@pytest.mark.parametrize("model", ["linear", "trees"])
@pytest.mark.parametrize("breaks", [[5.0], [3.0, 6.0]])
def test_class_contributions_give_probabilities(model, breaks):
    frame = make_panel()
    frame = frame.with_columns(y=np.array(list("zam"))[np.searchsorted(breaks, frame["y"])])
    fit = uw.Workflow("t", "y", group="store", model=model).fit(frame[:-8])
    totals = sum_contributions(fit.explain_predictions(frame[-8:])).to_numpy().reshape(8, -1)
    expected = fit.predict(frame[-8:]).select(pl.col(pl.Float64)).to_numpy()
    actual = softmax(totals, axis=1) if len(breaks) > 1 else expit(totals)
    assert_allclose(actual, expected[:, -actual.shape[1] :], atol=1e-6)


def test_poisson_contributions_sum_to_log_prediction_with_exposure():
    rng = np.random.default_rng(1)
    x, years = rng.normal(size=400), rng.uniform(0.5, 3, 400)
    frame = pl.DataFrame({"t": range(400), "x": x, "years": years, "y": rng.poisson(years * 2**x)})
    fit = uw.Workflow("t", "y", family="poisson", exposure="years").fit(frame[:-9])
    table = fit.explain_predictions(frame[-9:].to_pandas())
    totals = table.groupby("row")["contribution"].sum()
    assert_allclose(np.exp(totals), fit.predict(frame[-9:])["prediction"])


def test_explanation_of_no_rows_or_no_features():
    frame = make_panel().select("t", "y")
    fit = uw.Workflow("t", "y").fit(frame[:-4])
    assert fit.explain_predictions(frame[:0]).shape == (0, 3)
    totals = sum_contributions(fit.explain_predictions(frame[-4:]))
    assert_allclose(totals, fit.predict(frame[-4:])["prediction"])


def test_coefficients_at_lead_match_slope_of_predictions():
    rng = np.random.default_rng(2)
    x, t = rng.normal(size=3000), np.arange(3000)
    y = (2 + np.sin(t / 25)) * x + 0.3 * rng.normal(size=3000)
    fit = uw.Workflow("t", "y").fit(pl.DataFrame({"t": t, "x": x, "y": y})[:2865])
    slopes = [fit.coefficients(lead=lead)["estimate"][1] for lead in (1, 100)]
    for lead, slope in zip((1, 100), slopes, strict=True):
        new = pl.DataFrame({"t": 2864 + lead, "x": [0.0, 1.0]})
        assert slope == pytest.approx(fit.predict(new)["prediction"].diff()[1], abs=0.2)
    assert slopes[0] - slopes[1] > 0.5
    assert fit.summary()["lead"] == 1


@pytest.mark.parametrize(
    ("model", "family"), [("trees", "gaussian"), ("trees", "gamma"), (Ridge(), "gaussian")]
)
def test_exported_estimator_predicts_as_fit_does(model, family):
    frame = make_panel().select("t", "x", "unused", y=pl.col("y") + 100)
    fit = uw.Workflow("t", "y", model=model, family=family, decay=50).fit(frame[:-8])
    actual = fit.get_estimator().predict(frame[-8:].select("x", "unused").to_numpy())
    assert_allclose(actual, fit.predict(frame[-8:])["prediction"])


def test_exported_booster_under_learned_decay_follows_recent_rows():
    x = np.random.default_rng(3).normal(size=800)
    frame = pl.DataFrame({"t": range(800), "x": x, "y": 50 + x * np.repeat([-1, 1], 400)})
    booster = uw.Workflow("t", "y", model="trees").fit(frame).get_estimator()
    assert booster.feature_name() == ["x"]
    assert_allclose(booster.predict([[-1.0], [1.0]]), [49, 51], atol=0.4)


def test_get_estimator_rejects_linear_model():
    with pytest.raises(ParameterError, match="no single booster"):
        uw.Workflow("t", "y").fit(make_panel()).get_estimator()


@pytest.mark.parametrize("features", [[], ["x", "promotion", "kind"]])
def test_forecast_contributions_sum_to_forecast(features):
    frame = make_panel()
    forecaster = uw.Forecaster("t", "y", group="store", horizon=5, features=features)
    fit, future = forecaster.fit(frame[:-20]), frame[-20:].drop("y").sort("store", "t")
    table = fit.explain_predictions(future)
    assert_allclose(sum_contributions(table), fit.predict(future)["prediction"])
    recent = frame[-36:-20].group_by("store").agg(pl.col("y").mean()).sort("store")
    assert_allclose(select_term(table, "(recent level)")[::5], recent["y"])
    if features:
        assert_allclose(select_term(table, "x"), 2 * future["x"], atol=0.8)
