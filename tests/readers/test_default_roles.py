"""The time and target that the command line takes from a file's layout."""

import polars as pl
from numpy.testing import assert_allclose

from upweight.cli import main


def test_forecast_and_update_from_one_column_per_year(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [["Country", *range(1990, 2024)], ["A", *[50] * 34], ["B", *[70] * 34]]
    (tmp_path / "old.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    (tmp_path / "new.csv").write_text("Country,2024\nA,50\nB,70\n")

    assert main(["forecast", "old.csv", "--group", "Country", "--horizon", "1", "--save", "a"]) == 0
    assert main(["update", "new.csv", "--fit", "a"]) == 0
    assert main(["predict", "--fit", "a", "--output", "out.parquet"]) == 0
    actual = pl.read_parquet("out.parquet").sort("Country")
    assert actual["time"].to_list() == [2025, 2025]
    assert_allclose(actual["prediction"], [50, 70])
