"""Forecasts under `--totals` and `--history`, for the `forecast` and `predict` commands."""

from dataclasses import replace
from typing import Any

import polars as pl

import upweight as uw
from upweight.base.errors import ParameterError
from upweight.cli.flags import PlanningFlags, PredictionFlags, ReaderFlags
from upweight.cli.inputs import SourceOptions
from upweight.cli.kept_columns import join_kept_columns
from upweight.cli.parsing import parse_level_flag, split_values
from upweight.cli.saved_fits import load_prediction_table
from upweight.data.frames import to_polars
from upweight.readers.options import match_column_name


def compute_planned_rows(
    fit: Any,
    planning: PlanningFlags,
    prediction: PredictionFlags,
    future: pl.DataFrame | None,
    reader: ReaderFlags,
    source_options: SourceOptions,
) -> tuple[pl.DataFrame, int]:
    """Return the totals or the new series' forecasts, and the number of their key columns."""
    if isinstance(fit, uw.Fit):
        raise ParameterError("--totals and --history need a forecaster.", hint="Remove the flag.")
    if planning.totals and (planning.history or prediction.keep):
        raise ParameterError(
            "--totals cannot be combined with --history or --keep.", hint="Remove one of them."
        )
    level, quantiles, roles = parse_level_flag(prediction.level), prediction.quantiles, fit.roles
    if planning.history:
        history = load_prediction_table(
            fit, planning.history, replace(reader, where=None), source_options, prediction.keep
        )
        rows = to_polars(fit.predict(future, level, quantiles, history.frame))
        return join_kept_columns(rows, [history], roles.key_columns), len(roles.key_columns)
    groups = list(roles.group)
    by = [match_column_name(name, groups) for name in split_values(planning.totals, groups)]
    by = [] if by == ["all"] and "all" not in groups else by
    return to_polars(fit.predict_totals(by, quantiles, level=level, future=future)), len(by)
