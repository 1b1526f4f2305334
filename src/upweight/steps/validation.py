"""Run a step's `apply`, and check that a user-defined step cannot read other rows."""

import numpy as np
import polars as pl
lazy from polars.testing import assert_frame_equal

from upweight.base.errors import EstimatorError, format_count, format_list
from upweight.steps.base import Step

_SAMPLE_ROW_COUNT = 5


def apply_step(step: Step, rows: pl.DataFrame) -> pl.DataFrame:
    """Return `step.apply(rows)`. Raises EstimatorError unless it is a frame of equal height."""
    try:
        output = step.apply(rows)
    except pl.exceptions.ColumnNotFoundError as error:
        raise EstimatorError(
            t"{step!r} reads a column that it was not given: {str(error).splitlines()[0]}",
            f"It was given {format_list(rows.columns, 30)}. List its inputs in `columns`.",
            hint="No step may read its own row's target. For earlier values, add a Lag first.",
        ) from error
    is_frame = isinstance(output, pl.DataFrame)
    if not is_frame or (output.width and output.height != rows.height):
        actual = format_count(output.height, "row") if is_frame else f"a {type(output).__name__}"
        raise EstimatorError(
            f"{type(step).__name__}.apply was given {format_count(rows.height, 'row')}, "
            f"and returned {actual}.",
            hint="Return a polars DataFrame of the new columns, with one row per input row.",
        )
    return output


def check_row_independence(step: Step, rows: pl.DataFrame, output: pl.DataFrame) -> None:
    """Raise EstimatorError if a sampled row's output changes when it is passed alone.

    This detects a shift, a rank or an aggregate over `rows`. It is not a proof.
    """
    if type(step).apply.__module__.startswith("upweight.") or rows.height < 2:
        return
    for index in np.unique(np.linspace(0, rows.height - 1, _SAMPLE_ROW_COUNT, dtype=int)).tolist():
        isolated = apply_step(step, rows.slice(index, 1))
        try:
            assert_frame_equal(isolated, output.slice(index, 1), check_dtypes=False)
        except AssertionError as error:
            raise EstimatorError(
                t"{step!r} computes a row's values from other rows, so later rows could leak in.",
                f"One row gets {format_list(output.row(index))} among the others, and "
                f"{format_list(isolated.row(0))} alone.",
                hint="Compute statistics in learn(), and read earlier rows with Lag or Rolling.",
            ) from error
