"""How a row's weight falls with its age.

# In a workflow

With an explicit decay, linear regression is exact weighted least squares, with no ridge or
ensemble. On a well-conditioned design, every origin of a backtest equals a refit to 1e-8.

- **Ages**: They count back from the newest known label of the whole table, also with
  `per_group=True`. A series that ended six years ago has six-year-old rows.
- **A group with no row left in the window, under `per_group=True`**: It gets the pooled fit, and
  its own coefficients are null.
- **A term that the weighted rows cannot identify, such as a category absent from the window**: Its
  estimate is null, and it adds nothing to a prediction.
- **An outlier that has left the window**: It leaves no rounding error behind, because no row is
  ever subtracted.
- **`importance=` and `frequency=`**: They multiply the decay's weights.

# Half-life and effective size

`decay.half_life` is the age at which the weight has fallen to a half. `decay.effective_size(times)`
is the equivalent number of equally weighted rows: Kish's `sum(w) ** 2 / sum(w ** 2)`. Compare
decays by their effective size, since equal half-lives retain very different amounts of data.

A linear fit warns when there are fewer than two effective rows for each term, and `fit.summary()`
has both figures. For classes, its effective size counts the weights alone only in a pooled
two-class fit with a given decay that has not been updated. Otherwise each weight is first
multiplied by the row's `p * (1 - p)`, which usually gives a smaller figure.

# Classes and counts

For classes and the other [families][upweight.families], `fit` is the exact weighted GLM. Backtests
and updated fits approximate it. Under an exponential decay they take [online
steps][upweight.experts.linear.irls]. Under a window, linear or power decay they use the latest
scheduled refit: one after a group's first rows in each tenth of a half-life (or of `scale`, if that
is shorter), and one whenever its rows have grown by a tenth.

Under a power decay these refits sample the long tail. Beyond the latest 512 timestamps, one with
weight `w < 0.02` is kept with probability `w / 0.02`, and then has weight 0.02. The sample is
deterministic.

# Cost

Time grows in proportion to the rows, however long the decay is.

With an explicit decay, a pooled linear `fit` of a number or of two classes solves once. Its
walk-forward residuals cost far more, and are computed when intervals, online standard errors or
`save` first need them. The first `update` also computes them, except in a regression with a
half-life or no decay, which defers them for up to 256 updates.

Until then the fit references its rows, without copying them. Editing the frame afterwards is safe.
Editing a NumPy array that the frame shares memory with is not: the fit rechecks 32 rows before it
uses them again, and refuses if any has changed.

| Decay | Method for regression | Rows in memory |
| --- | --- | --- |
| Exponential | One set of [decayed moments][upweight.numerics] | None |
| Window, linear | Two stacks of moments, merged at each origin | Those in the window |
| Power | A mixture of exponential decays, to a relative error of 2e-10 per weight | None |

A fresh fit with any explicit decay also keeps its rows for [exact standard
errors][upweight.inference], until it is updated. A window's rows are saved in the [rows
file][upweight.storage.file_pair].

# Limits of a power decay

For linear regression, the time span and the size of the moments have
[limits][upweight.base.limits]. A weight under 1e-200 may count as zero.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from datetime import timedelta
from numbers import Real
from typing import Any, Literal

import numpy as np

from upweight.base.arrays import Floats
from upweight.base.errors import (
    Arg,
    Call,
    ParameterError,
)
from upweight.base.stored import stored
from upweight.data import durations
from upweight.data.durations import Duration
from upweight.data.frames import to_series
from upweight.data.time_axis import TimeAxis
from upweight.data.time_validation import check_minutes_unit, warn_of_stray_times


class Decay(ABC):
    """A rule that gives weight 1 to a row of age zero, and less to older rows."""

    @property
    @abstractmethod
    def half_life(self) -> timedelta | float:
        """The age at which a row's weight has fallen to a half."""

    @abstractmethod
    def _get_duration(self) -> tuple[Duration, str]:
        """The duration that sets the time scale, and the name of its parameter."""

    @abstractmethod
    def _compute_scaled_log_weights(self, ages: Floats) -> Floats:
        """Natural logs of the weights at `ages`, in units of that duration."""

    def get_duration_ticks(self, time_axis: TimeAxis) -> float:
        """The duration that sets the time scale, in ticks."""
        return time_axis.parse_duration(*self._get_duration())

    def get_half_life_ticks(self, time_axis: TimeAxis) -> float:
        self.get_duration_ticks(time_axis)
        half_life = self.half_life
        return (
            half_life / timedelta(microseconds=1) if isinstance(half_life, timedelta) else half_life
        )

    def compute_log_weights(self, ages: Floats, time_axis: TimeAxis) -> Floats:
        """Natural logs of the weights at ages in ticks. Logs stay exact where weights underflow."""
        return self._compute_scaled_log_weights(
            np.maximum(ages, 0) / self.get_duration_ticks(time_axis)
        )

    def effective_size(self, times: Any, now: Any = None) -> float:
        """Return Kish's effective sample size of rows at `times`: sum(w)^2 / sum(w^2).

        Parameters
        ----------
        times : array-like
            Each row's time.
        now : time, optional
            The time of age zero. By default, the latest of `times`.

        Returns
        -------
        float

        Raises
        ------
        ParameterError
            If this decay's duration does not match the type of `times`.

        Examples
        --------
        >>> round(Exponential(half_life=1).effective_size([1, 2, 3]), 4)
        2.3333
        """
        log_weights = _compute_log_weights(times, self, now)
        max_log_weight = log_weights.max(initial=-np.inf)
        return (
            compute_effective_size(np.exp(log_weights - max_log_weight))
            if np.isfinite(max_log_weight)
            else 0.0
        )

    def validate_time_axis(self, time_axis: TimeAxis, ticks: Floats) -> None:
        """Reject a duration of the wrong type, or one in minutes on rows that are days apart."""
        self.get_duration_ticks(time_axis)
        check_minutes_unit(*self._get_duration(), time_axis, ticks)

    def _scale_duration(self, factor: float) -> timedelta | float:
        duration, parameter = self._get_duration()
        scaled_duration = factor * durations.parse_duration(duration, parameter)
        if durations.is_number(duration):
            return scaled_duration
        return timedelta(microseconds=scaled_duration) if scaled_duration < 8e19 else timedelta.max

    def __repr__(self) -> str:
        arguments = ((field.name, getattr(self, field.name)) for field in fields(self))  # type: ignore[arg-type]
        return (
            f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in arguments)})"
        )


