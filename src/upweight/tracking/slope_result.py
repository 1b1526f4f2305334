"""The result of `uw.slopes`."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import polars as pl

from upweight.base.errors import (
    format_count,
    format_list,
    format_value,
)
from upweight.data.formatting import format_cell, format_p_value, format_quantity, format_time
from upweight.data.frames import Frame, FrameFormat, concat_columns
from upweight.data.parquet_reader import translate_read_errors
from upweight.data.time_axis import TimeAxis
from upweight.tracking import summaries
lazy from upweight.plots import plot_slopes
lazy from upweight.report import write_report


@dataclass(frozen=True, repr=False, eq=False)
class Slopes:
    """The result of `uw.slopes`. A slope "differs" when its band leaves out the all-history one."""

    x: str
    y: str
    group: tuple[str, ...]
    level: float
    clock: TimeAxis
    memory: str
    notes: list[str]
    alerts: list[str]  # the notes that put the result in doubt
    _history: pl.DataFrame | pl.LazyFrame  # a scan of `output`
    _latest: tuple[pl.DataFrame, pl.DataFrame]  # the key columns, and the estimates
    _time_range: pl.Series
    _frame_format: FrameFormat

    @property
    def history(self) -> Frame:
        """Each group's slope and band after each time at which it has a row."""
        if isinstance(rows := self._history, pl.LazyFrame):
            with translate_read_errors():
                rows = rows.collect()
            rows = rows[compute_row_order(rows, self._latest[0].columns)]
        return self._frame_format.convert_table(rows)

    @property
    def latest(self) -> Frame:
        """Each group's last row of `history`, with the p-value of the difference."""
        return self._frame_format.convert_table(concat_columns(*self._latest))

    @property
    def verdict(self) -> str:
        """The findings, as text."""
        return " ".join(self.verdict_sentences)

    @property
    def verdict_sentences(self) -> list[str]:
        latest, band = self._latest[1], f"{100 * self.level:g}% band"
        tested_count = latest["differs"].count()
        if not tested_count:
            return [
                f"There are too few rows, or {format_value(self.x)} varies too little, to tell."
            ]
        if self.group:
            return self._describe_groups(tested_count, band)
        row = latest.row(0, named=True)
        return [
            f"The slope is {format_cell(row['slope'])} now ({band} {format_cell(row['lower'])} to "
            f"{format_cell(row['upper'])}), and {format_cell(row['all_history'])} over all "
            f"history.",
            f"The difference is {'more than' if row['differs'] else 'within'} noise "
            f"({format_p_value(row['p_value'])}).",
        ]

    def plot(self, groups: Sequence[object] | None = None) -> Any:
        """Return a matplotlib figure."""
        return plot_slopes(self, groups)

    def report(self, path: str | PathLike[str], command: str | None = None) -> None:
        """Write an HTML report to `path`, showing `command` as the way to repeat it."""
        write_report(self, path, command)

    def _describe_groups(self, tested_count: int, band: str) -> list[str]:
        """Name the clearest change, and then count the groups that differ."""
        keys, latest = self._latest
        groups = format_count(tested_count, "group")
        if not (differing_count := int(latest["differs"].sum())):
            return [f"The slope has not clearly changed in any of {groups}."]
        index = latest["p_value"].arg_min() or 0
        row, name = latest.row(index, named=True), format_list(keys[list(self.group)].row(index))
        is_clear = row["p_value"] * tested_count < 1 - self.level  # Bonferroni
        expected_count = (1 - self.level) * tested_count
        return [
            f"The slope {'has changed most clearly' if is_clear else 'may have changed'} for "
            f"{name}: it is {format_quantity(row['slope'])} now, and "
            f"{format_quantity(row['all_history'])} over all history.",
            f"In {differing_count:,} of {groups}, the latest slope's {band} leaves out the "
            "all-history slope.",
            f"Noise alone would account for up to about "
            f"{expected_count:,.{int(expected_count < 10)}f}.",
        ]

    def __repr__(self) -> str:
        times = self._time_range
        heading = (
            f"Slope of {format_value(self.y)} on {format_value(self.x)}, "
            f"{format_time(times[0])} to {format_time(times[-1])}."
        )
        table = pl.DataFrame()
        if self.group:
            keys, latest = self._latest
            table = concat_columns(keys[list(self.group)].cast(pl.String), latest.drop("std_error"))
            table = table.sort(pl.nth(-1), nulls_last=True, maintain_order=True).head(10)
        return summaries.format_summary(
            [heading, self.verdict, f"Memory: {self.memory}."], table, self.notes
        )


def compute_row_order(rows: pl.DataFrame, columns: Sequence[str]) -> pl.Series:
    """Return the indices that sort `rows` by `columns`, with an Enum as text."""
    keys = rows[list(columns)].cast({pl.selectors.enum(): pl.String})
    return keys.select(pl.arg_sort_by(columns)).to_series()
