"""The slope of one column on another through time, for one series or for each group."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import polars as pl

from upweight.base.errors import (
    Arg,
    Message,
    ParameterError,
    format_count,
    format_value,
)
from upweight.base.executor import Client, validate_client
from upweight.data import frames
from upweight.data.frames import Frame, FrameFormat
from upweight.data.parquet_reader import scan_parquet_source
from upweight.data.parquet_writer import OutputPath, validate_output_path, write_frames
from upweight.data.roles import check_literal_names, normalize_column_names
from upweight.data.shards import MemoryEstimate, ShardedTable
from upweight.data.time_axis import TimeAxis
from upweight.decay import Decay, DecayLike
from upweight.inference.sandwich import compute_critical_values
from upweight.pipeline.dataset import list_read_columns
from upweight.tracking.returns import format_price_level_note
from upweight.tracking.slope_history import ShardSummary, track_shard
from upweight.tracking.slope_result import Slopes, compute_row_order
from upweight.workflow.workflow import Workflow

_MEMORY = MemoryEstimate(row_bytes=500, group_bytes=12_000)


def slopes(
    data: Frame,
    time: str,
    x: str,
    y: str,
    group: str | Sequence[str] | None = None,
    decay: DecayLike = "auto",
    level: float = 0.95,
    *,
    prices: bool = False,
    output: OutputPath = None,
    client: Client = None,
    chunk_rows: int | None = None,
) -> Slopes:
    """Track the slope of `y` on `x` after each timestamp, beside the all-history slope.

    Rows that lack `x` or `y` are left out.

    Parameters
    ----------
    data : polars or pandas frame, LazyFrame, or the path of Parquet files
    time, x, y : str
        Column names.
    group : str or list of str, optional
        Each group has its own slope. All share one learned half-life, or in a [large
        table][upweight.tracking] those of each shard do.
    decay : "auto", Decay, duration or None
    level : float
        The confidence level of the band.
    prices : bool
        Convert both columns from prices to simple returns first.
    output : str or path, optional
        A `.parquet` file or a new directory to write `history` to, instead of keeping it.
    client : distributed.Client, optional
        Its workers share a large table's shards.
    chunk_rows : int, optional
        Read a large table about this many rows at a time.

    Returns
    -------
    Slopes

    Raises
    ------
    DataError
        If no row has both values, or prices repeat a timestamp within a group.

    Examples
    --------
    >>> rows = pl.DataFrame({"day": [1, 2, 3, 4], "a": [0, 1, 0, 1], "b": [0, 1, 0, 3]})
    >>> slopes(rows, "day", x="a", y="b", decay=2).latest.select("slope", "all_history").row(0)
    (2.333..., 2.0...)
    """
    keys = normalize_column_names(group, "group")
    check_literal_names(normalize_column_names(x, "x"))
    if x in (time, y, *keys):
        raise ParameterError(
            t"{Arg('x', x)} has another role too.", hint="Pass another column, or a copy."
        )
    workflow = Workflow(
        time, y, group=keys, features=[x], decay=decay, task="regression", per_group=bool(keys)
    )
    compute_critical_values(np.ones(1), level)
    validate_client(client)
    validate_output_path(output, data)
    source, key_columns = scan_parquet_source(data), workflow.roles.key_columns
    columns, track = (
        list_read_columns([workflow], source),
        partial(track_shard, workflow, x, level, prices),
    )
    table = ShardedTable.from_source(
        source, workflow.roles, columns, [x, y], _MEMORY, chunk_rows, source is not data
    )
    shards: list[ShardSummary] = []

    def iterate_histories() -> Iterator[pl.DataFrame]:
        for history, shard in (
            table.map_shards(track, client, "Slopes") if table else [track(source)]
        ):
            shards.append(shard)
            yield history

    if output is None:
        history = pl.concat(iterate_histories())
        history = history[compute_row_order(history, key_columns)] if table else history
    else:
        write_frames(output, iterate_histories())
        history = scan_parquet_source(output)
    latest_keys = pl.concat(shard.latest_keys for shard in shards)
    order = compute_row_order(latest_keys, keys) if table else slice(None)
    latest = pl.concat(shard.latest for shard in shards)[order]
    alerts: list[str] = [format_price_level_note([x, y], "The band may be far too narrow. ")] * (
        2 * sum(shard.has_price_levels for shard in shards) > len(shards)
    )
    notes = alerts + _format_notes(shards, latest_keys[time], latest["slope"], x)
    if table:
        notes.append(f"The groups were tracked in {table.shard_count:,} shards.")
    if count := sum(shard.incomplete_row_count for shard in shards):
        left_out = f"Left out, for lack of {format_value(x)} or {format_value(y)}"
        notes.insert(0, f"{left_out}: {format_count(count, 'row')}.")
    half_life = sorted(shard.half_life for shard in shards)[len(shards) // 2]
    return Slopes(
        x,
        y,
        keys,
        level,
        shards[0].time_axis,
        _describe_decay(workflow, half_life, shards[0].time_axis),
        notes,
        alerts,
        history,
        (latest_keys[order], latest),
        pl.concat(shard.time_range for shard in shards).sort(),
        FrameFormat(frames.is_pandas(data)),
    )


def _describe_decay(workflow: Workflow, half_life: float, clock: TimeAxis) -> str:
    if workflow.decay != "auto":
        return repr(workflow.decay) if isinstance(workflow.decay, Decay) else "no decay"
    if not np.isfinite(half_life):
        return "learned, and now mostly all history"
    return f"learned, and now a half-life of about {clock.format_duration(half_life)}"


def _format_notes(
    shards: list[ShardSummary], last_times: pl.Series, last_slopes: pl.Series, x: str
) -> list[str]:
    notes: list[str] = []
    if any(shard.has_repeated_times for shard in shards):
        notes.append(
            Message(
                t"Some rows share a time, and are fitted as one series. "
                t"If they are separate series, name them with {Arg('group')}."
            )
        )
    for count, description in (
        (last_slopes.null_count(), f"there is no slope, since {format_value(x)} has not varied"),
        (
            sum(shard.imprecise_group_count for shard in shards),
            "the slope rests on a dozen effective rows or fewer",
        ),
        (
            int((last_times < last_times.top_k(1)).sum()),
            'the rows end early, so "latest" is as of the last of them',
        ),
    ):
        if count:
            where = f"In {format_count(count, 'group')}" if len(last_times) > 1 else "At the end"
            notes.append(f"{where}, {description}.")
    return notes
