"""What every shard of a large table has in common, so that all forecast the same steps."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from upweight.base.parallel import map_parallel
from upweight.base.stored import stored
from upweight.data.frames import to_float_array
from upweight.data.shards import ShardedTable, annotate_shard_errors
from upweight.forecast.aggregation import aggregate_table, fill_empty_steps
from upweight.forecast.features import plan_recipe
from upweight.forecast.frequency import Frequency
from upweight.forecast.frequency_inference import assign_phases
from upweight.forecast.panel import Panel, load_table
from upweight.forecast.preparation import prepare_panel
from upweight.forecast.seasonality import select_seasons
from upweight.forecast.spec import ForecasterSpec
from upweight.pipeline.dataset import SortedTable
from upweight.steps.recipe import Recipe

_MAX_EXTRA_TIME_COUNT = 10_000  # at each end of the table


@stored
@dataclass(frozen=True)
class SharedCalendar:
    """The steps and seasons of a table, from its first shard and one row at each other time."""

    frequency: Frequency  # with no phases
    has_phases: bool
    seasons: tuple[int, ...]
    end_step: int  # the step after the newest label
    first_tick: float  # of the labelled rows, after any aggregation, as is `last_tick`
    last_tick: float
    recipe: Recipe  # planned, to name the input columns; each shard plans its own
    notes: tuple[str, ...]

    @classmethod
    def from_table(cls, spec: ForecasterSpec, table: ShardedTable, allow_gap: bool) -> Self:
        """Read the calendar. It raises the errors of `Forecaster.fit`, for the rows it reads."""
        with annotate_shard_errors(0, table.shard_count):
            sample = load_table(spec, _read_calendar_rows(spec, table))
            panel, frequency, aggregation = prepare_panel(sample, spec, allow_gap)
            steps = panel.to_steps(frequency, panel.labelled)
            rows = panel.build_rows(steps, np.empty((len(steps), 0)))
        end_step, ticks = int(rows.steps[-1]) + 1, panel.table.ticks[panel.labelled]
        return cls(
            replace(frequency, phases=np.zeros(0)),
            bool(len(frequency.phases)),
            select_seasons(spec.season, frequency, rows, end_step),
            end_step,
            float(ticks[0]),
            float(ticks[-1]),
            plan_recipe(panel),
            tuple(aggregation.notes if aggregation else ()),
        )

    def index_rows(self, table: SortedTable, spec: ForecasterSpec) -> tuple[Panel, Frequency]:
        """Return a table's series, and the frequency with their phases."""
        panel, frequency = Panel.from_table(table, spec), self.frequency
        if self.has_phases:
            ticks, series = table.ticks[panel.labelled], panel.series[panel.labelled]
            frequency = assign_phases(frequency, ticks, series, np.ones(len(panel.groups), bool))
        return panel.snap_times(frequency), frequency

    def prepare_panel(self, table: SortedTable, spec: ForecasterSpec) -> tuple[Panel, Frequency]:
        """Return a shard as a regular panel, without the steps that the table has incomplete."""
        if not spec.aggregate:
            return self.index_rows(table, spec)
        aggregated, state = aggregate_table(table, spec, keeps_incomplete_steps=True)
        assert aggregated
        ticks, tolerance = aggregated.ticks, self.frequency.jitter_tolerance
        is_kept = (ticks >= self.first_tick - tolerance) & (ticks <= self.last_tick + tolerance)
        table = load_table(spec, aggregated.frame.filter(is_kept), table.time_axis)
        panel, frequency = self.index_rows(table, spec)
        if spec.aggregate == "sum":
            panel, _ = fill_empty_steps(panel, frequency, state, (self.last_tick, self.end_step))
        return panel, frequency


def _read_calendar_rows(spec: ForecasterSpec, table: ShardedTable) -> pl.DataFrame:
    """Return the first shard, and a labelled row at each time at which it has none."""
    time, first = spec.time, table.get_shard(0).to_frame()
    # An aggregation's step is given, so it needs only the first and last times.
    count = 1 if spec.aggregate and spec.step is not None else _MAX_EXTRA_TIME_COUNT
    times = first[time].filter(~np.isnan(to_float_array(first[spec.target]))).unique()

    def read_other_times(index: int) -> pl.DataFrame:
        shard = table.get_shard(index)
        rows = shard.rows.filter(~shard.rows[time].is_in(times.implode()))
        rows = rows.filter(~np.isnan(to_float_array(rows[spec.target])))
        rows = rows.sort(time, rows.columns[0]).unique(time, keep="first", maintain_order=True)
        return shard._replace(rows=keep_ends(rows)).to_frame()

    def keep_ends(rows: pl.DataFrame) -> pl.DataFrame:
        return pl.concat([rows.head(count), rows.tail(count)]) if rows.height > 2 * count else rows

    extra = first.clear()
    for rows in map_parallel(read_other_times, range(1, table.shard_count)):
        extra = pl.concat([extra, rows], how="vertical_relaxed").unique(time, keep="first")
        extra = keep_ends(extra.sort(time))
    return pl.concat([first, extra], how="vertical_relaxed")
