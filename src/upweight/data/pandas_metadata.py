"""Apply the metadata that pandas writes to Parquet files, without importing pandas."""

import re
from dataclasses import dataclass, field
from typing import Self
lazy import calendar
lazy import json

import polars as pl

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
_PERIOD_DTYPE = re.compile(r"period\[\d*(\w+)(?:-(\w+))?\]")
_MONTHS = [month.name[:3] for month in calendar.Month]
_WEEKDAYS = [day.name[:3] for day in calendar.Day]
_DAY_MICROSECONDS = 86_400_000_000
_PERIOD_MICROSECONDS = {
    "D": _DAY_MICROSECONDS,
    **dict.fromkeys(("h", "H"), 3_600_000_000),
    **dict.fromkeys(("min", "T"), 60_000_000),
    **dict.fromkeys(("s", "S"), 1_000_000),
    **dict.fromkeys(("ms", "L"), 1_000),
    **dict.fromkeys(("us", "U"), 1),
}


@dataclass(frozen=True)
class PandasMetadata:
    """The parts of a pandas frame that Parquet's own schema does not describe.

    Attributes
    ----------
    range_indexes
        The (start, step) of each named `RangeIndex`, which is not stored as a column.
    periods
        The (frequency, anchor) of each period column, which is stored as integer ordinals.
    categoricals
        The categorical columns. Those with numeric categories are stored as plain numbers.
    """

    range_indexes: dict[str, tuple[int, int]] = field(default_factory=dict)
    periods: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    categoricals: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, text: str | None) -> Self:
        """Parse the file's "pandas" entry. An absent or malformed entry describes nothing."""
        try:
            metadata = json.loads(text or "")
            columns = {column["field_name"]: column for column in metadata["columns"]}
            return cls(
                {
                    str(index["name"]): (int(index["start"]), int(index["step"]))
                    for index in metadata["index_columns"]
                    if isinstance(index, dict) and index["name"] is not None
                },
                {
                    name: (period[1], period[2])
                    for name, column in columns.items()
                    if (period := _PERIOD_DTYPE.fullmatch(column["numpy_type"]))
                },
                tuple(name for name in columns if columns[name]["pandas_type"] == "categorical"),
            )
        except KeyError, TypeError, ValueError:
            return cls()

    def apply(self, table: pl.LazyFrame) -> pl.LazyFrame:
        """Restore range indexes, periods and categoricals, and drop unnamed integer indexes."""
        schema = table.collect_schema()
        columns = [
            (start + step * pl.int_range(pl.len())).alias(name)
            for name, (start, step) in self.range_indexes.items()
            if name not in schema
        ]
        for name, dtype in schema.items():
            if name in self.periods:
                ordinals = pl.col(name).ext.storage()
                columns.append(_compute_period_start(ordinals, *self.periods[name]).alias(name))
            elif name in self.categoricals and dtype.is_numeric():
                columns.append(pl.col(name).cast(pl.String).cast(pl.Categorical))
        row_numbers = [name for name in schema if is_row_index(name, schema[name])]
        table = table.with_columns(columns) if columns else table
        return table.drop(row_numbers) if row_numbers else table


def is_row_index(name: str, dtype: pl.DataType) -> bool:
    """Whether a column is an unnamed integer index, as a filtered pandas frame has."""
    return bool(_UNNAMED_INDEX.fullmatch(name)) and dtype.is_integer()


def _compute_period_start(ordinals: pl.Expr, frequency: str, anchor: str | None) -> pl.Expr:
    """Convert pandas' period ordinals, which count from 1970, to the periods' start times."""
    if frequency in ("M", "Q", "Y", "A"):
        # A fiscal year is named for the year in which it ends, in the month `anchor`.
        shift = _MONTHS.index(anchor or "DEC") - 11
        months = ordinals * {"M": 1, "Q": 3}.get(frequency, 12) + shift
        return pl.datetime(1970 + months // 12, months % 12 + 1, 1)
    if frequency == "W":
        # Week 1 starts on or after Monday 29 December 1969, and ends on the weekday `anchor`.
        days = 7 * (ordinals - 1) - 3 + (_WEEKDAYS.index(anchor or "SUN") + 1) % 7
        return (days * _DAY_MICROSECONDS).cast(pl.Datetime("us"))
    if frequency == "B":
        days = (ordinals + 3) // 5 * 7 + (ordinals + 3) % 5 - 3
        return (days * _DAY_MICROSECONDS).cast(pl.Datetime("us"))
    if frequency in _PERIOD_MICROSECONDS:
        return (ordinals * _PERIOD_MICROSECONDS[frequency]).cast(pl.Datetime("us"))
    return ordinals.cast(pl.Datetime("ns"))
