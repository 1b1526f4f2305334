"""The pretrained expert's weight and errors, without a network."""

import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtri

import upweight as uw
from upweight.forecast.pretrained import _compute_interpolation

FORECASTER = uw.Forecaster("t", "y", group="g", horizon=7, season=7, model="pretrained")


def make_panel():
    t, g = np.indices((70, 40)).reshape(2, -1)
    y = 50 + 20 * (t % 7) + np.random.default_rng(0).normal(size=len(t))
    return pl.DataFrame({"t": t, "g": g, "y": y})


def test_network_that_misses_season_loses_weight(fake_checkpoint):
    assert FORECASTER.fit(make_panel()).summary()["pretrained_share"] < 0.15


def test_interpolation_is_exact_for_normal_quantiles():
    levels, probabilities = np.linspace(0.1, 0.9, 9), (0.01, 0.25, 0.975)
    actual = (5 + 2 * ndtri(levels)) @ _compute_interpolation(levels, probabilities)
    assert_allclose(actual, 5 + 2 * ndtri([0.5, *probabilities]))


def test_missing_extra_error_says_how_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "chronos", None)
    with pytest.raises(uw.UpweightError, match=r"pip install .upweight\[pretrained\]"):
        FORECASTER.fit(make_panel())


def test_checkpoint_requires_pretrained_model():
    with pytest.raises(uw.UpweightError, match="applies only to model='pretrained'"):
        uw.Forecaster("t", "y", horizon=1, checkpoint="amazon/chronos-2")


def test_linear_forecast_does_not_import_torch():
    code = (
        "import sys, polars as pl, upweight as uw\n"
        "uw.Forecaster('t', 'y', horizon=1).fit(pl.DataFrame({'t': [1, 2], 'y': 1.0})).predict()\n"
        "assert not {'torch', 'chronos', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
