import re
import runpy
import sys
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import upweight as uw

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "stocks.py")


def make_panel(true_slopes, seed=0):
    """`true_slopes` holds the slope for each time and group."""
    rng, (times, groups) = np.random.default_rng(seed), true_slopes.shape
    x = rng.normal(size=true_slopes.shape)
    y = true_slopes * x + rng.normal(size=true_slopes.shape)
    keys = {"t": np.repeat(np.arange(times), groups), "g": np.tile(np.arange(groups), times)}
    return pl.DataFrame({**keys, "x": x.ravel(), "y": y.ravel()})


def simulate_random_walk(times, groups, step=0.03):
    return 1 + step * np.random.default_rng(9).normal(size=(times, groups)).cumsum(axis=0)


def fit_slope(rows, weights=None):
    return np.polyfit(rows["x"], rows["y"], 1, w=None if weights is None else weights**0.5)[0]


@pytest.mark.parametrize("decay", [7, uw.Window(20), uw.PowerDecay(1, 5)], ids=str)
def test_slopes_match_weighted_fit_per_group(decay):
    rows = make_panel(simulate_random_walk(60, 3)).sample(fraction=0.7, shuffle=True, seed=1)
    history = uw.slopes(rows, "t", "x", "y", "g", decay).history
    assert_frame_equal(history["t", "g"], rows["t", "g"].sort("t", "g"))
    for actual in history[40::9].rows(named=True):
        group_rows = rows.filter(pl.col("t") <= actual["t"], g=actual["g"])
        assert actual["slope"] == pytest.approx(
            fit_slope(group_rows, uw.weights(group_rows["t"], decay)), rel=1e-8
        )
        assert actual["all_history"] == pytest.approx(fit_slope(group_rows), rel=1e-8)


def test_latest_slope_matches_workflow_coefficient():
    rows = make_panel(simulate_random_walk(300, 4, 0.1))
    fit = uw.Workflow("t", "y", group="g", per_group=True).fit(rows)
    expected = fit.coefficients().filter(term="x")
    latest = uw.slopes(rows, "t", "x", "y", "g").latest
    assert_allclose(latest["slope", "lower"], expected["estimate", "lower"], rtol=1e-7)
    assert not np.allclose(latest["slope"], latest["all_history"], atol=0.1)


def test_bands_cover_constant_slope():
    latest = uw.slopes(make_panel(np.ones((150, 1500))), "t", "x", "y", "g", decay=15).latest
    assert 0.93 <= ((latest["lower"] < 1) & (latest["upper"] > 1)).mean() <= 0.97
    assert latest["differs"].mean() < 0.05


def test_differs_flags_changed_groups():
    true_slopes = np.ones((500, 30))
    true_slopes[400:, :10] = 2.5
    result = uw.slopes(make_panel(true_slopes), "t", "x", "y", "g")
    assert result.latest["differs"][:10].all()
    assert result.latest["differs"][10:].sum() <= 2
    assert re.search(
        r"changed most clearly for \d: it is [23].*In 1[012] of 30 groups", result.verdict
    )


def test_verdict_distinguishes_change_from_noise():
    true_slopes = np.ones((600, 1))
    assert "within noise" in uw.slopes(make_panel(true_slopes), "t", "x", "y").verdict
    true_slopes[450:] = -1
    assert "more than noise" in uw.slopes(make_panel(true_slopes), "t", "x", "y").verdict


def test_auto_matches_best_half_life_on_panel():
    rows = make_panel(simulate_random_walk(600, 20))

    def compute_rmse(decay):
        workflow = uw.Workflow("t", "y", group="g", per_group=True, decay=decay)
        return uw.backtest(workflow, rows).scores()["rmse"][0]

    assert compute_rmse("auto") <= 1.005 * min(
        compute_rmse(half_life) for half_life in (16, 23, 32, 45, 64)
    )


@pytest.mark.parametrize(("times", "step", "max_ratio"), [(300, 0.05, 1.018), (1000, 0.02, 1.005)])
def test_auto_is_near_best_half_life_on_short_series(times, step, max_ratio):
    def compute_ratio(seed):
        rng = np.random.default_rng(seed)
        x, true_slopes = rng.normal(size=times), 1 + step * rng.normal(size=times).cumsum()
        rows = pl.DataFrame(
            {"t": range(times), "x": x, "y": true_slopes * x + rng.normal(size=times)}
        )
        result = uw.backtest(uw.Workflow("t", "y"), rows)
        return result.scores()["rmse"][0] / result.half_lives["rmse"].min()

    assert np.mean([compute_ratio(seed) for seed in range(60)]) <= max_ratio


