"""Classification: task inference, the logistic fit, and classes that appear or disappear."""

import numpy as np
import pandas as pd
import polars as pl
import polars.selectors as cs
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from tables import assert_close, get_estimates, make_drifting_data, make_scenario

import upweight as uw

PROBABILITIES = cs.starts_with("probability_")


def make_workflow(**options):
    return uw.Workflow(**{"time": "t", "target": "y"} | options)


def make_binary_data(seed=0, rows=400, break_time=np.inf, logit_scale=1):
    """Labels with log odds of 0.5 + 2 x0 - x1, whose sign flips at one time."""
    table = make_drifting_data(seed, rows)
    logit = (0.5 + 2 * table["x0"] - table["x1"]).to_numpy() * np.where(
        table["t"] < break_time, 1, -1
    )
    return table.with_columns(
        y=logit_scale * logit + np.random.default_rng([seed, 1]).logistic(size=rows) > 0
    )


def fit_statsmodels(rows, half_life):
    weights = 0.5 ** ((rows["t"].max() - rows["t"]).to_numpy() / half_life)
    x, y = sm.add_constant(rows["x0", "x1"].to_numpy()), rows["y"].cast(float).to_numpy()
    return sm.GLM(y, x, sm.families.Binomial(), var_weights=weights).fit(tol=1e-12)


def predict_statsmodels(solution, rows):
    return solution.predict(sm.add_constant(rows["x0", "x1"].to_numpy(), has_constant="add"))


TEXT_LABELS = pl.when("y").then(pl.lit("yes")).otherwise(pl.lit("no"))
LABELS = {
    "Boolean": (pl.col("y"), "false", "true"),
    "integers": (pl.col("y").cast(pl.Int8), "0", "1"),
    "floats": (pl.col("y").cast(float), "0", "1"),
    "text": (TEXT_LABELS, "no", "yes"),
    "categorical": (TEXT_LABELS.cast(pl.Categorical), "no", "yes"),
}


@pytest.mark.parametrize("seed", [0, 3])
@pytest.mark.parametrize("kind", LABELS)
def test_explicit_decay_matches_statsmodels_for_every_label_type(kind, seed):
    (label, no, yes), rows = LABELS[kind], make_binary_data(seed)
    solution = fit_statsmodels(rows, 80)
    fit = make_workflow(decay=80).fit(rows.with_columns(y=label))
    actual = fit.predict(rows)

    assert actual.columns == ["t", "prediction", f"probability_{no}", f"probability_{yes}"]
    assert_allclose(actual[f"probability_{yes}"], predict_statsmodels(solution, rows), atol=1e-6)
    assert_allclose(get_estimates(fit), solution.params, rtol=1e-6)
    expected_classes = rows.with_columns(y=predict_statsmodels(solution, rows) > 0.5).select(
        y=label
    )["y"]
    assert actual["prediction"].to_list() == expected_classes.to_list()


@pytest.mark.filterwarnings("ignore:.*came before the last label")
def test_task_overrides_the_target_type():
    rows = make_binary_data().with_columns(pl.col("y").cast(int))
    as_number = (
        make_workflow(task="regression", features=[], decay=None).fit(rows).predict(rows[:1])
    )
    grades = make_workflow(task="classification").fit(rows.with_columns(y=pl.col("t") % 3 * 5))

    assert as_number.row(0) == pytest.approx((0, rows["y"].mean()))
    assert grades.predict(rows[:1]).columns[2:] == [f"probability_{n}" for n in (0, 5, 10)]


@pytest.mark.parametrize("decay", [None, 80])
def test_online_irls_approximates_a_refit(decay):
    rows = make_binary_data()
    backtested = uw.backtest(make_workflow(decay=decay), rows, start=300).predictions[
        "probability_true"
    ]
    updated = make_workflow(decay=decay).fit(rows[:200]).update(rows[200:300]).predict(rows[300:])
    refitted = [
        predict_statsmodels(fit_statsmodels(rows[:t], decay or np.inf), rows[t : t + 1])[0]
        for t in range(300, 400, 5)
    ]
    at_300 = predict_statsmodels(fit_statsmodels(rows[:300], decay or np.inf), rows[300:])

    assert np.abs(backtested.to_numpy()[::5] - refitted).mean() < 0.03
    assert np.abs(updated["probability_true"].to_numpy() - at_300).mean() < 0.03


