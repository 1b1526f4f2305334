"""Apply the `zone` option, and resolve the local times that repeat when daylight saving ends.

Times with a UTC offset are converted to UTC, or to `zone`. Times without one are localized to
`zone`.

- **The repeated hour** at the end of daylight saving is resolved by row order, within each series.
  It is an error if the hour appears only once. A time in the skipped hour is always an error.
- **`%Z`** in a format applies an IANA name or an abbreviation such as `CET`. An abbreviation with
  several meanings, such as `CST`, requires `zone`.
- **A fixed offset,** in `zone="+05:30"`, a pandas column or a Parquet file, becomes a named zone
  with that offset, because polars has no others: `+05:30` is `Asia/Kolkata`. If no zone has had it
  continuously since 1986, as for `-03:30`, the times keep their instants and are shown in UTC.
"""

import polars as pl

from upweight.base.errors import Arg, ParameterError
from upweight.data.utc_offsets import get_equivalent_zone, parse_utc_offset
from upweight.readers.options import ReaderOptions
from upweight.readers.read_log import ReadLog

_MAX_KEY_CANDIDATES = 10


def validate_zone(zone: str | None) -> None:
    """Raise `ParameterError` unless `zone` is None, an IANA zone or a UTC offset."""
    if zone is None or parse_utc_offset(str(zone)) is not None:
        return
    try:
        pl.Series([0], dtype=pl.Datetime("us")).dt.replace_time_zone(str(zone))
    except pl.exceptions.PolarsError:
        raise ParameterError(
            parameter="zone",
            value=zone,
            expected='an IANA zone such as "Europe/Berlin", or an offset such as "+05:30"',
        ) from None


def apply_time_zone(
    frame: pl.DataFrame, time: str, options: ReaderOptions, log: ReadLog
) -> pl.Series:
    """Return the datetime column `time` converted to `options.zone` or, if naive, localized."""
    times, zone = frame[time], str(options.zone)
    is_naive = isinstance(times.dtype, pl.Datetime) and times.dtype.time_zone is None
    if (offset := parse_utc_offset(zone)) is not None:
        instants = (times - offset).dt.replace_time_zone("UTC") if is_naive else times
        return instants.dt.convert_time_zone(get_equivalent_zone(offset))
    if not is_naive:
        return times.dt.convert_time_zone(zone)
    earliest, latest = (
        times.dt.replace_time_zone(zone, ambiguous=choice, non_existent="null")
        for choice in ("earliest", "latest")
    )
    hint = t"Write the times with their UTC offsets, or omit {Arg('zone')}."
    if earliest.has_nulls():
        predicate = f"does not exist in {zone}, because the clocks change"
        log.raise_cell_error(times, earliest.is_null(), predicate, hint=hint)
    is_ambiguous = earliest != latest
    if not is_ambiguous.any():
        return earliest
    for keys in _list_key_candidates(frame, options):
        is_later = _find_later_occurrences(times, is_ambiguous, keys)
        if not is_later.has_nulls():
            break
    else:
        predicate = (
            f"occurs twice in {zone}, because the clocks change, and the row order does not "
            "determine which"
        )
        log.raise_cell_error(times, is_later.is_null(), predicate, hint=hint)
    log.add_note("the repeated local hour in row order")
    return latest.zip_with(is_later, earliest)


def _list_key_candidates(frame: pl.DataFrame, options: ReaderOptions) -> list[list[pl.Series]]:
    """List the sets of columns that could identify the series of a panel, most likely first."""
    labels = [column for column in frame if column.name in options.label_columns]
    text = [column for column in frame if column.dtype in (pl.String, pl.Categorical, pl.Enum)]
    singles = [
        [column] for column in frame if column.dtype.is_integer() or column.dtype == pl.String
    ]
    return [labels] if labels else [[], text, *singles[:_MAX_KEY_CANDIDATES]]


def _find_later_occurrences(
    times: pl.Series, is_ambiguous: pl.Series, keys: list[pl.Series]
) -> pl.Series:
    """Mark the ambiguous rows that follow the transition, with null where the order is unclear.

    Consecutive ambiguous rows of one series form a run. A run is resolved if its local time steps
    backward exactly once, or if each of its times occurs twice while no other time repeats.
    """
    series = pl.DataFrame(keys).hash_rows() if keys else pl.lit(0)
    rows = pl.DataFrame({"time": times.to_physical(), "is_ambiguous": is_ambiguous})
    rows = rows.with_columns(series=series).with_columns(step=pl.col("time").diff().over("series"))
    is_descending = (rows["step"] < 0).sum() > (rows["step"] > 0).sum()
    rows = rows.reverse() if is_descending else rows
    time, ambiguous, run = pl.col("time"), pl.col("is_ambiguous"), ["series", "run"]
    rows = rows.with_columns(
        run=ambiguous.rle_id().over("series"),
        has_repeats=((time.diff() == 0) & ~ambiguous).any().over("series"),
    ).with_columns(
        is_backward=(time.diff() < 0).fill_null(False).over(run),
        is_paired=pl.len().over(*run, "time") == 2,
        is_second=~time.is_first_distinct().over(run),
    )
    is_later = rows.select(
        pl.when(~ambiguous)
        .then(False)
        .when(pl.col("is_backward").sum().over(run) == 1)
        .then(pl.col("is_backward").cum_sum().over(run) > 0)
        .when(pl.col("is_paired").all().over(run) & ~pl.col("has_repeats"))
        .then("is_second")
    ).to_series()
    return is_later.reverse() if is_descending else is_later
