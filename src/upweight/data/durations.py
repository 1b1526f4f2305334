"""Durations: polars duration strings, timedeltas, and numbers on a numeric time axis."""

import math
import re
from datetime import timedelta
from numbers import Real

import numpy as np

from upweight.base.errors import Arg, ParameterError, PerInterface

type Duration = str | timedelta | float

DAY = 86_400e6
MICROSECONDS = {
    "y": 365.25 * DAY,
    "q": 91.3125 * DAY,
    "mo": 30.4375 * DAY,
    "w": 7 * DAY,
    "d": DAY,
    "h": 3_600e6,
    "m": 60e6,
    "s": 1e6,
    "ms": 1e3,
    "us": 1.0,
    "ns": 1e-3,
}
_PART_PATTERN = re.compile(r"(\d+(?:\.\d+)?)\s*(mo|ms|us|ns|[yqwdhms])\s*")
_UNIT_NAMES = {
    "y": "year",
    "d": "day",
    "h": "hour",
    "m": "minute",
    "s": "second",
    "ms": "millisecond",
}
_MIN_DISPLAY_AMOUNTS = {"y": 2, "d": 2, "h": 2, "m": 2, "s": 1}


def split_duration(text: str) -> list[tuple[float, str]]:
    """Return the (amount, unit) pairs of a duration string, or [] if it is not one."""
    text = text.strip()
    # "6M" means months in pandas and would mean minutes here, so it is rejected.
    text = text if text.endswith("M") else text.lower()
    if _PART_PATTERN.sub("", text):
        return []
    return [(float(amount), unit) for amount, unit in _PART_PATTERN.findall(text)]


def parse_duration(duration: Duration, parameter: str, *, allow_zero: bool = False) -> float:
    """Convert a duration to elapsed microseconds. A number is returned as it is.

    Parameters
    ----------
    duration : a string such as "90d", a timedelta or a number.
    parameter : the name to report in errors.
    allow_zero : whether a zero duration is valid.

    Returns
    -------
    The length of the duration.

    Raises
    ------
    ParameterError
        If `duration` is not a positive, finite duration.
    """
    if isinstance(duration, np.timedelta64):
        length = float(duration / np.timedelta64(1, "us"))
    elif isinstance(duration, timedelta):
        length = duration / timedelta(microseconds=1)
    elif isinstance(duration, Real) and not isinstance(duration, bool):
        length = float(duration)
    elif isinstance(duration, str) and (parts := split_duration(duration)):
        length = sum(amount * MICROSECONDS[unit] for amount, unit in parts)
    else:
        raise ParameterError(
            t"{Arg(parameter, duration)} is not a duration.",
            t'Write it like "90d", "12h", "6mo" or "2y" ("m" is minutes)'
            t"{PerInterface(python=', or pass a timedelta')}.",
            hint="On a numeric time, pass a number.",
        )
    if not math.isfinite(length) or length < 0 or (length == 0 and not allow_zero):
        no_decay = t" To keep every row at full weight, pass {Arg('decay', None)}."
        is_decay = parameter in ("decay", "half_life", "length", "zero_at")
        raise ParameterError(
            t"{Arg(parameter, duration)} is not a positive, finite length of time.",
            hint=t"Pass a duration above zero.{no_decay if is_decay else ''}",
        )
    return length


def is_number(duration: Duration) -> bool:
    """Return whether a duration is a plain number, as a numeric time axis requires."""
    return not isinstance(duration, str | timedelta | np.timedelta64)


def format_duration(microseconds: float) -> str:
    """Format a duration in the largest suitable unit.

    >>> format_duration(parse_duration("36h", "age")), format_duration(1024 * DAY)
    ('36 hours', '2.8 years')
    """
    units = (
        unit
        for unit, amount in _MIN_DISPLAY_AMOUNTS.items()
        if microseconds >= amount * MICROSECONDS[unit] or microseconds == MICROSECONDS[unit]
    )
    unit = next(units, "ms")
    amount = float(f"{microseconds / MICROSECONDS[unit]:.3g}")
    return f"{amount:,g} {_UNIT_NAMES[unit]}{'' if amount == 1 else 's'}"
