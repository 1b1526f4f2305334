"""`model="convex"`, which averages outside forecasts."""

import numpy as np
import polars as pl
import pytest
from invariants import INVARIANTS
from numpy.testing import assert_allclose
from tables import Scenario, ignore_data_warnings

import upweight as uw

NAMES = ["good", "noisy", "biased"]


def make_forecasts(row_count=400, swap_time=np.inf):
    """Return three forecasts of a random walk. The good one and the noisy one swap at one time."""
    rng, t = np.random.default_rng(0), np.arange(row_count)
    y, noise = 100 + rng.normal(size=row_count).cumsum(), rng.normal(size=(3, row_count))
    scale = np.where(t < swap_time, 1, 6)
    forecasts = y + scale * noise[0], y + 6 / scale * noise[1], y + 5 + noise[2]
    return pl.DataFrame({"t": t, "y": y} | dict(zip(NAMES, forecasts, strict=True)))


def make_workflow(**options):
    return uw.Workflow("t", "y", **{"model": "convex"} | options)


def run_mlpol(x, y, half_life):
    """Return each row's prediction from the regrets of all earlier rows."""
    regrets, predictions = np.zeros((0, x.shape[1])), []
    for forecasts, label in zip(x, y, strict=True):
        discounted = regrets * 0.5 ** (np.arange(len(regrets))[::-1, None] / half_life)
        squares = (discounted**2).sum(axis=0) + (discounted**2).max(axis=0, initial=1e-300)
        weights = discounted.sum(axis=0).clip(min=0) / squares
        prediction = np.average(forecasts, weights=weights if weights.any() else None)
        regrets = np.vstack([regrets, (prediction - label) * (prediction - forecasts)])
        predictions.append(prediction)
    return predictions


@pytest.mark.parametrize("decay", [None, 20])
def test_explicit_decay_equals_mlpol_from_the_second_row(decay):
    data = make_forecasts(150)
    actual = uw.backtest(make_workflow(decay=decay), data, start=1).predictions["prediction"]
    expected = run_mlpol(data[NAMES].to_numpy(), data["y"], decay or np.inf)

    assert_allclose(actual, expected[1:])


def test_default_stays_between_the_forecasts_and_follows_a_swap():
    data = make_forecasts(1000, swap_time=500)
    result = uw.backtest(make_workflow(), data, start=1)
    actual, forecasts = result.predictions["prediction"].to_numpy(), data[1:, NAMES].to_numpy()
    errors = actual - data["y"][1:].to_numpy()

    assert (
        (forecasts.min(axis=1) - 1e-9 <= actual) & (actual <= forecasts.max(axis=1) + 1e-9)
    ).all()
    assert errors[:499].std() < 1.15
    assert errors[600:].std() < 1.15


def test_experts_lists_the_weights_that_predict():
    data = make_forecasts()
    fit, new = make_workflow().fit(data[:-1]), data[-1]
    weights = fit.experts().filter(stage="forecasts", lead=1)
    expected = sum(new[name][0] * share for name, share in weights["expert", "share"].rows())

    assert weights["expert"][0] == "good"
    assert fit.predict(new)["prediction"][0] == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:.*missing value")
@pytest.mark.parametrize("decay", ["auto", None])
def test_missing_forecast_is_the_mean_of_the_others(decay):
    data, is_missing = make_forecasts(), pl.col("t") % 7 < 2
    actual, expected = (
        uw.backtest(
            make_workflow(decay=decay),
            data.with_columns(good=pl.when(is_missing).then(value).otherwise("good")),
        ).predictions["prediction"]
        for value in (None, (pl.col("noisy") + pl.col("biased")) / 2)
    )

    assert_allclose(actual, expected)


@pytest.mark.parametrize(
    "options", [{}, {"decay": 25, "label_delay": 3}, {"group": "store", "per_group": True}], ids=str
)
@pytest.mark.parametrize("name", INVARIANTS)
def test_invariant_holds(name, options):
    data = make_forecasts(200).rename({"good": "x0"})
    if "group" in options:
        data = data.with_columns(store=np.tile(["a", "c"], 100), t=pl.col("t") // 2)
    case = Scenario(frozenset(), data, make_workflow(**options), 50, None, (0.5, 0.9))
    check, applies = INVARIANTS[name]
    if not applies(case):
        pytest.skip("it is specific to another model")
    with ignore_data_warnings():
        check(case)


@pytest.mark.parametrize(
    ("options", "columns", "message"),
    [
        ({}, {"region": pl.lit("north")}, "'region' does not hold numbers"),
        ({"features": []}, {}, "at least one feature"),
        ({"decay": uw.Window(50)}, {}, "Window"),
        ({"target_transform": "log"}, {}, "target_transform"),
        ({}, {"y": (pl.col("t") % 3).cast(str)}, "class labels"),
    ],
)
def test_unsuitable_input_is_rejected(options, columns, message):
    with pytest.raises(uw.UpweightError, match=message):
        make_workflow(**options).fit(make_forecasts(50).with_columns(**columns))


def test_forecaster_rejects_the_convex_model():
    with pytest.raises(uw.ParameterError, match="convex"):
        uw.Forecaster("t", "y", horizon=3, model="convex")