def test_auto_decay_matches_no_decay_on_well_separated_classes():
    ratios = []
    for seed in range(8):
        rows = make_binary_data(seed, rows=3000, logit_scale=6)
        default, undecayed = (
            uw.evaluate(make_workflow(decay=decay), rows[:1000], rows[1000:]).scores()["brier"][0]
            for decay in ("auto", None)
        )
        ratios.append(np.sqrt(default / undecayed))

    assert np.mean(ratios) < 1.02


def test_multiclass_log_loss_is_close_to_multinomial_regression():
    rng, rows = np.random.default_rng(0), make_drifting_data(row_count=3000, feature_count=4)
    x = rows.select(cs.starts_with("x")).to_numpy()
    y = (2 * x @ rng.normal(size=(4, 6)) + rng.gumbel(size=(3000, 6))).argmax(axis=1)
    rows = rows.with_columns(y=pl.Series(y).cast(pl.String))
    multinomial = LogisticRegression().fit(x[:2000], y[:2000]).predict_proba(x[2000:])

    actual = uw.evaluate(make_workflow(), rows[:2000], rows[2000:]).scores()["log_loss"][0]
    assert actual < 1.1 * log_loss(y[2000:], multinomial)


def test_auto_decay_adapts_to_a_sign_change():
    scores = uw.backtest(
        make_workflow(), make_binary_data(rows=900, break_time=450), start=550
    ).scores()
    decayed, undecayed = scores["log_loss"][:2]

    assert decayed < 0.85 * undecayed


@pytest.mark.parametrize("decay", ["auto", None, 25, 0.5])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.filterwarnings("ignore:.*came before the last label")
@pytest.mark.filterwarnings("ignore:.*effective rows")
@pytest.mark.filterwarnings("ignore:.*separate the classes")
@pytest.mark.filterwarnings("ignore:.*missing values of")
def test_probabilities_sum_to_one_and_prediction_is_their_argmax(seed, decay):
    case = make_scenario(seed, decay, classes=4)
    for actual in case.run_backtest(), case.workflow.fit(case.data).predict(case.data):
        probabilities = actual.select(PROBABILITIES)
        names = np.array([name.removeprefix("probability_") for name in probabilities.columns])

        assert probabilities.to_numpy().min() >= 0
        assert_allclose(probabilities.sum_horizontal(), 1)
        assert (
            actual["prediction"].to_list()
            == names[probabilities.to_numpy().argmax(axis=1)].tolist()
        )


@pytest.mark.parametrize("decay", ["auto", None, 40])
def test_late_class_has_zero_probability_until_observed(decay):
    is_new = (pl.col("t") >= 250) & (pl.col("x1") > 0.5)
    rows = make_binary_data(rows=600).with_columns(
        y=pl.when(is_new).then(pl.lit("maybe")).otherwise(TEXT_LABELS)
    )
    result = uw.backtest(make_workflow(decay=decay), rows, start=200)
    actual, first = result.predictions, rows.filter(is_new)["t"][0]
    updated = make_workflow(decay=decay).fit(rows[:200]).update(rows[200:550]).predict(rows[550:])

    assert actual.filter(pl.col("t") <= first)["probability_maybe"].max() == 0
    assert np.isfinite(result.scores()["log_loss"][0])
    for late in actual.tail(50), updated:
        probability, is_new_class = late["probability_maybe"], rows["y"][550:] == "maybe"
        assert (
            probability.filter(is_new_class).mean()
            > probability.filter(~is_new_class).mean() + 0.25
        )


