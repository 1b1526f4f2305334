"""Report a daily file's unusual values, for the `predict` and `update` commands."""

from typing import Any

import polars as pl

import upweight as uw
from upweight.base.errors import ParameterError, format_count, format_value
from upweight.cli.messages import print_warning
from upweight.data.frames import make_unique_name, to_polars
from upweight.pipeline.monitoring import format_number

UNUSUAL_EXIT_STATUS = 3
_MAX_LISTED_COLUMNS = 5


def report_unusual_rows(fit: Any, frame: pl.DataFrame | None, is_strict: bool) -> pl.DataFrame:
    """Return `fit.check_rows(frame)`, and print one warning per column. None is a streamed file."""
    if frame is None or not isinstance(fit, uw.Fit):
        if is_strict:
            raise ParameterError(
                "--strict does not apply to a forecaster, or to a file that is read in chunks.",
                hint="Remove it.",
            )
        return pl.DataFrame()
    findings = to_polars(fit.check_rows(frame))
    parts = findings.partition_by("column")
    for part in parts[:_MAX_LISTED_COLUMNS]:
        row, column, value, reason = part.row(0)
        keys = ", ".join(map(str, frame.select(fit.recipe.roles.key_columns).row(row)))
        text = "it" if value is None else format_value(value)
        if value is not None and frame[column].dtype.is_numeric():
            text = format_number(float(value))
        print_warning(
            f"{format_value(column)} is unusual in {format_count(part.height, 'row')}. "
            f"At {keys}, {text} is {reason}."
        )
    if (hidden_count := len(parts) - _MAX_LISTED_COLUMNS) > 0:
        print_warning(f"Also unusual: {format_count(hidden_count, 'more column')}. See --json.")
    return findings


def add_unusual_column(predictions: pl.DataFrame, findings: pl.DataFrame) -> pl.DataFrame:
    """Append each row's findings as a list of structs, which is null if it has none."""
    by_row = findings.group_by("row").agg(unusual=pl.struct("column", "value", "reason"))
    rows = pl.select(row=pl.int_range(predictions.height))
    column = rows.join(by_row, "row", "left", maintain_order="left")["unusual"]
    return predictions.with_columns(column.alias(make_unique_name("unusual", predictions.columns)))
