"""Helpers for tests of chunked and distributed backtests."""

from tables import assert_close


def assert_same_result(actual, expected):
    assert type(actual) is not type(expected)
    assert_close(actual.predictions, expected.predictions, 1e-9)
    assert_close(actual.scores(), expected.scores(), 1e-9)
    assert_close(actual.comparisons(), expected.comparisons(), 1e-8)
    assert actual.verdict().headline == expected.verdict().headline
    assert actual.verdict().details == expected.verdict().details
    assert actual.verdict().setting == expected.verdict().setting
    assert set(actual.verdict().notes) >= set(expected.verdict().notes)
    if expected.half_life_profiles:
        assert_close(actual.half_lives, expected.half_lives, 1e-9)


def write_parquet_parts(rows, directory, files=3):
    directory.mkdir()
    for number, part in enumerate(rows.iter_slices(-(-rows.height // files))):
        part.write_parquet(directory / f"{number}.parquet", row_group_size=50)
    return directory
