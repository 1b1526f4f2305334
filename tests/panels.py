"""Data and helpers for the tests of plots and reports."""

import numpy as np
import polars as pl

import upweight as uw


def make_panel(groups=3, times=120, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(times, groups))
    slope = 1 + np.cumsum(rng.normal(scale=0.2, size=x.shape), axis=0)
    return pl.DataFrame(
        {
            "t": np.repeat(np.arange(times), groups),
            "store": np.tile(np.arange(groups), times),
            "x": x.ravel(),
            "y": (slope * x + rng.normal(size=x.shape)).ravel(),
        }
    ).with_columns(region=pl.col("store") % 2)


def run_backtest(data, **options):
    workflow = uw.Workflow(time="t", target="y", group="store", features=["x"], per_group=True)
    return uw.backtest(workflow, data, **options)


def get_line_data(figure, label, axes=0):
    (line,) = (line for line in figure.axes[axes].lines if line.get_label() == label)
    return line.get_xdata(), np.asarray(line.get_ydata(), dtype=float)
