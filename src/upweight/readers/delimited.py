"""Read CSV, TSV and other delimited text into columns of strings."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest

import polars as pl
lazy import clevercsv

from upweight.base.errors import Arg, ParameterError, format_value
from upweight.readers.cells import PADDING_CHARACTERS, TOTAL_LABEL
from upweight.readers.header_detection import HEAD_ROW_COUNT, TableLayout, detect_layout
from upweight.readers.options import ReaderOptions, match_column_name
from upweight.readers.read_log import ReadLog
from upweight.readers.source import SAMPLE_BYTES, Source, convert_to_utf8
from upweight.readers.table_body import extract_columns

_SEPARATOR_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe", " ": "space"}
_PLAIN_NUMBER = re.compile(r"(-?\d+\.?\d*([eE][-+]?\d+)?)?")
_PLAIN_DECIMAL = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))")  # not a thousands separator
_CHUNK_ROW_COUNT = 50_000
_MAX_HEAD_CHARACTERS = 1 << 22
_END_SENTINEL = "\uffff"


def read_delimited(source: Source, options: ReaderOptions, log: ReadLog) -> pl.DataFrame:
    """Return the table's columns as strings, or as floats where they hold plain decimals."""
    source = convert_to_utf8(source, options.encoding, log)
    sample = source.read_head().decode(errors="replace")
    if re.match(r"\s*<(\?xml|!doctype|html|table)", sample, re.IGNORECASE):
        log.raise_file_error("it is HTML or XML, not delimited text.", hint="Export it as CSV.")
    if options.separator:
        separator = _parse_separator(options.separator)
    else:
        separator = _detect_separator(sample, log)
    log.detected_options["separator"] = separator
    log.add_note(f"{_SEPARATOR_NAMES.get(separator, format_value(separator))}-separated")
    head, line_offsets = _read_head(
        source, separator, HEAD_ROW_COUNT + (options.header_row or 0), log
    )
    layout = detect_layout(head, options, log)
    body = None
    # polars is far faster, but rejects ragged rows and stray quotes, and keeps padded quotes.
    has_padded_quotes = ' "' in sample and re.search(f'{re.escape(separator)} +"', sample)
    is_irregular = separator == " " or has_padded_quotes or re.search(r"\r[^\n]", sample)
    if len(head) > layout.data_start + 10 and len(sample) > SAMPLE_BYTES // 8 and not is_irregular:
        dtypes = _infer_float_columns(head[layout.data_start :], layout, options)
        body = _parse_fast_path(source, separator, line_offsets[layout.data_start], dtypes)
        if body is None and pl.Float64 in dtypes:
            body = _parse_fast_path(source, separator, line_offsets[layout.data_start], [])
    if body is None:
        body = _parse_general(source, separator, layout.data_start, log)
    _check_last_row(source, separator, layout, layout.data_start + body.height, log)
    body = body.with_columns(
        pl.Series(f"#{index}", [None] * body.height, pl.String)
        for index in range(body.width, max(len(layout.names), 1))
    )
    return pl.DataFrame(list(extract_columns(body, layout, options, log).values()))


def _infer_float_columns(
    rows: list[list[str]], layout: TableLayout, options: ReaderOptions
) -> list[type[pl.DataType]]:
    """Return Float64 for columns that start with plain decimals, to avoid storing their text."""
    requested = [*options.text, *options.label_columns, *(options.time or "").split("+")]
    text_columns = {"", *(match_column_name(name, layout.names) for name in requested)}
    return [
        pl.Float64
        if name not in text_columns
        and all(map(_PLAIN_NUMBER.fullmatch, cells))
        and any(map(_PLAIN_DECIMAL.fullmatch, cells))
        else pl.String
        for name, cells in zip(layout.names, zip(*filter(None, rows), strict=False), strict=False)
    ]


def _parse_fast_path(
    source: Source, separator: str, skip_lines: int, dtypes: list[type[pl.DataType]]
) -> pl.DataFrame | None:
    """Parse with polars. Return None if it rejects the file."""
    data = source.data
    with source.open() as file:
        # polars takes text that starts with a zlib header, such as "x^2", for compressed data.
        if re.match(rb"x[\x01\x5e\xda]", file.read(2)):
            data = codecs.BOM_UTF8 + source.read_bytes()
    with suppress(pl.exceptions.PolarsError):
        return pl.read_csv(
            data,
            separator=separator,
            has_header=False,
            skip_lines=skip_lines,
            infer_schema=False,
            schema_overrides=dtypes or None,
            glob=False,
        )
    return None


