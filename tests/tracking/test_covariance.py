import json
import tracemalloc
from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy.stats import multivariate_normal

import upweight as uw

REFERENCE = Path(__file__).parents[1] / "reference"
DECAYS = ["auto", None, 20, uw.Window(40), uw.PowerDecay(1, 10), uw.LinearDecay(60)]


def make_frame(values, times=None):
    frame = pl.DataFrame({f"a{i:02}": column for i, column in enumerate(values.T)}).fill_nan(None)
    return frame.with_columns(t=np.arange(len(values)) if times is None else pl.Series(times))


def simulate_returns(rows=200, asset_count=5, seed=0):
    rng = np.random.default_rng(seed)
    return 0.01 * (rng.normal(size=(rows, asset_count)) + rng.normal(size=(rows, 1)))


def simulate_incomplete_returns(rows=200, asset_count=6, seed=0):
    values = simulate_returns(rows, asset_count, seed)
    values[np.random.default_rng(seed).random(values.shape) < 0.15] = np.nan
    values[: rows * 3 // 4, 0] = values[rows // 2 :, 1] = np.nan
    return values


def test_covariance_matches_r_reference():
    rows = pl.read_csv(REFERENCE / "weights_small.csv")
    expected = json.loads((REFERENCE / "weights_small_expected.json").read_text())
    decay = uw.Exponential(base=0.97, per=1)
    matrix = uw.covariance(rows, "t", decay, columns=["x1", "x2", "x3"]).matrix()

    moments = expected["moments"]["importance"]
    assert_allclose(matrix, moments["cov_unbiased"], rtol=1e-10)
    assert_allclose(np.linalg.eigvalsh(matrix)[::-1], moments["eigenvalues_unbiased"], rtol=1e-10)


@pytest.mark.parametrize("decay", DECAYS[1:], ids=str)
def test_covariance_with_explicit_decay_matches_numpy(decay):
    values = 1e9 + simulate_returns() / 10
    times = np.random.default_rng(1).integers(1, 4, len(values)).cumsum()
    risk = uw.covariance(make_frame(values, times), "t", decay)
    for row in (150, 30, 31, 199):
        weights = uw.weights(times[:row], decay)
        expected = np.cov((values[:row] - 1e9).T, aweights=weights)
        assert_allclose(risk.matrix(at=times[row]), expected, rtol=1e-9)


def test_covariance_ignores_outlier_outside_window():
    rows = pl.DataFrame({"t": [1, 2, 3, 4], "x": [1e13, 1, 2, 3], "y": [-1e13, 1, 3, 2]})
    risk = uw.covariance(rows, "t", uw.Window(3))
    assert risk.covariance()["y"][0] == pytest.approx(0.5, abs=1e-12)
    assert risk.correlation()["y"][0] == pytest.approx(0.5, abs=1e-12)


def test_covariance_reports_stale_asset():
    values = simulate_returns(2600, 3)
    values[400:, 0] = np.nan
    days = pl.date_range(date(2010, 1, 1), date(2020, 1, 1), eager=True)[:2600]
    rows = make_frame(values, days)

    windowed = uw.covariance(rows, "t", uw.Window("1y")).covariance()
    assert windowed["a00"].is_null().all()
    assert windowed["a01"][2] == pytest.approx(np.cov(values[-366:, 1:].T)[0, 1])
    assert "no value for 6.02 years or more: 'a00'" in str(uw.covariance(rows, "t"))


def test_covariance_ages_trading_days_by_calendar():
    days = [date(2024, 7, 3), date(2024, 7, 5), date(2024, 7, 8)]
    values = simulate_returns(3, 2)
    risk = uw.covariance(make_frame(values, days), "t", "1d")
    assert risk.volatility()["t"].to_list() == days
    assert_allclose(risk.matrix(), np.cov(values.T, aweights=[1 / 32, 1 / 8, 1]))
    assert_allclose(risk.matrix("2024-07-06"), np.cov(values[:2].T, aweights=[1 / 4, 1]))


@pytest.mark.parametrize("decay", ["auto", 20])
def test_covariance_gives_nulls_for_short_and_constant_assets(decay):
    values = simulate_returns(60, 3)
    rows = make_frame(values).with_columns(flat=0.1, new=pl.when(pl.col("t") == 59).then(0.2))
    risk = uw.covariance(rows, "t", decay)

    assert risk.covariance()["flat"].to_list() == [0, 0, 0, 0, None]
    assert risk.correlation()["flat"].is_null().all()
    assert risk.covariance()["new"].is_null().all()
    assert_allclose(risk.matrix()[:3, :3], uw.covariance(make_frame(values), "t", decay).matrix())
    assert "no correlation: 'flat'" in str(risk)
    assert "fewer than 2 rows that have weight: 'new'" in str(risk)


@pytest.mark.parametrize("decay", DECAYS[:4], ids=str)
@pytest.mark.parametrize("shape", [(120, 8), (25, 40)])
def test_covariance_is_positive_semi_definite(decay, shape):
    for _, matrix in uw.covariance(
        make_frame(simulate_incomplete_returns(*shape)), "t", decay
    ).matrices():
        is_estimated = ~np.isnan(np.diag(matrix))
        block = matrix[np.ix_(is_estimated, is_estimated)]
        assert_allclose(block, block.T, rtol=1e-12)
        assert np.linalg.eigvalsh(block).min() >= -1e-11 * block.max()


@pytest.mark.parametrize("decay", ["auto", None])
def test_correlation_is_unbiased_by_missing_values(decay):
    values = simulate_returns(1500, 4)
    values[:, 0] = values[:, 1] + 0.3 * values[:, 0].std() * np.random.default_rng(2).normal(
        size=1500
    )
    expected = np.corrcoef(values.T)
    values[:1100, 0] = np.nan
    values[np.random.default_rng(3).random(1500) < 0.3, 2] = np.nan
    actual = uw.covariance(make_frame(values), "t", decay).correlation().drop("name").to_numpy()
    assert_allclose(actual, expected, atol=0.08)


def test_psd_projection_preserves_complete_assets():
    values = simulate_returns(300, 5)
    values[:, 4] = np.nan
    values[-2:] = [[0.01, -0.01, 0.01, -0.01, 0.01], [-0.01, 0.01, -0.01, 0.01, -0.01]]
    matrix = uw.covariance(make_frame(values), "t", None).matrix()
    assert_allclose(matrix[:4, :4], np.cov(values[:, :4].T), rtol=1e-3)


@pytest.mark.parametrize("decay", DECAYS, ids=str)
@pytest.mark.parametrize("asset_count", [4, 40])
def test_covariance_has_no_look_ahead(decay, asset_count):
    values = simulate_returns(160, asset_count)
    altered = np.column_stack([values, values[:, :3]])
    altered[:100, asset_count:] = altered[120::3, 0] = np.nan
    altered[100:] *= 50
    times = np.r_[np.arange(101), 101 + np.arange(59) / 7]
    before = uw.covariance(make_frame(values[:100]), "t", decay)
    after = uw.covariance(make_frame(altered, times), "t", decay)
    for at in (5, 50, 100):
        assert_allclose(after.matrix(at)[:asset_count, :asset_count], before.matrix(at), rtol=1e-8)
    assert after.matrix(102)[0, 0] > 1.2 * before.matrix()[0, 0]


@pytest.mark.parametrize("decay", ["auto", "20d", uw.Window("40d")], ids=str)
def test_covariance_is_independent_of_presentation(decay):
    days = pl.Series([date(2024, 1, 1) + timedelta(days=i + 2 * (i // 5)) for i in range(200)])
    wide = make_frame(simulate_incomplete_returns(), days)
    expected = uw.covariance(wide, "t", decay).covariance()
    long = wide.unpivot(index="t").drop_nulls().sample(fraction=1, shuffle=True, seed=0)
    others = [
        uw.covariance(wide.reverse().cast({"t": pl.Datetime("ns")}), "t", decay).covariance(),
        uw.covariance(long, "t", decay, group="variable", value="value").covariance(),
        pl.from_pandas(uw.covariance(wide.to_pandas().set_index("t"), "t", decay).covariance()),
    ]
    for other in others:
        assert_frame_equal(other, expected, rel_tol=1e-8, abs_tol=0)
    reordered = uw.covariance(wide.select(reversed(wide.columns)), "t", decay).matrix()
    assert_allclose(reordered[::-1, ::-1], expected.drop("name").to_numpy(), rtol=1e-7)


def test_correlation_is_independent_of_units():
    values = simulate_returns()
    scaled = make_frame(values * [1, 1e6, 1e-6, 3, 1] + [0, 5, 0, 0, 100], np.arange(200) * 3600.0)
    first, second = uw.covariance(make_frame(values), "t"), uw.covariance(scaled, "t")
    assert_frame_equal(first.correlation(), second.correlation(), rel_tol=1e-7)


@pytest.mark.parametrize("decay", ["auto", 20])
def test_covariance_is_independent_of_query_order(decay):
    rows = make_frame(simulate_incomplete_returns(80))
    sequential, random_access = uw.covariance(rows, "t", decay), uw.covariance(rows, "t", decay)
    expected = {at: sequential.covariance(at).drop("name").to_numpy() for at in range(2, 80)}
    for at, matrix in random_access.matrices(start=70):
        assert_allclose(matrix, expected[at])
    for at in (79, 3, 40, 41, 39):
        assert_allclose(random_access.matrix(at), expected[at])


def test_covariance_distinguishes_repeated_local_hour():
    start = datetime(2024, 10, 26, 20)
    hours = pl.datetime_range(start, start + timedelta(hours=11), "1h", time_zone="UTC", eager=True)
    hours, values = hours.dt.convert_time_zone("Europe/Berlin"), simulate_returns(12, 2)
    risk = uw.covariance(make_frame(values, hours), "t", None)
    for row in (4, 5):
        assert_allclose(risk.matrix(hours[row]), np.cov(values[:row].T))


def compute_log_likelihood(values, matrices):
    return np.mean([multivariate_normal.logpdf(values[t], cov=matrix) for t, matrix in matrices])


def test_adaptive_covariance_beats_fixed_half_lives_under_changing_volatility():
    rng = np.random.default_rng(4)
    values = simulate_returns(800, 10) * np.exp(np.sin(np.arange(800) / 25))[:, None]
    values *= np.exp(0.03 * rng.normal(size=values.shape).cumsum(axis=0))
    scores = {
        decay: compute_log_likelihood(
            values, uw.covariance(make_frame(values), "t", decay).matrices(400)
        )
        for decay in ("auto", None, 10, 30, 100)
    }
    assert scores.pop("auto") > max(scores.values()) + 0.5
    assert "beats all history" in uw.covariance(make_frame(values), "t").verdict


def test_adaptive_covariance_matches_undecayed_on_stationary_data_with_outlier():
    values = simulate_returns(800, 8)
    undecayed = compute_log_likelihood(
        values, uw.covariance(make_frame(values), "t", None).matrices(400)
    )
    assert (
        compute_log_likelihood(values, uw.covariance(make_frame(values), "t").matrices(400))
        > undecayed - 0.02
    )
    values[100, 0] = 1e6
    assert (
        compute_log_likelihood(values, uw.covariance(make_frame(values), "t").matrices(400))
        > undecayed - 0.1
    )


def test_scores_match_scipy_log_likelihood():
    values = simulate_returns(100, 3)
    values[70, 1] = np.nan
    risk = uw.covariance(make_frame(values), "t", 30)
    expected = []
    for t, matrix in risk.matrices(50):
        is_present = ~np.isnan(values[t])
        mean = np.nanmean(values[:t], axis=0)
        expected.append(
            multivariate_normal.logpdf(
                values[t, is_present], mean[is_present], matrix[is_present][:, is_present]
            )
        )
    assert risk.scores()["log_likelihood"][0] == pytest.approx(np.mean(expected))


def test_covariance_is_independent_of_asset_order():
    """Sums over 16 assets or more take a vector path, with a remainder that the order moves."""
    values, order = simulate_incomplete_returns(150, 37), np.random.default_rng(0).permutation(37)
    actual, shuffled = (
        uw.covariance(make_frame(v), "t").matrix() for v in (values, values[:, order])
    )

    np.testing.assert_allclose(shuffled, actual[np.ix_(order, order)], rtol=1e-6)


def test_verdict_reports_too_short_half_life():
    rows = make_frame(simulate_returns(300, 12))
    assert "is worse than all history" in uw.covariance(rows, "t", 8).verdict
    assert "23.1 effective rows for 12 assets" in str(uw.covariance(rows, "t", 8))
    assert "this decay's matrix is singular" in uw.covariance(rows, "t", uw.Window(5)).verdict


def test_peak_memory_is_below_one_matrix_per_timestamp():
    rows = make_frame(simulate_returns(1500, 60))
    uw.covariance(rows.head(20), "t").mean_correlation()
    tracemalloc.start()
    uw.covariance(rows, "t").mean_correlation()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1500 * 60 * 60 * 8 / 4


def test_covariance_converts_prices_and_reports_price_levels():
    values = simulate_returns(300, 3)
    prices = make_frame(100 * np.cumprod(1 + values, axis=0))
    risk = uw.covariance(prices, "t", None, prices=True)
    assert_allclose(risk.matrix(), np.cov(values[1:].T))
    assert not risk.notes
    assert "correlate by accident" in uw.covariance(prices, "t").notes[0]


def test_covariance_keeps_asset_called_name():
    rows = make_frame(simulate_returns(20, 2)).rename({"a00": "name"})
    assert uw.covariance(rows, "t").covariance().columns == ["name_", "name", "a01"]


def test_portfolio_matches_reference_formulas():
    values, weights = simulate_returns(120, 4), np.array([0.7, -0.2, 0.5])
    risk = uw.covariance(make_frame(values), "t")
    portfolio = risk.portfolio(dict(zip(["a03", "a00", "a01"], weights, strict=True)))
    for row in (40, 119):
        matrix = risk.matrix(row + 1)[np.ix_([3, 0, 1], [3, 0, 1])]
        volatilities, variance = np.sqrt(np.diag(matrix)), weights @ matrix @ weights
        pairs = (matrix / np.outer(volatilities, volatilities))[np.triu_indices(3, 1)]
        expected = row, variance**0.5, abs(weights) @ volatilities / variance**0.5, pairs.mean()
        assert_allclose(portfolio.history.row(row), expected)
        assert_allclose(portfolio.risk_shares.row(row)[1:], weights * (matrix @ weights) / variance)
    assert_allclose(portfolio.balance["risk_share"], portfolio.risk_shares.row(-1)[1:])
    assert "'a03' carries the most risk" in portfolio.verdict


def test_moved_ranks_changed_pair_first():
    values = np.random.default_rng(5).normal(size=(900, 5))
    values[700:, 3] = 0.9 * values[700:, 1] + 0.44 * values[700:, 3]
    top = uw.covariance(make_frame(values), "t").moved().row(0, named=True)
    assert (top["first"], top["second"]) == ("a01", "a03")
    assert top["change"] > 0.4


@pytest.mark.parametrize("decay", ["auto", 50])
def test_moved_excludes_delisted_assets(decay):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1500, 4))
    values[:700, 3] = values[:700, 2] + 0.2 * rng.normal(size=700)
    values[800:, 2:] = np.nan
    risk = uw.covariance(make_frame(0.01 * values), "t", decay)
    portfolio = risk.portfolio({"a03": 1, "a01": 1, "a00": 1})

    assert risk.moved().select("first", "second").rows() == [("a00", "a01")]
    assert portfolio.moved().select("first", "second").rows() == [("a01", "a00")]


def test_holding_period_lowers_turnover_and_keeps_most_of_the_gain():
    rng = np.random.default_rng(0)
    values = simulate_returns(1200, 8) * np.exp(0.04 * rng.normal(size=(1200, 8)).cumsum(axis=0))

    def simulate_portfolio(**options):
        matrices = uw.covariance(make_frame(values), "t", **options).matrices(600)
        weights = np.array([np.linalg.solve(matrix, np.ones(8)) for _, matrix in matrices])
        weights /= weights.sum(axis=1, keepdims=True)
        return np.abs(np.diff(weights, axis=0)).sum(), (weights * values[600:]).sum(axis=1).std()

    (turnover, volatility), default = simulate_portfolio(holding_period=20), simulate_portfolio()
    assert turnover < 0.6 * default[0]
    assert volatility < (default[1] + simulate_portfolio(decay=None)[1]) / 2


def test_holding_period_has_no_look_ahead():
    values = simulate_returns()
    full, prefix = (
        uw.covariance(make_frame(v), "t", holding_period=9) for v in (values, values[:90])
    )
    assert_allclose(full.matrix(90), prefix.matrix())


def test_portfolio_handles_cash_and_perfect_hedge():
    rows = make_frame(simulate_returns(50, 1)).with_columns(cash=0.0, copy=pl.col("a00"))
    risk = uw.covariance(rows, "t", None)
    assert risk.portfolio({"a00": 1, "cash": 9}).balance["risk_share"].to_list() == [1, 0]
    hedged = risk.portfolio({"a00": 1, "copy": -1})
    assert hedged.balance["risk_share"].is_null().all()
    assert "volatility is zero" in str(hedged)


ROWS = pl.DataFrame({"t": [1, 2, 3], "AAPL": [1.0, 0.0, 2.0], "AXP": [2.0, 3.0, 1.0]})
LONG = ROWS.unpivot(index="t")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uw.covariance(pl.concat([ROWS, ROWS[1]]), "t"), "2 appears 2 times"),
        (lambda: uw.covariance(LONG, "t"), "pass group='variable'"),
        (lambda: uw.covariance(LONG, "t", group="variable"), "both group= and value="),
        (
            lambda: uw.covariance(LONG[[0, 1, 4, 4]], "t", group="variable", value="value"),
            "'AXP' has more than one row at 2",
        ),
        (lambda: uw.covariance(ROWS, "t", prices=True), "'AAPL' is not a positive price in 1 row"),
        (lambda: uw.covariance(ROWS.with_columns(s=pl.lit("x")), "t"), "'s' should hold numbers"),
        (lambda: uw.covariance(ROWS.with_columns(s=np.inf), "t"), "'s' is infinite"),
        (lambda: uw.covariance(ROWS, "t", 5, holding_period=2), "decay=5 is fixed"),
        (lambda: uw.covariance(ROWS, "time"), "no column 'time'"),
        (lambda: uw.covariance(ROWS.select("t"), "t"), "no column of values"),
        (lambda: uw.covariance(ROWS.head(1), "t"), "needs at least 2"),
        (lambda: uw.covariance(ROWS, "t", "30d"), "does not suit 't'"),
        (lambda: uw.covariance(make_frame(np.ones((3, 2001))), "t"), "limits are 1,200 assets"),
        (lambda: uw.covariance(ROWS, "t").covariance(at=2), "is 1 row before at=2"),
        (lambda: uw.covariance(ROWS, "t").portfolio({"APPL": 1}), "Did you mean 'AAPL'"),
        (lambda: uw.covariance(ROWS, "t").portfolio({"AXP": "half"}), "'AXP' is 'half'"),
        (lambda: uw.covariance(ROWS, "t").portfolio({"AXP": 0}), "Every holding is zero"),
        (lambda: uw.covariance(ROWS, "t").portfolio(["AXP"]), "names no holdings"),
    ],
)
def test_covariance_rejects_invalid_input(call, message):
    with pytest.raises(uw.UpweightError, match=message):
        call()


def test_volatility_charts_are_in_percent_a_year():
    days = pl.date_range(pl.date(2022, 1, 1), pl.date(2023, 12, 31), eager=True)
    returns = pl.DataFrame({"day": days, "a": 0.01 * (-1.0) ** np.arange(len(days))})
    risk = uw.covariance(returns, "day", decay=None)
    for figure in risk.plot(), risk.portfolio({"a": 1}).plot():
        axes = next(each for each in figure.axes if each.get_ylabel() == "% a year")
        assert axes.lines[0].get_ydata()[-1] == pytest.approx(365.25**0.5, rel=0.01)
