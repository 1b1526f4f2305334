"""The `--keep` flag: copy input columns into a frame of predictions."""

from collections.abc import Sequence

import polars as pl

from upweight.base.errors import ColumnError, format_value
from upweight.cli.inputs import InputTable
from upweight.data.frames import concat_columns


def insert_kept_columns(
    predictions: pl.DataFrame, kept: pl.DataFrame, key_columns: Sequence[str]
) -> pl.DataFrame:
    """Insert the row-aligned `kept` after the key columns. On a name clash, outputs gain a `_`."""
    keys = [name for name in predictions.columns if name in key_columns]
    kept = kept.drop(keys, strict=False)
    if not kept.width:
        return predictions
    return concat_columns(predictions.select(*keys, *kept), predictions.drop(keys))


def join_kept_columns(
    forecasts: pl.DataFrame, tables: Sequence[InputTable], key_columns: Sequence[str]
) -> pl.DataFrame:
    """Insert the kept columns of `tables` into forecasts, whose rows need not be in them.

    A column that is constant within each series is matched by series, and any other by time and
    series. `key_columns` is the time column followed by the group columns.
    """
    time, *groups = key_columns
    matched_columns = []
    for name in tables[0].kept.drop(key_columns, strict=False).columns:
        parts = [t.frame.select(*key_columns, t.kept[name]) for t in tables if name in t.kept]
        rows = pl.concat(parts, how="vertical_relaxed")
        for keys, candidates in ((groups, rows), ([time, *groups], rows.drop_nulls(name))):
            lookup = candidates.select(*keys, name).unique()
            if (matched := _look_up(forecasts.select(key_columns), lookup, keys)) is not None:
                break
        if matched is None or (time in keys and matched.is_null().all()):
            raise ColumnError(
                f"--keep {format_value(name)} varies within a series, and does not have "
                "one value at each forecast time.",
                column=name,
                hint="Keep only columns that describe a series, or that the future rows hold.",
            )
        matched_columns.append(matched)
    return insert_kept_columns(forecasts, pl.DataFrame(matched_columns), key_columns)


def _look_up(rows: pl.DataFrame, lookup: pl.DataFrame, keys: list[str]) -> pl.Series | None:
    """Return the last column of `lookup` for each of `rows`, or None if `keys` are not unique."""
    values = lookup[:, -1]
    if not keys:
        return values.new_from_index(0, rows.height) if len(values) == 1 else None
    if lookup.select(keys).is_duplicated().any():
        return None
    lookup = lookup.cast({name: rows.schema[name] for name in keys}, strict=False)
    return rows.join(lookup, keys, "left", nulls_equal=True, maintain_order="left")[values.name]
