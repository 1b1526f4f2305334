import polars as pl

from upweight.data.formatting import format_table


def test_format_table_aligns_wide_characters_and_keeps_markup_as_text():
    frame = pl.DataFrame({"[b]name": ["店舗", None, " a\nb"], "n": [1200, 5, None]})

    assert format_table(frame) == ["[b]name      n", "店舗     1,200", "             5", " a\\nb"]


def test_format_table_of_empty_frame_is_header():
    assert format_table(pl.DataFrame(schema={"a": pl.String, "b": pl.Int64})) == ["a  b"]
