"""Steps that read individual earlier rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from upweight.base import limits
from upweight.base.arrays import Floats, Ints
from upweight.base.errors import Arg, ParameterError
from upweight.base.parallel import map_parallel
from upweight.base.stored import stored
from upweight.data import durations
from upweight.data.durations import Duration
from upweight.steps.base import format_duration_label, validate_count
from upweight.steps.history import HistoryColumn, HistoryFeature, HistoryStep, to_sequence
from upweight.steps.panel import Panel, SourceRows

_MIN_PARALLEL_ROWS = 200_000


@dataclass(frozen=True, repr=False)
class _OffsetStep(HistoryStep):
    """Reads earlier rows at offsets given as durations (`ago`) or row counts (`rows`)."""

    _: KW_ONLY
    ago: Duration | Sequence[Duration] | None = None
    rows: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if (self.ago is None) == (self.rows is None):
            call = f"{type(self).__name__}({self.columns!r}"
            raise ParameterError(
                f"{type(self).__name__} needs exactly one of ago and rows.",
                hint=f'Write {call}, ago="7d") or {call}, rows=1).',
            )
        parameter, value = ("ago", self.ago) if self.rows is None else ("rows", self.rows)
        offsets = to_sequence(value)
        if not 1 <= len(offsets) <= limits.MAX_LAGS:
            raise ParameterError(
                f"{parameter} holds {len(offsets):,} values.",
                parameter=parameter,
                hint=f"Give from 1 to {limits.MAX_LAGS:,}.",
            )
        for offset in offsets:
            if isinstance(offset, int | float) and offset <= 0:
                raise ParameterError(
                    t"{Arg(parameter, offset)} would read the row itself or a later one.",
                    parameter=parameter,
                    value=offset,
                    hint="Use a positive lag.",
                )
            if self.rows is None:
                durations.parse_duration(offset, "ago")
            else:
                validate_count("rows", offset)
        normalized = offsets if self.rows is None else map(int, offsets)
        object.__setattr__(self, parameter, tuple(dict.fromkeys(normalized)))

    def get_durations(self) -> Iterable[tuple[str, Duration]]:
        return [("ago", ago) for ago in to_sequence(self.ago)]

    def _list_offsets(self) -> list[tuple[Any, str]]:
        """Return each offset with its column name suffix."""
        if self.rows is not None:
            return [(count, str(count)) for count in to_sequence(self.rows)]
        return [(ago, format_duration_label(ago)) for ago in to_sequence(self.ago)]

    def _find_source(
        self, panel: Panel, offset: Any, multiple: int
    ) -> tuple[SourceRows, Floats | None]:
        """Return the rows `multiple * offset` earlier, and the ticks that were looked up."""
        if self.rows is not None:
            return multiple * offset, None
        ticks = panel.shift_ticks(offset, -multiple)
        indices = _find_exact(panel, ticks)
        if panel.get_calendar_tolerance(offset) > durations.DAY:
            # A month before 30 April is 30 March, but on month-end rows it means 31 March.
            month_ends = _find_exact(panel, panel.subtract_duration(offset, multiple))
            indices = np.where(indices < 0, month_ends, indices)
        return indices, ticks

    def _get_max_lookback(self, multiple: int) -> tuple[list[Duration], int]:
        if self.rows is not None:
            return [], multiple * max(to_sequence(self.rows))
        longest = max(to_sequence(self.ago), key=lambda ago: durations.parse_duration(ago, "ago"))
        return multiple * [longest], 0


@stored
@dataclass(frozen=True, repr=False)
class Lag(_OffsetStep):
    """The value of a column in an earlier row of the group, named like "sales_lag_7d".

    Parameters
    ----------
    columns : str, list of str or polars selector
    ago : duration or list of durations, optional
        Read the row exactly this long before, on the local calendar.
    rows : int or list of int, optional
        Read the row this many rows before.

    Raises
    ------
    ParameterError
        Unless exactly one of `ago` and `rows` is given, with positive values.

    Examples
    --------
    >>> Lag("sales", rows=[1, 2])
    Lag('sales', rows=[1, 2])
    """

    requires_numeric: ClassVar[bool] = False

    def compute_features(self, column: HistoryColumn) -> Iterator[HistoryFeature]:
        panel, values = column.panel, column.floats

        def compute_lag(item: tuple[Any, str]) -> HistoryFeature:
            offset, suffix = item
            source, ticks = self._find_source(panel, offset, 1)
            output, has_history = panel.gather_values(values, source), panel.has_source(source)
            return self._build_feature(column, f"lag_{suffix}", output, has_history, source, ticks)

        if len(values) > _MIN_PARALLEL_ROWS:
            yield from map_parallel(compute_lag, self._list_offsets())
        else:
            yield from map(compute_lag, self._list_offsets())

    def get_required_history(self, column: HistoryColumn) -> tuple[list[Duration], int]:
        return self._get_max_lookback(1)


@stored
@dataclass(frozen=True, repr=False)
class Diff(_OffsetStep):
    """The difference x(t) - x(t - d), named like "price_diff_1".

    For the target it is y(t - d) - y(t - 2d), because y(t) is unknown at prediction time.

    Parameters
    ----------
    columns : str, list of str or polars selector
    ago : duration or list of durations, optional
        The offset d, on the local calendar.
    rows : int or list of int, optional
        The offset d, in rows of the group.

    Raises
    ------
    ParameterError
        Unless exactly one of `ago` and `rows` is given, with positive values.
    """

    def compute_features(self, column: HistoryColumn) -> Iterator[HistoryFeature]:
        panel, values = column.panel, column.floats
        for offset, suffix in self._list_offsets():
            newer, ticks = self._find_source(panel, offset, 1) if column.is_target else (0, None)
            older, _ = self._find_source(panel, offset, 1 + column.is_target)
            output = panel.gather_values(values, newer) - panel.gather_values(values, older)
            has_history = panel.has_source(newer) & panel.has_source(older)
            yield self._build_feature(column, f"diff_{suffix}", output, has_history, newer, ticks)

    def get_required_history(self, column: HistoryColumn) -> tuple[list[Duration], int]:
        return self._get_max_lookback(1 + column.is_target)


def _find_exact(panel: Panel, ticks: Floats) -> Ints:
    """Return the index of the earlier row at each of `ticks`, or -1."""
    indices = np.minimum(panel.search_backward(ticks), panel.indices - 1)
    is_equal = np.abs(panel.ticks[indices] - ticks) <= panel.tick_tolerance
    return np.where((indices >= panel.series_starts) & is_equal, indices, -1)