@stored
@dataclass(frozen=True, init=False, repr=False)
class Exponential(Decay):
    """Weight halves every `half_life`, or is multiplied by `base` every `per`.

    Parameters
    ----------
    half_life : duration, optional
    base : float in (0, 1], optional
    per : duration, optional
        Give either `half_life`, or both `base` and `per`.

    Raises
    ------
    ParameterError
        If the arguments conflict, or one is out of range.

    Examples
    --------
    >>> Exponential(base=0.5, per="2d").half_life
    datetime.timedelta(days=2)
    """

    base: float
    per: Duration

    def __init__(
        self,
        half_life: Duration | None = None,
        *,
        base: float | None = None,
        per: Duration | None = None,
    ) -> None:
        if half_life is not None and base is None and per is None:
            base, per = 0.5, half_life
        elif half_life is not None or base is None or per is None:
            raise ParameterError(
                "Exponential takes either half_life, or both base and per.",
                hint='Write Exponential(half_life="90d") or Exponential(base=0.999, per="1d").',
            )
        if not (isinstance(base, Real) and 0 < base <= 1):
            raise ParameterError(
                parameter="base",
                value=base,
                expected="a number in (0, 1]",
                hint="It is the weight multiplier per interval, for example 0.99.",
            )
        object.__setattr__(self, "base", float(base))
        object.__setattr__(self, "per", per)
        durations.parse_duration(*self._get_duration())

    @property
    def half_life(self) -> timedelta | float:
        return self._scale_duration(-1 / math.log2(self.base)) if self.base < 1 else math.inf

    def get_half_life_ticks(self, time_axis: TimeAxis) -> float:
        duration_ticks = self.get_duration_ticks(time_axis)
        return -duration_ticks / math.log2(self.base) if self.base < 1 else math.inf

    def _get_duration(self) -> tuple[Duration, str]:
        return self.per, "half_life" if self.base == 0.5 else "per"

    def _compute_scaled_log_weights(self, ages: Floats) -> Floats:
        return ages * math.log(self.base)

    def __repr__(self) -> str:
        return f"Exponential(half_life={self.per!r})" if self.base == 0.5 else super().__repr__()


