"""`detect_drift` and its result."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from upweight.base.errors import DataError, ParameterError, format_count, format_list, format_value
from upweight.data.formatting import format_quantity, format_time
from upweight.data.frames import Frame, FrameFormat
from upweight.data.parquet_reader import scan_parquet_source
from upweight.data.target import Target
from upweight.data.time_validation import warn_of_stray_times
from upweight.evaluation.drift.change_points import ChangePoint, find_change_points
from upweight.evaluation.drift.design import INTERCEPT, DriftDesign
from upweight.evaluation.drift.feature_shifts import find_feature_shifts
from upweight.families.binomial import Binomial
from upweight.pipeline.dataset import SortedTable, TrainingChunk, TrainingRows
from upweight.steps.recipe import Recipe
from upweight.tracking.summaries import format_summary
from upweight.workflow.workflow import Workflow
lazy from upweight.evaluation.drift.staleness import MAX_RMSE_INCREASE, Staleness, measure_staleness
lazy from upweight.plots import plot_drift
lazy from upweight.report import write_report

SIGNIFICANCE = 0.015  # the nominal rate of false alarms, which keeps the measured one under 5%
_TIME_COLUMNS = "time", "time_lower", "time_upper"
_MIN_TIME_COUNT = 12
_MAX_DESCRIBED_CHANGES = 3


def detect_drift(flow: Workflow, data: Frame) -> Drift:
    """Find when the relationship between the features and the target changed, and how.

    Parameters
    ----------
    flow : Workflow
        Gives the time, target, features, steps, family and groups.
    data : polars or pandas frame, or a Parquet path

    Returns
    -------
    Drift
        Print it for the findings.

    Raises
    ------
    ParameterError
        If `flow` is not a `Workflow`.
    DataError
        If fewer than 12 timestamps have labelled rows.

    Examples
    --------
    >>> import upweight as uw
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 400))
    >>> y = np.where(np.arange(400) < 250, 1, 3) * x + 0.1 * noise
    >>> rows = pl.DataFrame({"day": range(400), "x": x, "y": y})
    >>> uw.detect_drift(uw.Workflow("day", "y"), rows).change_points["time", "term"].rows()
    [(250, 'x')]
    """
    if not isinstance(flow, Workflow):
        raise ParameterError(parameter="flow", value=flow, expected="a Workflow")
    table = SortedTable.from_frame(flow, scan_parquet_source(data))
    warn_of_stray_times(table.time_axis, table.ticks)
    labels = table.frame[flow.target]
    target = flow.create_target(labels, table.task).add_classes(labels, table.ticks)
    recipe = Recipe.plan(flow.steps, flow.roles, flow.features, table.frame, table.time_axis)
    if recipe.requires_learning or recipe.affine_steps:
        recipe = recipe.learn_all(table.frame)
    rows = TrainingChunk.from_table(recipe, target, table).rows
    if (time_count := len(np.unique(rows.ticks))) < _MIN_TIME_COUNT:
        raise DataError(
            f"{format_value(flow.target)} has labels at {format_count(time_count, 'timestamp')}.",
            hint=f"Detecting drift needs at least {_MIN_TIME_COUNT}. Pass a longer history.",
        )
    target.check_multiple_classes(rows.y)
    design = DriftDesign.from_frame(
        rows.frame,
        list(recipe.features),
        flow.time,
        list(flow.roles.group),
        table.time_axis,
        rows.ticks,
    )
    return Drift(flow, table, target, rows, design, FrameFormat.from_frame(data))


@dataclass(frozen=True, repr=False, eq=False)
class Drift:
    """The result of `uw.detect_drift`. Each diagnostic is computed on first use."""

    workflow: Workflow
    table: SortedTable
    target: Target
    rows: TrainingRows
    design: DriftDesign
    frame_format: FrameFormat

    @property
    def change_points(self) -> Frame:
        """Each term that moved: its coefficient before and after, and 95% bounds on the time.

        "kind" is "break", "gradual", or "shock" for a change that a later "recovery" reverses.
        A gradual change runs from "time_lower" to "time_upper". "(Intercept)" is the level at
        the means of the features.
        """
        return self.frame_format.convert_table(self._build_frame(self._change_points))

    @property
    def feature_shifts(self) -> Frame:
        """Each shift in a feature's mean. It does not imply that the relationship changed."""
        frame = self._build_frame(self._feature_shifts).rename({"term": "feature"})
        return self.frame_format.convert_table(frame.select("feature", pl.exclude("feature")))

    @property
    def staleness(self) -> Frame:
        """The relative increase in RMSE at each age of a fit that is not updated."""
        ages, row_counts, increases, *_ = self._staleness
        columns = {"rows": row_counts.astype(np.int64), "rmse_increase": increases}
        ages = np.round(ages / self._sampling_interval) * self._sampling_interval
        age_column = self.table.time_axis.to_durations(ages, "age")
        return self.frame_format.convert_table(age_column.to_frame().with_columns(**columns))

    @property
    def refit_interval(self) -> timedelta | float | None:
        """The age at which a fit's RMSE is 2% above a fresh fit's, or None if no tested age is."""
        ticks = np.array([self._refit_ticks])
        interval: timedelta | float | None = self.table.time_axis.to_durations(ticks, "age").item()
        return interval

    @property
    def verdict(self) -> str:
        return " ".join(self.verdict_sentences)

    @property
    def verdict_sentences(self) -> list[str]:
        """The headline, the strongest changes, the feature shifts and the advice on refitting."""
        points, name = self._change_points, format_value(self.workflow.target)
        count = len({point.time for point in points if point.kind != "recovery"})
        strongest = sorted((p for p in points if p.kind != "recovery"), key=lambda p: p.p_value)
        sentences = [
            f"How {name} behaves has changed {'once' if count == 1 else f'{count} times'}."
            if points
            else f"No change was found in how {name} behaves.",
            *map(self._describe_change, sorted(strongest[:_MAX_DESCRIBED_CHANGES])),
        ]
        if features := list(dict.fromkeys(point.term for point in self._feature_shifts)):
            sentences.append(f"The mean of {format_list(features, max_count=4)} shifted.")
        return [*sentences, self._describe_refit_interval()]

    @property
    def notes(self) -> list[str]:
        notes = []
        if names := self.design.untested_names:
            notes.append(f"Controlled for, but too many to test: {format_list(names)}.")
        if counts := self.design.interpolated_counts:
            values = format_count(sum(counts.values()), "missing value")
            notes.append(f"The search interpolated {values} of {format_list(list(counts))}.")
        if self.workflow.model != "linear":
            notes.append("Changes and staleness are measured with the linear model.")
        if self._change_points and (self.target.is_log or not self.target.family.is_quadratic):
            scale = "log-odds" if self.target.classes is not None else "log"
            notes.append(f"Coefficients are on the {scale} scale.")
        return notes

    def plot(self) -> Any:
        """Return a matplotlib figure of the changes and the cost of staleness."""
        return plot_drift(self)

    def report(self, path: str | PathLike[str], command: str | None = None) -> None:
        """Write an HTML report to `path`, showing `command` as the way to repeat it."""
        write_report(self, path, command)

    def __repr__(self) -> str:
        return format_summary(self.verdict_sentences, self.format_changes(), self.notes)

    def format_changes(self) -> pl.DataFrame:
        """Return the change points for display, with times as text."""
        frame = self._build_frame(self._change_points).drop("p_value")
        return frame.with_columns(
            pl.Series(name, list(map(format_time, frame[name])), pl.String)
            for name in _TIME_COLUMNS
        )

    @cached_property
    def times(self) -> pl.Series:
        """The distinct timestamps of the labelled rows."""
        return self.rows.frame[self.workflow.time][self.design.time_offsets[:-1]]

    @cached_property
    def _change_points(self) -> list[ChangePoint]:
        y, weights, classes = self.rows.y, self.rows.get_weights()[0], self.target.classes
        weights = weights / weights.mean()
        if classes is None:
            return find_change_points(self.design, y, weights, self.target.family, SIGNIFICANCE)
        if len(classes) == 2:
            is_last = y == self.target.get_display_order()[-1]
            return find_change_points(self.design, is_last * 1.0, weights, Binomial(), SIGNIFICANCE)
        return sorted(
            point._replace(term=f"{point.term} [{label}]")
            for index, label in enumerate(classes)
            for point in find_change_points(
                self.design, (y == index) * 1.0, weights, Binomial(), SIGNIFICANCE / len(classes)
            )
        )

    @cached_property
    def _feature_shifts(self) -> list[ChangePoint]:
        return find_feature_shifts(self.design, SIGNIFICANCE)

    @cached_property
    def _sampling_interval(self) -> float:
        gaps = np.diff(self.rows.ticks[self.design.time_offsets[:-1]])
        return float(np.quantile(gaps, 0.5, method="lower"))

    @cached_property
    def _staleness(self) -> Staleness:
        return measure_staleness(self.workflow, self.table, self._sampling_interval)

    @cached_property
    def _refit_ticks(self) -> float:
        count = np.ceil(self._staleness.find_refit_interval() / self._sampling_interval)
        return float(max(count, 1) * self._sampling_interval)

    def _build_frame(self, points: list[ChangePoint]) -> pl.DataFrame:
        types = [pl.Int64, pl.String, pl.String, *[pl.Float64] * 3, pl.Int64, pl.Int64]
        frame = pl.DataFrame(
            points, dict(zip(ChangePoint._fields, types, strict=True)), orient="row"
        )
        return pl.DataFrame(
            self.times[column].alias(column.name) if column.name in _TIME_COLUMNS else column
            for column in frame
        )

    def _describe_change(self, point: ChangePoint) -> str:
        lower, time, upper = (
            format_time(self.times[index])
            for index in (point.time_lower, point.time, point.time_upper)
        )
        direction, size = (
            "rose" if point.after > point.before else "fell",
            abs(point.after - point.before),
        )
        change = (
            f"its level {direction} by {format_quantity(size)}"
            if point.term == INTERCEPT
            else f"the effect of {format_value(point.term)} {direction} from "
            f"{format_quantity(point.before)} to {format_quantity(point.after)}"
        )
        if point.kind == "gradual":
            return f"Gradually, from {lower} to {upper}, {change}."
        if point.kind == "break":
            return f"At {time}, {change}."
        end = next(p for p in self._change_points if p.term == point.term and p.time > point.time)
        return f"From {time} until {format_time(self.times[end.time])}, {change}."

    def _describe_refit_interval(self) -> str:
        ages, cost = self._staleness.ages, f"{MAX_RMSE_INCREASE:.0%}"
        if self._staleness.is_limited_by_lag and np.isinf(self._refit_ticks):
            name = format_value(self.workflow.target)
            return f"A step reads past values of {name}, so update the fit within that step's lag."
        if not len(ages):
            return "The history is too short to measure how quickly a fit goes stale."
        if np.isinf(self._refit_ticks):
            age = self.table.time_axis.format_duration(ages[-1])
            return f"Up to an age of {age}, the longest tested, a fit shows no clear {cost} loss."
        interval = self.table.time_axis.format_duration(self._refit_ticks)
        return f"Refit before a fit is {interval} old: by then its RMSE is at least {cost} higher."
