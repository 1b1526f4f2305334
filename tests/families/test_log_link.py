"""The Poisson, gamma and Tweedie families, with and without an exposure."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from tables import get_estimates

import upweight as uw

LOG = sm.families.links.Log()
REFERENCE_FAMILIES = {
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(LOG),
    "tweedie": sm.families.Tweedie(LOG, var_power=1.5),
}
parametrize_families = pytest.mark.parametrize("family", REFERENCE_FAMILIES)


def draw_labels(rng, family, mean):
    if family == "poisson":
        return rng.poisson(mean).astype(float)
    if family == "gamma":
        return rng.gamma(2, mean / 2)
    return rng.gamma(rng.poisson(np.sqrt(mean)), np.sqrt(mean))


def make_claims(family, row_count=1000, break_time=np.inf):
    rng, t = np.random.default_rng(0), np.arange(row_count)
    x, years = rng.normal(size=row_count), rng.uniform(0.1, 2, row_count)
    mean = years * np.exp(np.where(t < break_time, 0.5, -0.5) * x)
    return pl.DataFrame({"t": t, "x": x, "years": years, "y": draw_labels(rng, family, mean)})


def make_workflow(family, **options):
    return uw.Workflow("t", "y", family=family, exposure="years", **options)


def fit_statsmodels(data, family, decay):
    weights = np.ones(len(data)) if decay is None else uw.weights(data["t"], decay)
    x, years, y = data["x", "years", "y"].to_numpy()[weights > 0].T
    model = sm.GLM(y, sm.add_constant(x), family, exposure=years, var_weights=weights[weights > 0])
    return model.fit(tol=1e-14, cov_type="HC0")


@parametrize_families
@pytest.mark.parametrize("decay", [None, 200, uw.Window(400), uw.PowerDecay(1, 100)], ids=str)
@pytest.mark.parametrize("scale", [1, 1e6])
def test_explicit_decay_equals_statsmodels(family, decay, scale):
    data = make_claims(family).with_columns(pl.col("y") * scale)
    expected = fit_statsmodels(data, REFERENCE_FAMILIES[family], decay)
    fit = make_workflow(family, decay=decay).fit(data)
    new = pl.DataFrame({"t": 1000, "x": 0.0, "years": [1.0, 3.0]})

    assert_allclose(get_estimates(fit), expected.params, atol=1e-6)
    assert_allclose(get_estimates(fit, "std_error", errors="HC0"), expected.bse, rtol=1e-5)
    assert_allclose(fit.predict(new)["prediction"], np.exp(expected.params[0]) * new["years"], 1e-5)


def test_tweedie_power_sets_the_variance_function():
    data = make_claims("tweedie")
    expected = fit_statsmodels(data, sm.families.Tweedie(LOG, var_power=1.2), 200)
    fit = make_workflow("tweedie", decay=200, tweedie_power=1.2).fit(data)

    assert_allclose(get_estimates(fit), expected.params, atol=1e-6)


@parametrize_families
@pytest.mark.parametrize("decay", [None, 200, uw.Window(400)], ids=str)
def test_update_approximates_statsmodels(family, decay):
    data = make_claims(family, 1500)
    expected = fit_statsmodels(data, REFERENCE_FAMILIES[family], decay)
    fit = make_workflow(family, decay=decay).fit(data[:500]).update(data[500:])

    assert_allclose(get_estimates(fit), expected.params, atol=0.03)
    assert_allclose(get_estimates(fit, "std_error"), expected.bse, rtol=0.15)


@parametrize_families
def test_backtest_follows_a_break_and_is_scored_by_deviance(family):
    data, reference = make_claims(family, 2000, break_time=900), REFERENCE_FAMILIES[family]
    result = uw.backtest(make_workflow(family), data, start=1200)
    actual, undecayed = result.scores()["deviance"][:2]
    y, mean = result.predictions["actual", "prediction"].to_numpy().T
    oracle_mean = (data["years"] * (-0.5 * data["x"]).exp())[1200:].to_numpy()

    assert actual == pytest.approx(reference.deviance(y, mean) / len(y))
    assert actual < 1.08 * reference.deviance(y, oracle_mean) / len(y)
    assert actual < 0.95 * undecayed
    assert "deviance" in str(result)


@parametrize_families
def test_saved_fit_predicts_with_its_exposure(family, tmp_path):
    data = make_claims(family, 300)
    fit = make_workflow(family).fit(data)
    fit.save(tmp_path / "fit.uw")
    data = data.with_columns(t=300)
    doubled = uw.load(tmp_path / "fit.uw").predict(data.with_columns(pl.col("years") * 2))

    assert_allclose(doubled["prediction"], 2 * fit.predict(data)["prediction"])


@pytest.mark.parametrize(
    ("family", "column", "value", "problem"),
    [
        ("poisson", "y", -1, "negative"),
        ("tweedie", "y", -0.5, "negative"),
        ("gamma", "y", 0, "zero or negative"),
        ("poisson", "years", 0, "zero or negative"),
        ("poisson", "years", None, "missing"),
    ],
)
def test_invalid_value_is_reported_with_its_input_row(family, column, value, problem):
    data = make_claims(family, 100).reverse()
    invalid = data.with_columns(data[column].clone().scatter([7, 20], value))
    workflow = make_workflow(family)
    calls = [workflow.fit, lambda rows: uw.backtest(workflow, rows)]

    for call in calls + [workflow.fit(data).predict] * (column == "years"):
        with pytest.raises(uw.DataError, match=f"(?s){column}. is {problem} in 2 rows.*row 7 "):
            call(invalid)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exposure": "years"}, "log link"),
        ({"family": "poisson", "exposure": "y"}, "both the target and the exposure"),
        ({"family": "poisson", "tweedie_power": 1.5}, "does not apply"),
        ({"family": "tweedie", "tweedie_power": 2}, "below 2"),
        ({"family": "gamma", "target_transform": "log"}, "conflicts"),
    ],
)
def test_conflicting_arguments_are_rejected(options, message):
    with pytest.raises(uw.ParameterError, match=message):
        uw.Workflow("t", "y", **options)


DIFFICULT_COUNTS = {  # the factor of the mean, and the shape of a gamma noise factor
    "sparse": (0.02, 1e9),
    "overdispersed": (5, 0.1),
    "large": (1e7, 1e15),
    "leading zeros": (20 * (np.arange(3000) > 600) + 1e-9, 1e9),
}


@pytest.mark.parametrize("kind", DIFFICULT_COUNTS)
@pytest.mark.parametrize("seed", [2, 3])
def test_default_backtest_is_close_to_the_true_deviance(kind, seed):
    (scale, shape), rng = DIFFICULT_COUNTS[kind], np.random.default_rng(seed)
    x = rng.normal(size=(3000, 4))
    mean = scale * np.exp(x @ [0.6, -0.4, 0.2, 0])
    y = rng.poisson(mean * rng.gamma(shape, 1 / shape, 3000))
    data = pl.DataFrame(x).with_columns(t=np.arange(3000), y=y)
    actual = uw.backtest(uw.Workflow("t", "y", family="poisson"), data).scores()["deviance"][0]

    assert actual < 1.08 * sm.families.Poisson().deviance(y[1500:], mean[1500:]) / 1500


@pytest.mark.parametrize("seed", [4, 5])
def test_drift_is_followed_after_a_level_starts_with_zeros(seed):
    rng, row_count = np.random.default_rng(seed), 29_000
    day, region = np.sort(rng.integers(0, 1400, row_count)), rng.integers(0, 4, row_count)
    is_young, years = rng.random(row_count) < 0.3, rng.uniform(0.1, 1, row_count).round(2)
    rate = np.exp(-1.2 + np.array([0, 0.3, -0.2, 0.5])[region] + is_young * (0.1 + day / 1826))
    columns = {"t": day, "region": np.array(list("ENSW"))[region], "young": is_young * 1}
    data = pl.DataFrame(columns | {"years": years, "y": rng.poisson(years * rate)})
    fit = uw.Workflow("t", "y", family="poisson", exposure="years").fit(data)

    # The slope ends at 0.87, and its mean over the history is 0.5.
    assert fit.coefficients().filter(term="young")["estimate"].item() > 0.68


@pytest.mark.parametrize("label_time", [None, "t"])
@pytest.mark.parametrize("chunk_rows", [None, 40])
def test_last_value_is_last_rate_times_exposure(label_time, chunk_rows):
    data = make_claims("poisson", 200).with_columns(t=pl.col("t") // 2, known=pl.col("t") // 2)
    workflow = make_workflow("poisson", decay=None, features="x", label_time=label_time and "known")
    y, years = data["y", "years"].to_numpy().T.reshape(2, 100, 2)
    rates = y.sum(axis=1, keepdims=True) / years.sum(axis=1, keepdims=True)

    backtest = uw.backtest(workflow, data, start=50, chunk_rows=chunk_rows)
    holdout = uw.evaluate(workflow, data[:100], data[100:])

    for result, known_rates in (backtest, rates[49:-1]), (holdout, rates[49]):
        actual = result.scores().filter(model="last value")["mae"].item()
        assert actual == pytest.approx(np.abs(y[50:] - known_rates * years[50:]).mean())


def test_extreme_feature_is_clipped_to_one_range_beyond_known_rows():
    data, workflow = make_claims("poisson", 400), make_workflow("poisson")
    low, high = data["x"][:-1].min(), data["x"][:-1].max()
    new = pl.DataFrame({"t": 399, "years": 1.0, "x": [high, 2 * high - low, 1e4]})

    at_maximum, at_limit, actual = workflow.fit(data[:-1]).predict(new)["prediction"]
    backtest = uw.backtest(
        workflow, pl.concat([data[:-1], new[2:].with_columns(y=0.0)], how="diagonal_relaxed")
    )

    assert at_limit / at_maximum == pytest.approx(np.exp(0.5 * (high - low)), rel=0.5)
    assert actual == pytest.approx(at_limit) == backtest.predictions["prediction"][-1]
