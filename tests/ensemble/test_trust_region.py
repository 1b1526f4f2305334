"""The trust region limits deviations from the undecayed prediction to the size of past gains."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from tables import assert_close, make_drifting_data, make_sentinel_data

import upweight as uw

WORKFLOW = uw.Workflow(time="t", target="y", features=["x0", "x1"])
parametrize_panel_shapes = pytest.mark.parametrize(
    ("groups", "changes"),
    [(1, {}), (30, {}), (5, {"group": "g"}), (5, {"group": "g", "per_group": True})],
)


def compute_backtest_rmse(workflow, rows):
    return uw.backtest(workflow, rows).scores()["rmse"][0]


@parametrize_panel_shapes
@pytest.mark.parametrize("seed", range(3))
def test_trust_region_preserves_gain_under_missing_value_codes(seed, groups, changes):
    workflow, rows = replace(WORKFLOW, **changes), make_sentinel_data(seed, groups=groups)

    assert compute_backtest_rmse(workflow, rows) < 0.7 * compute_backtest_rmse(
        replace(workflow, decay=None), rows
    )


@parametrize_panel_shapes
def test_trust_region_matches_between_fit_and_backtest_at_any_weight_scale(groups, changes):
    workflow, rows = replace(WORKFLOW, **changes), make_sentinel_data(0, 488, groups)
    old, new = rows.filter(pl.col("t") < 487), rows.filter(t=487)
    actual = (
        workflow.fit(old[: 200 * groups]).update(old[200 * groups :]).predict(new)["prediction"]
    )
    weighted = replace(workflow, importance="w")
    expected = uw.backtest(weighted, rows.with_columns(w=1e6), start=487).predictions

    assert (actual + 200).abs().max() < 1
    assert_close(actual.to_frame(), expected.select("prediction"))


def test_trust_region_admits_large_level_shift_once_confirmed():
    level = np.random.default_rng(0).normal(size=400).cumsum() + 1e4 * (np.arange(400) >= 300)
    rows = pl.DataFrame({"t": np.arange(400), "y": level})
    actual = uw.backtest(uw.Workflow("t", "y"), rows, start=302).predictions

    assert actual["prediction"][0] > 5_000


def test_trust_region_admits_changed_slope_on_large_feature():
    rows = make_drifting_data(row_count=600, drift=0, noise=0.1)
    rows = rows.with_columns(pl.col("y") + pl.col("x0") * (pl.col("t") > 400))
    new = pl.DataFrame({"t": [600], "x0": [5.0], "x1": [0.0]})

    assert WORKFLOW.fit(rows).predict(new)["prediction"][0] == pytest.approx(11, abs=0.5)


@pytest.mark.usefixtures("without_structure")
def test_trust_region_rejects_extrapolation_from_narrow_range():
    t = np.arange(600)
    x = np.random.default_rng(0).normal(size=600) * np.where(t < 500, 1, 0.01)
    rows = pl.DataFrame({"t": t, "x": x, "y": np.where(t < 500, 0.01 * np.sin(t), 100 * x)})
    new = pl.DataFrame({"t": 600, "x": [0.01, 1.0]})
    near, far = uw.Workflow("t", "y").fit(rows).predict(new)["prediction"]

    assert near > 0.3
    assert far == pytest.approx(np.polyval(np.polyfit(x, rows["y"], 1), 1), abs=0.01)
