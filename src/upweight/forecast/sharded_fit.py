"""Forecasts of a table that is too large to learn from at once.

A table is split by series if its estimated memory is over 1.5 GB:

    bytes = 100 * labelled rows + (20,000 + 500 * horizon) * series

That is 50,000 series of 40 rows at a horizon of 12, or 15 million rows. Each
[shard][upweight.data.shards] is a systematic sample of the series, of about 0.3 GB, and learns its
own pooled regressions, weights and error distribution. All have the same steps, seasons and origin.
The split depends only on the table, so a frame and Parquet files in any row order give the same
forecasts, with any `chunk_rows` and any number of workers.

The fit keeps the rows, which are usually smaller than the state that they lead to. A frame's stay
in memory. Of those of Parquet files or a `LazyFrame`, all but 100 MB go to a temporary file under
`TMPDIR`. The calling process reads and splits the table, so workers need no access to the files.

- **`predict`, `future`, `explain_predictions`**: Train each shard, on the fit's client if it is
  still open, and then discard it. Each call therefore takes as long as training, and may raise an
  error about a shard's rows. Pass `output=` to write the forecasts a shard at a time. Without a
  client, a linear model trains up to three shards at once, on threads.
- **`update`**: Reads the new rows into memory, checks them, and splits the table again into a
  temporary file. It equals a new fit.
- **`save`**: Writes every row to the [rows file][upweight.storage.file_pair], which `load` needs.
  Both hold the table in memory.
- **`predict_totals`**: Gives sums, and refuses quantiles, which need every series' errors at once.
- **`plot`, `report`, `get_feature_effects`, `predict(history=)`, and the learned weights and
  notes**: Are those of `first_shard`.

A backtest is not split: it pools every series in memory. To judge a large table, backtest a sample
of its series.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from os import PathLike
from typing import Any, Self

import numpy as np
import polars as pl
lazy from matplotlib.figure import Figure

from upweight.base.arrays import Floats
from upweight.base.errors import Arg, LimitError, warn
from upweight.base.executor import Client, validate_client
from upweight.base.stored import stored
from upweight.data.chunks import get_chunk_row_count
from upweight.data.frames import Frame, is_pandas, make_unique_name, to_float_array
from upweight.data.outputs import ConfidenceLevels, QuantileRequest, Quantiles
from upweight.data.parquet_reader import scan_parquet_source
from upweight.data.parquet_writer import encode_part
from upweight.data.roles import GroupIndex
from upweight.data.shards import (
    MemoryEstimate,
    ShardedTable,
    annotate_shard_errors,
    read_batches,
)
from upweight.data.time_validation import TimeHistory
from upweight.forecast.base_fit import BaseForecastFit, Execution
from upweight.forecast.fit import ForecastFit
from upweight.forecast.future_forecast import validate_total_columns
from upweight.forecast.panel import (
    concat_rows,
    get_reader_spec,
    load_table,
    make_old_rows_error,
    read_targets,
)
from upweight.forecast.preparation import check_labelled_times
from upweight.forecast.shared_calendar import SharedCalendar
from upweight.forecast.spec import ForecasterSpec
from upweight.forecast.summary import format_fit, format_row_counts
from upweight.pipeline.dataset import list_read_columns
from upweight.steps.recipe import Recipe

_MAX_CONCURRENT_SHARD_COUNT = 3  # on threads, which bounds their memory


def fit_forecaster(
    spec: ForecasterSpec, data: Frame, allow_gap: bool, client: Client, chunk_rows: int | None
) -> ForecastFit | ShardedForecastFit:
    """Fit `spec` to a table, in shards if it is large. See `Forecaster.fit`."""
    validate_client(client)
    source = scan_parquet_source(data)
    columns = list_read_columns([get_reader_spec(spec)], source)
    table = ShardedTable.from_source(
        source,
        spec.roles,
        columns,
        [spec.target],
        _estimate_memory(spec),
        chunk_rows,
        source is not data,
    )
    if table is None:
        return ForecastFit.from_frame(spec, source, allow_gap=allow_gap)
    calendar = SharedCalendar.from_table(spec, table, allow_gap)
    return ShardedForecastFit(spec, table, calendar, is_pandas(source), client)


@stored(is_fit=True)
@dataclass(frozen=True, eq=False, repr=False)
class ShardedForecastFit(BaseForecastFit):
    """The result of `Forecaster.fit` on a large table. Its methods are those of `ForecastFit`."""

    forecaster: ForecasterSpec
    table: ShardedTable
    calendar: SharedCalendar
    is_pandas: bool
    client: Client = field(default=None, metadata={"saved": False})

    @property
    def recipe(self) -> Recipe:
        return self.calendar.recipe

    @property
    def seasons(self) -> tuple[int, ...]:
        return self.calendar.seasons

    @cached_property
    def first_shard(self) -> ForecastFit:
        """An ordinary fit of the first shard's series, trained on first use."""
        rows = self.table.get_shard(0).to_frame()
        with annotate_shard_errors(0, self.table.shard_count):
            fit = ForecastFit.from_frame(self.forecaster, rows, calendar=self.calendar)
        return replace(fit, is_pandas=self.is_pandas)

    @property
    def notes(self) -> list[str]:
        notes = (*self.calendar.notes, *self.first_shard.notes)
        return [
            f"The series are in {self.table.shard_count:,} shards, and each predict trains them "
            "again.",
            *(f"First shard: {note}" for note in notes),
        ]

    def future(self) -> Frame:
        return self._convert_table(self._concat_parts(self._map_fits(ForecastFit.future)))

    def predict_totals(
        self,
        by: str | Sequence[str] | None = None,
        quantiles: Quantiles = None,
        *,
        level: ConfidenceLevels = None,
        future: Frame = None,
    ) -> Frame:
        names = validate_total_columns(by, self.roles.group)
        if QuantileRequest.from_arguments(level, quantiles).probabilities:
            raise LimitError(
                f"Quantiles of totals need every series at once, and these "
                f"{self.table.keys.height:,} are in {self.table.shard_count:,} shards.",
                hint=t"Omit {Arg('quantiles')} and {Arg('level')}, or add the rows up to those "
                t"totals and forecast them.",
            )
        frames = self._map_fits(partial(_predict_totals, names), future)
        totals = pl.concat(frames)
        totals = totals.group_by(names).sum().sort(names) if names else totals.sum()
        return self._convert_table(totals, future)

    def explain_predictions(self, future: Frame = None) -> Frame:
        keys, frames = (
            self.roles.key_columns,
            self._map_fits(ForecastFit.explain_predictions, future),
        )
        table = self._concat_parts(frames)
        name = make_unique_name("row", keys)
        indices = pl.struct(keys).rle_id().cast(table.schema[name]).alias(name)
        return self._convert_table(table.with_columns(indices), future)

    def update(self, rows: Frame, *, allow_gap: bool = False) -> Self:
        spec, calendar, old = self.forecaster, self.calendar, self.table
        table = load_table(spec, scan_parquet_source(rows), self.time_axis)
        if not allow_gap:
            history = TimeHistory(calendar.first_tick, calendar.last_tick, calendar.end_step)
            check_labelled_times(table, spec, history)
        is_labelled = ~np.isnan(read_targets(table, spec.target))
        if not is_labelled.any():
            count = old.incomplete_row_count + len(is_labelled)
            return replace(self, table=replace(old, incomplete_row_count=count))
        if not spec.aggregate:  # rejects a repeated time, and one between steps
            panel, frequency = calendar.index_rows(table, spec)
            steps = panel.to_steps(frequency, panel.labelled)
            panel.build_rows(steps, np.empty((len(steps), 0)))
        last_ticks = self._find_last_ticks()
        groups = GroupIndex.from_keys(old.keys)
        is_old = table.ticks <= (
            last_ticks[groups.get_indices(table.frame)]
            + calendar.frequency.jitter_tolerance * (not spec.aggregate)
        )
        if (is_old & is_labelled).any():
            raise make_old_rows_error(table.frame.filter(is_old & is_labelled), self.roles)
        new_rows = concat_rows(
            old.get_shard(0).to_frame().clear(), table.frame.filter(~is_old), self.time_axis
        )

        def iterate_rows() -> Iterator[pl.DataFrame]:
            for index, shard in enumerate(old.iterate_shards()):
                # Unlabelled rows after a series' last label are replaced by the update's.
                limits = last_ticks[index :: old.shard_count][shard.rows.to_series().to_numpy()]
                yield shard.to_frame().filter(
                    self.time_axis.to_ticks(shard.rows[spec.time]) <= limits
                )
            yield new_rows

        memory, group = _estimate_memory(spec), self.roles.group
        updated = ShardedTable.from_batches(iterate_rows(), group, [spec.target], memory, False, 2)
        assert updated
        count = old.incomplete_row_count + int((~is_labelled).sum())
        updated = replace(updated, incomplete_row_count=count)
        return replace(self, table=updated, calendar=SharedCalendar.from_table(spec, updated, True))

    def get_feature_effects(self) -> Frame:
        return self.first_shard.get_feature_effects()

    def summary(self) -> dict[str, Any]:
        table, first_shard = self.table, self.first_shard
        ticks = np.array([self.calendar.first_tick, self.calendar.last_tick])
        first_time, last_time = self.time_axis.to_times(
            ticks, first_shard.tail[self.roles.time].dtype
        )
        return first_shard.summary() | {
            "series": table.keys.height,
            "shards": table.shard_count,
            "rows_used": table.complete_row_count,
            "rows_left_out": table.incomplete_row_count,
            "first_time": first_time,
            "last_time": last_time,
            "notes": self.notes,
        }

    def plot(self, **options: Any) -> Figure:
        self._warn_of_first_shard("plot")
        return self.first_shard.plot(**options)

    def report(self, path: str | PathLike[str], command: str | None = None, **options: Any) -> None:
        self._warn_of_first_shard("report")
        self.first_shard.report(path, command, **options)

    def __repr__(self) -> str:
        fields = self.forecaster.format_fields() | self.first_shard.format_fields()
        return format_fit(fields | {"rows": format_row_counts(self.summary())}, self.notes)

    def _iterate_forecasts(
        self, request: QuantileRequest, future: Frame, history: Frame, execution: Execution
    ) -> Iterator[Any]:
        if history is not None:
            return self.first_shard._iterate_forecasts(request, future, history, execution)
        method = partial(_forecast_rows, request, execution.can_encode)
        return self._map_fits(method, future, execution.client)

    def _map_fits(
        self, method: Callable[..., pl.DataFrame], future: Frame = None, client: Client = None
    ) -> Iterator[pl.DataFrame]:
        """Yield `method(fit, future)` for each shard's fit and its rows of `future`."""
        futures = []
        if future is not None and self.recipe.input_columns:
            source = scan_parquet_source(future)
            columns = [*self.roles.key_columns, *self.recipe.input_columns]
            size = get_chunk_row_count(None, len(columns))
            batches = read_batches(source, self.roles, columns, size, source is not future)
            futures = [self.table.split_like(batches, not isinstance(source, pl.LazyFrame))]
        function = partial(_fit_shard, self.forecaster, self.calendar, method)
        # Another model's estimator or network may not be reentrant, and has its own threads.
        count = _MAX_CONCURRENT_SHARD_COUNT if self.forecaster.model_name == "linear" else 1
        return self.table.map_shards(
            function, client or self.client, "Forecasting", *futures, max_thread_count=count
        )

    def _find_last_ticks(self) -> Floats:
        """Return each series' newest labelled tick, then -inf for any other series."""
        spec, table = self.forecaster, self.table
        last_ticks = np.full(table.keys.height + 1, -np.inf)
        for index, shard in enumerate(table.iterate_shards()):
            rows = shard.rows.filter(~np.isnan(to_float_array(shard.rows[spec.target])))
            ticks = self.time_axis.to_ticks(rows[spec.time])
            np.maximum.at(
                last_ticks[index :: table.shard_count], rows.to_series().to_numpy(), ticks
            )
        return last_ticks

    def _concat_parts(self, frames: Iterator[pl.DataFrame]) -> pl.DataFrame:
        table = pl.concat(frames)
        indices = GroupIndex.from_keys(self.table.keys).get_indices(table)
        return table[np.argsort(indices, kind="stable")]

    def _warn_of_first_shard(self, subject: str) -> None:
        warn(
            f"The {subject} shows only the first shard: {len(self.first_shard.groups):,} of "
            f"{self.table.keys.height:,} series."
        )


def _estimate_memory(spec: ForecasterSpec) -> MemoryEstimate:
    return MemoryEstimate(row_bytes=100, group_bytes=20_000 + 500 * spec.horizon)


def _fit_shard(
    spec: ForecasterSpec,
    calendar: SharedCalendar,
    method: Callable[..., pl.DataFrame],
    rows: pl.DataFrame,
    *future: pl.DataFrame,
) -> pl.DataFrame:
    return method(ForecastFit.from_frame(spec, rows, calendar=calendar), *future)


def _forecast_rows(
    request: QuantileRequest, can_encode: bool, fit: ForecastFit, future: Frame = None
) -> Frame:
    rows = fit._forecast_rows(request, future)
    return encode_part(rows) if can_encode else rows


def _predict_totals(by: tuple[str, ...], fit: ForecastFit, future: Frame = None) -> Frame:
    return fit.predict_totals(by, future=future)
