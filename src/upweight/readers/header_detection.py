"""Locate the header and the first data row among titles, preambles, units and notes.

- **Titles or key-value rows above the header, units or notes below it**: Skipped, within the first
  100 rows.
- **Key-value rows and no header**: The first full row names the columns.
- **A header of several rows**: The fullest row gives the names. `Date` in another of the rows names
  the time column.
- **A row of totals, or notes, at the end**: Dropped.
- **Empty rows, and empty columns with no name**: Dropped.
- **An empty column with a name**: Kept, all null.
- **A column with no name**: `column_1`, by its position. Row numbers in the first column are
  dropped.
- **A repeated name**: Qualified by a row of notes below, as `Cars` and `Cars (Trend)`, or by group
  labels, as `Close (A)` and `Close (B)`. Otherwise an error.
- **Tabs in most lines, and commas too**: Tab-separated.
- **A row with too few cells**: The rest are missing.
- **A row with too many cells, an unclosed quote, a truncated last row**: An error.

A file that is truncated within its last cell, or at the end of a row, cannot be detected.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from upweight.base.errors import Arg, Text, format_value
from upweight.readers.cells import (
    PADDING_CHARACTERS,
    TIME_NAME,
    YEAR_PATTERN,
    classify_cell,
    get_majority_kind,
    parse_time_headers,
)
from upweight.readers.options import ReaderOptions, match_column_name, normalize_name
from upweight.readers.read_log import ReadLog

HEAD_ROW_COUNT = 200  # the header must be in the first half of these rows


@dataclass(frozen=True)
class TableLayout:
    """The position of a table in a grid of cells.

    Attributes
    ----------
    names
        Column names, with "" for an unnamed column. Empty if there is no header.
    data_start
        The index of the first data row.
    date_column
        The index of the first column of dates.
    value_columns
        The indices of the columns of numbers or dates.
    """

    names: list[str]
    data_start: int
    date_column: int | None
    value_columns: list[int]


class _Grid:
    """The first non-empty rows of a file by row index, and the kind of each cell and column."""

    def __init__(self, head: Sequence[Sequence[str]], options: ReaderOptions) -> None:
        self.width = max(map(len, head))
        self.cells = {
            index: [*row, *[""] * (self.width - len(row))]
            for index, row in enumerate(head)
            if any(cell.strip(PADDING_CHARACTERS) for cell in row)
        }
        self.kinds = {
            index: [classify_cell(cell, options) for cell in row]
            for index, row in self.cells.items()
        }
        later_rows = list(self.kinds.values())[len(self.kinds) // 2 :]
        self.column_kinds = [get_majority_kind(kinds) for kinds in zip(*later_rows, strict=True)]
        self.value_columns = [i for i, kind in enumerate(self.column_kinds) if kind != "text"]
        self.date_column = self.column_kinds.index("date") if "date" in self.column_kinds else None
        filled_counts = sorted(sum(map(bool, row)) for row in later_rows)
        self.median_filled_count = filled_counts[len(later_rows) // 2]

    def get_names(self, index: int) -> list[str]:
        """Return a row's cells as column names. An empty or absent row has only "" names."""
        row = self.cells.get(index, [""] * self.width)
        return [normalize_name(cell) if cell.strip(PADDING_CHARACTERS) else "" for cell in row]

    def has_date(self, index: int) -> bool:
        """Whether the row holds a date, or a year, in the date column."""
        return self.date_column is not None and (
            self.kinds[index][self.date_column] == "date"
            or bool(re.fullmatch(YEAR_PATTERN, self.cells[index][self.date_column].strip()))
        )

    def is_text_row(self, index: int) -> bool:
        """Whether the row holds mostly text where later rows hold numbers or dates."""
        kinds = [kind for column in self.value_columns if (kind := self.kinds[index][column])]
        return not self.has_date(index) and 2 * kinds.count("text") >= len(kinds)

    def has_values(self, index: int) -> bool:
        """Whether the row could be a data row, however many of its cells are missing."""
        return self.has_date(index) if self.date_column is not None else not self.is_text_row(index)

    def is_data_row(self, index: int) -> bool:
        is_filled = 2 * sum(map(bool, self.kinds[index])) > self.median_filled_count
        return is_filled and self.has_values(index)


