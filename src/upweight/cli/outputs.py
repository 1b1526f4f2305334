"""Route a command's results to standard output and to the files that its flags name.

Results go to standard output. How the file was read, warnings, errors and progress go to standard
error. Progress shows only in a terminal, and only after two seconds.

- Rows (`predict`, `forecast`, `weights`) print as a table in a terminal, and as CSV in a pipe.
  `--output -` makes `backtest` and `track` print their rows too, with the verdict on standard
  error.
- `--json` prints one JSON value. Times and durations are ISO 8601, and a number that is not finite
  is `null`.
- `--output` takes `.csv`, `.tsv`, `.jsonl` or `.json`, each with or without `.gz`, `.parquet` or
  `.xlsx`.
- Excel has no time zones, so it gets the local time. It keeps 15 digits, so an integer or decimal
  column with a longer value is written as text. NaN is an empty cell. Text over 32,767 characters,
  an infinite number and a date before March 1900 are refused, naming the row.
- In CSV and TSV, text that starts with `=`, `+`, `-` or `@` gains a leading `'`, so that no
  spreadsheet runs it. Excel cells are written as text, and Parquet and JSON are left as they are.
  Terminal codes in names and values are spelled out on the screen.
- A file is replaced only once the new one is complete and synced to disk, so a failure or Ctrl-C
  leaves the earlier one. It keeps its mode, its group if you belong to that, and its owner if you
  are that owner or root.
- A command refuses to write over a file that it reads, except the fit that `update` replaces.
- In a terminal, the progress bar and the words "Error" and "Warning" are coloured. `NO_COLOR` turns
  that off.

| Exit status | Meaning |
| --- | --- |
| 0 | It ran, perhaps with warnings |
| 1 | The data or a flag's value cannot be used. The message says why |
| 2 | A command or flag is unknown or missing |
| 3 | `--strict` found an unusual value |
| 130 | Ctrl-C |
| 141 | The pipe was closed, as `head` does |
"""

import json
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import date, time, timedelta
from itertools import combinations
from pathlib import Path
from typing import Any

import polars as pl

from upweight.base.errors import FileError, format_count
from upweight.base.progress import track_progress
from upweight.cli.flags import OutputFlags, ReportFlags
from upweight.cli.messages import (
    escape_terminal_codes,
    format_command_line,
    print_status,
    render_message,
    replace_with_flags,
)
from upweight.data.formatting import format_table
from upweight.data.parquet_writer import validate_output_path
lazy from upweight.cli.table_writer import (
    TABLE_SUFFIXES,
    format_iso_datetimes,
    get_table_suffix,
    write_csv,
    write_table,
)

_MAX_TERMINAL_ROWS = 40
_CSV_CHUNK_ROWS = 100_000
_STANDARD_OUTPUT = Path("-")


def validate_output_paths(
    inputs: Iterable[str | Path | None],
    table: Path | None = None,
    report: Path | None = None,
    fit: Path | None = None,
) -> None:
    """Raise `FileError`, before any computation, if an output is unwritable or is an input."""
    if table == _STANDARD_OUTPUT:
        table = None
    paths = [path.expanduser() for path in (table, report, fit) if path]
    for path in paths:
        if any(_is_same_file(source, path) for source in inputs if source):
            raise FileError(
                f"{path} is an input of this command.", path=path, hint="Write to another file."
            )
        if path.is_dir() or not path.parent.is_dir() or path == _STANDARD_OUTPUT:
            raise FileError(
                f"Cannot write {path}.", path=path, hint="Name a file in a directory that exists."
            )
    for first, second in combinations(paths, 2):
        if os.path.realpath(first) == os.path.realpath(second):
            raise FileError(
                f"Two outputs are both {first}.", path=first, hint="Give each its own file."
            )
    for other, kind, suffix in ((report, "report", ".html"), (fit, "fit", ".fit")):
        if other and get_table_suffix(other) in (*TABLE_SUFFIXES, ".xls"):
            raise FileError(
                f"{other} is named like a table, and a {kind} is not one.",
                path=other,
                hint=f"Name it like {other.stem}{suffix}.",
            )
    if table and get_table_suffix(table) not in TABLE_SUFFIXES:
        raise FileError(
            f"The name {table} does not say which format to write.",
            path=table,
            hint="End it with .csv, .tsv, .parquet, .xlsx, .jsonl or .json. Text may add .gz.",
        )


