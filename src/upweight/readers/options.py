"""Reader options, missing-value markers and column name matching."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from upweight.base.errors import ParameterError, validate_choice

DATE_ORDERS = ("day-first", "month-first", "year-first")
GRANULARITIES = ("year", "quarter", "month", "week", "epiweek")

_EXCEL_ERRORS = (
    "#n/a #div/0! #value! #ref! #name? #num! #null! #spill! #calc! #field! #blocked! #busy! "
    "#connect! #unknown! #external! #python! #timeout! #getting_data "
    # German, French and Spanish editions of Excel export their own spellings.
    "#nv #wert! #bezug! #zahl! #valeur! #nom? #nombre! #nul! #n/d #¡div/0! #¡valor! #¡ref! "
    "#¿nombre? #¡num! #¡nulo!"
)
# Lowercase. They apply only to numeric and date columns: as text, NA is also Namibia.
DEFAULT_MISSING_MARKERS = frozenset(
    {
        *("na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "none", "\\n", "?", ":"),
        *("-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "...", "\N{HORIZONTAL ELLIPSIS}"),
        *_EXCEL_ERRORS.split(),
    }
)
NO_BREAK_SPACE_PATTERN = "[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{FIGURE SPACE}]"


@dataclass(frozen=True)
class ReaderOptions:
    """The arguments of `read`, which documents them, and two that only the command line sets.

    Attributes
    ----------
    time
        As in `read`. The empty string selects the default time column, if there is one.
    label_columns
        Columns of identifiers, in which numbers and text may mix.
    used_columns
        If not None, any other column that cannot be parsed stays text instead of raising.
    """

    time: str | None = None
    sheet: str | int | None = None
    missing: tuple[str, ...] = ()
    dates: str | None = None
    decimal: str | None = None
    zone: str | None = None
    text: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    separator: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    unpivot: bool | None = None
    granularity: str | None = None
    label_columns: tuple[str, ...] = ()
    used_columns: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        validate_choice("decimal", self.decimal, [None, ".", ","])
        validate_choice("granularity", self.granularity, [None, *GRANULARITIES])
        if self.date_format is None:
            validate_choice("dates", self.dates, [None, *DATE_ORDERS, "serial", "number"])
        if not isinstance(self.unpivot, bool | None):
            raise ParameterError(
                parameter="unpivot", value=self.unpivot, expected="True, False or None"
            )
        if self.header_row is not None and not (
            isinstance(self.header_row, int) and self.header_row >= 0
        ):
            raise ParameterError(
                parameter="header_row",
                value=self.header_row,
                expected="a row number from 1, or 0 for a table with no header",
            )

    @property
    def date_format(self) -> str | None:
        """`dates`, if it is a `strptime` format."""
        return self.dates if isinstance(self.dates, str) and "%" in self.dates else None


def normalize_name(name: str) -> str:
    """Normalize a column name's Unicode and whitespace, and escape polars' selector syntax."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    is_selector = name == "*" or (name.startswith("^") and name.endswith("$"))
    return name + "_" * is_selector


def match_column_name(name: str, columns: Sequence[str]) -> str:
    """Return the one column that equals `name` up to case and spacing, or else `name`.

    >>> match_column_name("unit_price", ["Date", "Unit Price"])
    'Unit Price'
    """
    if name in columns:
        return name
    folded_name = _fold_name(name)
    matches = [column for column in columns if _fold_name(column) == folded_name]
    return matches[0] if len(matches) == 1 else name


def _fold_name(name: str) -> str:
    return " ".join(normalize_name(name).replace("_", " ").split()).casefold()