def _parse_general(source: Source, separator: str, skip_rows: int, log: ReadLog) -> pl.DataFrame:
    """Parse with the `csv` module, which accepts ragged rows and stray quotes."""
    rows = (row for row, _ in islice(_iterate_rows(source, separator, log), skip_rows, None))
    chunks = [pl.DataFrame(schema={"0": pl.String})]
    while chunk := list(islice(rows, _CHUNK_ROW_COUNT)):
        columns = enumerate(zip_longest(*(row or [""] for row in chunk)))
        chunks.append(
            pl.DataFrame(pl.Series(str(index), cells, pl.String) for index, cells in columns)
        )
    # The last row is the line break that `_iterate_rows` appends.
    return pl.concat(chunks, how="diagonal").head(-1)


def _parse_separator(separator: str) -> str:
    aliases = {name: character for character, name in _SEPARATOR_NAMES.items()} | {"\\t": "\t"}
    character = aliases.get(separator, separator)
    if len(character.encode()) != 1 or character in '"\r\n':
        raise ParameterError(
            parameter="separator", value=separator, expected='one ASCII character, or "tab"'
        )
    return character


def _detect_separator(sample: str, log: ReadLog) -> str:
    if declaration := re.match(r"sep=([,;\t|])\s", sample):
        return declaration[1]
    lines = sample.splitlines()[:HEAD_ROW_COUNT]
    line_counts = {character: sum(character in line for line in lines) for character in ",;\t|"}
    max_count = max(line_counts.values())
    candidates = [character for character, count in line_counts.items() if 2 * count > max_count]
    if len(candidates) < 2:
        return candidates[0] if candidates else ","
    # Values often contain commas, but contain tabs only inside quotes or as padding.
    unquoted = re.sub(r'"[^"]*"', "_", "\n".join(lines))
    if "\t" in candidates and "\t" in unquoted and not re.search(r"[,;|]\t|\t[,;|]", unquoted):
        return "\t"
    text = "\n".join(lines).replace("\0", "")[:20_000]
    dialect = clevercsv.Detector().detect(text, delimiters=candidates)
    if dialect is None or dialect.delimiter not in candidates:
        log.raise_file_error(
            f"its columns could be separated by {' or '.join(map(format_value, candidates))}.",
            hint=t"Choose one, as with {Arg('separator', candidates[0])}.",
        )
    return str(dialect.delimiter)


def _read_head(
    source: Source, separator: str, row_count: int, log: ReadLog
) -> tuple[list[list[str]], list[int]]:
    """Return the first rows, and the line offset of each: a quoted cell may span lines."""
    rows: list[list[str]] = []
    line_offsets, character_count = [0], 0
    for row, line_count in islice(_iterate_rows(source, separator, log), row_count):
        rows.append(row)
        line_offsets.append(line_count)
        character_count += sum(map(len, row))
        if character_count > _MAX_HEAD_CHARACTERS and len(rows) >= 20:
            break
    return rows, line_offsets


def _iterate_rows(source: Source, separator: str, log: ReadLog) -> Iterator[tuple[list[str], int]]:
    """Yield each row with the number of lines read so far."""
    with io.TextIOWrapper(source.open(), "utf-8-sig", newline="") as text:
        # An unclosed quote consumes all later rows. It then consumes the sentinel too.
        lines = chain(text, ["\n", _END_SENTINEL])
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        row_count = 0
        with suppress(csv.Error):
            for row in reader:
                if row == [_END_SENTINEL]:
                    return
                if row and row[-1].endswith(_END_SENTINEL):
                    break
                row_count += 1
                yield row, reader.line_num
        log.raise_file_error(
            f"row {row_count + 1:,} opens a quote that never closes, or has a cell of more than "
            f"{csv.field_size_limit():,} characters.",
            hint="If the file is truncated, copy or export it again.",
        )


def _check_last_row(
    source: Source, separator: str, layout: TableLayout, row_number: int, log: ReadLog
) -> None:
    """Raise if the file ends in the middle of a row."""
    lines = re.split(r"\r\n?|\n", source.read_tail().decode(errors="replace"))
    if len(lines) < 2 or not lines[-1].strip(PADDING_CHARACTERS) or lines[-1].count('"') % 2:
        return
    previous, last = (next(csv.reader([line], delimiter=separator), []) for line in lines[-2:])
    is_note = len(last) == 1 and re.match(r"```|\D.*[ :]", last[0])
    if any(layout.names[len(last) : len(previous)]) and not (is_note or TOTAL_LABEL.match(last[0])):
        log.raise_file_error(
            f"the file is truncated in row {row_number:,}, after {format_value(last[-1])} "
            f"in column {format_value(layout.names[len(last) - 1])}.",
            hint="Copy or export it again, or delete that row.",
        )
