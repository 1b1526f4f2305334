"""Read a wide or long table as one array: a row per timestamp, a column for each asset."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.errors import (
    Arg,
    ColumnError,
    DataError,
    LimitError,
    Message,
    ParameterError,
    format_count,
    format_list,
    format_value,
)
from upweight.base.executor import Client
from upweight.data import frames
from upweight.data.chunks import ChunkedTable, annotate_chunk_errors
from upweight.data.frames import Frame
from upweight.data.parquet_reader import scan_parquet_source, translate_read_errors
from upweight.data.roles import GroupIndex, check_literal_names, normalize_column_names
from upweight.data.time_axis import TimeAxis

_DELISTED_TIME_COUNT = 10  # trailing timestamps with no value, after which an asset has ended


@dataclass(frozen=True)
class ReturnsTable:
    names: list[str]
    time_axis: TimeAxis
    times: pl.Series
    ticks: Floats
    values: Floats  # NaN where an asset has no value

    def select_assets(self, columns: list[int]) -> Self:
        names = [self.names[column] for column in columns]
        return replace(self, names=names, values=self.values[:, columns])

    def count_trailing_missing(self) -> Ints:
        """Return the number of timestamps since each asset's last value."""
        return np.asarray(np.isnan(self.values)[::-1].argmin(axis=0))

    def find_delisted(self) -> Bools:
        return self.count_trailing_missing() >= _DELISTED_TIME_COUNT


class _Block(NamedTuple):
    """Consecutive timestamps, with a column for each asset that has a row at one of them."""

    times: pl.Series
    values: Floats
    groups: GroupIndex | None  # a long table's assets


def read_returns(
    data: Frame,
    time: str,
    columns: Sequence[str] | None,
    group: str | Sequence[str] | None,
    value: str | None,
    prices: bool,
    client: Client,
    chunk_rows: int | None,
) -> ReturnsTable:
    """Return the table in time order, without the timestamps at which no asset has a value."""
    source, keys = scan_parquet_source(data), normalize_column_names(group, "group")
    value_columns = normalize_column_names(columns, "columns")
    if bool(keys) != (value is not None) or (keys and value_columns):
        raise ParameterError(
            t"A long table takes both {Arg('group')} and {Arg('value')}, and a wide one neither.",
            hint=t"Pass {Arg('group', 'ticker')} and {Arg('value', 'return')}, or choose wide "
            t"columns with {Arg('columns')}.",
        )
    if value is not None:
        value_columns = (value,)
    elif columns is None:
        value_columns = tuple(name for name in frames.get_column_names(source) if name != time)
    required_columns = [time, *keys, *value_columns]
    if not value_columns or len(set(required_columns)) < len(required_columns):
        raise ColumnError(
            f"There is no column of values apart from {format_list([time, *keys])}.",
            hint=t"Pass a column for each asset, or a long table with {Arg('group')} and "
            t"{Arg('value')}.",
        )
    check_literal_names(required_columns)
    pivot = partial(_pivot_rows, time, keys, value_columns, prices)
    if chunks := ChunkedTable.from_source(data, time, required_columns, chunk_rows, client):
        times, values, groups = _merge_blocks(chunks.map(partial(_pivot_chunk, pivot, time)))
    else:
        if isinstance(source, pl.LazyFrame):
            with translate_read_errors():
                source = source.select(required_columns).collect()
        frame = frames.to_polars(source, required_columns)
        frames.check_columns_exist(frame.columns, required_columns)
        frames.check_not_empty(frame)
        times, values, groups = pivot(frame)
    names = list(value_columns) if groups is None else _format_asset_names(groups)
    time_axis = TimeAxis.from_times(times)
    observed_indices = np.flatnonzero(~np.isnan(values).all(axis=1))
    values = values[observed_indices]
    if prices:
        observed_indices, values = observed_indices[1:], values[1:] / values[:-1] - 1
    if len(observed_indices) < 2:
        raise DataError(
            f"There are {'returns' if prices else 'values'} at "
            f"{format_count(len(observed_indices), 'time')}.",
            hint="A covariance needs at least 2. Pass more rows.",
        )
    return ReturnsTable(
        names,
        time_axis,
        times.gather(observed_indices),
        time_axis.to_ticks(times)[observed_indices],
        values,
    )


def detect_price_levels(values: Floats) -> Bools:
    """Flag the columns whose first differences have little variance relative to their values."""

    def is_random_walk(column: Floats) -> bool:
        column = column[~np.isnan(column)]
        return len(column) >= 15 and bool(np.diff(column).var() < 0.3 * (column - column[0]).var())

    return np.array([is_random_walk(column) for column in values.T])


def format_price_level_note(names: Sequence[str], consequence: str = "") -> Message:
    return Message(
        t"{format_list(names, max_count=4)} {'looks' if len(names) == 1 else 'look'} like price "
        t"levels. Levels that trend correlate by accident. {consequence}"
        t"Pass {Arg('prices', True)} for returns."
    )


def validate_values(column: pl.Series, are_prices: bool) -> Floats:
    values = frames.to_float_array(column)
    if are_prices:
        frames.check_row_values(
            column,
            values <= 0,
            "not a positive price",
            t"Replace those values with nulls. If they are returns, drop {Arg('prices', True)}.",
        )
    frames.check_row_values(column, np.abs(values) > 1e100, "too large to square", "Rescale it.")
    return values


