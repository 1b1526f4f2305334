import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import CubicSpline

import upweight as uw
from upweight.steps import Interaction, Spline

RNG = np.random.default_rng(0)
X, Z, NOISE = RNG.normal(size=(3, 400))
KINDS = np.where(np.arange(400) > 300, RNG.choice(list("abc"), 400), RNG.choice(list("bc"), 400))
DATA = pl.DataFrame(
    {
        "t": np.arange(400),
        "x": X,
        "z": Z,
        "kind": KINDS,
        "y": np.abs(X) + Z * (KINDS == "c") + 0.1 * NOISE,
    }
)


def test_spline_reproduces_natural_cubic_spline_and_extrapolates_linearly():
    knots = [-1.5, -0.2, 0.4, 1.0, 2.0]
    curve = CubicSpline(knots, [0, 2, -1, 1, 3], bc_type="natural")
    x = np.linspace(-1.5, 2, 50)
    data = pl.DataFrame({"t": range(50), "x": x, "y": curve(x)})
    with pytest.warns(uw.UpweightWarning, match="rebuild"):
        fit = uw.Workflow("t", "y", steps=[Spline("x", knots=knots)], decay=None).fit(data)
    actual = fit.predict(pl.DataFrame({"t": 50, "x": [-4.0, 0.1, 5.0]}))["prediction"]

    assert_allclose(actual, [-2.5 * curve(-1.5, 1), curve(0.1), 3 + 3 * curve(2, 1)], atol=1e-6)


@pytest.mark.parametrize("decay", ["auto", 50])
def test_backtest_learns_knots_and_levels_from_past_rows_only(decay):
    workflow = uw.Workflow("t", "y", steps=[Spline("x"), Interaction("kind", "z")], decay=decay)
    predictions = uw.backtest(workflow, DATA, level=0.8).predictions

    for time in 200, 255, 256, 257, 301, 304, 320, 362, 363, 364, 399:
        if KINDS[time] in KINDS[:time]:
            expected = workflow.fit(DATA[:time]).predict(DATA[time], 0.8)
            columns = "prediction", "lower"
            assert_allclose(predictions.filter(t=time)[columns], expected[columns], atol=1e-7)
    assert (predictions["prediction"] - predictions["actual"]).abs().median() < 0.15


def test_interaction_builds_products_pairs_and_slopes_per_level():
    data = pl.DataFrame(
        {
            "t": [1, 2, 3],
            "x": [2.0, 3, None],
            "on": [True, False, True],
            "a": list("pqp"),
            "b": list("uuv"),
            "y": [1.0, 5, 2],
        }
    )
    steps = [Interaction("x", "on"), Interaction("a", "b"), Interaction("x", "a")]
    actual = uw.steps.preview(uw.Workflow("t", "y", steps=steps), data).select(pl.col("^.*_x_.*$"))

    assert actual.to_dict(as_series=False) == {
        "x_x_on": [2, 0, None],
        "a_x_b": ["p x u", "q x u", "p x v"],
        "a_q_x_x": [0, 3, 0],
    }


def test_spline_of_constant_column_adds_zeros():
    features = uw.steps.preview(
        uw.Workflow("t", "y", steps=[Spline("x")]), DATA.with_columns(x=1.0)
    )

    assert not features.select(pl.col("^x_spline_.*$")).to_numpy().any()


def test_steps_survive_saving_from_command_line(run):
    DATA.write_csv("rows.csv")
    run("fit rows.csv --time t --target y --spline x --interaction kind:z --save model.fit")
    workflow = uw.Workflow("t", "y", steps=[Spline(["x"]), Interaction("kind", "z")])
    new = DATA.tail(5).with_columns(t=400)

    assert_allclose(
        uw.load("model.fit").predict(new)["prediction"],
        workflow.fit(DATA).predict(new)["prediction"],
    )


@pytest.mark.parametrize("knots", [2, 31, [1, 1, 2], [1, 2, np.nan], "many", 4.5])
def test_spline_rejects_invalid_knots(knots):
    with pytest.raises(uw.ParameterError, match="3 to 30"):
        Spline("x", knots=knots)