@pytest.mark.parametrize("decay", ["auto", 2])
@pytest.mark.filterwarnings("ignore:.*effective rows")
@pytest.mark.filterwarnings("ignore:.*separate the classes")
def test_fully_decayed_class_keeps_probabilities_valid(decay):
    is_early = pl.col("t") < 20
    rows = make_binary_data(rows=3000).with_columns(
        y=pl.when(is_early).then(pl.lit("old")).otherwise(TEXT_LABELS)
    )
    backtested = uw.backtest(make_workflow(decay=decay), rows).predictions
    fitted = make_workflow(decay=decay).fit(rows).predict(rows[:100].with_columns(t=3000))

    for actual in backtested, fitted:
        assert_allclose(actual.select(PROBABILITIES).sum_horizontal(), 1)
        assert actual["probability_old"].mean() < 0.15


def test_backtest_can_start_with_one_observed_class():
    rows = make_binary_data(rows=100).with_columns(
        y=pl.when(pl.col("t") < 60).then(pl.lit("no")).otherwise(TEXT_LABELS)
    )
    actual = uw.backtest(make_workflow(), rows).predictions

    assert actual["prediction"][:10].to_list() == ["no"] * 10
    assert_allclose(actual.select(PROBABILITIES).sum_horizontal(), 1)


@pytest.mark.filterwarnings("ignore:.*has probably leaked")
def test_separated_classes_give_finite_predictions_and_a_warning():
    rows = make_drifting_data().with_columns(y=pl.col("x0") > 0)
    with pytest.warns(uw.UpweightWarning, match="separate"):
        fit = make_workflow(decay=None).fit(rows)

    assert (fit.predict(rows)["prediction"] == rows["y"]).mean() > 0.97
    assert fit.coefficients()["std_error"].is_null().all()


@pytest.mark.parametrize("decay", ["auto", 25])
@pytest.mark.parametrize("classes", [2, 3])
def test_renaming_classes_changes_no_probability(classes, decay):
    case = make_scenario(2, decay, classes, {"ties", "groups"})
    data = case.data.with_columns(pl.col("y").cast(pl.String))
    names = sorted(data["y"].unique())
    reversed_order = data.with_columns(pl.col("y").replace(names, list("cba"[: len(names)])))
    actual, expected = (
        case.run_backtest(rows).select(PROBABILITIES) for rows in (reversed_order, data)
    )

    assert_allclose(actual.to_numpy()[:, ::-1], expected.to_numpy(), atol=0.01)


def test_missing_label_is_not_a_class():
    rows = make_binary_data().with_columns(y=pl.when(pl.col("t") % 7 > 0).then(TEXT_LABELS))
    fit = make_workflow(decay=80).fit(rows)

    assert fit.summary()["left_out"] == {"no label": 58}
    assert_close(fit.predict(rows), make_workflow(decay=80).fit(rows.drop_nulls()).predict(rows))


@pytest.mark.parametrize(
    ("labels", "pattern"),
    [
        (["a"] * 6, "single class 'a'"),
        ([True] * 6, "single class"),
        (["a", 1, "b", 2.5, "a", 1], "'y'.*one plain type"),
        ([[1], [2]] * 3, "'y'.*type"),
    ],
)
def test_invalid_labels_are_rejected(labels, pattern):
    rows = pd.DataFrame({"t": range(6), "y": labels})
    for call in make_workflow().fit, lambda data: uw.backtest(make_workflow(), data):
        with pytest.raises(uw.UpweightError, match=pattern):
            call(rows)


def test_non_binary_later_label_error_suggests_task():
    rows = pl.DataFrame({"t": range(8), "y": [0, 1, 1, 0, 1, 0, 1, 7]})
    with pytest.raises(uw.UpweightError, match="task="):
        uw.backtest(make_workflow(), rows)
    with pytest.raises(uw.UpweightError, match="task="):
        make_workflow().fit(rows[:6]).update(rows[6:])

    assert "rmse" in uw.backtest(make_workflow(task="regression"), rows).scores().columns


def test_intervals_and_log_transform_are_rejected_for_classes():
    rows = make_binary_data(rows=50).with_columns(y=TEXT_LABELS)
    with pytest.raises(uw.UpweightError, match="level="):
        make_workflow().fit(rows).predict(rows, level=0.9)
    with pytest.raises(uw.UpweightError, match="level="):
        uw.backtest(make_workflow(), rows, level=0.9)
    with pytest.raises(uw.UpweightError, match="target_transform"):
        make_workflow(target_transform="log").fit(rows)
