"""The record of one read: notes for the user, detected options and source positions."""

from dataclasses import dataclass, field
from typing import NoReturn

import polars as pl

from upweight.base.errors import FileError, Message, Text, format_count, format_value


@dataclass
class ReadLog:
    """State that the stages of a read share.

    Attributes
    ----------
    file_name
        The source's name in messages.
    notes
        Phrases for the summary line.
    detected_options
        Options that the file's contents determined.
    row_numbers
        For each row of the frame, its 1-based row number in the file.
    source_columns
        For an unpivoted column, the name in the file of each row's column.
    percent_columns
        The columns whose numbers were written with "%".
    """

    file_name: str
    notes: list[Message] = field(default_factory=list)
    detected_options: dict[str, str] = field(default_factory=dict)
    row_numbers: pl.Series = field(default_factory=pl.Series)
    source_columns: dict[str, pl.Series] = field(default_factory=dict)
    percent_columns: set[str] = field(default_factory=set)

    def add_note(self, note: Text) -> None:
        """Add a phrase to the summary line, once."""
        if (message := Message(note)) not in self.notes:
            self.notes.append(message)

    def select_rows(self, indices: pl.Series) -> None:
        """Keep the source positions aligned with a frame that was gathered at `indices`."""
        self.row_numbers = self.row_numbers.gather(indices)
        self.source_columns = {
            name: sources.gather(indices) for name, sources in self.source_columns.items()
        }

    def raise_file_error(self, cause: Text, *details: Text, hint: Text | None = None) -> NoReturn:
        """Raise a `FileError` that starts with the file's name."""
        raise FileError(
            t"{self.file_name}: {cause}", *details, hint=hint, path=self.file_name
        ) from None

    def raise_cell_error(
        self,
        cells: pl.Series,
        is_invalid: pl.Series,
        predicate: Text,
        *details: Text,
        hint: Text | None = None,
    ) -> NoReturn:
        """Raise a `FileError` that reads "file, row, column: <first invalid cell> <predicate>"."""
        indices = is_invalid.arg_true()
        index = indices[0]
        sources = self.source_columns.get(cells.name)
        column = cells.name if sources is None else sources[index]
        others = f" Like it: {format_count(len(indices) - 1, 'more row')}." * (len(indices) > 1)
        raise FileError(
            t"{self.file_name}, row {self.row_numbers[index]:,}, column {format_value(column)}: "
            t"{format_value(cells[index])} {predicate}.{others}",
            *details,
            hint=hint,
            column=column,
            path=self.file_name,
        ) from None
