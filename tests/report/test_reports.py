"""A report is one offline page whose statements match the result."""

import re
from datetime import datetime, timedelta
from html.parser import HTMLParser

import numpy as np
import polars as pl
import pytest
from panels import get_line_data, make_panel, run_backtest

import upweight as uw

MARKUP_TEXT = '<script>x</script>$\\frac$"&\x1b[2J店'


class ParsedReport(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text_nodes = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.text_nodes).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text_nodes.append(data)

    @property
    def is_offline(self):
        is_local = all(link.startswith(("#", "data:")) for link in self.links)
        return is_local and "script" not in self.tags and "svg" in self.tags


def test_report_orders_verdict_scores_notes_and_command(tmp_path):
    data = make_panel().with_columns(y=pl.when(pl.col("t") != 100).then("y"))
    result = run_backtest(data)
    result.report(tmp_path / "report.html", command="upweight backtest sales.csv > out")
    page = ParsedReport(tmp_path / "report.html")
    rmse = f"{result.scores()['rmse'][0]:.3f}"
    parts = [result.verdict().headline, rmse, "3 rows with no target", "sales.csv > out"]
    offsets = [page.text.index(part) for part in parts]
    assert offsets == sorted(offsets)
    assert page.is_offline


@pytest.mark.filterwarnings("error")
def test_report_escapes_names_and_values(tmp_path):
    data = make_panel().with_columns(store=MARKUP_TEXT + pl.col("store").cast(pl.String))
    data = data.rename({name: MARKUP_TEXT + name for name in data.columns})
    roles = {"time": MARKUP_TEXT + "t", "target": MARKUP_TEXT + "y", "group": MARKUP_TEXT + "store"}
    result = uw.backtest({"_" + MARKUP_TEXT: uw.Workflow(**roles)}, data)
    result.report(tmp_path / "report.html", command=MARKUP_TEXT)
    page = ParsedReport(tmp_path / "report.html")
    assert page.is_offline
    assert "\x1b" not in page.text
    assert page.text.count("<script>x</script>$\\frac$") > 8


def test_report_size_is_bounded(tmp_path):
    run_backtest(make_panel(groups=100, times=2000), level=0.9).report(tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 600_000


def test_tracking_reports_contain_verdict(tmp_path):
    data = make_panel()
    risk = uw.covariance(data, time="t", group="store", value="x")
    slopes = uw.slopes(data, time="t", x="x", y="y", group="store")
    for tracked in (risk, risk.portfolio({"0": 0.6, "1": 0.4}), slopes):
        tracked.report(tmp_path / "report.html")
        page = ParsedReport(tmp_path / "report.html")
        assert tracked.verdict in page.text
        assert page.is_offline


def test_forecast_report_matches_predict_and_backtest(tmp_path):
    data = make_panel(groups=8).with_columns(y=pl.col("y") + 10 * pl.col("store"))
    fit = uw.Forecaster(time="t", target="y", group="store", horizon=6).fit(data)
    figure, forecasts = fit.plot(), fit.predict()
    assert [axes.get_title("left") for axes in figure.axes] == list("765432")
    np.testing.assert_allclose(
        get_line_data(figure, "forecast")[1], forecasts.filter(store=7)["prediction"]
    )

    fit.report(tmp_path / "report.html", history=data)
    page = ParsedReport(tmp_path / "report.html")
    assert f"average {forecasts['prediction'].mean():.3g} across 8 series" in page.text
    assert uw.backtest(fit.forecaster, data).verdict().headline in page.text
    assert page.is_offline


def test_covariance_report_leads_with_price_level_alert(tmp_path):
    prices = make_panel().with_columns(x=100 + pl.col("x").cum_sum().over("store"))
    uw.covariance(prices, time="t", group="store", value="x").report(tmp_path / "report.html")
    text = ParsedReport(tmp_path / "report.html").text
    assert text.index("like price levels") < text.index("Correlation and volatility")


@pytest.mark.parametrize(("level", "expected"), [(0.7, "70% interval"), ([0.6, 0.99], "60%, 99%")])
def test_forecast_report_shows_only_requested_level(run, tmp_path, level, expected):
    data = make_panel(groups=1).select("t", "y")
    data.write_csv("series.csv")
    levels = np.atleast_1d(level).astype(str)

    run("forecast series.csv --time t --target y --horizon 4 --report a.html --level", *levels)

    text = ParsedReport(tmp_path / "a.html").text
    forecasts = uw.Forecaster("t", "y", horizon=4).fit(data).predict(level=level)
    assert expected in text
    assert "80%" not in text
    assert all(f"{value:#.4g}" in text for value in forecasts[:, -1])


def test_forecast_report_takes_level_from_given_backtest(tmp_path):
    data, forecaster = make_panel(groups=1), uw.Forecaster("t", "y", horizon=4)

    backtest = uw.backtest(forecaster, data, level=0.7)
    forecaster.fit(data).report(tmp_path / "a.html", backtest=backtest)

    assert "lower and upper bound the 70% interval" in ParsedReport(tmp_path / "a.html").text


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (range(20), "average 1,000 across the 1 of 2 series with recent values"),
        (range(37), "average 2,000 across 2 series over the next 4 steps, after 2,000"),
    ],
    ids=["ended", "reported once in the last four steps"],
)
def test_forecast_report_compares_identical_series(tmp_path, times, expected):
    rows = [("active", t, 1000.0) for t in range(40)] + [("other", t, 3000.0) for t in times]
    data = pl.DataFrame(rows, ["g", "t", "y"], orient="row")

    fit = uw.Forecaster("t", "y", group="g", horizon=4).fit(data)
    fit.report(tmp_path / "a.html", history=data)

    assert expected in ParsedReport(tmp_path / "a.html").text