@pytest.mark.parametrize("decay", ["auto", 10])
def test_slopes_have_no_look_ahead(decay):
    rows = make_panel(simulate_random_walk(200, 3, 0.1))
    before = uw.slopes(rows.filter(pl.col("t") < 150), "t", "x", "y", "g", decay).history
    altered = rows.with_columns(pl.col("y") * (1 + 9 * (pl.col("t") >= 150))).reverse()
    after = uw.slopes(altered.to_pandas(), "t", "x", "y", "g", decay).history
    assert_allclose(after["slope"][:450], before["slope"], rtol=1e-7)
    assert_allclose(after["upper"][:450], before["upper"], rtol=1e-7)


def test_slopes_report_short_constant_and_ended_groups():
    rows = make_panel(np.ones((80, 4))).filter((pl.col("g") != 1) | (pl.col("t") == 79))
    rows = rows.filter((pl.col("g") != 2) | (pl.col("t") < 40))
    rows = rows.with_columns(x=pl.when(g=3).then(0.1).when(t=5, g=0).then(None).otherwise("x"))
    for decay in ("auto", 10):
        result = uw.slopes(rows, "t", "x", "y", "g", decay)
        assert result.latest["slope"].is_null().to_list() == [False, True, False, True]
        assert result.latest["t"].to_list() == [79, 79, 39, 79]
        assert result.latest["all_history"][0] == pytest.approx(
            fit_slope(rows.filter(g=0).drop_nulls())
        )
        for fragment in (
            "'y': 1 row",
            "In 2 groups, there is no slope",
            "In 1 group, the rows end",
        ):
            assert any(fragment in note for note in result.notes)


def test_slopes_ignore_outlier_outside_window():
    rows = pl.DataFrame({"t": [1, 2, 3, 4], "x": [1e13, 1, 2, 3], "y": [-1e13, 1, 3, 2]})
    latest = uw.slopes(rows, "t", "x", "y", decay=uw.Window(3)).latest
    assert latest["slope"][0] == pytest.approx(0.5, abs=1e-10)


def test_slopes_convert_prices_and_report_price_levels():
    rows = make_panel(np.ones((200, 2)))
    prices = rows.with_columns((pl.col("x", "y") / 100 + 1).cum_prod().over("g"))
    expected = uw.slopes(rows[2:], "t", "x", "y", "g", 20).history
    actual = uw.slopes(prices, "t", "x", "y", "g", 20, prices=True)
    assert_allclose(actual.history["slope"], expected["slope"], rtol=1e-7)
    assert not actual.notes
    assert "correlate by accident" in uw.slopes(prices, "t", "x", "y", "g").notes[0]


def test_slopes_keep_group_called_slope():
    result = uw.slopes(make_panel(np.ones((30, 2))).rename({"g": "slope"}), "t", "x", "y", "slope")
    assert result.latest["slope"].to_list() == [0, 1]
    assert "slope_" in str(result)


ROWS = make_panel(np.ones((5, 2)))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"x": "y"}, "another role"),
        (ROWS, {"x": "X"}, "Did you mean 'x'"),
        (ROWS, {"level": 95}, "level=95"),
        (ROWS, {"prices": True}, "not a positive price"),
        (ROWS.with_columns(pl.col("x", "y").abs()), {"prices": True}, "more than one row for 0"),
        (ROWS.with_columns(x=pl.lit("a")), {}, "'x' should hold numbers"),
        (ROWS.with_columns(x=None), {}, "No row has values of both"),
    ],
)
def test_slopes_reject_invalid_input(rows, options, message):
    with pytest.raises(uw.UpweightError, match=message):
        uw.slopes(rows, **{"time": "t", "x": "x", "y": "y"} | options)


def test_stock_example_detects_simulated_change(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE])
    runpy.run_path(EXAMPLE)
    output = " ".join(capsys.readouterr().out.split())
    assert "more than noise" in output
    assert "carries the most risk" in output


def test_stock_example_reads_user_file(monkeypatch, capsys, tmp_path):
    days = [date(2024, 1, 1) + timedelta(days=i + 2 * (i // 5)) for i in range(100)]
    x, y = 50 + np.random.default_rng(0).normal(size=(2, 100)).cumsum(axis=1)
    wide = pl.DataFrame({"date": days, "other": 1.0, "x": x, "y": y})
    wide.unpivot(index="date", variable_name="Name", value_name="close").write_csv(
        tmp_path / "p.csv"
    )
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(tmp_path / "p.csv"), "x", "y"])
    runpy.run_path(EXAMPLE)
    weights = 0.8 ** np.array([(days[-1] - day).days for day in days])
    assert f"0.8 a day: slope {fit_slope(wide, weights):.4f}" in capsys.readouterr().out
