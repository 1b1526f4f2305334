"""Under a learned decay, missing numbers come from recent rows and do not bias a slope."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import upweight as uw

WORKFLOW = uw.Workflow("t", "y")


def simulate_trend(rng):
    return {"x": 0.1 * np.arange(1000) + rng.normal(size=1000)}


def simulate_noise(rng):
    return {"x": rng.normal(size=1000)}


def simulate_correlated_features(rng):
    other = rng.normal(size=1000)
    return {"x": other + 0.3 * rng.normal(size=1000), "other": other}


def simulate_group_levels(rng):
    time, group = np.divmod(np.arange(1000), 10)
    return {"t": time, "g": group, "x": 10 * rng.normal(size=10)[group] + rng.normal(size=1000)}


@pytest.mark.parametrize("missing_fraction", [0.02, 0.1])
@pytest.mark.parametrize(
    "simulate",
    [simulate_trend, simulate_noise, simulate_correlated_features, simulate_group_levels],
)
def test_missing_values_do_not_bias_slope(simulate, missing_fraction):
    slopes = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        columns = {"t": np.arange(1000)} | simulate(rng)
        columns["y"] = 2 * columns["x"] + rng.normal(size=1000)
        columns["x"] = np.where(rng.random(1000) < missing_fraction, np.nan, columns["x"])
        workflow = replace(WORKFLOW, group="g", features=["x", "g"]) if "g" in columns else WORKFLOW
        fit = workflow.fit(pl.DataFrame(columns, nan_to_null=True))
        slopes.append(fit.coefficients().filter(term="x")["estimate"].item())

    assert_allclose(np.median(slopes), 2, atol=0.03 + missing_fraction)


def test_first_imputed_rows_do_not_bias_correlated_slopes():
    slopes = []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        columns = {name: values[:300] for name, values in simulate_correlated_features(rng).items()}
        columns |= {"t": np.arange(300), "y": 2 * columns["x"] + rng.normal(0, 0.3, 300)}
        columns["x"][rng.random(300) < 0.3] = np.nan
        fit = WORKFLOW.fit(pl.DataFrame(columns, nan_to_null=True))
        slopes.append(fit.coefficients().filter(term="x")["estimate"].item())

    assert_allclose(np.mean(slopes), 2, atol=0.2)


@pytest.mark.parametrize(("decay", "expected"), [("auto", 200), (None, 100)])
def test_missing_value_is_recent_value_or_else_mean_of_all_rows(decay, expected):
    rng = np.random.default_rng(0)
    x = simulate_trend(rng)["x"]
    rows = pl.DataFrame({"t": np.arange(1000), "x": x, "y": 2 * x + rng.normal(size=1000)})
    fit = replace(WORKFLOW, decay=decay).fit(rows)

    with pytest.warns(uw.UpweightWarning, match="1 missing value"):
        actual = fit.predict(pl.DataFrame({"t": [1000], "x": [None]}))["prediction"].item()

    assert actual == pytest.approx(expected, abs=3)
