"""Fixed UTC offsets, which polars can represent only as named zones."""

import re
from datetime import timedelta

_OFFSET = re.compile(r"(?:UTC|GMT)?([-+])(1[0-4]|0?\d)(?::?([0-5]\d))?")
# By offset in minutes. Each has had that offset, with no daylight saving, since 1986 or earlier.
_FRACTIONAL_HOUR_ZONES = {
    -570: "Pacific/Marquesas",
    270: "Asia/Kabul",
    330: "Asia/Kolkata",
    345: "Asia/Kathmandu",
    390: "Asia/Yangon",
    570: "Australia/Darwin",
}


def parse_utc_offset(zone: str) -> timedelta | None:
    """Parse an offset such as "+05:30" or "UTC-3". Return None for any other zone name."""
    if not (match := _OFFSET.fullmatch(zone)):
        return None
    offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
    return -offset if match[1] == "-" else offset


def get_equivalent_zone(offset: timedelta) -> str:
    """Return an IANA zone with the constant UTC offset `offset`, or "UTC" if there is none.

    >>> get_equivalent_zone(timedelta(hours=5.5)), get_equivalent_zone(timedelta(hours=2))
    ('Asia/Kolkata', 'Etc/GMT-2')
    """
    hours, remainder = divmod(offset, timedelta(hours=1))
    if hours and not remainder and -12 <= hours <= 14:
        return f"Etc/GMT{-hours:+}"  # these names have the opposite sign
    return _FRACTIONAL_HOUR_ZONES.get(offset // timedelta(minutes=1), "UTC")