def _pivot_rows(
    time: str, keys: tuple[str, ...], columns: Sequence[str], prices: bool, frame: pl.DataFrame
) -> _Block:
    ticks = TimeAxis.from_times(frame[time]).to_ticks(frame[time])
    _, first_rows, time_indices = np.unique(ticks, return_index=True, return_inverse=True)
    times = frame[time].gather(first_rows)
    if keys:
        column = validate_values(frame[columns[0]], prices)
        return _Block(times, *_pivot_long_table(frame, time, keys, column, time_indices))
    _validate_wide_table(frame, time, list(columns), time_indices)
    values = np.column_stack([validate_values(frame[name], prices) for name in columns])
    return _Block(times, values[first_rows], None)


def _pivot_chunk(pivot: Callable[[pl.DataFrame], _Block], time: str, chunk: pl.DataFrame) -> _Block:
    with annotate_chunk_errors(chunk[time]):
        return pivot(chunk)


def _merge_blocks(blocks: Iterable[_Block]) -> _Block:
    """Stack blocks that are in time order. The size limit is checked after each one."""
    parts, groups, time_count = [], None, 0
    for block in blocks:
        parts.append(block)
        time_count += len(block.times)
        if block.groups is not None:
            keys = block.groups.keys if groups is None else groups.keys.vstack(block.groups.keys)
            groups = GroupIndex.from_frame(keys, keys.columns)
        asset_count = block.values.shape[1] if groups is None else len(groups)
        _check_size_limit(time_count, asset_count)
    times, values = pl.concat(part.times for part in parts), np.empty((time_count, asset_count))
    while parts:  # each block is freed once it is copied
        _, block_values, block_groups = parts.pop()
        rows = values[time_count - len(block_values) : time_count]
        rows[:], time_count = np.nan, time_count - len(rows)
        columns = groups.get_indices(block_groups.keys) if groups and block_groups else slice(None)
        rows[:, columns] = block_values
    return _Block(times, values, groups)


def _format_asset_names(groups: GroupIndex) -> list[str]:
    names = [" / ".join(map(str, key)) for key in groups.keys.rows()]
    if len(set(names)) < len(names):
        name = next(name for name in names if names.count(name) > 1)
        raise DataError(f"Two groups would both be named {format_value(name)}.", hint="Rename one.")
    return names


def _validate_wide_table(
    frame: pl.DataFrame, time: str, names: list[str], time_indices: Ints
) -> None:
    schema = frame.schema
    text_columns = [
        name for name in names if not (schema[name].is_numeric() or schema[name] == pl.Null)
    ]
    if (duplicate := find_first_duplicate(time_indices)) is not None:
        raise DataError(
            f"{format_value(time)} repeats, but a wide table has one row for each time.",
            f"{format_value(frame[time][duplicate])} appears "
            f"{np.sum(time_indices == time_indices[duplicate]):,} times.",
            hint=t"If each {format_value(text_columns[0])} is an asset, pass "
            t"{Arg('group', text_columns[0])} and {Arg('value')}."
            if text_columns
            else t"Drop or combine the repeated rows. For a long table, pass {Arg('group')} "
            t"and {Arg('value')}.",
        )
    if text_columns:
        raise ColumnError(
            f"{format_value(text_columns[0])} should hold numbers, "
            f"but its type is {schema[text_columns[0]]}.",
            f"It holds {format_list(frame[text_columns[0]].drop_nulls().head(3))}.",
            hint=t"Convert it to numbers, or name the assets with {Arg('columns')}.",
            column=text_columns[0],
        )
    _check_size_limit(frame.height, len(names))


def _pivot_long_table(
    frame: pl.DataFrame, time: str, keys: tuple[str, ...], column: Floats, time_indices: Ints
) -> tuple[Floats, GroupIndex]:
    groups = GroupIndex.from_frame(frame, keys)
    shape = int(time_indices.max()) + 1, len(groups)
    _check_size_limit(*shape)
    assets = groups.get_indices(frame)
    if (duplicate := find_first_duplicate(time_indices * len(groups) + assets)) is not None:
        name = _format_asset_names(groups)[assets[duplicate]]
        raise DataError(
            f"{format_value(time)} repeats within {format_list(keys)}.",
            f"{format_value(name)} has more than one row at "
            f"{format_value(frame[time][duplicate])}.",
            hint="Drop or combine the repeated rows.",
        )
    values = np.full(shape, np.nan)
    values[time_indices, assets] = column
    return values, groups


def find_first_duplicate(indices: Ints) -> int | None:
    is_repeated = np.bincount(indices)[indices] > 1
    return int(is_repeated.argmax()) if is_repeated.any() else None


def _check_size_limit(time_count: int, asset_count: int) -> None:
    if asset_count > limits.MAX_ASSETS or time_count * asset_count > limits.MAX_ASSET_ELEMENTS:
        raise LimitError(
            f"The table has {format_count(asset_count, 'asset')} at "
            f"{format_count(time_count, 'time')}.",
            f"The limits are {limits.MAX_ASSETS:,} assets, and "
            f"{limits.MAX_ASSET_ELEMENTS:,} times x assets.",
            hint="Choose fewer assets, or resample them to a shared, coarser frequency.",
        )