def test_forecast_report_compares_aggregated_totals(tmp_path):
    times = [datetime(2024, 1, 1, hour) + timedelta(day) for day in range(60) for hour in (9, 17)]
    data = pl.DataFrame({"t": times, "y": 10.0})

    fit = uw.Forecaster("t", "y", horizon=3, step="1d", aggregate="sum").fit(data)
    fit.report(tmp_path / "a.html", history=data)

    expected = "average 20 over the next 3 days, after 20 over the last 3 days"
    assert expected in ParsedReport(tmp_path / "a.html").text


def make_weekly_panel(series_count):
    rng = np.random.default_rng(0)
    week, store = np.divmod(np.arange(60 * series_count), series_count)
    return pl.DataFrame(
        {
            "date": np.datetime64("2024-01-01") + 7 * week,
            "store": [f"s{index:02}" for index in store],
            "revenue": 2e9 * (1 + store) * (1 + 1e-4 * rng.normal(size=len(week))),
        }
    )


def test_forecast_report_uses_calendar_units_and_lists_largest_series(tmp_path):
    fit = uw.Forecaster("date", "revenue", group="store", horizon=3).fit(make_weekly_panel(14))
    fit.report(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert "average 15 billion across 14 series over the next 3 weeks" in html
    assert re.findall(r"<td>(s\d+)</td>", html)[:10] == [f"s{k:02}" for k in range(13, 3, -1)]
    assert not re.search(r">[^<>]*\de\W?\d+</text>", html)
    assert re.search(r">[\d.]+B</text>", html)


def test_backtest_report_states_error_change_point_and_refit_advice(tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    y = np.where(np.arange(400) < 250, 1, 3) * x + 0.1 * noise
    frame, flow = pl.DataFrame({"day": range(400), "x": x, "y": y}), uw.Workflow("day", "y")
    result = uw.backtest(flow, frame)
    result.report(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    error = (result.predictions["prediction"] - result.predictions["actual"]).abs().mean()
    assert f"are off by {error:.3g} on average" in html
    assert "At 250, the effect of" in html
    assert "How often to refit" in html


@pytest.mark.parametrize(("holding", "pattern"), [(1, r"15\.\d%"), (1e9, r"15\d million")])
def test_portfolio_headline_states_yearly_volatility(holding, pattern):
    days = np.busday_offset("2020-01-01", np.arange(520))
    returns = pl.DataFrame({"date": days, "a": np.tile([0.0096, -0.0096], 260)})
    verdict = uw.covariance(returns, time="date", decay=None).portfolio({"a": holding}).verdict
    assert re.match(f"Volatility is {pattern} a year", verdict)
