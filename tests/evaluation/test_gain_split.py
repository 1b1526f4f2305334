"""The verdict credits each gain to its cause."""

import json
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

import upweight as uw

WORKFLOW = uw.Workflow("t", "y")
CAUSES = "derived_features", "autocorrelated_errors", "drift"


def simulate_table(traits, seed=0, time_count=800, group_count=1):
    rng, day = np.random.default_rng(seed), np.arange(time_count)[:, None]
    x, noise, steps = rng.normal(size=(3, time_count, group_count))
    y = 2 * x + lfilter([1], [1, -0.5 * ("autocorrelation" in traits)], noise, axis=0)
    effects = {
        "weekday": np.array([0, 1, 2, 0, -1, 3, -2])[day % 7],
        "curve": x * x,
        "change": np.diff(x, axis=0, prepend=0),
        "slope drift": x * 0.08 * steps[:, :1].cumsum(axis=0),
        "level shift": 4 * (day > 0.6 * time_count),
        "groups": 2 * np.arange(group_count),
    }
    y += sum(effects[name] for name in traits if name in effects)
    times = [date(2020, 1, 1) + timedelta(int(index)) for index in day.repeat(group_count)]
    groups = {"g": np.arange(y.size) % group_count} if group_count > 1 else {}
    return pl.DataFrame({"t": times, "x": x.ravel(), "y": y.ravel()} | groups)


def get_finding(result):
    return result.verdict().to_dict()["findings"][0]


def list_causes(finding):
    """Return the causes of a significant gain of over 2%."""
    split = finding["gain_split"]
    return [
        name for name in CAUSES if split[name]["more_than_noise"] and split[name]["gain"] > 0.02
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("traits", "expected"),
    [
        ((), []),
        (("weekday",), ["derived_features"]),
        (("curve",), ["derived_features"]),
        (("change",), ["derived_features"]),
        (("autocorrelation",), ["autocorrelated_errors"]),
        (("slope drift",), ["drift"]),
        (("level shift",), ["drift"]),
        (("weekday", "autocorrelation"), ["derived_features", "autocorrelated_errors"]),
        (("weekday", "groups"), ["derived_features"]),
        (("autocorrelation", "groups"), ["autocorrelated_errors"]),
    ],
)
def test_gain_is_credited_to_simulated_cause(traits, expected, seed):
    has_groups = "groups" in traits
    data = simulate_table(traits, seed, *((300, 6) if has_groups else ()))
    result = uw.backtest(replace(WORKFLOW, group="g" if has_groups else None), data)
    finding = get_finding(result)

    assert list_causes(finding) == expected
    assert (finding["outcome"] == "helps") == bool(set(expected) - {"derived_features"})
    assert ("never moved" in " ".join(finding["details"])) == ("autocorrelated_errors" in expected)


@pytest.mark.parametrize(
    ("trait", "expected"), [("autocorrelation", "autocorrelated_errors"), ("slope drift", "drift")]
)
def test_blend_credits_gain_to_simulated_cause(trait, expected):
    finding = get_finding(uw.backtest(replace(WORKFLOW, model="blend"), simulate_table([trait])))

    assert list_causes(finding) == [expected]
    assert ("never moved" in " ".join(finding["details"])) == (trait == "autocorrelation")


def test_per_group_gain_is_not_attributed_to_drift():
    data = simulate_table(["autocorrelation"], time_count=400, group_count=4)

    finding = get_finding(uw.backtest(replace(WORKFLOW, group="g", per_group=True), data))

    assert finding["gain_split"] is None
    assert "cannot tell drift from autocorrelated errors" in " ".join(finding["details"])


def test_gains_multiply_to_gain_over_model_without_decay():
    data = simulate_table(["weekday", "autocorrelation", "slope drift"])
    result = uw.backtest(WORKFLOW, data)
    undecayed_rmse = uw.backtest(replace(WORKFLOW, decay=None), data).scores()["rmse"][0]

    ratios = [1 - each["gain"] for each in get_finding(result)["gain_split"].values()]

    assert np.prod(ratios) == pytest.approx(result.scores()["rmse"][0] / undecayed_rmse, rel=1e-3)


def test_class_target_credits_weekday_to_derived_features():
    data = simulate_table(["weekday"]).with_columns(pl.col("y") > 0)

    assert list_causes(get_finding(uw.backtest(WORKFLOW, data))) == ["derived_features"]


def test_chunks_give_same_split():
    data = simulate_table(["weekday", "autocorrelation"])
    results = uw.backtest(WORKFLOW, data.lazy(), chunk_rows=150), uw.backtest(WORKFLOW, data)

    actual, expected = (
        [each["gain"] for each in get_finding(result)["gain_split"].values()] for result in results
    )

    assert actual == pytest.approx(expected)


def test_command_line_and_report_show_split(run, tmp_path):
    simulate_table(["autocorrelation"]).write_csv("rows.csv")
    command = "backtest rows.csv --time t --target y"

    text = run(f"{command} --report report.html").out

    assert "the relationship never moved" in " ".join(text.split())
    assert "the relationship never moved" in (tmp_path / "report.html").read_text()
    finding = json.loads(run(f"{command} --json").out)["findings"][0]
    assert list_causes(finding) == ["autocorrelated_errors"]


def test_loss_to_naive_baseline_is_headline():
    y = np.random.default_rng(0).normal(size=400).cumsum()
    data, workflow = pl.DataFrame({"t": np.arange(400), "y": y}), replace(WORKFLOW, decay=20)

    single = uw.backtest(workflow, data).verdict()
    several = uw.backtest({"a": workflow, "b": replace(workflow, decay=50)}, data).verdict()

    assert single.headline.startswith("The model loses to the last value")
    assert "than with no decay" in single.details[0]
    assert several.headline.startswith("'a': The model loses to the last value")
