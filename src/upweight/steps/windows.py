"""Steps that aggregate a window of earlier rows."""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import ParameterError, validate_choice
from upweight.base.stored import stored
from upweight.data import durations
from upweight.data.durations import Duration
from upweight.steps import kernels
from upweight.steps.base import format_duration_label, validate_count
from upweight.steps.history import HistoryColumn, HistoryFeature, HistoryStep, to_sequence
from upweight.steps.panel import SourceRows


@dataclass(frozen=True, repr=False)
class _WindowStep(HistoryStep):
    """Aggregates a window that ends at the latest available value, or `ago` before the row."""

    _: KW_ONLY
    ago: Duration | None = None

    def __post_init__(self) -> None:
        for parameter, duration in self.get_durations():
            durations.parse_duration(duration, parameter)

    def get_durations(self) -> Iterable[tuple[str, Duration]]:
        return [] if self.ago is None else [("ago", self.ago)]

    def _find_window_end(self, column: HistoryColumn) -> SourceRows:
        panel = column.panel
        if self.ago is not None:
            indices = panel.search_backward(panel.subtract_duration(self.ago))
            return np.minimum(indices, panel.indices - 1)
        return panel.latest_known_labels if column.is_target else 0

    def _get_delay(self, column: HistoryColumn) -> list[Duration]:
        """Return the time from a window's end to its row, as zero or one durations."""
        delay = (
            column.panel.roles.label_delay if self.ago is None and column.is_target else self.ago
        )
        return [delay] if delay and durations.parse_duration(delay, "ago", allow_zero=True) else []

    def _format_suffix(self, statistic: str, length: Duration) -> str:
        lag = "" if self.ago is None else f"_lag_{format_duration_label(self.ago)}"
        return f"{statistic}_{format_duration_label(length)}{lag}"


@stored
@dataclass(frozen=True, repr=False)
class Rolling(_WindowStep):
    """A statistic of the group's latest values, named like "sales_mean_28d". Nulls are skipped.

    Parameters
    ----------
    columns : str, list of str or polars selector
    ago : duration, optional
        End the window this long before the row.
    over : duration, optional
        The window's length in time. It must contain a row.
    rows : int, optional
        The window's length in rows. It must be full.
    statistic : {"mean", "sum", "min", "max", "std"}

    Raises
    ------
    ParameterError
        Unless exactly one of `over` and `rows` is given, with a positive value.
    """

    _: KW_ONLY
    over: Duration | None = None
    rows: int | None = None
    statistic: str = "mean"

    def __post_init__(self) -> None:
        validate_choice("statistic", self.statistic, kernels.STATISTICS)
        if (self.over is None) == (self.rows is None):
            call = f"Rolling({self.columns!r}"
            raise ParameterError(
                "Rolling needs exactly one of over and rows.",
                hint=f'Write {call}, over="7d") or {call}, rows=7).',
            )
        super().__post_init__()
        if self.over is None:
            validate_count("rows", self.rows)

    def get_durations(self) -> Iterable[tuple[str, Duration]]:
        return [*super().get_durations(), *([] if self.over is None else [("over", self.over)])]

    def compute_features(self, column: HistoryColumn) -> Iterator[HistoryFeature]:
        # Each window is the index range (before, last].
        panel, last, count = column.panel, self._find_window_end(column), int(self.rows or 0)
        if self.over is not None:
            before: SourceRows = self._find_last_expired(column, self.over)
            has_history = panel.to_indices(last) > before
        elif isinstance(last, int):
            before, has_history = last + count, panel.has_source(last + count - 1)
        else:
            has_history = panel.has_source(last - count + 1)
            before = np.where(has_history, last - count, last)
        values, statistic = column.floats, self.statistic
        if statistic in ("mean", "sum") and isinstance(before, int) and isinstance(last, int):
            output = kernels.compute_fixed_windows(values, panel.offsets, last, count, statistic)
        else:
            before = np.maximum(panel.to_indices(before), panel.series_starts - 1)
            output = kernels.compute_windows(values, before, panel.to_indices(last), statistic)
        suffix = self._format_suffix(statistic, self.over or count)
        yield self._build_feature(column, suffix, output, has_history, last)

    def _find_last_expired(self, column: HistoryColumn, over: Duration) -> Ints:
        """Return the index of the last row before each window."""
        panel, delay = column.panel, self._get_delay(column)
        end = panel.subtract_duration(delay[0]) if delay else None
        start = panel.subtract_duration(over, 1, end)
        if delay or not column.is_target:
            return panel.search_backward(start)
        # This window excludes the row's own time, so it is closed at its start: [t - over, t).
        return panel.search_backward(np.nextafter(start - 2 * panel.tick_tolerance, -np.inf))

    def get_required_history(self, column: HistoryColumn) -> tuple[list[Duration], int]:
        return [*self._get_delay(column), *to_sequence(self.over)], self.rows or 0


@stored
@dataclass(frozen=True, repr=False)
class DecayedMean(_WindowStep):
    """The exponentially weighted mean of the group's values, named like "sales_decayed_7d".

    It is sum(w * x) / sum(w), with w = 0.5 ** (age / half_life). Nulls are skipped.

    Parameters
    ----------
    columns : str, list of str or polars selector
    ago : duration, optional
        Exclude values newer than this.
    half_life : duration

    Raises
    ------
    ParameterError
        If a duration is not positive.
    """

    _: KW_ONLY
    half_life: Duration

    def get_durations(self) -> Iterable[tuple[str, Duration]]:
        return [*super().get_durations(), ("half_life", self.half_life)]

    def compute_features(self, column: HistoryColumn) -> Iterator[HistoryFeature]:
        panel, last = column.panel, self._find_window_end(column)
        output = panel.gather_values(self._compute_means(column)[0], last)
        suffix = self._format_suffix("decayed", self.half_life)
        yield self._build_feature(column, suffix, output, panel.has_source(last), last)

    def get_required_history(self, column: HistoryColumn) -> tuple[list[Duration], int]:
        return self._get_delay(column), 1

    def get_tail_namespace(self, stage_index: int) -> str:
        return f"stage {stage_index}"

    def build_tail_columns(self, column: HistoryColumn, indices: Ints) -> dict[str, pl.Series]:
        """Store, in each series' first tail row, the mean and weight sum of all rows up to it."""
        means, weight_sums = self._compute_means(column)
        is_first = np.diff(column.panel.series_starts[indices], prepend=-1) > 0
        return {
            column.key: pl.Series(np.where(is_first, means[indices], column.floats[indices])),
            f"weight {column.key}": pl.Series(np.where(is_first, weight_sums[indices], 1.0)),
        }

    def _compute_means(self, column: HistoryColumn) -> tuple[Floats, Floats]:
        """Return the running mean and weight sum at each panel row."""
        panel = column.panel
        ones = pl.Series(np.ones(panel.rows.height))
        weights = panel.merge_column(f"weight {column.key}", ones).to_numpy(writable=True)
        means = column.floats.copy()
        half_life = panel.time_axis.parse_duration(self.half_life, "half_life")
        kernels.accumulate_decayed_means(means, weights, panel.ticks, panel.offsets, half_life)
        return means, weights
