"""The `weights` command."""

lazy import polars as pl

from upweight.base.errors import ParameterError, format_count
from upweight.cli.flags import DataFile, KeyFlags, OutputFlags, ReaderFlags, TimeFlags, WeightFlags
from upweight.cli.messages import print_status
lazy from upweight.cli import inputs, outputs, parsing
lazy from upweight.data.frames import concat_columns
lazy from upweight.decay import compute_effective_size, parse_decay, weights


def run_weights(
    file: DataFile,
    /,
    *,
    keys: TimeFlags = TimeFlags(),
    flags: WeightFlags,
    output: OutputFlags = OutputFlags(),
    reader: ReaderFlags = ReaderFlags(),
) -> None:
    """Add a column that weights each row by its age, for use in any other tool."""
    outputs.validate_output_paths([file], output.output)
    decay = parse_decay(parsing.parse_decay_flag(flags.decay))
    if decay == "auto":
        raise ParameterError(
            "--decay auto is learned from a target, and upweight weights reads only times.",
            hint="Pass a half-life such as 90d. To find the best one, run upweight backtest.",
        )
    table = inputs.load_table(file, reader, KeyFlags(time=keys.time), used_columns=[])
    times = table.frame[table.time]
    row_weights = weights(times, decay, flags.now)
    print_status(
        f"The {format_count(len(row_weights), 'row')} have an effective sample size of "
        f"{compute_effective_size(row_weights):,.1f}."
    )
    frame = concat_columns(table.frame, pl.DataFrame({"weight": row_weights}))
    outputs.emit_rows(frame, output, key_column_count=table.frame.width)
