"""Precision, recall, calibration tables and decision thresholds."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binomtest
from sklearn import metrics

import upweight as uw
from upweight.cli import main

WORKFLOW = uw.Workflow("t", "y", features=["x"])


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    x, time = rng.normal(size=12_000), np.arange(12_000) // 20
    y = rng.random(12_000) < 1 / (1 + np.exp(4 - 2 * x))
    return pl.DataFrame({"t": time, "x": x, "y": y, "half": time % 2})


@pytest.fixture(scope="module")
def result(frame):
    return uw.backtest(WORKFLOW, frame)


def test_precision_and_recall_match_scikit_learn(result):
    actual = result.scores(by="half").filter(model="linear")
    for half in 0, 1:
        y, p = result.predictions.filter(pl.col("t") % 2 == half)["actual", "probability_true"]
        expected = (
            metrics.average_precision_score(y, p),
            metrics.precision_score(y, p > 0.5),
            metrics.recall_score(y, p > 0.5),
        )
        assert_allclose(actual["average_precision", "precision", "recall"].row(half), expected)


@pytest.mark.parametrize("chunk_rows", [None, 2500])
def test_event_is_rarer_text_class(frame, result, chunk_rows):
    labelled = frame.with_columns(y=pl.when("y").then(pl.lit("fraud")).otherwise(pl.lit("ok")))
    actual = uw.backtest(WORKFLOW, labelled, chunk_rows=chunk_rows)
    names = "average_precision", "precision", "recall"
    assert_allclose(actual.scores()[names].row(0), result.scores()[names].row(0), atol=0.01)
    table = actual.get_calibration_table()
    assert set(table["class"]) == {"fraud"}
    assert (table["rows"] * table["actual"]).sum() == pytest.approx(frame["y"][6000:].sum())


def test_calibration_table_matches_rows_in_each_bin(result):
    table = result.get_calibration_table(bins=5)
    assert (table.height, table["rows"].sum()) == (5, 6000)
    for row in table.iter_rows(named=True):
        is_in_bin = pl.col("probability_true").is_between(*list(row.values())[1:3])
        y, p = result.predictions.filter(is_in_bin)["actual", "probability_true"]
        interval = binomtest(y.sum(), len(y)).proportion_ci(method="wilson")
        assert_allclose(list(row.values())[3:], [len(y), p.mean(), y.mean(), *interval], atol=1e-7)


def test_threshold_of_calibrated_model_follows_cost_ratio(result):
    decisions = result.choose_threshold(false_positive_cost=1, false_negative_cost=19)
    assert decisions.threshold == pytest.approx(0.05, rel=0.25)
    decision, is_event = decisions.predictions["decision", "is_event"]
    cost = (decision & ~is_event).mean() + 19 * (~decision & is_event).mean()
    assert decisions.scores["cost"][0] == pytest.approx(cost)
    assert decisions.scores["cost"].arg_min() == 0


@pytest.mark.parametrize("odds_factor", [0.1, 10])
def test_threshold_corrects_miscalibration_from_earlier_labels_only(result, odds_factor):
    scaled = result.runs[0].prediction * [1, odds_factor]
    run = replace(result.runs[0], prediction=scaled / scaled.sum(axis=1, keepdims=True))
    distorted = replace(result, runs=[run])
    decisions = distorted.choose_threshold(1, 9)
    odds = decisions.threshold / (1 - decisions.threshold)
    assert 0.5 < odds / (odds_factor / 9) < 2
    actual = np.where(result.scored.ticks >= 310, 1 - result.scored.actual, result.scored.actual)
    altered = replace(distorted, scored=replace(result.scored, actual=actual))
    thresholds = altered.choose_threshold(1, 9).predictions["threshold"]
    assert thresholds[:220].equals(decisions.predictions["threshold"][:220])
    assert not thresholds.equals(decisions.predictions["threshold"])


def test_threshold_ignores_labels_that_have_not_arrived(frame):
    is_late = (pl.col("t") >= 300) & (pl.col("x") > 0)
    late = frame.with_columns(known=pl.col("t") + 1000 * is_late, y=pl.col("y") | is_late)
    result = uw.backtest(replace(WORKFLOW, label_time="known"), late)
    decisions = result.choose_threshold()
    assert decisions.predictions["threshold"].min() == 0.5
    assert decisions.threshold < 0.05


def test_invalid_threshold_requests_are_rejected(frame, result):
    with pytest.raises(uw.UpweightError, match=r"false_negative_cost.*positive"):
        result.choose_threshold(1, 0)
    with pytest.raises(uw.UpweightError, match="predicted as a number"):
        uw.backtest(uw.Workflow("t", "x", features=[]), frame[:400]).choose_threshold()


def test_command_line_reports_decisions_and_calibration(frame, result, tmp_path, capsys):
    frame.drop("half").write_parquet(path := tmp_path / "rows.parquet")
    flags = "--time t --target y --false-negative-cost 19 --calibration --json --report"
    main(["backtest", str(path), *flags.split(), str(tmp_path / "report.html")])
    output = json.loads(capsys.readouterr().out)
    assert output["decisions"]["threshold"] == result.choose_threshold(1, 19).threshold
    assert sum(row["rows"] for row in output["calibration"]) == 6000
    assert "Act where the probability" in (tmp_path / "report.html").read_text()
