"""The `track` command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

lazy import polars as pl

import upweight as uw
from upweight.base.errors import Arg, ParameterError
from upweight.cli.flags import DataFile, ReaderFlags, ReportFlags, ScaleFlags, TrackFlags
from upweight.cli.messages import print_status, track_computation
lazy from upweight.cli import inputs, outputs, parsing
lazy from upweight.distributed.cluster import connect_cluster
lazy from upweight.readers.options import match_column_name


def run_track(
    file: DataFile,
    /,
    *,
    flags: TrackFlags = TrackFlags(),
    output: ReportFlags = ReportFlags(),
    scale: ScaleFlags = ScaleFlags(),
    reader: ReaderFlags = ReaderFlags(),
) -> None:
    """Follow a slope, correlations or a portfolio's risk through time."""
    is_streamed, streamed_output = inputs.is_streamed(file, scale), None
    if is_streamed and flags.x:
        streamed_output, output = outputs.split_streamed_output(output, file)
    outputs.validate_output_paths([file], output.output, output.report)
    _check_compatible_flags(flags)
    used_columns = [*filter(None, [flags.x, flags.y, flags.value]), *(flags.columns or ())]
    table = (
        inputs.load_stream(file, reader, flags)
        if is_streamed
        else inputs.load_table(file, reader, flags, used_columns or None)
    )
    with connect_cluster(scale.scheduler, scale.workers) as client, track_computation("Tracking"):
        options = {"client": client, "chunk_rows": scale.chunk_rows}
        result = _estimate(table, flags, streamed_output, options)
    if streamed_output:
        print_status(f"Wrote the slopes to {streamed_output}.")

    def get_json() -> dict[str, Any]:
        summary = {"verdict": result.verdict, "notes": result.notes}
        if flags.x:
            return summary | {"slopes": result.latest}
        if flags.holdings:
            return summary | {"balance": result.balance, "moved": result.moved()}
        return summary | {
            "correlation": result.correlation(),
            "covariance": result.covariance(),
            "moved": result.moved(),
            "scores": result.scores(),
        }

    get_rows = (lambda: result.history) if flags.x or flags.holdings else result.correlation
    outputs.emit_result(result, get_rows, get_json, output)


def _check_compatible_flags(flags: TrackFlags) -> None:
    if (flags.x is None) != (flags.y is None):
        raise ParameterError(
            "A slope needs both --x and --y.", hint="For correlations, pass neither."
        )
    risk_flags = {
        "--columns": flags.columns,
        "--value": flags.value,
        "--holdings": flags.holdings,
        "--holding-period": flags.holding_period,
    }
    for flag, value in (risk_flags if flags.x else {"--level": flags.level}).items():
        if value:
            preposition = "without" if flags.x else "with"
            raise ParameterError(
                f"{flag} applies only {preposition} --x and --y.", hint="Remove it."
            )


def _estimate(
    table: inputs.InputTable, flags: TrackFlags, output: Path | None, options: dict[str, Any]
) -> Any:
    """Return the `Slopes`, `Covariance` or `Portfolio` that `flags` request."""
    columns = table.frame.columns
    arguments: dict[str, Any] = options | {
        "time": table.time,
        "group": parsing.resolve_columns(flags.group, columns) or None,
        "decay": parsing.parse_decay_flag(flags.decay),
        "prices": flags.prices,
    }
    if flags.x and flags.y:
        x, y = (parsing.resolve_column(name, columns) for name in (flags.x, flags.y))
        level = 0.95 if flags.level is None else flags.level
        return uw.slopes(table.data, x=x, y=y, level=level, output=output, **arguments)
    value = flags.value or (table.default_target if flags.group else None)
    if flags.holdings and (names := table.percent_columns & {*columns} - {table.time}):
        # Holdings may be amounts of money, which need returns as fractions.
        table = replace(table, frame=table.frame.with_columns(pl.col(sorted(names)) / 100))
    risk = uw.covariance(
        table.data,
        columns=parsing.resolve_columns(flags.columns, columns) or None,
        value=value and parsing.resolve_column(value, columns),
        holding_period=flags.holding_period and parsing.parse_scalar(flags.holding_period),
        **arguments,
    )
    return risk.portfolio(_parse_holdings(flags.holdings, risk.names)) if flags.holdings else risk


def _parse_holdings(tokens: list[str], asset_names: Sequence[str]) -> dict[str, float]:
    holdings: dict[str, float] = {}
    for token in parsing.split_values(tokens):
        name, _, weight_text = token.rpartition("=")
        name, weight = match_column_name(name, asset_names), parsing.parse_scalar(weight_text)
        if isinstance(weight, str) or not name or name in holdings:
            raise ParameterError(
                t"{Arg('holdings', token)} is not a new name and its weight.",
                hint="Write each asset once, as NAME=WEIGHT: AAPL=0.6 AXP=0.4.",
            )
        holdings[name] = weight
    return holdings
