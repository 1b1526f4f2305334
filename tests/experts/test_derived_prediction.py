"""`Fit.predict` evaluates the structure stage as the training loop does."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import upweight as uw
from upweight.data.outputs import NO_QUANTILES
from upweight.experts.derived import prediction
from upweight.models.structured import StructuredModel
from upweight.online.base import iterate_models


def simulate_panel(time_count, group_count, hours):
    rng = np.random.default_rng(0)
    step, group = np.divmod(np.arange(time_count * group_count), group_count)
    x = rng.normal(size=(len(step), 2))
    errors = lfilter([0.4], [1, -0.8], rng.normal(size=(time_count, group_count)), axis=0).ravel()
    wave = np.sin(2 * np.pi * step / (24 if hours == 1 else 7))
    y = wave * (2 + x[:, 1]) + x[:, 0] ** 2 + errors + step / time_count
    times = [datetime(2020, 1, 1) + timedelta(hours=hours * int(k)) for k in step]
    return pl.DataFrame(x, ["a", "b"]).with_columns(
        t=pl.Series(times), g=group, k=pl.Series(rng.choice(list("uvw"), len(step))), y=y
    )


@pytest.mark.parametrize(
    ("group_count", "hours", "target", "options"),
    [
        (3, 1, pl.col("y"), {"group": "g"}),
        (3, 1, pl.col("y"), {}),  # the rows of a cell differ, so the stage reads no features
        (1, 24, pl.col("y"), {}),
        (1, 24, (pl.col("y") / 3).exp().round(), {"family": "poisson", "features": ["k"]}),
        (1, 1, pl.col("y") > 1, {}),
    ],
)
def test_predict_equals_general_path_for_every_expert(
    group_count, hours, target, options, monkeypatch
):
    table = simulate_panel(1000, group_count, hours).with_columns(target)
    fit, rng = uw.Workflow("t", "y", **options).fit(table[:-300]), np.random.default_rng(1)
    [stage] = (m for m in iterate_models(fit.learner.model) if isinstance(m, StructuredModel))
    assert stage.is_active
    # Give every expert a weight, and every block a coefficient.
    aggregator, learner = stage.aggregators.model, stage.learner
    aggregator.gate_values[:] = 0.9
    aggregator.expert_weights[:] = rng.dirichlet(np.ones(16), len(aggregator.gate_values))
    for values in learner.autoregressive.coefficients, list(learner.static.versions.values())[-1]:
        values[:, 2:] += 0.02 * rng.normal(size=values[:, 2:].shape)
    monkeypatch.setattr(prediction, "_BLOCK_ROWS", 200)
    new = table[-310:].with_columns(pl.col("a") * 2, g=pl.col("g") + pl.col("g") // 2)

    for rows in new, new[10:11], new.sample(fraction=1, shuffle=True, seed=0):
        actual, expected = (
            fit.predict_arrays(rows, NO_QUANTILES, include_undecayed=flag)[0].prediction
            for flag in (False, True)
        )
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)
