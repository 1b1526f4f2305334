"""Each plot draws the values that the result holds."""

import io
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from panels import get_line_data, make_panel, run_backtest
from sklearn.linear_model import Ridge

import upweight as uw


@pytest.fixture(scope="module")
def result():
    return run_backtest(make_panel(), start=60, every=2, level=0.9)


def test_predictions_draws_rows_and_interval_of_group(result):
    figure = result.plot("predictions", group=1, last=20)
    rows = result.predictions.filter(store=1).tail(20)
    np.testing.assert_allclose(
        get_line_data(figure, "predicted"), rows["t", "prediction"].to_numpy().T
    )
    np.testing.assert_allclose(get_line_data(figure, "actual")[1], rows["actual"])
    heights = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == (rows["lower"].min(), rows["upper"].max())


def test_error_plots_match_scores(result):
    by_lead = result.scores(by="lead").filter(model="no decay")["lead", "rmse"]
    np.testing.assert_allclose(
        get_line_data(result.plot("error_by_lead"), "no decay"), by_lead.to_numpy().T
    )
    short = run_backtest(make_panel(), start=100)
    by_time = short.scores(by="time").filter(model="linear")["t", "rmse"]
    np.testing.assert_allclose(
        get_line_data(short.plot("error_by_time"), "linear"), by_time.to_numpy().T
    )


def test_half_lives_marks_best(result):
    best = result.half_lives.sort("rmse")[0, ["half_life", "rmse"]].to_numpy().T
    np.testing.assert_allclose(get_line_data(result.plot("half_lives"), "best"), best)


def test_coefficients_draws_group_or_median(result):
    slopes = result.coefficients().filter(term="x")
    actual = get_line_data(result.plot("coefficients", terms="x", group=2), "estimate")[1]
    np.testing.assert_allclose(actual, slopes.filter(store=2)["estimate"])
    median = slopes.group_by("t").agg(pl.col("estimate").median()).sort("t")["estimate"]
    np.testing.assert_allclose(
        get_line_data(result.plot("coefficients", terms="x"), "median")[1], median
    )


def test_weights_plot_matches_weights():
    times, decays = [1, 2, 5, 9], {"halving": 2, "window": uw.Window(5)}
    figure = uw.plots.weights(decays, times)
    for name, decay in decays.items():
        np.testing.assert_allclose(get_line_data(figure, name)[1], uw.weights(times, decay))
    days, curve = get_line_data(uw.plots.weights({"a month": "30d"}), "a month")
    np.testing.assert_allclose(curve, 0.5 ** (days / 30))


def test_trajectories_facets_and_samples_groups():
    data = make_panel(groups=1000, times=20)
    figure = uw.plots.trajectories(data, time="t", target="y", group="store", by="region")
    assert [axes.get_title("left") for axes in figure.axes] == ["region 0", "region 1"]
    assert len(figure.axes[1].lines) <= 41
    medians = data.filter(region=1).group_by("t").agg(pl.col("y").median()).sort("t")
    np.testing.assert_allclose(get_line_data(figure, "median", axes=1)[1], medians["y"])


def test_correlations_matches_historical_matrix():
    returns = make_panel(groups=3).pivot("store", index="t", values="x")
    risk = uw.covariance(returns, time="t", decay=20)
    times, values = get_line_data(uw.plots.correlations(risk, [("0", "2")]), "0 and 2")
    assert values[50] == pytest.approx(risk.correlation(at=int(times[50]))["2"][0])


def test_every_kind_draws_classes_and_zoned_times():
    hour = pl.lit(datetime(2024, 3, 29)).dt.replace_time_zone("Europe/Berlin")
    data = make_panel().with_columns(t=hour + pl.duration(hours="t"), y=pl.col("y") > 0)
    result = run_backtest(data.to_pandas())
    for kind in uw.plots.KINDS:
        figure = result.plot(kind)
        figure.savefig(io.BytesIO(), dpi=30)
        assert all(axes.lines for axes in figure.axes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "memroy"}, "Did you mean 'memory'"),
        ({"kind": "predictions", "group": 99}, "no group 99"),
        ({"kind": "predictions", "last": 0}, "count of timestamps"),
        ({"kind": "coefficients", "terms": "z"}, "Choose from"),
        ({"kind": "trajectories", "by": "regoin"}, "Did you mean 'region'"),
    ],
)
def test_plot_rejects_invalid_argument(result, arguments, message):
    with pytest.raises(uw.UpweightError, match=message):
        result.plot(**arguments)


def test_coefficients_draws_last_class():
    data = make_panel().with_columns(pl.col("y").clip(-1, 1).round().cast(pl.Int8).cast(pl.String))
    result = uw.backtest(uw.Workflow(time="t", target="y", features=["x"]), data)
    path = result.coefficients().filter(pl.col("class") == "1", term="x")["estimate"]
    np.testing.assert_allclose(
        get_line_data(result.plot("coefficients", terms="x"), "estimate")[1], path
    )


@pytest.mark.parametrize("kind", ["coefficients", "half_lives", "memory"])
def test_holdout_result_points_to_backtest(kind):
    result = uw.evaluate(uw.Workflow(time="t", target="y"), make_panel()[:300], make_panel()[300:])
    with pytest.raises(uw.UpweightError, match=r"uw\.backtest"):
        result.plot(kind)


def test_error_by_lead_merges_float_rounding():
    result = run_backtest(make_panel().with_columns(pl.col("t") * 0.1 + 2000))
    assert result.scores(by="lead")["lead"].unique().to_list() == [0.1]
    assert len(get_line_data(result.plot("error_by_lead"), "no decay")[0]) == 1


def test_model_color_is_consistent_across_plots():
    workflows = {
        str(decay): uw.Workflow(time="t", target="y", decay=decay) for decay in (9, "auto")
    }
    result = uw.backtest(workflows, make_panel())
    colors = [
        line.get_color()
        for kind in ("error_by_time", "half_lives", "memory")
        for line in result.plot(kind).axes[0].lines
        if line.get_label() == "auto"
    ]
    assert colors == colors[:1] * 3


def test_memory_error_names_model_when_decay_is_already_auto():
    result = uw.backtest(uw.Workflow("t", "y", model=Ridge()), make_panel(), every=30)
    with pytest.raises(uw.ParameterError, match='model="linear"'):
        result.plot("memory")
