"""Real forecasts with a small Chronos model. `python run.py pretrained` installs the extra."""

import shutil
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import upweight as uw
from upweight.forecast import checkpoints

pytestmark = pytest.mark.skipif(not find_spec("chronos"), reason="needs upweight[pretrained]")
NAME = "amazon/chronos-bolt-small"
FORECASTER = uw.Forecaster("t", "y", horizon=12, model="pretrained", checkpoint=NAME)
MEANS = 100 + 20 * np.sin(np.arange(252) * np.pi / 6)
DATA = pl.DataFrame({"t": range(240), "y": np.random.default_rng(0).normal(MEANS[:240], 1)})


@pytest.mark.filterwarnings("default::DeprecationWarning")  # from dependencies, on import
def test_small_model_forecasts_by_name_and_from_directory(tmp_path):
    fit = FORECASTER.fit(DATA)
    forecast = fit.predict(level=0.9)
    assert_allclose(forecast["prediction"], MEANS[240:], atol=3)
    assert (forecast["upper"] - forecast["lower"]).is_between(1.5, 10).all()
    assert fit.summary()["pretrained_share"] > 0.5
    linear = replace(FORECASTER, model="linear", checkpoint=None).fit(DATA).predict()
    assert (forecast["prediction"] - linear["prediction"]).abs().max() > 0.01

    fit.save(tmp_path / "a.fit")
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1e6
    assert_frame_equal(uw.load(tmp_path / "a.fit").predict(level=0.9), forecast)

    source = checkpoints._download_files(NAME, fit.model.pretrained.checkpoint.revision)
    directory = shutil.copytree(source, tmp_path / "model")
    local = replace(FORECASTER, checkpoint=directory).fit(DATA)
    assert_frame_equal(local.predict(level=0.9), forecast)
    checkpoints._load_pipeline.cache_clear()
    (directory / "model.safetensors").unlink()
    with pytest.raises(uw.UpweightError, match="has changed since the fit"):
        local.predict()
    with pytest.raises(uw.UpweightError, match=r"(?s)could not be loaded.*hf download"):
        replace(FORECASTER, checkpoint=directory).fit(DATA)
