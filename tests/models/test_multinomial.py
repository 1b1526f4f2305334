"""The multinomial model, against statsmodels and scikit-learn."""

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from tables import get_estimates

import upweight as uw

PROBABILITIES = cs.starts_with("probability_")


def make_classes(row_count=1500, class_count=4, scale=1.0, seed=0):
    """Return a table with three features, and its true class probabilities."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 3))
    logits = rng.normal(0, 0.5, class_count) + scale * x @ rng.normal(size=(3, class_count))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    data = pl.DataFrame(x, ["a", "b", "c"]).with_columns(
        t=np.arange(row_count), y=labels.astype(str)
    )
    return data, softmax(logits, axis=1)


def fit_reference(data, decay):
    weights = None if decay is None else uw.weights(data["t"], decay)
    model = LogisticRegression(alpha=0, solver="newton-cg", tol=1e-12)
    return model.fit(data["a", "b", "c"].to_numpy(), data["y"].to_numpy(), sample_weight=weights)


def predict_probabilities(fit, data):
    return fit.predict(data.with_columns(t=data["t"].max() + 1)).select(PROBABILITIES).to_numpy()


@pytest.mark.parametrize("decay", [None, 300, uw.Window(700), uw.PowerDecay(1, 200)], ids=str)
def test_explicit_decay_equals_weighted_multinomial_regression(decay):
    data, _ = make_classes()
    expected = fit_reference(data, decay)
    fit = uw.Workflow("t", "y", family="multinomial", decay=decay).fit(data)
    coefficients = np.column_stack([expected.intercept_, expected.coef_])

    assert_allclose(
        get_estimates(fit), (coefficients - coefficients.mean(axis=0)).ravel(), atol=1e-6
    )
    assert_allclose(
        predict_probabilities(fit, data),
        expected.predict_proba(data["a", "b", "c"].to_numpy()),
        atol=1e-6,
    )


def test_standard_errors_match_statsmodels():
    data, _ = make_classes(3000, scale=0.5)
    x, y = sm.add_constant(data["a", "b", "c"].to_numpy()), data["y"].cast(int).to_numpy()
    covariance = sm.MNLogit(y, x).fit(disp=False, cov_type="HC0").cov_params()
    centering = np.kron((np.eye(4) - 1 / 4)[:, 1:], np.eye(4))
    expected = np.sqrt(np.diag(centering @ covariance @ centering.T))
    workflow = uw.Workflow("t", "y", decay=None)
    updated = workflow.fit(data[:1000]).update(data[1000:])

    assert_allclose(
        get_estimates(workflow.fit(data), "std_error", errors="HC0"), expected, rtol=1e-6
    )
    assert np.abs(get_estimates(updated, "std_error") / expected - 1).mean() < 0.1


@pytest.mark.parametrize("decay", [None, 500, uw.Window(1000)], ids=str)
@pytest.mark.parametrize("class_count", [3, 8])
def test_update_approximates_a_refit(decay, class_count):
    data, _ = make_classes(3000, class_count)
    fit = uw.Workflow("t", "y", decay=decay).fit(data[:1000]).update(data[1000:])
    expected = fit_reference(data, decay).predict_proba(data["a", "b", "c"].to_numpy())

    assert np.abs(predict_probabilities(fit, data) - expected).max(axis=1).mean() < 0.02


def test_default_recovers_the_probability_of_a_middle_class():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 1))
    expected = softmax(3 * x * np.array([-1, 0, 1]) + np.array([0, 1, 0]), axis=1)
    labels = (rng.random((10_000, 1)) > expected.cumsum(1)).sum(1)
    data = pl.DataFrame({"t": np.arange(10_000), "x": x[:, 0], "y": labels.astype(str)})
    actual = uw.Workflow("t", "y").fit(data[:5000]).predict(data[5000:]).select(PROBABILITIES)

    assert np.abs(actual.to_numpy() - expected[5000:]).max(axis=1).mean() < 0.02


@pytest.mark.parametrize(("class_count", "scale"), [(3, 4), (6, 2), (10, 1)])
def test_default_backtest_is_close_to_the_true_log_loss(class_count, scale):
    data, probabilities = make_classes(6000, class_count, scale)
    actual = uw.backtest(uw.Workflow("t", "y"), data, start=3000).scores()["log_loss"][0]

    assert actual < 1.025 * log_loss(data["y"][3000:], probabilities[3000:])


def test_default_follows_a_permutation_of_the_classes():
    data, _ = make_classes(3000, 3, scale=2)
    rotated = ((pl.col("y").cast(int) + (pl.col("t") >= 1500)) % 3).cast(str)
    actual, undecayed = (
        uw.backtest(
            uw.Workflow("t", "y", decay=decay), data.with_columns(rotated), start=1800
        ).scores()["log_loss"][0]
        for decay in ("auto", None)
    )

    assert actual < 0.6 * undecayed


@pytest.mark.parametrize("decay", ["auto", 200, uw.Window(300)], ids=str)
def test_backtest_equals_a_fit_at_the_origins_around_a_new_class(decay):
    data, _ = make_classes(700)
    first_time = pl.col("y").replace_strict({"2": 301, "3": 500}, default=0)
    data = data.filter(pl.col("t") >= first_time)
    workflow = uw.Workflow("t", "y", decay=decay)
    backtested = uw.backtest(workflow, data, start=250).predictions
    for label in "23":
        index = (data["y"] == label).arg_max()
        for stop in index, index + 1:
            fit = workflow.fit(data[:100]).update(data[100:stop])
            expected = fit.predict(data[stop]).select(PROBABILITIES)
            actual = backtested.filter(t=data["t"][stop]).select(expected.columns)

            assert_allclose(actual.to_numpy(), expected.to_numpy(), atol=1e-9)


@pytest.mark.filterwarnings("ignore:.*has probably leaked")
def test_separated_classes_get_a_ridge_and_a_warning():
    data, probabilities = make_classes(300, 3)
    data = data.with_columns(y=probabilities.argmax(axis=1).astype(str))
    with pytest.warns(uw.UpweightWarning, match="separate"):
        fit = uw.Workflow("t", "y", decay=None).fit(data)

    assert (
        predict_probabilities(fit, data).argmax(axis=1) == probabilities.argmax(axis=1)
    ).mean() > 0.95


@pytest.mark.parametrize(
    "options",
    [{}, {"decay": uw.Window(200)}, {"group": "g"}, {"group": "g", "per_group": True}],
    ids=str,
)
def test_saved_fit_gains_a_class_as_one_in_memory_does(options, tmp_path):
    data = make_classes(600)[0].filter((pl.col("y") < "2") | (pl.col("t") > 300))
    data = data.with_columns(g=pl.col("t") % 2)
    fit = loaded = uw.Workflow("t", "y", features=["a", "b", "c"], **options).fit(data[:100])
    for rows in data[100:300], data[300:]:
        loaded.save(tmp_path / "fit.uw")
        fit, loaded = fit.update(rows), uw.load(tmp_path / "fit.uw").update(rows)

    assert_allclose(
        predict_probabilities(loaded, data), predict_probabilities(fit, data), atol=1e-9
    )
