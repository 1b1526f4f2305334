"""The Chicago and chick examples, against figures computed in R."""

import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import upweight as uw

REFERENCE = Path(__file__).parent / "reference"
EXAMPLES = Path(__file__).parents[1] / "examples"
CHICAGO = json.loads((REFERENCE / "chicago_expected.json").read_text())
HELD_OUT = json.loads((REFERENCE / "chickweight_expected.json").read_text())["held_out"]
CHICK_MODELS = {
    "level": "level_target",
    "log": "log_target",
    "log, log lags": "log_target_log_lags",
    "last value": "last_value",
    "first value": "first_value",
    "drift": "drift",
}


@pytest.fixture(scope="module")
def chicago():
    return runpy.run_path(EXAMPLES / "chicago.py")


@pytest.fixture(scope="module")
def chicks():
    with pytest.warns(uw.UpweightWarning, match="'lag1' and 'diff1' rebuild"):
        return runpy.run_path(EXAMPLES / "chicks.py")


def get_scores(table, name):
    return dict(table.select("model", name).rows())


def test_chicago_matches_published_coefficients(chicago):
    estimates = chicago["fit"].coefficients()["estimate"].to_numpy()
    signs = [1] * 18 + list(CHICAGO["preprocessing"]["sign_of_largest_loading"].values())
    np.testing.assert_allclose(estimates * signs, [*CHICAGO["published_coef"].values()], atol=5e-7)
    exact = CHICAGO["weighted"]["coef_largest_loading_positive"]
    np.testing.assert_allclose(estimates, [*exact.values()], atol=1e-8)


def test_chicago_matches_reference_predictions(chicago):
    rmse = get_scores(
        uw.evaluate(chicago["weighted"], chicago["train"], chicago["test"]).scores(), "rmse"
    )
    assert next(iter(rmse.values())) == pytest.approx(CHICAGO["weighted"]["test_rmse"], abs=1e-8)
    assert rmse["no decay"] == pytest.approx(CHICAGO["unweighted"]["test_rmse"], abs=1e-8)
    reference = pl.read_csv(REFERENCE / "chicago_test_predictions.csv")["pred_weighted"]
    np.testing.assert_allclose(
        chicago["fit"].predict(chicago["test"])["prediction"], reference, atol=1e-8
    )


def test_chicago_auto_beats_fixed_decay(chicago):
    rmse = get_scores(chicago["daily"].scores(), "rmse")
    assert rmse["auto"] < 0.99 * rmse["0.999 a day"]


def test_chick_page_quotes_script():
    page = (EXAMPLES.parent / "docs/examples/chicks.md").read_text()
    excerpts = re.findall(r"```py\n(.*?)```", page, flags=re.DOTALL)
    assert excerpts
    assert all(excerpt in (EXAMPLES / "chicks.py").read_text() for excerpt in excerpts)


@pytest.mark.parametrize(("name", "reference"), CHICK_MODELS.items())
def test_chicks_match_reference_scores(chicks, name, reference):
    expected, baselines = HELD_OUT["scores"][reference], ["first value", "drift"]
    overall = chicks["result"].scores(baselines=baselines).filter(model=name).row(0, named=True)
    by_day = chicks["result"].scores("time", baselines=baselines).filter(model=name)

    assert overall["rows"] == 130
    assert overall["rmse"] == pytest.approx(expected["pooled_rmse"], abs=1e-8)
    assert overall["mae"] == pytest.approx(expected["mae"], abs=1e-8)
    np.testing.assert_allclose(by_day["rmse"], expected["rmse"], atol=1e-8)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("level", "level_target"), ("log", "log_target"), ("log_lags", "log_target_log_lags")],
)
def test_chicks_match_reference_coefficients(chicks, name, reference):
    estimates = chicks[name].fit(chicks["train"]).coefficients()["estimate"]
    expected = [
        value for value in HELD_OUT["models"][reference]["coef"].values() if value is not None
    ]
    np.testing.assert_allclose(sorted(estimates), sorted(expected), atol=1e-8)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("log", "log_target_smeared"), ("log_lags", "log_target_log_lags_smeared")],
)
@pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")
def test_chicks_match_smeared_scores(chicks, name, reference):
    train, test = chicks["train"], chicks["test"]
    fit = chicks[name].fit(train)
    smearing = (train["weight"] / fit.predict(train)["prediction"]).mean()
    errors = test["weight"] - smearing * fit.predict(test)["prediction"]
    expected = HELD_OUT["scores"][reference]["pooled_rmse"]
    assert (errors**2).mean() ** 0.5 == pytest.approx(expected, abs=1e-8)


def test_target_diff_is_collinear_with_two_lags(chicks):
    workflow = replace(chicks["level"], steps=[chicks["two_lags"], uw.steps.Diff("weight", rows=1)])
    estimates = dict(workflow.fit(chicks["train"]).coefficients().select("term", "estimate").rows())
    assert estimates["weight_diff_1"] is None


def test_lag_models_are_scored_on_same_rows(chicks):
    assert set(chicks["lags"].scores()["rows"]) == {117}


def test_chick_leak_leads_verdict(chicks):
    headline = chicks["leak"].verdict().headline
    assert "'lag1'" in headline
    assert "'diff1'" in headline


def test_football_probabilities_beat_base_rates_and_sum_to_one(monkeypatch):
    monkeypatch.setattr("sys.argv", ["football.py"])
    football = runpy.run_path(EXAMPLES / "football.py")

    assert football["log_loss"] < 0.98 * football["base_log_loss"]
    np.testing.assert_allclose(football["fixtures"]["win", "draw", "loss"].sum_horizontal(), 1)
