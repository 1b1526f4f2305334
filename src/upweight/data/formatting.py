"""Format numbers, times and tables as plain text, for the terminal and for reports."""

import math
import re
import textwrap
from collections.abc import Sequence
from datetime import datetime, time, timedelta

import polars as pl
lazy from rich.cells import cell_len

from upweight.base.errors import Message, Text
from upweight.data.durations import format_duration

MAGNITUDES = (1e12, "T"), (1e9, "B"), (1e6, "M")
_LINE_WIDTH = 88


def escape_control_characters(text: str) -> str:
    r"""Replace each non-printable character with its Python escape sequence.

    >>> escape_control_characters("a\x1b[2Jb")
    'a\\x1b[2Jb'
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_cell(value: object) -> str:
    """Format a table cell. A float has at least four significant digits.

    >>> [format_cell(value) for value in (0.123456, 1234567.8, 2500, None, 3e-9, True)]
    ['0.1235', '1,234,568', '2,500', '', '3.000e-09', 'yes']
    """
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if 999.95 <= abs(value) < 1e12 else f"{value:#.4g}"
        case timedelta():
            return format_duration(value / timedelta(microseconds=1))
    return escape_control_characters(str(value))


def format_quantity(value: float) -> str:
    """Format a number for a sentence, with three significant digits.

    >>> [format_quantity(value) for value in (971_234_567, -1.2e9, 12_345.6, 0.012345, 999_999)]
    ['971 million', '-1.2 billion', '12,300', '0.0123', '1 million']
    """
    rounded = float(f"{value:.3g}")
    for size, name in (1e12, "trillion"), (1e9, "billion"), (1e6, "million"):
        if size <= abs(rounded) < 1e15:
            return f"{rounded / size:.3g} {name}"
    return f"{rounded:,g}"


def format_time(value: object) -> str:
    """Format a time value: midnight as a date, and a number without a thousands separator."""
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def format_percent(fraction: float) -> str:
    """Format `abs(fraction)` as a percentage, never rounded up to 100%.

    >>> format_percent(0.1234), format_percent(-0.0042), format_percent(0.99999)
    ('12.3%', '0.42%', '99.9%')
    """
    percent = 100 * abs(fraction)
    if percent >= 100:
        return f"{percent:,.0f}%" if math.isfinite(percent) else "infinitely"
    return f"{min(percent, 99.9):.1f}%" if percent >= 1 else f"{percent:.2f}%"


def format_p_value(p_value: float) -> str:
    """Format a p-value as "p<0.001", "p=0.012" or "p=0.34"."""
    return "p<0.001" if p_value < 0.001 else f"p={p_value:.{3 if p_value < 0.1 else 2}f}"


def format_intervals(levels: Sequence[float]) -> str:
    """Name the intervals with these confidence levels.

    >>> format_intervals([0.9]), format_intervals([0.5, 0.975])
    ('90% interval', '50%, 97.5% intervals')
    """
    percents = ", ".join(f"{100 * level:g}%" for level in levels)
    return f"{percents} interval{'s' if len(levels) > 1 else ''}"


def format_table(frame: pl.DataFrame, key_column_count: int = 0) -> list[str]:
    """Format `frame` as a header line and a line per row, with numbers aligned to the right.

    The first `key_column_count` columns identify a row, so they get no thousands separator.

    >>> format_table(pl.DataFrame({"year": [2024], "store": ["a"], "units": [2500]}), 1)
    ['year  store  units', '2024  a      2,500']
    """
    columns = []
    for index, column in enumerate(frame):
        is_key = index < key_column_count and column.dtype.is_numeric()
        texts = [escape_control_characters(column.name)]
        texts += map(format_time if is_key else format_cell, column)
        widths = [len(text) if text.isascii() else cell_len(text) for text in texts]
        align, max_width = str.ljust if column.dtype == pl.String else str.rjust, max(widths)
        pairs = zip(texts, widths, strict=True)
        columns.append([align(text, len(text) + max_width - width) for text, width in pairs])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def wrap_text(text: Text, prefix: str = "", indent: str = "  ") -> Message:
    """Wrap `text` to the line width. Parameter references are kept, and are never split."""
    placeholder, parts = "\0", Message(text).parts
    references = [part for part in parts if not isinstance(part, str)]
    template = "".join(
        escape_control_characters(re.sub(r"\s+", " ", part))
        if isinstance(part, str)
        else placeholder.ljust(len(str(part)), "\1")
        for part in parts
    )
    wrapped = textwrap.fill(
        template.strip(),
        _LINE_WIDTH,
        initial_indent=prefix,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )
    first, *rest = wrapped.replace("\1", "").split(placeholder)
    texts: list[Text] = [each for pair in zip(references, rest, strict=True) for each in pair]
    return Message(first, *texts)
