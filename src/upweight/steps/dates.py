"""Steps that read only a row's time, in its local time zone."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import product
from typing import Self

import numpy as np
import polars as pl

from upweight.base import limits
from upweight.base.errors import Call, ColumnError, format_value, validate_choice
from upweight.base.stored import stored
from upweight.data import durations
from upweight.data.durations import Duration
from upweight.data.roles import normalize_column_names
from upweight.steps.base import Step, StepContext, format_duration_label, validate_count

_TIME = pl.first().dt
_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
# Each part's categories, and the expression for a row's index among them.
_CATEGORICAL_PARTS = {
    "weekday": (["Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat"], _TIME.weekday() % 7),
    "month": (_MONTHS, _TIME.month() - 1),
    "quarter": ([f"Q{k}" for k in range(1, 5)], _TIME.quarter() - 1),
    "week": ([f"{k:02}" for k in range(1, 54)], _TIME.week() - 1),
    "day": ([f"{k:02}" for k in range(1, 32)], _TIME.day() - 1),
    "hour": ([f"{k:02}" for k in range(24)], _TIME.hour()),
    "minute": ([f"{k:02}" for k in range(60)], _TIME.minute()),
}
_NUMERIC_PARTS = {
    "year": _TIME.year(),
    "day_of_year": _TIME.ordinal_day(),
    "weekend": (_TIME.weekday() > 5).cast(pl.Int8),
    "month_end": (_TIME.day() == _TIME.days_in_month()).cast(pl.Int8),
}


def check_temporal_axis(step: Step, context: StepContext) -> None:
    """Raise ColumnError if the time column is numeric."""
    if context.time_axis.is_numeric:
        raise ColumnError(
            t"{step!r} needs dates, but {format_value(context.roles.time)} is numeric.",
            column=context.roles.time,
            hint=t"Convert it to dates, or model a cycle with {Call('uw.steps.Seasonal')}.",
        )


@stored
@dataclass(frozen=True, repr=False)
class Calendar(Step):
    """Calendar components of the time, each named like "date_weekday".

    Parameters
    ----------
    parts : str or list of str, optional
        Categorical: weekday, month, quarter, week, day (of the month), hour and minute. The first
        category (Sunday, January) is the reference. Numeric: year, day_of_year, weekend and
        month_end. The default is weekday and month, and hour for datetimes.

    Raises
    ------
    ParameterError
        If a part is unknown.

    Examples
    --------
    >>> Calendar(["weekday", "year"])
    Calendar(['weekday', 'year'])
    """

    parts: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.parts is None:
            return
        object.__setattr__(self, "parts", normalize_column_names(self.parts, "parts"))
        for part in self.parts or [""]:
            validate_choice("parts", part, [*_CATEGORICAL_PARTS, *_NUMERIC_PARTS])

    def plan(self, context: StepContext) -> Self:
        check_temporal_axis(self, context)
        has_hours = context.empty_frame[context.roles.time].dtype == pl.Datetime
        return self.changed(parts=self.parts or ("weekday", "month", "hour")[: 2 + has_hours])

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        times, parts = rows.to_series(), self.parts or ()
        if times.dtype == pl.Date and {"hour", "minute"} & {*parts}:
            times = times.cast(pl.Datetime)
        values = times.to_frame().select(
            **{
                p: _NUMERIC_PARTS[p] if p in _NUMERIC_PARTS else _CATEGORICAL_PARTS[p][1]
                for p in parts
            }
        )
        return pl.DataFrame({f"{times.name}_{part.name}": _convert_part(part) for part in values})


def _convert_part(part: pl.Series) -> pl.Series:
    """Convert category indices to an Enum column, and return numeric parts unchanged."""
    if part.name in _NUMERIC_PARTS:
        return part
    categories = _CATEGORICAL_PARTS[part.name][0]
    return pl.Series(categories, dtype=pl.Enum(categories)).gather(part)


@stored
@dataclass(frozen=True, repr=False)
class Seasonal(Step):
    """Fourier terms: sin(2 pi k t / period) and cos(2 pi k t / period) for k = 1, ..., order.

    t is local time since 1970-01-01. `Seasonal("1y", order=1)` creates "date_sin1_1y" and
    "date_cos1_1y".

    Parameters
    ----------
    period : duration
        The length of the cycle. A numeric time takes a number.
    order : int
        The number of harmonics.

    Raises
    ------
    ParameterError
        If `period` or `order` is not positive.
    """

    period: Duration
    _: KW_ONLY
    order: int = 3

    def __post_init__(self) -> None:
        durations.parse_duration(self.period, "period")
        validate_count("order", self.order, maximum=limits.MAX_HARMONICS)

    def get_durations(self) -> Iterable[tuple[str, Duration]]:
        return [("period", self.period)]

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        times, period = rows.to_series(), durations.parse_duration(self.period, "period")
        if times.dtype == pl.Datetime:
            times = times.dt.replace_time_zone(None)
        elapsed = (times.dt.epoch("us") if times.dtype.is_temporal() else times).cast(pl.Float64)
        phase = np.mod(elapsed.to_numpy(), period) / period
        label, terms = format_duration_label(self.period), {}
        for harmonic, function in product(range(1, self.order + 1), (np.sin, np.cos)):
            # Rounding makes sin(pi) exactly zero, so that a model cannot fit its rounding error.
            values = function(2 * np.pi * (harmonic * phase % 1)).round(12)
            terms[f"{times.name}_{function.__name__}{harmonic}_{label}"] = values
        return pl.DataFrame(terms)