def split_streamed_output[T: OutputFlags](flags: T, file: str) -> tuple[Path | None, T]:
    """Return a Parquet `--output`, for the library to write in parts, and `flags` without it."""
    if (
        not flags.output
        or flags.output == _STANDARD_OUTPUT
        or flags.output.suffix not in ("", ".parquet")
    ):
        return None, flags
    validate_output_path(flags.output, file)
    return flags.output, replace(flags, output=None)


def emit_rows(
    frame: pl.DataFrame, flags: OutputFlags, key_column_count: int = 0, **json_details: Any
) -> None:
    """Write `frame` to `--output`, or print it as JSON, as a table in a terminal, or as CSV."""
    if flags.output and flags.output != _STANDARD_OUTPUT:
        _write_rows(frame, flags.output)
        if flags.json:
            print_json({"output": str(flags.output), "rows": frame.height} | json_details)
    elif flags.json:
        print_json(frame)
    elif sys.stdout.isatty() and not flags.output:
        print_table(frame, key_column_count)
    else:
        for offset in range(0, max(frame.height, 1), _CSV_CHUNK_ROWS):
            text = write_csv(frame.slice(offset, _CSV_CHUNK_ROWS), include_header=not offset)
            sys.stdout.write(escape_terminal_codes(text))


def emit_result(
    result: Any,
    get_rows: Callable[[], pl.DataFrame],
    get_json: Callable[[], Any],
    flags: ReportFlags,
    **report_options: Any,
) -> bool:
    """Write a result's report and rows, and print its summary.

    Return whether the summary went to standard output as text.
    """
    write_report(result, flags, **report_options)
    if flags.output == _STANDARD_OUTPUT:
        print_status(str(result))
        emit_rows(get_rows(), flags)
        return False
    if flags.output:
        _write_rows(get_rows(), flags.output)
    if flags.json:
        print_json(get_json())
    else:
        print_summary(result)
    return not flags.json


def write_report(result: Any, flags: ReportFlags, **options: Any) -> None:
    """Write the HTML report of `result`, if `--report` was given."""
    if flags.report:
        with track_progress("Writing the report"):
            result.report(flags.report, command=format_command_line(), **options)
        print_status(f"Wrote the report to {flags.report}.")


def print_summary(result: object) -> None:
    """Print `str(result)` in command-line syntax."""
    print(render_message(replace_with_flags(str(result))), flush=True)


def print_table(frame: pl.DataFrame, key_column_count: int = 0) -> None:
    """Print aligned columns. A terminal gets only the first and last rows of a long frame."""
    hidden_count = frame.height - _MAX_TERMINAL_ROWS if sys.stdout.isatty() else 0
    half = _MAX_TERMINAL_ROWS // 2
    if hidden_count > 0:
        frame = pl.concat([frame.head(half), frame.tail(half)])
    lines = format_table(frame, key_column_count)
    if hidden_count > 0:
        hidden = format_count(hidden_count, "more row")
        lines.insert(half + 1, f"... {hidden}: write to a file or a pipe to get them all ...")
    print("\n".join(lines))


def print_json(value: Any) -> None:
    """Print JSON, with ISO 8601 times and durations, and null for a non-finite number."""
    finite = json.loads(json.dumps(value, default=_to_json_value), parse_constant=lambda _: None)
    print(json.dumps(finite, indent=2 if sys.stdout.isatty() else None))


def _to_json_value(value: object) -> Any:
    match value:
        case pl.DataFrame():
            return json.loads(format_iso_datetimes(value).write_json())
        case timedelta():
            return pl.Series([value]).dt.to_string("iso").item()
        case date() | time():
            return value.isoformat()
    return str(value)


def _write_rows(frame: pl.DataFrame, path: Path) -> None:
    with track_progress("Writing"):
        write_table(frame, path)
    print_status(f"Wrote {format_count(frame.height, 'row')} to {path}.")


def _is_same_file(source: str | Path, path: Path) -> bool:
    with suppress(OSError, ValueError):
        status = os.fstat(0) if source == "-" else Path(source).expanduser().stat()
        return path.is_file() and os.path.samestat(status, path.stat())
    return False
