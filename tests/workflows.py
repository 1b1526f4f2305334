"""A plain workflow, and tables small enough to work out by hand."""

import polars as pl

import upweight as uw


def make_workflow(**options):
    return uw.Workflow(**{"time": "t", "target": "y", "decay": None} | options)


def make_table(**columns):
    size = len(next(iter(columns.values())))
    return pl.DataFrame({"t": range(1, size + 1)} | columns)


def predict_next(fit, **columns):
    return fit.predict(pl.DataFrame({"t": 10**4} | columns))["prediction"].to_list()
