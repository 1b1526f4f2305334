"""The `--where` flag: filter rows by a polars SQL condition.

`--where` keeps the rows for which the condition is true, and prints their count. `--keep` copies
columns into the predictions of `backtest`, `predict` and `forecast`, after the time and the groups.

- In `--where`, text and dates take single quotes, as in `date >= '2024-01-01'`. Column names match
  as in other flags, so `unit_price` finds `Unit Price`. As in SQL, a row whose condition is null is
  left out. The filter runs after parsing and unpivoting, and before aggregation.
- `--keep` does not change the model: by default a kept column is still a feature. To carry an
  identifier without using it, pass `--drop id --keep id`. `--where` can read a dropped column too.
- In a forecast, a kept column must be constant within each series, or have values at the forecast
  times. A streamed backtest does not take `--keep`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl

from upweight.base.errors import Arg, ParameterError, format_value
from upweight.cli.parsing import resolve_column
from upweight.readers.options import match_column_name

# A quoted token, or (group 1) a bare date, which SQL would evaluate as a subtraction or division.
_QUOTED_OR_BARE_DATE = re.compile(
    r"""'[^']*'|"[^"]*"|\b(\d{4}[-/]\d\d?(?:[-/]\d\d?)?|\d\d?[-/]\d\d?[-/]\d{4})\b"""
)
_NAME, _OPERATOR = r'''[^\W\d]\w*|"[^"]*"''', r"<>|[<>!]?=|[<>]"
# A string literal, or a column compared with a number on either side.
_QUOTED_OR_NUMBER_COMPARISON = re.compile(
    rf"'[^']*'|(?P<left>{_NAME})\s*(?:{_OPERATOR}|\s(?:NOT\s+)?(?:BETWEEN\s|IN\s*\())\s*-?\d"
    rf"|\b\d+\s*(?:{_OPERATOR})\s*(?P<right>{_NAME})(?!\w|\s*\()|\"[^\"]*\"",
    re.IGNORECASE,
)
_SYNTAX_HINT = (
    """Put text and dates in single quotes, and names with spaces in double quotes: """
    """"Unit Price" > 2 AND date >= '2024-01-01'."""
)


def get_filter_columns(condition: str | None) -> list[str]:
    """Return the column names in `condition`, as written. Raise if it cannot be parsed."""
    if condition is None:
        return []
    if bare_date := next(filter(None, _QUOTED_OR_BARE_DATE.findall(condition)), None):
        raise ParameterError(
            t"In {Arg('where')}, {bare_date} is arithmetic, not a date.",
            hint="Put a date in single quotes, such as '2024-01-31'.",
        )
    with translate_filter_errors(condition):
        return list(dict.fromkeys(pl.sql_expr(condition).meta.root_names()))


def filter_rows(frame: pl.LazyFrame, condition: str) -> pl.LazyFrame:
    """Select the rows where `condition` is true. Names match columns as they do in other flags."""
    schema = frame.collect_schema()
    columns = schema.names()
    _check_date_comparisons(condition, schema)
    aliases = {
        name: pl.col(resolve_column(name, columns))
        for name in get_filter_columns(condition)
        if name not in columns
    }
    # Unlike `pl.sql_expr`, a query knows the schema, so it can compare a date with a string.
    query = f"SELECT * FROM self WHERE {condition}"
    with translate_filter_errors(condition):
        return frame.with_columns(**aliases).sql(query).drop(aliases)


def _check_date_comparisons(condition: str, schema: pl.Schema) -> None:
    """Reject a date compared with a number, which polars would take as a count since 1970."""
    for match in _QUOTED_OR_NUMBER_COMPARISON.finditer(condition):
        name = match_column_name((match["left"] or match["right"] or "").strip('"'), schema.names())
        if schema.get(name) in (pl.Date, pl.Datetime):
            raise ParameterError(
                t"{Arg('where')} compares {format_value(name)}, which holds dates, with a number.",
                hint="Write a whole date in single quotes, such as '2024-01-31'.",
            )


@contextmanager
def translate_filter_errors(condition: str) -> Iterator[None]:
    """Convert a polars error in the block to a `ParameterError` about `condition`."""
    try:
        yield
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ParameterError(
            f"--where cannot be evaluated: {reason}.",
            f"The condition is: {condition}",
            parameter="where",
            value=condition,
            hint=_SYNTAX_HINT,
        ) from None
