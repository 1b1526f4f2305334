"""Stages that run beside their base model give the results of running after it."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import upweight as uw
from upweight.models import group_shrinkage, random_effects, ridge, structured


def make_panel(time_count=120, group_count=3):
    """Return rows with autocorrelated errors, group effects, a category and eight features."""
    rng, t = np.random.default_rng(0), np.arange(time_count).repeat(group_count)
    x, group = rng.normal(size=(len(t), 8)), np.arange(len(t)) % group_count
    category = rng.integers(3, size=len(t))
    errors = np.convolve(rng.normal(size=time_count), 0.8 ** np.arange(20))[t]
    y = x[:, 0] + group + category + errors + rng.normal(0, 0.3, len(t))
    return pl.DataFrame(x).with_columns(t=t, g=group, c=category.astype(str), y=y)


@pytest.mark.parametrize(
    ("group_count", "options"),
    [(1, {}), (3, {"group": "g", "label_delay": 2}), (3, {"group": "g", "per_group": True})],
)
def test_concurrent_stages_match_sequential_ones(group_count, options, monkeypatch):
    data, workflow = make_panel(group_count=group_count), uw.Workflow("t", "y", **options)
    data = data if options else data.drop("g")

    def compute_outputs():
        result, fit = uw.backtest(workflow, data, start=20), workflow.fit(data)
        future = data.tail(5).with_columns(t=125)
        return result.predictions, result.half_lives, fit.predict(future), fit.coefficients()

    expected, split_times = compute_outputs(), []
    select_times = structured.select_times

    def record_split(batch, queries, start, stop):
        split_times.append(stop)
        return select_times(batch, queries, start, stop)

    monkeypatch.setenv("UPWEIGHT_THREADS", "2")
    monkeypatch.setattr(structured, "select_times", record_split)
    monkeypatch.setattr(structured, "_MIN_SPLIT_SIZE", 0)
    monkeypatch.setattr(ridge, "_MIN_PARALLEL_SIZE", 0)
    for module in random_effects, group_shrinkage:
        monkeypatch.setattr(module, "_MIN_PARALLEL_ROW_COUNT", 0)
    actual = compute_outputs()

    assert bool(split_times) != workflow.per_group
    for actual_frame, expected_frame in zip(actual, expected, strict=True):
        assert_frame_equal(actual_frame, expected_frame, rel_tol=1e-7)
