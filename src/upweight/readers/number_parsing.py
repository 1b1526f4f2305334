"""Parse formatted numbers: 1,234.5, 1.234,5, (12), 12-, $12 and 12 kg."""

from dataclasses import dataclass

import polars as pl

_SAMPLE_SIZE = 50
_GROUP_SEPARATOR = r"[ '’]"  # noqa: RUF001
_FORMATTED_NUMBER = (
    r"^(?<open>[-+(]?) ?(?<prefix>(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF)?) ?(?<sign>[-(]?)"
    r"(?<digits>[\d.,](?:[\d.,'’ ]*[\d.])?(?:[eE][-+]?\d+)?)(?<close>[-)]?)"  # noqa: RUF001
    r"(?<suffix> ?[%\p{Sc}]| ?°[CF]?| ?(?:kg|km|kWh)| [\p{L}/]{1,6}\d?)?(?<end>\)?)$"
)
_POINT_GROUPED_INTEGER = r"^[-+]?(0|[1-9]\d{0,2}(\.\d{3})?)$"


@dataclass(frozen=True)
class NumberCandidates:
    """A text column parsed under each decimal mark, with null where a cell is not a number."""

    with_point: pl.Series
    with_comma: pl.Series
    unit: str = ""
    has_mark: bool = True

    def get_numbers(self, decimal_mark: str) -> pl.Series:
        return self.with_point if decimal_mark == "." else self.with_comma

    def infer_decimal_mark(self) -> str | None:
        """Return the mark that parses more cells, or None if both parse them differently."""
        point_count, comma_count = self.with_point.count(), self.with_comma.count()
        if point_count == comma_count:
            return "." if self.with_point.equals(self.with_comma) else None
        return "." if point_count > comma_count else ","


def parse_plain_numbers(cells: pl.Series) -> NumberCandidates | None:
    """Parse a column of unformatted numbers with one decimal mark. Return None for any other."""
    if not cells.head(_SAMPLE_SIZE).str.contains(r"^-?\d+,\d").any():
        return _cast_numbers(cells)
    candidates = _cast_numbers(cells.str.replace(",", ".", literal=True))
    if candidates is None or cells.str.contains(".", literal=True).any():
        return None
    return NumberCandidates(candidates.with_comma, candidates.with_point)


def _cast_numbers(cells: pl.Series) -> NumberCandidates | None:
    sample = cells.head(_SAMPLE_SIZE)
    for dtype in (pl.Int64, pl.Float64):
        if sample.cast(dtype, strict=False).null_count() > sample.null_count():
            continue
        numbers = cells.cast(dtype, strict=False)
        if numbers.null_count() > cells.null_count():
            continue
        if dtype == pl.Int64:
            return NumberCandidates(numbers, numbers, has_mark=False)
        if all(part.str.contains(_POINT_GROUPED_INTEGER).all() for part in (sample, cells)):
            return None
        return NumberCandidates(numbers, numbers[:0])
    return None


def parse_formatted_numbers(cells: pl.Series) -> NumberCandidates:
    """Parse any supported format. A currency or unit is removed if it is the column's majority."""
    unique_cells = cells.drop_nulls().unique()
    text = unique_cells.str.normalize("NFKC").str.replace("[\N{MINUS SIGN}\N{EN DASH}]", "-")
    fields = text.str.extract_groups(_FORMATTED_NUMBER).struct.unnest()
    units = fields["prefix"] + fields["suffix"].fill_null("").str.strip_chars()
    unit = units.filter(units != "").mode().sort().first() or ""
    if 2 * (units == unit).sum() < units.count():
        unit = ""
    signs = fields["open"] + fields["sign"] + fields["close"] + fields["end"]
    is_number = signs.is_in(["", "+", "-", "()"]) & units.is_in(["", unit])
    if unit == "%":  # among percentages, 0.5 could be 50% or 0.5%
        is_number &= (units == unit) | ~fields["digits"].str.contains("[1-9]")
    minus = signs.replace_strict({"-": "-", "()": "-"}, default="")
    digits = fields["digits"].set(~is_number.fill_null(False), None)

    def parse_digits(decimal: str, thousands: str) -> pl.Series:
        integer_part = rf"\d*|[1-9]\d{{0,2}}([{thousands}]\d{{2,3}})*[{thousands}]\d{{3}}"
        integer_part += rf"|\d{{1,3}}({_GROUP_SEPARATOR}\d{{3}})+"
        is_valid = digits.str.contains(rf"^({integer_part})([{decimal}]\d*)?([eE][-+]?\d+)?$")
        plain = digits.str.replace_all(f"[{thousands}]|{_GROUP_SEPARATOR}", "")
        plain = (minus + plain.str.replace(",", ".")).set(~is_valid.fill_null(False), None)
        floats, integers = (plain.cast(dtype, strict=False) for dtype in (pl.Float64, pl.Int64))
        numbers = integers if integers.count() == floats.count() else floats
        return cells.replace_strict(unique_cells, numbers, return_dtype=numbers.dtype)

    has_mark = bool(digits.str.contains("[.,]").any())
    return NumberCandidates(parse_digits(".", ","), parse_digits(",", "."), str(unit), has_mark)


def are_identifiers(cells: pl.Series, fits_int64: bool = False) -> bool:
    """Whether any cell is an integer with a leading zero, or one too large for Int64."""
    zero_padded = cells.filter(cells < "1")  # a comparison is faster than a search
    if zero_padded.str.contains(r"^0\d+$").any():
        return True
    if fits_int64:
        return False
    long_cells = cells.filter(cells.str.len_bytes() > 18)
    long_integers = long_cells.filter(long_cells.str.contains(r"^\d+$"))
    return long_integers.cast(pl.Int64, strict=False).has_nulls()
