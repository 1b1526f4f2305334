"""A column name that polars expands as a pattern is rejected wherever the column is used."""

import numpy as np
import polars as pl
import pytest

import upweight as uw

NUMBERS = np.random.default_rng(0).random((3, 60)) + 1
COLUMNS = {"t": np.arange(60) // 2, "g": ["a", "b"] * 30, **dict(zip("xyz", NUMBERS, strict=True))}
LAGS = [uw.steps.Lag(pl.selectors.numeric(), rows=1)]
# Each call, and the columns that it uses.
CALLS = {
    "fit": (lambda rows, t, g, x, y: uw.Workflow(t, y, group=g, steps=LAGS).fit(rows), "tgxy"),
    "backtest": (lambda rows, t, g, x, y: uw.backtest(uw.Workflow(t, y), rows), "tgxy"),
    "preview": (lambda rows, t, g, x, y: uw.steps.preview(uw.Workflow(t, y), rows), "tgxy"),
    "forecast": (lambda rows, t, g, x, y: uw.Forecaster(t, y, horizon=1, group=g).fit(rows), "tgy"),
    "slopes": (lambda rows, t, g, x, y: uw.slopes(rows, t, x, y, g), "tgxy"),
    "covariance": (lambda rows, t, g, x, y: uw.covariance(rows, t, group=g, value=x), "tgx"),
    "by time": (lambda rows, t, g, x, y: uw.splits.by_time(rows, t), "t"),
    "by group": (lambda rows, t, g, x, y: uw.splits.by_group(rows, g), "g"),
}


def rename_column(column, name):
    return pl.DataFrame({name if old == column else old: values for old, values in COLUMNS.items()})


@pytest.mark.parametrize("name", ["*", "^x$"])
@pytest.mark.parametrize("call", CALLS)
def test_pattern_like_name_is_rejected(call, name):
    run, used_columns = CALLS[call]
    for column in used_columns:
        rows = rename_column(column, name)
        with pytest.raises(uw.UpweightError, match="reads as a pattern"):
            run(rows, *rows.columns[:4])


@pytest.mark.parametrize("name", ["*", "^x$"])
def test_pattern_like_name_is_ignored_when_unused(name):
    workflow = uw.Workflow("t", "y", group="g", features=["x"], steps=LAGS)
    result = uw.backtest(workflow, rename_column("z", name).reverse())

    assert result.scores().equals(uw.backtest(workflow, rename_column("z", "z").reverse()).scores())
    with pytest.raises(uw.UpweightError, match="reads as a pattern"):
        result.scores(by=name)