def detect_layout(
    head: Sequence[Sequence[str]], options: ReaderOptions, log: ReadLog
) -> TableLayout:
    """Locate the table in `head`, the first rows of a file, from the kinds of its cells."""
    if not any(cell.strip(PADDING_CHARACTERS) for row in head for cell in row):
        log.raise_file_error("it holds no table.", hint="Save or export it again.")
    grid = _Grid(head, options)
    indices = list(grid.cells)
    is_data = [grid.is_data_row(index) for index in indices]
    first_data = next((i for i in range(len(indices)) if all(is_data[i : i + 3])), None)
    preamble = indices[: 1 + len(indices) // 2 if first_data is None else first_data]
    if options.header_row is not None:
        header = options.header_row - 1
        if header >= 0 and header not in grid.cells:
            log.raise_file_error(f"row {header + 1:,} is empty, so it cannot be the header.")
    elif (time_header := _find_time_header(grid, indices[: len(preamble) + 1], options)) >= 0:
        header = time_header
    else:
        header = _find_text_header(grid, preamble, options)
    below = [index for index in preamble if index > header and first_data is not None]
    note_rows = _find_note_rows(grid, header, below)
    data_start = max([header, *note_rows]) + 1
    if header < 0:
        log.add_note("no header, so the columns are numbered")
    elif header > indices[0]:
        log.add_note(f"names from row {header + 1}")
    if note_rows:
        log.add_note(f"data from row {data_start + 1}")
    names = []
    if header >= 0:
        names = _combine_header_rows(grid, header, [i for i in below if i < data_start], log)
        hint = t"If the names are in another row, pass its number as {Arg('header_row')}."
        check_distinct_names(names, log, hint if options.header_row is None else "")
        filled_width = max(index for index, name in enumerate(names, 1) if name)
        names = names[: max(len(head[header]), filled_width)]
    return TableLayout(names, data_start, grid.date_column, grid.value_columns)


def _find_time_header(grid: _Grid, candidates: list[int], options: ReaderOptions) -> int:
    """Return the index of a header that holds one time per column, or -1."""
    if grid.date_column is not None:
        return -1
    is_requested = options.unpivot or (
        options.time == "time"
        and not any("time" in map(str.lower, grid.get_names(index)) for index in candidates)
    )
    indices = list(grid.cells)
    for position, index in enumerate(candidates):
        columns = parse_time_headers(grid.get_names(index)).keys()
        if len(columns) < max(1 if is_requested else 2, len(set(grid.value_columns) - columns) + 1):
            continue
        # Next to a row of distinct names or of similar years, the row is a title or is data.
        for adjacent in indices[max(position - 1, 0) : position + 2]:
            names = grid.get_names(adjacent)
            labels = {names[i] for i in columns if grid.kinds[adjacent][i] == "text"}
            starts_with_years = 0 in columns and re.fullmatch(YEAR_PATTERN, names[0])
            is_similar = starts_with_years or columns <= parse_time_headers(names).keys()
            if adjacent != index and (len(labels) == len(columns) or is_similar):
                break
        else:
            return index
    return -1


def _find_text_header(grid: _Grid, preamble: list[int], options: ReaderOptions) -> int:
    """Return the index of the row that most resembles a header, or -1."""

    def score_header_row(index: int) -> tuple[bool, int, bool, bool, bool]:
        names = grid.get_names(index)
        return (
            bool(options.time) and match_column_name(str(options.time), names) in names,
            sum(map(bool, names[1:])),  # an index column has no name
            bool(TIME_NAME.fullmatch(names[grid.date_column or 0])),
            not names[0].startswith("# "),
            index + 1 in grid.cells,
        )

    candidates = [
        index
        for index in preamble
        if not grid.has_values(index)
        and 2 * sum(map(bool, grid.get_names(index))) >= grid.median_filled_count
        and not (_is_index_name_row(grid, index) and any(grid.get_names(index - 1)[1:]))
    ]
    return max(candidates, key=score_header_row, default=-1)


def _is_index_name_row(grid: _Grid, index: int) -> bool:
    """Whether the row only names the first column, as below pandas' multi-row headers."""
    first, *others = grid.get_names(index)
    has_values = any(column > 0 for column in grid.value_columns)
    return has_values and bool(TIME_NAME.fullmatch(first)) and not any(others)


def _find_note_rows(grid: _Grid, header: int, below: list[int]) -> list[int]:
    """Return the rows between the header and the data that hold units, notes or metadata."""
    rows = list(takewhile(lambda index: not grid.has_values(index), below))
    if (key_column := grid.date_column) is not None and len(rows) > 1:
        # A key-value block has its keys in the date column, and no name for that column.
        keys = {grid.cells[index][key_column] for index in rows}
        has_keys = len(keys) == len(rows) and all(re.fullmatch(r"\D+", key) for key in keys)
        if has_keys and not TIME_NAME.fullmatch(grid.get_names(header)[key_column]):
            return rows
    return [i for i in rows if grid.is_text_row(i) and "number" not in grid.kinds[i]]


def _combine_header_rows(grid: _Grid, header: int, note_rows: list[int], log: ReadLog) -> list[str]:
    """Return the header's names, completed and disambiguated from the adjacent rows."""
    names, above = grid.get_names(header), grid.get_names(header - 1)
    notes = [grid.get_names(index) for index in note_rows]
    has_index_name = bool(note_rows) and _is_index_name_row(grid, note_rows[-1])
    if has_index_name:
        names[0] = notes[-1][0]
    counts = Counter(filter(None, names))
    is_grouped = max(counts.values(), default=0) > 1 or len(parse_time_headers(names)) > 1
    label_rows = [
        row
        for index in (header - 1, *note_rows)
        if sum(map(bool, row := grid.get_names(index))) > 1 and "date" not in grid.kinds[index]
    ]
    for column, kind in enumerate(grid.column_kinds):
        # A vertically merged cell has its text in only one of the header's rows.
        label = next((row[column] for row in label_rows if row[column]), "")
        if not names[column] and ((is_grouped and kind == "text") or TIME_NAME.fullmatch(label)):
            names[column] = label
    duplicates = [column for column, name in enumerate(names) if counts[name] > 1]
    # A horizontally merged cell has its text in only its first column.
    group_labels = list(above)
    for column in range(1, grid.width):
        group_labels[column] = above[column] or group_labels[column - 1]
    for labels in [*notes, group_labels] if duplicates else []:
        if len({(names[column], labels[column]) for column in duplicates}) == len(duplicates):
            log.add_note("repeated names qualified by the adjacent header row")
            # Below the header, a row of notes leaves the first occurrence of a name as it is.
            keeps_first = labels is not group_labels and not has_index_name
            return [
                f"{name} ({labels[column]})"
                if counts[name] > 1
                and labels[column]
                and (not keeps_first or name in names[:column])
                else name
                for column, name in enumerate(names)
            ]
    return names


def check_distinct_names(names: Sequence[str], log: ReadLog, hint: Text = "") -> None:
    """Raise a `FileError` if a non-empty name occurs twice."""
    for name, count in Counter(names).items():
        if name and count > 1:
            first, second = [number for number, other in enumerate(names, 1) if other == name][:2]
            log.raise_file_error(
                f"columns {first} and {second} are both named {format_value(name)}.",
                "Rename one of them.",
                hint=hint,
            )
