"""A verdict claims no more than the evidence supports."""

import json
import subprocess
import sys
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import upweight as uw
from upweight.base.errors import Arg
from upweight.evaluation.diagnostics import registry

WORKFLOW = uw.Workflow(time="t", target="y")


def make_table(drift, rows=800, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    y = np.cumsum(rng.normal(scale=drift, size=rows)) + 2 * x + rng.normal(size=rows)
    return pl.DataFrame({"t": np.arange(rows), "x": x, "y": y})


def get_finding(result):
    return result.verdict().to_dict()["findings"][0]


def get_text(result):
    return " ".join(str(result).split())


def test_verdict_reports_gains_and_half_life_under_drift():
    result = uw.backtest(WORKFLOW, make_table(drift=0.2))
    model, no_decay, naive = result.scores()["rmse"]
    profile = result.half_lives.sort("rmse")
    assert get_text(result).startswith(
        f"Forgetting helps: RMSE is {1 - model / no_decay:.1%} lower"
    )
    assert f"beats the last value: RMSE is {1 - model / naive:.1%} lower" in get_text(result)
    assert get_finding(result)["best_half_life"]["length"] == profile["half_life"][0]
    assert 2 <= profile["half_life"][0] <= 16


def test_verdict_reports_no_gain_on_stationary_data():
    results = [uw.backtest(WORKFLOW, make_table(drift=0, seed=seed)) for seed in range(20)]
    assert sum(str(each).startswith("Forgetting does not help here") for each in results) >= 17
    assert sum(each.half_lives["plausible"][-1] for each in results) >= 18
    assert not any(each.half_lives["plausible"][0] for each in results)


def test_verdict_reports_harmful_decay():
    result = uw.backtest(uw.Workflow(time="t", target="y", decay=3), make_table(drift=0))
    assert get_finding(result)["outcome"] == "hurts"
    assert "higher than with no decay (more than noise" in get_text(result)


def test_verdict_reports_loss_to_naive_baseline():
    result = uw.backtest(uw.Workflow(time="t", target="y", decay=None), make_table(drift=3))
    assert "does not forget" in get_text(result)
    assert "loses to the last value" in get_text(result)


def test_verdict_makes_no_claim_from_three_timestamps():
    result = uw.backtest(WORKFLOW, make_table(drift=1, rows=200), start=197)
    assert "too few times to tell from noise" in get_text(result)
    assert not result.comparisons()["more_than_noise"].any()


def test_verdict_claims_no_gain_on_constant_target():
    result = uw.backtest(WORKFLOW, make_table(drift=0, rows=100).with_columns(y=0.7))
    assert get_finding(result)["outcome"] == "does not help"
    assert "no better than the last value" in get_text(result)


@pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")
def test_verdict_opens_with_leak_and_claims_no_gain():
    lag = pl.col("y").shift()
    data = make_table(drift=0.2).with_columns(lag1=lag, diff1=pl.col("y") - lag).drop_nulls()
    result = uw.backtest(WORKFLOW, data)
    assert str(result).startswith("Likely leak: 'lag1' and 'diff1' rebuild 'y'")
    assert not any(word in get_text(result) for word in ("helps", "beats", "lower"))
    assert get_finding(result)["over_naive"] is None

    honest = uw.Workflow(time="t", target="y", features=["x"])
    both = uw.backtest({"honest": honest, "leaky": WORKFLOW}, data).verdict()
    assert both.headline.startswith("'leaky': Likely leak")
    assert both.best == "honest"


def test_verdict_ranks_several_workflows():
    workflows = {"blind": uw.Workflow(time="t", target="y", features=[]), "with x": WORKFLOW}
    result = uw.backtest(workflows, make_table(drift=0.2))
    assert str(result).startswith("'with x' is best")
    first = result.comparisons().row(0, named=True)
    assert (first["model"], first["against"], first["more_than_noise"]) == ("blind", "with x", True)
    assert first["gain"] < 0
    assert set(result.half_lives["model"]) == set(workflows)


def test_profile_likelihood_matches_walk_forward_residuals():
    data = make_table(drift=0.2)
    no_decay = uw.backtest(WORKFLOW, data).half_lives.row(-1, named=True)
    rows = uw.backtest(uw.Workflow(time="t", target="y", decay=None), data).predictions
    errors = (rows["actual"] - rows["prediction"]).to_numpy()
    likelihood = stats.norm.logpdf(errors, scale=np.sqrt(np.mean(errors**2))).sum()
    assert no_decay["half_life"] is None
    assert no_decay["log_likelihood"] == pytest.approx(likelihood, rel=1e-4)


def test_shuffled_pandas_input_keeps_order_and_index():
    data = make_table(drift=0.2, rows=100).to_pandas().rename(index="row {}".format)
    data = data.assign(kind=np.where(data["x"] > 0, "up", "down")).sample(frac=1, random_state=0)
    result = uw.backtest(uw.Workflow(time="t", target="y", features=["x"]), data, start=50)
    pd.testing.assert_series_equal(
        result.predictions["actual"], data["y"][data["t"] >= 50], check_names=False
    )
    assert result.scores(by="kind")["kind"].unique().tolist() == ["down", "up"]


def test_output_columns_yield_to_input_column_names():
    data = (
        make_table(drift=0.2, rows=100).rename({"t": "prediction"}).with_columns(model=pl.lit("T"))
    )
    result = uw.backtest(uw.Workflow(time="prediction", target="y", group="model"), data, start=50)
    rows = result.predictions
    assert rows.columns == ["prediction", "model", "prediction_", "model_", "actual"]
    assert rows["prediction"].to_list() == list(range(50, 100))
    assert result.scores(by="model").row(0)[:2] == ("T", "linear")


def test_to_dict_is_json_with_half_lives_in_seconds():
    days = [date(2020, 1, 1) + timedelta(day) for day in range(800)]
    result = uw.backtest(WORKFLOW, make_table(drift=0.2).with_columns(t=pl.Series(days)))
    values = json.loads(json.dumps(result.verdict().to_dict(), allow_nan=False))
    best = result.half_lives.sort("rmse")["half_life"][0]
    assert values["findings"][0]["best_half_life"]["length"] == best.total_seconds()
    assert values["scores"] == result.scores().to_dicts()


def test_verdict_escapes_model_names():
    result = uw.backtest({"<b>\x1b[2J": WORKFLOW}, make_table(drift=0.2, rows=100))
    assert "\x1b" not in str(result)
    assert "<b>" not in result._repr_html_()
    assert "&lt;b&gt;" in result._repr_html_()


def test_printing_result_imports_no_heavy_module():
    code = (
        "import sys, upweight as uw;"
        "str(uw.backtest(uw.Workflow(time='date', target='ridership'), uw.datasets.chicago()));"
        "print(*{'scipy.stats', 'scipy.special', 'pandas', 'matplotlib'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    )
    assert not process.stdout.strip()


def make_store_panel(drift, seed=0):
    """Five stores whose levels differ, and wander by `drift`."""
    rng = np.random.default_rng(seed)
    levels = 3 * np.arange(5) + np.cumsum(rng.normal(scale=drift, size=(200, 5)), axis=0)
    y = (levels + rng.normal(size=levels.shape)).ravel()
    return pl.DataFrame({"t": np.arange(1000) // 5, "store": list("abcde") * 200, "y": y})


def make_panel(y):
    """`y` has shape (timestamps, stores)."""
    t, store = np.indices(y.shape).reshape(2, -1)
    return pl.DataFrame({"t": t, "store": store, "y": y.ravel()})


PANEL = uw.Workflow(time="t", target="y", group="store")


@pytest.mark.parametrize("seed", range(4))
def test_verdict_does_not_credit_static_group_levels_to_decay(seed):
    result = uw.backtest(PANEL, make_store_panel(drift=0, seed=seed))
    assert get_finding(result)["outcome"] in ("does not help", "hurts")
    # The noise has a standard deviation of 1, and the levels one of 4.2.
    assert result.scores().filter(model="no decay")["rmse"].item() < 1.1


def test_verdict_does_not_credit_fixed_group_effects_to_decay():
    outcomes = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(60, 20))
        y = np.exp(0.3 * (x + rng.normal(size=x.shape) + rng.normal(size=20)))
        frame = make_panel(y).with_columns(x=x.ravel())
        result = uw.backtest(replace(PANEL, target_transform="log"), frame)
        outcomes.append(get_finding(result)["outcome"])
    assert outcomes.count("helps") <= 3


def test_verdict_does_not_credit_fixed_class_rates_to_decay():
    outcomes = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        y = rng.random((80, 15)) < rng.uniform(0.1, 0.9, 15)
        outcomes.append(get_finding(uw.backtest(PANEL, make_panel(y)))["outcome"])
    assert "helps" not in outcomes


@pytest.mark.parametrize("chunk_rows", [None, 500])
def test_verdict_names_single_group_that_decides_outcome(chunk_rows):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(200, 10))
    y[:, 7] += 5 * rng.normal(size=200).cumsum()
    result = uw.backtest(replace(PANEL, per_group=True), make_panel(y), chunk_rows=chunk_rows)

    assert get_finding(result)["over_no_decay"]["more_than_noise"]
    assert get_finding(result)["outcome"] == "unclear"
    assert get_text(result).startswith("One group decides whether forgetting helps")
    assert "without 7" in get_text(result)


def test_verdict_names_single_series_that_decides_forecast_comparison():
    y = np.random.default_rng(0).normal(size=(200, 6)).cumsum(axis=0)
    y[:, 2] = np.arange(200)
    forecaster = uw.Forecaster("t", "y", group="store", horizon=8, season=None)

    assert "without 2" in uw.backtest(forecaster, make_panel(y)).verdict().headline


def test_verdict_reports_rounded_copy_of_target_as_leak():
    y = (100 + 28 * np.random.default_rng(0).normal(size=1000)).round(2)
    frame = pl.DataFrame({"t": np.arange(1000), "with_tax": (1.2 * y).round(2), "y": y})
    with pytest.warns(uw.UpweightWarning, match="'with_tax' rebuilds 'y'"):
        result = uw.backtest(WORKFLOW, frame)

    assert get_finding(result)["outcome"] == "leak"


def test_registered_diagnostic_extends_verdict(monkeypatch):
    def count_rows(evidence, finding):
        return finding.with_detail(f"Counted {evidence.metrics.row_count} rows.")

    monkeypatch.setattr(registry, "DIAGNOSTICS", [*registry.DIAGNOSTICS, count_rows])

    assert uw.backtest(WORKFLOW, make_table(0)).verdict().details[-1] == "Counted 400 rows."


def test_verdict_text_keeps_parameter_references():
    result = uw.backtest(replace(WORKFLOW, decay=None), make_table(drift=3))

    assert Arg("decay", "auto") in repr(result).parts
    assert "try decay='auto'." in get_text(result)


def test_verdict_credits_drifting_group_levels_to_decay():
    assert get_finding(uw.backtest(PANEL, make_store_panel(drift=0.5)))["outcome"] == "helps"


@pytest.mark.parametrize("steps", [[], [uw.steps.Lag("y", rows=1)]])
def test_holdout_tests_decay_only_on_later_rows(steps):
    workflow, rows = (
        uw.Workflow(time="t", target="y", group="store", steps=steps),
        make_store_panel(drift=0.5),
    )
    outcomes = [
        get_finding(uw.evaluate(workflow, *split))["outcome"]
        for split in (
            uw.splits.by_group(rows, "store", test=["c"]),
            (rows.gather_every(2), rows.gather_every(2, 1)),
            uw.splits.by_time(rows, "t", test=0.1),
        )
    ]
    assert [outcome == "not tested" for outcome in outcomes] == [True, True, False]


def test_verdict_does_not_generalize_from_one_fixed_decay():
    result = uw.backtest(uw.Workflow(time="t", target="y", decay=1e6), make_table(drift=0.03))
    assert get_text(result).startswith("This decay does not help here")


def test_summary_scores_merge_equal_no_decay_rows():
    workflows = {name: uw.Workflow(time="t", target="y", decay=name) for name in ("auto", 50)}
    names = uw.backtest(workflows, make_table(drift=0.2)).verdict().summary_scores["model"]
    assert names.to_list() == ["auto", "50", "no decay", "last value"]


def test_verdict_reports_undercoverage():
    stationary = make_table(drift=0)
    volatile = stationary.with_columns(
        pl.when(pl.col("t") < 600).then("y").otherwise(3 * pl.col("y"))
    )
    texts = [
        get_text(uw.evaluate(WORKFLOW, rows[:600], rows[600:], level=0.9))
        for rows in (stationary, volatile)
    ]
    assert ["90% intervals were too narrow" in text for text in texts] == [False, True]


@pytest.mark.parametrize("seed", range(6))
def test_forgetting_helps_on_random_walk(seed):
    steps = 0.04 * np.random.default_rng(seed).standard_t(3, 1500)
    table = pl.DataFrame({"t": range(1500), "y": 3 + steps.cumsum()})
    assert uw.backtest(WORKFLOW, table).verdict().findings[0].outcome == "helps"