@stored
@dataclass(frozen=True, repr=False)
class PowerDecay(Decay):
    """Weight is `(1 + age / scale) ** -power`: it falls fast at first, and has a long tail.

    Parameters
    ----------
    power : float
    scale : duration

    Raises
    ------
    ParameterError
        If an argument is not positive.
    """

    power: float = 1
    scale: Duration = "30d"

    def __post_init__(self) -> None:
        if not (isinstance(self.power, Real) and 0 < self.power < math.inf):
            raise ParameterError(
                parameter="power",
                value=self.power,
                expected="a positive number",
                hint="For example 1.",
            )
        durations.parse_duration(*self._get_duration())

    @property
    def half_life(self) -> timedelta | float:
        return self._scale_duration(2 ** min(1 / self.power, 1000) - 1)

    def _get_duration(self) -> tuple[Duration, str]:
        return self.scale, "scale"

    def _compute_scaled_log_weights(self, ages: Floats) -> Floats:
        return -self.power * np.log1p(ages)


@stored
@dataclass(frozen=True, repr=False)
class LinearDecay(Decay):
    """Weight is `max(1 - age / zero_at, 0)`.

    Parameters
    ----------
    zero_at : duration

    Raises
    ------
    ParameterError
        If an argument is not positive.
    """

    zero_at: Duration

    def __post_init__(self) -> None:
        durations.parse_duration(*self._get_duration())

    @property
    def half_life(self) -> timedelta | float:
        return self._scale_duration(0.5)

    def _get_duration(self) -> tuple[Duration, str]:
        return self.zero_at, "zero_at"

    def _compute_scaled_log_weights(self, ages: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log1p(-np.minimum(ages, 1))


@stored
@dataclass(frozen=True, repr=False)
class Window(Decay):
    """Rows younger than `length` have weight 1, and the rest have weight 0.

    Parameters
    ----------
    length : duration

    Raises
    ------
    ParameterError
        If an argument is not positive.
    """

    length: Duration

    def __post_init__(self) -> None:
        durations.parse_duration(*self._get_duration())

    @property
    def half_life(self) -> timedelta | float:
        return self._scale_duration(1)

    def _get_duration(self) -> tuple[Duration, str]:
        return self.length, "length"

    def _compute_scaled_log_weights(self, ages: Floats) -> Floats:
        return np.where(ages < 1, 0.0, -np.inf)


type DecayLike = Decay | Duration | None


def parse_decay(decay: DecayLike) -> Decay | Literal["auto"] | None:
    """Normalise a `decay=` argument. A bare duration is a half-life."""
    if isinstance(decay, str) and (keyword := decay.strip().lower()) in ("auto", "none"):
        return "auto" if keyword == "auto" else None
    return decay if decay is None or isinstance(decay, Decay) else Exponential(decay)


def weights(times: Any, decay: DecayLike, now: Any = None) -> Floats:
    """Weigh each row by its age: 1 at `now` and after it, and less before.

    Age is elapsed time, so gaps count and row order does not.

    Parameters
    ----------
    times : array-like
        Each row's date, datetime or number.
    decay : Decay, duration or None
        A duration is a half-life. None gives every row weight 1.
    now : time, optional
        The time of age zero. By default, the latest of `times`.

    Returns
    -------
    ndarray of shape (row_count,)

    Raises
    ------
    ParameterError
        If `decay` is "auto", or its duration does not match the type of `times`.

    Examples
    --------
    >>> weights([0, 10, 20], 10)
    array([0.25, 0.5 , 1.  ])
    """
    parsed_decay = parse_decay(decay)
    if isinstance(parsed_decay, str):
        raise ParameterError(
            t"{Arg('decay', 'auto')} is learned from a target, and weights depend on times alone.",
            hint=t"Pass a half-life, such as {Arg('decay', '90d')}, or find one with "
            t"{Call('uw.backtest')}.",
        )
    return np.exp(_compute_log_weights(times, parsed_decay, now))


def _compute_log_weights(times: Any, decay: Decay | None, now: Any) -> Floats:
    column = to_series(times, str(getattr(times, "name", None) or "times"))
    if column.is_empty():
        return np.empty(0)
    time_axis = TimeAxis.from_times(column)
    ticks = time_axis.to_ticks(column)
    if decay is None:
        return np.zeros(len(ticks))
    decay.validate_time_axis(time_axis, ticks)
    if now is None:
        warn_of_stray_times(time_axis, np.sort(ticks))
    return decay.compute_log_weights(
        (ticks.max() if now is None else time_axis.parse_tick(now, "now")) - ticks, time_axis
    )


def compute_effective_size(row_weights: Floats) -> float:
    """Kish's effective sample size: (sum of weights)^2 / sum of squared weights."""
    squared_sum = float(row_weights @ row_weights)
    return float(row_weights.sum()) ** 2 / squared_sum if squared_sum else 0.0
