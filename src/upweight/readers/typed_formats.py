"""Read the formats that store their own column names and types: Parquet and JSON."""

import codecs
import io
from collections.abc import Iterator
lazy import json

import polars as pl

from upweight.data.parquet_reader import READ_ERRORS, scan_parquet_file
from upweight.readers.header_detection import check_distinct_names
from upweight.readers.options import ReaderOptions, normalize_name
from upweight.readers.read_log import ReadLog
from upweight.readers.source import Source, convert_to_utf8
from upweight.readers.table_body import check_has_rows


def read_parquet(source: Source, options: ReaderOptions, log: ReadLog) -> pl.DataFrame:
    """Read a Parquet file, and apply its pandas metadata."""
    try:
        frame = scan_parquet_file(source.data).collect()
    except READ_ERRORS as error:
        log.raise_file_error(
            f"the Parquet file is truncated or corrupt ({str(error).splitlines()[0]}).",
            hint="Copy or export it again.",
        )
    log.add_note("Parquet")
    return _normalize_frame(frame, log)


def read_json(source: Source, options: ReaderOptions, log: ReadLog) -> pl.DataFrame:
    """Read JSON Lines, or a JSON array of objects."""
    data = convert_to_utf8(source, options.encoding, log).read_bytes()
    data = data.removeprefix(codecs.BOM_UTF8)
    is_array = data.lstrip().startswith(b"[")
    parse = pl.read_json if is_array else pl.read_ndjson
    try:
        try:
            frame = parse(io.BytesIO(data), infer_schema_length=None)
        except READ_ERRORS:
            data = b"\n".join(_standardize_json([data] if is_array else data.splitlines(), log))
            frame = parse(io.BytesIO(data), infer_schema_length=None)
    except READ_ERRORS as error:
        log.raise_file_error(
            f"its JSON records do not form a table ({str(error).splitlines()[0]}).",
            hint="Write one object per row, with one type of value per key.",
        )
    log.add_note("JSON" if is_array else "JSON Lines")
    return _normalize_frame(frame, log)


def _standardize_json(documents: list[bytes], log: ReadLog) -> Iterator[bytes]:
    """Re-encode with the `json` module, which accepts NaN and reports an error's position."""
    for index, document in enumerate(documents):
        try:
            if document.strip():
                yield json.dumps(json.loads(document, parse_constant=str)).encode()
        except json.JSONDecodeError as error:
            log.raise_file_error(
                f"line {index + error.lineno:,} is not valid JSON at character {error.colno:,} "
                f"({error.msg}).",
                hint="JSON Lines has one object per line. If it is truncated, export it again.",
            )
        except RecursionError, ValueError:
            log.raise_file_error(f"line {index + 1:,} holds a value too deeply nested or too long.")


def _normalize_frame(frame: pl.DataFrame, log: ReadLog) -> pl.DataFrame:
    """Normalize the column names, and set `log.row_numbers`."""
    check_has_rows(frame, log)
    names = [
        normalize_name(name) or f"column_{number}" for number, name in enumerate(frame.columns, 1)
    ]
    check_distinct_names(names, log)
    log.row_numbers = pl.int_range(1, frame.height + 1, dtype=pl.UInt32, eager=True)
    return frame.rename(dict(zip(frame.columns, names, strict=True)))
