"""The no-decay baseline of a pooled panel has static group effects."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import Ridge
from tables import assert_close

import upweight as uw
from upweight.pipeline import learner


def make_panel(effect_size=2.0, drift=0.0, class_count=0):
    """Return 12 groups over 60 timestamps with unit noise."""
    rng = np.random.default_rng(0)
    x, noise, steps = rng.normal(size=(3, 60, 12))
    y = (x + noise + effect_size * rng.normal(size=12) + drift * steps.cumsum(axis=0)).ravel()
    t, group = np.arange(60).repeat(12), np.tile(np.arange(12), 60)
    if class_count:
        y = np.where((class_count > 2) & (y > 1), "high", np.where(y > 0, "mid", "low"))
    return pl.DataFrame({"t": t, "g": group, "x": x.ravel(), "y": y})


def get_losses(result):
    """Return the loss of the model and of its no-decay baseline."""
    scores = result.scores()
    losses = scores["rmse"] if "rmse" in scores else scores["brier"].sqrt()
    return losses[0], losses.filter(scores["model"] == "no decay").item()


@pytest.mark.parametrize(
    ("model", "class_count"),
    [
        ("linear", 0),
        ("linear", 2),
        ("linear", 3),
        ("trees", 0),
        (Ridge(), 0),
        ("blend", 0),
        ("blend", 3),
    ],
    ids=str,
)
def test_baseline_matches_model_when_group_effects_are_static(model, class_count):
    data = make_panel(class_count=class_count)

    loss, baseline = get_losses(uw.backtest(uw.Workflow("t", "y", group="g", model=model), data))

    pooled = uw.backtest(uw.Workflow("t", "y", group="g", model=model, decay=None), data).scores()
    assert baseline < 0.9 * (pooled["brier"].sqrt() if class_count else pooled["rmse"])[0]
    assert baseline == pytest.approx(loss, rel=0.03)


def test_baseline_has_static_group_effects_in_holdout_evaluation():
    data = make_panel()
    workflow = uw.Workflow("t", "y", group="g")

    loss, baseline = get_losses(uw.evaluate(workflow, data[:600], data[600:]))

    assert baseline == pytest.approx(loss, rel=0.05)
    assert baseline < 1.2


def test_baseline_does_not_follow_drifting_group_effects():
    result = uw.backtest(uw.Workflow("t", "y", group="g"), make_panel(drift=0.7))

    loss, baseline = get_losses(result)

    assert loss < 0.7 * baseline


@pytest.mark.parametrize("class_count", [0, 3])
def test_baseline_is_independent_of_batch_boundaries(class_count, monkeypatch):
    data, workflow = make_panel(class_count=class_count), uw.Workflow("t", "y", group="g")
    if class_count:
        is_early = (pl.col("y") == "high") & (pl.col("t") < 20)
        data = data.with_columns(y=pl.when(is_early).then(pl.lit("mid")).otherwise("y"))
    expected = uw.backtest(workflow, data).scores()

    monkeypatch.setattr(learner, "_BATCH_ELEMENTS", 1_000)

    assert_close(uw.backtest(workflow, data).scores(), expected)
