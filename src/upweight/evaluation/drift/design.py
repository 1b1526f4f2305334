"""A workflow's rows as a regression: terms to test, and effects to control for."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.data.time_axis import TimeAxis

INTERCEPT = "(Intercept)"
_MAX_TESTED_LEVELS = 50
_MAX_TESTED_TERMS = 100
_HINGE_QUANTILES = (0.25, 0.5, 0.75)
_ROWS_PER_HINGE = 30
_MAX_HINGE_COUNT = 60
_DAY = 86_400e6
_YEAR = 365.25 * _DAY
_ANNUAL_HARMONIC_COUNT = 6


@dataclass(frozen=True)
class DriftDesign:
    """The rows in time order. Column j of `x` is (feature - centers[j]) / scales[j]."""

    names: list[str]
    x: Floats  # (row, term), with the intercept first; then the annual harmonics
    centers: Floats
    scales: Floats
    controls: Floats  # (row, column): regressors whose coefficients are not tested
    factors: list[Ints]  # the level indices of each fixed effect that is not tested
    group: Ints | None
    time_offsets: Ints  # each timestamp's first row, then the row count
    untested_names: list[str]
    interpolated_counts: dict[str, int]  # the missing values of each numeric feature that has any

    @classmethod
    def from_frame(
        cls,
        frame: pl.DataFrame,
        features: list[str],
        time: str,
        group: list[str],
        time_axis: TimeAxis,
        ticks: Floats,
    ) -> Self:
        """Encode `features`. Missing numbers are interpolated, so that they look like no change."""
        columns: dict[str, tuple[Floats, float, float]] = {INTERCEPT: (np.ones(len(ticks)), 0, 1)}
        group_indices = (
            _encode_levels(frame.select(pl.struct(group)).to_series()) if group else None
        )
        factors, untested_names = [] if group_indices is None else [group_indices], []
        interpolated_counts = {}
        for column in (frame.get_column(name) for name in features if name not in group):
            if column.dtype.is_numeric() or column.dtype == pl.Boolean:
                if np.isnan(array := column.cast(pl.Float64).to_numpy()).any():
                    interpolated_counts[column.name] = int(np.isnan(array).sum())
                    values = pl.Series(array, nan_to_null=True).interpolate()
                    array = values.forward_fill().backward_fill().fill_null(0).to_numpy()
                if (scale := float(array.std())) > 0 and np.ptp(array):
                    center = 0.0 if np.mean(array == 0) > 0.5 else float(array.mean())
                    scale = float(np.abs(array[array != 0]).mean()) if center == 0 else scale
                    columns[column.name] = (array - center) / scale, center, scale
            elif column.n_unique() > _MAX_TESTED_LEVELS:
                factors.append(_encode_levels(column))
                untested_names.append(column.name)
            else:
                labels = column.cast(pl.String).fill_null("(missing)")
                for level in labels.unique().sort()[1:]:
                    columns[f"{column.name}_{level}"] = (labels == level).to_numpy() * 1.0, 0, 1
        arrays, centers, scales = zip(*columns.values(), strict=True)
        harmonics, calendar_factors = _build_calendar(frame[time], time_axis, ticks)
        # A fixed effect would absorb any term that it determines, such as the user's own weekday.
        calendar_factors = [
            levels
            for levels in calendar_factors
            if not any(_is_determined_by(levels, x) for x in arrays[1:])
        ][:1]
        count = _MAX_TESTED_TERMS
        return cls(
            list(columns)[:count],
            np.vstack([*arrays[:count], harmonics.T]).T,
            np.array(centers[:count], dtype=np.float64),
            np.array(scales[:count], dtype=np.float64),
            np.vstack([np.empty((0, len(ticks))), *_build_hinges(arrays[1:]), *arrays[count:]]).T,
            factors + calendar_factors,
            group_indices,
            find_run_offsets(ticks),
            untested_names + list(columns)[count:],
            interpolated_counts,
        )

    def select_intercept(self) -> Self:
        """Return the design for a test of a mean."""
        first = slice(1)
        return replace(
            self,
            names=self.names[first],
            x=np.delete(self.x, np.s_[1 : len(self.names)], axis=1),
            controls=self.controls[:, :0],
            centers=self.centers[first],
            scales=self.scales[first],
        )


def _encode_levels(column: pl.Series) -> Ints:
    return column.rank("dense").fill_null(0).to_numpy().astype(np.int64)


def _is_determined_by(levels: Ints, values: Floats) -> bool:
    by_level = np.zeros(levels.max() + 1)
    by_level[levels] = values
    return bool((by_level[levels] == values).all())


def _build_hinges(columns: tuple[Floats, ...]) -> list[Floats]:
    """Return piecewise-linear terms, orthogonal to each continuous column and the intercept.

    Without them, a curved relationship would look like a change whenever its feature shifts.
    """
    if not columns:
        return []
    sample = np.array([column[:: 1 + len(column) // 10_000] for column in columns])
    all_knots = np.quantile(sample, [0, *_HINGE_QUANTILES, 1], axis=1).T
    curved = np.flatnonzero((np.diff(all_knots) > 0).all(axis=1))
    max_count = min(len(columns[0]) / _ROWS_PER_HINGE, _MAX_HINGE_COUNT)
    blocks = []
    for index in curved if len(curved) * len(_HINGE_QUANTILES) <= max_count else ():
        centered = columns[index] - columns[index].mean()
        hinges = np.maximum(columns[index] - all_knots[index, 1:-1, None], 0)
        slopes = hinges @ centered / (centered @ centered)
        blocks.append(hinges - hinges.mean(axis=1, keepdims=True) - np.outer(slopes, centered))
    return blocks


def _build_calendar(
    times: pl.Series, time_axis: TimeAxis, ticks: Floats
) -> tuple[Floats, list[Ints]]:
    """Return annual harmonics and the hours of the week and day, if the table repeats them."""
    controls, factors = np.empty((len(ticks), 0)), list[Ints]()
    if time_axis.is_numeric:
        return controls, factors
    span, interval = ticks[-1] - ticks[0], float(np.median(np.diff(np.unique(ticks))))
    local = (
        time_axis.to_local_zone(times).cast(pl.Datetime)
        if times.dtype == pl.Date
        else time_axis.to_local_zone(times)
    )
    hours, weekdays = (
        part.to_numpy().astype(np.int64) for part in (local.dt.hour(), local.dt.weekday())
    )
    if interval < 4 * _DAY and span >= 4 * _DAY:
        factors = [24 * weekdays + hours, hours] if span >= 28 * _DAY else [hours]
    if span >= 1.9 * _YEAR and interval < _YEAR / 2:
        count = min(_ANNUAL_HARMONIC_COUNT, round(_YEAR / interval / 2))
        angles = np.outer(2 * np.pi * ticks / _YEAR, np.arange(1, count + 1))
        controls = np.hstack([np.sin(angles), np.cos(angles)])
    return controls, factors
